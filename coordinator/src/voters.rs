//! Changes who votes. A coordinator gets its vote only once it has caught up.

use std::collections::{BTreeMap, BTreeSet};
use std::sync::Arc;

use openraft::{BasicNode, ChangeMembers, StoredMembership};
use quire_model::{Result, error, refuse};
use quire_proto::command::Kind;
use quire_proto::{Group, Member, Role};
use quire_telemetry::metrics::Readings;
use tokio::time::timeout;

use crate::Coordinator;

/// How many leases a new voter has to catch up in.
const CATCH_UP_LEASES: u32 = 6;

impl Coordinator {
    fn members(&self) -> Arc<StoredMembership<u64, BasicNode>> {
        self.raft.metrics().borrow().membership_config.clone()
    }

    /// As far as this node knows, and with itself as the leader.
    pub fn group(&self) -> Group {
        let (members, node) = (self.members(), &self.context.node);
        let name =
            |id| members.membership().get_node(&id).filter(|_| id != self.raft_id).map_or(node, |other| &other.addr);
        Group { leader: node.clone(), voters: members.voter_ids().map(|id| (name(id).clone(), id)).collect() }
    }

    pub fn read_gauges(&self, readings: &Readings) {
        let raft = self.raft.metrics().borrow().clone();
        readings.gauge("raft_leader", "Whether this coordinator leads.", raft.state.is_leader().into());
        // A leader does not step down when it loses its quorum.
        let is_heard =
            raft.millis_since_quorum_ack.is_some_and(|millis| u128::from(millis) < self.context.lease.as_millis());
        let has_leader = if raft.state.is_leader() { is_heard } else { raft.current_leader.is_some() };
        readings.gauge("raft_has_leader", "Whether it knows of a leader that has a quorum.", has_leader.into());
        readings.gauge("raft_term", "Rises with each election.", raft.current_term);
        readings.gauge(
            "raft_applied_index",
            "The last entry that it has applied.",
            raft.last_applied.map_or(0, |id| id.index),
        );
        readings.gauge(
            "raft_voters",
            "The coordinators that have a vote.",
            raft.membership_config.voter_ids().count() as u64,
        );
    }

    fn live_coordinators(&self) -> Vec<Member> {
        self.machine
            .read(|state| state.placing.roster.live().filter(|node| node.has(Role::Coordinator)).cloned().collect())
    }

    async fn change(&self, change: ChangeMembers<u64, BasicNode>) -> Result<u64> {
        let changed = timeout(2 * self.context.lease, self.raft.change_membership(change, false)).await;
        let changed = changed.map_err(|_| error!(OutcomeUnknown, "no quorum has taken the change of voters"))?;
        Ok(changed.map_err(|cause| error!(OutcomeUnknown, "the voters may not have changed: {cause}"))?.log_id.index)
    }

    pub(crate) async fn add_voter(&self, node: &str) -> Result<()> {
        let _alone = self.changing.lock().await;
        let Some(member) = self.live_coordinators().into_iter().find(|member| member.name == node) else {
            refuse!(
                UnknownObject,
                "no live node {node} has the role coordinator; start it with these --coordinators first"
            );
        };
        self.give_vote(member).await
    }

    /// It takes the place of any voter with its name.
    async fn give_vote(&self, Member { name, raft_id, .. }: Member) -> Result<()> {
        let mut voters = self.group().voters;
        if voters.insert(name.clone(), raft_id) == Some(raft_id) {
            return Ok(());
        }
        let index = self.change(ChangeMembers::AddNodes([(raft_id, BasicNode::new(&name))].into())).await?;
        let waiting = self.raft.wait(Some(CATCH_UP_LEASES * self.context.lease));
        let has_caught_up = |now: &openraft::RaftMetrics<u64, BasicNode>| {
            now.replication
                .as_ref()
                .is_none_or(|all| all.get(&raft_id).copied().flatten().is_some_and(|id| id.index >= index))
        };
        let late = |_| error!(NotYetSet, "node {name} has not caught up; can the leader reach that address?");
        waiting.metrics(has_caught_up, "a new voter").await.map_err(late)?;
        self.change(ChangeMembers::ReplaceAllVoters(voters.into_values().collect())).await?;
        tracing::info!(node = name, "a coordinator has caught up, and votes");
        Ok(())
    }

    pub(crate) async fn remove_node(&self, node: &str) -> Result<()> {
        let _alone = self.changing.lock().await;
        let (mut voters, live) = (self.group().voters, self.live_coordinators());
        let known = self.machine.read(|state| state.placing.roster.members.get(node).cloned());
        let was_voter = voters.remove(node).is_some();
        let remaining = live.iter().filter(|member| voters.get(&member.name) == Some(&member.raft_id)).count();
        match known {
            _ if was_voter && 2 * remaining <= voters.len() => {
                refuse!(InUse, "without {node}, the live voters would be no majority")
            }
            _ if was_voter => {}
            None => refuse!(UnknownObject, "the cluster has no node {node}"),
            Some(member) if member.is_live && !member.has(Role::Coordinator) => {
                refuse!(InUse, "node {node} is live; stop it first")
            }
            Some(_) => {}
        }
        self.propose(Kind::Forget(node.into())).await?;
        if was_voter {
            self.change(ChangeMembers::ReplaceAllVoters(voters.into_values().collect())).await?;
        }
        Ok(())
    }

    /// Ends any change that an earlier leader left half done, and takes back a coordinator that has lost its disk.
    pub(crate) async fn mend_voters(&self) -> Result<()> {
        let _alone = self.changing.lock().await;
        let members = self.members();
        let members = members.membership();
        if members.get_joint_config().len() > 1 {
            return self.change(ChangeMembers::AddVoterIds(BTreeSet::new())).await.map(drop);
        }
        // A node that ran alone may have had another name.
        if members.get_node(&self.raft_id).is_some_and(|own| own.addr != self.context.node) {
            self.change(ChangeMembers::SetNodes(BTreeMap::from([(self.raft_id, BasicNode::new(&self.context.node))])))
                .await?;
        }
        if members.learner_ids().next().is_some() {
            self.change(ChangeMembers::RemoveNodes(members.learner_ids().collect())).await?;
        }
        let voters = self.group().voters;
        let is_reborn =
            |member: &Member| voters.get(&member.name).is_some_and(|id| *id != member.raft_id && *id != self.raft_id);
        match self.live_coordinators().into_iter().find(is_reborn) {
            Some(member) => self.give_vote(member).await,
            None => Ok(()),
        }
    }
}
