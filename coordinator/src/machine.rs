//! The state machine. It lives in memory, and is rebuilt at start from the snapshot and the log.

use std::io::Cursor;

use openraft::storage::RaftStateMachine;
use openraft::{BasicNode, Entry, EntryPayload, LogId, RaftSnapshotBuilder, Snapshot, SnapshotMeta, StoredMembership};
use prost::Message;
use quire_model::{Result, error};
use quire_proto::{CoordinatorState, Placement, RaftSnapshot};
use tokio::sync::watch;

use crate::log::Log;
use crate::raft_types::{Stored, Types, fault, log_id, membership, stored_id, stored_membership};
use crate::state::State;

type Meta = SnapshotMeta<u64, BasicNode>;

#[derive(Clone)]
pub struct Machine {
    applied: watch::Sender<Applied>,
    log: Log,
}

#[derive(Default)]
pub struct Applied {
    last: Option<LogId<u64>>,
    members: StoredMembership<u64, BasicNode>,
    pub state: State,
}

impl Applied {
    fn of(snapshot: &RaftSnapshot) -> Result<Self> {
        let state = CoordinatorState::decode(snapshot.state.clone())
            .map_err(|cause| error!(Damaged, "a Raft snapshot is damaged: {cause}"))?;
        let meta = meta(snapshot);
        Ok(Self { last: meta.last_log_id, members: meta.last_membership, state: State::from_stored(state) })
    }
}

fn meta(snapshot: &RaftSnapshot) -> Meta {
    let members = membership(snapshot.membership.clone().unwrap_or_default());
    Meta {
        last_log_id: snapshot.last_applied.map(log_id),
        last_membership: StoredMembership::new(snapshot.membership_id.map(log_id), members),
        snapshot_id: snapshot.id.clone(),
    }
}

fn stored(meta: &Meta, state: Vec<u8>) -> RaftSnapshot {
    RaftSnapshot {
        id: meta.snapshot_id.clone(),
        last_applied: meta.last_log_id.map(stored_id),
        membership_id: meta.last_membership.log_id().map(stored_id),
        membership: Some(stored_membership(meta.last_membership.membership())),
        state: state.into(),
    }
}

fn sendable(snapshot: &RaftSnapshot) -> Snapshot<Types> {
    Snapshot { meta: meta(snapshot), snapshot: Box::new(Cursor::new(snapshot.state.to_vec())) }
}

impl Machine {
    pub fn recover(log: Log) -> Result<Self> {
        let applied = log.snapshot().as_ref().map(Applied::of).transpose()?.unwrap_or_default();
        Ok(Self { applied: watch::Sender::new(applied), log })
    }

    pub fn watch(&self) -> watch::Receiver<Applied> {
        self.applied.subscribe()
    }
}

impl RaftSnapshotBuilder<Types> for Machine {
    async fn build_snapshot(&mut self) -> Stored<Snapshot<Types>> {
        let snapshot = {
            let applied = self.applied.borrow();
            let snapshot_id = applied.last.map(|id| id.to_string()).unwrap_or_default();
            let meta = Meta { last_log_id: applied.last, last_membership: applied.members.clone(), snapshot_id };
            stored(&meta, applied.state.stored().encode_to_vec())
        };
        self.log.keep_built(snapshot.clone());
        Ok(sendable(&snapshot))
    }
}

impl RaftStateMachine<Types> for Machine {
    type SnapshotBuilder = Self;

    async fn applied_state(&mut self) -> Stored<(Option<LogId<u64>>, StoredMembership<u64, BasicNode>)> {
        let applied = self.applied.borrow();
        Ok((applied.last, applied.members.clone()))
    }

    async fn apply<I: IntoIterator<Item = Entry<Types>> + Send>(
        &mut self,
        entries: I,
    ) -> Stored<Vec<Result<Placement>>> {
        let mut replies = Vec::new();
        self.applied.send_modify(|applied| {
            for entry in entries {
                applied.last = Some(entry.log_id);
                replies.push(match entry.payload {
                    EntryPayload::Normal(command) => applied.state.apply(command),
                    EntryPayload::Blank => Ok(Placement::default()),
                    EntryPayload::Membership(members) => {
                        applied.members = StoredMembership::new(applied.last, members);
                        Ok(Placement::default())
                    }
                });
            }
        });
        Ok(replies)
    }

    async fn get_snapshot_builder(&mut self) -> Self {
        self.clone()
    }

    async fn begin_receiving_snapshot(&mut self) -> Stored<Box<Cursor<Vec<u8>>>> {
        Ok(Box::default())
    }

    async fn install_snapshot(&mut self, meta: &Meta, state: Box<Cursor<Vec<u8>>>) -> Stored<()> {
        let snapshot = stored(meta, state.into_inner());
        let applied = Applied::of(&snapshot).map_err(fault)?;
        self.log.keep_received(snapshot).await?;
        self.applied.send_replace(applied);
        Ok(())
    }

    async fn get_current_snapshot(&mut self) -> Stored<Option<Snapshot<Types>>> {
        Ok(self.log.snapshot().as_ref().map(sendable))
    }
}
