//! Stops DataFusion from making a join of a subquery whose rows that would change.
//!
//! It lifts a condition on the outer row to the top of the subquery, past nearly any step. When planning fails here, the
//! subqueries [run by row](super::subqueries).

use datafusion::common::tree_node::{Transformed, TreeNode, TreeNodeRecursion};
use datafusion::common::{JoinType, Result as Planned, not_impl_err};
use datafusion::logical_expr::utils::split_conjunction;
use datafusion::logical_expr::{Distinct, Expr, LogicalPlan, Operator};
use datafusion::optimizer::{OptimizerConfig, OptimizerRule};

use crate::errors::OTHER_SUBQUERY;

/// What is taken from a step's rows.
#[derive(Clone, Copy, PartialEq)]
enum Read {
    /// Only whether there is one.
    Any,
    /// Each as it is, as a value or by a lateral join. DataFusion then makes up a total's row for a missing match.
    Whole,
    Other,
}

/// Comes before the rules that make those joins.
#[derive(Debug)]
pub(super) struct Correlations;

impl OptimizerRule for Correlations {
    fn name(&self) -> &str {
        "correlations"
    }

    fn rewrite(&self, plan: LogicalPlan, _: &dyn OptimizerConfig) -> Planned<Transformed<LogicalPlan>> {
        check(&plan).map(|_| Transformed::no(plan))
    }
}

fn check(plan: &LogicalPlan) -> Planned<TreeNodeRecursion> {
    let one = |rows: &LogicalPlan, read| match can_lift(rows, read)? {
        true => check(rows),
        false => not_impl_err!("{OTHER_SUBQUERY}"),
    };
    let within = |expr: &Expr| match expr {
        Expr::ScalarSubquery(value) => one(&value.subquery, Read::Whole),
        Expr::Exists(test) => one(&test.subquery.subquery, Read::Any),
        Expr::InSubquery(test) => one(&test.subquery.subquery, Read::Other),
        Expr::SetComparison(test) => one(&test.subquery.subquery, Read::Other),
        _ => Ok(TreeNodeRecursion::Continue),
    };
    plan.apply(|step| match step {
        LogicalPlan::Subquery(lateral) => one(&lateral.subquery, Read::Whole),
        _ => step.apply_expressions(|expr| expr.apply(within)),
    })
}

/// Whether the conditions on the outer row that lie under the step mean the same above it.
fn can_lift(step: &LogicalPlan, read: Read) -> Planned<bool> {
    let mut is_correlated = Vec::new();
    for input in step.inputs() {
        is_correlated.push(input.exists(|step| Ok(step.contains_outer_reference()))?);
    }
    if !is_correlated.contains(&true) {
        return Ok(true);
    }
    let (is_sound, below) = match step {
        LogicalPlan::Projection(_) | LogicalPlan::SubqueryAlias(_) | LogicalPlan::Sort(_) => (true, read),
        LogicalPlan::Filter(_) => (true, Read::Other),
        LogicalPlan::Limit(limit) => (read == Read::Any && limit.skip.is_none(), read),
        LogicalPlan::Distinct(Distinct::All(_)) => (read == Read::Any || is_by_equality(step)?, Read::Other),
        LogicalPlan::Aggregate(aggregate) => match aggregate.group_expr[..] {
            [] => (read == Read::Whole, Read::Other),
            [Expr::GroupingSet(_)] => (false, Read::Other),
            _ => (is_by_equality(step)?, Read::Other),
        },
        LogicalPlan::Join(join) => {
            use JoinType::{Inner, Left, LeftAnti, LeftMark, LeftSemi, Right};
            let is_on_kept_side = matches!(
                (join.join_type, &is_correlated[..]),
                (Inner, _) | (Left | LeftSemi | LeftAnti | LeftMark, [_, false]) | (Right, [false, _])
            );
            (is_on_kept_side, Read::Other)
        }
        _ => (false, Read::Other),
    };
    step.inputs().into_iter().try_fold(is_sound, |is_sound, input| Ok(is_sound && can_lift(input, below)?))
}

/// The fields of such conditions become keys of the groups, so each must have one value for an outer row.
fn is_by_equality(rows: &LogicalPlan) -> Planned<bool> {
    let fixes = |field: &Expr, value: &Expr| {
        let field = if let Expr::Cast(cast) = field { cast.expr.as_ref() } else { field };
        field.try_as_col().is_some() && !value.any_column_refs()
    };
    let is_other = |test: &Expr| match test {
        Expr::BinaryExpr(test) if test.op == Operator::Eq && fixes(&test.left, &test.right) => false,
        Expr::BinaryExpr(test) if test.op == Operator::Eq && fixes(&test.right, &test.left) => false,
        other => other.contains_outer() && other.any_column_refs(),
    };
    let has_other = |step: &LogicalPlan| match step {
        LogicalPlan::Filter(filter) => Ok(split_conjunction(&filter.predicate).into_iter().any(is_other)),
        _ => Ok(false),
    };
    Ok(!rows.exists(has_other)?)
}
