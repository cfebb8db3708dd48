//! A node's copies of its branches, which each read brings up to the writer's head.

use std::collections::HashMap;
use std::sync::Arc;
use std::sync::atomic::{AtomicU64, Ordering};

use async_trait::async_trait;
use parking_lot::Mutex;
use prost::Message;
use quire_model::catalog::Catalog;
use quire_model::memory::Claim;
use quire_model::{BranchId, CommitId, Epoch, Error, Result, Timestamp, error};
use quire_proto::{
    BlocksReply, BlocksRequest, Commit, HeadRequest, HoldingsReply, HoldingsRequest, Manifest, Node, Refusal,
    SyncRequest, Writer,
};

use crate::{Files, Lease, Snapshot, Visits};

/// The roles of a node share these, so the files of every snapshot on the node are pinned from the start.
pub struct Branches {
    pub writer: Arc<dyn Writer>,
    pub lease: Lease,
    pub visits: Visits,
    pub files: Files,
    copies: Mutex<HashMap<BranchId, Arc<Copy>>>,
}

/// One request for the head is under way at a time, and all who came before it share its answer.
struct Copy {
    latest: Mutex<Snapshot>,
    /// The memory of its tail.
    tail: Mutex<Claim>,
    asked: AtomicU64,
    /// The last request that was answered, and its refusal.
    answered: tokio::sync::Mutex<(u64, Option<Error>)>,
}

impl Branches {
    pub fn new(writer: Arc<dyn Writer>, lease: Lease, files: Files) -> Self {
        Self { writer, lease, files, visits: Visits::default(), copies: Mutex::default() }
    }

    /// A snapshot that holds every commit acknowledged before this call. It suits the catalog that the node has after it.
    pub async fn snapshot(&self, branch: BranchId) -> Result<Snapshot> {
        let new = || {
            let (latest, asked, answered) = Default::default();
            Arc::new(Copy { latest, asked, answered, tail: self.files.budget.claim().into() })
        };
        let copy = self.copies.lock().entry(branch).or_insert_with(new).clone();
        let earlier = copy.asked.load(Ordering::SeqCst);
        let mut answered = copy.answered.lock().await;
        if answered.0 <= earlier {
            let number = copy.asked.fetch_add(1, Ordering::SeqCst) + 1;
            *answered = (number, self.follow(branch, &copy).await.err());
        }
        answered.1.clone().map_or_else(|| Ok(copy.latest.lock().clone()), Err)
    }

    async fn follow(&self, branch: BranchId, copy: &Copy) -> Result<()> {
        let request = {
            let Snapshot { epoch, head, manifest, .. } = &*copy.latest.lock();
            HeadRequest {
                branch: branch.0,
                epoch: epoch.0,
                flushed: manifest.commit,
                head: head.0,
                manifest: manifest.number,
            }
        };
        let (reply, pins) = (self.writer.head(request).await?, &self.files.pins);
        self.lease.held_when(|view| view.catalog.version >= reply.catalog_version).await?;
        let mut latest = copy.latest.lock();
        if reply.manifest.is_some() || !reply.commits.is_empty() {
            let mut next = match reply.manifest {
                Some(manifest) => latest.with_manifest(Epoch(reply.epoch), manifest, pins)?,
                None => latest.clone(),
            };
            let mut tail = copy.tail.lock();
            let kept = if (next.epoch, next.manifest.commit) == (latest.epoch, latest.manifest.commit) {
                tail.bytes()
            } else {
                0
            };
            tail.resize(kept + reply.commits.iter().map(|commit| commit.len()).sum::<usize>());
            for commit in reply.commits {
                let commit = Commit::decode(commit).map_err(|cause| error!(Damaged, "a commit is damaged: {cause}"))?;
                next.apply(commit, pins)?;
            }
            *latest = next;
        }
        (latest.now, latest.durable) = (Timestamp(reply.now), CommitId(reply.durable));
        latest.settled = Timestamp(reply.durable_time);
        Ok(())
    }

    /// A snapshot that is settled through the time, unless that is still to come.
    pub async fn snapshot_through(&self, branch: BranchId, time: Timestamp) -> Result<Snapshot> {
        self.writer.sync(SyncRequest { branch: branch.0, through: Some(time.0) }).await?;
        self.snapshot(branch).await
    }

    /// Brings these copies up to date, so that each pins what its branch refers to, and nothing that it has let go.
    pub async fn refresh(&self, branches: Vec<BranchId>) -> Result<HashMap<BranchId, Arc<Manifest>>> {
        let (mut manifests, exists) = (HashMap::new(), |branch| self.lease.catalog().has_branch(branch));
        for branch in branches.into_iter().filter(|branch| exists(*branch)) {
            match self.snapshot(branch).await {
                Err(cause) if exists(branch) => return Err(cause),
                outcome => manifests.extend(outcome.map(|snapshot| (branch, snapshot.manifest))),
            }
        }
        self.forget_dropped(&self.lease.catalog());
        Ok(manifests)
    }

    /// Lets go of the branches and tables that have been dropped.
    fn forget_dropped(&self, catalog: &Catalog) {
        let mut copies = self.copies.lock();
        copies.retain(|branch, _| branch.0 >= catalog.next_id || catalog.has_branch(*branch));
        for (branch, copy) in copies.iter().filter(|(branch, _)| catalog.has_branch(**branch)) {
            copy.latest
                .lock()
                .forget(|table| table.0 < catalog.next_id && catalog.table_with(*branch, table).is_none());
        }
    }
}

#[async_trait]
impl Node for Branches {
    async fn blocks(&self, request: BlocksRequest) -> Result<BlocksReply, Refusal> {
        Ok(self.files.cache.serve(request).await?)
    }

    async fn holdings(&self, request: HoldingsRequest) -> Result<HoldingsReply, Refusal> {
        if let Some(version) = request.roster {
            self.lease.held_when(|view| view.roster.version >= version).await?;
            let copied = self.copies.lock().keys().copied().collect();
            self.refresh(copied).await?;
        }
        let (pins, damaged, visited) = (&self.files.pins, self.files.damaged(), self.visits.in_use());
        let releases = pins.releases();
        let pins = if request.wants_pins { pins.paths().into_iter().collect() } else { Vec::new() };
        Ok(HoldingsReply { pins, releases, damaged, visited })
    }
}
