//! Wires the roles of one node together. Each is given the others only as the services of `proto`.

use std::fs::{self, File};
use std::future::pending;
use std::path::Path;
use std::sync::Arc;

use quire_coordinator::Coordinator;
use quire_doors::http::Gauges;
use quire_indexer::Indexer;
use quire_model::sealing::Sealer;
use quire_model::{Error, Result, error, refuse};
use quire_peers::{Peers, Wire};
use quire_proto::{Member, Role};
use quire_query::{Cluster, Dial, Engine, Governance};
use quire_reader::Reader;
use quire_store::audit::Audit;
use quire_store::disk::sync_path;
use quire_store::{Applicant, Branches, Files, Lease, View, claims};
use quire_writer::Writer;
use tokio::time::timeout;
use tokio_util::sync::CancellationToken;

use crate::parts::{Parts, Peering};

const CACHE_CLOSES_WITHIN: std::time::Duration = std::time::Duration::from_secs(5);

/// Its threads have room for the deepest statement that the limits allow. Stack that is not used costs no memory.
pub fn runtime() -> std::io::Result<tokio::runtime::Runtime> {
    tokio::runtime::Builder::new_multi_thread()
        .enable_all()
        .thread_stack_size(64 << 20)
        .max_blocking_threads(64)
        .build()
}

pub struct Node {
    pub reader: Option<Arc<Reader>>,
    writer: Option<Arc<Writer>>,
    indexer: Option<Arc<Indexer>>,
    coordinator: Option<Arc<Coordinator>>,
    audit: Option<Arc<Audit>>,
    worker: Option<Arc<quire_peers::Worker>>,
    branches: Arc<Branches>,
    peers: Arc<Peers>,
    has_peers: bool,
    peer_door: CancellationToken,
    _lock: Option<File>,
}

impl Node {
    /// Returns once the node has a lease and takes work. One with no peers has then recovered every branch.
    pub async fn start(mut parts: Parts) -> Result<Self> {
        if parts.is_shared {
            claims::check_create_only(parts.objects.as_ref()).await?;
        }
        let (lease, peering, peer_door) = (parts.lease.clone(), parts.peering.take(), CancellationToken::new());
        let sealer = Sealer::new(peering.as_ref().map_or("", |peering| &peering.secret));
        let wire = peering.as_ref().map(|Peering { secret, tls, .. }| Wire::new(secret, tls.clone(), lease.clone()));
        let (has_peers, peers) = (wire.is_some(), Peers::new(lease.clone(), wire.transpose()?));
        if let Some((peering, (server, routes))) = peering.zip(peers.door()) {
            tokio::spawn(peering.port.serve_peers(server, routes, peer_door.clone()));
        }
        let neighbours = (has_peers && parts.roles.contains(&Role::Reader)).then(|| peers.clone() as _);
        let files = Files::open(parts.objects.clone(), parts.memory_bytes, parts.cache_disk.take(), neighbours).await?;
        let branches = Arc::new(Branches::new(peers.clone(), lease, files.clone()));
        peers.own.node.fill(branches.clone());
        let ((reader, writer, indexer, coordinator, audit, worker), _lock) = (Default::default(), parts.lock.take());
        let mut node =
            Self { reader, writer, indexer, coordinator, audit, worker, branches, peers, has_peers, peer_door, _lock };
        match node.start_roles(parts, files, sealer).await {
            Ok(()) => Ok(node),
            Err(cause) => {
                node.stop(false).await;
                Err(cause)
            }
        }
    }

    /// All but the coordinator's, which [`Parts::show`] has been given.
    pub fn gauges(&self, memory_limit: usize) -> Gauges {
        let (reader, writer, branches) = (self.reader.clone(), self.writer.clone(), self.branches.clone());
        Box::new(move |readings| {
            crate::gauges::read(&branches, memory_limit, readings);
            reader.iter().for_each(|reader| reader.read_gauges(readings));
            writer.iter().for_each(|writer| writer.read_gauges(readings));
        })
    }

    fn lease(&self) -> &Lease {
        &self.branches.lease
    }

    async fn start_roles(&mut self, mut parts: Parts, files: Files, sealer: Sealer) -> Result<()> {
        let (peers, lease) = (self.peers.clone(), self.lease().clone());
        self.join(&mut parts, &files).await?;
        let Parts { roles, is_shared, objects, clock, limits, .. } = parts;
        if roles.contains(&Role::Writer) {
            let (coordinator, lease, files, clock) = (peers.clone(), lease.clone(), files.clone(), clock.clone());
            let (disk, (failure, give_ups)) = (parts.wal, Default::default());
            let context =
                quire_writer::Context { coordinator, lease, is_shared, disk, files, clock, limits, failure, give_ups };
            peers.own.writer.fill(self.writer.insert(Writer::start(context)).clone());
        }
        if roles.contains(&Role::Reader) {
            let node = lease.node().into();
            self.audit = Some(Audit::start(node, parts.audit, objects, peers.clone(), parts.ship_every, !is_shared));
        }
        let (audit, acl_budget) = (self.audit.clone(), parts.acl_budget);
        let governance = Governance { coordinator: peers.clone(), lease: lease.clone(), audit, acl_budget, sealer };
        let dialling = peers.clone();
        let dial: Dial = Arc::new(move |node| {
            let peers = dialling.clone();
            Box::pin(async move { peers.tunnel(&node).await })
        });
        let (cluster, spill) = (Cluster { readers: peers.clone(), dial }, &parts.spill_folder);
        let engine = Arc::new(Engine::new(files, clock, limits.sizes, spill, parts.spill_bytes, governance, cluster)?);
        if roles.contains(&Role::Indexer) {
            let indexer = Indexer::start(engine.clone(), peers.clone(), self.branches.clone(), parts.index_every);
            peers.own.indexer.fill(self.indexer.insert(indexer).clone());
        }
        if let Some(audit) = self.audit.clone() {
            peers.own.worker.fill(self.worker.insert(Arc::new(engine.worker_service())).clone());
            let reader = Reader::new(engine, audit, self.branches.clone(), peers.clone(), parts.defaults, parts.issuer);
            peers.own.reader.fill(self.reader.insert(reader).clone());
        }
        lease.serve(true);
        self.unless_failed(lease.when(|view| serves(view, lease.node()))).await?;
        if let Some(reader) = &self.reader {
            reader.drop_abandoned().await;
        }
        if let (Some(writer), Some(indexer), false) = (&self.writer, &self.indexer, self.has_peers) {
            writer.recovered().await?;
            indexer.collect_or_warn().await;
        }
        self.reader.iter().for_each(|reader| reader.start_consumers());
        Ok(())
    }

    /// Starts any coordinator, gets the first lease, and checks that the store is that cluster's.
    async fn join(&mut self, parts: &mut Parts, files: &Files) -> Result<()> {
        let (peers, lease, start) = (self.peers.clone(), self.lease().clone(), rand::random());
        peers.add_coordinators(parts.coordinators.clone());
        if parts.roles.contains(&Role::Coordinator) {
            let dialling = peers.clone();
            let coordinator = Coordinator::start(quire_coordinator::Context {
                node: lease.node().into(),
                start,
                coordinators: parts.coordinators.clone(),
                has_peers: self.has_peers,
                dial: Arc::new(move |node| dialling.voter(node)),
                lease: lease.length(),
                disk: parts.raft.clone(),
                has_data: !parts.is_shared && !parts.wal.list("")?.is_empty(),
                objects: parts.objects.clone(),
                is_shared: parts.is_shared,
                recovers: parts.recovers,
                clock: parts.clock.clone(),
                snapshot_every: parts.raft_snapshot_every,
                root_password: std::mem::replace(&mut parts.root_password, Box::new(|| Ok(String::new()))),
            });
            let coordinator = self.coordinator.insert(coordinator.await?);
            peers.add_coordinators(coordinator.group().voters.into_keys());
            peers.own.coordinator.fill(coordinator.clone());
            peers.own.voter.fill(coordinator.clone());
            // Without a quorum no lease comes, and only these tell why.
            let shown = coordinator.clone();
            let gauges: Gauges = Box::new(move |readings| shown.read_gauges(readings));
            (parts.show)(gauges);
        }
        let raft_id = self.coordinator.as_ref().map_or(0, |coordinator| coordinator.raft_id);
        let roles = Role::ALL.into_iter().filter(|role| parts.roles.contains(role)).map(i32::from).collect();
        let member =
            Member { name: lease.node().into(), start, roles, raft_id, serves: !self.has_peers, ..Member::default() };
        let cluster_file = parts.cluster_file.as_deref();
        let known = cluster_file.filter(|file| file.exists()).map(fs::read_to_string).transpose()?;
        let (cluster, clock, pins) =
            (known.as_ref().map(|id| id.trim().into()), parts.clock.clone(), files.pins.clone());
        lease.keep(Applicant { member, cluster, coordinator: peers, clock, pins });
        let cluster = self.unless_failed(lease.when(View::holds)).await?.roster.cluster.clone().unwrap_or_default();
        if cluster.is_shared != parts.is_shared {
            refuse!(BadParameter, "give every node of a cluster the same --object-store");
        }
        if parts.is_shared {
            claims::check(parts.objects.as_ref(), &cluster).await?;
        }
        cluster_file.filter(|_| known.is_none()).map_or(Ok(()), |file| save(file, &cluster.id))
    }

    async fn unless_failed<T>(&self, work: impl Future<Output = Result<T>>) -> Result<T> {
        tokio::select! { biased; cause = self.failed() => Err(cause), outcome = work => outcome }
    }

    /// Waits for a fault after which the node must not go on.
    pub async fn failed(&self) -> Error {
        let writer = async { if let Some(writer) = &self.writer { writer.failed().await } else { pending().await } };
        let coordinator =
            async { if let Some(own) = &self.coordinator { own.failed().await } else { pending().await } };
        let of_disk =
            |cause: Error| error!(Io, "the node has stopped, since a write to its disk failed: {}", cause.message);
        tokio::select! {
            biased;
            cause = writer => of_disk(cause),
            cause = coordinator => if cause.code == quire_model::Code::Unavailable { of_disk(cause) } else { cause },
            cause = self.lease().failed() => cause,
        }
    }

    /// `in_order`, it hands its branches over or flushes them. Either way nothing acknowledged is lost.
    pub async fn stop(self, in_order: bool) {
        let lease = self.lease();
        if let Some(reader) = &self.reader {
            reader.stop_consumers().await;
        }
        if let Some(indexer) = &self.indexer {
            indexer.stop().await;
        }
        let wind_up = async {
            if self.has_peers {
                lease.serve(false);
                let _ = lease.when(|view| !serves(view, lease.node()) || !view.holds()).await;
            }
            match &self.writer {
                Some(writer) if in_order && self.is_shared() && self.has_peers => writer.hand_over().await,
                Some(writer) if in_order => writer.flush_all().await,
                _ => {}
            }
            if let Some(indexer) = self.indexer.as_ref().filter(|_| in_order && !self.has_peers) {
                indexer.collect_or_warn().await;
            }
            if let Some(writer) = &self.writer {
                writer.stop().await;
            }
            if let Some(audit) = &self.audit {
                audit.stop().await;
            }
        };
        let patience = if self.has_peers { 2 * lease.length() } else { std::time::Duration::MAX };
        if timeout(patience, wind_up).await.is_err() {
            tracing::warn!("stopping without the other nodes having heard of it");
        }
        lease.leave(self.peers.as_ref()).await;
        self.peer_door.cancel();
        if let Some(coordinator) = &self.coordinator {
            coordinator.stop().await;
        }
        if in_order {
            let _ = timeout(CACHE_CLOSES_WITHIN, self.branches.files.cache.close()).await;
        }
    }

    fn is_shared(&self) -> bool {
        self.lease().view().roster.cluster.as_ref().is_some_and(|cluster| cluster.is_shared)
    }
}

fn serves(view: &View, node: &str) -> bool {
    view.roster.live().any(|member| member.name == node && member.serves)
}

/// Whole or not at all.
fn save(file: &Path, id: &str) -> Result<()> {
    let unfinished = file.with_extension("unfinished");
    fs::write(&unfinished, format!("{id}\n"))?;
    sync_path(&unfinished)?;
    fs::rename(unfinished, file)?;
    Ok(file.parent().into_iter().try_for_each(sync_path)?)
}
