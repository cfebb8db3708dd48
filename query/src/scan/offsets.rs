//! Finds the range of a topic's offsets that a scan's filters leave.

use std::ops::Range;

use datafusion::common::ScalarValue;
use datafusion::logical_expr::{BinaryExpr, Expr, Operator};
use quire_model::{Field, Table};

/// Every offset that can pass all the filters is within it. `None` if they do not bound the offsets.
pub(super) fn passing(table: &Table, filters: &[Expr]) -> Option<Range<u64>> {
    table.topic?;
    filters.iter().filter_map(of_filter).reduce(shared)
}

fn shared(a: Range<u64>, b: Range<u64>) -> Range<u64> {
    a.start.max(b.start)..a.end.min(b.end)
}

fn around(a: Range<u64>, b: Range<u64>) -> Range<u64> {
    a.start.min(b.start)..a.end.max(b.end)
}

fn of_filter(filter: &Expr) -> Option<Range<u64>> {
    match filter {
        Expr::BinaryExpr(BinaryExpr { left, op: Operator::And, right }) => {
            [left, right].into_iter().filter_map(|side| of_filter(side)).reduce(shared)
        }
        Expr::BinaryExpr(BinaryExpr { left, op: Operator::Or, right }) => {
            Some(around(of_filter(left)?, of_filter(right)?))
        }
        Expr::BinaryExpr(BinaryExpr { left, op, right }) => {
            compared(left, *op, right).or_else(|| compared(right, op.swap()?, left))
        }
        Expr::InList(within) if !within.negated => {
            let each = within.list.iter().map(|value| compared(&within.expr, Operator::Eq, value));
            each.collect::<Option<Vec<_>>>()?.into_iter().reduce(around)
        }
        _ => None,
    }
}

fn compared(field: &Expr, op: Operator, value: &Expr) -> Option<Range<u64>> {
    let (Field::OFFSET, ScalarValue::Int64(Some(value))) = (field.try_as_col()?.name.as_str(), value.as_literal()?)
    else {
        return None;
    };
    // No offset is below 1, so 0 stands for every lower value.
    let value = u64::try_from(*value).unwrap_or(0);
    match op {
        Operator::Eq => Some(value..value + 1),
        Operator::Gt => Some(value + 1..u64::MAX),
        Operator::GtEq => Some(value..u64::MAX),
        Operator::Lt => Some(0..value),
        Operator::LtEq => Some(0..value + 1),
        _ => None,
    }
}
