//! Finds the coordinator that leads, by asking each in turn.

use std::sync::Arc;
use std::time::Duration;

use async_trait::async_trait;
use quire_model::{Code, Error, Result, error};
use quire_proto::{
    AnchorsReply, AuditAnchor, ChangeNodesRequest, Coordinator, CoordinatorState, Definition, Empty, HistoryReply,
    LeaveRequest, Placement, Refusal, ReleaseRequest, RenewReply, RenewRequest, SurveyReply, TakeEpochRequest,
};
use quire_store::View;
use tokio::time::timeout;

use crate::Peers;
use crate::route::{Effect, after_doubt, is_passing};

impl Peers {
    /// Where to ask, beside the voters that a lease tells of.
    pub fn add_coordinators(&self, names: impl IntoIterator<Item = String>) {
        let mut known = self.coordinators.lock();
        for name in names {
            if !known.contains(&name) {
                known.push(name);
            }
        }
    }

    /// Asks each once, until one answers as the leader.
    async fn ask_around<T, Call>(
        &self,
        effect: Effect,
        within: Duration,
        call: &impl Fn(Arc<dyn Coordinator>) -> Call,
    ) -> Result<T>
    where
        Call: Future<Output = Result<T, Refusal>>,
    {
        let (names, mut refusals) = (self.coordinators.lock().clone(), Vec::<Error>::new());
        for name in &names {
            let leader = self.lease.view().group.leader.clone();
            let is_replaced = |view: &View| ![&leader, name].contains(&&view.group.leader);
            let asked = async {
                let coordinator = self.reach(name, &self.own.coordinator, |far| far)?;
                self.unless_replaced(name, is_replaced, call(coordinator)).await
            };
            let late = |_| Err(error!(OutcomeUnknown, "node {name} does not answer"));
            match timeout(within, asked).await.unwrap_or_else(late) {
                Err(refusal) if is_passing(&refusal) || refusal.code == Code::WrongLogin => refusals.push(refusal),
                outcome => {
                    self.coordinators.lock().sort_by_key(|known| known != name);
                    let is_in_doubt =
                        effect != Effect::Harmless && refusals.iter().any(|its| its.code == Code::OutcomeUnknown);
                    return if is_in_doubt { outcome.map_err(after_doubt) } else { outcome };
                }
            }
        }
        let count = |code| refusals.iter().filter(|refusal| refusal.code == code).count();
        if 2 * count(Code::WrongLogin) > names.len() && self.lease.view().session == 0 {
            return Err(error!(WrongLogin, "the coordinators have another --cluster-secret"));
        }
        let code = if count(Code::OutcomeUnknown) > 0 { Code::OutcomeUnknown } else { Code::Unavailable };
        let reasons = Vec::from_iter(refusals.iter().map(|refusal| refusal.message.as_str())).join("; ");
        Err(Error::new(
            code,
            if self.wire.is_some() { format!("no coordinator can answer: {reasons}") } else { reasons },
        ))
    }

    async fn at_leader<T, Call>(
        &self,
        effect: Effect,
        call: impl Fn(Arc<dyn Coordinator>) -> Call,
    ) -> Result<T, Refusal>
    where
        Call: Future<Output = Result<T, Refusal>>,
    {
        self.insist(effect, || self.ask_around(effect, Duration::MAX, &call)).await
    }
}

#[async_trait]
impl Coordinator for Peers {
    /// A silent leader must cost only a part of the lease. The first answer holds the whole catalog, and has longer.
    async fn renew(&self, request: RenewRequest) -> Result<RenewReply, Refusal> {
        let lease = self.lease.length();
        let within = if self.lease.view().holds() { lease / 3 } else { lease };
        let (within, request) = (if self.wire.is_some() { within } else { Duration::MAX }, &request);
        let reply =
            self.ask_around(Effect::Harmless, within, &|to| async move { to.renew(request.clone()).await }).await?;
        self.add_coordinators(reply.group.iter().flat_map(|group| group.voters.keys().cloned()));
        Ok(reply)
    }

    async fn leave(&self, request: LeaveRequest) -> Result<Empty, Refusal> {
        let (names, mut outcome) = (self.coordinators.lock().clone(), Ok(Empty {}));
        for name in names {
            outcome = self.reach(&name, &self.own.coordinator, |far| far)?.leave(request).await;
            if outcome.is_ok() {
                break;
            }
        }
        outcome
    }

    async fn define(&self, request: Definition) -> Result<Empty, Refusal> {
        let changes = !request.drop.is_empty() || !request.put.is_empty();
        let (effect, request) = (if changes { Effect::Once } else { Effect::Harmless }, &request);
        self.at_leader(effect, |to| async move { to.define(request.clone()).await }).await
    }

    async fn take_epoch(&self, request: TakeEpochRequest) -> Result<Placement, Refusal> {
        self.at_leader(Effect::Harmless, |to| async move { to.take_epoch(request).await }).await
    }

    async fn publish(&self, request: Placement) -> Result<Empty, Refusal> {
        let request = &request;
        self.at_leader(Effect::Once, |to| async move { to.publish(request.clone()).await }).await
    }

    async fn release(&self, request: ReleaseRequest) -> Result<Empty, Refusal> {
        self.at_leader(Effect::Harmless, |to| async move { to.release(request).await }).await
    }

    async fn survey(&self, request: Empty) -> Result<SurveyReply, Refusal> {
        self.at_leader(Effect::Harmless, |to| async move { to.survey(request).await }).await
    }

    async fn change_nodes(&self, request: ChangeNodesRequest) -> Result<Empty, Refusal> {
        let request = &request;
        self.at_leader(Effect::Once, |to| async move { to.change_nodes(request.clone()).await }).await
    }

    async fn history(&self, request: Empty) -> Result<HistoryReply, Refusal> {
        self.at_leader(Effect::Harmless, |to| async move { to.history(request).await }).await
    }

    async fn export(&self, request: Empty) -> Result<CoordinatorState, Refusal> {
        self.at_leader(Effect::Harmless, |to| async move { to.export(request).await }).await
    }

    async fn anchor(&self, request: AuditAnchor) -> Result<Empty, Refusal> {
        let request = &request;
        self.at_leader(Effect::Harmless, |to| async move { to.anchor(request.clone()).await }).await
    }

    async fn anchors(&self, request: Empty) -> Result<AnchorsReply, Refusal> {
        self.at_leader(Effect::Harmless, |to| async move { to.anchors(request).await }).await
    }
}
