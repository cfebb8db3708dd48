//! `UPDATE`, `DELETE` and `ON CONFLICT DO UPDATE`: each closes the versions that a query finds, in a portion of
//! valid time, which by default is from the commit on.
//!
//! That query's rows start with a version's id, the period to close and the version's key. What follows is the new
//! version, or for a delete what `RETURNING` needs.

use std::collections::HashMap;
use std::sync::Arc;

use arrow::array::{AsArray, BooleanArray, RecordBatch, UInt32Array};
use arrow::compute::{concat_batches, filter_record_batch, take_record_batch};
use arrow::datatypes::Int64Type;
use datafusion::sql::sqlparser::ast::{Expr, SelectItem, TableWithJoins};
use futures::TryStreamExt;
use quire_index::Keys;
use quire_model::names::shown;
use quire_model::{Field, FieldId, Period, Result, SystemField, Table, Window, ipc, refuse};
use quire_proto::Right;
use quire_store::{Batches, OnOverlap, TableReader, period_columns, periods_of};

use super::builder::{Builder, Built, Rule, columns_of};
use super::labels::{LABELS, PERIOD, check_not_lowered};
use super::returning::Returning;
use super::shape::{Input, Shape};
use super::values::is_default;
use crate::Scope;
use crate::errors::Refused;
use crate::govern::Masks;
use crate::plan::{Planner, Slot, run, select, table_named, target_schema};
use crate::syntax::{Assignments, identifier, name_of};

/// The id and the two ends of the period.
const HEAD_COLUMNS: usize = 3;

fn column(table: &str, field: &str) -> Expr {
    Expr::CompoundIdentifier(vec![identifier(table), identifier(field)])
}

/// The outputs that say what to close. The period is read from the table called `period_of`.
fn head(scope: &Scope, table: &Table, alias: &str, period_of: &str) -> Vec<Expr> {
    let key = table.fields_with(&table.key).map(|field| column(alias, &field.name));
    [column(alias, &scope.as_stored(&SystemField::Version.field()).name)]
        .into_iter()
        .chain(PERIOD.map(|end| column(period_of, end.name())))
        .chain(key)
        .collect()
}

/// Whether the value is just the field that it is assigned to.
fn is_itself(alias: &str, name: &str, value: &Expr) -> bool {
    match value {
        Expr::Nested(inner) => is_itself(alias, name, inner),
        Expr::Identifier(field) => name_of(field) == name,
        Expr::CompoundIdentifier(path) => path.iter().map(name_of).eq([alias, name]),
        _ => false,
    }
}

/// The inputs of a new version, and for all but its period the expressions that give them. One more expression gives
/// the old version's classification.
fn new_version(scope: &Scope, table: &Table, alias: &str, change: &Assignments) -> Result<(Vec<Input>, Vec<Expr>)> {
    let stored = |field: &Field| match scope.is_masked(table, field.id) {
        true => column(alias, &scope.as_stored(field).name),
        false => column(alias, &field.name),
    };
    let assigned = Input::listed(table, change.values.iter().map(|(name, _)| name.as_str()))?;
    if let Some(end) = PERIOD.into_iter().find(|end| assigned.iter().any(|input| input.is(end.id()))) {
        refuse!(
            Generated,
            "field {} cannot be updated; use FOR PORTION OF VALID_TIME, or write a version with the period that you want",
            shown(end.name())
        );
    }
    let kept = table.stored_fields().cloned().chain(LABELS.map(SystemField::field));
    let kept = kept.filter(|field| !assigned.iter().any(|input| input.is(field.id)));
    let kept: Vec<_> = kept.map(|field| (stored(&field), Input::Field(field))).collect();
    let assigned = change.values.iter().zip(assigned).map(|((name, value), input)| match &input {
        Input::Field(field) if is_itself(alias, name, value) => (stored(field), input),
        _ => (value.clone(), input),
    });
    let (mut values, inputs): (Vec<_>, Vec<_>) = assigned.filter(|(value, _)| !is_default(value)).chain(kept).unzip();
    values.push(column(alias, SystemField::Classification.name()));
    Ok((PERIOD.map(|end| Input::Field(end.field())).into_iter().chain(inputs).collect(), values))
}

/// The new versions of rows that [`close`] returned.
async fn new_rows(scope: &Scope, shape: &Shape<'_>, replaced: &RecordBatch) -> Result<RecordBatch> {
    let rows = shape.apply(replaced).await?;
    check_not_lowered(scope, replaced.column(replaced.num_columns() - 1), &rows)?;
    Ok(rows)
}

/// The table that an update or a delete acts on.
#[derive(Clone, Copy)]
pub(super) struct Target<'a> {
    pub table: &'a Arc<Table>,
    pub alias: &'a str,
    pub portion: Period,
}

async fn find(
    scope: &Scope,
    Target { table, alias, portion }: Target<'_>,
    command: Right,
    outputs: Vec<Expr>,
    others: &[TableWithJoins],
    condition: Option<&Expr>,
) -> Result<Batches> {
    let from = std::iter::once(table_named(&[&target_schema(scope), &table.name], alias))
        .chain(others.iter().cloned())
        .collect();
    let items = numbered(head(scope, table, alias, alias), outputs)
        .into_iter()
        .map(|(name, expr)| SelectItem::ExprWithAlias { expr, alias: identifier(&name) });
    let plan = {
        let mut planner = Planner::new(scope);
        planner.target = Some((portion, command));
        planner.query(select(items.collect(), from, condition.cloned())?)?
    };
    Ok(run(scope, &plan).await?.batches)
}

fn numbered(head: Vec<Expr>, rest: Vec<Expr>) -> Vec<(String, Expr)> {
    head.into_iter().chain(rest).enumerate().map(|(place, output)| (format!("output {place}"), output)).collect()
}

/// Closes what the rows name, within the portion. Returns the rows that closed something, less their ids and keys,
/// each with the period that it closed.
pub(super) fn close(
    found: &RecordBatch,
    key_width: usize,
    portion: Period,
    builder: &mut Builder,
) -> Result<RecordBatch> {
    let at_commit = builder.closing.at_commit;
    let mut periods = periods_of(found.column(1), found.column(2), at_commit);
    if periods.iter().any(|period| period.from == at_commit) {
        builder.closing.assume_before(portion.from);
    }
    periods.iter_mut().for_each(|period| *period = period.intersection(portion));
    periods
        .iter()
        .filter(|period| period.from == at_commit)
        .for_each(|period| builder.closing.assume_before(period.to));
    let versions = found.column(0).as_primitive::<Int64Type>().values().iter().zip(&periods);
    let is_first = versions.map(|(version, period)| builder.closing.close(*version as u64, *period).map(Some));
    let is_first = is_first.collect::<Result<BooleanArray>>()?;
    builder.closed(&found.columns()[HEAD_COLUMNS..HEAD_COLUMNS + key_width])?;
    let rest = found.schema_ref().fields().iter().zip(found.columns()).skip(HEAD_COLUMNS + key_width);
    let ends = PERIOD
        .into_iter()
        .zip(period_columns(&periods, at_commit))
        .map(|(end, values)| (Arc::new(end.field().arrow()), values));
    let (fields, columns): (Vec<_>, Vec<_>) =
        ends.chain(rest.map(|(field, values)| (field.clone(), values.clone()))).unzip();
    Ok(filter_record_batch(
        &RecordBatch::try_new(Arc::new(arrow::datatypes::Schema::new(fields)), columns)?,
        &is_first,
    )?)
}

pub(super) async fn update(
    scope: &Scope,
    target: Target<'_>,
    change: &Assignments,
    from: &[TableWithJoins],
    reads: bool,
) -> Result<Built> {
    let Target { table, alias, portion } = target;
    let (inputs, values) = new_version(scope, table, alias, change)?;
    let commands: &[_] = if reads { &[Right::Select, Right::Update] } else { &[Right::Update] };
    let shape = Shape::new(scope, table, inputs, false, commands).await?;
    let rules = table.unique_sets().into_iter().map(|set| {
        let is_assigned =
            |field: &Field| change.values.iter().any(|(name, _)| *name == field.name) || table.doc == Some(field.id);
        Rule::new(table, &set, table.fields_with(&set).any(is_assigned).then_some(OnOverlap::Refuse))
    });
    let mut builder = Builder::new(scope, table, rules.collect())?;
    let mut found = find(scope, target, Right::Update, values, from, change.condition.as_deref()).await?;
    while let Some(batch) = found.try_next().await? {
        let replaced = close(&batch, table.key.len(), portion, &mut builder)?;
        builder.push(new_rows(scope, &shape, &replaced).await?).await?;
    }
    builder.finish().await
}

pub(super) async fn delete(
    scope: &Scope,
    target: Target<'_>,
    condition: Option<&Expr>,
    using: &[TableWithJoins],
    mut returning: Option<&mut Returning>,
) -> Result<Built> {
    let Target { table, alias, portion } = target;
    let shown = returning
        .iter()
        .flat_map(|returning| returning.fields.iter())
        .map(|field| column(alias, &field.name))
        .collect();
    let (mut found, mut builder) =
        (find(scope, target, Right::Delete, shown, using, condition).await?, Builder::new(scope, table, Vec::new())?);
    while let Some(batch) = found.try_next().await? {
        let deleted = close(&batch, table.key.len(), portion, &mut builder)?;
        builder.deleted += deleted.num_rows() as u64;
        if let Some(returning) = &mut returning {
            returning.keep_deleted(deleted.project(&Vec::from_iter(PERIOD.len()..deleted.num_columns()))?)?;
        }
    }
    builder.finish().await
}

/// Runs `ON CONFLICT DO UPDATE` over batches of proposed rows.
pub(super) struct Replacer<'a> {
    scope: &'a Scope,
    table: &'a Table,
    existing: TableReader,
    target: Vec<Field>,
    /// What is read of an existing version.
    old_fields: Arc<[Field]>,
    masks: Arc<Masks>,
    update: Slot,
    shape: Shape<'a>,
}

impl<'a> Replacer<'a> {
    pub async fn new(
        scope: &'a Scope,
        table: &'a Table,
        alias: &str,
        target: &[FieldId],
        change: &Assignments,
        proposed: &Shape<'_>,
    ) -> Result<Self> {
        const OVERLAP: &str = "\u{1f}overlap";
        const COMMANDS: [Right; 2] = [Right::Select, Right::Update];
        let (version, sight) = (SystemField::Version.field(), scope.sight(table, &COMMANDS).await?);
        let system =
            SystemField::ALL.into_iter().filter(|field| *field != SystemField::Version).map(SystemField::field);
        let masked = table.fields.iter().filter(|field| scope.is_masked(table, field.id));
        let stored = masked.chain([&version]).map(|field| scope.as_stored(field));
        let old_fields: Arc<[Field]> = table.fields.iter().cloned().chain(system).chain(stored).collect();
        let (inputs, values) = new_version(scope, table, alias, change)?;
        let old = old_fields.iter().map(|field| (alias, field.arrow()));
        let new = proposed.fields.iter().map(|field| ("excluded", field.arrow()));
        let columns: Vec<_> = old.chain(new).chain(PERIOD.map(|end| (OVERLAP, end.field().arrow()))).collect();
        Ok(Self {
            scope,
            table,
            existing: scope.open(table).await?.under(sight.permit),
            masks: sight.masks,
            target: table.fields_with(target).cloned().collect(),
            update: Slot::new(
                scope,
                &columns,
                numbered(head(scope, table, alias, OVERLAP), values),
                change.condition.as_deref().cloned(),
            )?,
            shape: Shape::new(scope, table, inputs, true, &COMMANDS).await?,
            old_fields,
        })
    }

    pub async fn insert_or_update(&self, proposed: RecordBatch, builder: &mut Builder<'_>) -> Result<()> {
        let at_commit = self.scope.now.next();
        let periods = |rows: &RecordBatch| {
            let ends = columns_of(rows, &PERIOD.map(SystemField::field));
            periods_of(&ends[0], &ends[1], at_commit)
        };
        let (keys, wanted) = (Keys::of(&columns_of(&proposed, &self.target))?, periods(&proposed));
        let sorted = keys.sorted();
        self.scope.notes.used("key index");
        self.scope.reads.looked_up(self.table, &self.target, &sorted);
        let window = Window::latest(Period::since(wanted.iter().map(|period| period.from).min().unwrap_or(at_commit)));
        let mut rows_of: HashMap<&[u8], Vec<u32>> = HashMap::new();
        keys.iter().for_each(|(key, row)| rows_of.entry(key).or_default().push(row));
        let mut is_new = vec![true; proposed.num_rows()];
        builder.updates_on_conflict = true;
        for allowed in self.existing.find(&self.target, &sorted, window).await? {
            let mut read = allowed.read(self.masks.inputs(&self.old_fields)).await?;
            let (mut old, memory) = (Vec::new(), self.scope.engine.reserve("the rows in conflict", 0)?);
            while let Some(batch) = read.try_next().await? {
                let batch = self.masks.apply(&self.old_fields, batch)?;
                // As they are read, as one batch, and beside the proposed rows.
                memory.try_grow(3 * ipc::weight(&batch)).refused()?;
                old.push(batch);
            }
            let Some(old) = old.first().map(|first| concat_batches(first.schema_ref(), &old)).transpose()? else {
                continue;
            };
            let (held, mut pairs) = (periods(&old), Vec::new());
            for (key, old_row) in Keys::of(&columns_of(&old, &self.target))?.iter() {
                let overlaps = rows_of
                    .get(key)
                    .into_iter()
                    .flatten()
                    .map(|row| (old_row, *row, held[old_row as usize].intersection(wanted[*row as usize])));
                pairs.extend(overlaps.filter(|(.., overlap)| !overlap.is_empty()));
            }
            pairs.iter().for_each(|(_, row, _)| is_new[*row as usize] = false);
            self.update(&old, &proposed, &pairs, builder).await?;
        }
        builder.push(filter_record_batch(&proposed, &is_new.into())?).await
    }

    /// Each pair is an old row, a proposed row, and the period that they share.
    async fn update(
        &self,
        old: &RecordBatch,
        proposed: &RecordBatch,
        pairs: &[(u32, u32, Period)],
        builder: &mut Builder<'_>,
    ) -> Result<()> {
        let old = take_record_batch(old, &UInt32Array::from_iter_values(pairs.iter().map(|pair| pair.0)))?;
        let new = take_record_batch(proposed, &UInt32Array::from_iter_values(pairs.iter().map(|pair| pair.1)))?;
        let overlaps = period_columns(&pairs.iter().map(|pair| pair.2).collect::<Vec<_>>(), self.scope.now.next());
        for found in
            self.update.run(self.scope, [old.columns(), new.columns(), &overlaps].concat(), pairs.len()).await?
        {
            let replaced = close(&found, self.table.key.len(), Period::ALL, builder)?;
            if replaced.num_rows() < found.num_rows() {
                refuse!(Cardinality, "ON CONFLICT DO UPDATE cannot change a row twice");
            }
            builder.push(new_rows(self.scope, &self.shape, &replaced).await?).await?;
        }
        Ok(())
    }
}
