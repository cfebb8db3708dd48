//! The `Coordinator` service.

use async_trait::async_trait;
use quire_model::{Code, Error, Result};
use quire_proto::command::Kind;
use quire_proto::{
    AnchorsReply, AuditAnchor, ChangeNodesRequest, CoordinatorState, Definition, Empty, Expulsion, HistoryReply,
    LeaveRequest, Placement, Refusal, ReleaseRequest, RenewReply, RenewRequest, SurveyReply, TakeEpochRequest,
};
use tokio::time::timeout;

use crate::Coordinator;

impl Coordinator {
    async fn archived(&self) -> Result<()> {
        let covered = timeout(2 * self.context.lease, self.archive.cover(&self.machine)).await;
        let late = |_| quire_model::error!(Unavailable, "the object store does not answer");
        covered.map_err(late)?.map_err(|cause| Error { code: Code::Unavailable, ..cause })
    }

    /// Returns once the store's copy has the change too.
    async fn make(&self, kind: Kind) -> Result<Placement> {
        self.confirm().await?;
        let placement = self.propose(kind).await?;
        let unknown =
            |cause| Error { code: Code::OutcomeUnknown, ..cause }.within("the change waits for the object store");
        self.archived().await.map_err(unknown).map(|()| placement)
    }
}

#[async_trait]
impl quire_proto::Coordinator for Coordinator {
    async fn renew(&self, request: RenewRequest) -> Result<RenewReply, Refusal> {
        Ok(self.grant(request).await?)
    }

    async fn leave(&self, LeaveRequest { session }: LeaveRequest) -> Result<Empty, Refusal> {
        self.confirm().await?;
        self.propose(Kind::Expel(Expulsion { session, term: None })).await?;
        Ok(Empty {})
    }

    async fn define(&self, definition: Definition) -> Result<Empty, Refusal> {
        let mut version = definition.based_on;
        if definition.drop.is_empty() && definition.put.is_empty() {
            self.confirm().await?;
        } else {
            self.make(Kind::Define(definition)).await?;
            version += 1;
        }
        self.reach(version).await?;
        Ok(Empty {})
    }

    async fn take_epoch(&self, request: TakeEpochRequest) -> Result<Placement, Refusal> {
        Ok(self.make(Kind::TakeEpoch(request)).await?)
    }

    async fn publish(&self, placement: Placement) -> Result<Empty, Refusal> {
        self.make(Kind::Publish(placement)).await?;
        Ok(Empty {})
    }

    async fn release(&self, request: ReleaseRequest) -> Result<Empty, Refusal> {
        self.confirm().await?;
        self.propose(Kind::Release(request)).await?;
        Ok(Empty {})
    }

    async fn survey(&self, _: Empty) -> Result<SurveyReply, Refusal> {
        self.confirm().await?;
        let (roster, catalog_version) = self.machine.read(|state| (state.placing.roster.clone(), state.version()));
        Ok(SurveyReply { roster: Some(roster), catalog_version, group: Some(self.group()) })
    }

    async fn change_nodes(&self, ChangeNodesRequest { node, adds }: ChangeNodesRequest) -> Result<Empty, Refusal> {
        self.confirm().await?;
        if adds { self.add_voter(&node).await } else { self.remove_node(&node).await }?;
        Ok(Empty {})
    }

    /// The entries are left out: they hold verifiers of passwords.
    async fn history(&self, _: Empty) -> Result<HistoryReply, Refusal> {
        self.confirm().await?;
        let told = |made: &Definition| Definition { drop: Vec::new(), put: Vec::new(), ..made.clone() };
        Ok(HistoryReply { definitions: self.machine.read(|state| state.history.iter().map(told).collect()) })
    }

    async fn export(&self, _: Empty) -> Result<CoordinatorState, Refusal> {
        self.confirm().await?;
        Ok(self.machine.read(|state| state.stored()))
    }

    async fn anchor(&self, anchor: AuditAnchor) -> Result<Empty, Refusal> {
        self.make(Kind::Anchor(anchor)).await?;
        Ok(Empty {})
    }

    async fn anchors(&self, _: Empty) -> Result<AnchorsReply, Refusal> {
        self.confirm().await?;
        Ok(AnchorsReply { anchors: self.machine.read(|state| state.anchors.values().cloned().collect()) })
    }
}
