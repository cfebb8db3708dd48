//! Makes `sum` of ints fail rather than wrap, and `avg` of ints and decimals lose no digit in its sum.
//!
//! Each is computed from sums of decimals, by a projection above the aggregate or window.

use std::sync::Arc;

use arrow::datatypes::DataType;
use datafusion::common::{Column, DFSchema, Result as Planned};
use datafusion::functions_aggregate::count::count_udaf;
use datafusion::functions_aggregate::sum::sum_udaf;
use datafusion::logical_expr::{
    Aggregate, AggregateUDF, Expr, LogicalPlan, Operator, Projection, Window, WindowFunctionDefinition, cast, lit, when,
};
use quire_model::Type;

use super::expressions::{binary, type_of};
use super::extremes;
use super::functions::Cast;

/// `input` is the schema that the plan's expressions read.
pub(super) fn conform(mut plan: LogicalPlan, input: &DFSchema) -> Planned<LogicalPlan> {
    if let LogicalPlan::Aggregate(grouped) = &mut plan
        && !grouped.group_expr.is_empty()
    {
        grouped.aggr_expr.iter_mut().for_each(|call| extremes::conform(call, input));
    }
    // DataFusion writes the keys that calls share in one way under a name, and in another without.
    if let LogicalPlan::Window(window) = &mut plan {
        for (call, field) in window.window_expr.iter_mut().rev().zip(window.schema.fields().iter().rev()) {
            *call = std::mem::take(call).unalias().alias(field.name());
        }
    }
    let calls = match &plan {
        LogicalPlan::Aggregate(aggregate) => &aggregate.aggr_expr,
        LogicalPlan::Window(window) => &window.window_expr,
        _ => return Ok(plan),
    };
    let replacements: Vec<_> = calls.iter().map(|call| ingredients(call.clone().unalias(), input)).collect();
    if replacements.iter().all(Option::is_none) {
        return Ok(plan);
    }
    let (shown, first_call) = (plan.schema(), plan.schema().fields().len() - calls.len());
    // DataFusion cannot plan the same window call twice.
    let (mut new_calls, mut made) = (Vec::new(), Vec::new());
    for (place, call) in calls.iter().enumerate().filter(|(place, _)| replacements[*place].is_none()) {
        made.push((call.clone().unalias(), Column::from(shown.qualified_field(first_call + place))));
        new_calls.push(call.clone());
    }
    let mut column_of = |call: Expr, place: usize| {
        if let Some((_, column)) = made.iter().find(|(known, _)| *known == call) {
            return Expr::Column(column.clone());
        }
        let name = format!("{} part {}", shown.field(first_call + place).name(), made.len());
        new_calls.push(call.clone().alias(&name));
        made.push((call, Column::from_name(&name)));
        Expr::Column(Column::from_name(name))
    };
    let replacements =
        Vec::from_iter(replacements.into_iter().enumerate().map(|(place, parts)| {
            parts.map(|parts| Vec::from_iter(parts.into_iter().map(|call| column_of(call, place))))
        }));
    let below = Arc::new(plan.inputs()[0].clone());
    let inner = match &plan {
        LogicalPlan::Aggregate(aggregate) => {
            LogicalPlan::Aggregate(Aggregate::try_new(below, aggregate.group_expr.clone(), new_calls)?)
        }
        _ => LogicalPlan::Window(Window::try_new(new_calls, below)?),
    };
    let mut outputs: Vec<_> = shown.columns().into_iter().map(Expr::Column).collect();
    for (place, parts) in replacements.iter().enumerate() {
        let value = match parts.as_deref() {
            Some([sum]) => Cast::of(sum.clone(), Type::Int),
            Some([sum, count]) if shown.field(first_call + place).data_type().is_floating() => {
                float_mean(sum.clone(), count.clone())?
            }
            Some([sum, count]) => {
                let mean = binary(sum.clone(), Operator::Divide, count.clone(), inner.schema())?;
                when(count.clone().gt(lit(0i64)), mean).end()?
            }
            _ => continue,
        };
        let (qualifier, field) = shown.qualified_field(first_call + place);
        outputs[first_call + place] = value.alias_qualified(qualifier.cloned(), field.name());
    }
    // It is gone once calls of `grouping` are worked out.
    outputs.retain(|output| output.try_as_col().is_none_or(|column| column.name != Aggregate::INTERNAL_GROUPING_ID));
    Projection::try_new(outputs, Arc::new(inner)).map(LogicalPlan::Projection)
}

/// NULL if nothing was counted.
pub(crate) fn float_mean(sum: Expr, count: Expr) -> Planned<Expr> {
    when(count.clone().gt(lit(0i64)), cast(sum, DataType::Float64) / cast(count, DataType::Float64)).end()
}

/// An int as a decimal, whose sums do not wrap.
pub(crate) fn summand(int: Expr) -> Expr {
    cast(int, DataType::Decimal128(20, 0))
}

/// The calls to make in this one's place: a sum, or a sum and a count.
fn ingredients(call: Expr, input: &DFSchema) -> Option<Vec<Expr>> {
    let (name, arguments) = match &call {
        Expr::AggregateFunction(call) => (call.func.name(), &call.params.args),
        Expr::WindowFunction(call) => (call.fun.name(), &call.params.args),
        _ => return None,
    };
    let with = |function: Arc<AggregateUDF>, argument: Expr| {
        let mut changed = call.clone();
        match &mut changed {
            Expr::AggregateFunction(call) => (call.func, call.params.args) = (function, vec![argument]),
            Expr::WindowFunction(call) => {
                (call.fun, call.params.args) = (WindowFunctionDefinition::AggregateUDF(function), vec![argument])
            }
            _ => {}
        }
        changed
    };
    let [argument] = arguments.as_slice() else { return None };
    match (name, type_of(argument, input)) {
        ("sum", int) if int.is_integer() => Some(vec![with(sum_udaf(), summand(argument.clone()))]),
        ("avg", int) if int.is_integer() => {
            Some(vec![with(sum_udaf(), summand(argument.clone())), with(count_udaf(), argument.clone())])
        }
        ("avg", DataType::Decimal128(..)) => {
            Some(vec![with(sum_udaf(), argument.clone()), with(count_udaf(), argument.clone())])
        }
        _ => None,
    }
}
