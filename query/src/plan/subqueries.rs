//! Runs the subqueries that DataFusion cannot turn into joins: once for each distinct value of what they read from
//! the query around them.

use std::collections::HashMap;
use std::hash::{Hash, Hasher};
use std::sync::Arc;

use arrow::array::{Array, ArrayRef, AsArray, Scalar, new_empty_array};
use arrow::compute::kernels::cmp::eq;
use arrow::compute::{cast, concat};
use arrow::datatypes::{DataType, FieldRef};
use async_trait::async_trait;
use datafusion::common::tree_node::{Transformed, TreeNode, TreeNodeRecursion};
use datafusion::common::utils::SingleRowListArrayBuilder;
use datafusion::common::{Column, DFSchema, Result as Planned, ScalarValue};
use datafusion::logical_expr::async_udf::{AsyncScalarUDF, AsyncScalarUDFImpl};
use datafusion::logical_expr::expr_rewriter::NamePreserver;
use datafusion::logical_expr::type_coercion::binary::comparison_coercion;
use datafusion::logical_expr::utils::merge_schema;
use datafusion::logical_expr::{
    Case, ColumnarValue, Expr, ExprSchemable, LogicalPlan, LogicalPlanBuilder, Projection, ReturnFieldArgs,
    ScalarFunctionArgs, ScalarUDFImpl, Signature, Subquery, Volatility, lit, not,
};
use futures::TryStreamExt;
use futures::future::BoxFuture;
use parking_lot::Mutex;
use quire_model::{Result, error, refuse};

use super::kernels::ARRAY_OF;
use crate::errors::{OTHER_SUBQUERY, Refused, carried};
use crate::output::DISTINCT_MARK;
use crate::{Reservation, Scope};

/// Past this, the results that are kept for reuse are let go.
const KEPT_BYTES: usize = 16 << 20;

#[derive(Clone, Copy, PartialEq, Eq)]
enum Wanted {
    Value,
    Any,
    List,
    /// Whether the last argument is among its values.
    Member,
}

/// Takes whether a row needs it, and then the values of `outer`.
struct ByRow {
    name: String,
    scope: Scope,
    plan: LogicalPlan,
    outer: Vec<Column>,
    wanted: Wanted,
    /// Whether two rows with the same values can share a result.
    is_kept: bool,
    returns: FieldRef,
    signature: Signature,
    kept: Mutex<(HashMap<Vec<ScalarValue>, ArrayRef>, Reservation)>,
}

/// `None` if the plan has no subquery that could need it.
pub(crate) fn by_row(scope: &Scope, plan: &LogicalPlan) -> Planned<Option<LogicalPlan>> {
    let changed = plan.clone().transform_up(|step| in_step(scope, step))?;
    Ok(changed.transformed.then_some(changed.data))
}

fn subquery_in(expr: &mut Expr) -> Option<&mut Subquery> {
    match expr {
        Expr::ScalarSubquery(subquery) => Some(subquery),
        Expr::Exists(test) => Some(&mut test.subquery),
        Expr::InSubquery(test) => Some(&mut test.subquery),
        Expr::SetComparison(test) => Some(&mut test.subquery),
        _ => None,
    }
}

/// Offers `bind` each reference that leads out of the plan, and past the `inner` queries that lie around it.
fn bound(
    plan: LogicalPlan,
    inner: &[&DFSchema],
    bind: &mut dyn FnMut(&Column) -> Option<Expr>,
) -> Planned<LogicalPlan> {
    let step = |step: LogicalPlan| {
        // A lateral one that now reads nothing of the query around it.
        if let LogicalPlan::Subquery(lateral) = &step
            && lateral.subquery.all_out_ref_exprs().is_empty()
        {
            return Ok(Transformed::yes((*lateral.subquery).clone()));
        }
        let (schema, names) = (merge_schema(&step.inputs()), NamePreserver::new(&step));
        step.map_expressions(|whole| {
            let name = names.save(&whole);
            let part = |mut expr: Expr| {
                if let Some(subquery) = subquery_in(&mut expr) {
                    subquery.subquery =
                        bound((*subquery.subquery).clone(), &[inner, &[&schema]].concat(), bind)?.into();
                    subquery.outer_ref_columns = subquery.subquery.all_out_ref_exprs();
                }
                Ok(Transformed::yes(match &expr {
                    Expr::OuterReferenceColumn(_, column) if !inner.iter().any(|inner| inner.has_column(column)) => {
                        bind(column).unwrap_or(expr)
                    }
                    _ => expr,
                }))
            };
            Ok(whole.transform_up(part)?.update_data(|expr| name.restore(expr)))
        })
    };
    Ok(plan.transform_up(step)?.data)
}

/// Gives one step's inputs a column for each of its subqueries.
struct Lifter<'a> {
    scope: &'a Scope,
    inputs: Vec<LogicalPlan>,
    is_filter: bool,
}

fn in_step(scope: &Scope, step: LogicalPlan) -> Planned<Transformed<LogicalPlan>> {
    if !step.expressions().iter().any(super::has_subquery) {
        return Ok(Transformed::no(step));
    }
    let (inputs, is_filter) = (step.inputs().into_iter().cloned().collect(), matches!(step, LogicalPlan::Filter(_)));
    let (mut lifter, names) = (Lifter { scope, inputs, is_filter }, NamePreserver::new(&step));
    let outputs = step.schema().columns();
    let lifted = step.map_expressions(|expr| {
        let name = names.save(&expr);
        Ok(lifter.lift(expr, &lit(true))?.update_data(|expr| name.restore(expr)))
    })?;
    let mut inputs = lifter.inputs.into_iter();
    let step = lifted.data.map_children(|old| Ok(Transformed::yes(inputs.next().unwrap_or(old))))?.data;
    let step = match step.recompute_schema()? {
        step if step.schema().fields().len() == outputs.len() => step,
        step => {
            LogicalPlan::Projection(Projection::try_new(outputs.into_iter().map(Expr::Column).collect(), step.into())?)
        }
    };
    Ok(Transformed::new_transformed(step, lifted.transformed))
}

impl Lifter<'_> {
    /// Only the rows for which `is_needed` holds come to this expression.
    fn lift(&mut self, expr: Expr, is_needed: &Expr) -> Planned<Transformed<Expr>> {
        match expr {
            Expr::Case(case) if super::has_subquery(&Expr::Case(case.clone())) => {
                self.in_branches(case, is_needed.clone()).map(Transformed::yes)
            }
            Expr::ScalarFunction(mut call)
                if call.name() == "coalesce" && call.args.iter().any(super::has_subquery) =>
            {
                let mut is_left = is_needed.clone();
                for value in &mut call.args {
                    *value = self.lift(std::mem::take(value), &is_left)?.data;
                    is_left = also(&is_left, value.clone().is_null())?;
                }
                Ok(Transformed::yes(Expr::ScalarFunction(call)))
            }
            Expr::ScalarFunction(ref call)
                if let (true, [Expr::ScalarSubquery(rows)]) = (call.name() == ARRAY_OF.name, &call.args[..]) =>
            {
                self.column(rows, Wanted::List, is_needed, None)?.ok_or_else(spans_join).map(Transformed::yes)
            }
            other => {
                let Transformed { data: mut expr, transformed, .. } =
                    other.map_children(|child| self.lift(child, is_needed))?;
                let negated = |column: Expr, is_negated| if is_negated { not(column) } else { column };
                let column = match &expr {
                    Expr::ScalarSubquery(rows) => self.column(rows, Wanted::Value, is_needed, None)?,
                    Expr::Exists(test) => {
                        self.column(&test.subquery, Wanted::Any, is_needed, None)?.map(|is| negated(is, test.negated))
                    }
                    Expr::InSubquery(test) => self
                        .column(&test.subquery, Wanted::Member, is_needed, Some(&test.expr))?
                        .map(|is| negated(is, test.negated)),
                    _ => None,
                };
                if let (None, Some(subquery)) = (&column, subquery_in(&mut expr))
                    && let Some(inner) = by_row(self.scope, &subquery.subquery)?
                {
                    subquery.subquery = inner.into();
                    return Ok(Transformed::yes(expr));
                }
                Ok(column.map_or(Transformed::new(expr, transformed, TreeNodeRecursion::Continue), Transformed::yes))
            }
        }
    }

    fn in_branches(&mut self, mut case: Case, mut is_left: Expr) -> Planned<Expr> {
        case.expr = case.expr.map(|value| self.lift(*value, &is_left).map(|value| value.data.into())).transpose()?;
        for (when, then) in &mut case.when_then_expr {
            **when = self.lift(std::mem::take(when), &is_left)?.data;
            let holds = case.expr.iter().fold((**when).clone(), |when, value| (**value).clone().eq(when));
            **then = self.lift(std::mem::take(then), &also(&is_left, holds.clone().is_true())?)?.data;
            is_left = also(&is_left, holds.is_not_true())?;
        }
        case.else_expr =
            case.else_expr.map(|rest| self.lift(*rest, &is_left).map(|rest| rest.data.into())).transpose()?;
        Ok(Expr::Case(case))
    }

    /// `None` if the subquery is left to DataFusion.
    fn column(
        &mut self,
        rows: &Subquery,
        wanted: Wanted,
        is_needed: &Expr,
        value: Option<&Expr>,
    ) -> Planned<Option<Expr>> {
        let mut outer = Vec::new();
        let plan = bound((*rows.subquery).clone(), &[], &mut |column| {
            outer.extend((!outer.contains(column)).then(|| column.clone()));
            None
        })?;
        if outer.is_empty() && wanted != Wanted::List && (wanted == Wanted::Value || self.is_filter) {
            return Ok(None);
        }
        let mut given = Vec::from_iter([is_needed.clone()].into_iter().chain(outer.iter().cloned().map(Expr::Column)));
        given.extend(value.cloned());
        let has_all = |input: &&mut LogicalPlan| {
            given.iter().flat_map(Expr::column_refs).all(|column| input.schema().has_column(column))
        };
        let Some(input) = self.inputs.iter_mut().find(has_all) else { return Ok(None) };
        let first = || plan.schema().field(0).as_ref().clone();
        let returns = match wanted {
            Wanted::Value => first(),
            Wanted::List => {
                arrow::datatypes::Field::new("", DataType::new_list(first().data_type().clone(), true), true)
            }
            Wanted::Any | Wanted::Member => lit(true).to_field(input.schema())?.1.as_ref().clone(),
        };
        let most = match wanted {
            Wanted::Any => Some(1),
            Wanted::Value => Some(2),
            Wanted::List | Wanted::Member => None,
        };
        let name = format!("subquery{DISTINCT_MARK}{}", self.scope.notes.next_subquery());
        let function = ByRow {
            is_kept: outer.is_empty() || !is_volatile(&plan)?,
            plan: most.map_or(Ok(plan.clone()), |most| LogicalPlanBuilder::from(plan).limit(0, Some(most))?.build())?,
            returns: returns.with_name(&name).with_nullable(true).into(),
            // As volatile, it stays where it is put, and is neither folded nor pushed into a scan.
            signature: Signature::variadic_any(Volatility::Volatile),
            kept: (HashMap::new(), self.scope.engine.reserve("a subquery", 0).map_err(carried)?).into(),
            scope: self.scope.clone(),
            name: name.clone(),
            outer,
            wanted,
        };
        let call = AsyncScalarUDF::new(Arc::new(function)).into_scalar_udf().call(given).alias(&name);
        let columns = input.schema().columns().into_iter().map(Expr::Column).chain([call]).collect();
        *input = LogicalPlan::Projection(Projection::try_new(columns, Arc::new(input.clone()))?);
        Ok(Some(Expr::Column(Column::from_name(name))))
    }
}

/// A condition that may not be the same when it is worked out again rules out no row.
fn also(is_needed: &Expr, condition: Expr) -> Planned<Expr> {
    let condition = if condition.is_volatile() { lit(true) } else { condition };
    datafusion::logical_expr::when(is_needed.clone(), condition).otherwise(lit(false))
}

fn is_volatile(plan: &LogicalPlan) -> Planned<bool> {
    let search = |step: &LogicalPlan| match step.expressions().iter().any(Expr::is_volatile) {
        true => Ok(TreeNodeRecursion::Stop),
        false => Ok(TreeNodeRecursion::Continue),
    };
    Ok(plan.apply_with_subqueries(search)? == TreeNodeRecursion::Stop)
}

fn spans_join() -> datafusion::error::DataFusionError {
    carried(error!(NotSupported, "ARRAY(query) cannot stand here; put it among the outputs of a query"))
}

impl ByRow {
    /// Its first column, for these values of the outer query.
    async fn values(&self, outer: Vec<ScalarValue>) -> Result<ArrayRef> {
        if let Some(known) = self.kept.lock().0.get(&outer) {
            return Ok(known.clone());
        }
        let value = &mut |column: &Column| Some(lit(outer[self.outer.iter().position(|own| own == column)?].clone()));
        let plan = bound(self.plan.clone(), &[], value).refused()?;
        let running: BoxFuture<_> = Box::pin(super::run(&self.scope, &plan));
        let (mut batches, ty) = (running.await?.batches, plan.schema().field(0).data_type());
        let (mut pieces, memory) = (vec![new_empty_array(ty)], self.scope.engine.reserve("a subquery", 0)?);
        while let Some(batch) = batches.try_next().await? {
            memory.try_grow(batch.column(0).get_array_memory_size()).refused()?;
            pieces.push(cast(batch.column(0), ty)?);
        }
        let values = concat(&Vec::from_iter(pieces.iter().map(AsRef::as_ref)))?;
        if !self.is_kept {
            return Ok(values);
        }
        let (kept, memory) = &mut *self.kept.lock();
        if memory.size() > KEPT_BYTES {
            kept.clear();
            memory.free();
        }
        memory.try_grow(values.get_array_memory_size() + ScalarValue::size_of_vec(&outer)).refused()?;
        kept.insert(outer, values.clone());
        Ok(values)
    }

    async fn for_row(&self, given: &[ArrayRef], row: usize) -> Result<ScalarValue> {
        let null = || ScalarValue::try_from(self.returns.data_type()).refused();
        if !given[0].as_boolean().value(row) {
            return null();
        }
        let outer = given[1..=self.outer.len()].iter().map(|column| ScalarValue::try_from_array(column, row));
        let values = self.values(outer.collect::<Planned<_>>().refused()?).await?;
        match (self.wanted, values.len()) {
            (Wanted::Value, 0) => null(),
            (Wanted::Value, 1) => ScalarValue::try_from_array(&values, 0).refused(),
            (Wanted::Value, _) => refuse!(Cardinality, "a subquery that is used as a value gave more than one row"),
            (Wanted::Any, rows) => Ok((rows > 0).into()),
            (Wanted::List, _) => Ok(SingleRowListArrayBuilder::new(values).build_list_scalar()),
            (Wanted::Member, _) => {
                let value = given[given.len() - 1].slice(row, 1);
                let shared = comparison_coercion(value.data_type(), values.data_type());
                let shared = shared.ok_or_else(|| error!(UnknownFunction, "IN cannot compare these two types"))?;
                let equal = eq(&cast(&values, &shared)?, &Scalar::new(cast(&value, &shared)?))?;
                Ok(ScalarValue::Boolean(
                    (equal.true_count() > 0 || equal.null_count() == 0).then(|| equal.true_count() > 0),
                ))
            }
        }
    }
}

#[async_trait]
impl AsyncScalarUDFImpl for ByRow {
    async fn invoke_async_with_args(&self, call: ScalarFunctionArgs) -> Planned<ColumnarValue> {
        let given =
            call.args.iter().map(|argument| argument.to_array(call.number_rows)).collect::<Planned<Vec<_>>>()?;
        let mut values = Vec::with_capacity(call.number_rows);
        for row in 0..call.number_rows {
            values.push(self.for_row(&given, row).await.map_err(carried)?);
            tokio::task::coop::consume_budget().await;
        }
        let none = values.is_empty().then(|| new_empty_array(self.returns.data_type()));
        none.map_or_else(|| ScalarValue::iter_to_array(values), Ok).map(ColumnarValue::Array)
    }
}

impl ScalarUDFImpl for ByRow {
    fn name(&self) -> &str {
        &self.name
    }

    fn signature(&self) -> &Signature {
        &self.signature
    }

    fn return_type(&self, _: &[DataType]) -> Planned<DataType> {
        Ok(self.returns.data_type().clone())
    }

    fn return_field_from_args(&self, _: ReturnFieldArgs) -> Planned<FieldRef> {
        Ok(self.returns.clone())
    }

    fn invoke_with_args(&self, _: ScalarFunctionArgs) -> Planned<ColumnarValue> {
        Err(carried(error!(NotSupported, "{OTHER_SUBQUERY}")))
    }
}

impl std::fmt::Debug for ByRow {
    fn fmt(&self, f: &mut std::fmt::Formatter<'_>) -> std::fmt::Result {
        f.write_str(&self.name)
    }
}

impl PartialEq for ByRow {
    fn eq(&self, other: &Self) -> bool {
        self.name == other.name
    }
}

impl Eq for ByRow {}

impl Hash for ByRow {
    fn hash<H: Hasher>(&self, state: &mut H) {
        self.name.hash(state);
    }
}
