//! DataFusion's logical and physical optimizers, with Quire's own rules in their places.

use std::sync::Arc;

use datafusion::optimizer::eliminate_duplicated_expr::EliminateDuplicatedExpr;
use datafusion::optimizer::eliminate_join::EliminateJoin;
use datafusion::optimizer::eliminate_outer_join::EliminateOuterJoin;
use datafusion::optimizer::extract_equijoin_predicate::ExtractEquijoinPredicate;
use datafusion::optimizer::optimize_projections::OptimizeProjections;
use datafusion::optimizer::push_down_filter::PushDownFilter;
use datafusion::optimizer::replace_distinct_aggregate::ReplaceDistinctWithAggregate;
use datafusion::optimizer::{Optimizer, OptimizerRule};
use datafusion::physical_optimizer::PhysicalOptimizerRule;
use datafusion::physical_optimizer::filter_pushdown::FilterPushdown;
use datafusion::physical_optimizer::join_selection::JoinSelection;
use datafusion::physical_optimizer::optimizer::PhysicalOptimizer;

use super::amended::{self, Amended, Amendment};
use super::beliefs::FalseBeliefs;
use super::correlations::Correlations;
use super::dependencies::NoDependencies;
use super::fences::Fences;
use super::repeats::RepeatedSteps;
use super::yielding::YieldingJoins;

pub(crate) fn optimizer_rules() -> Vec<Arc<dyn OptimizerRule + Send + Sync>> {
    let mut rules: Vec<Arc<dyn OptimizerRule + Send + Sync>> = vec![Arc::new(Correlations)];
    let amendments: [(&dyn OptimizerRule, Amendment); 3] = [
        (&EliminateOuterJoin::new(), amended::outer_joins),
        (&PushDownFilter::new(), amended::filters),
        (&ExtractEquijoinPredicate::new(), amended::join_keys),
    ];
    let read_dependencies: [&dyn OptimizerRule; 4] = [
        &ReplaceDistinctWithAggregate::new(),
        &EliminateJoin::new(),
        &EliminateDuplicatedExpr::new(),
        &OptimizeProjections::new(),
    ];
    for rule in Optimizer::new().rules {
        // Expressions have been simplified by then, and no condition has been written out.
        if rule.name() == EliminateOuterJoin::new().name() {
            rules.push(Arc::new(Fences));
        }
        if rule.name() == OptimizeProjections::new().name() {
            rules.push(Arc::new(RepeatedSteps));
        }
        if read_dependencies.iter().any(|reader| reader.name() == rule.name()) {
            rules.push(Arc::new(NoDependencies));
        }
        rules.push(match amendments.iter().find(|(faulty, _)| faulty.name() == rule.name()) {
            Some((_, amendment)) => Arc::new(Amended(rule, *amendment)),
            None => rule,
        });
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
