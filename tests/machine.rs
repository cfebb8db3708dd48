//! A machine whose disks, object store and clock a test controls.

use std::collections::BTreeMap;
use std::io;
use std::ops::Range;
use std::sync::Arc;
use std::time::Duration;

use async_trait::async_trait;
use bytes::Bytes;
use parking_lot::Mutex;
use quire_model::{Clock, Result, Timestamp, error};
use quire_store::disk::{Disk, DiskFile};
use quire_store::objects::{Listed, Objects};

#[derive(Debug, Clone, Copy, PartialEq, Eq)]
pub enum Fault {
    /// The call has no effect, and fails.
    Refused,
    /// The call has its effect, and still fails.
    ReplyLost,
    /// The power goes during the call, and no later call arrives.
    PowerCut,
}

/// An offset, and the bytes for it.
type Write = (usize, Vec<u8>);

#[derive(Default)]
pub struct State {
    /// As synced, and the writes since.
    files: BTreeMap<String, (Vec<u8>, Vec<Write>)>,
    pub objects: BTreeMap<String, Bytes>,
    pub calls: u64,
    /// Of branches' WALs, and not of Raft's log.
    pub syncs: u64,
    /// Syncs of a branch's WAL that have begun, which a stall holds up.
    pub syncs_begun: u64,
    pub object_bytes_read: u64,
    /// Strikes the call with this number.
    pub fault: Option<(u64, Fault)>,
    /// Whether calls to the audit's disk are counted, and so can be struck.
    pub counts_audit: bool,
    pub fails_audit: bool,
    /// No file can be made, and no object put.
    pub is_full: bool,
    pub fails_syncs: bool,
    /// Whether the WAL is in the object store too.
    pub is_shared: bool,
    pub clock: i64,
    /// With none, the indexer works only when a statement asks it to.
    pub index_every: Option<Duration>,
    /// Handles from before the last power cut are dead.
    boot: u64,
}

#[derive(Clone, Default)]
pub struct Machine {
    pub state: Arc<Mutex<State>>,
    /// While a test holds this, every fsync waits.
    pub stall: Arc<tokio::sync::RwLock<()>>,
}

/// One running node's view of the machine.
#[derive(Clone)]
pub struct Handle {
    machine: Machine,
    boot: u64,
    root: &'static str,
}

fn apply(contents: &mut [u8], (offset, bytes): &Write) {
    contents[*offset..offset + bytes.len()].copy_from_slice(bytes);
}

impl State {
    pub fn keep_unsynced(&mut self, root: &str) {
        for (_, (contents, unsynced)) in self.files.iter_mut().filter(|(path, _)| path.starts_with(root)) {
            unsynced.drain(..).for_each(|write| apply(contents, &write));
        }
    }

    /// Of each write that was not synced, only the second half reaches the disk.
    fn cut_power(&mut self) {
        self.boot += 1;
        for (contents, unsynced) in self.files.values_mut() {
            unsynced.drain(..).for_each(|(offset, bytes)| {
                apply(contents, &(offset + bytes.len() / 2, bytes[bytes.len() / 2..].to_vec()))
            });
        }
    }
}

impl Machine {
    pub fn new() -> Self {
        let machine = Self::default();
        machine.state.lock().clock = 1_800_000_000_000_000;
        machine
    }

    pub fn handle(&self, root: &'static str) -> Arc<Handle> {
        Arc::new(Handle { machine: self.clone(), boot: self.state.lock().boot, root })
    }

    pub fn cut_power(&self) {
        self.state.lock().cut_power();
    }

    /// Files and objects, less those of the audit.
    pub fn count(&self, ending: &str) -> usize {
        let state = self.state.lock();
        state
            .objects
            .keys()
            .chain(state.files.keys())
            .filter(|path| path.ends_with(ending) && !path.starts_with("audit/"))
            .count()
    }

    pub fn lose_folder(&self, root: &str) {
        self.state.lock().files.retain(|path, _| !path.starts_with(root));
    }
}

impl Handle {
    fn call<T>(&self, needs_space: bool, effect: impl FnOnce(&mut State) -> io::Result<T>) -> io::Result<T> {
        let mut state = self.machine.state.lock();
        if state.boot != self.boot {
            return Err(io::Error::other("the power is off"));
        }
        if self.root == "audit" && !state.counts_audit {
            return if state.fails_audit { Err(io::ErrorKind::StorageFull.into()) } else { effect(&mut state) };
        }
        state.calls += 1;
        match state.fault.filter(|(call, _)| *call == state.calls).map(|(_, fault)| fault) {
            None if needs_space && state.is_full => return Err(io::ErrorKind::StorageFull.into()),
            None => return effect(&mut state),
            Some(Fault::Refused) => {}
            Some(Fault::ReplyLost) => drop(effect(&mut state)),
            Some(Fault::PowerCut) => state.cut_power(),
        }
        Err(io::Error::other("an injected fault"))
    }
}

impl Disk for Handle {
    fn list(&self, folder: &str) -> io::Result<Vec<String>> {
        let prefix = self.name(&if folder.is_empty() { String::new() } else { format!("{folder}/") });
        let name = |path: &String| Some(path.strip_prefix(&prefix)?.split('/').next()?.to_owned());
        self.call(false, |state| {
            Ok(state.files.keys().filter_map(name).collect::<std::collections::BTreeSet<_>>().into_iter().collect())
        })
    }

    fn read(&self, path: &str) -> io::Result<Vec<u8>> {
        self.call(false, |state| {
            let (mut contents, unsynced) = state.files.get(&self.name(path)).ok_or(io::ErrorKind::NotFound)?.clone();
            unsynced.iter().for_each(|write| apply(&mut contents, write));
            Ok(contents)
        })
    }

    fn create(&self, path: &str, head: &[u8], bytes: u64) -> io::Result<()> {
        let mut contents = head.to_vec();
        contents.resize(bytes as usize, 0);
        self.call(true, |state| Ok(state.files.insert(self.name(path), (contents, Vec::new())))).map(drop)
    }

    fn open(&self, path: &str) -> io::Result<Box<dyn DiskFile>> {
        self.call(false, |_| Ok(Box::new(OpenFile(self.clone(), self.name(path))) as _))
    }

    fn remove(&self, path: &str) -> io::Result<()> {
        let (file, folder) = (self.name(path), self.name(&format!("{path}/")));
        self.call(false, |state| {
            state.files.retain(|path, _| *path != file && !path.starts_with(&folder));
            Ok(())
        })
    }

    fn name(&self, path: &str) -> String {
        format!("{}/{path}", self.root)
    }
}

struct OpenFile(Handle, String);

impl DiskFile for OpenFile {
    fn write_at(&mut self, offset: u64, bytes: &[u8]) -> io::Result<()> {
        self.0.call(false, |state| {
            state.files.get_mut(&self.1).ok_or(io::ErrorKind::NotFound)?.1.push((offset as usize, bytes.into()));
            Ok(())
        })
    }

    fn sync(&mut self) -> io::Result<()> {
        self.0.machine.state.lock().syncs_begun += u64::from(self.0.root == "wal");
        drop(futures_executor::block_on(self.0.machine.stall.read()));
        self.0.call(false, |state| {
            if state.fails_syncs {
                return Err(io::Error::other("an injected fault"));
            }
            state.syncs += u64::from(self.0.root == "wal");
            let (contents, unsynced) = state.files.get_mut(&self.1).ok_or(io::ErrorKind::NotFound)?;
            unsynced.drain(..).for_each(|write| apply(contents, &write));
            Ok(())
        })
    }
}

#[async_trait]
impl Objects for Handle {
    async fn put(&self, path: &str, contents: Bytes) -> Result<()> {
        Ok(self.call(true, |state| Ok(state.objects.insert(path.into(), contents))).map(drop)?)
    }

    async fn get(&self, path: &str, range: Range<u64>) -> Result<Bytes> {
        let object = self.call(false, |state| {
            state.object_bytes_read += range.end - range.start;
            Ok(state.objects.get(path).cloned())
        });
        object?
            .filter(|object| range.end <= object.len() as u64)
            .map(|object| object.slice(range.start as usize..range.end as usize))
            .ok_or_else(|| error!(Damaged, "{path} is missing, or cut short"))
    }

    async fn create(&self, path: &str, contents: Bytes) -> Result<Bytes> {
        Ok(self.call(true, |state| Ok(state.objects.entry(path.into()).or_insert(contents).clone()))?)
    }

    async fn find(&self, path: &str) -> Result<Option<Bytes>> {
        Ok(self.call(false, |state| Ok(state.objects.get(path).cloned()))?)
    }

    async fn delete(&self, paths: &[String]) -> Result<()> {
        Ok(paths.iter().try_for_each(|path| self.call(false, |state| Ok(state.objects.remove(path))).map(drop))?)
    }

    async fn list(&self, folder: &str) -> Result<Vec<Listed>> {
        let (prefix, listed) = (format!("{folder}/"), |(path, contents): (&String, &Bytes)| Listed {
            path: path.clone(),
            bytes: contents.len() as u64,
        });
        Ok(self.call(false, |state| {
            Ok(state.objects.iter().filter(|(path, _)| path.starts_with(&prefix)).map(listed).collect())
        })?)
    }
}

impl Clock for Handle {
    fn now(&self) -> Timestamp {
        let mut state = self.machine.state.lock();
        state.clock += 1;
        Timestamp(state.clock)
    }
}
