//! Turns a scan's filters into look-ups in value indexes. A look-up may find more rows than pass, and never fewer.

use std::collections::BTreeSet;

use datafusion::common::ScalarValue;
use datafusion::logical_expr::{BinaryExpr, Expr, Operator};
use quire_index::value_index::{self, NULL, Span};
use quire_model::{Field, Table};
use quire_store::Lookup;

use crate::plan::literal_for;

/// The look-up for all of these filters, and the names of the indexes that it uses.
pub(super) fn of(table: &Table, filters: &[&Expr]) -> Option<(Lookup, BTreeSet<String>)> {
    let (lookup, mut names) =
        (all(filters.iter().filter_map(|filter| of_filter(table, filter)).collect())?, BTreeSet::new());
    let mut waiting = vec![&lookup];
    while let Some(next) = waiting.pop() {
        match next {
            Lookup::All(members) | Lookup::Any(members) => waiting.extend(members),
            Lookup::Within(field, _) => names.extend(table.index_on(field.id, "").map(|index| index.name.clone())),
        }
    }
    Some((lookup, names))
}

/// The two ends of a range come as two filters, and each alone may take in half of the rows.
fn all(members: Vec<Lookup>) -> Option<Lookup> {
    let mut merged: Vec<Lookup> = Vec::new();
    for member in members {
        let is_alike = |earlier: &&mut Lookup| matches!((&**earlier, &member), (Lookup::Within(a, _), Lookup::Within(b, few)) if a.id == b.id && few.len() <= 2);
        match (merged.iter_mut().find(is_alike), member) {
            (Some(Lookup::Within(_, spans)), Lookup::Within(_, others)) => {
                let pairs = spans.iter().flat_map(|span| others.iter().map(move |other| (span, other)));
                let shared = pairs.map(|([a, b], [c, d])| [a.max(c).clone(), b.min(d).clone()]);
                *spans = shared.filter(|[low, high]| low <= high).collect();
            }
            (_, member) => merged.push(member),
        }
    }
    if merged.len() > 1 { Some(Lookup::All(merged)) } else { merged.pop() }
}

fn of_filter(table: &Table, filter: &Expr) -> Option<Lookup> {
    use Operator::{And, Eq, Gt, GtEq, Lt, LtEq, Or};
    let field =
        |expr: &Expr| table.find(&expr.try_as_col()?.name).filter(|field| table.index_on(field.id, "").is_some());
    match filter {
        Expr::BinaryExpr(BinaryExpr { left, op: And, right }) => {
            all([left, right].into_iter().filter_map(|side| of_filter(table, side)).collect())
        }
        Expr::BinaryExpr(BinaryExpr { left, op: Or, right }) => {
            Some(Lookup::Any(vec![of_filter(table, left)?, of_filter(table, right)?]))
        }
        Expr::BinaryExpr(BinaryExpr { left, op: op @ (Eq | Lt | LtEq | Gt | GtEq), right }) => {
            let (name, op, value) =
                if left.as_literal().is_some() { (right, op.swap()?, left) } else { (left, *op, right) };
            let field = field(name)?;
            if op == Eq {
                return among(field, std::slice::from_ref(value));
            }
            let bound = literal_for(field, value).filter(|value| !value.is_null())?.to_array().ok()?;
            Some(Lookup::Within(field.clone(), value_index::spans_from(&bound, matches!(op, Lt | LtEq)).ok()?))
        }
        Expr::InList(within) if !within.negated => among(field(&within.expr)?, &within.list),
        Expr::IsNull(inner) => Some(Lookup::Within(field(inner)?.clone(), vec![[NULL.into(), NULL.into()]])),
        Expr::Column(_) => among(field(filter)?, &[datafusion::logical_expr::lit(true)]),
        Expr::Not(inner) => among(field(inner)?, &[datafusion::logical_expr::lit(false)]),
        _ => None,
    }
}

fn among(field: &Field, values: &[Expr]) -> Option<Lookup> {
    let values = ScalarValue::iter_to_array(
        values.iter().map(|value| literal_for(field, value).cloned()).collect::<Option<Vec<_>>>()?,
    )
    .ok()?;
    let mut spans = BTreeSet::<Span>::new();
    value_index::each_key(&values, |_, key| spans.extend((key != NULL).then(|| [key.into(), key.into()]))).ok()?;
    Some(Lookup::Within(field.clone(), spans.into_iter().collect()))
}
