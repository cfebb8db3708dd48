//! Carries Raft's messages over the `Voter` service, both ways.

use std::sync::Arc;
use std::time::Duration;

use async_trait::async_trait;
use openraft::error::{
    InstallSnapshotError, PayloadTooLarge, RPCError, RaftError, RemoteError, SnapshotMismatch, Unreachable,
};
use openraft::network::{Backoff, RPCOption};
use openraft::raft::{
    self, AppendEntriesRequest, AppendEntriesResponse, InstallSnapshotRequest, InstallSnapshotResponse, VoteResponse,
};
use openraft::{BasicNode, RaftNetwork, RaftNetworkFactory};
use prost::Message;
use quire_model::{Error, Result, refuse};
use quire_proto::append_reply::Outcome;
use quire_proto::{
    AppendReply, AppendRequest, Empty, Greeting, InstallReply, InstallRequest, Refusal, VoteReply, VoteRequest, Voter,
};

use crate::raft_types::{Types, entry, log_id, meta, stored_entry, stored_id, stored_snapshot, stored_vote, vote};
use crate::{Coordinator, stopped};

/// An append must be answered within a heartbeat.
const APPEND_BYTES: usize = 256 << 10;

/// Finds the coordinator at an address.
pub type Dial = Arc<dyn Fn(&str) -> Result<Arc<dyn Voter>> + Send + Sync>;

#[derive(Clone)]
pub struct Network {
    pub dial: Dial,
    pub heartbeat: Duration,
}

pub struct Link {
    network: Network,
    target: u64,
    name: String,
}

type Reply<T, E = openraft::error::Infallible> = Result<T, RPCError<u64, BasicNode, RaftError<u64, E>>>;

impl RaftNetworkFactory<Types> for Network {
    type Network = Link;

    async fn new_client(&mut self, target: u64, node: &BasicNode) -> Link {
        Link { network: self.clone(), target, name: node.addr.clone() }
    }
}

impl Link {
    async fn call<T, Call>(&self, call: impl FnOnce(Arc<dyn Voter>) -> Call) -> Result<T, Unreachable>
    where
        Call: Future<Output = Result<T, Refusal>>,
    {
        let voter = (self.network.dial)(&self.name).map_err(|cause| Unreachable::new(&cause))?;
        call(voter).await.map_err(|cause| Unreachable::new(&Error::from(cause)))
    }
}

impl RaftNetwork<Types> for Link {
    async fn append_entries(
        &mut self,
        sent: AppendEntriesRequest<Types>,
        _: RPCOption,
    ) -> Reply<AppendEntriesResponse<u64>> {
        let request = AppendRequest {
            target: self.target,
            vote: Some(stored_vote(sent.vote)),
            previous: sent.prev_log_id.map(stored_id),
            entries: sent.entries.into_iter().map(stored_entry).collect(),
            committed: sent.leader_commit.map(stored_id),
        };
        if request.entries.len() > 1 && request.encoded_len() > APPEND_BYTES {
            return Err(PayloadTooLarge::new_entries_hint(request.entries.len() as u64 / 2).into());
        }
        Ok(match self.call(|to| async move { to.append(request).await }).await?.outcome {
            None => AppendEntriesResponse::Success,
            Some(Outcome::Conflict(_)) => AppendEntriesResponse::Conflict,
            Some(Outcome::HigherVote(higher)) => AppendEntriesResponse::HigherVote(vote(higher)),
        })
    }

    async fn install_snapshot(
        &mut self,
        sent: InstallSnapshotRequest<Types>,
        _: RPCOption,
    ) -> Reply<InstallSnapshotResponse<u64>, InstallSnapshotError> {
        let (target, offset, snapshot) = (self.target, sent.offset, Some(stored_snapshot(&sent.meta, sent.data)));
        let request =
            InstallRequest { target, vote: Some(stored_vote(sent.vote)), snapshot, offset, is_last: sent.done };
        let Some(theirs) = self.call(|to| async move { to.install(request).await }).await?.vote else {
            let id = &sent.meta.snapshot_id;
            let mismatch = SnapshotMismatch { expect: (id, 0).into(), got: (id, offset).into() };
            return Err(RemoteError::new(target, RaftError::APIError(mismatch.into())).into());
        };
        Ok(InstallSnapshotResponse { vote: vote(theirs) })
    }

    async fn vote(&mut self, sent: raft::VoteRequest<u64>, _: RPCOption) -> Reply<VoteResponse<u64>> {
        let (target, last) = (self.target, sent.last_log_id.map(stored_id));
        let request = VoteRequest { target, vote: Some(stored_vote(sent.vote)), last };
        let reply = self.call(|to| async move { to.vote(request).await }).await?;
        Ok(VoteResponse::new(vote(reply.vote.unwrap_or_default()), reply.last.map(log_id), reply.is_granted))
    }

    fn backoff(&self) -> Backoff {
        Backoff::new(std::iter::repeat(self.network.heartbeat))
    }
}

impl Coordinator {
    /// A coordinator that has lost its disk has forgotten its votes, and must not pass for what it was.
    fn check_target(&self, target: u64) -> Result<()> {
        if target != self.raft_id {
            refuse!(Unavailable, "node {} is not the voter that was at this address", self.context.node);
        }
        Ok(())
    }
}

#[async_trait]
impl Voter for Coordinator {
    async fn greet(&self, _: Empty) -> Result<Greeting, Refusal> {
        Ok(Greeting {
            name: self.context.node.clone(),
            raft_id: self.raft_id,
            is_formed: !self.log.is_empty(),
            reaches_store: self.sight.reaches_store(),
        })
    }

    async fn append(&self, request: AppendRequest) -> Result<AppendReply, Refusal> {
        self.check_target(request.target)?;
        let appended = self.raft.append_entries(AppendEntriesRequest {
            vote: vote(request.vote.unwrap_or_default()),
            prev_log_id: request.previous.map(log_id),
            entries: request.entries.into_iter().map(entry).collect(),
            leader_commit: request.committed.map(log_id),
        });
        let outcome = match appended.await.map_err(stopped)? {
            AppendEntriesResponse::Success => None,
            AppendEntriesResponse::Conflict => Some(Outcome::Conflict(Empty {})),
            AppendEntriesResponse::HigherVote(higher) => Some(Outcome::HigherVote(stored_vote(higher))),
            AppendEntriesResponse::PartialSuccess(_) => refuse!(Unavailable, "only some entries were appended"),
        };
        Ok(AppendReply { outcome })
    }

    async fn vote(&self, request: VoteRequest) -> Result<VoteReply, Refusal> {
        self.check_target(request.target)?;
        let asked = raft::VoteRequest::new(vote(request.vote.unwrap_or_default()), request.last.map(log_id));
        let VoteResponse { vote, vote_granted, last_log_id } = self.raft.vote(asked).await.map_err(stopped)?;
        Ok(VoteReply { vote: Some(stored_vote(vote)), is_granted: vote_granted, last: last_log_id.map(stored_id) })
    }

    async fn install(&self, request: InstallRequest) -> Result<InstallReply, Refusal> {
        self.check_target(request.target)?;
        let snapshot = request.snapshot.unwrap_or_default();
        let installed = self.raft.install_snapshot(InstallSnapshotRequest {
            vote: vote(request.vote.unwrap_or_default()),
            meta: meta(&snapshot),
            offset: request.offset,
            data: snapshot.state.into(),
            done: request.is_last,
        });
        match installed.await {
            Ok(reply) => Ok(InstallReply { vote: Some(stored_vote(reply.vote)) }),
            Err(RaftError::APIError(_)) => Ok(InstallReply { vote: None }),
            Err(RaftError::Fatal(cause)) => Err(stopped(cause).into()),
        }
    }
}
