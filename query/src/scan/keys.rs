//! Finds the keys that a scan's filters pin down.

use datafusion::common::ScalarValue;
use datafusion::logical_expr::{BinaryExpr, Expr, Operator};
use quire_index::Keys;
use quire_model::Field;

use crate::plan::literal_for;
use crate::reads::MAX_FOOTPRINT_KEYS;

/// Every key that can pass all the filters, if they give each key field a few values.
pub(super) fn named_by(filters: &[Expr], key_fields: &[Field]) -> Option<Keys> {
    let choices =
        key_fields.iter().map(|field| filters.iter().filter_map(|filter| values(filter, field)).min_by_key(Vec::len));
    let choices = choices.collect::<Option<Vec<_>>>()?;
    let count = choices.iter().try_fold(1usize, |count, values| count.checked_mul(values.len()));
    let count = count.filter(|count| (1..=MAX_FOOTPRINT_KEYS).contains(count))?;
    let mut stride = 1;
    let columns = choices.iter().map(|values| {
        let column = ScalarValue::iter_to_array((0..count).map(|row| values[row / stride % values.len()].clone()));
        stride *= values.len();
        column.ok()
    });
    Keys::of(&columns.collect::<Option<Vec<_>>>()?).ok()
}

/// The only values of the field that can pass the filter.
fn values<'a>(filter: &'a Expr, field: &Field) -> Option<Vec<&'a ScalarValue>> {
    let is_field = |expr: &Expr| matches!(expr, Expr::Column(column) if column.name == field.name);
    let value = |expr: &'a Expr| literal_for(field, expr);
    match filter {
        Expr::BinaryExpr(BinaryExpr { left, op: Operator::Eq, right }) if is_field(left) => Some(vec![value(right)?]),
        Expr::BinaryExpr(BinaryExpr { left, op: Operator::Eq, right }) if is_field(right) => Some(vec![value(left)?]),
        Expr::BinaryExpr(BinaryExpr { left, op: Operator::And, right }) => {
            values(left, field).or_else(|| values(right, field))
        }
        Expr::BinaryExpr(BinaryExpr { left, op: Operator::Or, right }) => {
            let mut either = values(left, field)?;
            either.extend(values(right, field)?);
            Some(either)
        }
        Expr::InList(within) if !within.negated && is_field(&within.expr) => within.list.iter().map(value).collect(),
        _ => None,
    }
}
