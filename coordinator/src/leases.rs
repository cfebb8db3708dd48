//! The leases that the leader has granted in its term.
//!
//! They are not replicated. A new leader takes every live session to have a whole lease left, and a session ends only
//! through the log. So whoever is not live in the roster has stopped serving.

use std::collections::HashMap;
use std::time::Duration;

use quire_model::{Result, error, refuse};
use quire_proto::command::Kind;
use quire_proto::{Admission, Expulsion, Member, RenewReply, RenewRequest, Role};
use tokio::sync::watch;
use tokio::time::{Instant, timeout};

use crate::Coordinator;
use crate::placing::name_taken;
use crate::state::State;

/// A node that asks and never hears the answer would keep its branches, and hold up definitions, for ever.
const MAX_UNHEARD: u32 = 2;

#[derive(Default)]
pub struct Grants(watch::Sender<Option<Term>>);

struct Term {
    number: u64,
    /// When every lease of an earlier leader has lapsed.
    inherited: Instant,
    /// Definitions up to this one may have returned under an earlier leader.
    inherited_version: u64,
    by_session: HashMap<u64, Grant>,
}

struct Grant {
    until: Instant,
    /// The catalog version that the node has.
    applied: u64,
    unheard: u32,
    /// Its expulsion may be in the log.
    has_lapsed: bool,
}

impl Grants {
    pub fn knows(&self, term: u64) -> bool {
        self.0.borrow().as_ref().is_some_and(|known| known.number >= term)
    }

    pub fn start(&self, number: u64, lease: Duration, inherited_version: u64) {
        let term = Term { number, inherited: Instant::now() + lease, inherited_version, by_session: HashMap::new() };
        self.0.send_modify(|known| *known = known.take().filter(|known| known.number >= number).or(Some(term)));
    }

    /// `None` if the term is over.
    fn with<T>(&self, term: u64, session: u64, change: impl FnOnce(&mut Grant) -> T) -> Option<T> {
        let mut outcome = None;
        self.0.send_if_modified(|known| {
            let Some(known) = known.as_mut().filter(|known| known.number == term) else { return false };
            let inherited = Grant { until: known.inherited, applied: 0, unheard: 0, has_lapsed: false };
            let grant = known.by_session.entry(session).or_insert(inherited);
            let applied = grant.applied;
            outcome = Some(change(grant));
            grant.applied != applied
        });
        outcome
    }

    fn inherited_version(&self) -> u64 {
        self.0.borrow().as_ref().map_or(u64::MAX, |term| term.inherited_version)
    }

    fn applied(&self, session: u64) -> u64 {
        self.0.borrow().as_ref().and_then(|term| term.by_session.get(&session)).map_or(0, |grant| grant.applied)
    }
}

impl Coordinator {
    pub(crate) async fn grant(&self, request: RenewRequest) -> Result<RenewReply> {
        let (term, lease) = (self.confirm().await?, self.context.lease);
        let (session, now) = (self.admit(&request).await?, Instant::now());
        let left = self.grants.with(term, session, |grant| {
            grant.applied = grant.applied.max(request.catalog.unwrap_or(0));
            grant.unheard = if request.was_unanswered { grant.unheard + 1 } else { 0 };
            if grant.unheard <= MAX_UNHEARD {
                grant.until = grant.until.max(now + lease);
            }
            (!grant.has_lapsed).then(|| grant.until.saturating_duration_since(now).min(lease))
        });
        let lapsed = || error!(Unavailable, "the lease has lapsed");
        let left = left.flatten().ok_or_else(lapsed)?;

        // A definition is given out only once the store has it, or a recovery could lose a table that has commits.
        let is_stored = |state: &State| self.archive.has_version(state.version());
        let has_news = |state: &State| {
            request.roster != Some(state.placing.roster.version)
                || (request.catalog != Some(state.version()) && is_stored(state))
        };
        let inherited = self.grants.inherited_version();
        let can_serve = |state: &State| {
            self.archive.version().is_some_and(|stored| request.catalog >= Some(stored.max(inherited)))
                || is_stored(state)
        };
        if !request.was_unanswered {
            let _ = timeout(lease / 10, self.until(|state| has_news(state) && can_serve(state))).await;
        }
        let (name, group) = (request.member.as_ref().map_or("", |member| &member.name), Some(self.group()));
        self.machine.read(|state| {
            let roster = &state.placing.roster;
            if roster.has_ended(session) {
                return Err(lapsed());
            }
            if !can_serve(state) {
                refuse!(Unavailable, "the object store does not have the catalog's latest version yet");
            }
            Ok(RenewReply {
                catalog: (request.catalog != Some(state.version()) && is_stored(state)).then(|| state.catalog()),
                roster: (request.roster != Some(roster.version)).then(|| roster.clone()),
                lease_ms: self.context.has_peers.then_some(left.as_millis() as u64),
                horizon: state.placing.horizons.get(name).copied().filter(|_| self.context.has_peers),
                group,
            })
        })
    }

    /// The caller's session. The log is written only if something about the caller has changed.
    async fn admit(&self, request: &RenewRequest) -> Result<u64> {
        let (mut member, context) = (request.member.clone().unwrap_or_default(), &self.context);
        let (is_own, lease_micros) = (member.start == context.start, context.lease.as_micros() as i64);
        let session = |state: &State, member: &Member| {
            state.placing.roster.live().find(|known| known.name == member.name).cloned()
        };
        let (cluster, known, horizon) = self.machine.read(|state| {
            let horizon = state.placing.horizons.get(&member.name).copied();
            (state.cluster().cloned().unwrap_or_default(), session(state, &member), horizon)
        });
        if let Some(its) = request.cluster.as_ref().filter(|its| **its != cluster.id) {
            refuse!(
                BadParameter,
                "this node's folder belongs to another cluster, {its}; the coordinators are those of {}",
                cluster.id
            );
        }
        if !cluster.is_shared && !is_own {
            refuse!(BadParameter, "the cluster was started without --object-store, so no other node can join it");
        }
        if !is_own && known.as_ref().is_some_and(|known| known.start != member.start) {
            return Err(name_taken(&member.name));
        }
        // A node that may not be hearing us is given no new work.
        member.serves &= !request.was_unanswered || known.as_ref().is_some_and(|known| known.serves);
        // By the time that its lease can lapse, a writer's horizon has passed, so its successor's times are not ahead.
        let needs_horizon = context.has_peers && member.has(Role::Writer);
        let is_near = needs_horizon && horizon < Some(request.time.saturating_add(lease_micros / 2));
        if is_near || known.is_none_or(|known| (known.start, known.serves) != (member.start, member.serves)) {
            let horizon = if needs_horizon { request.time.saturating_add(lease_micros) } else { 0 };
            self.propose(Kind::Admit(Admission { member: Some(member.clone()), horizon, supersedes: is_own })).await?;
        }
        let admitted = self.machine.read(|state| session(state, &member)).filter(|known| known.start == member.start);
        admitted.map(|known| known.session).ok_or_else(|| error!(Unavailable, "the lease has lapsed"))
    }

    pub(crate) async fn expel_lapsed(&self) -> Result<()> {
        let (term, live) =
            (self.confirm().await?, self.machine.read(|state| Vec::from_iter(state.placing.roster.live().cloned())));
        for Member { name, session, .. } in live {
            let lapse = |grant: &mut Grant| {
                grant.has_lapsed |= grant.until <= Instant::now();
                grant.has_lapsed
            };
            if self.grants.with(term, session, lapse) == Some(true) {
                tracing::warn!(node = name, "a lease has lapsed");
                self.propose(Kind::Expel(Expulsion { session, term: Some(term) })).await?;
            }
        }
        let roster = self.machine.read(|state| state.placing.roster.clone());
        self.grants.0.send_if_modified(|term| {
            term.iter_mut().for_each(|term| term.by_session.retain(|session, _| !roster.has_ended(*session)));
            false
        });
        Ok(())
    }

    /// Waits until each node that could serve with an earlier catalog has applied this version, or lost its session.
    pub(crate) async fn reach(&self, version: u64) -> Result<()> {
        let last_session = self.machine.read(|state| state.placing.roster.last_session);
        let has_reached = |state: &State| {
            let mut concerned =
                state.placing.roster.live().filter(|node| node.works_on_data() && node.session <= last_session);
            concerned.all(|node| self.grants.applied(node.session) >= version)
        };
        let late = |_| error!(OutcomeUnknown, "the definition is made, but some node may not have it yet");
        timeout(2 * self.context.lease, self.until(has_reached)).await.map_err(late)
    }

    /// Waits for something of the state, the grants or the archive.
    async fn until(&self, holds: impl Fn(&State) -> bool) {
        let (mut applied, mut grants, mut archived) =
            (self.machine.watch(), self.grants.0.subscribe(), self.archive.watch());
        while !self.machine.read(&holds) {
            tokio::select! { _ = applied.changed() => {}, _ = grants.changed() => {}, _ = archived.changed() => {} }
        }
    }
}
