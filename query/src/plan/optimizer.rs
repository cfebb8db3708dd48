//! DataFusion's logical and physical optimizers, with Quire's own rules in their places.

use std::sync::Arc;

use datafusion::optimizer::eliminate_outer_join::EliminateOuterJoin;
use datafusion::optimizer::optimize_projections::OptimizeProjections;
use datafusion::optimizer::{Optimizer, OptimizerRule};
use datafusion::physical_optimizer::PhysicalOptimizerRule;
use datafusion::physical_optimizer::filter_pushdown::FilterPushdown;
use datafusion::physical_optimizer::join_selection::JoinSelection;
use datafusion::physical_optimizer::optimizer::PhysicalOptimizer;

use super::beliefs::FalseBeliefs;
use super::fences::{Fences, OuterJoins};
use super::repeats::RepeatedSteps;
use super::yielding::YieldingJoins;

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

pub(crate) fn physical_rules() -> Vec<Arc<dyn PhysicalOptimizerRule + Send + Sync>> {
    let mut rules = PhysicalOptimizer::new().rules;
    // They find columns by name, and so take one table's for another's. No scan would take their filters.
    let pushdowns = [FilterPushdown::new(), FilterPushdown::new_post_optimization()];
    rules.retain(|rule| pushdowns.iter().all(|pushdown| pushdown.name() != rule.name()));
    let sides_chosen = rules.iter().take_while(|rule| rule.name() != JoinSelection::new().name()).count() + 1;
    rules.insert(sides_chosen, Arc::new(FalseBeliefs));
    rules.push(Arc::new(YieldingJoins));
    rules
}
