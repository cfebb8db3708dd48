//! What a node is made of, and those parts for a node's folder.

use std::fs::{self, File, OpenOptions, TryLockError};
use std::io::Write;
use std::os::unix::fs::OpenOptionsExt;
use std::path::{Path, PathBuf};
use std::sync::Arc;
use std::time::Duration;

use quire_doors::Port;
use quire_doors::http::Gauges;
use quire_model::settings::Settings;
use quire_model::{Clock, Result, SystemClock, error, password, refuse};
use quire_proto::Role;
use quire_reader::Issuer;
use quire_store::disk::{Disk, LocalDisk, create_folder, sync_path};
use quire_store::objects::{ABANDONED_AFTER, Objects, Store};
use quire_store::{Lease, cache};
use quire_writer::Limits;
use sysinfo::System;
use tonic::transport::ClientTlsConfig;

use crate::arguments::Resources;

pub const DEFAULT_LEASE: Duration = Duration::from_secs(5);
const DEFAULT_CACHE_BYTES: u64 = 10 << 30;
const DEFAULT_SPILL_BYTES: u64 = 50 << 30;
const DEFAULT_ACL_BUDGET: usize = 100_000;
const RAFT_SNAPSHOT_EVERY: u64 = 1000;

/// How a node meets others.
pub struct Peering {
    pub port: Port,
    pub secret: String,
    pub tls: Option<ClientTlsConfig>,
}

/// All that a node reaches outside itself. Tests give it disks, a store and a clock that they control.
pub struct Parts {
    /// It has the node's name.
    pub lease: Lease,
    pub roles: Vec<Role>,
    pub coordinators: Vec<String>,
    pub peering: Option<Peering>,
    /// Whether the store is not the folder's own, and so holds the WAL and a copy of the catalog too.
    pub is_shared: bool,
    pub recovers: bool,
    /// Holds the id of the cluster that the folder belongs to.
    pub cluster_file: Option<PathBuf>,
    pub raft: Arc<dyn Disk>,
    pub wal: Arc<dyn Disk>,
    pub audit: Arc<dyn Disk>,
    pub objects: Arc<dyn Objects>,
    pub clock: Arc<dyn Clock>,
    pub memory_bytes: usize,
    pub cache_disk: Option<cache::Disk>,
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
    pub root_password: Box<dyn Fn() -> Result<String> + Send + Sync>,
    /// Takes the gauges that are of use while the node is still starting.
    pub show: Box<dyn Fn(Gauges) + Send + Sync>,
    /// Kept for as long as the node runs.
    pub lock: Option<File>,
}

impl Parts {
    /// The parts of a node with all roles and no peers. It locks the folder.
    pub fn in_folder(data: &Path, lease: Lease, given: &Resources) -> Result<Self> {
        let shared = given
            .object_store
            .as_ref()
            .map(|url| {
                Store::at(url, 2 * lease.length()).and_then(|store| store.sweep(ABANDONED_AFTER).map(|()| store))
            })
            .transpose()?;
        Self::open(data, lease, shared, given).map_err(|cause| cause.within(data.display()))
    }

    fn open(data: &Path, lease: Lease, shared: Option<Store>, given: &Resources) -> Result<Self> {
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
            given.memory_limit.map_or_else(|| machine_memory_bytes().map(|all| all / 2), |limit| Ok(limit.as_u64()))?
                as usize;
        // Without a shared store, the objects are on this disk already.
        let cache_bytes =
            shared.as_ref().map_or(0, |_| given.cache_size.map_or(DEFAULT_CACHE_BYTES, |size| size.as_u64()));
        let cache_disk = cache::Disk { folder: data.join("cache/blocks"), bytes: cache_bytes };
        cache_disk.trim()?;
        let password_file = data.join("root.password");
        Ok(Self {
            coordinators: vec![lease.node().into()],
            lease,
            roles: Role::ALL.into(),
            peering: None,
            is_shared: shared.is_some(),
            recovers: false,
            cluster_file: shared.as_ref().map(|_| data.join("cluster")),
            raft: Arc::new(LocalDisk::open(&data.join("raft"))?),
            wal: Arc::new(LocalDisk::open(&data.join("wal"))?),
            audit: Arc::new(LocalDisk::open(&data.join("audit"))?),
            objects: Arc::new(shared.map_or_else(|| Store::in_folder(&data.join("objects")), Ok)?),
            clock: Arc::new(SystemClock),
            memory_bytes,
            cache_disk: (cache_bytes > 0).then_some(cache_disk),
            limits: Limits::within(memory_bytes),
            raft_snapshot_every: RAFT_SNAPSHOT_EVERY,
            index_every: Duration::from_secs(1),
            ship_every: Duration::from_secs(1),
            acl_budget: given.acl_budget.unwrap_or(DEFAULT_ACL_BUDGET),
            issuer: None,
            spill_folder,
            spill_bytes: given.spill_limit.map_or(DEFAULT_SPILL_BYTES, |limit| limit.as_u64()),
            defaults: Settings::default(),
            root_password: Box::new(move || root_password(&password_file)),
            show: Box::new(|_| {}),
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
