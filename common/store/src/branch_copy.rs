//! A node's copy of a branch, which each read brings up to the writer's head.

use std::sync::Arc;

use parking_lot::Mutex;
use prost::Message;
use quire_model::{BranchId, CommitId, Epoch, Result, Timestamp, error};
use quire_proto::{Commit, HeadRequest, Writer};

use crate::Snapshot;

pub struct BranchCopy {
    branch: BranchId,
    writer: Arc<dyn Writer>,
    latest: Mutex<Snapshot>,
}

impl BranchCopy {
    pub fn new(branch: BranchId, writer: Arc<dyn Writer>) -> Self {
        Self { branch, writer, latest: Mutex::default() }
    }

    /// A snapshot that holds every commit acknowledged before this call.
    pub async fn snapshot(&self) -> Result<Snapshot> {
        let request = {
            let latest = self.latest.lock();
            HeadRequest { branch: self.branch.0, epoch: latest.epoch.0, flushed: latest.flushed.0, head: latest.head.0 }
        };
        let reply = self.writer.head(request).await?;
        let (epoch, now) = (Epoch(reply.epoch), Timestamp(reply.now));
        let mut latest = self.latest.lock();
        // Replies can overtake each other. A later one has brought all that an earlier one would.
        if (epoch, now) < (latest.epoch, latest.now) {
            return Ok(latest.clone());
        }
        let mut next = match &reply.manifest {
            Some(manifest) if (epoch, CommitId(manifest.commit)) > (latest.epoch, latest.flushed) => {
                Snapshot::of(epoch, manifest)?
            }
            _ => latest.clone(),
        };
        for commit in reply.commits {
            next.apply(Commit::decode(commit).map_err(|cause| error!(Damaged, "a commit is damaged: {cause}"))?)?;
        }
        next.now = now;
        latest.clone_from(&next);
        Ok(next)
    }
}
