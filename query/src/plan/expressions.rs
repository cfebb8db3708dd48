//! Makes expressions behave as PostgreSQL's, before DataFusion settles their types.
//!
//! - A literal takes the type of what it meets: text becomes a date or a uuid, and 0.06 beside a decimal is exact.
//! - A float and a decimal meet as floats, and times meet in microseconds.
//! - Integer arithmetic fails on overflow, and division on zero.

use arrow::array::{Array, AsArray};
use arrow::datatypes::{DataType, TimeUnit};
use datafusion::common::tree_node::{Transformed, TreeNode};
use datafusion::common::{DFSchema, Result as Planned, ScalarValue};
use datafusion::functions_nested::expr_fn::array_has;
use datafusion::logical_expr::expr_rewriter::NamePreserver;
use datafusion::logical_expr::simplify::SimplifyContext;
use datafusion::logical_expr::utils::merge_schema;
use datafusion::logical_expr::{BinaryExpr, Expr, ExprSchemable, LogicalPlan, Operator, binary_expr, lit};
use datafusion::optimizer::simplify_expressions::ExprSimplifier;
use quire_model::convert::{convert, is_text, json, text};
use quire_model::{Type, error};

use super::checked::Checked;
use super::functions::{ANY_VECTOR, Cast, Constant, attribute, exact_decimal};
use super::{aggregates, float_text, kernels, lists, relations, times};
use crate::Scope;
use crate::errors::carried;
use crate::postgres::counts_from_zero;

/// A quotient of decimals gets four more digits than its dividend has after the point; that is first given this many.
const DIVIDEND_SCALE: i8 = 12;

pub(super) fn conform_plan(scope: &Scope, plan: LogicalPlan) -> Planned<LogicalPlan> {
    let plan = super::group_keys::conform(plan, &Default::default())?.data;
    let conformed = plan.transform_up_with_subqueries(|plan| {
        let schema = merge_schema(&plan.inputs());
        let plan = keeping_names(super::using::conform(plan), |expr| conform(scope, expr, &schema))?;
        aggregates::conform(relations::conform(plan.data.recompute_schema()?)?, &schema).map(Transformed::yes)
    });
    Ok(conformed?.data)
}

/// Rewrites the expressions of one step, whose outputs keep their names.
pub(super) fn keeping_names(
    plan: LogicalPlan,
    rewrite: impl Fn(Expr) -> Planned<Transformed<Expr>>,
) -> Planned<Transformed<LogicalPlan>> {
    let names = NamePreserver::new(&plan);
    let named = |expr: Expr| -> Planned<Transformed<Expr>> {
        let name = names.save(&expr);
        Ok(rewrite(expr)?.update_data(|expr| name.restore(expr)))
    };
    // Each member of a grouping set is an output of its own.
    plan.map_expressions(
        |expr| if matches!(expr, Expr::GroupingSet(_)) { expr.map_children(named) } else { named(expr) },
    )
}

/// A written half rounds away from zero, where a float's rounds to even. This comes while the two can be told apart.
fn rounded_as_written(scope: &Scope, mut expr: Expr, schema: &DFSchema) -> Planned<Transformed<Expr>> {
    let is_other = |part: &Expr| Ok(!matches!(part, Expr::Literal(..) | Expr::BinaryExpr(_) | Expr::Negative(_)));
    if let Expr::ScalarFunction(call) = &mut expr
        && let (Some(Cast { to: Type::Int, .. }), [value]) = (call.func.inner().downcast_ref(), &mut call.args[..])
        && !value.exists(is_other)?
        && let number @ Expr::Literal(ScalarValue::Float64(_), _) = conform(scope, value.clone(), schema)?.data
        && let Some((_, exact)) = written_number(&number)
    {
        *value = Cast::of(number, exact);
    }
    Ok(Transformed::yes(expr))
}

pub(super) fn conform(scope: &Scope, expr: Expr, schema: &DFSchema) -> Planned<Transformed<Expr>> {
    expr.transform_down(|expr| rounded_as_written(scope, expr, schema))?.data.transform_up(|expr| {
        Ok(Transformed::yes(match expr {
            Expr::Placeholder(ref parameter) => match &scope.parameters {
                Some(row) => {
                    let place = super::place_of(&expr).filter(|place| *place < row.num_columns());
                    let place = place
                        .ok_or_else(|| carried(error!(UnknownParameter, "there is no parameter {}", parameter.id)))?;
                    let value = lit(ScalarValue::try_from_array(row.column(place), 0)?);
                    if Type::of(row.schema_ref().field(place)) == Ok(Type::Json) {
                        Cast::of(value, Type::Json)
                    } else {
                        value
                    }
                }
                None => expr,
            },
            Expr::ScalarFunction(call)
                if scope.is_of_rule
                    && scope.is_described
                    && ["current_user", "user", "session_user"].contains(&call.name()) =>
            {
                Cast::of(lit(ScalarValue::Utf8(None)), Type::String)
            }
            Expr::ScalarFunction(call) => match attribute(scope, &call).map_err(carried)? {
                Some(value) => lit(value),
                None => function(scope, Expr::ScalarFunction(call), schema)?,
            },
            Expr::BinaryExpr(BinaryExpr { left, op, right }) => binary(*left, op, *right, schema)?,
            Expr::Negative(value) if type_of(&value, schema).is_integer() => {
                Checked::of(lit(0i64), Operator::Minus, as_int(*value, schema), DataType::Int64)
            }
            Expr::Between(mut between) => {
                compare(vec![&mut between.expr, &mut between.low, &mut between.high], schema)?;
                Expr::Between(between)
            }
            Expr::InList(mut within) => {
                compare(std::iter::once(within.expr.as_mut()).chain(&mut within.list).collect(), schema)?;
                Expr::InList(within)
            }
            Expr::Case(mut case) => {
                let outcomes = case.when_then_expr.iter_mut().map(|(_, then)| then).chain(&mut case.else_expr);
                meet(outcomes.map(AsMut::as_mut).collect(), schema)?;
                Expr::Case(case)
            }
            other => return Ok(Transformed::no(other)),
        }))
    })
}

/// `Null` where DataFusion cannot tell; it then reports the cause itself.
pub(super) fn type_of(expr: &Expr, schema: &DFSchema) -> DataType {
    expr.get_type(schema).unwrap_or(DataType::Null)
}

fn function(scope: &Scope, expr: Expr, schema: &DFSchema) -> Planned<Expr> {
    let Expr::ScalarFunction(mut call) = expr else { return Ok(expr) };
    if crate::search::Call::of(&call).is_some() {
        return crate::search::conform(&scope.engine, call, schema).map_err(carried);
    }
    if let Some(constant) = call.func.inner().downcast_ref::<Constant>() {
        return Ok(lit(constant.value.clone()));
    }
    if let (Some(cast), [value]) = (call.func.inner().downcast_ref::<Cast>(), call.args.as_slice()) {
        if call.name() == ANY_VECTOR
            && let Some(vector) = as_own_vector(value, schema)?
        {
            return Ok(vector);
        }
        let is_plain = !matches!(cast.to, Type::String | Type::Json | Type::Uuid | Type::List(_) | Type::Vector(_));
        if is_plain && type_of(value, schema) == cast.to.arrow() {
            return Ok(call.args.remove(0));
        }
    }
    match (call.func.name(), call.args.as_mut_slice()) {
        ("coalesce" | "nullif" | "nvl", values) => meet(values.iter_mut().collect(), schema)?,
        ("greatest" | "least", values) => {
            let mut values: Vec<_> = values.iter_mut().collect();
            times::measure(&mut values, schema);
            meet(values, schema)?;
        }
        ("array_to_string", [list, ..]) if holds_floats(&type_of(list, schema)) => {
            *list = Cast::of(std::mem::take(list), Type::List(Type::String.into()));
        }
        ("array_element", [list, place]) if counts_from_zero(&list.to_field(schema)?.1) => {
            *place = binary(std::mem::take(place), Operator::Plus, lit(1i64), schema)?;
        }
        (name, [list]) if name == lists::SUBSCRIPTS.name && counts_from_zero(&list.to_field(schema)?.1) => {
            call.args.push(lit(0i64));
        }
        (name, pairs) if name == lists::OBJECT.name => {
            for value in pairs.iter_mut().skip(1).step_by(2) {
                if !json::holds_json(&value.to_field(schema)?.1) {
                    *value = lists::QUOTED.of([std::mem::take(value)]);
                }
            }
        }
        (name, [value, list]) if name == kernels::MEMBER.name && !matches!(list, Expr::Placeholder(_)) => {
            return member(std::mem::take(value), std::mem::take(list), schema);
        }
        _ => {}
    }
    Ok(times::function(call, schema))
}

fn holds_floats(list: &DataType) -> bool {
    matches!(list, DataType::List(item) | DataType::FixedSizeList(item, _) if item.data_type().is_floating())
}

/// A value that is cast to `vector`, if it tells its own dimensions.
fn as_own_vector(value: &Expr, schema: &DFSchema) -> Planned<Option<Expr>> {
    if matches!(type_of(value, schema), DataType::FixedSizeList(..)) {
        return Ok(Some(value.clone()));
    }
    let Some(given) = value.as_literal().filter(|given| !given.is_null()) else { return Ok(None) };
    let list = convert(&given.to_array()?, &Type::List(Type::Float.into())).map_err(carried)?;
    let ty = Type::vector(list.as_list::<i32>().value_length(0) as u64);
    Ok(Some(lit(ScalarValue::try_from_array(&ty.and_then(|ty| convert(&list, &ty)).map_err(carried)?, 0)?)))
}

/// `value = ANY (list)`. A constant list becomes `IN`, so that its items take the value's type and can name keys.
fn member(mut value: Expr, list: Expr, schema: &DFSchema) -> Planned<Expr> {
    let list = if is_untyped(&list) { Cast::of(list, Type::List(Type::String.into())) } else { list };
    let list = if list.any_column_refs() { list } else { folded(list.clone(), schema).unwrap_or(list) };
    let constant = list.as_literal().map(ScalarValue::to_array).transpose()?;
    if constant.as_ref().is_some_and(|constant| constant.logical_null_count() > 0) {
        return Ok(lit(ScalarValue::Boolean(None)));
    }
    if let Some(items) = constant.as_ref().and_then(|lists| lists.as_list_opt::<i32>()).map(|lists| lists.value(0)) {
        let items = (0..items.len()).map(|place| ScalarValue::try_from_array(&items, place).map(lit));
        let mut items = items.collect::<Planned<Vec<_>>>()?;
        compare(std::iter::once(&mut value).chain(&mut items).collect(), schema)?;
        return Ok(if items.is_empty() { lit(false) } else { value.in_list(items, false) });
    }
    if let (true, Ok(Type::List(item))) = (is_untyped(&value), Type::of(list.to_field(schema)?.1.as_ref())) {
        value = Cast::of(value, *item);
    }
    Ok(kernels::FOUND_IN.of([array_has(list.clone(), value), list]))
}

/// The expression with its constant parts worked out.
pub(crate) fn folded(expr: Expr, schema: &DFSchema) -> Planned<Expr> {
    let simplifier = ExprSimplifier::new(SimplifyContext::builder().with_schema(schema.clone().into()).build());
    simplifier.simplify(float_text::conform(simplifier.coerce(expr, schema)?, schema)?.data)
}

/// Whether this is written or bound text, which takes the type of what it meets.
pub(super) fn is_untyped(value: &Expr) -> bool {
    matches!(value, Expr::Literal(text, _) if is_text(&text.data_type()))
}

fn as_int(value: Expr, schema: &DFSchema) -> Expr {
    if type_of(&value, schema) == DataType::Int64 { value } else { Cast::of(value, Type::Int) }
}

pub(super) fn binary(mut left: Expr, operator: Operator, mut right: Expr, schema: &DFSchema) -> Planned<Expr> {
    use Operator::{
        Divide, Eq, Gt, GtEq, IsDistinctFrom, IsNotDistinctFrom, Lt, LtEq, Minus, Modulo, Multiply, NotEq, Plus,
    };
    if matches!(operator, Eq | NotEq | Lt | LtEq | Gt | GtEq | IsDistinctFrom | IsNotDistinctFrom) {
        compare(vec![&mut left, &mut right], schema)?;
    }
    if !matches!(operator, Plus | Minus | Multiply | Divide | Modulo) {
        return Ok(binary_expr(left, operator, right));
    }
    if let Some(exact) = fold_exactly(&left, operator, &right) {
        return Ok(lit(exact));
    }
    let is_timed = |value: &Expr| type_of(value, schema).is_temporal();
    if is_timed(&left) == is_timed(&right) {
        meet(vec![&mut left, &mut right], schema)?;
    }
    Ok(match (type_of(&left, schema), operator, type_of(&right, schema)) {
        (a, Plus | Minus | Multiply, b) if a.is_integer() && b.is_integer() => {
            Checked::of(as_int(left, schema), operator, as_int(right, schema), DataType::Int64)
        }
        (a, _, b) if a.is_integer() && b.is_integer() => {
            binary_expr(as_int(left, schema), operator, as_int(right, schema))
        }
        (a, Divide | Modulo, b) if a.is_numeric() && b.is_numeric() && (a.is_floating() || b.is_floating()) => {
            Checked::of(left, operator, right, DataType::Float64)
        }
        (a, Divide, b)
            if a.is_numeric() && b.is_numeric() && scale(&a) < DIVIDEND_SCALE && scale(&b) < DIVIDEND_SCALE =>
        {
            binary_expr(Cast::of(left, Type::Decimal { precision: 38, scale: DIVIDEND_SCALE }), Divide, right)
        }
        (a, Plus | Minus, b) if a.is_temporal() || b.is_temporal() => times::sum(left, operator, right, schema),
        _ => binary_expr(left, operator, right),
    })
}

fn scale(number: &DataType) -> i8 {
    if let DataType::Decimal128(_, scale) = number { *scale } else { 0 }
}

/// A literal number's shortest text, and the decimal type that holds it.
fn written_number(expr: &Expr) -> Option<(String, Type)> {
    let digits = match expr {
        Expr::Literal(ScalarValue::Float64(Some(number)), _) => number.to_string(),
        Expr::Literal(ScalarValue::Int64(Some(number)), _) => number.to_string(),
        _ => return None,
    };
    exact_decimal(&digits).map(|ty| (digits, ty))
}

/// `0.06 - 0.01` is 0.05, as it is where such literals are decimals.
fn fold_exactly(left: &Expr, operator: Operator, right: &Expr) -> Option<f64> {
    [left, right].iter().find(|operand| matches!(operand, Expr::Literal(ScalarValue::Float64(_), _)))?;
    let ((a, a_type), (b, b_type)) = (written_number(left)?, written_number(right)?);
    let scale = scale(&a_type.arrow()).max(scale(&b_type.arrow()));
    let (a, b) = (text::decimal(&a, scale)?, text::decimal(&b, scale)?);
    let (digits, scale) = match operator {
        Operator::Plus => (a.checked_add(b)?, scale),
        Operator::Minus => (a.checked_sub(b)?, scale),
        Operator::Multiply => (a.checked_mul(b)?, 2 * scale),
        _ => return None,
    };
    format!("{digits}e-{scale}").parse().ok()
}

fn compare(mut values: Vec<&mut Expr>, schema: &DFSchema) -> Planned<()> {
    times::measure(&mut values, schema);
    times::keep_dates(&mut values, schema);
    meet(values, schema)
}

/// Brings values that are compared or chosen between towards one type, where DataFusion would pick a wrong one.
fn meet(mut values: Vec<&mut Expr>, schema: &DFSchema) -> Planned<()> {
    let typed = values.iter().filter(|value| !is_untyped(value)).filter_map(|value| value.to_field(schema).ok());
    let typed: Vec<_> = typed
        .filter(|(_, field)| !field.data_type().is_null())
        .filter_map(|(_, field)| Type::of(&field).ok())
        .collect();
    let has = |wanted: fn(&Type) -> bool| typed.iter().any(wanted);
    let is_float = |value: &Expr| type_of(value, schema).is_floating();
    let has_decimal = has(|ty| matches!(ty, Type::Decimal { .. }));
    let has_true_float = values.iter().any(|value| is_float(value) && written_number(value).is_none());
    let time = [Type::Timestamptz, Type::Timestamp].into_iter().find(|time| typed.contains(time));
    let vector = typed.iter().find(|ty| matches!(ty, Type::Vector(_)));
    for value in values.iter_mut() {
        let from = type_of(value, schema);
        let to = match (&from, time.as_ref().or(typed.first())) {
            (_, None | Some(Type::String | Type::Json)) if is_untyped(value) => None,
            // Text beside a decimal keeps all its digits, whatever the decimal's scale.
            (_, Some(Type::Decimal { .. })) if is_untyped(value) => value
                .as_literal()
                .and_then(|given| given.try_as_str().flatten())
                .map(|number| text::narrowest_decimal([number])),
            (_, to) if is_untyped(value) => to.cloned(),
            (DataType::Float64, _) if has_decimal && !has_true_float => written_number(value).map(|(_, exact)| exact),
            (DataType::Decimal128(..), _) if has_true_float => Some(Type::Float),
            (DataType::Date32 | DataType::Timestamp(TimeUnit::Nanosecond, _), _) => time.clone(),
            (DataType::List(_), _) => vector.cloned(),
            _ => None,
        };
        match (to, &**value) {
            (Some(to), Expr::Literal(literal, _)) => {
                **value = lit(ScalarValue::try_from_array(&convert(&literal.to_array()?, &to).map_err(carried)?, 0)?);
            }
            (Some(to), _) => **value = Cast::of(std::mem::take(*value), to),
            (None, _) => {}
        }
    }
    Ok(())
}
