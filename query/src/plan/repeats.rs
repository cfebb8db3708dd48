//! Keeps both of two steps that are spelt alike, such as `x + 1 AS x` over `x + 1 AS x`.
//!
//! DataFusion drops a projection whose expressions equal those of the one below. So the lower one is given an output
//! that no other has, just before the rule that compares them. That rule then removes it, since nothing reads it.

use std::collections::HashSet;
use std::sync::Arc;

use datafusion::common::tree_node::Transformed;
use datafusion::common::{Column, Result as Planned};
use datafusion::logical_expr::{Expr, LogicalPlan, Projection, lit};
use datafusion::optimizer::{ApplyOrder, OptimizerConfig, OptimizerRule};

#[derive(Debug)]
pub(super) struct RepeatedSteps;

/// Only such a step gives other values when it is applied to its own outputs.
fn replaces_what_it_reads(step: &Projection) -> bool {
    let read: HashSet<&Column> = step.expr.iter().flat_map(Expr::column_refs).collect();
    step.expr.iter().any(|expr| match expr {
        Expr::Alias(alias) => read.contains(&Column::new(alias.relation.clone(), &alias.name)),
        _ => false,
    })
}

impl OptimizerRule for RepeatedSteps {
    fn name(&self) -> &str {
        "repeated_steps"
    }

    fn apply_order(&self) -> Option<ApplyOrder> {
        Some(ApplyOrder::BottomUp)
    }

    fn rewrite(&self, mut plan: LogicalPlan, config: &dyn OptimizerConfig) -> Planned<Transformed<LogicalPlan>> {
        if let LogicalPlan::Projection(upper) = &mut plan
            && let LogicalPlan::Projection(lower) = upper.input.as_ref()
            && replaces_what_it_reads(lower)
        {
            let mut outputs = lower.expr.clone();
            outputs.push(lit(true).alias(config.alias_generator().next("\u{1f}unread")));
            let marked = Projection::try_new(outputs, Arc::clone(&lower.input))?;
            upper.input = Arc::new(LogicalPlan::Projection(marked));
            return Ok(Transformed::yes(plan));
        }
        Ok(Transformed::no(plan))
    }
}
