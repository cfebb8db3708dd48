//! The plans that can be kept up incrementally, in a form that leaves out how they were written.

use std::collections::HashSet;

use datafusion::common::Result as Planned;
use datafusion::common::tree_node::TreeNode;
use datafusion::logical_expr::expr::AggregateFunction;
use datafusion::logical_expr::utils::{conjunction, split_conjunction_owned};
use datafusion::logical_expr::{Expr, LogicalPlan, LogicalPlanBuilder, ident};

use crate::plan::has_subquery;
use crate::scan::TableScan;
use crate::search::{Call, substituted};
use crate::when::When;

/// One table's rows that pass some filters, and perhaps their groups.
#[derive(Clone)]
pub(crate) struct Form {
    pub scan: TableScan,
    /// These three are over the table's fields.
    pub filters: Vec<Expr>,
    pub keys: Vec<Expr>,
    /// `None` if it has no groups.
    pub calls: Option<Vec<AggregateFunction>>,
    /// Over the table's fields, or else over [`Form::key_name`] and [`Form::call_name`].
    pub outputs: Vec<Expr>,
    /// Whether it leaves out an `ORDER BY`.
    pub is_sorted: bool,
}

impl Form {
    pub fn key_name(place: usize) -> String {
        format!("\u{1f}key {place}")
    }

    pub fn call_name(place: usize) -> String {
        format!("\u{1f}call {place}")
    }

    /// `None` also if the plan reads its table at other times than these.
    pub fn of(plan: &LogicalPlan, when: When) -> Option<Self> {
        Self::of_step(plan, when).filter(Self::is_by_version)
    }

    fn of_step(plan: &LogicalPlan, when: When) -> Option<Self> {
        let [input] = plan.inputs()[..] else {
            let scan = TableScan::of_plan(plan).filter(|scan| scan.when == when && scan.table.keeps_history())?;
            let outputs = plan.schema().fields().iter().map(|field| ident(field.name())).collect();
            return Some(Self { scan, filters: Vec::new(), keys: Vec::new(), calls: None, outputs, is_sorted: false });
        };
        let below = Self::of_step(input, when)?;
        let flat = |expr: &Expr| {
            substituted(expr.clone().unalias_nested().data, input, |place| below.outputs.get(place).cloned())
        };
        match plan {
            LogicalPlan::SubqueryAlias(_) => Some(below),
            LogicalPlan::Sort(sort) if sort.fetch.is_none() => Some(Self { is_sorted: true, ..below }),
            LogicalPlan::Projection(step) => {
                Some(Self { outputs: step.expr.iter().map(flat).collect::<Option<_>>()?, ..below })
            }
            LogicalPlan::Filter(step) if below.calls.is_none() => Some(Self {
                filters: [below.filters.clone(), split_conjunction_owned(flat(&step.predicate)?)].concat(),
                ..below
            }),
            LogicalPlan::Aggregate(step) if below.calls.is_none() => {
                let key = |key: &Expr| flat(key).filter(|key| !matches!(key, Expr::GroupingSet(_)));
                let call =
                    |call: &Expr| if let Expr::AggregateFunction(call) = flat(call)? { Some(call) } else { None };
                let keys = step.group_expr.iter().map(key).collect::<Option<Vec<_>>>()?;
                let calls = step.aggr_expr.iter().map(call).collect::<Option<Vec<_>>>()?;
                let outputs = (0..keys.len()).map(Self::key_name).chain((0..calls.len()).map(Self::call_name));
                Some(Self {
                    outputs: outputs.map(ident).collect(),
                    keys,
                    calls: Some(calls),
                    is_sorted: false,
                    ..below
                })
            }
            _ => None,
        }
    }

    /// Whether what each version adds depends on that version alone, and never changes.
    fn is_by_version(&self) -> bool {
        let calls = Vec::from_iter(self.calls.iter().flatten().cloned().map(Expr::AggregateFunction));
        let is_search =
            |part: &Expr| Ok(Call::in_expr(part).is_some() || matches!(part, Expr::OuterReferenceColumn(..)));
        [&self.filters, &self.keys, &calls, &self.outputs].into_iter().flatten().all(|expr| {
            !has_subquery(expr)
                && !expr.is_volatile()
                && !expr.exists(is_search).unwrap_or(true)
                && !expr.column_refs().iter().any(|column| self.scan.changes_later(&column.name))
        })
    }

    pub fn has_rows_of(&self, other: &Self) -> bool {
        let [ours, theirs] = [self, other].map(|form| HashSet::<_>::from_iter(&form.filters));
        self.scan.table.id == other.scan.table.id && ours == theirs
    }

    /// The rows of another scan of its table that pass its filters.
    pub fn filtered(&self, scan: TableScan) -> Planned<LogicalPlanBuilder> {
        conjunction(self.filters.clone()).into_iter().try_fold(scan.into_plan()?, LogicalPlanBuilder::filter)
    }
}
