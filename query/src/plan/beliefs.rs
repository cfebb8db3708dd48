//! Keeps DataFusion from carrying what it knows of a step's input to rows of which that is false.
//!
//! It believes that a constant stays one where an outer join or a grouping set puts NULL in its place, that grouping sets
//! keep their input's order, that a join keeps a union's arms apart, and that a hash join's rows with equal keys of order
//! come in its build side's order. It then leaves out sorts, and ends groups and windows too early. So such rows pass
//! through fences, of which nothing is known.

use std::sync::Arc;

use datafusion::common::tree_node::{Transformed, TreeNode};
use datafusion::common::{JoinType, Result as Planned};
use datafusion::config::ConfigOptions;
use datafusion::physical_expr::expressions::{Column, lit};
use datafusion::physical_expr::{AcrossPartitions, ScalarFunctionExpr};
use datafusion::physical_optimizer::PhysicalOptimizerRule;
use datafusion::physical_plan::aggregates::AggregateExec;
use datafusion::physical_plan::joins::{HashJoinExec, NestedLoopJoinExec};
use datafusion::physical_plan::projection::ProjectionExec;
use datafusion::physical_plan::union::UnionExec;
use datafusion::physical_plan::{
    ChildrenPropertiesMode, ExecutionPlan, ExecutionPlanProperties, PhysicalExpr, ReplaceChildrenOptions,
};

use super::fences::fence;

type Step = Arc<dyn ExecutionPlan>;

/// Comes after the sides of joins are chosen, and before sorts are placed.
#[derive(Debug)]
pub(super) struct FalseBeliefs;

impl PhysicalOptimizerRule for FalseBeliefs {
    fn optimize(&self, plan: Step, options: &ConfigOptions) -> Planned<Step> {
        let fence_inputs = |step: Step| {
            let doubts = doubts(&step)?;
            if !doubts.contains(&true) {
                return Ok(Transformed::no(step));
            }
            let inputs = step.children().into_iter().cloned().zip(doubts);
            let inputs = inputs.map(|(input, is_doubted)| if is_doubted { fenced(input, options) } else { Ok(input) });
            let inputs = inputs.collect::<Planned<_>>()?;
            step.replace_children(inputs, ReplaceChildrenOptions::new(ChildrenPropertiesMode::Recompute))
                .map(Transformed::yes)
        };
        Ok(plan.transform_up(fence_inputs)?.data)
    }

    fn name(&self) -> &str {
        "false_beliefs"
    }

    fn schema_check(&self) -> bool {
        true
    }
}

/// For each input, whether what is known of it may mislead this step or a later one.
fn doubts(step: &Step) -> Planned<Vec<bool>> {
    let (kind, left, right, has_false_order) = if let Some(join) = step.downcast_ref::<HashJoinExec>() {
        let has_false_order =
            matches!(join.join_type(), JoinType::Inner | JoinType::Right) && may_be_sorted(join.left())?;
        (*join.join_type(), join.left(), join.right(), has_false_order)
    } else if let Some(join) = step.downcast_ref::<NestedLoopJoinExec>() {
        (*join.join_type(), join.left(), join.right(), false)
    } else if step.is::<UnionExec>() {
        return Ok(step.children().into_iter().map(has_equal_columns).collect());
    } else {
        let makes_sets = |input: &AggregateExec| input.group_expr().has_grouping_set();
        return Ok(step.children().into_iter().map(|input| input.downcast_ref().is_some_and(makes_sets)).collect());
    };
    Ok(vec![
        has_false_order
            || has_tag(left)
            || (matches!(kind, JoinType::Right | JoinType::Full) && is_false_of_nulls(left)),
        has_tag(right) || (matches!(kind, JoinType::Left | JoinType::Full) && is_false_of_nulls(right)),
    ])
}

/// A constant that differs between partitions, as between a union's arms. A join may mix the partitions.
fn has_tag(rows: &Step) -> bool {
    let constants = rows.equivalence_properties().constants();
    constants.iter().any(|constant| constant.across_partitions == AcrossPartitions::Heterogeneous)
}

/// Such an arm is sorted by one of the two, and its union is then not known to be sorted by both.
fn has_equal_columns(rows: &Step) -> bool {
    let mut classes = rows.equivalence_properties().eq_group().iter();
    classes.any(|class| class.iter().filter(|member| member.is::<Column>()).count() > 1)
}

/// Sorts that a window or an aggregate needs are still to come.
fn may_be_sorted(rows: &Step) -> Planned<bool> {
    rows.exists(|step| {
        Ok(step.output_ordering().is_some() || step.required_input_ordering().iter().any(Option::is_some))
    })
}

/// Only that one column equals another still holds in a row of NULLs.
fn is_false_of_nulls(rows: &Step) -> bool {
    let known = rows.equivalence_properties().eq_group();
    let mut members = known.iter().flat_map(|class| class.iter());
    members.any(|member| !member.is::<Column>() || known.is_expr_constant(member).is_some())
}

/// Any call of constants is taken for a constant, so each fence also takes one that has no argument. Calls of equal
/// columns are taken for equal, so it takes its place too.
fn fenced(rows: Step, options: &ConfigOptions) -> Planned<Step> {
    let (schema, fence, options) = (rows.schema(), Arc::new(fence()), Arc::new(options.clone()));
    let call = |arguments| {
        let call = ScalarFunctionExpr::try_new(fence.clone(), arguments, &schema, options.clone());
        call.map(|call| Arc::new(call) as Arc<dyn PhysicalExpr>)
    };
    let columns = schema.fields().iter().enumerate().map(|(place, field)| {
        let column = Arc::new(Column::new(field.name(), place));
        Ok((call(vec![column, call(Vec::new())?, lit(place as u64)])?, field.name().clone()))
    });
    Ok(Arc::new(ProjectionExec::try_new(columns.collect::<Planned<Vec<_>>>()?, rows)?))
}
