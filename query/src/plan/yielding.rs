//! Lets a query be stopped, and others run, between the batches of a join.
//!
//! DataFusion yields only where rows are read, and a join can make any number of batches from one that was read.

use std::sync::Arc;

use datafusion::common::Result as Planned;
use datafusion::common::tree_node::{Transformed, TreeNode};
use datafusion::config::ConfigOptions;
use datafusion::physical_optimizer::PhysicalOptimizerRule;
use datafusion::physical_plan::ExecutionPlan;
use datafusion::physical_plan::coop::CooperativeExec;

#[derive(Debug)]
pub(super) struct YieldingJoins;

impl PhysicalOptimizerRule for YieldingJoins {
    fn optimize(&self, plan: Arc<dyn ExecutionPlan>, _: &ConfigOptions) -> Planned<Arc<dyn ExecutionPlan>> {
        let wrap = |step: Arc<dyn ExecutionPlan>| match step.children().len() {
            2 => Ok(Transformed::yes(Arc::new(CooperativeExec::new(step)) as _)),
            _ => Ok(Transformed::no(step)),
        };
        Ok(plan.transform_up(wrap)?.data)
    }

    fn name(&self) -> &str {
        "yielding_joins"
    }

    fn schema_check(&self) -> bool {
        true
    }
}
