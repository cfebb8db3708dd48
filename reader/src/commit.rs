//! Takes a write to its commit. One that loses a conflict is tried again, and if it keeps losing it takes a turn.

use std::pin::pin;

use quire_model::{Code, CommitId, Error, Result, TableId};
use quire_proto::{CommitReply, CommitRequest, TakeTurnRequest};
use quire_query::Scope;
use quire_query::syntax::{Action, OnConflict, Source, Write};
use quire_query::write::{self, Prepared, Settled};
use quire_store::Staging;

use crate::repeats::Digest;
use crate::turn::HeldTurn;
use crate::{Call, Outcome};

/// With a turn, only a change of definitions or of the writer can make a statement lose.
const MAX_LOSSES: usize = 20;
const LOSSES_BEFORE_TURN: usize = 2;

/// One commit's tries.
#[derive(Default)]
pub(crate) struct Contest {
    pub losses: usize,
    pub turn: Option<HeldTurn>,
    /// What an idempotency key is to remember: the statements, and any table that they make.
    pub digest: Digest,
    pub created: Option<TableId>,
}

impl Call<'_> {
    /// A call for each row of parameters, unless the write takes them all at once.
    pub(crate) fn for_each_row(&self, write: &Write) -> Option<impl Iterator<Item = Call<'_>>> {
        let takes_many = matches!(&write.action, Action::Insert { source: Source::Values(_), on_conflict, .. } if !matches!(on_conflict, OnConflict::DoUpdate(..)));
        let rows =
            self.parameters.as_ref().filter(|rows| rows.num_rows() == 0 || (rows.num_rows() > 1 && !takes_many))?;
        Some((0..rows.num_rows()).map(|row| Call { parameters: Some(rows.slice(row, 1)), ..self.clone() }))
    }

    pub(crate) fn contest(&self) -> Result<Contest> {
        let digest = self.settings.idempotency_key.as_ref().map(|_| self.sum_up(Digest::default())).transpose()?;
        Ok(Contest { digest: digest.unwrap_or_default(), ..Contest::default() })
    }

    pub(crate) async fn write(&self, write: &Write) -> Result<Outcome> {
        if self.for_each_row(write).is_some() {
            return Box::pin(self.write_as_transaction(write)).await;
        }
        let mut contest = self.contest()?;
        loop {
            let scope = self.scope().await?;
            if let Some(first) = self.first(&scope).await? {
                return Box::pin(self.repeat(&scope, first, &contest.digest, write.returning.is_some())).await;
            }
            let mut prepared = self.interrupt.guard(pin!(write::prepare(&scope, write))).await?;
            let settled = self.interrupt.guard(pin!(prepared.settle(&scope))).await?;
            if let Some(outcome) = self.commit_statement(&scope, &mut prepared, settled, &mut contest).await? {
                return Ok(outcome);
            }
        }
    }

    /// As [`Call::commit`], with the statement's result.
    pub(crate) async fn commit_statement(
        &self,
        scope: &Scope,
        prepared: &mut Prepared,
        mut settled: Settled,
        contest: &mut Contest,
    ) -> Result<Option<Outcome>> {
        let committed = match settled.is_idle() && self.settings.idempotency_key.is_none() {
            true => None,
            false => match self.commit(scope, settled.take_request(), prepared.staging(), contest).await? {
                None => return Ok(None),
                committed => committed,
            },
        };
        let (count, access_path) = (Some(settled.request.count), scope.notes.access_path());
        Ok(Some(Outcome { count, access_path, ..Outcome::of(prepared.result(scope, settled, committed).await?) }))
    }

    /// `None` if the request lost, and should be tried again on a new snapshot.
    pub(crate) async fn commit(
        &self,
        scope: &Scope,
        mut request: CommitRequest,
        staging: &mut Staging,
        contest: &mut Contest,
    ) -> Result<Option<CommitReply>> {
        let key = self.settings.idempotency_key.as_deref();
        if let Some(key) = key {
            staging.absorb(
                &mut Box::pin(write::remember(scope, key, &contest.digest.sum(), contest.created, &mut request))
                    .await?,
            );
        }
        (request.turn, request.patience_ms) =
            (contest.turn.as_ref().map(|turn| turn.turn.id), self.interrupt.millis_left());
        request.pinned_by = staging.session;
        let wanted = turn_for(&request);
        // A large write is too costly to lose twice.
        let is_costly = request.changes.iter().any(|change| !change.staged.is_empty());
        self.trail.begin_effect()?;
        match staging.offer(self.reader.writer().commit(request)).await {
            Ok(committed) => {
                key.inspect(|key| self.connection.used_key(key));
                self.committed(CommitId(committed.commit));
                Ok(Some(committed))
            }
            Err(refusal) => Box::pin(self.lose(refusal, wanted, is_costly, contest)).await.map(|()| None),
        }
    }

    pub(crate) fn committed(&self, commit: CommitId) {
        self.connection.state.lock().last_commit = Some(commit);
        self.trail.facts.lock().commit = Some(commit.0);
    }

    /// Gets ready for another try, or passes on the refusal if there is to be none.
    pub(crate) async fn lose(
        &self,
        refusal: Error,
        wanted: TakeTurnRequest,
        is_costly: bool,
        contest: &mut Contest,
    ) -> Result<()> {
        if refusal.code != Code::Conflict || contest.losses >= MAX_LOSSES {
            return Err(refusal);
        }
        (contest.losses, contest.turn) = (contest.losses + 1, None);
        if contest.losses >= LOSSES_BEFORE_TURN || is_costly {
            contest.turn = Some(self.interrupt.guard(HeldTurn::take(self.reader.writer(), wanted)).await?);
        }
        Ok(())
    }
}

fn turn_for(request: &CommitRequest) -> TakeTurnRequest {
    let tables = request.read.iter().chain(&request.written).map(|footprint| footprint.table);
    TakeTurnRequest { branch: request.branch, tables: tables.collect(), is_for_definition: false }
}
