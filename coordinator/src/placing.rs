//! The replicated record of the nodes, and of which writer has each branch in which epoch.
//!
//! A branch changes writer only when that one releases it, or its session ends.

use std::collections::BTreeMap;

use quire_model::{Error, Result, error, refuse};
use quire_proto::{
    Admission, Assignment, Cluster, File, Member, Placement, ReleaseRequest, Role, Roster, TakeEpochRequest,
};

/// Beyond this many nodes that are not live, the oldest is forgotten.
const MAX_ENDED: usize = 100;
/// Each generation of coordinators has its own sessions, since the store's copy may lack the last ones of the one before.
const SESSION_BITS: u32 = 40;

#[derive(Default, Clone)]
pub struct Placing {
    pub roster: Roster,
    /// One for each branch.
    pub placements: BTreeMap<u64, Placement>,
    pub last_epoch: u64,
    /// By writer.
    pub horizons: BTreeMap<String, i64>,
}

fn dropped() -> Error {
    error!(UnknownDatabase, "the branch has been dropped")
}

impl Placing {
    /// Ends every session, for a new group of coordinators.
    pub fn start_generation(&mut self, cluster: Cluster) {
        self.roster.members.values_mut().for_each(|member| member.serves = false);
        Vec::from_iter(self.roster.live().map(|member| member.session))
            .into_iter()
            .for_each(|session| self.expel(session));
        let (version, last_session) = (self.roster.version + 1, cluster.generation << SESSION_BITS);
        self.roster = Roster { version, cluster: Some(cluster), last_session, ..Roster::default() };
    }

    pub fn admit(&mut self, Admission { member, horizon, supersedes }: Admission) -> Result<()> {
        let mut member = Member { is_live: true, ..member.unwrap_or_default() };
        let is_earlier = |known: &&Member| supersedes && known.raft_id == member.raft_id && known.start != member.start;
        for earlier in Vec::from_iter(self.roster.members.values().filter(is_earlier).cloned()) {
            self.expel(earlier.session);
            self.forget(&earlier.name);
        }
        member.session = match self.roster.members.get(&member.name).filter(|known| known.is_live) {
            Some(known) if known.start != member.start => return Err(name_taken(&member.name)),
            Some(known) => known.session,
            None => self.roster.last_session + 1,
        };
        if horizon > self.horizons.get(&member.name).copied().unwrap_or(0) {
            self.horizons.insert(member.name.clone(), horizon);
        }
        if self.roster.members.get(&member.name) != Some(&member) {
            self.roster.last_session = self.roster.last_session.max(member.session);
            self.roster.members.insert(member.name.clone(), member);
            self.assign(None);
        }
        Ok(())
    }

    pub fn expel(&mut self, session: u64) {
        let mut members = self.roster.members.values_mut();
        let Some(member) = members.find(|member| member.is_live && member.session == session) else { return };
        member.is_live = false;
        let (name, horizon) = (member.name.clone(), self.horizons.remove(&member.name));
        let own = self.roster.assignments.iter().filter(|(_, assigned)| assigned.writer == name);
        Vec::from_iter(own.map(|(branch, _)| *branch)).into_iter().for_each(|branch| self.take_away(branch, horizon));
        let ended = self.roster.members.values().filter(|member| !member.is_live);
        if let Some(oldest) = ended.clone().min_by_key(|member| member.session).filter(|_| ended.count() > MAX_ENDED) {
            self.forget(&oldest.name.clone());
        }
        self.assign(None);
    }

    pub fn forget(&mut self, node: &str) {
        self.roster.members.retain(|name, member| member.is_live || name != node);
        self.roster.version += 1;
    }

    pub fn release(&mut self, ReleaseRequest { branch, assignment, promised, gives_up }: ReleaseRequest) {
        if let Some(held) = self.roster.assignments.get(&branch).filter(|held| held.number == assignment).cloned() {
            self.take_away(branch, Some(promised));
            let writers = self.roster.serving(Role::Writer).map(|member| &member.name);
            if let Some(next) = writers.min_by_key(|name| (**name <= held.writer, *name)).filter(|_| gives_up).cloned()
            {
                self.roster.assignments.insert(branch, Assignment { writer: next, number: self.roster.version + 1 });
            }
            self.assign(Some(&held.writer));
        }
    }

    fn take_away(&mut self, branch: u64, promised: Option<i64>) {
        self.roster.assignments.remove(&branch);
        if let Some(placement) = self.placements.get_mut(&branch) {
            let floor = promised.filter(|_| placement.epoch > 0);
            (placement.epoch, placement.sequence, placement.floor) = (0, 0, placement.floor.max(floor));
        }
    }

    /// Makes the roster's next version, in which each branch that had no writer has the one with the fewest.
    fn assign(&mut self, last_choice: Option<&str>) {
        let roster = &mut self.roster;
        roster.version += 1;
        for branch in self.placements.keys() {
            if !roster.assignments.contains_key(branch) {
                let load = |name: &&String| (Some(name.as_str()) == last_choice, roster.branch_count(name));
                let Some(writer) = roster.serving(Role::Writer).map(|member| &member.name).min_by_key(load) else {
                    return;
                };
                roster.assignments.insert(*branch, Assignment { writer: writer.clone(), number: roster.version });
            }
        }
    }

    pub fn add_branch(&mut self, branch: u64, manifest: Option<File>) {
        self.placements.entry(branch).or_insert(Placement { branch, manifest, ..Placement::default() });
        self.assign(None);
    }

    /// An id that is no branch's changes nothing.
    pub fn drop_branch(&mut self, branch: u64) {
        if self.placements.remove(&branch).is_some() {
            self.roster.assignments.remove(&branch);
            self.roster.version += 1;
        }
    }

    pub fn epoch_of(&self, branch: u64) -> Option<u64> {
        self.placements.get(&branch).map(|placement| placement.epoch)
    }

    pub fn take_epoch(&mut self, request: TakeEpochRequest, catalog_version: u64) -> Result<Placement> {
        let placement = self.placements.get_mut(&request.branch).ok_or_else(dropped)?;
        let is_assigned =
            self.roster.assignments.get(&request.branch).is_some_and(|held| held.number == request.assignment);
        if !is_assigned || request.sequence < placement.sequence {
            refuse!(Conflict, "the branch has a later writer");
        }
        if request.sequence > placement.sequence {
            self.last_epoch += 1;
            (placement.epoch, placement.sequence) = (self.last_epoch, request.sequence);
            placement
                .epochs
                .extend(self.roster.cluster.iter().filter(|cluster| cluster.is_shared).map(|_| self.last_epoch));
        }
        Ok(Placement { catalog_version, ..placement.clone() })
    }

    pub fn publish(&mut self, published: Placement) -> Result<()> {
        let placement = self.placements.get_mut(&published.branch).ok_or_else(dropped)?;
        if placement.epoch != published.epoch || published.sequence < placement.sequence {
            refuse!(Conflict, "epoch {} has been replaced", published.epoch);
        }
        *placement = Placement { floor: placement.floor, catalog_version: 0, ..published };
        Ok(())
    }
}

pub fn name_taken(node: &str) -> Error {
    error!(InUse, "another live node is named {node}; give each its own --advertise-addr")
}

#[cfg(test)]
mod tests {
    use super::*;

    fn admit(placing: &mut Placing, name: &str, start: u64) -> Result<()> {
        let member =
            Member { name: name.into(), start, roles: vec![Role::Writer.into()], serves: true, ..Member::default() };
        placing.admit(Admission { member: Some(member), horizon: 77, supersedes: false })
    }

    #[test]
    fn a_branch_that_is_given_up_reaches_every_writer() {
        let mut placing = Placing::default();
        ["a", "b", "c"].into_iter().for_each(|name| admit(&mut placing, name, 1).unwrap());
        placing.add_branch(1, None);
        let writers = [(); 4].map(|()| {
            let Assignment { writer, number } = placing.roster.assignments[&1].clone();
            placing.release(ReleaseRequest { branch: 1, assignment: number, promised: 0, gives_up: true });
            writer
        });
        assert_eq!(writers, ["a", "b", "c", "a"]);
    }

    #[test]
    fn a_branch_moves_only_with_its_session_and_then_its_old_writer_is_fenced() {
        let mut placing = Placing::default();
        ["a", "b"].into_iter().for_each(|name| admit(&mut placing, name, 1).unwrap());
        (1..=4).for_each(|branch| placing.add_branch(branch, None));
        assert_eq!((placing.roster.branch_count("a"), placing.roster.branch_count("b")), (2, 2));
        assert_eq!(admit(&mut placing, "a", 2), Err(name_taken("a")));

        let request = TakeEpochRequest { branch: 1, assignment: placing.roster.assignments[&1].number, sequence: 1 };
        let first = placing.take_epoch(request, 0).unwrap();
        assert_eq!(placing.take_epoch(request, 0).unwrap(), first);
        placing.publish(Placement { sequence: 3, ..first.clone() }).unwrap();
        assert!(placing.publish(Placement { sequence: 2, ..first.clone() }).is_err());

        placing.expel(placing.roster.members["a"].session);
        assert_eq!(placing.roster.branch_count("b"), 4);
        assert!(placing.publish(Placement { sequence: 4, ..first.clone() }).is_err());
        assert!(placing.take_epoch(TakeEpochRequest { sequence: 9, ..request }, 0).is_err());
        let assignment = placing.roster.assignments[&1].number;
        let second = placing.take_epoch(TakeEpochRequest { assignment, ..request }, 0).unwrap();
        assert!(second.epoch > first.epoch && second.floor == Some(77));
    }
}
