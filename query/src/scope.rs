//! All that one run of a statement may see.

use std::collections::BTreeSet;
use std::sync::Arc;

use arrow::array::RecordBatch;
use parking_lot::Mutex;
use quire_model::catalog::Catalog;
use quire_model::settings::Settings;
use quire_model::{BranchId, CommitId, Result, Table, Timestamp};
use quire_proto::Provenance;
use quire_store::{Branches, Snapshot, TableReader};

use crate::syntax::Span;
use crate::{Engine, Reads};

#[derive(Clone)]
pub struct Branch {
    pub id: BranchId,
    pub snapshot: Snapshot,
    /// For a later snapshot, and for the writer.
    pub copies: Arc<Branches>,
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
    /// The statement's own `AS OF`.
    pub as_of: Option<Arc<Span>>,
    /// Whether the statement has parameters with no values, and is planned only for its columns.
    pub is_described: bool,
    /// The statements of a transaction share this.
    pub reads: Arc<Reads>,
    pub is_in_transaction: bool,
    pub paths: Arc<AccessPaths>,
}

/// How a statement has reached rows.
#[derive(Default)]
pub struct AccessPaths(Mutex<BTreeSet<&'static str>>);

impl Scope {
    pub fn branch(&self) -> Result<&Branch> {
        self.branch.as_ref().map_err(Clone::clone)
    }

    pub async fn open(&self, table: &Table) -> Result<TableReader> {
        self.branch()?.snapshot.open(table.id, &self.engine.files).await
    }

    pub fn provenance(&self) -> Provenance {
        let Settings { source, collector, confidence, classification, .. } = self.settings.as_ref().clone();
        Provenance { principal: self.principal.clone(), tenant: None, classification, source, collector, confidence }
    }
}

impl AccessPaths {
    pub(crate) fn used(&self, key_index: bool) {
        self.0.lock().insert(if key_index { "key index" } else { "scan" });
    }

    /// Such as `scan` or `key index, scan`; empty if no table was read.
    pub fn text(&self) -> String {
        self.0.lock().iter().copied().collect::<Vec<_>>().join(", ")
    }
}
