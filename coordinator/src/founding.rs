//! The first start: the listed coordinators form a group, and its leader claims the store and makes the first state.

use std::collections::BTreeMap;

use futures::future::join_all;
use openraft::BasicNode;
use quire_model::catalog::{ROOT, first_entries};
use quire_model::{Code, Error, Result, error, password, refuse};
use quire_proto::command::Kind;
use quire_proto::{Cluster, Definition, Empty, Entry, Greeting, entry};
use quire_store::{backup, claims, layout};
use tokio::time::{Instant, sleep, timeout};

use crate::state::State;
use crate::{Coordinator, archive, stopped};

fn taken(claim: &Cluster) -> Error {
    error!(
        BadParameter,
        "the object store holds another cluster, {}; if its coordinators are gone for good, --recover takes it over",
        claim.id
    )
}

impl Coordinator {
    /// Forms the group only if all who are listed answer, and none has been in one. So a coordinator that has lost its
    /// disk never forms a second: it waits to be taken back.
    pub(crate) async fn form(&self) -> Result<()> {
        let (context, began, mut has_warned) = (&self.context, Instant::now(), false);
        let is_founder = context.coordinators.iter().min() == Some(&context.node);
        while self.log.is_empty() && context.coordinators.contains(&context.node) {
            // Before the greetings, so that the claim cannot be this group's.
            let claim = if context.is_shared { claims::latest(context.objects.as_ref()).await? } else { None };
            let greetings = join_all(context.coordinators.iter().map(|name| self.greet_at(name))).await;
            if greetings.iter().flatten().any(|greeting| greeting.is_formed) {
                break;
            }
            let (silent, has_waited) =
                (greetings.iter().find_map(|greeting| greeting.clone().err()), began.elapsed() > 4 * context.lease);
            match (claim.filter(|_| !context.recovers), silent) {
                (_, Some(cause)) if cause.code == Code::BadParameter => return Err(cause),
                (Some(claim), silent) if silent.is_none() || has_waited => return Err(taken(&claim)),
                (_, Some(cause)) if began.elapsed() > context.lease && !has_warned => {
                    has_warned = true;
                    tracing::warn!(%cause, "the first start waits for every one of --coordinators");
                }
                (_, None) if is_founder => {
                    let voters =
                        greetings.into_iter().flatten().map(|voter| (voter.raft_id, BasicNode::new(voter.name)));
                    return self.raft.initialize(BTreeMap::from_iter(voters)).await.map_err(stopped);
                }
                _ => {}
            }
            sleep(context.lease / 50).await;
        }
        Ok(())
    }

    pub(crate) async fn greet_at(&self, name: &str) -> Result<Greeting> {
        if name == self.context.node {
            return Ok(quire_proto::Voter::greet(self, Empty {}).await?);
        }
        let greeted = timeout(self.context.lease / 2, (self.context.dial)(name)?.greet(Empty {})).await;
        let greeting = greeted.map_err(|_| error!(Unavailable, "node {name} does not answer"))??;
        if greeting.name != name {
            refuse!(
                BadParameter,
                "--coordinators has {name}, which calls itself {}; list the advertised addresses",
                greeting.name
            );
        }
        Ok(greeting)
    }

    /// It can be repeated, by this leader or a later one.
    pub(crate) async fn establish(&self) -> Result<()> {
        let (context, objects) = (&self.context, self.context.objects.as_ref());
        let claim = if context.is_shared { claims::latest(objects).await? } else { None };
        let (group, is_shared) = (self.raft_id, context.is_shared);
        let restored = backup::restored(objects).await?.map(State::from_stored);
        // A restored cluster is a new one, so that no folder of the old one can join it. Its sessions are new too.
        let generation = restored.as_ref().and_then(State::cluster).map_or(0, |old| old.generation + 1);
        let cluster = match claim.clone() {
            None => Cluster { id: format!("{:032x}", rand::random::<u128>()), generation, group, is_shared },
            Some(own) if self.group().voters.values().any(|voter| *voter == own.group) => own,
            Some(old) if context.recovers => Cluster { generation: old.generation + 1, group, ..old },
            Some(other) => return Err(taken(&other)),
        };
        if is_shared && claim.as_ref() != Some(&cluster) {
            claims::make(objects, &cluster).await?;
        }
        let mut recovered = None;
        if claim.is_some() && cluster.generation > 0 {
            tracing::info!(cluster = cluster.id, "recovering; any earlier coordinators have two leases to stop");
            sleep(2 * context.lease).await;
            recovered = archive::latest(objects).await?;
        }
        let is_restored = restored.is_some();
        let mut state = match (recovered, restored) {
            (Some(state), _) => state,
            (None, Some(state)) if !context.has_data => self.with_consumers_stopped(state),
            (None, _) => self.first_state().await?,
        };
        state.placing.start_generation(cluster);
        self.propose(Kind::Establish(state.stored())).await?;
        if is_restored {
            self.archive.cover(&self.machine).await?;
            objects.delete(&[backup::RESTORED.into()]).await?;
            tracing::info!("started from a backup, with every consumer stopped");
        }
        Ok(())
    }

    /// Or else a restored copy would join the Kafka groups of a cluster that may still be running.
    fn with_consumers_stopped(&self, mut state: State) -> State {
        let stopped = |mut entry: Entry| match &mut entry.kind {
            Some(entry::Kind::Consumer(consumer)) if !consumer.is_stopped => {
                consumer.is_stopped = true;
                Some(entry)
            }
            _ => None,
        };
        let put = Vec::from_iter(state.catalog().entries.into_iter().filter_map(stopped));
        if !put.is_empty() {
            let (based_on, principal, time) = (state.version(), ROOT.into(), self.context.clock.now().0);
            let statement = "-- quire restore stops every consumer".into();
            state.record(Definition { based_on, put, principal, statement, time, ..Definition::default() });
        }
        state
    }

    async fn first_state(&self) -> Result<State> {
        let context = &self.context;
        if context.has_data || !context.objects.list(layout::BRANCHES).await?.is_empty() {
            refuse!(
                Damaged,
                "{} holds no catalog, but there is data beside it; restore that folder",
                context.disk.name("")
            );
        }
        let (mut state, put) = (State::default(), first_entries(password::verifier(&(context.root_password)()?)));
        state.record(Definition { put, principal: ROOT.into(), time: context.clock.now().0, ..Definition::default() });
        Ok(state)
    }
}
