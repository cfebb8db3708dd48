//! A node's lease, and the catalog and the roster that come with it.
//!
//! While the lease holds, no definition has returned that the node lacks, and no other writer has its branches. It is
//! counted from when it was asked for, so it lapses here before it does at the coordinators.

use std::sync::Arc;
use std::time::Duration;

use quire_model::catalog::Catalog;
use quire_model::{Clock, Code, Error, Result, Timestamp, error};
use quire_proto::{Coordinator, Entry, Group, LeaveRequest, Member, RenewRequest, Roster};
use tokio::sync::watch;
use tokio::time::{Instant, sleep, timeout};
use tokio_util::sync::CancellationToken;

use crate::Pins;

/// The node gives up one part in this many of each lease, in case its clock runs slower than the leader's.
const DRIFT: u32 = 50;

/// A node that asks for leases.
pub struct Applicant {
    pub member: Member,
    /// The cluster that its folder belongs to.
    pub cluster: Option<String>,
    pub coordinator: Arc<dyn Coordinator>,
    pub clock: Arc<dyn Clock>,
    pub pins: Pins,
}

/// What the last renewal said.
#[derive(Clone, Default)]
pub struct View {
    pub catalog: Arc<Catalog>,
    pub roster: Arc<Roster>,
    pub group: Group,
    pub session: u64,
    /// A writer's clock stops here.
    pub horizon: Timestamp,
    /// `None` if it never lapses.
    until: Option<Instant>,
    /// Why there will be no further lease.
    end: Option<Error>,
}

impl View {
    pub fn holds(&self) -> bool {
        self.session > 0 && self.until.is_none_or(|until| Instant::now() < until)
    }

    /// Whether no other node is filling a table that has no name. This node fills one at a time.
    pub fn is_abandoned(&self, unnamed: &Entry) -> bool {
        unnamed.filled_by == self.session || self.roster.has_ended(unnamed.filled_by)
    }
}

#[derive(Clone)]
pub struct Lease(Arc<Shared>);

struct Shared {
    name: String,
    view: watch::Sender<Arc<View>>,
    /// Whether the node wants work, and how many faults keep it from any.
    serves: watch::Sender<(bool, usize)>,
    length: Duration,
    stop: CancellationToken,
}

impl Lease {
    /// One that does not hold yet. `length` is about how long it will be, and scales the node's waits.
    pub fn new(name: &str, length: Duration) -> Self {
        let (view, serves, stop) = Default::default();
        Self(Arc::new(Shared { name: name.into(), view, serves, length, stop }))
    }

    pub fn node(&self) -> &str {
        &self.0.name
    }

    pub fn length(&self) -> Duration {
        self.0.length
    }

    pub fn view(&self) -> Arc<View> {
        self.0.view.borrow().clone()
    }

    /// It may be stale, unless [`Lease::held`] has returned since the work began.
    pub fn catalog(&self) -> Arc<Catalog> {
        self.0.view.borrow().catalog.clone()
    }

    pub fn catalog_version(&self) -> u64 {
        self.0.view.borrow().catalog.version
    }

    /// Waits for a view that passes the test, unless there will be no further one.
    pub async fn when(&self, passes: impl Fn(&View) -> bool) -> Result<Arc<View>> {
        let mut views = self.0.view.subscribe();
        let view = views.wait_for(|view| passes(view) || view.end.is_some()).await.map(|view| view.clone());
        let view = view.unwrap_or_default();
        view.end.clone().map_or(Ok(view), Err)
    }

    /// As [`Lease::when`], under a lease that holds, and within a bound.
    pub async fn held_when(&self, passes: impl Fn(&View) -> bool) -> Result<Arc<View>> {
        let (view, is_wanted) = (self.view(), |view: &View| view.holds() && passes(view));
        if is_wanted(&view) {
            return Ok(view);
        }
        let lacking =
            |_| error!(Unavailable, "node {} has no lease: no quorum of coordinators answers it", self.node());
        Box::pin(timeout(self.0.length, self.when(is_wanted))).await.map_err(lacking)?
    }

    pub async fn held(&self) -> Result<Arc<View>> {
        self.held_when(|_| true).await
    }

    /// Whether it has been given up, or refused for good.
    pub fn has_ended(&self) -> bool {
        self.0.view.borrow().end.is_some()
    }

    /// Says whether the node takes work, from the next renewal on.
    pub fn serve(&self, serves: bool) {
        self.0.serves.send_if_modified(|(known, _)| std::mem::replace(known, serves) != serves);
    }

    /// The node takes no new work until the fault has passed.
    pub async fn stand_aside(&self, fault: impl Future<Output = ()>) {
        self.0.serves.send_modify(|(_, faults)| *faults += 1);
        self.0.stop.run_until_cancelled(fault).await;
        self.0.serves.send_modify(|(_, faults)| *faults -= 1);
    }

    /// Waits until the coordinators have turned the node away for good.
    pub async fn failed(&self) -> Error {
        loop {
            if let Err(cause) = self.when(|_| false).await {
                return cause;
            }
        }
    }

    /// Renews it in the background, until it is given up.
    pub fn keep(&self, applicant: Applicant) {
        self.serve(applicant.member.serves);
        let lease = self.clone();
        tokio::spawn(async move {
            if let Some(cause) = lease.0.stop.run_until_cancelled(lease.renew(applicant)).await {
                lease.end(cause);
            }
        });
    }

    fn end(&self, cause: Error) {
        self.0.view.send_modify(|view| {
            let view = Arc::make_mut(view);
            view.until = Some(Instant::now());
            view.end.get_or_insert(cause);
        });
    }

    /// Stops serving at once.
    pub fn give_up(&self) {
        self.0.stop.cancel();
        self.end(error!(Unavailable, "node {} has stopped", self.node()));
    }

    /// Also tells the coordinators, so that nobody waits for the lease to lapse.
    pub async fn leave(&self, coordinator: &dyn Coordinator) {
        let View { session, until, .. } = *self.view();
        self.give_up();
        if until.is_some_and(|until| Instant::now() < until) {
            let _ = timeout(self.0.length / 2, coordinator.leave(LeaveRequest { session })).await;
        }
    }

    async fn renew(&self, Applicant { mut member, cluster, coordinator, clock, pins }: Applicant) -> Error {
        let length = self.length();
        let (mut serves, mut failure) = (self.0.serves.subscribe(), None::<(Error, Instant)>);
        loop {
            let (known, asked) = (self.view(), Instant::now());
            member.serves = *serves.borrow_and_update() == (true, 0);
            let has_joined = known.session > 0;
            let request = RenewRequest {
                member: Some(member.clone()),
                cluster: known.roster.cluster.as_ref().map(|cluster| cluster.id.clone()).or(cluster.clone()),
                catalog: has_joined.then_some(known.catalog.version),
                roster: has_joined.then_some(known.roster.version),
                was_unanswered: failure.is_some(),
                time: clock.now().0,
            };
            let reply =
                tokio::select! { reply = coordinator.renew(request) => reply, _ = serves.changed() => continue };
            let cause = match reply.map_err(Error::from).and_then(|reply| self.next_view(&known, reply, asked)) {
                Ok(view) => {
                    if failure.take().is_some() || view.session != known.session {
                        tracing::info!(session = view.session, leader = view.group.leader, "holding a lease");
                    }
                    pins.start_session(view.session);
                    self.0.view.send_if_modified(|held| held.end.is_none().then(|| *held = Arc::new(view)).is_some());
                    continue;
                }
                Err(cause) => cause,
            };
            let since = match &failure {
                Some((last, since)) if last.code == cause.code => *since,
                _ => {
                    tracing::warn!(%cause, "cannot renew the lease");
                    asked
                }
            };
            match cause.code {
                Code::Unavailable | Code::OutcomeUnknown => {}
                // The name may be that of the node's own last start, until that one's lease has lapsed.
                Code::InUse if since.elapsed() < 4 * length => {}
                Code::Io | Code::DiskFull if has_joined => {}
                _ => return cause,
            }
            failure = Some((cause, since));
            sleep(length / 50).await;
        }
    }

    fn next_view(&self, known: &View, reply: quire_proto::RenewReply, asked: Instant) -> Result<View> {
        let roster = reply.roster.map_or_else(|| known.roster.clone(), Arc::new);
        if known.session > 0 && roster.cluster != known.roster.cluster {
            return Err(error!(BadParameter, "new coordinators have taken the cluster over; start this node again"));
        }
        let catalog = reply.catalog.map(|catalog| Catalog::new(&catalog).map(Arc::new)).transpose()?;
        Ok(View {
            catalog: catalog.unwrap_or_else(|| known.catalog.clone()),
            session: roster.members.get(self.node()).map_or(0, |member| member.session),
            group: reply.group.unwrap_or_default(),
            horizon: Timestamp::end(reply.horizon),
            until: reply.lease_ms.map(Duration::from_millis).map(|length| asked + length - length / DRIFT),
            end: None,
            roster,
        })
    }
}
