//! `openraft`'s types, and their stored forms.

use std::collections::{BTreeMap, BTreeSet};
use std::io::Cursor;

use openraft::error::{InstallSnapshotError, RPCError, RaftError, Unreachable};
use openraft::network::RPCOption;
use openraft::raft::{
    AppendEntriesRequest, AppendEntriesResponse, InstallSnapshotRequest, InstallSnapshotResponse, VoteRequest,
    VoteResponse,
};
use openraft::{
    BasicNode, CommittedLeaderId, Entry, EntryPayload, LogId, Membership, RaftNetwork, RaftNetworkFactory,
    StorageError, StorageIOError,
};
use quire_model::{Error, error};
use quire_proto::raft_entry::Payload;
use quire_proto::{Command, Placement, RaftEntry, RaftLogId, RaftMembership, RaftVoters};

openraft::declare_raft_types!(pub Types: D = Command, R = Result<Placement, Error>);

pub type Stored<T> = Result<T, StorageError<u64>>;

/// A local fault, which stops Raft.
pub fn fault(cause: Error) -> StorageError<u64> {
    StorageIOError::write(&cause).into()
}

pub fn stored_id(id: LogId<u64>) -> RaftLogId {
    RaftLogId { term: id.leader_id.term, node: id.leader_id.node_id, index: id.index }
}

pub fn log_id(id: RaftLogId) -> LogId<u64> {
    LogId::new(CommittedLeaderId::new(id.term, id.node), id.index)
}

pub fn stored_membership(membership: &Membership<u64, BasicNode>) -> RaftMembership {
    RaftMembership {
        configs: membership
            .get_joint_config()
            .iter()
            .map(|ids| RaftVoters { ids: ids.iter().copied().collect() })
            .collect(),
        addresses: membership.nodes().map(|(id, node)| (*id, node.addr.clone())).collect(),
    }
}

pub fn membership(stored: RaftMembership) -> Membership<u64, BasicNode> {
    let nodes: BTreeMap<_, _> =
        stored.addresses.into_iter().map(|(id, address)| (id, BasicNode::new(address))).collect();
    Membership::new(stored.configs.into_iter().map(|voters| BTreeSet::from_iter(voters.ids)).collect(), nodes)
}

pub fn stored_entry(entry: Entry<Types>) -> RaftEntry {
    let payload = match entry.payload {
        EntryPayload::Blank => None,
        EntryPayload::Normal(command) => Some(Payload::Command(command)),
        EntryPayload::Membership(members) => Some(Payload::Membership(stored_membership(&members))),
    };
    RaftEntry { id: Some(stored_id(entry.log_id)), payload }
}

pub fn entry(stored: RaftEntry) -> Entry<Types> {
    let payload = match stored.payload {
        None => EntryPayload::Blank,
        Some(Payload::Command(command)) => EntryPayload::Normal(command),
        Some(Payload::Membership(members)) => EntryPayload::Membership(membership(members)),
    };
    Entry { log_id: log_id(stored.id.unwrap_or_default()), payload }
}

/// The network of a group with one voter, in which every peer is unreachable.
pub struct Alone;

type Reply<T, E = openraft::error::Infallible> = Result<T, RPCError<u64, BasicNode, RaftError<u64, E>>>;

fn no_peer() -> Unreachable {
    Unreachable::new(&error!(Unavailable, "this coordinator has no peers"))
}

impl RaftNetworkFactory<Types> for Alone {
    type Network = Self;

    async fn new_client(&mut self, _: u64, _: &BasicNode) -> Self {
        Self
    }
}

impl RaftNetwork<Types> for Alone {
    async fn append_entries(
        &mut self,
        _: AppendEntriesRequest<Types>,
        _: RPCOption,
    ) -> Reply<AppendEntriesResponse<u64>> {
        Err(no_peer().into())
    }

    async fn install_snapshot(
        &mut self,
        _: InstallSnapshotRequest<Types>,
        _: RPCOption,
    ) -> Reply<InstallSnapshotResponse<u64>, InstallSnapshotError> {
        Err(no_peer().into())
    }

    async fn vote(&mut self, _: VoteRequest<u64>, _: RPCOption) -> Reply<VoteResponse<u64>> {
        Err(no_peer().into())
    }
}
