//! One branch under one epoch: its recovery, and the way from a request to its log thread.

use std::pin::pin;
use std::sync::{Arc, mpsc};
use std::task::Poll;
use std::time::Duration;

use parking_lot::Mutex;
use prost::Message as _;
use quire_model::{BranchId, CommitId, Epoch, Error, Result, Timestamp, error, refuse};
use quire_proto::{CommitReply, CommitRequest, EditRequest, Frame, Manifest, TakeEpochRequest};
use quire_store::wal::Wal;
use quire_store::{Pins, check_rows, layout, manifest};
use tokio::sync::{Notify, OwnedSemaphorePermit, Semaphore, oneshot, watch};
use tokio_util::sync::CancellationToken;

use crate::Context;
use crate::flusher::Flusher;
use crate::log::{Log, Message, Waiter, is_write, sync};
use crate::tail::{Logged, Tail};
use crate::turns::Turns;

/// What one place in the queue stands for.
const PLACE_BYTES: usize = 16 << 10;

pub struct Branch {
    pub id: BranchId,
    pub tail: Arc<Mutex<Tail>>,
    pub turns: Turns,
    pub epoch: Epoch,
    pins: Pins,
    /// Every commit on the channel holds places of `queue`, and that bounds the channel.
    log: mpsc::Sender<Message>,
    queue: Arc<Semaphore>,
    /// Whoever waits for a turn has a queue of its own, so that it keeps no other table's commit out.
    pub turn_queue: Arc<Semaphore>,
    queue_places: usize,
    flusher: Arc<Flusher>,
    closed: CancellationToken,
}

impl Branch {
    pub async fn open(id: BranchId, context: Arc<Context>, failure: watch::Sender<Option<Error>>) -> Result<Arc<Self>> {
        let mut placement = context.coordinator.take_epoch(TakeEpochRequest { branch: id.0 }).await?;
        let manifest = match &placement.manifest {
            Some(file) => manifest::read(&context.files, file).await?,
            None => Manifest::default(),
        };
        let (epoch, flush_due) = (Epoch(placement.epoch), Arc::new(Notify::new()));
        let tail = Arc::new(Mutex::new(Tail::new(epoch, manifest)));
        let has_wal = placement.has_wal;
        let recovering = (context.clone(), tail.clone(), flush_due.clone());
        let log = tokio::task::spawn_blocking(move || {
            let (context, tail, flush_due) = recovering;
            let wal = replay(&context, id, &mut tail.lock())?;
            if has_wal && wal.next_frame() == 0 {
                refuse!(Damaged, "{} is damaged: its files are missing", context.disk.name(&id.to_string()));
            }
            Log::open(context, id, epoch, tail, flush_due, wal)
        });
        let log = log.await.map_err(std::io::Error::from)??;
        if !std::mem::replace(&mut placement.has_wal, true) {
            context.coordinator.publish(placement.clone()).await?;
        }

        let ((sender, messages), closed) = (mpsc::channel(), CancellationToken::new());
        let on_exit = closed.clone().drop_guard();
        std::thread::Builder::new().name(format!("wal-{id}")).spawn(move || {
            let _on_exit = on_exit;
            if let Err(cause) = log.run(messages) {
                failure.send_replace(Some(cause));
            }
        })?;
        let pins = context.files.pins.clone();
        let (limits, flusher) =
            (context.limits, Arc::new(Flusher::new(context, placement, tail.clone(), sender.clone())));
        tokio::spawn(flusher.clone().run(flush_due, closed.clone()));
        let queue_places = limits.queue_bytes.div_ceil(PLACE_BYTES);
        let (turns, queue) = (Turns::new(limits.turn_lease), Arc::new(Semaphore::new(queue_places)));
        let turn_queue = Arc::new(Semaphore::new(queue_places));
        Ok(Arc::new(Self {
            turn_queue,
            id,
            tail,
            turns,
            epoch,
            pins,
            log: sender,
            queue,
            queue_places,
            flusher,
            closed,
        }))
    }

    pub fn place_in(&self, queue: &Arc<Semaphore>, bytes: usize) -> Result<OwnedSemaphorePermit> {
        let places = bytes.div_ceil(PLACE_BYTES).clamp(1, self.queue_places);
        let place = queue.clone().try_acquire_many_owned(places as u32);
        place.map_err(|_| error!(QueueFull, "the writer's queue is full; try again"))
    }

    pub async fn commit(&self, request: CommitRequest) -> Result<CommitReply> {
        if request.provenance.is_none() {
            refuse!(Protocol, "a commit needs its provenance");
        }
        for change in &request.changes {
            check_rows(change, &self.pins)?;
            let mut staged = change.staged.iter().flat_map(layout::files_of);
            if staged.any(|file| layout::origin(&file.path) != Some((self.id, self.epoch))) {
                refuse!(Conflict, "the writer has restarted since these rows were staged");
            }
        }
        let bytes = request.encoded_len();
        let mut pass = pin!(self.turns.pass(request.changes.iter().map(|change| change.table).collect(), request.turn));
        let pass = match futures::poll!(&mut pass) {
            Poll::Ready(pass) => pass?,
            Poll::Pending => {
                let _waiting = self.place_in(&self.turn_queue, bytes)?;
                let patience = request.patience_ms.map_or(Duration::MAX, Duration::from_millis);
                let late = |_| error!(Cancelled, "the statement ran past its statement_timeout");
                tokio::time::timeout(patience, pass).await.map_err(late)??
            }
        };
        let place = self.place_in(&self.queue, bytes)?;
        let (reply, replied) = oneshot::channel();
        let _ = self.log.send(Message::Commit(Box::new(request), Waiter { reply, _held: (place, pass) }));
        // The log thread answers every commit that it has stamped.
        replied.await.unwrap_or_else(|_| Err(error!(Unavailable, "the writer has stopped")))
    }

    pub async fn sync(&self, through: Option<Timestamp>) -> Result<()> {
        sync(&self.log, through).await
    }

    pub async fn flush(&self) -> Result<()> {
        let flusher = self.flusher.clone();
        // On a task of its own, so that a caller who leaves cannot stop it between the catalog and the tail.
        tokio::spawn(async move { flusher.flush().await }).await.map_err(std::io::Error::from)?
    }

    pub async fn edit(&self, request: EditRequest) -> Result<()> {
        if request.epoch != self.epoch.0 {
            refuse!(Conflict, "the writer has restarted since the indexer's work began");
        }
        if let (Some(edit), flusher) = (request.edit, self.flusher.clone()) {
            tokio::spawn(async move { flusher.edit(edit).await }).await.map_err(std::io::Error::from)??;
        }
        let mut tail = self.tail.lock();
        tail.indexed = tail.indexed.max(CommitId(request.indexed));
        Ok(())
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
                has_changes: is_write(&commit),
            });
        }
    }
    Ok(wal)
}
