//! DataFusion's logical optimizer, with Quire's own rules in their places.

use std::sync::Arc;

use datafusion::optimizer::eliminate_outer_join::EliminateOuterJoin;
use datafusion::optimizer::optimize_projections::OptimizeProjections;
use datafusion::optimizer::{Optimizer, OptimizerRule};

use super::fences::{Fences, OuterJoins};
use super::repeats::RepeatedSteps;

pub(crate) fn optimizer_rules() -> Vec<Arc<dyn OptimizerRule + Send + Sync>> {
    let mut rules: Vec<Arc<dyn OptimizerRule + Send + Sync>> = Vec::new();
    for rule in Optimizer::new().rules {
        // Expressions have been simplified by then, and no condition has been written out.
        if rule.name() == EliminateOuterJoin::new().name() {
            rules.push(Arc::new(Fences));
            rules.push(Arc::new(OuterJoins(rule)));
            continue;
        }
        if rule.name() == OptimizeProjections::new().name() {
            rules.push(Arc::new(RepeatedSteps));
        }
        rules.push(rule);
    }
    rules
}
