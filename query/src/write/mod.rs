//! Prepares a write on a snapshot: its new rows, the versions that it closes, and what it read.
//!
//! It goes in two steps. [`prepare`] or [`fill`] makes the rows. [`Prepared::settle`] checks their keys against a
//! snapshot; rows that did not come from the table can be settled again on a later one, without being made again.

pub(crate) mod builder;
mod consume;
mod formulas;
mod groups;
mod insert;
mod labels;
mod landing;
mod ledger;
mod messages;
mod repeats;
mod replace;
mod returning;
mod rights;
mod shape;
mod values;

use std::sync::{Arc, LazyLock};

use arrow::array::{Int64Array, RecordBatch};
use arrow::datatypes::{Schema, SchemaRef};
pub use consume::{Basis, Batch, Report, fetch, group_progress, inputs_of, kafka_positions, last_offset};
pub(crate) use formulas::{check_formula, default_formula};
use futures::{StreamExt, stream};
use quire_model::names::shown;
use quire_model::settings::Durability;
use quire_model::{Field, FieldId, Period, Result, SystemField, Table, TableId, Type, error, ipc, refuse};
use quire_proto::{CommitReply, CommitRequest, Footprint, Stamp};
use quire_store::{Closing, Staging};
pub use repeats::{First, first_with, remember};

use self::builder::Built;
use self::insert::{insert, source_rows};
use self::replace::Target;
use self::returning::Returning;
pub(crate) use self::rights::check_own_rows;
pub(crate) use self::shape::Input;
use crate::output::shown_name;
use crate::plan::{Planner, run};
use crate::syntax::{Action, Fill, OnConflict, Write};
use crate::{Rows, Scope, when};

pub struct Prepared {
    /// The first is the statement's own table. Only `TRUNCATE` and the writes of streams have more.
    tables: Vec<Built>,
    returning: Option<Returning>,
    of_stream: Option<OfStream>,
}

/// What sets the write of a group or a consumer apart. If it changes nothing, it has no commit.
struct OfStream {
    /// Of messages, not of the rows that keep track of them.
    count: u64,
    /// The result, if that is more than the count.
    rows: Option<RecordBatch>,
    /// The ids of what must be defined at the commit as it was.
    rests_on: Vec<u64>,
}

/// What one call of [`Prepared::settle`] decided.
pub struct Settled {
    pub request: CommitRequest,
    closing: Closing,
    returned: Option<Rows>,
}

pub async fn prepare(scope: &Scope, write: &Write) -> Result<Prepared> {
    let table = scope.table(&write.table)?;
    let reads = rights::require(scope, table, write)?;
    match &write.action {
        Action::Read { group, limit } => return Box::pin(messages::read(scope, table, group, limit)).await,
        Action::Answer { group, offsets, acknowledges } => {
            return Box::pin(messages::answer(scope, table, group, offsets, *acknowledges)).await;
        }
        Action::Consume(batch) => return Box::pin(consume::apply(scope, table, batch)).await,
        _ => {}
    }
    let alias = write.alias.as_deref().unwrap_or(&write.table);
    let mut returning = write.returning.as_ref().map(|items| Returning::new(scope, table, alias, items)).transpose()?;
    let portion =
        write.portion.as_ref().map_or(Ok(Period::since(scope.now.next())), |span| when::period(scope, span))?;
    let target = Target { table, alias, portion };
    let mut tables = vec![match &write.action {
        Action::Insert { fields, source, on_conflict } => {
            let (inputs, rows) = source_rows(scope, table, fields, source).await?;
            insert(scope, table, alias, inputs, rows, on_conflict, reads).await?
        }
        Action::Update { change, from } => Box::pin(replace::update(scope, target, change, from, reads)).await?,
        Action::Delete { condition, using } => {
            Box::pin(replace::delete(scope, target, condition.as_deref(), using, returning.as_mut())).await?
        }
        _ => Box::pin(replace::delete(scope, target, None, &[], None)).await?,
    }];
    if let Action::Truncate(others) = &write.action {
        for name in others {
            let other = scope.table(name)?;
            rights::require(scope, other, write)?;
            if tables.iter().all(|built| built.table.id != other.id) {
                tables.push(
                    Box::pin(replace::delete(scope, Target { table: other, alias: name, portion }, None, &[], None))
                        .await?,
                );
            }
        }
    }
    Ok(Prepared { tables, returning, of_stream: None })
}

/// For a write that is made in this scope.
pub(crate) fn empty_request(scope: &Scope) -> Result<CommitRequest> {
    let branch = scope.branch()?;
    Ok(CommitRequest {
        branch: branch.id.0,
        epoch: branch.snapshot.epoch.0,
        snapshot: branch.snapshot.head.0,
        catalog_version: scope.catalog.version,
        provenance: Some(scope.provenance()),
        asynchronous: scope.settings.durability == Durability::Async,
        ..CommitRequest::default()
    })
}

/// The columns of a write's result.
pub fn describe(scope: &Scope, write: &Write) -> Result<SchemaRef> {
    let table = scope.table(&write.table)?;
    rights::require(scope, table, write)?;
    match &write.returning {
        _ if matches!(write.action, Action::Read { .. }) => Ok(messages::schema(table)),
        Some(items) => {
            Ok(Returning::new(scope, table, write.alias.as_deref().unwrap_or(&write.table), items)?.schema())
        }
        None => Ok(summary(0, None)?.schema),
    }
}

/// The result of a write without `RETURNING`.
pub fn summary(count: u64, commit: Option<u64>) -> Result<Rows> {
    static SCHEMA: LazyLock<SchemaRef> = LazyLock::new(|| {
        Schema::new(["count", "commit_id"].map(|name| Type::Int.arrow_field(name, true)).to_vec()).into()
    });
    let column = |value: Option<u64>| Arc::new(Int64Array::from(vec![value.map(|value| value as i64)])) as _;
    ipc::batch(SCHEMA.clone(), vec![column(Some(count)), column(commit)], 1).map(Rows::ready)
}

/// The rows that a [`Fill`] names, if it names a query.
pub async fn query_rows(scope: &Scope, fill: &Fill) -> Result<Option<Rows>> {
    let Some(query) = &fill.query else { return Ok(None) };
    let plan = Planner::new(scope).query(query.clone())?;
    run(scope, &plan).await.map(Some)
}

/// A table that would hold such rows. It has no id yet.
pub fn table_for(fill: &Fill, rows: &Rows) -> Result<Table> {
    quire_model::names::check(&fill.table)?;
    let mut table = Table::new(TableId(0), &fill.table);
    for column in rows.schema.fields() {
        let name = shown_name(column.name());
        if !(SystemField::named(name).is_some() || (name == Field::GENERATED_KEY && fill.key.is_empty())) {
            table.add_field(Field::new(FieldId(0), name, Type::of(column)?))?;
        }
    }
    if table.fields.is_empty() {
        refuse!(BadDefinition, "table {} needs at least one field", shown(&fill.table));
    }
    table.set_key(&fill.key)?;
    Ok(table)
}

/// Checks the grants, and says what the load does about a key that is taken.
pub fn check_fill(scope: &Scope, fill: &Fill, table: &Table) -> Result<OnConflict> {
    let on_conflict = if fill.upserts { OnConflict::Replace } else { OnConflict::Refuse };
    scope.require(&rights::of_insert(&on_conflict), table.id, &table.name)?;
    rights::check_appends(table, &on_conflict).map(|()| on_conflict)
}

/// Prepares to write rows whose columns are named as the table's fields.
pub async fn fill(scope: &Scope, fill: &Fill, table: &Arc<Table>, rows: Rows) -> Result<Prepared> {
    let on_conflict = check_fill(scope, fill, table)?;
    let inputs = Input::all(table, rows.schema.fields().iter().map(|column| shown_name(column.name())))?;
    let key: Vec<_> = table.fields_with(&table.key).collect();
    let names: Vec<_> = key.iter().map(|field| field.name.as_str()).collect();
    let is_asked_for = |name: &&str| fill.key.iter().any(|asked| asked.to_lowercase() == name.to_lowercase());
    if !fill.key.is_empty() && (fill.key.len() != key.len() || !names.iter().all(is_asked_for)) {
        refuse!(
            BadReference,
            "the key of table {} is ({}), not ({})",
            shown(&table.name),
            names.join(", "),
            fill.key.join(", ")
        );
    }
    if fill.upserts
        && key.iter().any(|field| field.is_generated_key() && !inputs.iter().any(|input| input.is(field.id)))
    {
        refuse!(
            BadReference,
            "an upsert needs a key: table {} has none but _id, and the rows do not give that",
            shown(&table.name)
        );
    }
    Ok(Prepared {
        tables: vec![insert(scope, table, &table.name, inputs, rows, &on_conflict, false).await?],
        returning: None,
        of_stream: None,
    })
}

impl Settled {
    /// Whether it has nothing to commit.
    pub fn is_idle(&self) -> bool {
        self.request.changes.is_empty()
    }

    /// Leaves what the result needs.
    pub fn take_request(&mut self) -> CommitRequest {
        let rest = CommitRequest { count: self.request.count, ..CommitRequest::default() };
        std::mem::replace(&mut self.request, rest)
    }
}

impl Prepared {
    fn of_stream(mut tables: Vec<Built>, of_stream: OfStream) -> Self {
        if let [first, others @ ..] = &mut tables[..] {
            others.iter_mut().for_each(|other| first.written.staging.absorb(&mut other.written.staging));
        }
        Self { tables, returning: None, of_stream: Some(of_stream) }
    }

    pub fn table(&self) -> &Arc<Table> {
        &self.tables[0].table
    }

    pub fn staging(&mut self) -> &mut Staging {
        &mut self.tables[0].written.staging
    }

    /// For a write inside a transaction: its result, its share of the request, and its staged files.
    pub fn defer(mut self, settled: Settled) -> Result<(Rows, CommitRequest, Staging)> {
        let rows = settled.returned.map_or_else(|| summary(settled.request.count, None), Ok)?;
        Ok((rows, settled.request, self.tables.swap_remove(0).written.staging))
    }

    /// Aims a write that was made and settled for a table with no id at that table, now that it is defined.
    pub fn give_table(&mut self, mut settled: Settled, id: TableId, defined_at: u64) -> Settled {
        let table = Arc::make_mut(&mut self.tables[0].table);
        let (request, unnamed) = (&mut settled.request, std::mem::replace(&mut table.id, id));
        (table.defined_at, request.catalog_version) = (defined_at, defined_at);
        // The new table is a copy as of the snapshot, whatever has happened to its sources since.
        request.read.retain(|read| read.table == unnamed.0);
        request.read.iter_mut().chain(&mut request.written).for_each(|footprint| footprint.table = id.0);
        request.changes.iter_mut().for_each(|change| change.table = id.0);
        settled
    }

    /// Checks the keys, works out `RETURNING`, and says what to ask of the writer.
    pub async fn settle(&self, scope: &Scope) -> Result<Settled> {
        let (mut request, provisional) = (empty_request(scope)?, scope.provisional_stamp());
        let closing = self.tables[0].settle(scope, &provisional, &mut request).await?;
        for other in &self.tables[1..] {
            other.settle(scope, &provisional, &mut request).await?;
        }
        // Before the commit, so that an error in it changes nothing.
        let mut returned = self.returned(scope, provisional, None, &closing).await?;
        if let Some(OfStream { count, rows, rests_on }) = &self.of_stream {
            request.changes.retain(|change| change.row_count > 0 || !change.closures.is_empty());
            request.written.retain(|written| request.changes.iter().any(|change| change.table == written.table));
            request.read.extend(rests_on.iter().map(|id| Footprint { table: *id, ..Footprint::default() }));
            request.count = *count;
            returned = rows.clone().map(|rows| Rows::for_clients(&rows.schema(), stream::iter([Ok(rows)]).boxed()));
        }
        if !scope.is_in_transaction {
            request.read.extend(scope.reads.footprints());
        }
        Ok(Settled { request, closing, returned })
    }

    async fn returned(
        &self,
        scope: &Scope,
        stamp: Stamp,
        first_version: Option<u64>,
        closing: &Closing,
    ) -> Result<Option<Rows>> {
        let Some(returning) = &self.returning else { return Ok(None) };
        returning
            .rows(scope, self.table(), self.tables[0].written.table(stamp, first_version, Some(closing))?)
            .await
            .map(Some)
    }

    /// The statement's result, once it is committed, or is known to be idle.
    pub async fn result(&self, scope: &Scope, settled: Settled, committed: Option<CommitReply>) -> Result<Rows> {
        let Settled { request, closing, mut returned } = settled;
        if let Some(committed) = committed.filter(|_| self.returning.as_ref().is_some_and(Returning::needs_stamp)) {
            let (CommitReply { commit, time, first_version }, own) = (committed, &self.tables[0]);
            let valid_to = own.lasts_micros.map(|lasts| time + lasts);
            let stamp = Stamp { commit, time, provenance: Some(scope.provenance()), valid_to };
            // The first result frees its memory for the second. An error now must not pass for a refusal.
            drop(returned);
            returned = self.returned(scope, stamp, own.table.topic.map(|_| first_version), &closing).await.map_err(
                |cause| error!(OutcomeUnknown, "commit {} stands, but RETURNING failed: {cause}", committed.commit),
            )?;
        }
        returned.map_or_else(|| summary(request.count, committed.map(|committed| committed.commit)), Ok)
    }
}
