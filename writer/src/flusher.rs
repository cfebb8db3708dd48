//! Publishes a branch's manifests, for flushes and for the indexer's edits.
//!
//! A flush moves the tail into segments: files, then the manifest, then the catalog, and only then the WAL's trim.

use std::collections::HashSet;
use std::sync::atomic::{AtomicU64, Ordering};
use std::sync::{Arc, mpsc};
use std::time::Duration;

use parking_lot::Mutex;
use prost::Message as _;
use quire_model::{BranchId, Code, CommitId, Epoch, Error, Result, TableId, error};
use quire_proto::{Commit, Edit, Manifest, Placement};
use quire_store::{Staging, answers, layout, manifest};
use tokio::sync::Notify;
use tokio_util::sync::CancellationToken;

use crate::log::{Message, sync};
use crate::tail::Tail;
use crate::{Context, recovery};

const RETRY_AFTER: Duration = Duration::from_secs(1);

pub struct Flusher {
    context: Arc<Context>,
    /// Locked for the whole of a flush or an edit.
    placement: tokio::sync::Mutex<Placement>,
    sequence: Arc<AtomicU64>,
    tail: Arc<Mutex<Tail>>,
    log: mpsc::Sender<Message>,
}

impl Flusher {
    pub fn new(
        context: Arc<Context>,
        placement: Placement,
        sequence: Arc<AtomicU64>,
        tail: Arc<Mutex<Tail>>,
        log: mpsc::Sender<Message>,
    ) -> Self {
        Self { context, placement: placement.into(), sequence, tail, log }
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
                tail.is_large(&self.context)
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
                Manifest {
                    next_frame: tail.durable.next_frame,
                    epoch: placement.epoch,
                    ..tail.manifest.as_ref().clone()
                },
                commits.collect::<Vec<_>>(),
            )
        };
        if commits.is_empty() {
            return Ok(());
        }
        let (catalog, mut staging) = (self.context.lease.catalog(), self.staging(placement));
        let definition = |table: TableId| catalog.table_with(BranchId(placement.branch), table).cloned();
        let commits =
            commits.into_iter().map(|commit| Commit::decode(commit).map_err(|cause| error!(Internal, "{cause}")));
        quire_store::flush(&mut manifest, commits, definition, self.context.limits.sizes, &mut staging).await?;
        let (before_frame, has_earlier_epochs) = (manifest.next_frame, placement.epochs.len() > 1);
        self.publish(placement, manifest, staging).await?;
        let _ = self.log.send(Message::Trim { before_frame });
        if has_earlier_epochs {
            let is_covered = |branch: BranchId, epoch: Option<Epoch>| {
                branch.0 == placement.branch && epoch < Some(Epoch(placement.epoch))
            };
            recovery::remove_wals(self.context.disk.as_ref(), is_covered);
        }
        Ok(())
    }

    pub async fn edit(&self, edit: Edit) -> Result<()> {
        let mut placement = self.placement.lock().await;
        self.tail.lock().stopped.clone().map_or(Ok(()), Err)?;
        let mut manifest = self.tail.lock().manifest.as_ref().clone();
        let staging = self.staging(&placement);
        manifest::edit(&mut manifest, edit)?;
        self.publish(&mut placement, manifest, staging).await
    }

    fn staging(&self, placement: &Placement) -> Staging {
        Staging::new(self.context.files.clone(), BranchId(placement.branch), Epoch(placement.epoch))
    }

    /// The new files stay pinned until readers are given the manifest that lists them.
    async fn publish(&self, placement: &mut Placement, mut manifest: Manifest, mut staging: Staging) -> Result<()> {
        let (branch, view) = (BranchId(placement.branch), self.context.lease.view());
        manifest.indexed = self.tail.lock().indexed.0;
        answers::forget_ended(&mut manifest.answers, &view.roster);
        // If the outcome stays unknown, the next writer may start from this manifest.
        let known = HashSet::<_>::from_iter(layout::files_in(&self.tail.lock().manifest).map(|file| file.path.clone()));
        staging.keep(layout::files_in(&manifest).filter(|file| !known.contains(&file.path)));
        let file =
            manifest::write(&mut manifest, |table| view.catalog.table_with(branch, table).is_some(), &mut staging)
                .await?;
        let sequence = self.sequence.fetch_add(1, Ordering::Relaxed);
        let mut published = Placement { manifest: Some(file), sequence, ..placement.clone() };
        published.epochs.retain(|epoch| *epoch >= manifest.epoch);
        // To the caller it is no conflict if the epoch has been replaced: the next writer can do what was asked.
        let replaced = |cause: Error| {
            if cause.code == Code::Conflict { Error { code: Code::Unavailable, ..cause } } else { cause }
        };
        staging.offer(self.context.coordinator.publish(published.clone())).await.map_err(replaced)?;
        self.tail.lock().flushed(manifest);
        *placement = published;
        Ok(())
    }
}
