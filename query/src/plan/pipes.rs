//! The steps of a pipe that DataFusion does not plan, or names in its own way. `DROP` is respelt earlier, on tokens.

use datafusion::common::JoinType;
use datafusion::sql::sqlparser::ast::{
    Assignment, AssignmentTarget, Expr, ExprWithAlias, ExprWithAliasAndOrderBy, PipeOperator, ReplaceSelectElement,
    ReplaceSelectItem, SelectItem, Value, WildcardAdditionalOptions,
};
use quire_model::names::shown;
use quire_model::{Result, refuse};

use super::output_names::name_items;
use super::rewrite::respell_wildcard;
use super::using;
use crate::output::DISTINCT_MARK;
use crate::syntax::{identifier, name_parts};

/// No other step of the statement has this `number`.
pub(super) fn respell(step: &mut PipeOperator, number: usize) -> Result<()> {
    match step {
        PipeOperator::Set { assignments } => {
            let mut exprs = vec![replacing(std::mem::take(assignments))?];
            outputs(&mut exprs, number)?;
            *step = PipeOperator::Select { exprs };
        }
        PipeOperator::Select { exprs } => outputs(exprs, number)?,
        PipeOperator::Extend { exprs } => {
            // The new outputs stand beside all the old ones.
            exprs.push(SelectItem::Wildcard(Default::default()));
            outputs(exprs, number)?;
            exprs.pop();
        }
        PipeOperator::Aggregate { full_table_exprs, group_by_expr } => {
            aggregate(group_by_expr, full_table_exprs, number)?
        }
        PipeOperator::Rename { .. } => {
            refuse!(NotSupported, "|> RENAME is not supported; write |> EXTEND old AS new |> DROP old")
        }
        _ => {}
    }
    Ok(())
}

/// `|> JOIN` passes on both sides' columns for a field in `USING`, and a later step might take the one that is NULL.
pub(super) fn check_merges(steps: &[PipeOperator]) -> Result<()> {
    let mut is_starred = false;
    for step in steps.iter().rev() {
        match step {
            PipeOperator::Select { exprs } => is_starred = using::has_wildcard(exprs),
            PipeOperator::Aggregate { .. } => is_starred = false,
            PipeOperator::Join(join) if using::merges(&join.join_operator) => {
                let is_left = using::kind_of(&join.join_operator) == JoinType::Left;
                if using::may_lack_left(&join.join_operator) || (is_left && is_starred) {
                    refuse!(NotSupported, "this outer |> JOIN takes ON; for USING, write the join in FROM");
                }
            }
            _ => {}
        }
    }
    Ok(())
}

/// Names a step's outputs as those of a `SELECT`, with each name folded.
fn outputs(items: &mut [SelectItem], number: usize) -> Result<()> {
    name_items(items, |_| false);
    for item in items {
        // An output at the same place in an earlier step may have the same mark.
        if let SelectItem::ExprWithAlias { alias, .. } = item
            && alias.value.contains(DISTINCT_MARK)
        {
            alias.value = format!("{}{DISTINCT_MARK}{number}", alias.value);
        }
        respell_wildcard(item)?;
    }
    Ok(())
}

fn aggregate(keys: &mut [ExprWithAliasAndOrderBy], calls: &mut [ExprWithAliasAndOrderBy], number: usize) -> Result<()> {
    if keys.iter().chain(calls.iter()).any(|output| output.order_by.asc.is_some()) {
        refuse!(NotSupported, "|> AGGREGATE takes no ASC or DESC; follow it with |> ORDER BY");
    }
    if keys.iter().any(|key| matches!(&key.expr.expr, Expr::Value(key) if matches!(key.value, Value::Number(..)))) {
        refuse!(NotSupported, "|> AGGREGATE does not group by position; name the field");
    }
    let mut items = Vec::from_iter(keys.iter().chain(calls.iter()).map(|output| match output.expr.clone() {
        ExprWithAlias { expr, alias: Some(alias) } => SelectItem::ExprWithAlias { expr, alias },
        ExprWithAlias { expr, alias: None } => SelectItem::UnnamedExpr(expr),
    }));
    outputs(&mut items, number)?;
    for (output, item) in keys.iter_mut().chain(calls).zip(items) {
        if let SelectItem::ExprWithAlias { alias, .. } = item {
            output.expr.alias = Some(alias);
        }
    }
    Ok(())
}

/// `* REPLACE (value AS field, …)`.
fn replacing(assignments: Vec<Assignment>) -> Result<SelectItem> {
    let mut items = Vec::new();
    for Assignment { target, value } in assignments {
        let path = match &target {
            AssignmentTarget::ColumnName(name) => name_parts(name),
            AssignmentTarget::Tuple(_) => Vec::new(),
        };
        let [name] = path.as_slice() else {
            refuse!(Syntax, "syntax error: |> SET takes a field's name alone, not {}", shown(&target.to_string()))
        };
        items.push(Box::new(ReplaceSelectElement { expr: value, column_name: identifier(name), as_keyword: true }));
    }
    let opt_replace = Some(ReplaceSelectItem { items });
    Ok(SelectItem::Wildcard(WildcardAdditionalOptions { opt_replace, ..Default::default() }))
}
