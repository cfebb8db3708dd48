//! Commits a transaction.
//!
//! The writer checks by keys, and may see a conflict where there is none. The reader then looks at the versions that
//! did change, and if none of them matters, asks again as of that later snapshot.

use quire_model::catalog::Catalog;
use quire_model::names::shown;
use quire_model::settings::Durability;
use quire_model::{Result, TableId, Timestamp, refuse};
use quire_proto::{CommitRequest, Footprint, TakeTurnRequest};
use quire_query::syntax::Write;
use quire_query::{Scope, merge_footprint};
use quire_store::Staging;

use super::work::{Allowed, Work};
use crate::commit::Contest;
use crate::{Call, Outcome};

impl Call<'_> {
    pub(super) async fn commit_transaction(&self, mut work: Work) -> Result<Outcome> {
        if work.totals.is_digest_partial && self.settings.idempotency_key.is_some() {
            refuse!(BadParameter, "set idempotency_key before the transaction's bulk load, so that it covers the rows");
        }
        let mut contest = Contest { digest: work.totals.digest.clone(), ..Contest::default() };
        self.commit_work(&mut work, &mut contest).await
    }

    /// A write with several rows of parameters. Like any statement outside `BEGIN`, it is atomic and is retried.
    pub(crate) async fn write_as_transaction(&self, write: &Write) -> Result<Outcome> {
        let mut contest = self.contest()?;
        loop {
            let scope = self.scope().await?;
            if let Some(first) = self.first(&scope).await? {
                return self.repeat(&scope, first, &contest.digest, false).await;
            }
            let mut work = Work::default();
            self.write_in(&mut work, write).await?;
            let wanted = TakeTurnRequest {
                branch: scope.branch()?.id.0,
                tables: work.tables().iter().map(|id| id.0).collect(),
                is_for_definition: false,
            };
            match self.commit_work(&mut work, &mut contest).await {
                Err(refusal) => self.lose(refusal, wanted, true, &mut contest).await?,
                outcome => return outcome,
            }
        }
    }

    /// A revoke holds for a commit too: the writes were allowed by rights and rules that must still stand.
    fn check_rights(&self, work: &Work, latest: &Catalog) -> Result<()> {
        for Allowed { catalog, access, act_as } in work.steps.iter().map(|step| &step.allowed) {
            if catalog.version == latest.version || access.is_root() {
                continue;
            }
            let has_same_rules = |written: &Footprint| {
                let [then, now] =
                    [catalog, latest].map(|catalog| catalog.rules(TableId(written.table)).map(|rules| &rules.stored));
                then == now
            };
            if self.connection.access(latest, act_as.as_deref())? != *access || !work.written.iter().all(has_same_rules)
            {
                refuse!(
                    Conflict,
                    "the caller's rights or a table's rules have changed during the transaction; try it again"
                );
            }
        }
        Ok(())
    }

    async fn commit_work(&self, work: &mut Work, contest: &mut Contest) -> Result<Outcome> {
        let Some(base) = work.base.clone().filter(|_| work.is_repeat || !work.steps.is_empty()) else {
            return Outcome::written(0, None);
        };
        let mut staging = Staging::new(self.reader.engine.files.clone(), base.id, base.snapshot.epoch);
        let mut request = work.request(&mut staging);
        let (mut checked, mut has_lost) = (base.snapshot.clone(), false);
        loop {
            let scope = self.scope_of(|_| Ok(base.id)).await?;
            let latest = &scope.branch()?.snapshot;
            if let Some(first) = self.first(&scope).await? {
                return self.repeat(&scope, first, &contest.digest, false).await;
            }
            if work.is_repeat {
                refuse!(
                    Conflict,
                    "the transaction ran as a repeat, and no longer has that idempotency key; try it again"
                );
            }
            self.check_session(work)?;
            work.check_definitions(&scope.catalog)?;
            self.check_rights(work, &scope.catalog)?;
            if latest.epoch != checked.epoch {
                refuse!(Conflict, "the writer has restarted since the transaction began; try it again");
            }
            if request.stamp_before.is_some_and(|limit| limit <= latest.now.0.saturating_add(1)) {
                refuse!(
                    Conflict,
                    "a valid period that the transaction wrote or replaced has since begun or ended; try it again"
                );
            }
            if has_lost {
                self.interrupt.guard(work.check_rows(&scope, &request, checked.now)).await?;
                checked = latest.clone();
            }
            (request.branch, request.epoch, request.snapshot) = (base.id.0, checked.epoch.0, checked.head.0);
            (request.catalog_version, request.provenance) = (scope.catalog.version, Some(scope.provenance()));
            request.asynchronous = self.settings.durability == Durability::Async;
            match self.commit(&scope, request.clone(), &mut staging, contest).await? {
                Some(committed) => return Outcome::written(request.count, Some(committed.commit)),
                None => has_lost = true,
            }
        }
    }
}

impl Work {
    /// Takes the steps' changes and files.
    fn request(&mut self, staging: &mut Staging) -> CommitRequest {
        let mut request = CommitRequest {
            count: self.totals.count,
            stamp_before: self.totals.stamp_before,
            ..CommitRequest::default()
        };
        for step in &mut self.steps {
            request.changes.append(&mut step.changes);
            staging.absorb(&mut step.staging);
        }
        let is_kept = |footprint: &Footprint| !self.dropped.contains(&TableId(footprint.table));
        let read = if self.ignores_reads { Vec::new() } else { self.reads.footprints() };
        let read = read.into_iter().chain(self.checked.iter().chain(&self.written).cloned());
        read.filter(is_kept).for_each(|footprint| merge_footprint(&mut request.read, footprint));
        request.written = self.written.iter().filter(|footprint| is_kept(footprint)).cloned().collect();
        request.changes.retain(|change| !self.dropped.contains(&TableId(change.table)));
        request
    }

    /// Refuses the commit if a row that the transaction read or wrote has changed after the time.
    async fn check_rows(&self, latest: &Scope, request: &CommitRequest, time: Timestamp) -> Result<()> {
        let (branch, files) = (latest.branch()?, &latest.engine.files);
        let mut own = self.base.as_ref().unwrap_or(branch).snapshot.emptied();
        request.changes.iter().try_for_each(|change| own.lay_over(change, files))?;
        for table in self.tables().into_iter().filter_map(|table| latest.catalog.table_with(branch.id, table)) {
            let (rows, name) = (latest.open(table).await?, shown(&table.name));
            if own.open(table.id, files).await?.collides_with(&rows, time, table).await? {
                refuse!(Conflict, "another transaction has written the same rows of table {name}; try again");
            }
            if !self.ignores_reads && self.reads.changed_after(time, table, &rows).await? {
                refuse!(Conflict, "another transaction has changed rows of table {name} that this one read; try again");
            }
        }
        Ok(())
    }
}
