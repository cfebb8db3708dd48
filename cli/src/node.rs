//! Wires the four roles of one node together. Each is given the others only as the services of `proto`.

use std::fs::{self, File, OpenOptions, TryLockError};
use std::io::Write;
use std::os::unix::fs::OpenOptionsExt;
use std::path::{Path, PathBuf};
use std::sync::Arc;
use std::time::Duration;

use quire_coordinator::Coordinator;
use quire_indexer::Indexer;
use quire_model::catalog::{ROOT, first_entries};
use quire_model::settings::Settings;
use quire_model::{Clock, Error, Result, SystemClock, error, password, refuse};
use quire_proto::{Coordinator as _, Definition};
use quire_query::{Engine, Governance};
use quire_reader::{Issuer, Reader};
use quire_store::audit::Audit;
use quire_store::disk::{Disk, LocalDisk, create_folder, sync_path};
use quire_store::objects::{LocalObjects, Objects};
use quire_store::{Branches, CatalogCopy, Files, layout};
use quire_writer::{Context, Limits, Writer};
use sysinfo::System;

use crate::arguments::Budget;

const DEFAULT_SPILL_BYTES: u64 = 50 << 30;
const DEFAULT_ACL_BUDGET: usize = 100_000;
const RAFT_SNAPSHOT_EVERY: u64 = 1000;

/// Its threads have room for the deepest statement that the limits allow. Stack that is not used costs no memory.
pub fn runtime() -> std::io::Result<tokio::runtime::Runtime> {
    tokio::runtime::Builder::new_multi_thread()
        .enable_all()
        .thread_stack_size(64 << 20)
        .max_blocking_threads(64)
        .build()
}

/// All that a node reaches outside itself. Tests give it disks, a store and a clock that they control.
pub struct Parts {
    pub name: String,
    pub raft: Arc<dyn Disk>,
    pub wal: Arc<dyn Disk>,
    pub audit: Arc<dyn Disk>,
    pub objects: Arc<dyn Objects>,
    pub clock: Arc<dyn Clock>,
    pub memory_bytes: usize,
    pub limits: Limits,
    pub raft_snapshot_every: u64,
    /// How often the indexer looks for work.
    pub index_every: Duration,
    /// How often the audit goes to the object store.
    pub ship_every: Duration,
    pub acl_budget: usize,
    pub issuer: Option<Issuer>,
    pub spill_folder: PathBuf,
    pub spill_bytes: u64,
    pub defaults: Settings,
    /// Asked for on the first start only.
    pub root_password: Box<dyn FnOnce() -> Result<String> + Send>,
    /// Kept for as long as the node runs.
    pub lock: Option<File>,
}

impl Parts {
    /// The parts of a node that keeps everything in one folder, which it locks.
    pub fn in_folder(data: &Path, name: &str, budget: &Budget) -> Result<Self> {
        Self::open(data, name, budget).map_err(|cause| cause.within(data.display()))
    }

    fn open(data: &Path, name: &str, budget: &Budget) -> Result<Self> {
        create_folder(data)?;
        let lock = OpenOptions::new().create(true).append(true).open(data.join("lock"))?;
        match lock.try_lock() {
            Err(TryLockError::WouldBlock) => {
                refuse!(InUse, "another quire process is using this folder; stop it, or connect to it with --url")
            }
            locked => locked.map_err(std::io::Error::from)?,
        }
        let spill_folder = data.join("cache/spill");
        if spill_folder.exists() {
            fs::remove_dir_all(&spill_folder)?;
        }
        fs::create_dir_all(&spill_folder)?;
        let memory_bytes =
            budget.memory_limit.map_or_else(|| machine_memory_bytes().map(|all| all / 2), |limit| Ok(limit.as_u64()))?
                as usize;
        let password_file = data.join("root.password");
        Ok(Self {
            name: name.into(),
            raft: Arc::new(LocalDisk::open(&data.join("raft"))?),
            wal: Arc::new(LocalDisk::open(&data.join("wal"))?),
            audit: Arc::new(LocalDisk::open(&data.join("audit"))?),
            objects: Arc::new(LocalObjects::open(&data.join("objects"))?),
            clock: Arc::new(SystemClock),
            memory_bytes,
            limits: Limits::within(memory_bytes),
            raft_snapshot_every: RAFT_SNAPSHOT_EVERY,
            index_every: Duration::from_secs(1),
            ship_every: Duration::from_secs(1),
            acl_budget: budget.acl_budget.unwrap_or(DEFAULT_ACL_BUDGET),
            issuer: None,
            spill_folder,
            spill_bytes: budget.spill_limit.map_or(DEFAULT_SPILL_BYTES, |limit| limit.as_u64()),
            defaults: Settings::default(),
            root_password: Box::new(move || root_password(&password_file)),
            lock: Some(lock),
        })
    }
}

fn machine_memory_bytes() -> Result<u64> {
    let mut system =
        System::new().map_err(|cause| error!(Io, "cannot tell the machine's memory; give --memory-limit: {cause}"))?;
    system.refresh_memory();
    Ok(system.cgroup_limits().map_or(u64::MAX, |limits| limits.total_memory).min(system.total_memory()))
}

fn root_password(path: &Path) -> Result<String> {
    if let Some(given) = std::env::var("QUIRE_ROOT_PASSWORD").ok().filter(|given| !given.is_empty()) {
        return Ok(given);
    }
    let made = password::secret();
    let mut file = OpenOptions::new().write(true).create(true).truncate(true).mode(0o600).open(path)?;
    writeln!(file, "{made}")?;
    path.ancestors().take(2).try_for_each(sync_path)?;
    tracing::info!(file = %path.display(), "made root's password");
    Ok(made)
}

pub struct Node {
    pub reader: Arc<Reader>,
    writer: Arc<Writer>,
    indexer: Arc<Indexer>,
    coordinator: Arc<Coordinator>,
    audit: Arc<Audit>,
    _lock: Option<File>,
}

impl Node {
    /// Returns once every branch is recovered.
    pub async fn start(parts: Parts) -> Result<Self> {
        let coordinator = Coordinator::start(&parts.name, parts.raft.clone(), parts.raft_snapshot_every).await?;
        let node = Self::start_others(parts, coordinator.clone()).await;
        if node.is_err() {
            coordinator.stop().await;
        }
        node
    }

    async fn start_others(parts: Parts, coordinator: Arc<Coordinator>) -> Result<Self> {
        let Parts { name, raft, wal, objects, clock, memory_bytes, limits, .. } = parts;
        let catalog = CatalogCopy::follow(name.clone(), coordinator.clone()).await?;
        if catalog.current().version == 0 {
            if !wal.list("")?.is_empty() || !objects.list(layout::BRANCHES).await?.is_empty() {
                refuse!(
                    Damaged,
                    "{} holds no catalog, but there is data beside it; restore that folder",
                    raft.name("")
                );
            }
            let put = first_entries(password::verifier(&(parts.root_password)()?));
            coordinator
                .define(Definition { put, principal: ROOT.into(), time: clock.now().0, ..Definition::default() })
                .await?;
        }
        let (based_on, drop) = (catalog.current().version, catalog.current().unnamed_tables());
        if !drop.is_empty() {
            let interrupted =
                Definition { based_on, drop, principal: ROOT.into(), time: clock.now().0, ..Definition::default() };
            coordinator.define(interrupted).await?;
        }
        // A quarter for the cache and half for statements. The rest is for tails, queues and the allocator.
        let files = Files::new(objects.clone(), memory_bytes / 4);
        let audit = Audit::start(name.clone(), parts.audit, objects, coordinator.clone(), parts.ship_every);
        let engine = Engine::new(
            files.clone(),
            clock.clone(),
            limits.sizes,
            memory_bytes / 2,
            &parts.spill_folder,
            parts.spill_bytes,
            Governance { coordinator: coordinator.clone(), audit: audit.clone(), acl_budget: parts.acl_budget },
        )?;
        let writer = Writer::start(Context {
            node: name,
            coordinator: coordinator.clone(),
            catalog: catalog.clone(),
            disk: wal,
            files: files.clone(),
            clock,
            limits,
        })
        .await?;
        let branches = Arc::new(Branches::new(writer.clone(), files.pins.clone()));
        let indexer = Indexer::start(catalog.clone(), branches.clone(), files, limits.sizes, parts.index_every).await;
        let reader =
            Reader::new(engine, catalog, branches, coordinator.clone(), indexer.clone(), parts.defaults, parts.issuer);
        Ok(Self { reader: Arc::new(reader), writer, indexer, coordinator, audit, _lock: parts.lock })
    }

    /// Waits for a fault after which the node must not go on.
    pub async fn failed(&self) -> Error {
        let cause =
            tokio::select! { cause = self.writer.failed() => cause, cause = self.coordinator.failed() => cause };
        error!(Io, "the node has stopped, since a write to its disk failed: {}", cause.message)
    }

    /// With `flushes`, the next start has nothing to replay. Either way nothing acknowledged is lost.
    pub async fn stop(self, flushes: bool) {
        self.indexer.stop().await;
        if flushes {
            self.writer.flush_all().await;
            self.indexer.collect_or_warn().await;
        }
        self.writer.stop().await;
        self.audit.stop().await;
        self.coordinator.stop().await;
    }
}
