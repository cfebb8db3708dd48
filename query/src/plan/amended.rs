//! DataFusion's logical rules, each kept from the steps at which it would go wrong.

use std::sync::Arc;

use datafusion::common::tree_node::Transformed;
use datafusion::common::{NullEquality, Result as Planned, ScalarValue};
use datafusion::logical_expr::utils::conjunction;
use datafusion::logical_expr::{Expr, ExprSchemable, LogicalPlan, Operator, binary_expr, lit, when};
use datafusion::optimizer::{ApplyOrder, OptimizerConfig, OptimizerRule};

type Rewritten = Planned<Transformed<LogicalPlan>>;
pub(super) type Amendment = fn(&dyn OptimizerRule, LogicalPlan, &dyn OptimizerConfig) -> Rewritten;

#[derive(Debug)]
pub(super) struct Amended(pub Arc<dyn OptimizerRule + Send + Sync>, pub Amendment);

impl OptimizerRule for Amended {
    fn name(&self) -> &str {
        self.0.name()
    }

    fn apply_order(&self) -> Option<ApplyOrder> {
        self.0.apply_order()
    }

    fn rewrite(&self, plan: LogicalPlan, config: &dyn OptimizerConfig) -> Rewritten {
        self.1(self.0.as_ref(), plan, config)
    }
}

/// The rule that narrows outer joins would write a condition out through volatile calls, and so through fences.
pub(super) fn outer_joins(rule: &dyn OptimizerRule, plan: LogicalPlan, config: &dyn OptimizerConfig) -> Rewritten {
    if let LogicalPlan::Filter(filter) = &plan {
        let mut step = filter.input.as_ref();
        while let LogicalPlan::Projection(projection) = step {
            if projection.expr.iter().any(Expr::is_volatile) {
                return Ok(Transformed::no(plan));
            }
            step = projection.input.as_ref();
        }
    }
    rule.rewrite(plan, config)
}

/// A condition that reads no column would be pushed below an aggregate that makes a row of no rows.
pub(super) fn filters(rule: &dyn OptimizerRule, plan: LogicalPlan, config: &dyn OptimizerConfig) -> Rewritten {
    let mut step = &plan;
    while let LogicalPlan::Filter(filter) = step {
        step = filter.input.as_ref();
    }
    match step {
        LogicalPlan::Aggregate(total) if matches!(total.group_expr[..], [] | [Expr::GroupingSet(_)]) => {
            Ok(Transformed::no(plan))
        }
        _ => rule.rewrite(plan, config),
    }
}

/// For `IS NOT DISTINCT FROM` a join is marked to match NULLs, and later rules give one join's mark to another's keys.
/// So the test stays a condition, and the join gets plain keys in which a value stands for NULL.
pub(super) fn join_keys(rule: &dyn OptimizerRule, plan: LogicalPlan, config: &dyn OptimizerConfig) -> Rewritten {
    let is_plain = matches!(&plan, LogicalPlan::Join(join) if join.null_equality == NullEquality::NullEqualsNothing);
    let mut keyed = rule.rewrite(plan, config)?;
    if let LogicalPlan::Join(join) = &mut keyed.data
        && is_plain
        && join.null_equality == NullEquality::NullEqualsNull
    {
        join.null_equality = NullEquality::NullEqualsNothing;
        let mut tests = Vec::new();
        for (left, right) in std::mem::take(&mut join.on) {
            let ty = left.get_type(join.left.schema())?;
            if let Some(value) = ScalarValue::new_default(&ty).ok().filter(|value| !value.is_null() && !ty.is_nested())
            {
                let filled = |key: &Expr| when(key.clone().is_null(), lit(value.clone())).otherwise(key.clone());
                join.on.push((filled(&left)?, filled(&right)?));
            }
            tests.push(binary_expr(left, Operator::IsNotDistinctFrom, right));
        }
        join.filter = conjunction(tests.into_iter().chain(join.filter.take()));
    }
    Ok(keyed)
}
