//! A node's copies of its branches, which each read brings up to the writer's head.

use std::collections::HashMap;
use std::sync::Arc;

use parking_lot::Mutex;
use prost::Message;
use quire_model::catalog::Catalog;
use quire_model::{BranchId, CommitId, Epoch, Result, Timestamp, error};
use quire_proto::{Commit, HeadRequest, SyncRequest, Writer};

use crate::{Pins, Snapshot};

/// The roles of a node share these, so the files of every snapshot on the node are pinned from the start.
pub struct Branches {
    pub writer: Arc<dyn Writer>,
    pins: Pins,
    copies: Mutex<HashMap<BranchId, Arc<Mutex<Snapshot>>>>,
}

impl Branches {
    pub fn new(writer: Arc<dyn Writer>, pins: Pins) -> Self {
        Self { writer, pins, copies: Mutex::default() }
    }

    /// A snapshot that holds every commit acknowledged before this call.
    pub async fn snapshot(&self, branch: BranchId) -> Result<Snapshot> {
        let copy = self.copies.lock().entry(branch).or_default().clone();
        let request = {
            let Snapshot { epoch, head, manifest, .. } = &*copy.lock();
            HeadRequest {
                branch: branch.0,
                epoch: epoch.0,
                flushed: manifest.commit,
                head: head.0,
                manifest: manifest.number,
            }
        };
        let reply = self.writer.head(request).await?;
        let (epoch, now) = (Epoch(reply.epoch), Timestamp(reply.now));
        let mut latest = copy.lock();
        // Replies can overtake each other. A later one has brought all that an earlier one would.
        if (epoch, now) < (latest.epoch, latest.now) {
            return Ok(latest.clone());
        }
        let mut next = match reply.manifest {
            Some(manifest) if (epoch, manifest.number) > (latest.epoch, latest.manifest.number) => {
                latest.with_manifest(epoch, manifest, &self.pins)?
            }
            _ => latest.clone(),
        };
        for commit in reply.commits {
            let commit = Commit::decode(commit).map_err(|cause| error!(Damaged, "a commit is damaged: {cause}"))?;
            next.apply(commit, &self.pins)?;
        }
        (next.now, next.durable, next.settled) = (now, CommitId(reply.durable), Timestamp(reply.durable_time));
        latest.clone_from(&next);
        Ok(next)
    }

    /// A snapshot that is settled through the time, unless that is still to come.
    pub async fn snapshot_through(&self, branch: BranchId, time: Timestamp) -> Result<Snapshot> {
        self.writer.sync(SyncRequest { branch: branch.0, through: Some(time.0) }).await?;
        self.snapshot(branch).await
    }

    /// Lets go of the branches and tables that have been dropped.
    pub fn forget_dropped(&self, catalog: &Catalog) {
        let mut copies = self.copies.lock();
        copies.retain(|branch, _| branch.0 >= catalog.next_id || catalog.has_branch(*branch));
        for (branch, copy) in copies.iter().filter(|(branch, _)| catalog.has_branch(**branch)) {
            copy.lock().forget(|table| table.0 < catalog.next_id && catalog.table_with(*branch, table).is_none());
        }
    }
}
