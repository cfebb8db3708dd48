//! Takes a write to its commit. One that loses a conflict is tried again, and if it keeps losing it takes a turn.

use std::sync::Arc;

use quire_model::catalog::UNNAMED;
use quire_model::names::shown;
use quire_model::{Code, CommitId, Result, TableId, error, refuse};
use quire_proto::{CommitReply, CommitRequest, Entry, Refusal, TakeTurnRequest};
use quire_query::define::{self, Proposal};
use quire_query::syntax::{Action, Fill, IfExists, OnConflict, Source, Write};
use quire_query::write::{self, Prepared, Settled};
use quire_query::{Rows, Scope};

use crate::turn::HeldTurn;
use crate::{Call, Outcome};

/// With a turn, only a change of definitions or of the writer can make a statement lose.
const MAX_LOSSES: usize = 20;
const LOSSES_BEFORE_TURN: usize = 2;

/// One statement's tries.
#[derive(Default)]
struct Contest {
    losses: usize,
    turn: Option<HeldTurn>,
}

fn nothing_written() -> Result<Outcome> {
    Ok(Outcome { count: Some(0), ..Outcome::of(write::summary(0, None)?) })
}

impl Call<'_> {
    pub(crate) async fn write(&self, write: &Write) -> Result<Outcome> {
        let runs_once = match &write.action {
            Action::Insert { source: Source::Values(_), on_conflict, .. } => {
                !matches!(on_conflict, OnConflict::DoUpdate(..))
            }
            _ => false,
        };
        match &self.parameters {
            Some(rows) if rows.num_rows() == 0 || (rows.num_rows() > 1 && !runs_once) => {
                let mut count = 0;
                for row in 0..rows.num_rows() {
                    let call = Call {
                        parameters: Some(rows.slice(row, 1)),
                        settings: self.settings.clone(),
                        interrupt: self.interrupt.clone(),
                        ..*self
                    };
                    let done = |refusal: quire_model::Error| {
                        refusal.within(format_args!("row {} of the parameters, after {row} were committed", row + 1))
                    };
                    count += call.write_once(write).await.map_err(done)?.count.unwrap_or(0);
                }
                let commit = self.connection.last_commit().filter(|_| rows.num_rows() > 0);
                Ok(Outcome { count: Some(count), ..Outcome::of(write::summary(count, commit.map(|commit| commit.0))?) })
            }
            _ => self.write_once(write).await,
        }
    }

    async fn write_once(&self, write: &Write) -> Result<Outcome> {
        let mut contest = Contest::default();
        loop {
            let scope = self.scope().await?;
            let mut prepared = self.interrupt.guard(write::prepare(&scope, write)).await?;
            let settled = self.interrupt.guard(prepared.settle(&scope)).await?;
            if let Some(outcome) = self.commit(&scope, &mut prepared, settled, &mut contest).await? {
                return Ok(outcome);
            }
        }
    }

    /// `None` if the write lost, and should be tried again on a new snapshot.
    async fn commit(
        &self,
        scope: &Scope,
        prepared: &mut Prepared,
        settled: Settled,
        contest: &mut Contest,
    ) -> Result<Option<Outcome>> {
        let (turn, patience_ms) = (contest.turn.as_ref().map(|turn| turn.id), self.interrupt.millis_left());
        let request = CommitRequest { turn, patience_ms, ..settled.request.clone() };
        let is_refused = |reply: &Result<CommitReply, Refusal>| {
            reply.as_ref().is_err_and(|refusal| refusal.sqlstate != Code::OutcomeUnknown.sqlstate())
        };
        let reply = prepared.staging().offer(self.reader.writer.commit(request), is_refused).await;
        match reply.map_err(quire_model::Error::from) {
            Ok(committed) => {
                self.connection.committed(CommitId(committed.commit));
                let (count, access_path) = (Some(settled.request.count), scope.trace.access_path());
                Ok(Some(Outcome { rows: prepared.result(scope, settled, committed).await?, count, access_path }))
            }
            Err(lost) if lost.code == Code::Conflict && contest.losses < MAX_LOSSES => {
                (contest.losses, contest.turn) = (contest.losses + 1, None);
                // A large write is too costly to lose twice.
                let CommitRequest { branch, read, changes, .. } = settled.request;
                if contest.losses >= LOSSES_BEFORE_TURN || changes.iter().any(|change| !change.staged.is_empty()) {
                    let tables =
                        read.iter().map(|read| read.table).chain(changes.iter().map(|change| change.table)).collect();
                    contest.turn = Some(
                        self.interrupt
                            .guard(HeldTurn::take(&self.reader.writer, TakeTurnRequest { branch, tables }))
                            .await?,
                    );
                }
                Ok(None)
            }
            Err(refusal) => Err(refusal),
        }
    }

    /// Rows that come with a request can be read only once, so they are made once, and settled as often as it takes.
    pub(crate) async fn fill(&self, fill: &Fill, given: Option<Rows>) -> Result<Outcome> {
        let scope = self.scope().await?;
        let existing = match (scope.catalog.table(scope.branch()?.id, &fill.table), fill.if_exists) {
            (Err(unknown), _) if unknown.code == Code::UnknownTable && fill.creates => None,
            (_, IfExists::Skip) => return nothing_written(),
            (_, IfExists::Refuse) if fill.creates => refuse!(Exists, "table {} exists already", shown(&fill.table)),
            (found, if_exists) => Some(found?.clone()).filter(|_| if_exists == IfExists::Append),
        };
        let made = async {
            let rows = given
                .or(write::query_rows(&scope, fill).await?)
                .ok_or_else(|| error!(Protocol, "the load came with no rows"))?;
            let table = existing.clone().map_or_else(|| write::table_for(fill, &rows).map(Arc::new), Ok)?;
            let prepared = write::fill(&scope, fill, &table, rows).await?;
            let settled = prepared.settle(&scope).await?;
            Ok((prepared, settled))
        };
        let (mut prepared, settled) = self.interrupt.guard(made).await?;
        if existing.is_some() {
            return self.commit_made(scope, &mut prepared, settled).await;
        }
        self.create(scope, prepared, settled, fill.if_exists).await
    }

    /// Defines the table with no name, commits its rows, and only then names it. So a crash or a refusal on the way
    /// leaves no empty table, and does not cost the table that it replaces.
    async fn create(
        &self,
        scope: Scope,
        mut prepared: Prepared,
        settled: Settled,
        if_exists: IfExists,
    ) -> Result<Outcome> {
        let alone = self.reader.defining.lock().await;
        let defined = self.scope().await?;
        if defined.branch()?.id != scope.branch()?.id {
            refuse!(Conflict, "the database was replaced while the rows were being written");
        }
        // Another statement may have made the table meanwhile.
        match (defined.catalog.table(defined.branch()?.id, &prepared.table().name), if_exists) {
            (Ok(_), IfExists::Skip) => return nothing_written(),
            (Ok(table), IfExists::Append) if table.stored() == prepared.table().stored() => {
                drop(alone);
                prepared.give_table(settled, table.id, table.defined_at);
                let settled = self.interrupt.guard(prepared.settle(&defined)).await?;
                return self.commit_made(defined, &mut prepared, settled).await;
            }
            _ => {}
        }
        let named = define::new_table(&defined, prepared.table(), if_exists == IfExists::Replace)?;
        let unnamed = vec![Entry { name: UNNAMED.into(), ..named.put[0].clone() }];
        self.send(&defined, Proposal { drop: defined.catalog.unnamed_tables(), put: unnamed.clone() }, None).await?;
        let mut settled = prepared.give_table(settled, TableId(unnamed[0].id), defined.catalog.version + 1);
        // The name is durable at once, so the rows must be too.
        settled.request.asynchronous = false;
        let outcome = self.commit_made(scope, &mut prepared, settled).await?;
        self.send(&self.scope().await?, named, None).await?;
        Ok(outcome)
    }

    async fn commit_made(&self, mut scope: Scope, prepared: &mut Prepared, mut settled: Settled) -> Result<Outcome> {
        let mut contest = Contest::default();
        loop {
            if let Some(outcome) = self.commit(&scope, prepared, settled, &mut contest).await? {
                return Ok(outcome);
            }
            scope = self.scope().await?;
            let (made_for, now) = (prepared.table(), scope.catalog.table_with(scope.branch()?.id, prepared.table().id));
            if now.is_none_or(|now| now.defined_at != made_for.defined_at) {
                refuse!(
                    Conflict,
                    "table {} was altered or dropped while the rows were being written",
                    shown(&made_for.name)
                );
            }
            settled = self.interrupt.guard(prepared.settle(&scope)).await?;
        }
    }
}
