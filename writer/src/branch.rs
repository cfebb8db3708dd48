//! One branch under one epoch: its recovery, and the way from a request to its log thread.

use std::sync::{Arc, mpsc};

use parking_lot::Mutex;
use prost::Message as _;
use quire_model::{BranchId, CommitId, Epoch, Error, Result, Timestamp, error, refuse};
use quire_proto::{CommitReply, CommitRequest, Frame, Manifest, TakeEpochRequest};
use quire_store::wal::Wal;
use quire_store::{check_rows, layout, read_manifest};
use tokio::sync::{Notify, OwnedSemaphorePermit, Semaphore, oneshot, watch};
use tokio_util::sync::CancellationToken;

use crate::Context;
use crate::flusher::Flusher;
use crate::log::{Log, Message, Waiter};
use crate::tail::{Logged, Tail};
use crate::turns::Turns;

/// What one place in the queue stands for.
const PLACE_BYTES: usize = 16 << 10;

pub struct Branch {
    pub id: BranchId,
    pub tail: Arc<Mutex<Tail>>,
    pub turns: Turns,
    epoch: Epoch,
    /// Every commit on the channel holds places of `queue`, and that bounds the channel.
    log: mpsc::Sender<Message>,
    queue: Arc<Semaphore>,
    queue_places: usize,
    flusher: Arc<Flusher>,
    closed: CancellationToken,
}

impl Branch {
    pub async fn open(id: BranchId, context: Arc<Context>, failure: watch::Sender<Option<Error>>) -> Result<Arc<Self>> {
        let placement = context.coordinator.take_epoch(TakeEpochRequest { branch: id.0 }).await?;
        let manifest = match &placement.manifest {
            Some(file) => read_manifest(&context.files, file).await?,
            None => Manifest::default(),
        };
        let (epoch, flush_due) = (Epoch(placement.epoch), Arc::new(Notify::new()));
        let tail = Arc::new(Mutex::new(Tail::new(epoch, manifest)));
        let recovering = (context.clone(), tail.clone(), flush_due.clone());
        let log = tokio::task::spawn_blocking(move || {
            let (context, tail, flush_due) = recovering;
            let wal = replay(&context, id, &mut tail.lock())?;
            Log::open(context, id, epoch, tail, flush_due, wal)
        });
        let log = log.await.map_err(std::io::Error::from)??;

        let ((sender, messages), closed) = (mpsc::channel(), CancellationToken::new());
        let on_exit = closed.clone().drop_guard();
        std::thread::Builder::new().name(format!("wal-{id}")).spawn(move || {
            let _on_exit = on_exit;
            if let Err(cause) = log.run(messages) {
                failure.send_replace(Some(cause));
            }
        })?;
        let (limits, flusher) =
            (context.limits, Arc::new(Flusher::new(context, placement, tail.clone(), sender.clone())));
        tokio::spawn(flusher.clone().run(flush_due, closed.clone()));
        let queue_places = limits.queue_bytes.div_ceil(PLACE_BYTES);
        let (turns, queue) = (Turns::new(limits.turn_lease), Arc::new(Semaphore::new(queue_places)));
        Ok(Arc::new(Self { id, tail, turns, epoch, log: sender, queue, queue_places, flusher, closed }))
    }

    pub fn queue_place(&self, bytes: usize) -> Result<OwnedSemaphorePermit> {
        let places = bytes.div_ceil(PLACE_BYTES).clamp(1, self.queue_places);
        let place = self.queue.clone().try_acquire_many_owned(places as u32);
        place.map_err(|_| error!(QueueFull, "the writer's queue is full; try again"))
    }

    pub async fn commit(&self, request: CommitRequest) -> Result<CommitReply> {
        let place = self.queue_place(request.encoded_len())?;
        if request.provenance.is_none() {
            refuse!(Protocol, "a commit needs its provenance");
        }
        for change in &request.changes {
            check_rows(change)?;
            let mut staged = change.staged.iter().flat_map(|segment| segment.rows.iter().chain(&segment.keys));
            if staged.any(|file| layout::origin(&file.path) != Some((self.id, self.epoch))) {
                refuse!(Conflict, "the writer has restarted since these rows were staged");
            }
        }
        let pass = self.turns.pass(request.changes.iter().map(|change| change.table).collect(), request.turn).await?;
        let (reply, replied) = oneshot::channel();
        let _ = self.log.send(Message::Commit(Box::new(request), Waiter { reply, _held: (place, pass) }));
        // The log thread answers every commit that it has stamped.
        replied.await.unwrap_or_else(|_| Err(error!(Unavailable, "the writer has stopped")))
    }

    pub async fn flush(&self) -> Result<()> {
        let flusher = self.flusher.clone();
        // On a task of its own, so that a caller who leaves cannot stop it between the catalog and the tail.
        tokio::spawn(async move { flusher.flush().await }).await.map_err(std::io::Error::from)?
    }

    /// Syncs what is acknowledged, and waits for the log thread and any flush to end.
    pub async fn close(&self) {
        let _ = self.log.send(Message::Close);
        self.closed.cancelled().await;
        self.flusher.idle().await;
    }
}

/// Fills the tail from the frames after its manifest.
fn replay(context: &Context, branch: BranchId, tail: &mut Tail) -> Result<Wal> {
    let (disk, from_frame) = (context.disk.clone(), Some(tail.manifest.next_frame));
    let (wal, frames) = Wal::recover(disk, branch.to_string(), from_frame, context.limits.wal_file_bytes)?;
    let damaged = |cause: &dyn std::fmt::Display| {
        error!(Damaged, "{} is damaged: {cause}", context.disk.name(&branch.to_string()))
    };
    for frame in frames {
        for commit in Frame::decode(frame).map_err(|cause| damaged(&cause))?.commits {
            let stamp = commit.stamp.as_ref().filter(|stamp| stamp.commit > tail.last().0);
            let stamp = stamp.ok_or_else(|| damaged(&"its commits are out of order"))?;
            for change in commit.changes.iter().filter(|change| !change.serials.is_empty()) {
                tail.serials.insert(change.table, change.serials.clone());
            }
            tail.push(Logged {
                id: CommitId(stamp.commit),
                time: Timestamp(stamp.time),
                encoded: commit.encode_to_vec().into(),
                added: tokio::time::Instant::now(),
                has_changes: !commit.changes.is_empty(),
            });
        }
    }
    Ok(wal)
}
