//! Views and `WITH` queries are copied into each place that uses them, so a short text can ask for a huge plan.
//! Subqueries within subqueries make a small plan as costly.

use std::cell::RefCell;
use std::collections::BTreeMap;
use std::ops::ControlFlow;

use datafusion::common::Result as Planned;
use datafusion::common::tree_node::{TreeNode, TreeNodeRecursion};
use datafusion::logical_expr::{Expr, LogicalPlan};
use datafusion::sql::sqlparser::ast::{Query, Select, TableFactor, VisitMut, VisitorMut};
use quire_model::{Result, refuse};

use crate::errors::Refused;
use crate::syntax::{name_of, name_parts};

const MAX_STEPS: usize = 5_000;
const MAX_VISITS: usize = 100_000;

fn check(steps: usize) -> Result<()> {
    if steps > MAX_STEPS {
        refuse!(TooComplex, "with its views and WITH queries written out, the query has more than {MAX_STEPS} steps");
    }
    Ok(())
}

/// Stops counting once it is past the limit.
fn steps_in(plan: &LogicalPlan) -> Result<usize> {
    let mut steps = 0;
    let counted = plan.apply_with_subqueries(|_| {
        steps += 1;
        Ok(if steps > MAX_STEPS { TreeNodeRecursion::Stop } else { TreeNodeRecursion::Continue })
    });
    counted.refused()?;
    Ok(steps)
}

/// DataFusion walks an expression's subquery twice for each walk of the query around it, and makes several subqueries
/// of one under `ANY` or `ALL`. Stops counting once it is past the limit.
fn count_visits(plan: &LogicalPlan, walks: usize, visits: &mut usize) -> Planned<TreeNodeRecursion> {
    plan.apply(|step| {
        *visits += walks;
        if *visits > MAX_VISITS {
            return Ok(TreeNodeRecursion::Stop);
        }
        step.apply_expressions(|expr| {
            expr.apply(|part| match part {
                Expr::ScalarSubquery(rows) => count_visits(&rows.subquery, 2 * walks, visits),
                Expr::Exists(test) => count_visits(&test.subquery.subquery, 2 * walks, visits),
                Expr::InSubquery(test) => count_visits(&test.subquery.subquery, 2 * walks, visits),
                Expr::SetComparison(test) => count_visits(&test.subquery.subquery, 8 * walks, visits),
                _ => Ok(TreeNodeRecursion::Continue),
            })
        })
    })
}

pub(super) fn check_plan(plan: &LogicalPlan) -> Result<()> {
    check(steps_in(plan)?)?;
    if count_visits(plan, 1, &mut 0).refused()? == TreeNodeRecursion::Stop {
        refuse!(TooComplex, "subqueries in expressions are nested too deeply; write some as joins");
    }
    Ok(())
}

/// DataFusion walks the copies while it plans, so the steps that the text alone shows are counted before that.
pub(super) fn check_text(node: &mut impl VisitMut) -> Result<Size> {
    let mut counter = Counter::default();
    if let ControlFlow::Break(steps) = node.visit(&mut counter) {
        check(steps)?;
    }
    Ok(Size(RefCell::new(counter.ended)))
}

/// The steps of a text's outermost queries, and of its `WITH` queries, which are planned even if nothing uses them.
pub(super) struct Size(RefCell<Vec<Steps>>);

impl Size {
    /// Counts every copy of a view, as soon as the planner asks for the first.
    pub fn add_view(&self, path: &[String], plan: &LogicalPlan) -> Result<()> {
        let further = steps_in(plan)?.saturating_sub(1);
        for query in self.0.borrow_mut().iter_mut() {
            query.count += query.tables.remove(path).unwrap_or(0) * further;
            check(query.count)?;
        }
        Ok(())
    }
}

#[derive(Clone, Default)]
struct Steps {
    count: usize,
    /// How often each name is read. It counts as one step until it turns out to be a view.
    tables: BTreeMap<Vec<String>, usize>,
}

#[derive(Default)]
struct Counter {
    /// The queries around the node being visited, the outermost first.
    around: Vec<Counted>,
    ended: Vec<Steps>,
}

struct Counted {
    /// The names that its `WITH` gives. Their queries are visited first, and in order.
    names: Vec<String>,
    /// The steps of those that have been visited.
    named_steps: Vec<Steps>,
    steps: Steps,
}

impl Counter {
    fn add(&mut self, more: Steps) -> ControlFlow<usize> {
        let Some(Counted { steps, .. }) = self.around.last_mut() else {
            self.ended.push(more);
            return ControlFlow::Continue(());
        };
        steps.count += more.count;
        for (path, copies) in more.tables {
            *steps.tables.entry(path).or_default() += copies;
        }
        if steps.count > MAX_STEPS { ControlFlow::Break(steps.count) } else { ControlFlow::Continue(()) }
    }

    fn steps_of(&self, path: &[String]) -> Option<&Steps> {
        let [name] = path else { return None };
        let mut named = self.around.iter().rev().flat_map(|query| query.names.iter().zip(&query.named_steps));
        named.find(|(known, _)| *known == name).map(|(_, steps)| steps)
    }
}

impl VisitorMut for Counter {
    type Break = usize;

    fn pre_visit_query(&mut self, query: &mut Query) -> ControlFlow<usize> {
        let names = query.with.iter().flat_map(|with| &with.cte_tables).map(|named| name_of(&named.alias.name));
        self.around.push(Counted { names: names.collect(), named_steps: Vec::new(), steps: Steps::default() });
        ControlFlow::Continue(())
    }

    fn post_visit_query(&mut self, _: &mut Query) -> ControlFlow<usize> {
        let Some(Counted { steps, named_steps, .. }) = self.around.pop() else { return ControlFlow::Continue(()) };
        self.ended.extend(named_steps);
        if let Some(outer) = self.around.last_mut()
            && outer.named_steps.len() < outer.names.len()
        {
            outer.named_steps.push(steps);
            return ControlFlow::Continue(());
        }
        self.add(steps)
    }

    fn pre_visit_select(&mut self, _: &mut Select) -> ControlFlow<usize> {
        self.add(Steps { count: 1, ..Steps::default() })
    }

    fn pre_visit_table_factor(&mut self, table: &mut TableFactor) -> ControlFlow<usize> {
        let TableFactor::Table { name, .. } = table else { return ControlFlow::Continue(()) };
        let path = name_parts(name);
        let mut steps = match self.steps_of(&path) {
            Some(named) => named.clone(),
            None => Steps { count: 0, tables: BTreeMap::from([(path, 1)]) },
        };
        steps.count += 1;
        self.add(steps)
    }
}
