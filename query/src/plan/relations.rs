//! Corrects the steps of a plan in which DataFusion would lose duplicates, NULLs or digits.

use std::sync::Arc;

use arrow::datatypes::{DataType, SchemaRef};
use datafusion::common::tree_node::{Transformed, TreeNode};
use datafusion::common::{Column, Constraint, Constraints, DFSchema, NullEquality, Result as Planned, ScalarValue};
use datafusion::functions_window::row_number::row_number;
use datafusion::logical_expr::expr::{Exists, InSubquery};
use datafusion::logical_expr::{
    BinaryExpr, Expr, ExprFunctionExt, ExprSchemable, Filter, Join, LogicalPlan, LogicalPlanBuilder, Operator,
    RecursiveQuery, Subquery, TableSource, col, lit, not, when,
};
use quire_model::error;
use quire_model::names::shown;

use super::expressions::type_of;
use crate::errors::carried;
use crate::output::DISTINCT_MARK;

/// A table that tells the planner its key, so that `GROUP BY` the key allows its other fields. The optimizer is not
/// told: what it concludes from keys does not hold across every outer join.
pub(super) struct Keyed(Arc<dyn TableSource>, Constraints);

impl Keyed {
    pub fn new(table: Arc<dyn TableSource>, key: Vec<usize>) -> Self {
        Self(table, Constraints::new_unverified(vec![Constraint::PrimaryKey(key)]))
    }
}

impl TableSource for Keyed {
    fn schema(&self) -> SchemaRef {
        self.0.schema()
    }

    fn constraints(&self) -> Option<&Constraints> {
        Some(&self.1)
    }
}

pub(super) fn conform(plan: LogicalPlan) -> Planned<LogicalPlan> {
    match plan {
        LogicalPlan::TableScan(scan) => match scan.source.downcast_ref::<Keyed>() {
            Some(Keyed(table, _)) => LogicalPlanBuilder::scan(scan.table_name, table.clone(), None)?.build(),
            None => Ok(LogicalPlan::TableScan(scan)),
        },
        // Only `EXCEPT` and `INTERSECT` plan such a join, and without `ALL` its left side is distinct.
        LogicalPlan::Join(join)
            if join.null_equality == NullEquality::NullEqualsNull
                && !matches!(*join.left, LogicalPlan::Distinct(_)) =>
        {
            pair_duplicates(join)
        }
        LogicalPlan::Filter(Filter { predicate, input, .. }) => {
            Filter::try_new(condition(predicate, true, input.schema())?, input).map(LogicalPlan::Filter)
        }
        LogicalPlan::RecursiveQuery(query) => check_recursion(&query).map(|()| LogicalPlan::RecursiveQuery(query)),
        other => Ok(other),
    }
}

/// Numbers the copies of each row on both sides, so that one copy cancels or keeps only one.
fn pair_duplicates(join: Join) -> Planned<LogicalPlan> {
    let columns = |plan: &LogicalPlan| plan.schema().columns().into_iter().map(Expr::Column).collect::<Vec<_>>();
    let numbered = |side: &LogicalPlan, name: &str| {
        let name = format!("{DISTINCT_MARK}{name}");
        let number = row_number().partition_by(columns(side)).build()?.alias(&name);
        let plan = LogicalPlanBuilder::from(side.clone()).window([number])?.build()?;
        Planned::<_>::Ok((plan, Expr::Column(Column::from_name(name))))
    };
    let ((left, left_copy), (right, right_copy)) = (numbered(&join.left, "left")?, numbered(&join.right, "right")?);
    let (outputs, on) = (columns(&join.left), join.on.into_iter().chain([(left_copy, right_copy)]).collect());
    let paired = Join { left: left.into(), right: right.into(), on, ..join };
    LogicalPlanBuilder::from(LogicalPlan::Join(paired).recompute_schema()?).project(outputs)?.build()
}

/// DataFusion takes `IN (query)` to be false where it is unknown, except for a field's uncorrelated `NOT IN` that the
/// whole condition requires. That is harmless only for a plain `IN` under `AND` and `OR`.
fn condition(expr: Expr, is_required: bool, schema: &DFSchema) -> Planned<Expr> {
    match expr {
        Expr::BinaryExpr(BinaryExpr { left, op: op @ (Operator::And | Operator::Or), right }) => {
            let side = |side: Box<Expr>| condition(*side, is_required && op == Operator::And, schema).map(Box::new);
            Ok(Expr::BinaryExpr(BinaryExpr::new(side(left)?, op, side(right)?)))
        }
        Expr::InSubquery(ref test) if !test.negated => Ok(expr),
        Expr::InSubquery(ref test)
            if is_required && test.expr.any_column_refs() && test.subquery.outer_ref_columns.is_empty() =>
        {
            Ok(expr)
        }
        other => {
            let exact = other.transform_up(|expr| match expr {
                Expr::InSubquery(test) => three_valued(test, schema).map(Transformed::yes),
                other => Ok(Transformed::no(other)),
            });
            Ok(exact?.data)
        }
    }
}

fn three_valued(test: InSubquery, schema: &DFSchema) -> Planned<Expr> {
    let (rows, negated) = (test.subquery.subquery.clone(), test.negated);
    if !test.expr.nullable(schema)? && !rows.schema().field(0).is_nullable() {
        return Ok(Expr::InSubquery(test));
    }
    let any = |subquery| Expr::Exists(Exists::new(Subquery { subquery, ..test.subquery.clone() }, false));
    let nulls = LogicalPlanBuilder::from(rows.clone()).filter(col(rows.schema().columns().remove(0)).is_null())?;
    let is_unknown = any(nulls.build()?.into()).or(test.expr.clone().is_null().and(any(rows)));
    let found = Expr::InSubquery(InSubquery { negated: false, ..test });
    let within = when(found, lit(true)).when(is_unknown, lit(ScalarValue::Boolean(None))).otherwise(lit(false))?;
    Ok(if negated { not(within) } else { within })
}

/// DataFusion casts each step's rows to the types of the first, whatever that cuts off.
fn check_recursion(query: &RecursiveQuery) -> Planned<()> {
    let LogicalPlan::Projection(step) = query.recursive_term.as_ref() else { return Ok(()) };
    for (output, first) in step.expr.iter().zip(query.static_term.schema().fields()) {
        let Expr::Cast(cast) = output.clone().unalias() else { continue };
        let (from, to) = (type_of(&cast.expr, step.input.schema()), first.data_type());
        if (to.is_integer() && !from.is_integer() || *to == DataType::Date32) && !from.is_null() {
            return Err(carried(error!(
                TypeMismatch,
                "field {} of recursive query {} gets a wider type in later steps; cast it in the first query",
                shown(crate::output::shown_name(first.name())),
                shown(&query.name)
            )));
        }
    }
    Ok(())
}
