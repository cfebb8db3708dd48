//! Hides from DataFusion's rules which columns it believes to determine others.
//!
//! It takes any key of an aggregate's input to determine all of the output, and a key to stay one after `unnest`. Its
//! rules then drop keys of sorts and groups that are needed.

use std::sync::Arc;

use datafusion::common::tree_node::{Transformed, TreeNode, TreeNodeRecursion};
use datafusion::common::{FunctionalDependencies, Result as Planned};
use datafusion::logical_expr::{Distinct, LogicalPlan};
use datafusion::optimizer::{OptimizerConfig, OptimizerRule};

/// Comes just before each rule that reads them, since the other rules work them out anew.
#[derive(Debug)]
pub(super) struct NoDependencies;

impl OptimizerRule for NoDependencies {
    fn name(&self) -> &str {
        "no_dependencies"
    }

    fn rewrite(&self, plan: LogicalPlan, _: &dyn OptimizerConfig) -> Planned<Transformed<LogicalPlan>> {
        let look =
            |step: &LogicalPlan| Ok(if has_any(step) { TreeNodeRecursion::Stop } else { TreeNodeRecursion::Continue });
        match plan.apply_with_subqueries(look)? {
            TreeNodeRecursion::Stop => without(plan),
            _ => Ok(Transformed::no(plan)),
        }
    }
}

fn has_any(step: &LogicalPlan) -> bool {
    !step.schema().functional_dependencies().is_empty()
}

/// A correlated subquery keeps them until it is a join, since they may be what shows it to have one row.
fn without(plan: LogicalPlan) -> Planned<Transformed<LogicalPlan>> {
    plan.transform_up(|step| {
        let mut step = step.map_uncorrelated_subqueries(without)?;
        if !has_any(&step.data) {
            return Ok(step);
        }
        let schema = match &mut step.data {
            LogicalPlan::Projection(own) => &mut own.schema,
            LogicalPlan::Aggregate(own) => &mut own.schema,
            LogicalPlan::Window(own) => &mut own.schema,
            LogicalPlan::Join(own) => &mut own.schema,
            LogicalPlan::Union(own) => &mut own.schema,
            LogicalPlan::SubqueryAlias(own) => &mut own.schema,
            LogicalPlan::Unnest(own) => &mut own.schema,
            LogicalPlan::Distinct(Distinct::On(own)) => &mut own.schema,
            LogicalPlan::EmptyRelation(own) => &mut own.schema,
            _ => return Ok(step),
        };
        *schema = Arc::new(schema.as_ref().clone().with_functional_dependencies(FunctionalDependencies::empty())?);
        Ok(Transformed::yes(step.data))
    })
}
