//! Arithmetic and comparison of dates, times and intervals, as PostgreSQL's.

use arrow::datatypes::DataType;
use datafusion::common::{DFSchema, ScalarValue};
use datafusion::logical_expr::expr::ScalarFunction;
use datafusion::logical_expr::{Expr, Operator, binary_expr, cast, lit};
use quire_model::Type;
use quire_model::convert::text::MICROS_PER_DAY;

use super::expressions::{folded, is_untyped, type_of};
use super::functions::Cast;
use super::kernels::{IN_DAYS, INTERVAL, LENGTH};

pub(super) fn is_span(data_type: &DataType) -> bool {
    matches!(data_type, DataType::Interval(_) | DataType::Duration(_))
}

fn replace(value: &mut Expr, change: impl FnOnce(Expr) -> Expr) {
    *value = change(std::mem::take(value));
}

/// Turns intervals, and text beside them, into their lengths. Arrow would compare months first, then days.
pub(super) fn measure(values: &mut [&mut Expr], schema: &DFSchema) {
    if values.iter().any(|value| is_span(&type_of(value, schema))) {
        for value in values {
            if is_untyped(value) || matches!(type_of(value, schema), DataType::Interval(_)) {
                replace(value, |span| LENGTH.of([cast(span, INTERVAL)]));
            }
        }
    }
}

/// Compares dates with constant midnights as dates, so that the field needs no cast and its statistics count.
pub(super) fn keep_dates(values: &mut [&mut Expr], schema: &DFSchema) {
    if values.iter().any(|value| type_of(value, schema) == DataType::Date32) {
        for value in values.iter_mut().filter(|value| matches!(type_of(value, schema), DataType::Timestamp(..))) {
            if let Ok(Expr::Literal(ScalarValue::TimestampMicrosecond(Some(micros), _), _)) =
                folded(value.clone(), schema)
                && micros % MICROS_PER_DAY == 0
            {
                **value = lit(ScalarValue::Date32(Some((micros / MICROS_PER_DAY) as i32)));
            }
        }
    }
}

/// Adds or subtracts. A date moved by an interval is a timestamp, and every result lies in the years 1 to 9999.
pub(super) fn sum(mut left: Expr, operator: Operator, mut right: Expr, schema: &DFSchema) -> Expr {
    if is_span(&type_of(&left, schema)) != is_span(&type_of(&right, schema)) {
        for date in [&mut left, &mut right].into_iter().filter(|value| type_of(value, schema) == DataType::Date32) {
            replace(date, |date| Cast::of(date, Type::Timestamp));
        }
    }
    let moved = binary_expr(left, operator, right);
    match type_of(&moved, schema) {
        DataType::Date32 => Cast::of(moved, Type::Date),
        DataType::Timestamp(_, None) => Cast::of(moved, Type::Timestamp),
        DataType::Timestamp(..) => Cast::of(moved, Type::Timestamptz),
        _ => moved,
    }
}

pub(super) fn function(mut call: ScalarFunction, schema: &DFSchema) -> Expr {
    match (call.func.name(), call.args.as_mut_slice()) {
        // DataFusion would take a date to nanoseconds, which end in 2262.
        ("date_trunc", [_, date]) if type_of(date, schema) == DataType::Date32 => {
            replace(date, |date| Cast::of(date, Type::Timestamp));
        }
        ("to_timestamp", [seconds]) if type_of(seconds, schema).is_numeric() => {
            let micros = Cast::of(Cast::of(std::mem::take(seconds), Type::Float) * lit(1e6), Type::Int);
            return Cast::of(cast(micros, Type::Timestamptz.arrow()), Type::Timestamptz);
        }
        ("date_part", [part, time]) => {
            if matches!(type_of(time, schema), DataType::Duration(_)) {
                replace(time, |length| IN_DAYS.of([length]));
            }
            let unit = part.as_literal().and_then(|unit| unit.try_as_str()?).unwrap_or_default().to_lowercase();
            let micros = match unit.trim_end_matches('s') {
                "second" => 1e6,
                "millisecond" => 1e3,
                _ => return Expr::ScalarFunction(call),
            };
            *part = lit("microsecond");
            return Cast::of(Expr::ScalarFunction(call), Type::Float) / lit(micros);
        }
        _ => {}
    }
    Expr::ScalarFunction(call)
}
