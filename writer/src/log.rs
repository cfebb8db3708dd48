//! The one thread that stamps a branch's commits and writes its WAL.
//!
//! Whatever arrived while no frame could be sent shares the next. Commits become visible, and are answered, in order.

use std::collections::{HashMap, VecDeque};
use std::sync::{Arc, mpsc};
use std::time::{Duration, Instant};

use bytes::Bytes;
use parking_lot::Mutex;
use prost::Message as _;
use quire_model::{Code, CommitId, Error, Result, SystemField, TableId, Timestamp, VersionId, error, refuse};
use quire_proto::{Commit, CommitReply, CommitRequest, Stamp};
use quire_store::Pinned;
use quire_telemetry::Trace;
use tokio::sync::{Notify, OwnedSemaphorePermit, oneshot};

use crate::Context;
use crate::conflicts::Conflicts;
use crate::frames::Frames;
use crate::tail::{Durable, Logged, Tail};
use crate::tenure::Title;
use crate::turns::Pass;

/// How long an `async` commit may wait for its fsync.
const ASYNC_SYNC_AFTER: Duration = Duration::from_millis(10);
/// No more commits than this are ever unsynced, so skipping as many numbers at each start reuses none.
pub const MAX_UNSYNCED: u64 = 1000;
/// More than a commit can grow by when it is stamped, for each of its changes, closures and serials.
const STAMP_BYTES: usize = 64;
/// A topic's last offset is kept as that of a `serial` with this id.
const OFFSET: u32 = SystemField::Version as u32;

pub enum Message {
    Commit(Box<CommitRequest>, Waiter),
    /// Answered once everything before it is durable, and so is the passing of the time, if it has passed.
    Sync(Option<Timestamp>, oneshot::Sender<Result<()>>),
    Trim {
        before_frame: u64,
    },
    /// A PUT has ended.
    Landed,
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
    pub trace: Trace,
    pub _held: (OwnedSemaphorePermit, Pass, Pinned),
}

/// An answer that is held back until its turn.
struct Pending {
    /// The last commit at the time. It becomes visible with the answer.
    commit: CommitId,
    awaits_durability: bool,
    answer: Answer,
}

enum Answer {
    Commit(Waiter, Result<CommitReply>),
    Sync(oneshot::Sender<Result<()>>),
}

pub struct Log {
    context: Arc<Context>,
    title: Title,
    tail: Arc<Mutex<Tail>>,
    flush_due: Arc<Notify>,
    frames: Frames,
    conflicts: Conflicts,
    versions_used: HashMap<u64, u64>,
    /// The next frame: since when it holds a commit, and whether anybody waits for it.
    frame: Vec<u8>,
    unsent_since: Option<Instant>,
    is_awaited: bool,
    waiting: VecDeque<Pending>,
    /// How many commits the epoch has made, marks included, and how many of them are durable.
    count: u64,
    durable_count: u64,
    commits: u64,
    fsyncs: u64,
}

impl Log {
    /// Opens the epoch, with a mark whose number is above any that may have been acknowledged and lost.
    pub fn open(
        context: Arc<Context>,
        title: Title,
        tail: Arc<Mutex<Tail>>,
        flush_due: Arc<Notify>,
        frames: Frames,
        is_first: bool,
    ) -> Result<Self> {
        let conflicts = Conflicts::new(context.limits.recent_keys);
        let (frame, waiting, versions_used, unsent_since, is_awaited) = Default::default();
        let (count, durable_count, commits, fsyncs) = Default::default();
        let mut log = Self {
            context,
            title,
            tail,
            flush_due,
            frames,
            conflicts,
            versions_used,
            frame,
            unsent_since,
            is_awaited,
            waiting,
            count,
            durable_count,
            commits,
            fsyncs,
        };
        log.mark(if is_first { 0 } else { MAX_UNSYNCED })?;
        log.sync()?;
        Ok(log)
    }

    /// Adds a commit that changes nothing, after skipping some numbers.
    fn mark(&mut self, skipped: u64) -> Result<()> {
        self.frames.wal.make_room(self.frame.len() + STAMP_BYTES)?;
        let (commit, time) = {
            let mut tail = self.tail.lock();
            (tail.last().0 + skipped + 1, tail.stamp(self.context.now(), Timestamp::NEVER).unwrap_or_default())
        };
        let stamp = Some(Stamp { commit, time: time.0, ..Stamp::default() });
        self.add(Commit { stamp, ..Commit::default() }, CommitId(commit), time);
        Ok(())
    }

    /// Serves until it is closed, or until a write fails. A failed write is never retried.
    pub fn run(mut self, messages: mpsc::Receiver<Message>) -> Result<()> {
        let outcome = self.serve(&messages);
        let cause = outcome.as_ref().err().map_or(String::new(), |cause| format!(": {}", cause.message));
        self.tail.lock().stopped = Some(error!(Unavailable, "the writer has stopped{cause}"));
        for Pending { answer, .. } in self.waiting.drain(..) {
            if let Answer::Commit(waiter, reply) = answer {
                let unknown = error!(OutcomeUnknown, "the commit may or may not be durable{cause}");
                let _ = waiter.reply.send(reply.and(Err(unknown)));
            }
        }
        tracing::info!(branch = self.title.branch.0, commits = self.commits, fsyncs = self.fsyncs, "writer stopped");
        outcome
    }

    fn serve(&mut self, messages: &mpsc::Receiver<Message>) -> Result<()> {
        loop {
            let since = self.unsent_since.filter(|_| !self.frames.is_full());
            let patience = since.map_or(Duration::MAX, |since| ASYNC_SYNC_AFTER.saturating_sub(since.elapsed()));
            let first = messages.recv_timeout(patience).ok();
            // When every core is busy, this lets more commits join the frame. Otherwise it returns at once.
            std::thread::yield_now();
            for message in first.into_iter().chain(messages.try_iter()).take(MAX_UNSYNCED as usize) {
                match message {
                    Message::Commit(request, waiter) => self.commit(*request, waiter)?,
                    Message::Sync(through, done) => {
                        let is_unmarked =
                            through.is_some_and(|time| self.tail.lock().needs_mark(time, self.context.now()));
                        if is_unmarked {
                            self.make_way(STAMP_BYTES)?;
                        }
                        match if is_unmarked { self.mark(0) } else { Ok(()) } {
                            Ok(()) => self.hold(true, Answer::Sync(done)),
                            refused => drop(done.send(refused)),
                        }
                    }
                    Message::Trim { before_frame } => {
                        let trimmed = self.frames.wal.trim(before_frame);
                        trimmed.unwrap_or_else(|cause| tracing::warn!(%cause, "a flushed WAL file stays"));
                    }
                    Message::Landed => {}
                    Message::Close => return self.sync(),
                }
            }
            self.land(false)?;
            let is_due = self.is_awaited || self.unsent_since.is_some_and(|since| since.elapsed() >= ASYNC_SYNC_AFTER);
            if is_due && !self.frames.is_full() {
                self.send()?;
                self.land(false)?;
            }
        }
    }

    /// Sees to it that one more commit keeps the unsynced ones bounded, and the frame within one file.
    fn make_way(&mut self, bytes: usize) -> Result<()> {
        if self.count - self.durable_count >= MAX_UNSYNCED || !self.frames.wal.has_room(self.frame.len() + bytes) {
            self.sync()?;
        }
        Ok(())
    }

    fn hold(&mut self, awaits_durability: bool, answer: Answer) {
        self.is_awaited |= awaits_durability && self.unsent_since.is_some();
        self.waiting.push_back(Pending { commit: self.tail.lock().last(), awaits_durability, answer });
    }

    /// Only a failure of the WAL is an error here; a refusal is the commit's answer.
    fn commit(&mut self, mut request: CommitRequest, waiter: Waiter) -> Result<()> {
        let (read, written) = (std::mem::take(&mut request.read), std::mem::take(&mut request.written));
        let serials = |table| self.tail.lock().serials.get(&table).map_or(0, |fields| fields.len());
        // Moving provisional ids to real ones can split each container of a bitmap in two.
        let growth = request.changes.iter().map(|change| {
            let ids: usize = change.closures.iter().map(|closure| 2 * closure.versions.len()).sum();
            STAMP_BYTES * (2 + change.closures.len() + serials(change.table)) + ids
        });
        let bytes = request.encoded_len() + STAMP_BYTES + growth.sum::<usize>();
        self.make_way(bytes)?;
        let is_synchronous = !request.asynchronous;
        let tables = read.iter().map(|read| read.table).chain(request.changes.iter().map(|change| change.table));
        let reply = self.check(&request, tables).and_then(|()| {
            if read.iter().any(|read| self.conflicts.changed_since(CommitId(request.snapshot), read)) {
                refuse!(Conflict, "another statement changed rows that this one read");
            }
            self.frames.wal.make_room(self.frame.len() + bytes)?;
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
        self.frames.traces.extend(Some(&waiter.trace).filter(|trace| reply.is_ok() && trace.is_sampled()).cloned());
        self.hold(is_synchronous && reply.is_ok(), Answer::Commit(waiter, reply));
        Ok(())
    }

    fn check(&self, request: &CommitRequest, mut tables: impl Iterator<Item = u64>) -> Result<()> {
        let view = self.context.lease.view();
        self.title.check(&view)?;
        if request.epoch != self.title.epoch.0 {
            refuse!(Conflict, "the writer has restarted since the statement began");
        }
        let is_current =
            |id| view.catalog.defined_at(self.title.branch, id).is_some_and(|at| at <= request.catalog_version);
        if !tables.all(is_current) {
            refuse!(Conflict, "a table's definition changed while the statement ran");
        }
        let tail = self.tail.lock();
        match &tail.flush_failure {
            _ if tail.memory.bytes() < 4 * self.context.limits.flush_bytes => Ok(()),
            Some(cause) if cause.code == Code::DiskFull => Err(cause.clone()),
            Some(cause) => refuse!(QueueFull, "the tail is full, and cannot be flushed: {}", cause.message),
            None => refuse!(QueueFull, "the tail is full until its flush ends; try again"),
        }
    }

    fn stamp(&mut self, request: CommitRequest) -> Result<CommitReply> {
        let CommitRequest { mut changes, provenance, count, stamp_before, idempotency_key, id, .. } = request;
        let (catalog, mut firsts, mut offsets) = (self.context.lease.catalog(), HashMap::new(), HashMap::new());
        for change in &mut changes {
            change.serials = self.tail.lock().serials.get(&change.table).cloned().unwrap_or_default();
            let table = catalog.table_with(self.title.branch, TableId(change.table));
            change.first_version = if table.is_some_and(|table| table.topic.is_some()) {
                let last = offsets.entry(change.table).or_insert(change.serials.get(&OFFSET).copied().unwrap_or(0));
                *last += change.row_count as i64;
                change.serials.insert(OFFSET, *last);
                *last as u64 - change.row_count + 1
            } else {
                let used = self.versions_used.entry(change.table).or_default();
                let first = VersionId::allot(self.title.epoch, *used, change.row_count);
                *used += change.row_count;
                first.ok_or_else(|| error!(Limit, "the table has no version ids left until a restart"))?.0
            };
            // The id that the table's first provisional one becomes.
            let first = *firsts.entry(change.table).or_insert(change.first_version);
            change.closures.iter_mut().try_for_each(|closure| quire_store::give_ids(closure, first))?;
            change.provenance = change.provenance.take().filter(|own| Some(own) != provenance.as_ref());
        }
        let mut tail = self.tail.lock();
        let (number, time) = (tail.last().0 + 1, tail.stamp(self.context.now(), Timestamp::end(stamp_before)));
        let time = time.ok_or_else(|| error!(Conflict, "a valid period began while the statement ran"))?;
        // Only now, so that a refused commit leaves no gap.
        for (topic, last) in offsets {
            tail.serials.entry(topic).or_default().insert(OFFSET, last);
        }
        drop(tail);
        let stamp = Some(Stamp { commit: number, time: time.0, provenance, valid_to: None });
        let commit = Commit { stamp, changes, count, idempotency_key, request: id };
        let reply = quire_store::answers::reply_to(&commit);
        self.add(commit, CommitId(number), time);
        self.commits += 1;
        Ok(reply)
    }

    fn add(&mut self, commit: Commit, id: CommitId, time: Timestamp) {
        let encoded = Bytes::from(commit.encode_to_vec());
        // The encoding of one more element of `Frame.commits`.
        prost::encoding::bytes::encode(1, &encoded, &mut self.frame);
        self.count += 1;
        self.unsent_since.get_or_insert_with(Instant::now);
        let added = tokio::time::Instant::now();
        self.tail.lock().push(Logged { id, time, encoded, added, has_changes: is_write(&commit) });
    }

    fn send(&mut self) -> Result<()> {
        self.is_awaited = false;
        if self.unsent_since.take().is_some() {
            let tail = self.tail.lock();
            let durable = Durable { commit: tail.last(), time: tail.last_time(), next_frame: 0, count: self.count };
            drop(tail);
            self.frames.send(std::mem::take(&mut self.frame).into(), durable)?;
            self.fsyncs += 1;
        }
        Ok(())
    }

    /// Waits until every commit is durable.
    fn sync(&mut self) -> Result<()> {
        if self.frames.is_full() {
            self.land(true)?;
        }
        self.send()?;
        self.land(true)
    }

    /// Notes the frames that have landed, and gives the answers that waited for no more than those.
    fn land(&mut self, waits: bool) -> Result<()> {
        while let Some(durable) = self.frames.landed(waits)? {
            let mut tail = self.tail.lock();
            (tail.durable, self.durable_count) = (durable, durable.count);
            if tail.is_large(&self.context) {
                self.flush_due.notify_one();
            }
        }
        let mut tail = self.tail.lock();
        let is_held = |pending: &Pending| pending.awaits_durability && pending.commit > tail.durable.commit;
        let ready = self.waiting.iter().position(is_held).unwrap_or(self.waiting.len());
        let answered = self.waiting.range(..ready).next_back().map_or(CommitId(0), |pending| pending.commit);
        let shown = answered.max(tail.durable.commit);
        tail.show(shown);
        drop(tail);
        for Pending { answer, .. } in self.waiting.drain(..ready) {
            match answer {
                Answer::Commit(waiter, reply) => drop(waiter.reply.send(reply)),
                Answer::Sync(done) => drop(done.send(Ok(()))),
            }
        }
        Ok(())
    }
}
