//! The one thread that stamps a branch's commits and writes its WAL.
//!
//! Whatever arrived during one fsync shares the next frame. Commits become visible, and are answered, in order.

use std::collections::HashMap;
use std::sync::{Arc, mpsc};
use std::time::{Duration, Instant};

use bytes::Bytes;
use parking_lot::Mutex;
use prost::Message as _;
use quire_model::{BranchId, Code, CommitId, Epoch, Error, Result, TableId, Timestamp, VersionId, error, refuse};
use quire_proto::{Commit, CommitReply, CommitRequest, Stamp};
use quire_store::wal::Wal;
use tokio::sync::{Notify, OwnedSemaphorePermit, oneshot};

use crate::Context;
use crate::conflicts::Conflicts;
use crate::tail::{Durable, Logged, Tail};
use crate::turns::Pass;

/// How long an `async` commit may wait for its fsync.
const ASYNC_SYNC_AFTER: Duration = Duration::from_millis(10);
/// No more commits than this are ever unsynced, so skipping as many numbers at each start reuses none.
const MAX_UNSYNCED: u64 = 1000;
/// More than a commit can grow by when it is stamped, for each of its changes, closures and serials.
const STAMP_BYTES: usize = 64;

pub enum Message {
    Commit(Box<CommitRequest>, Waiter),
    /// Answered once everything before it is durable, and so is the passing of the time, if it has passed.
    Sync(Option<Timestamp>, oneshot::Sender<Result<()>>),
    Trim {
        before_frame: u64,
    },
    Close,
}

/// Returns once every commit that was sent before is durable and visible.
pub async fn sync(log: &mpsc::Sender<Message>, through: Option<Timestamp>) -> Result<()> {
    let (done, synced) = oneshot::channel();
    let _ = log.send(Message::Sync(through, done));
    synced.await.map_err(|_| error!(Unavailable, "the writer has stopped"))?
}

/// Whether it is no mark.
pub fn is_write(commit: &Commit) -> bool {
    commit.stamp.as_ref().is_some_and(|stamp| stamp.provenance.is_some())
}

pub struct Waiter {
    pub reply: oneshot::Sender<Result<CommitReply>>,
    pub _held: (OwnedSemaphorePermit, Pass),
}

pub struct Log {
    context: Arc<Context>,
    branch: BranchId,
    epoch: Epoch,
    tail: Arc<Mutex<Tail>>,
    flush_due: Arc<Notify>,
    wal: Wal,
    conflicts: Conflicts,
    versions_used: HashMap<u64, u64>,
    /// The next frame: how many commits it holds, since when, and whether any of them is `sync`.
    frame: Vec<u8>,
    unsynced: u64,
    unsynced_since: Option<Instant>,
    must_sync: bool,
    waiting: Vec<(Waiter, Result<CommitReply>)>,
    commits: u64,
    fsyncs: u64,
}

impl Log {
    /// Durably opens the epoch, with a mark whose number is above any that may have been acknowledged and lost.
    pub fn open(
        context: Arc<Context>,
        branch: BranchId,
        epoch: Epoch,
        tail: Arc<Mutex<Tail>>,
        flush_due: Arc<Notify>,
        wal: Wal,
    ) -> Result<Self> {
        let conflicts = Conflicts::new(context.limits.recent_keys);
        let (frame, waiting, versions_used) = Default::default();
        let mut log = Self {
            context,
            branch,
            epoch,
            tail,
            flush_due,
            wal,
            conflicts,
            versions_used,
            frame,
            waiting,
            unsynced: 0,
            unsynced_since: None,
            must_sync: false,
            commits: 0,
            fsyncs: 0,
        };
        let is_new = log.wal.next_frame() == 0;
        log.mark(if is_new { 0 } else { MAX_UNSYNCED })?;
        log.sync()?;
        Ok(log)
    }

    /// Starts a frame with a commit that changes nothing, after skipping some numbers.
    fn mark(&mut self, skipped: u64) -> Result<()> {
        self.wal.make_room(STAMP_BYTES)?;
        let (commit, time) = {
            let mut tail = self.tail.lock();
            (tail.last().0 + skipped + 1, tail.stamp(self.context.clock.now(), Timestamp::NEVER).unwrap_or_default())
        };
        let stamp = Some(Stamp { commit, time: time.0, provenance: None });
        self.add(Commit { stamp, ..Commit::default() }, CommitId(commit), time);
        Ok(())
    }

    /// Serves until it is closed, or until a write fails. A failed write is never retried.
    pub fn run(mut self, messages: mpsc::Receiver<Message>) -> Result<()> {
        let outcome = self.serve(&messages);
        let cause = outcome.as_ref().err().map_or(String::new(), |cause| format!(": {}", cause.message));
        self.tail.lock().stopped = Some(error!(Unavailable, "the writer has stopped{cause}"));
        for (waiter, reply) in self.waiting.drain(..) {
            let unknown = error!(OutcomeUnknown, "the commit may or may not be durable{cause}");
            let _ = waiter.reply.send(reply.and(Err(unknown)));
        }
        tracing::info!(branch = self.branch.0, commits = self.commits, fsyncs = self.fsyncs, "writer stopped");
        outcome
    }

    fn serve(&mut self, messages: &mpsc::Receiver<Message>) -> Result<()> {
        loop {
            let patience =
                self.unsynced_since.map_or(Duration::MAX, |since| ASYNC_SYNC_AFTER.saturating_sub(since.elapsed()));
            let first = match messages.recv_timeout(patience) {
                Err(mpsc::RecvTimeoutError::Disconnected) => Some(Message::Close),
                received => received.ok(),
            };
            for message in first.into_iter().chain(messages.try_iter()).take(MAX_UNSYNCED as usize) {
                match message {
                    Message::Commit(request, waiter) => self.commit(*request, waiter)?,
                    Message::Sync(through, done) => {
                        self.sync()?;
                        let is_unmarked = |time| self.tail.lock().needs_mark(time, self.context.clock.now());
                        let marked = if through.is_some_and(is_unmarked) { self.mark(0) } else { Ok(()) };
                        self.sync()?;
                        let _ = done.send(marked);
                    }
                    Message::Trim { before_frame } => {
                        self.wal
                            .trim(before_frame)
                            .unwrap_or_else(|cause| tracing::warn!(%cause, "a flushed WAL file stays"));
                    }
                    Message::Close => return self.sync(),
                }
            }
            if self.must_sync || self.unsynced_since.is_some_and(|since| since.elapsed() >= ASYNC_SYNC_AFTER) {
                self.sync()?;
            } else {
                self.answer();
            }
        }
    }

    /// Only a failure of the WAL is an error here; a refusal is the commit's answer.
    fn commit(&mut self, mut request: CommitRequest, waiter: Waiter) -> Result<()> {
        let (read, written) = (std::mem::take(&mut request.read), std::mem::take(&mut request.written));
        let serials = |table| self.tail.lock().serials.get(&table).map_or(0, |fields| fields.len());
        // Moving provisional ids to real ones can split each container of a bitmap in two.
        let growth = request.changes.iter().map(|change| {
            let ids: usize = change.closures.iter().map(|closure| 2 * closure.versions.len()).sum();
            STAMP_BYTES * (1 + change.closures.len() + serials(change.table)) + ids
        });
        let bytes = request.encoded_len() + STAMP_BYTES + growth.sum::<usize>();
        if self.unsynced >= MAX_UNSYNCED || !self.wal.has_room(self.frame.len() + bytes) {
            self.sync()?;
        }
        let tables = read.iter().map(|read| read.table).chain(request.changes.iter().map(|change| change.table));
        let reply = self.check(&request, tables).and_then(|()| {
            if read.iter().any(|read| self.conflicts.changed_since(CommitId(request.snapshot), read)) {
                refuse!(Conflict, "another statement changed rows that this one read");
            }
            self.wal.make_room(self.frame.len() + bytes)?;
            self.stamp(request)
        });
        match reply {
            Ok(CommitReply { commit, .. }) => {
                written.iter().for_each(|written| self.conflicts.record(CommitId(commit), written))
            }
            // The loser hears of it only once the winner is visible, so that its next snapshot holds the winner.
            Err(Error { code: Code::Conflict, .. }) => {}
            Err(_) => {
                let _ = waiter.reply.send(reply);
                return Ok(());
            }
        }
        self.waiting.push((waiter, reply));
        Ok(())
    }

    fn check(&self, request: &CommitRequest, mut tables: impl Iterator<Item = u64>) -> Result<()> {
        if request.epoch != self.epoch.0 {
            refuse!(Conflict, "the writer has restarted since the statement began");
        }
        let catalog = self.context.catalog.current();
        let is_current = |table| {
            catalog
                .table_with(self.branch, TableId(table))
                .is_some_and(|table| table.defined_at <= request.catalog_version)
        };
        if !tables.all(is_current) {
            refuse!(Conflict, "a table's definition changed while the statement ran");
        }
        let tail = self.tail.lock();
        match &tail.flush_failure {
            _ if tail.bytes < 4 * self.context.limits.flush_bytes => Ok(()),
            Some(cause) if cause.code == Code::DiskFull => Err(cause.clone()),
            Some(cause) => refuse!(QueueFull, "the tail is full, and cannot be flushed: {}", cause.message),
            None => refuse!(QueueFull, "the tail is full until its flush ends; try again"),
        }
    }

    fn stamp(&mut self, request: CommitRequest) -> Result<CommitReply> {
        let CommitRequest { mut changes, provenance, count, asynchronous, stamp_before, idempotency_key, .. } = request;
        // By table, the id that its first provisional one becomes.
        let mut firsts = HashMap::new();
        for change in &mut changes {
            let used = self.versions_used.entry(change.table).or_default();
            let first = VersionId::allot(self.epoch, *used, change.row_count);
            change.first_version =
                first.ok_or_else(|| error!(Limit, "the table has no version ids left until a restart"))?.0;
            *used += change.row_count;
            let first = *firsts.entry(change.table).or_insert(change.first_version);
            change.closures.iter_mut().try_for_each(|closure| quire_store::give_ids(closure, first))?;
            change.provenance = change.provenance.take().filter(|own| Some(own) != provenance.as_ref());
            change.serials = self.tail.lock().serials.get(&change.table).cloned().unwrap_or_default();
        }
        let (commit, time) = {
            let mut tail = self.tail.lock();
            (tail.last().0 + 1, tail.stamp(self.context.clock.now(), Timestamp::end(stamp_before)))
        };
        let time = time.ok_or_else(|| error!(Conflict, "a valid period began while the statement ran"))?;
        self.add(
            Commit { stamp: Some(Stamp { commit, time: time.0, provenance }), changes, count, idempotency_key },
            CommitId(commit),
            time,
        );
        self.must_sync |= !asynchronous;
        self.commits += 1;
        Ok(CommitReply { commit, time: time.0 })
    }

    fn add(&mut self, commit: Commit, id: CommitId, time: Timestamp) {
        let encoded = Bytes::from(commit.encode_to_vec());
        // The encoding of one more element of `Frame.commits`.
        prost::encoding::bytes::encode(1, &encoded, &mut self.frame);
        self.unsynced += 1;
        self.unsynced_since.get_or_insert_with(Instant::now);
        let mut tail = self.tail.lock();
        tail.push(Logged { id, time, encoded, added: tokio::time::Instant::now(), has_changes: is_write(&commit) });
        if tail.bytes >= self.context.limits.flush_bytes {
            self.flush_due.notify_one();
        }
    }

    fn sync(&mut self) -> Result<()> {
        if self.unsynced > 0 {
            let frame = std::mem::take(&mut self.frame);
            self.wal.make_room(frame.len())?;
            self.wal.append(&frame)?;
            (self.unsynced, self.unsynced_since, self.must_sync) = (0, None, false);
            self.fsyncs += 1;
            let mut tail = self.tail.lock();
            tail.durable = Durable { commit: tail.last(), time: tail.last_time(), next_frame: self.wal.next_frame() };
            tail.show_all();
        }
        self.answer();
        Ok(())
    }

    fn answer(&mut self) {
        self.tail.lock().show_all();
        for (waiter, reply) in self.waiting.drain(..) {
            let _ = waiter.reply.send(reply);
        }
    }
}
