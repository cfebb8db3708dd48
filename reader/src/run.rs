//! Runs a statement that is in no transaction.

use std::pin::pin;
use std::sync::Arc;
use std::time::Duration;

use arrow::array::{ArrayRef, Int64Array, StringArray};
use quire_model::{Result, error, refuse, settings};
use quire_proto::{CatchUpRequest, ChangeNodesRequest, FlushRequest, LastErrorsRequest, Refusal, Troubles};
use quire_query::syntax::{Statement, Subject};
use quire_query::{Rows, Scope};
use tokio::time::timeout;

use crate::{Call, Outcome};

const INDEXER_ANSWERS_WITHIN: Duration = Duration::from_secs(2);

impl Call<'_> {
    /// The rarer statements are boxed, since every statement pays to move a future as large as its largest branch.
    pub(crate) async fn run(&self, rows: Option<Rows>) -> Result<Outcome> {
        match &self.parsed.statement {
            Statement::Query(_) | Statement::Explain { .. } | Statement::Changes { .. } | Statement::Backup => {
                return self.read(self.scope().await?).await;
            }
            Statement::Write(write) => return Box::pin(self.write(write)).await,
            Statement::Fill(fill) => return Box::pin(self.fill(fill, rows)).await,
            Statement::Transaction(control) => return self.control_alone(control),
            Statement::Info(subject) => return Box::pin(self.info(subject)).await.map(Outcome::of),
            Statement::Show(name) => return self.show(name.as_deref()).map(Outcome::of),
            Statement::Define(definition) => Box::pin(self.define(definition)).await?,
            Statement::Set { name, value, is_local } => Box::pin(self.set(name, value.as_deref(), *is_local)).await?,
            Statement::ResetAll => self.connection.reset_all(),
            Statement::Flush | Statement::Compact | Statement::WaitForIndexer => {
                self.interrupt.guard(self.upkeep()).await?;
            }
            Statement::VerifyAudit => return Box::pin(self.verify_audit()).await.map(Outcome::of),
            Statement::ChangeNodes { node, adds } => Box::pin(self.change_nodes(node, *adds)).await?,
            Statement::Cancel(id) => Box::pin(async { quire_query::cancel(&self.scope().await?, id).await }).await?,
            Statement::Empty => {}
        }
        Ok(Outcome::of(Rows::none()))
    }

    pub(crate) async fn read(&self, scope: Scope) -> Result<Outcome> {
        let (scope, mut count) = (Arc::new(scope), None);
        let rows = match &self.parsed.statement {
            Statement::Query(select) => {
                match self.interrupt.guard(pin!(quire_query::shortcut(&scope, select))).await? {
                    Some(whole) => {
                        count = Some(whole.num_rows() as u64);
                        Rows::ready(whole)
                    }
                    None => {
                        self.interrupt.guard(Box::pin(quire_query::query(&scope, select, &self.parsed.text))).await?
                    }
                }
            }
            Statement::Explain { query, analyze, verbose } => {
                self.interrupt.guard(Box::pin(quire_query::explain(&scope, query, *analyze, *verbose))).await?
            }
            Statement::Changes { table, after, through } => {
                self.interrupt.guard(Box::pin(quire_query::changes(&scope, table, *after, *through))).await?
            }
            Statement::Backup => self.backup(&scope)?,
            _ => Rows::none(),
        };
        if let Statement::Query(select) = &self.parsed.statement {
            for (name, value, is_local) in quire_query::settings_of(&scope, select)? {
                Box::pin(self.set(&name, value.as_deref(), is_local)).await?;
            }
        }
        let present = || scope.branch().ok()?.snapshot.last_write();
        self.trail.facts.lock().commit = scope.notes.past_commit().or_else(present).map(|commit| commit.0);
        Ok(Outcome { count, access_path: scope.notes.access_path(), ..Outcome::of(rows) })
    }

    async fn info(&self, subject: &Subject) -> Result<Rows> {
        let scope = self.scope().await?;
        match subject {
            Subject::Database => quire_query::info(&scope, None, &self.last_errors(&scope).await?),
            Subject::Table(name) => quire_query::info(&scope, Some(name), &self.last_errors(&scope).await?),
            Subject::Consumers(kind, name) => {
                self.interrupt.guard(self.reader.consumer_info(&scope, *kind, name.as_deref())).await
            }
        }
    }

    /// By derived table. They may quote any row, so only an admin gets them.
    async fn last_errors(&self, scope: &Scope) -> Result<Troubles> {
        let branch = scope.branch()?.id;
        let derived = Vec::from_iter(scope.catalog.tables(branch).filter(|table| table.derivation.is_some()));
        if derived.is_empty() || !scope.is_admin {
            return Ok(Troubles::default());
        }
        let asked =
            timeout(INDEXER_ANSWERS_WITHIN, self.reader.indexer.last_errors(LastErrorsRequest { branch: branch.0 }));
        let silent = || error!(Unavailable, "the branch's indexer does not answer").into();
        let for_all =
            |cause: Refusal| Troubles { errors: derived.iter().map(|table| (table.id.0, cause.clone())).collect() };
        Ok(asked.await.unwrap_or_else(|_| Err(silent())).unwrap_or_else(for_all))
    }

    pub(crate) fn check_writable(&self) -> Result<()> {
        if self.settings.modes().is_read_only && self.parsed.statement.writes() {
            refuse!(ReadOnly, "the transaction is READ ONLY");
        }
        Ok(())
    }

    pub(crate) fn show(&self, name: Option<&str>) -> Result<Rows> {
        match name {
            Some(name) => Rows::of(vec![(name, text([self.settings.get(name)?]))]),
            None => {
                let values = settings::NAMES.iter().map(|name| self.settings.get(name)).collect::<Result<Vec<_>>>()?;
                Rows::of(vec![("name", text(settings::NAMES)), ("setting", text(values))])
            }
        }
    }

    async fn set(&self, name: &str, value: Option<&str>, is_local: bool) -> Result<()> {
        if let (Some(value), "system_time" | "act_as" | "branch") = (value, name) {
            let (mut tried, catalog) = (self.clone(), self.reader.catalog());
            Arc::make_mut(&mut tried.settings).set(name, value)?;
            match (name, tried.settings.system_time) {
                ("act_as", _) => drop(self.connection.access(&catalog, tried.settings.act_as.as_deref())?),
                ("branch", _) => tried.branch_in(&catalog).map(drop)?,
                (_, Some(moment)) => quire_query::settled(&self.scope().await?, moment).await.map(drop)?,
                (_, None) => {}
            }
        }
        self.connection.set(&self.reader.catalog(), name, value, is_local)
    }

    async fn verify_audit(&self) -> Result<Rows> {
        self.scope().await?.require_admin("VERIFY AUDIT")?;
        verified(self.interrupt.guard(self.reader.audit.verify()).await?)
    }

    async fn change_nodes(&self, node: &str, adds: bool) -> Result<()> {
        self.scope().await?.require_root("a change to the cluster's nodes")?;
        self.trail.begin_effect()?;
        Ok(self.reader.coordinator.change_nodes(ChangeNodesRequest { node: node.into(), adds }).await.map(drop)?)
    }

    async fn upkeep(&self) -> Result<()> {
        if !matches!(self.parsed.statement, Statement::WaitForIndexer) {
            self.scope().await?.require_admin("FLUSH or COMPACT")?;
        }
        let branch = self.branch_in(&self.reader.catalog())?.0;
        if matches!(self.parsed.statement, Statement::Flush) {
            return Ok(self.reader.writer().flush(FlushRequest { branch }).await.map(drop)?);
        }
        let compacts = matches!(self.parsed.statement, Statement::Compact);
        match self.reader.indexer.catch_up(CatchUpRequest { branch, compacts }).await?.errors.pop_first() {
            // Whether a derivation fails can depend on rows that anyone else may not see.
            Some((_, cause)) if self.scope().await?.is_admin => Err(cause.into()),
            _ => Ok(()),
        }
    }
}

pub(crate) fn verified(records: u64) -> Result<Rows> {
    Rows::of(vec![("records", Arc::new(Int64Array::from(vec![records as i64])))])
}

fn text(values: impl IntoIterator<Item = impl AsRef<str>>) -> ArrayRef {
    Arc::new(StringArray::from_iter_values(values))
}
