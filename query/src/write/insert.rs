//! `INSERT`, `UPSERT` and loads: rows that come from outside the table.

use std::sync::Arc;

use arrow::array::RecordBatch;
use futures::{StreamExt, TryStreamExt, stream};
use quire_model::names::shown;
use quire_model::{FieldId, Result, SystemField, Table, error, refuse};
use quire_proto::Right;
use quire_store::OnOverlap;

use super::builder::{Builder, Built, Rule};
use super::labels::Lowering;
use super::replace::Replacer;
use super::shape::{Input, Shape};
use super::values;
use crate::plan::{Planner, run};
use crate::syntax::{OnConflict, Source};
use crate::{Rows, Scope};

pub(super) async fn source_rows(
    scope: &Scope,
    table: &Arc<Table>,
    names: &[String],
    source: &Source,
) -> Result<(Vec<Input>, Rows)> {
    let inputs = |width: usize| {
        // With no list of fields, short rows fill the first ones.
        let inputs = match names {
            [] => Input::all(table, table.given_fields().take(width).map(|field| field.name.as_str()))?,
            names => Input::listed(table, names.iter().map(String::as_str))?,
        };
        if inputs.len() != width {
            let has_embedded = names.is_empty() && table.fields.iter().any(|field| field.embedding.is_some());
            let hint = if has_embedded { "; an embedded field takes none" } else { "" };
            refuse!(Syntax, "the INSERT has {width} values for {} fields{hint}", inputs.len());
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

/// The key or the unique index that `ON CONFLICT` names, if it names one.
fn target(table: &Table, on_conflict: &OnConflict) -> Result<Option<Vec<FieldId>>> {
    match on_conflict {
        OnConflict::DoNothing(names) | OnConflict::DoUpdate(names, _) if !names.is_empty() => {
            unique_set(table, names).map(Some)
        }
        _ => Ok(None),
    }
}

/// What makes an insert's rows, and what takes them.
pub(super) async fn start<'a>(
    scope: &'a Scope,
    table: &'a Arc<Table>,
    inputs: Vec<Input>,
    on_conflict: &OnConflict,
    is_returned: bool,
    lowering: Lowering,
) -> Result<(Shape<'a>, Builder<'a>)> {
    let target = target(table, on_conflict)?;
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
        shape = Box::pin(shape.inheriting(lowering)).await?;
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
    let builder = Builder::new(scope, table, rules.collect())?;
    Ok((shape, builder))
}

pub(super) async fn insert(
    scope: &Scope,
    table: &Arc<Table>,
    alias: &str,
    inputs: Vec<Input>,
    rows: Rows,
    on_conflict: &OnConflict,
    is_returned: bool,
) -> Result<Built> {
    let (mut shape, mut builder) = start(scope, table, inputs, on_conflict, is_returned, Lowering::ForAdmins).await?;
    let replacer = match on_conflict {
        OnConflict::DoUpdate(_, change) => {
            let target = target(table, on_conflict)?.unwrap_or_else(|| table.key.clone());
            Some(Box::pin(Replacer::new(scope, table, alias, &target, change, &shape)).await?)
        }
        _ => None,
    };
    let mut earlier_rows = 0;
    let step = shape.rows_at_once();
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
