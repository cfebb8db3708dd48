//! Prepares a write on a snapshot: its new rows, the versions that it closes, and what it read.
//!
//! It goes in two steps. [`prepare`] or [`fill`] makes the rows. [`Prepared::settle`] checks their keys against a
//! snapshot; rows that did not come from the table can be settled again on a later one, without being made again.

mod builder;
mod formulas;
mod labels;
mod repeats;
mod replace;
mod returning;
mod rights;
mod shape;
mod values;

use std::sync::{Arc, LazyLock};

use arrow::array::{Int64Array, RecordBatch};
use arrow::datatypes::{Schema, SchemaRef};
pub(crate) use formulas::{check_formula, default_formula};
use futures::{StreamExt, TryStreamExt, stream};
use quire_model::names::shown;
use quire_model::settings::Durability;
use quire_model::{Field, FieldId, Period, Result, SystemField, Table, TableId, Type, error, ipc, refuse};
use quire_proto::{CommitReply, CommitRequest, Right, Stamp};
use quire_store::{Closing, OnOverlap, Staging};
pub use repeats::{First, first_with, remember};

use self::builder::{Builder, Built, Rule};
use self::replace::{Replacer, Target};
use self::returning::Returning;
use self::shape::{Input, Shape};
use crate::output::shown_name;
use crate::plan::{Planner, run};
use crate::syntax::{Action, Fill, OnConflict, Source, Write};
use crate::{Rows, Scope, when};

const BATCH_ROWS: usize = 16 << 10;
const BATCH_BYTES: usize = 16 << 20;

pub struct Prepared {
    /// The first is the statement's own table. Only `TRUNCATE` has more.
    tables: Vec<Built>,
    returning: Option<Returning>,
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
        Action::Truncate(_) => Box::pin(replace::delete(scope, target, None, &[], None)).await?,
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
    Ok(Prepared { tables, returning })
}

/// The columns of a write's result.
pub fn describe(scope: &Scope, write: &Write) -> Result<SchemaRef> {
    let table = scope.table(&write.table)?;
    rights::require(scope, table, write)?;
    match &write.returning {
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
    scope.require(&rights::of_insert(&on_conflict), table.id, &table.name).map(|()| on_conflict)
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
    })
}

async fn source_rows(
    scope: &Scope,
    table: &Arc<Table>,
    names: &[String],
    source: &Source,
) -> Result<(Vec<Input>, Rows)> {
    let inputs = |width: usize| {
        // With no list of fields, short rows fill the first ones.
        let inputs = match names {
            [] => Input::all(table, table.visible_fields().take(width).map(|field| field.name.as_str()))?,
            names => Input::all(table, names.iter().map(String::as_str))?,
        };
        if inputs.len() != width {
            refuse!(Syntax, "the INSERT has {width} values for {} fields", inputs.len());
        }
        Result::<_>::Ok(inputs)
    };
    match source {
        Source::Values(rows) => {
            let inputs = inputs(rows.first().map_or(0, Vec::len))?;
            let rows = values::rows(scope, table, &inputs, rows).await?;
            Ok((inputs, Rows { schema: rows.schema(), batches: stream::iter([Ok(rows)]).boxed() }))
        }
        Source::Query(query) => {
            let plan = Planner::new(scope).query(query.clone())?;
            Ok((inputs(plan.schema().fields().len())?, run(scope, &plan).await?))
        }
    }
}

/// The key or the unique index that has just these fields.
fn unique_set(table: &Table, names: &[String]) -> Result<Vec<FieldId>> {
    let ids = table.ordered_fields(names)?;
    let found =
        table.unique_sets().into_iter().find(|set| set.len() == ids.len() && set.iter().all(|id| ids.contains(id)));
    found.ok_or_else(|| {
        error!(BadReference, "table {} has no key or unique index on just ({})", shown(&table.name), names.join(", "))
    })
}

async fn insert(
    scope: &Scope,
    table: &Arc<Table>,
    alias: &str,
    inputs: Vec<Input>,
    rows: Rows,
    on_conflict: &OnConflict,
    is_returned: bool,
) -> Result<Built> {
    let target = match on_conflict {
        OnConflict::DoNothing(names) | OnConflict::DoUpdate(names, _) if !names.is_empty() => {
            Some(unique_set(table, names)?)
        }
        _ => None,
    };
    let updates = matches!(on_conflict, OnConflict::DoUpdate(..));
    if updates && target.iter().flatten().any(|field| scope.is_masked(table, *field)) {
        refuse!(Denied, "ON CONFLICT DO UPDATE cannot find rows by a field that is masked");
    }
    let upserts = matches!(on_conflict, OnConflict::Replace | OnConflict::ReplaceUntilNext);
    let commands = [(Right::Insert, true), (Right::Update, upserts), (Right::Select, is_returned || updates)];
    let commands: Vec<_> = commands.into_iter().filter_map(|(command, applies)| applies.then_some(command)).collect();
    let is_dated =
        inputs.iter().any(|input| input.is(SystemField::ValidFrom.id()) || input.is(SystemField::ValidTo.id()));
    let inherits = upserts || (is_dated && matches!(on_conflict, OnConflict::Refuse));
    let mut shape = Shape::new(scope, table, inputs, updates, &commands).await?;
    if inherits && !shape.makes_its_keys() {
        shape = Box::pin(shape.inheriting()).await?;
    }
    let rules = table.unique_sets().into_iter().map(|set| {
        let (is_key, is_target) = (set == table.key, target.as_ref().is_none_or(|target| *target == set));
        let on_overlap = match on_conflict {
            _ if is_key && shape.makes_its_keys() && !updates => None,
            OnConflict::Replace if is_key => Some(OnOverlap::Replace),
            OnConflict::ReplaceUntilNext if is_key => Some(OnOverlap::ReplaceUntilNext),
            OnConflict::DoNothing(_) if is_target => Some(OnOverlap::Skip),
            _ => Some(OnOverlap::Refuse),
        };
        Rule::new(table, &set, on_overlap)
    });
    let mut builder = Builder::new(scope, table, rules.collect())?;
    let replacer = match on_conflict {
        OnConflict::DoUpdate(_, change) => Some(
            Box::pin(Replacer::new(scope, table, alias, target.as_ref().unwrap_or(&table.key), change, &shape)).await?,
        ),
        _ => None,
    };
    let mut earlier_rows = 0;
    // A batch of a few bytes can stand for any number of NULLs, each of which becomes a whole row.
    let step = (BATCH_BYTES / shape.least_row_bytes()).clamp(1, BATCH_ROWS);
    let slices = |batch: RecordBatch| {
        let starts = stream::iter((0..batch.num_rows()).step_by(step));
        starts.map(move |start| Result::<_>::Ok(batch.slice(start, step.min(batch.num_rows() - start))))
    };
    let mut batches = rows.batches.map_ok(slices).try_flatten();
    while let Some(batch) = batches.try_next().await? {
        let proposed = shape.apply(&batch).await.map_err(|refusal| refusal.after_rows(earlier_rows))?;
        earlier_rows += batch.num_rows() as u64;
        match &replacer {
            Some(replacer) => Box::pin(replacer.insert_or_update(proposed, &mut builder)).await?,
            None => builder.push(proposed).await?,
        }
    }
    builder.heir = shape.heir.take();
    builder.finish().await
}

impl Prepared {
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
        let branch = scope.branch()?;
        let mut request = CommitRequest {
            branch: branch.id.0,
            epoch: branch.snapshot.epoch.0,
            snapshot: branch.snapshot.head.0,
            catalog_version: scope.catalog.version,
            provenance: Some(scope.provenance()),
            asynchronous: scope.settings.durability == Durability::Async,
            ..CommitRequest::default()
        };
        let provisional = scope.provisional_stamp();
        let closing = self.tables[0].settle(scope, &provisional, &mut request).await?;
        for other in &self.tables[1..] {
            other.settle(scope, &provisional, &mut request).await?;
        }
        // Before the commit, so that an error in it changes nothing.
        let returned = self.returned(scope, provisional, &closing).await?;
        if !scope.is_in_transaction {
            request.read.extend(scope.reads.footprints());
        }
        Ok(Settled { request, closing, returned })
    }

    async fn returned(&self, scope: &Scope, stamp: Stamp, closing: &Closing) -> Result<Option<Rows>> {
        let Some(returning) = &self.returning else { return Ok(None) };
        returning.rows(scope, self.table(), self.tables[0].written.table(stamp, Some(closing))?).await.map(Some)
    }

    /// The statement's result, once it is committed.
    pub async fn result(&self, scope: &Scope, settled: Settled, committed: CommitReply) -> Result<Rows> {
        let Settled { request, closing, mut returned } = settled;
        if self.returning.as_ref().is_some_and(Returning::needs_stamp) {
            let stamp = Stamp { commit: committed.commit, time: committed.time, provenance: Some(scope.provenance()) };
            // The first result frees its memory for the second. An error now must not pass for a refusal.
            drop(returned);
            returned = self.returned(scope, stamp, &closing).await.map_err(|cause| {
                error!(OutcomeUnknown, "commit {} stands, but RETURNING failed: {cause}", committed.commit)
            })?;
        }
        returned.map_or_else(|| summary(request.count, Some(committed.commit)), Ok)
    }
}
