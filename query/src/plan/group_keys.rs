//! Keeps DataFusion from grouping by more, or by other things, than `GROUP BY` says.
//!
//! It adds every field that it believes the keys to determine, and believes that of too many. So a mark is planned
//! along with the keys, and of the fields after it only those stay that the query reads and a table's key determines.

use std::collections::HashSet;
use std::sync::Arc;

use datafusion::common::tree_node::{Transformed, TreeNode, TreeNodeRecursion};
use datafusion::common::{Column, Result as Planned};
use datafusion::logical_expr::utils::{conjunction, split_conjunction};
use datafusion::logical_expr::{Aggregate, Expr, GroupingSet, LogicalPlan};
use datafusion::sql::sqlparser::ast::{self, BinaryOperator, GroupByExpr, Select, SelectItem, Value};

use super::spellings::taken;
use crate::errors::{carried, ungrouped};
use crate::syntax::name_of;

const MARK: &str = "\u{1f}end of keys";

pub(super) fn respell(select: &mut Select) {
    let mark = || ast::Expr::value(Value::SingleQuotedString(MARK.into()));
    let binary =
        |left: ast::Expr, op, right: ast::Expr| ast::Expr::BinaryOp { left: left.into(), op, right: right.into() };
    let GroupByExpr::Expressions(keys, _) = &mut select.group_by else {
        // `GROUP BY ALL` has no list to put it in.
        let tests = select.having.take().into_iter();
        select.having =
            Some(tests.fold(ast::Expr::IsNull(mark().into()), |all, one| binary(all, BinaryOperator::And, one)));
        return;
    };
    for item in &mut select.projection {
        // The name of a whole number would be taken for that position.
        if let SelectItem::ExprWithAlias { expr, alias } = item
            && is_whole_number(expr)
            && keys.iter().any(|key| matches!(key, ast::Expr::Identifier(name) if name_of(name) == name_of(alias)))
        {
            *expr = binary(taken(expr), BinaryOperator::Plus, ast::Expr::value(Value::Number("0".into(), false)));
        }
    }
    // Nothing is added to sets that stand alone.
    if !matches!(keys[..], [] | [ast::Expr::Rollup(_) | ast::Expr::Cube(_) | ast::Expr::GroupingSets(_)]) {
        keys.push(mark());
    }
}

fn is_whole_number(expr: &ast::Expr) -> bool {
    match expr {
        ast::Expr::Value(value) => matches!(&value.value, Value::Number(digits, _) if digits.parse::<i64>().is_ok()),
        ast::Expr::Nested(inner) | ast::Expr::UnaryOp { expr: inner, .. } => is_whole_number(inner),
        _ => false,
    }
}

fn is_mark(expr: &Expr) -> bool {
    expr.as_literal().and_then(|value| value.try_as_str()) == Some(Some(MARK))
}

/// Takes the marks out, and leaves the schemas stale. `above` is what the later steps of the same `SELECT` read.
pub(super) fn conform(mut plan: LogicalPlan, above: &HashSet<Column>) -> Planned<Transformed<LogicalPlan>> {
    use LogicalPlan::{Distinct, Filter, Limit, Sort, Window};
    let passes_columns_on = matches!(plan, Filter(_) | Window(_) | Sort(_) | Distinct(_) | Limit(_));
    let mut read = if passes_columns_on { above.clone() } else { HashSet::new() };
    note_reads(&plan, &mut read)?;
    match &mut plan {
        LogicalPlan::Aggregate(aggregate) => trim(aggregate, above)?,
        Filter(having) => {
            if let [Expr::IsNull(mark), tests @ ..] = &split_conjunction(&having.predicate)[..]
                && is_mark(mark)
            {
                let tests = conjunction(tests.iter().map(|test| (*test).clone()));
                if let LogicalPlan::Aggregate(Aggregate { group_expr, input, .. }) = Arc::make_mut(&mut having.input) {
                    group_expr.retain(|key| key.try_as_col().is_none_or(|column| read.contains(column)));
                    let mut added = group_expr.iter().filter_map(Expr::try_as_col).filter(|key| !above.contains(key));
                    added.try_for_each(|column| check_added(input, column))?;
                }
                match tests {
                    Some(tests) => having.predicate = tests,
                    None => return conform(having.input.as_ref().clone(), &read),
                }
            }
        }
        _ => {}
    }
    let plan = plan.map_subqueries(|inner| conform(inner, &HashSet::new()))?.data;
    plan.map_children(|input| conform(input, &read)).map(|plan| Transformed::yes(plan.data))
}

fn note_reads(step: &LogicalPlan, read: &mut HashSet<Column>) -> Planned<()> {
    let mut note = |step: &LogicalPlan, is_inner: bool| {
        step.apply_expressions(|expr| {
            expr.apply(|part| {
                if let (Expr::Column(column), false) | (Expr::OuterReferenceColumn(_, column), true) = (part, is_inner)
                {
                    read.insert(column.clone());
                }
                Ok(TreeNodeRecursion::Continue)
            })
        })
    };
    note(step, false)?;
    step.apply_subqueries(|inner| inner.apply_with_subqueries(|step| note(step, true))).map(drop)
}

fn trim(Aggregate { group_expr, input, .. }: &mut Aggregate, read: &HashSet<Column>) -> Planned<()> {
    let sets = match &mut group_expr[..] {
        [Expr::GroupingSet(GroupingSet::GroupingSets(sets))] => &mut sets[..],
        _ => std::slice::from_mut(group_expr),
    };
    let mut added = Vec::new();
    for set in sets.iter_mut() {
        let Some(end) = set.iter().position(is_mark) else { return Ok(()) };
        added = set.split_off(end);
    }
    // One that some sets name stays out of the others.
    added.retain(|key| key.try_as_col().is_some_and(|column| read.contains(column)));
    added.retain(|key| !sets.iter().any(|set| set.contains(key)));
    added.iter().filter_map(Expr::try_as_col).try_for_each(|column| check_added(input, column))?;
    sets.iter_mut().for_each(|set| set.extend_from_slice(&added));
    Ok(())
}

/// The item of `FROM` that has the column must be free of the steps after which a key may repeat unnoticed.
fn check_added(mut rows: &LogicalPlan, column: &Column) -> Planned<()> {
    while let LogicalPlan::Filter(_) | LogicalPlan::Join(_) = rows
        && let Some(input) = rows.inputs().into_iter().find(|input| input.schema().has_column(column))
    {
        rows = input;
    }
    match rows.exists(|step| Ok(matches!(step, LogicalPlan::Aggregate(_) | LogicalPlan::Unnest(_))))? {
        true => Err(carried(ungrouped(&column.name))),
        false => Ok(()),
    }
}
