//! All that one run of a statement may see.

use std::sync::Arc;

use arrow::array::RecordBatch;
use quire_model::access::Access;
use quire_model::catalog::{Catalog, Level, MAIN, ROOT};
use quire_model::principals::Principal;
use quire_model::settings::Settings;
use quire_model::{BranchId, CommitId, Result, Table, Timestamp, error};
use quire_proto::{Provenance, Stamp};
use quire_store::{Branches, Snapshot, TableReader};

use crate::syntax::Span;
use crate::{Engine, Notes, Reads};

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
    /// Who logged in, and the rights of whoever they act as.
    pub login: Arc<str>,
    pub access: Arc<Access>,
    /// 0 if the connection is in none.
    pub database: u64,
    /// Whether it sees and may change everything in the database.
    pub is_admin: bool,
    /// Whether it is the scope of a policy or a mask, and not of the caller's own text.
    pub is_of_rule: bool,
    /// Goes into the names of what a write reads for itself, so that its text cannot name them.
    pub nonce: u128,
    pub settings: Arc<Settings>,
    pub last_commit: Option<CommitId>,
    /// A column a parameter. Only an insert of values takes more than one row.
    pub parameters: Option<RecordBatch>,
    /// The statement's own `AS OF`.
    pub as_of: Option<Arc<Span>>,
    /// Whether it is planned only for its types: a statement with no values for its parameters, or a rule with no caller.
    pub is_described: bool,
    /// The statements of a transaction share this.
    pub reads: Arc<Reads>,
    pub is_in_transaction: bool,
    pub notes: Arc<Notes>,
}

impl Scope {
    /// The indexer's: root's sight of the branch as it is now, with no tenant.
    pub async fn of_indexer(engine: &Arc<Engine>, copies: &Arc<Branches>, id: BranchId) -> Result<Self> {
        let (snapshot, catalog) = (copies.snapshot(id).await?, copies.lease.catalog());
        let location = catalog.location_of(id).ok_or_else(|| error!(UnknownDatabase, "the branch has been dropped"))?;
        let mut root = Principal::clone(catalog.principals.named(ROOT)?);
        root.stored.tenant = None;
        Ok(Self {
            engine: engine.clone(),
            now: snapshot.now,
            branch: Ok(Branch { id, snapshot, copies: copies.clone() }),
            login: ROOT.into(),
            access: Access::new(&catalog.principals, root.into(), &[]).into(),
            database: catalog.locate(&location, Level::Database)?,
            is_admin: true,
            is_of_rule: false,
            nonce: rand::random(),
            settings: Settings { location, ..Settings::default() }.into(),
            last_commit: None,
            parameters: None,
            as_of: None,
            is_described: false,
            reads: Arc::default(),
            is_in_transaction: false,
            notes: Arc::default(),
            catalog,
        })
    }

    pub fn branch(&self) -> Result<&Branch> {
        self.branch.as_ref().map_err(Clone::clone)
    }

    /// For planning something that the statement does not itself read.
    pub(crate) fn apart(&self) -> Self {
        Self { notes: Arc::default(), ..self.clone() }
    }

    /// With no rules applied.
    pub async fn open(&self, table: &Table) -> Result<TableReader> {
        self.branch()?.snapshot.open(table.id, &self.engine.files).await
    }

    pub fn provenance(&self) -> Provenance {
        let Settings { source, collector, confidence, classification, .. } = self.settings.as_ref();
        let (source, collector, classification) = (source.clone(), collector.clone(), classification.clone());
        let (principal, tenant) = (self.access.user.name.clone(), self.access.user.stored.tenant.clone());
        Provenance { principal, tenant, classification, source, collector, confidence: *confidence }
    }

    /// What its rows have until the commit.
    pub(crate) fn provisional_stamp(&self) -> Stamp {
        Stamp { commit: 0, time: self.now.next().0, provenance: Some(self.provenance()), valid_to: None }
    }

    /// The database's `main`, as it is now.
    pub(crate) async fn main(&self) -> Result<Branch> {
        let (own, id) = (self.branch()?, BranchId(self.catalog.child(Level::Branch, self.database, MAIN)?));
        if own.id == id && !self.is_in_transaction {
            return Ok(own.clone());
        }
        Ok(Branch { id, snapshot: own.copies.snapshot(id).await?, copies: own.copies.clone() })
    }
}
