//! The writer role: it orders each branch's commits, makes them durable, and flushes them to segments.
//!
//! It plans nothing and reads no table. A reader prepares a write on a snapshot, and the writer checks only the
//! commits that came after that snapshot.

mod branch;
mod conflicts;
mod flusher;
mod frames;
mod log;
mod recovery;
mod repeats;
mod tail;
mod tenure;
mod turns;

use std::collections::HashMap;
use std::sync::Arc;
use std::sync::atomic::Ordering;
use std::time::Duration;

use async_trait::async_trait;
use futures::future::join_all;
use parking_lot::Mutex;
use quire_model::{BranchId, Clock, Error, Result, Timestamp, error};
use quire_proto::{
    CommitReply, CommitRequest, Coordinator, EditRequest, Empty, FlushRequest, HeadReply, HeadRequest, Refusal,
    ReserveReply, ReserveRequest, Role, StatusReply, StatusRequest, SyncRequest, TakeTurnRequest, Turn,
};
use quire_store::disk::Disk;
use quire_store::{Files, Lease, Sizes, View};
use quire_telemetry::metrics::Readings;
use tokio::sync::SetOnce;
use tokio_util::sync::CancellationToken;

use crate::branch::Branch;
use crate::tenure::Tenure;

#[derive(Debug, Clone, Copy)]
pub struct Limits {
    /// The tail is flushed once it is this large, or this old. At four times the size, commits are refused.
    pub flush_bytes: usize,
    pub flush_age: Duration,
    /// Or once it has this many frames in a shared store, each of which costs a successor a read.
    pub flush_frames: u64,
    /// Of the commits that wait, each counted as at least 16 KiB.
    pub queue_bytes: usize,
    pub wal_file_bytes: usize,
    /// How many written keys are remembered for conflict checks.
    pub recent_keys: usize,
    pub turn_lease: Duration,
    pub sizes: Sizes,
}

impl Limits {
    pub fn within(memory_bytes: usize) -> Self {
        Self {
            flush_bytes: (memory_bytes / 64).clamp(4 << 20, 32 << 20),
            flush_age: Duration::from_secs(120),
            flush_frames: 2000,
            queue_bytes: (memory_bytes / 16).clamp(16 << 20, 128 << 20),
            wal_file_bytes: 16 << 20,
            recent_keys: 1 << 17,
            turn_lease: Duration::from_secs(10),
            sizes: Sizes::within(memory_bytes),
        }
    }
}

/// All that the writer reaches outside itself.
pub struct Context {
    pub coordinator: Arc<dyn Coordinator>,
    pub lease: Lease,
    /// Whether the WAL is in the object store too, so that another node can take over.
    pub is_shared: bool,
    pub disk: Arc<dyn Disk>,
    pub files: Files,
    pub clock: Arc<dyn Clock>,
    pub limits: Limits,
    /// Set when a write to the node's own disk has failed.
    pub failure: SetOnce<Error>,
    /// How often in a row this node has given up on each branch for its damage.
    pub give_ups: Mutex<HashMap<BranchId, u32>>,
}

impl Context {
    /// The clock, which stops at the lease's horizon. So a successor knows a time that this writer has not passed.
    fn now(&self) -> Timestamp {
        self.clock.now().min(self.lease.view().horizon)
    }
}

pub struct Writer {
    context: Arc<Context>,
    tenures: Mutex<HashMap<BranchId, Arc<Tenure>>>,
    stop: CancellationToken,
}

impl Writer {
    /// Takes the branches that the roster gives this node, now and later.
    pub fn start(context: Context) -> Arc<Self> {
        let writer =
            Arc::new(Self { context: Arc::new(context), tenures: Mutex::default(), stop: CancellationToken::new() });
        let watching = writer.clone();
        tokio::spawn(async move { watching.stop.run_until_cancelled(watching.follow_roster()).await });
        writer
    }

    /// Returns once each of its branches is recovered. So damage is an error at the start, and not at the first read.
    pub async fn recovered(&self) -> Result<()> {
        let view = self.context.lease.view();
        for tenure in view.catalog.branches().filter_map(|branch| self.tenure(branch, &view)) {
            tenure.branch().await?;
        }
        self.remove_dropped_wals(&view);
        Ok(())
    }

    async fn follow_roster(&self) -> Result<()> {
        let (lease, mut seen) = (&self.context.lease, (0, 0));
        loop {
            let view = lease.when(|view| (view.roster.version, view.catalog.version) != seen).await?;
            seen = (view.roster.version, view.catalog.version);
            let lost = Vec::from_iter(self.tenures.lock().extract_if(|_, tenure| !tenure.is_in(&lease.view())));
            let own = Vec::from_iter(view.catalog.branches().filter_map(|branch| self.tenure(branch, &view)));
            if !lost.is_empty() {
                join_all(lost.iter().map(|(_, tenure)| tenure.close())).await;
                self.remove_dropped_wals(&view);
            }
            // One at a time, to a writer that has at least two fewer. The latest branch is likely the least busy.
            let fewest = view.roster.serving(Role::Writer).map(|writer| view.roster.branch_count(&writer.name)).min();
            if fewest.is_some_and(|fewest| own.len() > fewest + 1)
                && let Some(tenure) = own.into_iter().max_by_key(|tenure| tenure.id)
            {
                tokio::spawn(async move { tenure.hand_over().await });
            }
        }
    }

    /// Starts it if need be. `None` if the branch is not this node's.
    fn tenure(&self, branch: BranchId, view: &View) -> Option<Arc<Tenure>> {
        let assigned =
            view.roster.assignments.get(&branch.0).filter(|assigned| assigned.writer == self.context.lease.node())?;
        let mut tenures = self.tenures.lock();
        if tenures.get(&branch).is_none_or(|held| held.assignment < assigned.number) && !self.stop.is_cancelled() {
            let earlier = tenures.remove(&branch);
            tenures.insert(branch, Tenure::start(branch, assigned.number, self.context.clone(), earlier));
        }
        tenures.get(&branch).cloned()
    }

    async fn branch(&self, id: u64) -> Result<Arc<Branch>> {
        let (lease, id) = (&self.context.lease, BranchId(id));
        let view = lease.held().await?;
        let elsewhere = || match id.0 < view.catalog.next_id && !view.catalog.has_branch(id) {
            true => error!(UnknownDatabase, "the branch has been dropped"),
            false => error!(Unavailable, "node {} is not the branch's writer", lease.node()),
        };
        self.tenure(id, &view).ok_or_else(elsewhere)?.branch().await
    }

    fn remove_dropped_wals(&self, view: &View) {
        let is_dropped = |id: BranchId, _| id.0 < view.catalog.next_id && !view.catalog.has_branch(id);
        recovery::remove_wals(self.context.disk.as_ref(), is_dropped);
    }

    /// Waits until a branch has stopped because a write to its WAL failed.
    pub async fn failed(&self) -> Error {
        self.context.failure.wait().await.clone()
    }

    fn all(&self) -> Vec<Arc<Tenure>> {
        self.tenures.lock().values().cloned().collect()
    }

    pub fn read_gauges(&self, readings: &Readings) {
        let all = self.all();
        let open = Vec::from_iter(all.iter().filter_map(|tenure| tenure.if_open()));
        let states = [("open", open.len() as u64), ("closed", (all.len() - open.len()) as u64)];
        readings.gauges("branches", "The branches that are this writer's.", "state", &states);
        let most = |of: fn(&Branch) -> u64| open.iter().map(|branch| of(branch)).max().unwrap_or(0);
        let (queued, room) = (most(|branch| branch.queued_bytes() as u64), self.context.limits.queue_bytes as u64);
        readings.gauge("commit_queue_bytes", "The commits that wait in the fullest branch's queue.", queued);
        readings.gauge("commit_queue_limit_bytes", "What one branch's queue holds.", room);
        let lag = most(|branch| {
            let (head, indexed) = branch.tail.lock().progress();
            head.0.saturating_sub(indexed.0)
        });
        readings.gauge("indexer_lag_commits", "How far the indexer is behind, on the branch where that is most.", lag);
    }

    /// Flushes each branch, so that the next start has nothing to replay.
    pub async fn flush_all(&self) {
        for tenure in self.all() {
            tenure.flush().await;
        }
    }

    /// Gives each branch to another writer. The node must have stopped taking work.
    pub async fn hand_over(&self) {
        let view = self.context.lease.view();
        let own = Vec::from_iter(view.catalog.branches().filter_map(|branch| self.tenure(branch, &view)));
        join_all(own.iter().map(|tenure| tenure.hand_over())).await;
    }

    /// Closes each branch, and leaves its tail in the WAL.
    pub async fn stop(&self) {
        self.stop.cancel();
        join_all(self.all().iter().map(|tenure| tenure.close())).await;
        tracing::info!(
            object_bytes = self.context.files.stored_bytes.load(Ordering::Relaxed),
            "stored since the start"
        );
    }
}

#[async_trait]
impl quire_proto::Writer for Writer {
    async fn head(&self, request: HeadRequest) -> Result<HeadReply, Refusal> {
        let branch = self.branch(request.branch).await?;
        let reply = branch.tail.lock().head(&request, self.context.now())?;
        // Only now: the process may have been paused at any point before.
        let view = self.context.lease.view();
        branch.title.check(&view)?;
        Ok(HeadReply { catalog_version: view.catalog.version, ..reply })
    }

    async fn commit(&self, request: CommitRequest) -> Result<CommitReply, Refusal> {
        Ok(self.branch(request.branch).await?.commit(request).await?)
    }

    async fn sync(&self, request: SyncRequest) -> Result<Empty, Refusal> {
        self.branch(request.branch).await?.sync(request.through.map(Timestamp)).await?;
        Ok(Empty {})
    }

    async fn flush(&self, request: FlushRequest) -> Result<Empty, Refusal> {
        self.branch(request.branch).await?.flush().await?;
        Ok(Empty {})
    }

    async fn edit(&self, request: EditRequest) -> Result<Empty, Refusal> {
        self.branch(request.branch).await?.edit(request).await?;
        Ok(Empty {})
    }

    async fn status(&self, request: StatusRequest) -> Result<StatusReply, Refusal> {
        let branch = self.branch(request.branch).await?;
        let (head, indexed) = branch.tail.lock().progress();
        Ok(StatusReply {
            node: self.context.lease.node().into(),
            epoch: branch.title.epoch.0,
            head: head.0,
            indexed: indexed.0,
        })
    }

    async fn reserve(&self, request: ReserveRequest) -> Result<ReserveReply, Refusal> {
        let branch = self.branch(request.branch).await?;
        let mut tail = branch.tail.lock();
        let last = tail.serials.entry(request.table).or_default().entry(request.field).or_default();
        *last += i64::from(request.count);
        Ok(ReserveReply { first: *last - i64::from(request.count) + 1 })
    }

    async fn take_turn(&self, request: TakeTurnRequest) -> Result<Turn, Refusal> {
        let branch = self.branch(request.branch).await?;
        let id = branch.take_turn(request.tables, request.is_for_definition).await?;
        let lease_ms = self.context.limits.turn_lease.as_millis() as u64;
        Ok(Turn { branch: request.branch, id, lease_ms, epoch: branch.title.epoch.0 })
    }

    async fn renew_turn(&self, turn: Turn) -> Result<Empty, Refusal> {
        self.branch(turn.branch).await?.turns.renew(turn.id)?;
        Ok(Empty {})
    }

    async fn end_turn(&self, turn: Turn) -> Result<Empty, Refusal> {
        self.branch(turn.branch).await?.turns.end(turn.id);
        Ok(Empty {})
    }
}
