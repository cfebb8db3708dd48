//! The writer role: it orders each branch's commits, makes them durable, and flushes them to segments.
//!
//! It plans nothing and reads no table. A reader prepares a write on a snapshot, and the writer checks only the
//! commits that came after that snapshot.

mod branch;
mod conflicts;
mod flusher;
mod log;
mod tail;
mod turns;

use std::collections::HashMap;
use std::sync::Arc;
use std::sync::atomic::Ordering;
use std::time::Duration;

use async_trait::async_trait;
use parking_lot::Mutex;
use quire_model::{BranchId, Clock, Error, Result, Timestamp, refuse};
use quire_proto::{
    CommitReply, CommitRequest, Coordinator, EditRequest, Empty, FlushRequest, HeadReply, HeadRequest, Refusal,
    ReserveReply, ReserveRequest, StatusReply, StatusRequest, SyncRequest, TakeTurnRequest, Turn,
};
use quire_store::disk::Disk;
use quire_store::{CatalogCopy, Files, Sizes};
use tokio::sync::{OnceCell, watch};

use crate::branch::Branch;

#[derive(Debug, Clone, Copy)]
pub struct Limits {
    /// The tail is flushed once it is this large, or this old. At four times the size, commits are refused.
    pub flush_bytes: usize,
    pub flush_age: Duration,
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
    pub node: String,
    pub coordinator: Arc<dyn Coordinator>,
    pub catalog: CatalogCopy,
    pub disk: Arc<dyn Disk>,
    pub files: Files,
    pub clock: Arc<dyn Clock>,
    pub limits: Limits,
}

pub struct Writer {
    context: Arc<Context>,
    branches: Mutex<HashMap<BranchId, Arc<OnceCell<Arc<Branch>>>>>,
    failure: watch::Sender<Option<Error>>,
}

impl Writer {
    /// Takes a new epoch of every branch and recovers it. Damage is an error here, and not at the first read.
    pub async fn start(context: Context) -> Result<Arc<Self>> {
        let mut catalog = context.catalog.clone();
        let writer = Arc::new(Self {
            context: Arc::new(context),
            branches: Mutex::default(),
            failure: watch::Sender::default(),
        });
        for branch in catalog.current().branches() {
            if let Err(cause) = writer.branch(branch.0).await {
                writer.stop().await;
                return Err(cause);
            }
        }
        writer.forget_dropped().await;
        let watching = Arc::downgrade(&writer);
        tokio::spawn(async move {
            while catalog.changed().await.is_some()
                && let Some(writer) = watching.upgrade()
            {
                writer.forget_dropped().await;
            }
        });
        Ok(writer)
    }

    async fn branch(&self, id: u64) -> Result<Arc<Branch>> {
        if !self.context.catalog.current().has_branch(BranchId(id)) {
            refuse!(UnknownDatabase, "the branch has been dropped");
        }
        let cell = self.branches.lock().entry(BranchId(id)).or_default().clone();
        if let Some(open) = cell.get() {
            return Ok(open.clone());
        }
        // On a task of its own, so that a caller who leaves cannot stop it between two steps.
        let (context, failure) = (self.context.clone(), self.failure.clone());
        let opening = tokio::spawn(async move {
            cell.get_or_try_init(|| Branch::open(BranchId(id), context, failure)).await.cloned()
        });
        opening.await.map_err(std::io::Error::from)?
    }

    fn open_branches(&self) -> Vec<Arc<Branch>> {
        self.branches.lock().values().filter_map(|cell| cell.get().cloned()).collect()
    }

    /// Closes the branches that were dropped, and removes their WALs.
    async fn forget_dropped(&self) {
        let (catalog, disk) = (self.context.catalog.current(), &self.context.disk);
        let is_dropped = |id: BranchId| id.0 < catalog.next_id && !catalog.has_branch(id);
        for branch in self.open_branches().into_iter().filter(|branch| is_dropped(branch.id)) {
            self.branches.lock().remove(&branch.id);
            branch.close().await;
        }
        let dropped = |folder: &String| folder.parse().is_ok_and(|id| is_dropped(BranchId(id)));
        if let Err(cause) =
            disk.list("").and_then(|all| all.into_iter().filter(dropped).try_for_each(|wal| disk.remove(&wal)))
        {
            tracing::warn!(%cause, "the WAL of a dropped branch stays");
        }
    }

    /// Waits until a branch has stopped because a write to its WAL failed.
    pub async fn failed(&self) -> Error {
        let mut failure = self.failure.subscribe();
        loop {
            if let Some(cause) = failure.borrow_and_update().clone() {
                return cause;
            }
            let _ = failure.changed().await;
        }
    }

    /// Flushes each branch, so that the next start has nothing to replay.
    pub async fn flush_all(&self) {
        for branch in self.open_branches() {
            if let Err(cause) = branch.flush().await {
                tracing::warn!(%cause, "the tail stays in the WAL");
            }
        }
    }

    /// Closes each branch, and leaves its tail in the WAL.
    pub async fn stop(&self) {
        for branch in self.open_branches() {
            branch.close().await;
        }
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
        Ok(branch.tail.lock().head(&request, self.context.clock.now())?)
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
        Ok(StatusReply { node: self.context.node.clone(), epoch: branch.epoch.0, head: head.0, indexed: indexed.0 })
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
        let _place = branch.place_in(&branch.turn_queue, 0)?;
        let id = branch.turns.take(request.tables).await;
        Ok(Turn { branch: request.branch, id, lease_ms: self.context.limits.turn_lease.as_millis() as u64 })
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
