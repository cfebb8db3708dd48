//! Names a query's outputs as PostgreSQL does, where two may have the same name.

use std::collections::{BTreeSet, HashSet};

use datafusion::sql::sqlparser::ast::{Expr, GroupByExpr, OrderByKind, Query, SelectItem, SetExpr};

use crate::output::{DISTINCT_MARK, shown_name};
use crate::syntax::{identifier, name_of, name_parts};

pub(super) fn name_outputs(query: &mut Query) {
    let mut keys = match query.order_by.as_ref().map(|order| &order.kind) {
        Some(OrderByKind::Expressions(keys)) => Vec::from_iter(keys.iter().map(|key| key.expr.clone())),
        _ => Vec::new(),
    };
    keys.retain(|key| !matches!(key, Expr::Identifier(_) | Expr::CompoundIdentifier(_)));
    let renamed = name_body(&mut query.body, &super::rewrite::fields_mentioned(&mut keys));
    // `ORDER BY count` means the output that a user sees under that name.
    if let Some(OrderByKind::Expressions(keys)) = query.order_by.as_mut().map(|order| &mut order.kind) {
        keys.iter_mut().for_each(|key| refer(&mut key.expr, &renamed));
    }
}

fn refer(expr: &mut Expr, renamed: &[String]) {
    if let Expr::Identifier(name) = expr
        && let Some(marked) = renamed.iter().find(|marked| shown_name(marked) == name_of(name))
    {
        *name = identifier(marked);
    }
}

/// Returns the marked names of those outputs that come first under their shown name.
fn name_body(body: &mut SetExpr, in_order: &BTreeSet<String>) -> Vec<String> {
    match body {
        SetExpr::Select(select) => {
            let is_grouped = !matches!(&select.group_by, GroupByExpr::Expressions(keys, _) if keys.is_empty());
            name_items(&mut select.projection, |name| is_grouped || select.having.is_some() || in_order.contains(name))
        }
        SetExpr::SetOperation { left, right, .. } => {
            name_body(right, &BTreeSet::new());
            name_body(left, &BTreeSet::new())
        }
        _ => Vec::new(),
    }
}

/// `is_needed` says whether a later clause may read the field of a name.
pub(crate) fn name_items(items: &mut [SelectItem], is_needed: impl Fn(&str) -> bool) -> Vec<String> {
    let has_wildcard =
        items.iter().any(|item| matches!(item, SelectItem::Wildcard(_) | SelectItem::QualifiedWildcard(..)));
    let (mut taken, mut renamed) = (HashSet::new(), Vec::new());
    for (place, item) in items.iter_mut().enumerate() {
        let (expr, name, may_clash) = match item {
            SelectItem::ExprWithAlias { expr, alias } => (expr, name_of(alias), false),
            SelectItem::UnnamedExpr(expr @ (Expr::Identifier(_) | Expr::CompoundIdentifier(_))) => {
                let name = implied_name(expr);
                if (!has_wildcard || quire_model::Field::is_hidden(&name)) && taken.insert(name.clone()) {
                    continue;
                }
                (expr, name, true)
            }
            SelectItem::UnnamedExpr(expr) => {
                // A cast takes its field's name, and must not hide that field from a GROUP BY or an ORDER BY.
                let (name, is_cast) = (implied_name(expr), !matches!(expr, Expr::Function(_)));
                let may_clash = has_wildcard || (is_cast && is_needed(&name));
                (expr, name, may_clash)
            }
            _ => continue,
        };
        let is_first = taken.insert(name.clone());
        let name = if is_first && !may_clash { name } else { format!("{name}{DISTINCT_MARK}{place}") };
        renamed.extend((is_first && may_clash && !has_wildcard).then(|| name.clone()));
        let expr = std::mem::replace(expr, Expr::Identifier(identifier("")));
        *item = SelectItem::ExprWithAlias { expr, alias: identifier(&name) };
    }
    renamed
}

fn implied_name(expr: &Expr) -> String {
    let word = match expr {
        Expr::Identifier(name) => return name_of(name),
        Expr::CompoundIdentifier(path) => return path.last().map(name_of).unwrap_or_default(),
        Expr::Function(function) => {
            let name = name_parts(&function.name).pop().unwrap_or_default();
            return name.rsplit("::").next().unwrap_or_default().into();
        }
        Expr::Nested(inner) | Expr::Cast { expr: inner, .. } => return implied_name(inner),
        Expr::Case { .. } => "case",
        Expr::Exists { .. } => "exists",
        Expr::Array(_) => "array",
        Expr::Extract { .. } => "extract",
        Expr::Substring { .. } => "substring",
        Expr::Position { .. } => "position",
        Expr::Trim { .. } => "btrim",
        Expr::Ceil { .. } => "ceil",
        Expr::Floor { .. } => "floor",
        Expr::Interval(_) => "interval",
        _ => "?column?",
    };
    word.into()
}
