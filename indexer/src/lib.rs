//! The indexer role: the lazy phase, which never changes a source row and never delays a commit.
//!
//! It follows each branch, compacts its segments, builds their side files, and collects the files that nothing needs
//! any more.

mod collect;
mod policy;
mod wanted;

use std::collections::HashMap;
use std::sync::Arc;
use std::time::Duration;

use async_trait::async_trait;
use parking_lot::Mutex;
use quire_model::{BranchId, CommitId, Result, Table, TableId, error};
use quire_proto::{CatchUpRequest, EditRequest, Empty, FlushRequest, Refusal, SyncRequest};
use quire_store::{Branches, CatalogCopy, Compaction, Files, Sizes, Snapshot, Staging};
use tokio::time::Instant;
use tokio_util::sync::CancellationToken;

use crate::policy::{Effort, Policy};

/// A branch with no commit for this many rounds is idle. Work that failed waits as long.
const QUIET_ROUNDS: u32 = 10;

pub struct Indexer {
    catalog: CatalogCopy,
    branches: Arc<Branches>,
    files: Files,
    sizes: Sizes,
    round: Duration,
    /// Held while compacting, so one compaction's memory is all that the node needs.
    compacting: tokio::sync::Mutex<()>,
    followed: Mutex<HashMap<BranchId, Followed>>,
    /// The pins' releases and the catalog's version as of the last whole collection.
    collected: Mutex<Option<(u64, u64)>>,
    stop: CancellationToken,
}

#[derive(Clone, Copy)]
struct Followed {
    head: CommitId,
    head_since: Instant,
    /// The manifest's number, the catalog's version, the count of damaged files and the effort with which nothing was
    /// left to do.
    settled: Option<(u64, u64, usize, Effort)>,
}

impl Indexer {
    /// Collects what an earlier run left, and then works once each `round`.
    pub async fn start(
        catalog: CatalogCopy,
        branches: Arc<Branches>,
        files: Files,
        sizes: Sizes,
        round: Duration,
    ) -> Arc<Self> {
        // Queries keep the other cores.
        let (sizes, (compacting, followed, collected, stop)) = (Sizes { encoders: 1, ..sizes }, Default::default());
        let indexer = Arc::new(Self { catalog, branches, files, sizes, round, compacting, followed, collected, stop });
        indexer.collect_or_warn().await;
        let working = indexer.clone();
        tokio::spawn(async move { working.stop.run_until_cancelled(working.work()).await });
        indexer
    }

    /// Gives up any compaction under way.
    pub async fn stop(&self) {
        self.stop.cancel();
        drop(self.compacting.lock().await);
    }

    async fn work(&self) {
        let mut failed: HashMap<BranchId, Instant> = HashMap::new();
        loop {
            tokio::time::sleep(self.round).await;
            let catalog = self.catalog.current();
            self.followed.lock().retain(|branch, _| catalog.has_branch(*branch));
            failed.retain(|_, at| at.elapsed() < self.round.saturating_mul(QUIET_ROUNDS));
            for branch in catalog.branches() {
                if !failed.contains_key(&branch)
                    && let Err(cause) = self.follow(branch, None).await
                    && self.catalog.current().has_branch(branch)
                {
                    tracing::warn!(%branch, %cause, "compaction is put off");
                    failed.insert(branch, Instant::now());
                }
            }
            self.collect_or_warn().await;
        }
    }

    /// Does the work that is due for the branch's durable commits, and moves its offset past them.
    async fn follow(&self, branch: BranchId, effort: Option<Effort>) -> Result<()> {
        let _alone = self.compacting.lock().await;
        let (mut snapshot, catalog) = (self.branches.snapshot(branch).await?, self.catalog.current());
        // A large write is indexed once a manifest lists it.
        let waits = |table: &Arc<Table>| {
            snapshot.table(table.id).has_staged() && wanted::sides(&catalog, table).is_ok_and(|sides| !sides.is_empty())
        };
        if catalog.tables(branch).any(waits) {
            self.branches.writer.flush(FlushRequest { branch: branch.0 }).await?;
            snapshot = self.branches.snapshot(branch).await?;
        }
        let known = self.followed.lock().get(&branch).copied();
        let head_since =
            known.filter(|known| known.head == snapshot.head).map_or_else(Instant::now, |known| known.head_since);
        let is_idle = head_since.elapsed() >= self.round.saturating_mul(QUIET_ROUNDS);
        let effort = effort.unwrap_or(if is_idle { Effort::Idle } else { Effort::Busy });
        let settled = Some((snapshot.manifest.number, catalog.version, self.files.damaged_count(), effort));
        if effort == Effort::Full || known.is_none_or(|known| known.settled != settled) {
            for table in snapshot.manifest.tables.keys() {
                self.compact(branch, TableId(*table), effort).await?;
            }
        }
        self.followed.lock().insert(branch, Followed { head: snapshot.head, head_since, settled });
        let offset = EditRequest { branch: branch.0, epoch: snapshot.epoch.0, edit: None, indexed: snapshot.durable.0 };
        Ok(self.branches.writer.edit(offset).await.map(drop)?)
    }

    /// Each step is published by itself. Flushes may go on adding work, so the steps are bounded by what it first saw.
    async fn compact(&self, branch: BranchId, table: TableId, effort: Effort) -> Result<()> {
        let mut steps_left = None;
        loop {
            let snapshot: Snapshot = self.branches.snapshot(branch).await?;
            let catalog = self.catalog.current();
            let Some(table) = catalog.table_with(branch, table) else { return Ok(()) };
            let compaction = Compaction::new(&snapshot, table, wanted::sides(&catalog, table)?, &self.files).await?;
            let standings = compaction.survey().await?;
            let steps_left = steps_left.get_or_insert(3 * standings.len() + 1);
            let Some(fewer) = steps_left.checked_sub(1) else { return Ok(()) };
            *steps_left = fewer;
            let mut staging = Staging::new(self.files.clone(), branch, snapshot.epoch);
            let edit = match (Policy { branch, effort, sizes: self.sizes }).next(standings, &compaction.closure_files) {
                Some(group) => Some(compaction.run(&group, effort == Effort::Full, self.sizes, &mut staging).await?),
                None => compaction.index_next(self.sizes, &mut staging).await?,
            };
            if edit.is_none() {
                return Ok(());
            }
            let (request, writer) = (
                EditRequest { branch: branch.0, epoch: snapshot.epoch.0, edit, indexed: 0 },
                self.branches.writer.clone(),
            );
            // On a task of its own, so that the files' pins end with the request, even if the caller leaves.
            tokio::spawn(async move { staging.offer(writer.edit(request)).await })
                .await
                .map_err(std::io::Error::from)??;
            self.collect_or_warn().await;
        }
    }
}

#[async_trait]
impl quire_proto::Indexer for Indexer {
    async fn catch_up(&self, CatchUpRequest { branch, compacts }: CatchUpRequest) -> Result<Empty, Refusal> {
        let work = async {
            match compacts {
                true => self.branches.writer.flush(FlushRequest { branch }).await?,
                false => self.branches.writer.sync(SyncRequest { branch, through: None }).await?,
            };
            self.follow(BranchId(branch), compacts.then_some(Effort::Full)).await?;
            self.collect().await
        };
        self.stop
            .run_until_cancelled(work)
            .await
            .unwrap_or_else(|| Err(error!(Unavailable, "the indexer has stopped")))?;
        Ok(Empty {})
    }
}
