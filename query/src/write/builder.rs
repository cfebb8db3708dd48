//! Gathers one table's share of a write, and settles it against a snapshot.

use std::sync::Arc;

use arrow::array::{ArrayRef, RecordBatch};
use quire_index::Keys;
use quire_model::memory::Claim;
use quire_model::names::shown;
use quire_model::{Code, Error, Field, FieldId, Period, Result, SystemField, Table, Timestamp, error};
use quire_proto::{Change, CommitRequest, Footprint, Right, Stamp};
use quire_store::{Closing, Draft, OnOverlap, Staging, Unique, Written, period_columns, periods_of};

use super::labels::Heir;
use crate::Scope;
use crate::reads::widen;

/// The key or a unique index, and what to do when a new row repeats its values.
pub(crate) struct Rule {
    fields: Vec<Field>,
    /// `None` if the write cannot repeat any.
    on_overlap: Option<OnOverlap>,
    /// The new rows' values.
    values: Footprint,
}

impl Rule {
    pub fn new(table: &Table, set: &[FieldId], on_overlap: Option<OnOverlap>) -> Self {
        Self { fields: table.fields_with(set).cloned().collect(), on_overlap, values: Footprint::default() }
    }
}

/// The columns of these fields, in rows that a `Shape` has made.
pub(super) fn columns_of(rows: &RecordBatch, fields: &[Field]) -> Vec<ArrayRef> {
    fields.iter().filter_map(|field| rows.column_by_name(&field.name).cloned()).collect()
}

fn note(footprint: &mut Footprint, columns: &[ArrayRef]) -> Result<()> {
    if !footprint.whole {
        widen(footprint, Some(Keys::of(columns)?.iter().map(|(key, _)| key)));
    }
    Ok(())
}

pub(crate) struct Builder<'a> {
    scope: &'a Scope,
    table: Arc<Table>,
    draft: Draft,
    memory: Option<Arc<Claim>>,
    rules: Vec<Rule>,
    pub closing: Closing,
    closes: bool,
    closed_keys: Footprint,
    /// Rows that were deleted, and not replaced.
    pub deleted: u64,
    /// Whether two new rows with one key are two updates of one row.
    pub updates_on_conflict: bool,
    pub heir: Option<Heir>,
    /// For how long from the commit its rows are valid, unless that is for good.
    pub lasts_micros: Option<i64>,
}

impl<'a> Builder<'a> {
    pub fn new(scope: &'a Scope, table: &Arc<Table>, rules: Vec<Rule>) -> Result<Self> {
        let branch = scope.branch()?;
        let staging = Staging::new(scope.engine.files.clone(), branch.id, branch.snapshot.epoch);
        Ok(Self {
            scope,
            table: table.clone(),
            draft: Draft::new(table, branch.snapshot.table(table.id).next_provisional(), scope.engine.sizes, staging),
            memory: None,
            rules,
            closing: Closing::after(scope.now),
            closes: false,
            closed_keys: Footprint::default(),
            deleted: 0,
            updates_on_conflict: false,
            heir: None,
            lasts_micros: table.retain_micros(),
        })
    }

    /// Replaces the time that stands for the commit. As a start it becomes NULL. NULL as an end means none, so such
    /// a row gets no end, and is closed.
    fn with_commit(&mut self, rows: RecordBatch) -> Result<RecordBatch> {
        let [Some((from, _)), Some((to, _))] =
            [SystemField::ValidFrom, SystemField::ValidTo].map(|end| rows.schema_ref().column_with_name(end.name()))
        else {
            return Ok(rows);
        };
        let at_commit = self.closing.at_commit;
        let mut periods = periods_of(rows.column(from), rows.column(to), at_commit);
        for (period, version) in periods.iter_mut().zip(self.next_version()..) {
            if period.to == at_commit {
                (period.to, self.closes) = (Timestamp::NEVER, true);
                self.closing.close(version, Period::since(at_commit))?;
            } else if period.from == at_commit {
                self.closing.assume_before(period.to);
            }
        }
        let mut columns = rows.columns().to_vec();
        [columns[from], columns[to]] = period_columns(&periods, at_commit);
        Ok(RecordBatch::try_new(rows.schema(), columns)?)
    }

    pub async fn push(&mut self, rows: RecordBatch) -> Result<()> {
        let rows = self.with_commit(rows)?;
        for rule in &mut self.rules {
            note(&mut rule.values, &columns_of(&rows, &rule.fields))
                .map_err(|refusal| refusal.after_rows(self.draft.row_count))?;
        }
        self.draft.push(rows).await.map_err(|refusal| Error { row: None, ..refusal })?;
        if self.draft.is_staged() && self.memory.is_none() {
            let memory = crate::running::admit(self.scope, "a large write", self.scope.engine.sizes.working_bytes());
            self.scope.notes.writes_with(self.memory.insert(memory.await?.into()));
        }
        Ok(())
    }

    /// The provisional id of the next row that is pushed.
    pub fn next_version(&self) -> u64 {
        self.draft.first_version + self.draft.row_count
    }

    /// Ends a version from the commit on.
    pub fn end(&mut self, version: u64) -> Result<()> {
        self.closes = true;
        self.closing.close(version, Period::since(self.closing.at_commit)).map(drop)
    }

    /// Notes the keys of versions that the write closes.
    pub fn closed(&mut self, key: &[ArrayRef]) -> Result<()> {
        self.closes = true;
        note(&mut self.closed_keys, key)
    }

    pub async fn finish(self) -> Result<Built> {
        let Self {
            table,
            draft,
            rules,
            closing,
            closes,
            closed_keys,
            deleted,
            updates_on_conflict,
            heir,
            lasts_micros,
            memory: _held,
            ..
        } = self;
        Ok(Built {
            table,
            written: draft.finish().await?,
            rules,
            stamp_before: closing.stamp_before,
            closing: closes.then_some(closing),
            updates: closed_keys.whole || !closed_keys.keys.is_empty(),
            closed_keys,
            deleted,
            updates_on_conflict,
            heir,
            lasts_micros,
        })
    }
}

pub(crate) struct Built {
    pub table: Arc<Table>,
    pub written: Written,
    rules: Vec<Rule>,
    /// `None` if the rows were made without closing any version, and so hold on any snapshot.
    closing: Option<Closing>,
    stamp_before: Timestamp,
    closed_keys: Footprint,
    deleted: u64,
    updates_on_conflict: bool,
    updates: bool,
    heir: Option<Heir>,
    pub lasts_micros: Option<i64>,
}

impl Built {
    /// Adds this table's change and footprints to the request, and returns all that it closes.
    pub async fn settle(&self, scope: &Scope, provisional: &Stamp, request: &mut CommitRequest) -> Result<Closing> {
        let mut closing = self.closing.clone().unwrap_or_else(|| Closing::after(scope.now));
        let table = self.table.id.0;
        let (mut read, mut written) =
            (Footprint { table, ..Footprint::default() }, Footprint { table, ..self.closed_keys.clone() });
        let has = |wanted: OnOverlap| self.rules.iter().any(|rule| rule.on_overlap == Some(wanted));
        let new = self.written.table(provisional.clone(), None, None)?;
        if let Some(heir) = &self.heir {
            Box::pin(heir.check_since(scope, &self.table, &new)).await?;
        }
        let existing = match self.heir {
            Some(_) if has(OnOverlap::Replace) || has(OnOverlap::ReplaceUntilNext) => {
                scope.open_for(&self.table, &[Right::Select, Right::Update]).await?
            }
            _ if has(OnOverlap::Skip) => scope.open_for(&self.table, &[Right::Select]).await?,
            _ => scope.open(&self.table).await?,
        };
        let mut rules = Vec::new();
        for rule in &self.rules {
            let values = || (!rule.values.whole).then(|| rule.values.keys.iter().map(AsRef::as_ref));
            widen(&mut written, values());
            if let Some(on_overlap) = rule.on_overlap {
                widen(&mut read, values());
                rules.push(Unique { fields: &rule.fields, window: Period::ALL, on_overlap });
            }
        }
        let settled = closing.settle(&existing, &new, &rules).await;
        // The caller learns that a key is taken, even if a savepoint then undoes the statement.
        for rule in self.rules.iter().filter(|_| scope.is_in_transaction) {
            match (settled.is_err(), rule.values.whole) {
                (true, true) => scope.reads.scanned(self.table.id, None),
                (is_refused, false) if is_refused || rule.on_overlap == Some(OnOverlap::Skip) => {
                    let keys: Vec<_> = rule.values.keys.iter().map(AsRef::as_ref).collect();
                    scope.reads.looked_up(&self.table, &rule.fields, &keys);
                }
                _ => {}
            }
        }
        settled.map_err(|refusal| self.named(scope, refusal))?;
        closing.stamp_before = closing.stamp_before.min(self.stamp_before);
        request.stamp_before = request.stamp_before.into_iter().chain(closing.stamp_before.stored_end()).min();
        // A delete tells the writer only its keys, so a row skipped for a unique value rests on the whole table.
        if closing.dropped_rows() > 0 && self.rules.iter().skip(1).any(|rule| rule.on_overlap == Some(OnOverlap::Skip))
        {
            widen(&mut read, None::<std::iter::Empty<_>>);
        }
        request.count += self.written.row_count - closing.dropped_rows() + self.deleted;
        request
            .changes
            .push(Change { lasts_micros: self.lasts_micros, ..self.written.change(self.table.id, &closing)? });
        request.read.push(read);
        request.written.push(written);
        Ok(closing)
    }

    fn named(&self, scope: &Scope, mut refusal: Error) -> Error {
        // An update keeps stored values that its caller may not read.
        if refusal.code == Code::DuplicateKey && !scope.is_admin && self.updates {
            refusal.message = "duplicate key or unique value".into();
        }
        match refusal.code {
            // For any other caller, the key may be a hidden row's.
            Code::DuplicateKey
                if scope.is_admin && self.updates_on_conflict && self.closing.is_none() && self.rules.len() == 1 =>
            {
                error!(Cardinality, "ON CONFLICT DO UPDATE cannot change a row twice: {}", refusal.message)
            }
            Code::DuplicateKey | Code::Denied => {
                Error { message: format!("{} in table {}", refusal.message, shown(&self.table.name)), ..refusal }
            }
            _ => refusal,
        }
    }
}
