//! `openraft`'s types, and their stored forms.

use std::collections::{BTreeMap, BTreeSet};
use std::io::Cursor;

use openraft::{
    BasicNode, CommittedLeaderId, Entry, EntryPayload, LogId, Membership, SnapshotMeta, StorageError, StorageIOError,
    StoredMembership, Vote,
};
use quire_model::Error;
use quire_proto::raft_entry::Payload;
use quire_proto::{Command, Placement, RaftEntry, RaftLogId, RaftMembership, RaftSnapshot, RaftVote, RaftVoters};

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

pub fn stored_vote(vote: Vote<u64>) -> RaftVote {
    RaftVote { term: vote.leader_id.term, node: vote.leader_id.node_id, committed: vote.committed }
}

pub fn vote(stored: RaftVote) -> Vote<u64> {
    Vote { committed: stored.committed, ..Vote::new(stored.term, stored.node) }
}

pub type Meta = SnapshotMeta<u64, BasicNode>;

pub fn meta(snapshot: &RaftSnapshot) -> Meta {
    let members = membership(snapshot.membership.clone().unwrap_or_default());
    Meta {
        last_log_id: snapshot.last_applied.map(log_id),
        last_membership: StoredMembership::new(snapshot.membership_id.map(log_id), members),
        snapshot_id: snapshot.id.clone(),
    }
}

pub fn stored_snapshot(meta: &Meta, state: Vec<u8>) -> RaftSnapshot {
    RaftSnapshot {
        id: meta.snapshot_id.clone(),
        last_applied: meta.last_log_id.map(stored_id),
        membership_id: meta.last_membership.log_id().map(stored_id),
        membership: Some(stored_membership(meta.last_membership.membership())),
        state: state.into(),
    }
}
