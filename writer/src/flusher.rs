//! Publishes a branch's manifests, for flushes and for the indexer's edits.
//!
//! A flush moves the tail into segments: files, then the manifest, then the catalog, and only then the WAL's trim.

use std::sync::{Arc, mpsc};
use std::time::Duration;

use parking_lot::Mutex;
use prost::Message as _;
use quire_model::{BranchId, CommitId, Epoch, Result, TableId, error};
use quire_proto::{Commit, Edit, Manifest, Placement};
use quire_store::{Staging, manifest};
use tokio::sync::Notify;
use tokio_util::sync::CancellationToken;

use crate::Context;
use crate::log::{Message, sync};
use crate::tail::Tail;

const RETRY_AFTER: Duration = Duration::from_secs(1);

pub struct Flusher {
    context: Arc<Context>,
    /// Locked for the whole of a flush or an edit.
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
        sync(&self.log, None).await?;
        let (mut manifest, commits) = {
            let tail = self.tail.lock();
            let commits = tail.between(CommitId(0), tail.durable.commit).map(|commit| commit.encoded.clone());
            (
                Manifest { next_frame: tail.durable.next_frame, ..tail.manifest.as_ref().clone() },
                commits.collect::<Vec<_>>(),
            )
        };
        if commits.is_empty() {
            return Ok(());
        }
        let (catalog, mut staging) = (self.context.catalog.current(), self.staging(placement));
        let definition = |table: TableId| catalog.table_with(BranchId(placement.branch), table).cloned();
        let commits =
            commits.into_iter().map(|commit| Commit::decode(commit).map_err(|cause| error!(Internal, "{cause}")));
        quire_store::flush(&mut manifest, commits, definition, self.context.limits.sizes, &mut staging).await?;
        let before_frame = manifest.next_frame;
        self.publish(placement, manifest, staging).await?;
        let _ = self.log.send(Message::Trim { before_frame });
        Ok(())
    }

    pub async fn edit(&self, edit: Edit) -> Result<()> {
        let mut placement = self.placement.lock().await;
        let (mut manifest, staging) = (self.tail.lock().manifest.as_ref().clone(), self.staging(&placement));
        manifest::edit(&mut manifest, edit)?;
        self.publish(&mut placement, manifest, staging).await
    }

    fn staging(&self, placement: &Placement) -> Staging {
        Staging::new(self.context.files.clone(), BranchId(placement.branch), Epoch(placement.epoch))
    }

    /// The new files stay pinned until readers are given the manifest that lists them.
    async fn publish(&self, placement: &mut Placement, mut manifest: Manifest, mut staging: Staging) -> Result<()> {
        let (branch, catalog) = (BranchId(placement.branch), self.context.catalog.current());
        manifest.indexed = self.tail.lock().indexed.0;
        let file =
            manifest::write(&mut manifest, |table| catalog.table_with(branch, table).is_some(), &mut staging).await?;
        let published = Placement { manifest: Some(file), ..placement.clone() };
        staging.offer(self.context.coordinator.publish(published.clone())).await?;
        self.tail.lock().flushed(manifest);
        *placement = published;
        Ok(())
    }
}
