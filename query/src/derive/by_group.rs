//! Keeps a grouped view up from the rows that have come and gone. Each group's row also holds its sums and counts.
//!
//! A group is read again only if it has lost its least or greatest value, or so much of a sum of floats that rounding
//! could show.

use std::collections::{BTreeMap, HashSet};
use std::sync::Arc;

use arrow::array::{ArrayRef, AsArray, BinaryArray, BooleanArray, RecordBatch, UInt32Array};
use arrow::compute::{concat_batches, filter_record_batch, take, take_record_batch};
use arrow::datatypes::SchemaRef;
use datafusion::common::tree_node::{Transformed, TreeNode};
use datafusion::common::{DFSchema, Result as Planned, ScalarValue};
use datafusion::functions::expr_fn::{abs, coalesce, greatest, least};
use datafusion::functions_aggregate::count::count_udaf;
use datafusion::functions_aggregate::expr_fn::count;
use datafusion::functions_aggregate::sum::sum_udaf;
use datafusion::logical_expr::expr::AggregateFunction;
use datafusion::logical_expr::utils::{conjunction, disjunction};
use datafusion::logical_expr::{AggregateUDF, Expr, ExprSchemable, LogicalPlan, ident, lit, when};
use futures::TryStreamExt;
use quire_model::convert::{Written, convert};
use quire_model::{Field, Period, Result, Table, Timestamp, Type, Window, ipc};
use quire_store::{Batches, stored_batch, stored_schema};
use roaring::RoaringTreemap;

use super::present::{Present, RowDigest, digest};
use super::{Form, Work};
use crate::Scope;
use crate::errors::Refused;
use crate::plan::{Formula, float_mean, row_schema, run, summand};
use crate::scan::TableScan;
use crate::when::When;

/// If a step touches more groups, the whole view is computed again, which needs less memory.
const MAX_TOUCHED: usize = 1 << 18;
/// Up to so many groups are read again by their keys, and more by a scan.
const MAX_LISTED: usize = 1000;
/// By this factor the magnitudes in a sum of floats may shrink.
const MAX_SHRINKING: f64 = 1024.0;

/// How a state takes in those of other rows.
#[derive(Clone, Copy)]
enum Merge {
    Add,
    Least,
    Greatest,
    /// The highest that the state before it, a sum of magnitudes, has been since the group was read.
    Peak,
}

pub(crate) struct Groups {
    pub form: Form,
    /// The first counts the rows.
    states: Vec<(Expr, Merge)>,
    /// For each of the form's calls, its value over the states.
    pub values: Vec<Expr>,
}

fn state_name(place: usize) -> String {
    format!("\u{1f}state {place}")
}

impl Groups {
    /// `None` if the form has no groups, or a call or a key that cannot be kept up.
    pub fn of(form: Form) -> Option<Self> {
        let schema = row_schema(None, &form.scan.layout.fields).ok()?;
        let type_of = |value: &Expr| Type::of(&value.to_field(&schema).ok()?.1).ok().filter(Type::is_ordered);
        // Floats that are equal can be written differently.
        form.keys.iter().try_for_each(|key| type_of(key).filter(|ty| *ty != Type::Float).map(drop))?;
        let (mut states, mut values) = (vec![(count(lit(1i64)), Merge::Add)], Vec::new());
        for call in form.calls.as_ref()? {
            let ([value], false, []) = (&call.params.args[..], call.params.distinct, &call.params.order_by[..]) else {
                return None;
            };
            let mut state = |func: Arc<AggregateUDF>, value: Expr, merge| {
                let mut call = AggregateFunction { func, ..call.clone() };
                call.params.args = vec![value];
                states.push((Expr::AggregateFunction(call), merge));
                ident(state_name(states.len() - 1))
            };
            values.push(match (call.func.name(), type_of(value)) {
                ("count", _) => state(count_udaf(), value.clone(), Merge::Add),
                ("min" | "min_float", Some(_)) => state(call.func.clone(), value.clone(), Merge::Least),
                ("max" | "max_float", Some(_)) => state(call.func.clone(), value.clone(), Merge::Greatest),
                (name @ ("sum" | "avg"), Some(ty @ (Type::Int | Type::Float | Type::Decimal { .. }))) => {
                    let exact = if ty == Type::Int { summand(value.clone()) } else { value.clone() };
                    let (sum, count) =
                        (state(sum_udaf(), exact, Merge::Add), state(count_udaf(), value.clone(), Merge::Add));
                    for merge in [Merge::Add, Merge::Peak].into_iter().filter(|_| ty == Type::Float) {
                        state(sum_udaf(), abs(value.clone()), merge);
                    }
                    let outcome =
                        if name == "sum" { when(count.gt(lit(0i64)), sum).end() } else { float_mean(sum, count) };
                    outcome.ok()?
                }
                _ => return None,
            });
        }
        Some(Self { form, states, values })
    }

    /// Each group's keys and states, of the rows of a scan that pass the condition too.
    pub fn plan(&self, scan: TableScan, condition: Option<Expr>) -> Planned<LogicalPlan> {
        let rows =
            condition.into_iter().try_fold(self.form.filtered(scan)?, |rows, condition| rows.filter(condition))?;
        let keys = self.form.keys.iter().zip(0..).map(|(key, place)| key.clone().alias(Form::key_name(place)));
        rows.aggregate(
            keys,
            self.states.iter().zip(0..).map(|((call, _), place)| call.clone().alias(state_name(place))),
        )?
        .build()
    }

    /// The fields of the view's table that hold the keys and the states. They are its last.
    pub fn inner<'a>(&self, table: &'a Table) -> &'a [Field] {
        &table.fields[table.fields.len().saturating_sub(self.form.keys.len() + self.states.len())..]
    }

    fn output(&self, output: &Expr) -> Result<Expr> {
        let value = |expr: Expr| {
            let is_call =
                |place: &usize| expr.try_as_col().is_some_and(|column| column.name == Form::call_name(*place));
            Ok(Transformed::yes((0..self.values.len()).find(is_call).map_or(expr, |place| self.values[place].clone())))
        };
        Ok(output.clone().transform_up(value).refused()?.data)
    }
}

/// One step's tools. A batch of groups has the inner fields.
struct Keeper<'a> {
    scope: &'a Scope,
    table: &'a Table,
    groups: &'a Groups,
    inner: &'a [Field],
    schema: SchemaRef,
    outputs: Vec<Formula>,
}

impl Keeper<'_> {
    fn key_width(&self) -> usize {
        self.groups.form.keys.len()
    }

    async fn read(&self, when: When, chosen: Option<RoaringTreemap>, condition: Option<Expr>) -> Result<Batches> {
        let Form { scan, .. } = &self.groups.form;
        let mut scan = TableScan::of_fields(self.scope, &scan.table, scan.layout.fields.clone(), when);
        scan.chosen = chosen.map(Arc::new);
        let (rows, inner) =
            (run(self.scope, &self.groups.plan(scan, condition).refused()?).await?, self.inner.to_vec());
        Ok(Box::pin(
            rows.batches.and_then(move |batch| std::future::ready(typed(&inner, batch.columns(), batch.num_rows()))),
        ))
    }

    /// The groups of some versions. `None` if they are too many.
    async fn of_versions(&self, when: When, versions: RoaringTreemap) -> Result<Option<RecordBatch>> {
        let (mut all, mut count) = (Vec::new(), 0);
        if !versions.is_empty() {
            let mut batches = self.read(when, Some(versions), None).await?;
            while let Some(batch) = batches.try_next().await? {
                count += batch.num_rows();
                if count > MAX_TOUCHED {
                    return Ok(None);
                }
                all.push(batch);
            }
        }
        Ok(Some(concat_batches(&self.schema, &all)?))
    }

    /// They are stored, so they come of the keys' text and not of Arrow's row format.
    fn digests(&self, groups: &RecordBatch) -> Result<Vec<RowDigest>> {
        let keys = groups.columns()[..self.key_width()].iter().map(Written::new).collect::<Result<Vec<_>>>()?;
        let of_row = |row: usize| {
            let part = |key: &Written| Ok(key.value(row)?.map_or("-".into(), |text| format!("{} {text}", text.len())));
            Ok(digest(keys.iter().map(part).collect::<Result<String>>()?))
        };
        (0..groups.num_rows()).map(of_row).collect()
    }

    fn stored(&self, groups: &RecordBatch) -> Result<RecordBatch> {
        let mut columns = vec![Arc::new(BinaryArray::from_iter_values(self.digests(groups)?)) as ArrayRef];
        for output in &self.outputs {
            columns.push(output.evaluate(groups)?);
        }
        typed(&self.table.fields, &[&columns, groups.columns()].concat(), groups.num_rows())
    }

    /// From the states that each group had, and those of its rows that have come and gone. Also says for each whether it
    /// has rows left, and whether it has to be read again.
    fn merged(&self, keys: &[ArrayRef], sides: &[RecordBatch; 3]) -> Result<(RecordBatch, [BooleanArray; 2])> {
        let states = &self.inner[self.key_width()..];
        let name = |side: usize, place: usize| format!("{side} {place}");
        let fields = (0..3).flat_map(|side| {
            states.iter().zip(0..).map(move |(state, place)| state.ty.arrow_field(&name(side, place), true))
        });
        let schema = DFSchema::try_from(arrow::datatypes::Schema::new(Vec::from_iter(fields))).refused()?;
        let columns = sides.iter().flat_map(|side| side.columns()[self.key_width()..].to_vec());
        let all = ipc::batch(schema.inner().clone(), columns.collect(), sides[0].num_rows())?;
        let or_zero = |side, place| coalesce(vec![ident(name(side, place)), lit(0i64)]);
        let sum = |place| or_zero(0, place) + or_zero(1, place) - or_zero(2, place);
        let (mut merged, mut doubts) = (Vec::new(), Vec::new());
        for (place, (_, merge)) in self.groups.states.iter().enumerate() {
            let [old, come, gone] = [0, 1, 2].map(|side| ident(name(side, place)));
            let (both, peak) = (vec![old.clone(), come.clone()], || {
                greatest(vec![old.clone(), or_zero(0, place - 1) + or_zero(1, place - 1)])
            });
            let (value, doubt) = match merge {
                Merge::Add => (sum(place), lit(false)),
                Merge::Least => (least(both), gone.lt_eq(old.clone()).and(come.lt_eq(old).is_not_true())),
                Merge::Greatest => (greatest(both), gone.gt_eq(old.clone()).and(come.gt_eq(old).is_not_true())),
                Merge::Peak => {
                    (peak(), peak().gt(sum(place - 1) * lit(MAX_SHRINKING)).or(peak().gt_eq(lit(f64::INFINITY))))
                }
            };
            merged.push(value);
            doubts.push(doubt);
        }
        let stays = sum(0).gt(lit(0i64)).or(lit(keys.is_empty()));
        let is_stale = disjunction(doubts).unwrap_or(lit(false)).is_true();
        let value = |expr| Formula::new(&self.scope.engine, expr, &schema)?.evaluate(&all);
        let [sound, stale] = [stays.clone().and(!is_stale.clone()), stays.and(is_stale)].map(value);
        let merged = merged.into_iter().map(value).collect::<Result<Vec<_>>>()?;
        let merged = typed(self.inner, &[keys, &merged].concat(), all.num_rows())?;
        Ok((merged, [sound?, stale?].map(|mask| mask.as_boolean().clone())))
    }

    /// A condition that the rows of these groups pass, among others.
    fn narrowing(&self, groups: &RecordBatch) -> Result<Option<Expr>> {
        let among = |(key, values): (&Expr, &ArrayRef)| {
            let values = (0..values.len())
                .map(|row| ScalarValue::try_from_array(values, row))
                .collect::<Planned<HashSet<_>>>()?;
            let (nulls, values): (Vec<_>, Vec<_>) = values.into_iter().partition(ScalarValue::is_null);
            let listed =
                (!values.is_empty()).then(|| key.clone().in_list(values.into_iter().map(lit).collect(), false));
            Ok(disjunction(listed.into_iter().chain(nulls.first().map(|_| key.clone().is_null()))))
        };
        let keys = self.groups.form.keys.iter().zip(groups.columns()).filter(|_| groups.num_rows() <= MAX_LISTED);
        Ok(conjunction(keys.map(among).collect::<Planned<Vec<_>>>().refused()?.into_iter().flatten()))
    }
}

/// The columns as these fields store them.
pub(super) fn typed(fields: &[Field], columns: &[ArrayRef], rows: usize) -> Result<RecordBatch> {
    let columns = fields.iter().zip(columns).map(|(field, values)| Ok((field, convert(values, &field.ty)?)));
    stored_batch(&columns.collect::<Result<Vec<_>>>()?, rows)
}

impl Work<'_> {
    pub(super) async fn follow_groups(&mut self, groups: &Groups) -> Result<()> {
        let (scope, table) = (self.scope, self.table);
        let inner = groups.inner(table);
        let outputs =
            groups.form.outputs.iter().map(|output| Formula::over(&scope.engine, groups.output(output)?, inner));
        let keeper = Keeper {
            scope,
            table,
            groups,
            inner,
            schema: stored_schema(inner),
            outputs: outputs.collect::<Result<_>>()?,
        };
        if let Some(since) = self.since
            && self.follow_changes(&keeper, since).await?
        {
            return Ok(());
        }
        let (mut present, mut all) = (self.present().await?, keeper.read(When::default(), None, None).await?);
        while let Some(groups) = all.try_next().await? {
            self.offer(&mut present, keeper.stored(&groups)?).await?;
        }
        self.end_others(present)
    }

    /// False if the changes touch too many groups, and nothing was done.
    async fn follow_changes(&mut self, keeper: &Keeper<'_>, since: Timestamp) -> Result<bool> {
        let (mut present, source) = (Present::new(self.scope, self.table)?, &keeper.groups.form.scan.table);
        let then = Window { system: Period::at(since), valid: None };
        let [gone, come] = self.scope.open(source).await?.between(then, present.window).await?;
        let Some(come) = keeper.of_versions(When::default(), come).await? else { return Ok(false) };
        let Some(gone) = keeper.of_versions(When::at(since), gone).await? else { return Ok(false) };
        let _memory = self.scope.engine.reserve("a view's changes", 4 * (ipc::weight(&come) + ipc::weight(&gone)))?;

        // For each group, its row among the old ones, those that have come, and those that have gone.
        let mut touched: BTreeMap<RowDigest, [Option<u32>; 3]> = BTreeMap::new();
        for (side, groups) in [(1, &come), (2, &gone)] {
            keeper
                .digests(groups)?
                .into_iter()
                .zip(0..)
                .for_each(|(key, row)| touched.entry(key).or_default()[side] = Some(row));
        }
        let (digests, mut old): (ArrayRef, _) = (Arc::new(BinaryArray::from_iter_values(touched.keys())), Vec::new());
        for found in
            self.scope.open(self.table).await?.find_all(&self.table.fields[0], &digests, present.window).await?
        {
            let mut batches = found.read(present.fields.clone()).await?;
            while let Some(rows) = batches.try_next().await? {
                present.hold(&rows)?;
                old.push(typed(
                    keeper.inner,
                    &rows.columns()[self.table.fields.len() - keeper.inner.len()..],
                    rows.num_rows(),
                )?);
            }
        }
        let old = concat_batches(&keeper.schema, &old)?;
        keeper
            .digests(&old)?
            .into_iter()
            .zip(0..)
            .for_each(|(key, row)| touched.entry(key).or_default()[0] = Some(row));

        let changed = concat_batches(&keeper.schema, [&come, &gone])?;
        let either = UInt32Array::from_iter(
            touched.values().map(|rows| rows[1].or(rows[2].map(|row| come.num_rows() as u32 + row))),
        );
        let keys = changed.columns()[..keeper.key_width()]
            .iter()
            .map(|key| take(key, &either, None))
            .collect::<Result<Vec<_>, _>>()?;
        let aligned = |groups, side: usize| {
            take_record_batch(groups, &UInt32Array::from_iter(touched.values().map(|rows| rows[side])))
        };
        let (merged, [sound, stale]) =
            keeper.merged(&keys, &[aligned(&old, 0)?, aligned(&come, 1)?, aligned(&gone, 2)?])?;
        self.offer(&mut present, keeper.stored(&filter_record_batch(&merged, &sound)?)?).await?;

        let stale = filter_record_batch(&merged, &stale)?;
        if stale.num_rows() > 0 {
            let wanted = HashSet::<_>::from_iter(keeper.digests(&stale)?);
            let mut again = keeper.read(When::default(), None, keeper.narrowing(&stale)?).await?;
            while let Some(groups) = again.try_next().await? {
                let is_wanted = keeper.digests(&groups)?.iter().map(|key| Some(wanted.contains(key))).collect();
                self.offer(&mut present, keeper.stored(&filter_record_batch(&groups, &is_wanted)?)?).await?;
            }
        }
        self.end_others(present).map(|()| true)
    }
}
