//! All that one run of a statement may see.

use std::collections::{BTreeMap, BTreeSet};
use std::sync::Arc;

use arrow::array::RecordBatch;
use bytes::Bytes;
use parking_lot::Mutex;
use quire_model::catalog::Catalog;
use quire_model::settings::Settings;
use quire_model::{BranchId, CommitId, Result, Table, TableId, Timestamp};
use quire_proto::{Footprint, Provenance, Writer};
use quire_store::{Snapshot, TableReader};

use crate::Engine;

/// A footprint of more keys than this stands for the whole table.
pub(crate) const MAX_FOOTPRINT_KEYS: usize = 4096;

#[derive(Clone)]
pub struct Branch {
    pub id: BranchId,
    pub snapshot: Snapshot,
    /// For the values of `serial` fields.
    pub writer: Arc<dyn Writer>,
}

#[derive(Clone)]
pub struct Scope {
    pub engine: Arc<Engine>,
    pub catalog: Arc<Catalog>,
    /// An error if the connection is in no branch, which matters only to a statement that names a table.
    pub branch: Result<Branch>,
    pub now: Timestamp,
    pub principal: String,
    pub settings: Arc<Settings>,
    pub last_commit: Option<CommitId>,
    /// A column a parameter. Only an insert of values takes more than one row.
    pub parameters: Option<RecordBatch>,
    pub trace: Arc<Trace>,
}

/// What a statement has read, and by which access paths.
#[derive(Default)]
pub struct Trace {
    read: Mutex<BTreeMap<TableId, Footprint>>,
    paths: Mutex<BTreeSet<&'static str>>,
}

impl Scope {
    pub fn branch(&self) -> Result<&Branch> {
        self.branch.as_ref().map_err(Clone::clone)
    }

    pub(crate) async fn open(&self, table: &Table) -> Result<TableReader> {
        self.branch()?.snapshot.table(table.id).open(&self.engine.files).await
    }

    pub(crate) fn provenance(&self) -> Provenance {
        let Settings { source, collector, confidence, classification, .. } = self.settings.as_ref().clone();
        Provenance { principal: self.principal.clone(), tenant: None, classification, source, collector, confidence }
    }
}

/// Adds keys to a footprint; `None` is every row.
pub(crate) fn widen<'a>(footprint: &mut Footprint, keys: Option<impl Iterator<Item = &'a [u8]>>) {
    footprint.whole |= keys.is_none();
    if !footprint.whole {
        footprint.keys.extend(keys.into_iter().flatten().take(MAX_FOOTPRINT_KEYS + 1).map(Bytes::copy_from_slice));
        footprint.whole = footprint.keys.len() > MAX_FOOTPRINT_KEYS;
    }
    if footprint.whole {
        footprint.keys = Vec::new();
    }
}

impl Trace {
    /// Notes a read of some keys of a table, or of all of it.
    pub(crate) fn read(&self, table: TableId, keys: Option<&[&[u8]]>) {
        self.paths.lock().insert(if keys.is_some() { "key index" } else { "scan" });
        let mut read = self.read.lock();
        widen(
            read.entry(table).or_insert(Footprint { table: table.0, ..Footprint::default() }),
            keys.map(|keys| keys.iter().copied()),
        );
    }

    pub fn footprints(&self) -> Vec<Footprint> {
        self.read.lock().values().cloned().collect()
    }

    /// Such as `scan` or `key index, scan`; empty if no table was read.
    pub fn access_path(&self) -> String {
        self.paths.lock().iter().copied().collect::<Vec<_>>().join(", ")
    }
}
