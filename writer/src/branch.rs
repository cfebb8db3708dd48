//! One branch under one epoch: its opening, and the way from a request to its log thread.

use std::pin::pin;
use std::sync::atomic::Ordering;
use std::sync::{Arc, mpsc};
use std::task::Poll;
use std::time::{Duration, Instant};

use parking_lot::Mutex;
use prost::Message as _;
use quire_model::threads::blocking;
use quire_model::{Code, CommitId, Epoch, Result, Timestamp, error, refuse};
use quire_proto::{CommitReply, CommitRequest, EditRequest, File, Manifest, Placement, TakeEpochRequest};
use quire_store::wal::Wal;
use quire_store::{Pinned, check_rows, layout, manifest};
use quire_telemetry::{Trace, metrics};
use tokio::sync::{Notify, OwnedSemaphorePermit, Semaphore, oneshot};
use tokio_util::sync::CancellationToken;

use crate::flusher::Flusher;
use crate::frames::Frames;
use crate::log::{Log, MAX_UNSYNCED, Message, Waiter, sync};
use crate::repeats::Repeats;
use crate::tail::Tail;
use crate::tenure::{Tenure, Title};
use crate::turns::Turns;
use crate::{Context, recovery};

/// What one place in the queue stands for.
const PLACE_BYTES: usize = 16 << 10;

pub struct Branch {
    pub title: Title,
    pub tail: Arc<Mutex<Tail>>,
    pub turns: Turns,
    context: Arc<Context>,
    repeats: Repeats,
    /// Every commit on the channel holds places of `queue`, and that bounds the channel.
    log: mpsc::Sender<Message>,
    queue: Arc<Semaphore>,
    /// Whoever waits for a turn has a queue of its own, so that it keeps no other table's commit out.
    turn_queue: Arc<Semaphore>,
    queue_places: usize,
    flusher: Arc<Flusher>,
    pub closed: CancellationToken,
}

/// Until the epoch has written anything, another try gets the same one.
async fn take_epoch(tenure: &Tenure) -> Result<(Placement, Tail, Wal)> {
    let Tenure { id, assignment, context, sequence, .. } = tenure;
    let request =
        TakeEpochRequest { branch: id.0, assignment: *assignment, sequence: sequence.load(Ordering::Relaxed) };
    let placement = context.coordinator.take_epoch(request).await?;
    // A flush leaves out any table that the catalog lacks.
    context.lease.held_when(|view| view.catalog.version >= placement.catalog_version).await?;
    let manifest = match &placement.manifest {
        Some(file) => manifest::read(&context.files, file).await?,
        None => Manifest::default(),
    };
    let mut tail = Tail::new(Epoch(placement.epoch), manifest, context.files.budget.claim());
    let wal = recovery::recover(context, &placement, &mut tail).await?;
    if let Some(floor) = tenure.floor(placement.floor) {
        // Each commit that was lost may have moved "now" on by a microsecond.
        tail.promised = Timestamp(tail.promised.max(floor).0 + MAX_UNSYNCED as i64);
    }
    Ok((placement, tail, wal))
}

impl Branch {
    pub async fn open(tenure: &Tenure, ending: &CancellationToken) -> Result<Arc<Self>> {
        let taken = ending.run_until_cancelled(take_epoch(tenure)).await;
        let (mut placement, mut tail, wal) = taken.ok_or_else(|| error!(Unavailable, "the writer has stopped"))??;
        tenure.sequence.fetch_add(1, Ordering::Relaxed);
        let (context, epoch) = (tenure.context.clone(), Epoch(placement.epoch));
        let title = Title { branch: tenure.id, assignment: tenure.assignment, epoch };
        let is_first = tail.manifest.epoch == 0 && tail.last().0 == tail.manifest.commit;
        let repeats = Repeats::new(std::mem::take(&mut tail.recovered_answers));
        let (tail, flush_due, (sender, messages)) =
            (Arc::new(Mutex::new(tail)), Arc::new(Notify::new()), mpsc::channel());
        let frames = Frames::new(wal, context.clone(), title, sender.clone());
        let opening = (context.clone(), tail.clone(), flush_due.clone());
        let log = blocking(move || Log::open(opening.0, title, opening.1, opening.2, frames, is_first)).await?;
        if !context.is_shared && !std::mem::replace(&mut placement.has_wal, true) {
            placement.sequence = tenure.sequence.fetch_add(1, Ordering::Relaxed);
            context.coordinator.publish(placement.clone()).await?;
        }

        let closed = CancellationToken::new();
        let (on_exit, failing) = (closed.clone().drop_guard(), context.clone());
        std::thread::Builder::new().name(format!("wal-{}", title.branch)).spawn(move || {
            let _on_exit = on_exit;
            match log.run(messages) {
                Ok(()) => {}
                Err(cause) if cause.code == Code::Unavailable => tracing::warn!(%cause, %epoch, "an epoch has ended"),
                Err(cause) => drop(failing.failure.set(cause)),
            }
        })?;
        if context.is_shared {
            tracing::info!(branch = title.branch.0, %epoch, "writing");
        }
        let flusher = Flusher::new(context.clone(), placement, tenure.sequence.clone(), tail.clone(), sender.clone());
        let (flusher, queue_places) = (Arc::new(flusher), context.limits.queue_bytes.div_ceil(PLACE_BYTES));
        tokio::spawn(flusher.clone().run(flush_due, closed.clone()));
        let [queue, turn_queue] = [(); 2].map(|()| Arc::new(Semaphore::new(queue_places)));
        let (turns, log) = (Turns::new(context.limits.turn_lease, epoch), sender);
        Ok(Arc::new(Self {
            title,
            tail,
            turns,
            context,
            repeats,
            log,
            queue,
            turn_queue,
            queue_places,
            flusher,
            closed,
        }))
    }

    pub fn queued_bytes(&self) -> usize {
        (self.queue_places - self.queue.available_permits()) * PLACE_BYTES
    }

    fn place_in(&self, queue: &Arc<Semaphore>, bytes: usize) -> Result<OwnedSemaphorePermit> {
        let places = bytes.div_ceil(PLACE_BYTES).clamp(1, self.queue_places);
        let place = queue.clone().try_acquire_many_owned(places as u32);
        place.map_err(|_| error!(QueueFull, "the writer's queue is full; try again"))
    }

    /// Pins files that another node has made. If that one's session still lasts, no collection can have missed both pins.
    fn take_over<'a>(&self, files: impl Iterator<Item = &'a File>, pinned_by: u64) -> Result<Pinned> {
        let pinned = self.context.files.pins.pin_all(files);
        if !pinned.is_empty() && self.context.lease.view().roster.has_ended(pinned_by) {
            refuse!(Unavailable, "the node that staged these rows has lost its lease since");
        }
        Ok(pinned)
    }

    pub async fn commit(self: Arc<Self>, request: CommitRequest) -> Result<CommitReply> {
        let (lease, branch) = (&self.context.lease, self.clone());
        lease.held_when(|view| view.catalog.version >= request.catalog_version).await?;
        let (id, began, trace) = (request.id, Instant::now(), Trace::current().step("commit"));
        let first = async move {
            let outcome = branch.commit_once(request, trace.clone()).await;
            metrics::commit(began.elapsed());
            trace.end(outcome.as_ref().err().map(|refusal| refusal.code));
            outcome
        };
        let Some(id) = id else { return first.await };
        self.repeats.outcome(id, || lease.view().roster.clone(), first)?.await
    }

    async fn commit_once(&self, request: CommitRequest, trace: Trace) -> Result<CommitReply> {
        if request.provenance.is_none() {
            refuse!(Protocol, "a commit needs its provenance");
        }
        let staged = request.changes.iter().flat_map(|change| &change.staged).flat_map(layout::files_of);
        let pinned = self.take_over(staged, request.pinned_by)?;
        request.changes.iter().try_for_each(|change| check_rows(change, &self.context.files.pins))?;
        let bytes = request.encoded_len();
        let mut pass = pin!(self.turns.pass(request.changes.iter().map(|change| change.table).collect(), request.turn));
        let pass = match futures::poll!(&mut pass) {
            Poll::Ready(pass) => pass?,
            Poll::Pending => {
                let _waiting = self.place_in(&self.turn_queue, bytes)?;
                let patience = request.patience_ms.map_or(Duration::MAX, Duration::from_millis);
                let late = |_| error!(Cancelled, "the statement ran past its statement_timeout");
                self.unless_closed(tokio::time::timeout(patience, pass)).await?.map_err(late)??
            }
        };
        let (has_company, place) = (self.queued_bytes() > 0, self.place_in(&self.queue, bytes)?);
        if has_company {
            // The statements that are ready then reach this point too, and their commits share a frame.
            tokio::task::yield_now().await;
        }
        let (reply, replied) = oneshot::channel();
        let _ =
            self.log.send(Message::Commit(Box::new(request), Waiter { reply, trace, _held: (place, pass, pinned) }));
        // The log thread answers every commit that it has stamped.
        replied.await.unwrap_or_else(|_| Err(error!(Unavailable, "the writer has stopped")))
    }

    pub async fn take_turn(&self, tables: Vec<u64>, is_for_definition: bool) -> Result<u64> {
        let (_place, log) = (self.place_in(&self.turn_queue, 0)?, is_for_definition.then(|| self.log.clone()));
        self.unless_closed(self.turns.take(tables, move || drop(log.map(|log| log.send(Message::Close))))).await
    }

    /// Nobody can end a turn of a closed epoch, so a wait for one would last until it lapses.
    async fn unless_closed<T>(&self, wait: impl Future<Output = T>) -> Result<T> {
        self.closed.run_until_cancelled(wait).await.ok_or_else(|| error!(Unavailable, "the writer has stopped"))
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
        if request.epoch != self.title.epoch.0 {
            refuse!(Conflict, "the writer has restarted since the indexer's work began");
        }
        if let (Some(edit), flusher) = (request.edit, self.flusher.clone()) {
            let closures = edit.closures.iter().flat_map(|closures| &closures.file);
            let pinned =
                self.take_over(edit.segments.iter().flat_map(layout::files_of).chain(closures), request.pinned_by)?;
            tokio::spawn(async move { flusher.edit(edit).await.inspect(|()| drop(pinned)) })
                .await
                .map_err(std::io::Error::from)??;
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
