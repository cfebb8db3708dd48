//! Follows an expression down a plan to the one table that it reads, and changes that table's scan.

use std::sync::Arc;

use datafusion::common::tree_node::{Transformed, TreeNode, TreeNodeRecursion};
use datafusion::common::{Column, Result as Planned};
use datafusion::datasource::provider_as_source;
use datafusion::logical_expr::{Distinct, Expr, JoinType, LogicalPlan, LogicalPlanBuilder, Projection};

use crate::scan::TableScan;

/// Outputs that are built on each other can double an expression at each step.
const MAX_NODES: usize = 2_000;

pub(crate) struct Origin {
    /// Over the scan's own columns.
    pub expr: Expr,
    pub scan: TableScan,
    /// Which input leads on, at each step.
    route: Vec<usize>,
    /// Whether taking a row out of the scan takes out the rows that come of it, and changes nothing else.
    pub is_row_by_row: bool,
    /// Whether each row still comes of one row of the scan.
    pub keeps_rows: bool,
    /// The conditions on the way, each with the plan that it is over. `None` if a join may drop rows too.
    pub filters: Option<Vec<(Expr, Arc<LogicalPlan>)>>,
}

/// The expression with each column of `plan` as what `made_of` gives for its place.
pub(crate) fn substituted(expr: Expr, plan: &LogicalPlan, made_of: impl Fn(usize) -> Option<Expr>) -> Option<Expr> {
    let (mut is_whole, mut nodes) = (true, 0);
    let step = |expr| {
        let Expr::Column(column) = &expr else { return Ok(Transformed::no(expr)) };
        let made = plan.schema().maybe_index_of_column(column).and_then(&made_of).filter(|_| nodes < MAX_NODES);
        let _ = made.iter().try_for_each(|made| {
            let count = |_: &Expr| {
                nodes += 1;
                Ok(TreeNodeRecursion::Continue)
            };
            made.apply(count).map(drop)
        });
        is_whole &= made.is_some();
        Ok(Transformed::yes(made.map_or(expr, |made| made.unalias_nested().data)))
    };
    expr.transform_up(step).ok().filter(|_| is_whole).map(|done| done.data)
}

impl Origin {
    /// `expr` is over the plan's outputs.
    pub fn of(mut plan: &LogicalPlan, mut expr: Expr) -> Option<Self> {
        let (mut route, mut is_row_by_row, mut keeps_rows, mut filters) = (Vec::new(), true, true, Some(Vec::new()));
        while let inputs @ [_, ..] = plan.inputs().as_slice() {
            let has_all =
                |input: &&LogicalPlan| expr.column_refs().iter().all(|column| input.schema().has_column(column));
            let mut next = 0;
            match plan {
                LogicalPlan::Projection(step) => expr = substituted(expr, plan, |place| step.expr.get(place).cloned())?,
                LogicalPlan::SubqueryAlias(step) => {
                    expr =
                        substituted(expr, plan, |place| Some(Expr::from(step.input.schema().qualified_field(place))))?
                }
                LogicalPlan::Aggregate(step)
                    if !step.group_expr.iter().any(|key| matches!(key, Expr::GroupingSet(_))) =>
                {
                    expr = substituted(expr, plan, |place| step.group_expr.get(place).cloned())?;
                    keeps_rows = false;
                }
                LogicalPlan::Filter(step) => {
                    filters.iter_mut().for_each(|filters| filters.push((step.predicate.clone(), step.input.clone())))
                }
                LogicalPlan::Sort(step) => is_row_by_row &= step.fetch.is_none(),
                LogicalPlan::Limit(_) | LogicalPlan::Window(_) if has_all(&inputs[0]) => {
                    (is_row_by_row, filters) = (false, None)
                }
                LogicalPlan::Distinct(Distinct::All(_)) => keeps_rows = false,
                LogicalPlan::Join(join) => {
                    (next, filters) = (inputs.iter().position(has_all)?, None);
                    is_row_by_row &= matches!(
                        (join.join_type, next),
                        (JoinType::Inner, _) | (JoinType::Left, 0) | (JoinType::Right, 1)
                    );
                }
                _ => return None,
            }
            route.push(next);
            plan = inputs[next];
        }
        let scan = TableScan::of_plan(plan).filter(|_| expr.any_column_refs())?;
        Some(Self { expr, scan, route, is_row_by_row: is_row_by_row && keeps_rows, keeps_rows, filters })
    }

    pub fn is_with(&self, other: &Self) -> bool {
        self.route == other.route
    }

    /// The plan with its scan changed, and the same outputs.
    pub fn with_scan(&self, plan: LogicalPlan, change: impl FnOnce(&mut TableScan)) -> Planned<LogicalPlan> {
        let swap = |mut leaf: LogicalPlan| {
            if let (Some(mut scan), LogicalPlan::TableScan(node)) = (TableScan::of_plan(&leaf), &mut leaf) {
                change(&mut scan);
                node.source = provider_as_source(Arc::new(scan));
            }
            Ok(leaf)
        };
        along(plan, &self.route, swap, &Ok)
    }

    /// The plan with one more output: the id of the version that each row comes of.
    pub fn with_versions(&self, plan: LogicalPlan) -> Planned<(LogicalPlan, Expr)> {
        let (scan, name) = self.scan.with_versions(&self.route);
        let column = |plan: &LogicalPlan| {
            plan.schema().qualified_field_with_unqualified_name(&name).map(|field| Expr::Column(Column::from(field)))
        };
        let swap = |leaf| match leaf {
            LogicalPlan::TableScan(node) => {
                LogicalPlanBuilder::scan(node.table_name, provider_as_source(Arc::new(scan)), None)?.build()
            }
            other => Ok(other),
        };
        let pass_on = |step| match step {
            LogicalPlan::Projection(Projection { mut expr, input, .. }) => {
                expr.push(column(&input)?);
                Projection::try_new(expr, input).map(LogicalPlan::Projection)
            }
            other => LogicalPlan::recompute_schema(other),
        };
        let plan = along(plan, &self.route, swap, &pass_on)?;
        column(&plan).map(|column| (plan, column))
    }
}

fn along(
    plan: LogicalPlan,
    route: &[usize],
    at_end: impl FnOnce(LogicalPlan) -> Planned<LogicalPlan>,
    after: &dyn Fn(LogicalPlan) -> Planned<LogicalPlan>,
) -> Planned<LogicalPlan> {
    let Some((next, rest)) = route.split_first() else { return at_end(plan) };
    let (mut at_end, mut places) = (Some(at_end), 0..);
    let step = |input| match at_end.take_if(|_| places.next() == Some(*next)) {
        Some(at_end) => along(input, rest, at_end, after).map(Transformed::yes),
        None => Ok(Transformed::no(input)),
    };
    after(plan.map_children(step)?.data)
}
