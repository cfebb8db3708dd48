//! Moves the tail into segments: files, then the manifest, then the catalog, and only then the WAL's trim.

use std::sync::{Arc, mpsc};
use std::time::Duration;

use parking_lot::Mutex;
use prost::Message as _;
use quire_model::{BranchId, Code, CommitId, Epoch, Result, TableId, error};
use quire_proto::{Commit, Manifest, Placement, Refusal};
use quire_store::Staging;
use tokio::sync::Notify;
use tokio_util::sync::CancellationToken;

use crate::Context;
use crate::log::{Message, sync};
use crate::tail::Tail;

const RETRY_AFTER: Duration = Duration::from_secs(1);

pub struct Flusher {
    context: Arc<Context>,
    /// Locked for the whole of a flush.
    placement: tokio::sync::Mutex<Placement>,
    tail: Arc<Mutex<Tail>>,
    log: mpsc::Sender<Message>,
}

impl Flusher {
    pub fn new(
        context: Arc<Context>,
        placement: Placement,
        tail: Arc<Mutex<Tail>>,
        log: mpsc::Sender<Message>,
    ) -> Self {
        Self { context, placement: placement.into(), tail, log }
    }

    /// Flushes by size and by age, until the branch closes.
    pub async fn run(self: Arc<Self>, flush_due: Arc<Notify>, closed: CancellationToken) {
        let limits = self.context.limits;
        while closed
            .run_until_cancelled(tokio::time::timeout(limits.flush_age / 4, flush_due.notified()))
            .await
            .is_some()
        {
            let is_due = {
                let tail = self.tail.lock();
                tail.bytes >= limits.flush_bytes
                    || tail.oldest_change().is_some_and(|added| added.elapsed() >= limits.flush_age)
            };
            if is_due && let Err(cause) = self.flush().await {
                tracing::warn!(%cause, "the tail stays in the WAL");
                closed.run_until_cancelled(tokio::time::sleep(RETRY_AFTER)).await;
                flush_due.notify_one();
            }
        }
    }

    pub async fn idle(&self) {
        drop(self.placement.lock().await);
    }

    pub async fn flush(&self) -> Result<()> {
        let mut placement = self.placement.lock().await;
        let outcome = self.flush_under(&mut placement).await;
        self.tail.lock().flush_failure = outcome.clone().err();
        outcome
    }

    async fn flush_under(&self, placement: &mut Placement) -> Result<()> {
        sync(&self.log).await?;
        let (manifest, commits) = {
            let tail = self.tail.lock();
            let (durable, next_frame) = tail.durable;
            let commits: Vec<_> = tail.between(CommitId(0), durable).map(|commit| commit.encoded.clone()).collect();
            (Manifest { next_frame, ..tail.manifest.as_ref().clone() }, commits)
        };

        let Context { coordinator, catalog, files, limits, .. } = self.context.as_ref();
        let (branch, catalog) = (BranchId(placement.branch), catalog.current());
        let definition = |table: TableId| catalog.table_with(branch, table).cloned();
        if commits.is_empty() && manifest.tables.keys().all(|table| definition(TableId(*table)).is_some()) {
            return Ok(());
        }
        let commits =
            commits.into_iter().map(|commit| Commit::decode(commit).map_err(|cause| error!(Internal, "{cause}")));
        let mut staging = Staging::new(files.clone(), branch, Epoch(placement.epoch));
        let (manifest, file) = quire_store::flush(manifest, commits, definition, limits.sizes, &mut staging).await?;

        let published = Placement { manifest: Some(file), ..placement.clone() };
        let was_refused = |refusal: &Refusal| refusal.sqlstate != Code::OutcomeUnknown.sqlstate();
        staging
            .offer(coordinator.publish(published.clone()), |outcome| outcome.as_ref().is_err_and(was_refused))
            .await?;
        let before_frame = manifest.next_frame;
        self.tail.lock().flushed(manifest);
        let _ = self.log.send(Message::Trim { before_frame });
        // Readers get the manifest from the writer, so nobody reads the one that it replaces.
        if let Some(replaced) = std::mem::replace(placement, published).manifest
            && let Err(cause) = files.objects.delete(&replaced.path).await
        {
            tracing::warn!(%cause, "a replaced manifest stays until the next start");
        }
        Ok(())
    }
}
