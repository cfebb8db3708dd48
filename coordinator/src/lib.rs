//! The coordinator role: the catalog and each branch's placement, as an `openraft` state machine.
//!
//! The group has one voter, this node. Nothing here is on the path of a read or a commit.

mod followers;
mod log;
mod machine;
mod raft_types;
mod state;

use std::collections::BTreeMap;
use std::sync::Arc;
use std::time::Duration;

use async_trait::async_trait;
use openraft::{BasicNode, Config, Raft, ServerState, SnapshotPolicy};
use prost::Message;
use quire_model::{Error, Result, error};
use quire_proto::command::Kind;
use quire_proto::{
    AnchorsReply, AuditAnchor, Command, Definition, Empty, FollowCatalogReply, FollowCatalogRequest, HistoryReply,
    Placement, Refusal, TakeEpochRequest,
};
use quire_store::disk::Disk;

use crate::followers::Followers;
use crate::log::Log;
use crate::machine::Machine;
use crate::raft_types::{Alone, Types};

const NODE_ID: u64 = 1;
const START_WITHIN: Duration = Duration::from_secs(60);
/// How long a node's request for a later catalog is held open.
const HEARTBEAT: Duration = Duration::from_secs(1);

pub struct Coordinator {
    raft: Raft<Types>,
    log: Log,
    machine: Machine,
    followers: Followers,
    /// One proposal at a time, so that the log space set aside for it is still there when Raft appends it.
    proposing: tokio::sync::Mutex<()>,
}

fn stopped(cause: impl std::fmt::Display) -> Error {
    error!(Unavailable, "the coordinator has stopped: {cause}")
}

impl Coordinator {
    /// Recovers the log, and returns once this node leads and has applied all of it.
    pub async fn start(node: &str, disk: Arc<dyn Disk>, snapshot_every: u64) -> Result<Arc<Self>> {
        let log = Log::recover(disk)?;
        let machine = Machine::recover(log.clone())?;
        let config = Config {
            snapshot_policy: SnapshotPolicy::LogsSinceLast(snapshot_every),
            max_in_snapshot_log_to_keep: 0,
            ..Config::default()
        };
        let config = Arc::new(config.validate().map_err(stopped)?);
        let raft = Raft::new(NODE_ID, config, Alone, log.clone(), machine.clone()).await.map_err(stopped)?;
        let coordinator = Self { raft, log, machine, followers: Followers::default(), proposing: Default::default() };
        if let Err(cause) = coordinator.lead(node).await {
            coordinator.stop().await;
            return Err(cause);
        }
        Ok(Arc::new(coordinator))
    }

    async fn lead(&self, node: &str) -> Result<()> {
        if self.log.is_empty() {
            self.raft.initialize(BTreeMap::from([(NODE_ID, BasicNode::new(node))])).await.map_err(stopped)?;
        }
        let caught_up = |now: &openraft::RaftMetrics<u64, BasicNode>| {
            now.state == ServerState::Leader && now.last_applied.is_some_and(|id| Some(id.index) == now.last_log_index)
        };
        self.raft.wait(Some(START_WITHIN)).metrics(caught_up, "leading").await.map(drop).map_err(stopped)
    }

    /// Waits until a fault of this node has stopped Raft.
    pub async fn failed(&self) -> Error {
        match self.raft.metrics().wait_for(|now| now.running_state.is_err()).await {
            Ok(now) => now.running_state.as_ref().map_or_else(stopped, |()| stopped("no cause")),
            Err(cause) => stopped(cause),
        }
    }

    pub async fn stop(&self) {
        if let Err(cause) = self.raft.shutdown().await {
            tracing::warn!(%cause, "Raft did not stop cleanly");
        }
    }

    async fn propose(&self, kind: Kind) -> Result<Placement> {
        let command = Command { kind: Some(kind) };
        let _alone = self.proposing.lock().await;
        self.log.make_room(command.encoded_len()).await?;
        let written = self.raft.client_write(command).await;
        written.map_err(|cause| error!(OutcomeUnknown, "the coordinator stopped during the change: {cause}"))?.data
    }
}

#[async_trait]
impl quire_proto::Coordinator for Coordinator {
    async fn follow_catalog(&self, request: FollowCatalogRequest) -> Result<FollowCatalogReply, Refusal> {
        self.followers.heard(request.node, request.applied.unwrap_or(0));
        let mut state = self.machine.watch();
        let later = state.wait_for(|applied| request.applied.is_none_or(|known| applied.state.version() > known));
        let later = tokio::time::timeout(HEARTBEAT, later).await.ok().and_then(Result::ok);
        Ok(FollowCatalogReply { catalog: later.map(|applied| applied.state.catalog()) })
    }

    async fn define(&self, definition: Definition) -> Result<Empty, Refusal> {
        let version = definition.based_on + 1;
        self.propose(Kind::Define(definition)).await?;
        self.followers.reach(version).await;
        Ok(Empty {})
    }

    async fn take_epoch(&self, request: TakeEpochRequest) -> Result<Placement, Refusal> {
        Ok(self.propose(Kind::TakeEpoch(request)).await?)
    }

    async fn publish(&self, placement: Placement) -> Result<Empty, Refusal> {
        self.propose(Kind::Publish(placement)).await?;
        Ok(Empty {})
    }

    async fn history(&self, _: Empty) -> Result<HistoryReply, Refusal> {
        Ok(HistoryReply { definitions: self.machine.watch().borrow().state.history() })
    }

    async fn anchor(&self, anchor: AuditAnchor) -> Result<Empty, Refusal> {
        self.propose(Kind::Anchor(anchor)).await?;
        Ok(Empty {})
    }

    async fn anchors(&self, _: Empty) -> Result<AnchorsReply, Refusal> {
        Ok(AnchorsReply { anchors: self.machine.watch().borrow().state.anchors.values().cloned().collect() })
    }
}

#[cfg(test)]
mod tests {
    use openraft::StorageError;
    use openraft::testing::{StoreBuilder, Suite};
    use quire_model::catalog::{CLUSTER, Level, first_entries};
    use quire_proto::Coordinator as _;
    use quire_store::disk::LocalDisk;
    use tempfile::TempDir;

    use super::*;

    fn disk(folder: &TempDir) -> Arc<dyn Disk> {
        Arc::new(LocalDisk::open(folder.path()).unwrap())
    }

    struct InTemporaryFolder;

    impl StoreBuilder<Types, Log, Machine, TempDir> for InTemporaryFolder {
        async fn build(&self) -> Result<(TempDir, Log, Machine), StorageError<u64>> {
            let folder = tempfile::tempdir().unwrap();
            let log = Log::recover(disk(&folder)).unwrap();
            Ok((folder, log.clone(), Machine::recover(log).unwrap()))
        }
    }

    #[test]
    fn the_store_passes_the_suite_of_openraft() {
        Suite::test_all(InTemporaryFolder).unwrap();
    }

    #[tokio::test(flavor = "multi_thread")]
    async fn the_catalog_and_the_epochs_outlive_snapshots_and_restarts() {
        let (folder, mut version, mut last_epoch) = (tempfile::tempdir().unwrap(), 0, 0);
        for _ in 0..4 {
            let coordinator = Coordinator::start("node", disk(&folder), 5).await.unwrap();
            for _ in 0..7 {
                let namespace = Level::Namespace.entry(CLUSTER, 10 + version, &format!("n{version}"));
                let put = if version == 0 { first_entries(Default::default()) } else { vec![namespace] };
                let definition = Definition { based_on: version, put, ..Default::default() };
                coordinator.define(definition.clone()).await.unwrap();
                assert_eq!(coordinator.define(definition).await.unwrap_err().sqlstate, "40001");
                version += 1;
            }
            let placement = coordinator.take_epoch(TakeEpochRequest { branch: 4 }).await.unwrap();
            assert!(placement.epoch > last_epoch);
            let fenced = coordinator.publish(Placement { epoch: last_epoch, ..placement.clone() }).await;
            assert_eq!(fenced.unwrap_err().sqlstate, "57P03");
            last_epoch = placement.epoch;
            assert_eq!(coordinator.machine.watch().borrow().state.catalog().entries.len() as u64, version + 4);
            coordinator.stop().await;
        }
        assert!(Log::recover(disk(&folder)).unwrap().snapshot().is_some());
    }
}
