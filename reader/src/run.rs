//! Runs a statement that is in no transaction, and gives any statement its scope.

use std::sync::Arc;

use arrow::array::{ArrayRef, StringArray};
use quire_model::catalog::{Catalog, Level};
use quire_model::{BranchId, Result, error, settings};
use quire_proto::{CatchUpRequest, FlushRequest};
use quire_query::syntax::Statement;
use quire_query::{Branch, Rows, Scope};

use crate::{Call, Outcome};

impl Call<'_> {
    pub(crate) async fn scope(&self) -> Result<Scope> {
        self.scope_of(|catalog| catalog.locate(&self.settings.location, Level::Branch).map(BranchId)).await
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
            if self.reader.catalog().version == catalog.version {
                return Ok(self.scope_on(catalog, branch));
            }
        }
        Err(error!(Conflict, "definitions are changing too fast for the statement to start"))
    }

    pub(crate) fn scope_on(&self, catalog: Arc<Catalog>, branch: Result<Branch>) -> Scope {
        let engine = self.reader.engine.clone();
        Scope {
            now: branch.as_ref().map_or_else(|_| engine.clock.now(), |branch| branch.snapshot.now),
            principal: self.connection.principal.clone(),
            settings: self.settings.clone(),
            last_commit: self.connection.state.lock().last_commit,
            parameters: self.parameters.clone(),
            as_of: self.parsed.as_of.clone(),
            is_described: false,
            reads: Arc::default(),
            is_in_transaction: false,
            paths: Arc::default(),
            engine,
            catalog,
            branch,
        }
    }

    /// The rarer statements are boxed, since every statement pays to move a future as large as its largest branch.
    pub(crate) async fn run(&self, rows: Option<Rows>) -> Result<Outcome> {
        match &self.parsed.statement {
            Statement::Query(_) | Statement::Explain { .. } => return self.read(self.scope().await?).await,
            Statement::Write(write) => return self.write(write).await,
            Statement::Fill(fill) => return Box::pin(self.fill(fill, rows)).await,
            Statement::Transaction(control) => return self.control_alone(control),
            Statement::Info(table) => {
                return quire_query::info(&self.scope().await?, table.as_deref()).map(Outcome::of);
            }
            Statement::Show(name) => return self.show(name.as_deref()).map(Outcome::of),
            Statement::Define(definition) => Box::pin(self.define(definition)).await?,
            Statement::Set { name, value, is_local } => Box::pin(self.set(name, value.as_deref(), *is_local)).await?,
            Statement::ResetAll => self.connection.reset_all(),
            Statement::Flush | Statement::Compact | Statement::WaitForIndexer => {
                self.interrupt.guard(self.upkeep()).await?;
            }
            Statement::Empty => {}
        }
        Ok(Outcome::of(Rows::none()))
    }

    pub(crate) async fn read(&self, scope: Scope) -> Result<Outcome> {
        let rows = match &self.parsed.statement {
            Statement::Query(select) => self.interrupt.guard(quire_query::query(&scope, select)).await?,
            Statement::Explain { query, analyze, verbose } => {
                self.interrupt.guard(Box::pin(quire_query::explain(&scope, query, *analyze, *verbose))).await?
            }
            _ => Rows::none(),
        };
        Ok(Outcome { rows, count: None, access_path: scope.paths.text() })
    }

    fn show(&self, name: Option<&str>) -> Result<Rows> {
        match name {
            Some(name) => Rows::of(vec![(name, text([self.settings.get(name)?]))]),
            None => {
                let values = settings::NAMES.iter().map(|name| self.settings.get(name)).collect::<Result<Vec<_>>>()?;
                Rows::of(vec![("name", text(settings::NAMES)), ("setting", text(values))])
            }
        }
    }

    async fn set(&self, name: &str, value: Option<&str>, is_local: bool) -> Result<()> {
        if let ("system_time", Some(value)) = (name, value) {
            let mut tried = self.settings.as_ref().clone();
            tried.set(name, value)?;
            if let Some(moment) = tried.system_time {
                quire_query::settled(&self.scope().await?, moment).await?;
            }
        }
        self.connection.set(&self.reader.catalog(), name, value, is_local)
    }

    async fn upkeep(&self) -> Result<()> {
        let branch = self.reader.catalog().locate(&self.settings.location, Level::Branch)?;
        match &self.parsed.statement {
            Statement::Flush => self.reader.writer().flush(FlushRequest { branch }).await?,
            other => {
                self.reader
                    .indexer
                    .catch_up(CatchUpRequest { branch, compacts: matches!(other, Statement::Compact) })
                    .await?
            }
        };
        Ok(())
    }
}

fn text(values: impl IntoIterator<Item = impl AsRef<str>>) -> ArrayRef {
    Arc::new(StringArray::from_iter_values(values))
}
