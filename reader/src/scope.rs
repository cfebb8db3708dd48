//! Gives a statement its scope: the caller's rights, and a snapshot of a branch that they may enter.

use std::sync::Arc;

use quire_model::catalog::{Catalog, Level, MAIN};
use quire_model::names::shown;
use quire_model::{BranchId, Result, error, refuse};
use quire_proto::Right;
use quire_query::syntax::Statement;
use quire_query::{Branch, Scope};

use crate::Call;

impl Call<'_> {
    pub(crate) async fn scope(&self) -> Result<Scope> {
        self.scope_of(|catalog| self.branch_in(catalog)).await
    }

    /// The branch that the settings name, if the caller may be in it.
    pub(crate) fn branch_in(&self, catalog: &Catalog) -> Result<BranchId> {
        let location = &self.settings.location;
        let branch = catalog.locate(location, Level::Branch)?;
        if location.branch != MAIN {
            let access = self.connection.access(catalog, self.settings.act_as.as_deref())?;
            if !access.has(Right::Branch, branch)
                && !access.has(Right::Admin, catalog.locate(location, Level::Database)?)
            {
                refuse!(Denied, "user {} has no grant on branch {}", shown(&access.user.name), shown(&location.branch));
            }
        }
        Ok(BranchId(branch))
    }

    /// A catalog and a snapshot that were both current at one moment.
    pub(crate) async fn scope_of(&self, locate: impl Fn(&Catalog) -> Result<BranchId>) -> Result<Scope> {
        const TRIES: usize = 100;
        for _ in 0..TRIES {
            let (catalog, copies) = (self.reader.catalog(), self.reader.branches.clone());
            let branch = match locate(&catalog) {
                Ok(id) => Ok(Branch { id, snapshot: copies.snapshot(id).await?, copies }),
                Err(unknown) => Err(unknown),
            };
            if self.reader.lease.held().await?.catalog.version == catalog.version {
                return self.scope_on(catalog, branch);
            }
        }
        Err(error!(Conflict, "definitions are changing too fast for the statement to start"))
    }

    pub(crate) fn scope_on(&self, catalog: Arc<Catalog>, branch: Result<Branch>) -> Result<Scope> {
        let (engine, access) =
            (self.reader.engine.clone(), self.connection.access(&catalog, self.settings.act_as.as_deref())?);
        let database = catalog.locate(&self.settings.location, Level::Database).unwrap_or(0);
        self.trail.facts.lock().catalog_version = catalog.version;
        let scope = Scope {
            now: branch.as_ref().map_or_else(|_| engine.clock.now(), |branch| branch.snapshot.now),
            login: self.connection.identity.name.clone(),
            is_admin: access.has(Right::Admin, database),
            is_of_rule: false,
            nonce: rand::random(),
            settings: self.settings.clone(),
            last_commit: self.connection.state.lock().last_commit,
            parameters: self.parameters.clone(),
            as_of: self.parsed.as_of.clone(),
            is_described: false,
            reads: Arc::default(),
            is_in_transaction: false,
            notes: self.trail.notes.clone(),
            access,
            database,
            engine,
            catalog,
            branch,
        };
        let statement = &self.parsed.statement;
        let touches_rows = statement.is_query() || matches!(statement, Statement::Write(_) | Statement::Fill(_));
        if touches_rows || self.parsed.purpose.is_some() {
            scope.check_purpose()?;
        }
        Ok(scope)
    }
}
