//! The coordinator role: the catalog, the roster and each branch's placement, as an `openraft` state machine.
//!
//! Nothing here is on the path of a read or a commit.

mod archive;
mod founding;
mod leases;
mod log;
mod machine;
mod network;
mod placing;
mod raft_types;
mod service;
mod state;
#[cfg(test)]
mod tests;
mod voters;
mod watching;

use std::sync::Arc;
use std::time::Duration;

use openraft::{Config, Raft, ServerState, SnapshotPolicy};
use prost::Message;
use quire_model::{Clock, Code, Error, Result, error, refuse};
use quire_proto::command::Kind;
use quire_proto::{Command, Placement};
use quire_store::disk::Disk;
use quire_store::objects::Objects;
use tokio::sync::{Mutex, SetOnce};
use tokio::time::{sleep, timeout};
use tokio_util::sync::CancellationToken;

use crate::archive::Archive;
pub use crate::archive::archived_state;
use crate::leases::Grants;
use crate::log::Log;
use crate::machine::Machine;
use crate::network::{Dial, Network};
use crate::raft_types::Types;
use crate::watching::Sight;

/// All that a coordinator reaches outside itself.
pub struct Context {
    pub node: String,
    /// As in this process's own `Member`.
    pub start: u64,
    /// Those that form the group at its first start.
    pub coordinators: Vec<String>,
    /// Without peers no lease ever lapses, and nothing is timed.
    pub has_peers: bool,
    pub dial: Dial,
    pub lease: Duration,
    pub disk: Arc<dyn Disk>,
    /// Whether the node's folder holds a WAL, so that an empty log is damage.
    pub has_data: bool,
    pub objects: Arc<dyn Objects>,
    pub is_shared: bool,
    pub recovers: bool,
    pub clock: Arc<dyn Clock>,
    pub snapshot_every: u64,
    /// Asked for at the first start only.
    pub root_password: Box<dyn Fn() -> Result<String> + Send + Sync>,
}

pub struct Coordinator {
    context: Context,
    pub raft_id: u64,
    raft: Raft<Types>,
    log: Log,
    machine: Machine,
    grants: Grants,
    archive: Archive,
    sight: Sight,
    /// One proposal at a time, so that the log space set aside for it is still there when Raft appends it.
    proposing: Mutex<()>,
    /// One change of voters at a time.
    changing: Mutex<()>,
    failure: SetOnce<Error>,
    stop: CancellationToken,
}

fn stopped(cause: impl std::fmt::Display) -> Error {
    error!(Unavailable, "the coordinator has stopped: {cause}")
}

impl Coordinator {
    /// Recovers the log. With no peers, it returns once this node leads an established state.
    pub async fn start(context: Context) -> Result<Arc<Self>> {
        let log = Log::recover(context.disk.clone())?;
        let (machine, raft_id, millis) =
            (Machine::recover(log.clone())?, log.raft_id(), context.lease.as_millis() as u64);
        // A follower waits for the longest and a random time-out together, so a new leader is there within half a lease.
        let config = Config {
            heartbeat_interval: millis / 16,
            election_timeout_min: millis / 8,
            election_timeout_max: millis / 5,
            install_snapshot_timeout: 2 * millis,
            snapshot_policy: SnapshotPolicy::LogsSinceLast(context.snapshot_every),
            max_in_snapshot_log_to_keep: context.snapshot_every / 10,
            ..Config::default()
        };
        let network =
            Network { dial: context.dial.clone(), heartbeat: Duration::from_millis(config.heartbeat_interval) };
        let config = Arc::new(config.validate().map_err(stopped)?);
        let raft = Raft::new(raft_id, config, network, log.clone(), machine.clone()).await.map_err(stopped)?;
        let archive = Archive::new(context.is_shared.then(|| context.objects.clone()));
        let (grants, sight, proposing, changing, failure, stop) = Default::default();
        let this =
            Self { context, raft_id, raft, log, machine, grants, archive, sight, proposing, changing, failure, stop };
        let this = Arc::new(this);
        if let Err(cause) = this.unless_halted(this.prepare()).await.flatten() {
            this.stop().await;
            return Err(cause);
        }
        let working = this.clone();
        tokio::spawn(async move {
            if let Some(Err(cause)) = working.stop.run_until_cancelled(working.work()).await {
                let _ = working.failure.set(cause);
            }
        });
        Ok(this)
    }

    async fn prepare(&self) -> Result<()> {
        let voters = self.raft.with_raft_state(|state| state.membership_state.effective().voter_ids().collect());
        let voters: Vec<_> = voters.await.map_err(stopped)?;
        if self.context.has_peers {
            // So that the group is known at once.
            self.raft.wait(None).voter_ids(voters, "the voters").await.map_err(stopped)?;
            return self.check_store();
        }
        if voters.iter().any(|voter| *voter != self.raft_id) {
            refuse!(BadParameter, "the folder is a coordinator's among others; serve it with its --cluster-secret");
        }
        self.form().await?;
        self.leads().await;
        self.confirm_term().await?;
        self.check_store()?;
        if self.machine.read(|state| state.cluster().is_none()) {
            self.establish().await?;
        }
        self.archive.cover(&self.machine).await
    }

    fn check_store(&self) -> Result<()> {
        match self.machine.read(|state| state.cluster().map(|cluster| cluster.is_shared)) {
            Some(true) if !self.context.is_shared => {
                refuse!(BadParameter, "this cluster's data is in an object store; give --object-store")
            }
            Some(false) if self.context.is_shared => {
                refuse!(BadParameter, "this node's data is in its own folder; leave --object-store out")
            }
            _ => Ok(()),
        }
    }

    async fn leads(&self) {
        if self.raft.metrics().wait_for(|now| now.state == ServerState::Leader).await.is_err() {
            std::future::pending().await
        }
    }

    /// What a leader does unasked. It returns only for a fault that will not pass.
    async fn work(&self) -> Result<()> {
        let (Context { lease, has_peers, is_shared, .. }, machine) = (&self.context, &self.machine);
        while let Err(cause) = self.form().await {
            passing(cause)?;
            sleep(*lease).await;
        }
        let establish = || async {
            self.confirm_term().await?;
            if machine.read(|state| state.cluster().is_none()) {
                self.establish().await
            } else {
                self.expel_lapsed().await
            }
        };
        // A definition whose caller has left must reach the store too, before any node is given it.
        let archive = || async {
            let is_behind =
                machine.read(|state| state.cluster().is_some() && !self.archive.has_version(state.version()));
            if is_behind { self.archive.cover(machine).await } else { Ok(()) }
        };
        tokio::try_join!(
            self.while_leading(*has_peers, *lease / 20, establish),
            self.while_leading(*has_peers, *lease / 10, || self.mend_voters()),
            self.while_leading(*is_shared, *lease / 50, archive),
            self.watch_store(),
        )
        .map(drop)
    }

    async fn while_leading<Chore>(&self, is_needed: bool, pause: Duration, chore: impl Fn() -> Chore) -> Result<()>
    where
        Chore: Future<Output = Result<()>>,
    {
        if !is_needed {
            return Ok(());
        }
        let mut has_failed = false;
        loop {
            self.leads().await;
            let failure = chore().await.err().map(passing).transpose()?;
            if !std::mem::replace(&mut has_failed, failure.is_some()) {
                failure.inspect(|cause| tracing::warn!(%cause, "the leader's work is put off"));
            }
            sleep(pause).await;
        }
    }

    /// Waits until a fault has stopped Raft, or the store has turned this coordinator away.
    pub async fn failed(&self) -> Error {
        self.unless_halted(self.failure.wait()).await.map_or_else(|fault| fault, Error::clone)
    }

    /// Raft never answers a call that reaches it just as it stops.
    async fn unless_halted<T>(&self, work: impl Future<Output = T>) -> Result<T> {
        let mut metrics = self.raft.metrics();
        let fault = async {
            let now = metrics.wait_for(|now| now.running_state.is_err()).await;
            now.map_or_else(stopped, |now| now.running_state.as_ref().map_or_else(stopped, |()| stopped("no cause")))
        };
        tokio::select! { biased; done = work => Ok(done), cause = fault => Err(cause) }
    }

    pub async fn stop(&self) {
        self.stop.cancel();
        if let Err(cause) = self.raft.shutdown().await {
            tracing::warn!(%cause, "Raft did not stop cleanly");
        }
    }

    fn patience(&self) -> Duration {
        if self.context.has_peers { self.context.lease } else { Duration::MAX }
    }

    /// Returns this node's term, once a quorum has said that it leads, and it has applied all that was committed.
    async fn confirm_term(&self) -> Result<u64> {
        let node = &self.context.node;
        // A confirmation is a heartbeat too.
        if self.sight.stands_aside() {
            refuse!(Unavailable, "{node} cannot reach the object store");
        }
        let confirm = async {
            let read = self.raft.ensure_linearizable().await.map_err(|cause| match cause.forward_to_leader() {
                Some(_) => error!(Unavailable, "{node} does not lead"),
                None => cause.fatal().map_or_else(|| error!(Unavailable, "{node} has no quorum"), stopped),
            });
            let term = read?.unwrap_or_default().leader_id.term;
            if !self.grants.knows(term) {
                // A leader that restarts goes on in its term, and may have expulsions in its log that are yet to commit.
                self.raft.wait(None).applied_index_at_least(self.log.last_index(), "the log").await.map_err(stopped)?;
                self.grants.start(term, self.context.lease, self.machine.read(|state| state.version()));
            }
            Ok(term)
        };
        let confirmed = self.unless_halted(timeout(self.patience(), confirm)).await?;
        confirmed.unwrap_or_else(|_| Err(error!(Unavailable, "{node} has no quorum")))
    }

    /// As [`Coordinator::confirm_term`], of a state that is established.
    async fn confirm(&self) -> Result<u64> {
        let term = self.confirm_term().await?;
        let starting = || error!(Unavailable, "the cluster is still starting");
        self.machine.read(|state| state.cluster().map(|_| term)).ok_or_else(starting)
    }

    async fn propose(&self, kind: Kind) -> Result<Placement> {
        let command = Command { kind: Some(kind) };
        let propose = async {
            let _alone = self.proposing.lock().await;
            self.log.make_room(command.encoded_len()).await?;
            let written = self.unless_halted(self.raft.client_write(command)).await;
            let written = written.and_then(|written| written.map_err(stopped));
            written.map_err(|cause| error!(OutcomeUnknown, "the coordinator stopped during the change: {cause}"))?.data
        };
        timeout(self.patience(), propose)
            .await
            .unwrap_or_else(|_| Err(error!(OutcomeUnknown, "no quorum has taken the change yet")))
    }
}

/// Passes on a fault that waiting will not mend.
fn passing(cause: Error) -> Result<Error> {
    if matches!(cause.code, Code::BadParameter | Code::Damaged | Code::NotSupported) { Err(cause) } else { Ok(cause) }
}
