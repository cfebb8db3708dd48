//! Spells PostgreSQL's expressions in the terms that DataFusion plans, before any type is known.

use std::ops::ControlFlow;

use arrow::array::AsArray;
use datafusion::sql::sqlparser::ast::{
    self, BinaryOperator, CastKind, Expr, FunctionArg, FunctionArgExpr, FunctionArgumentList, FunctionArguments,
    UnaryOperator, Value,
};
use quire_model::convert::text;
use quire_model::{Code, Error, Result, Type, refuse};

use super::functions::{ANY_VECTOR, CAST_PREFIX, exact_decimal};
use super::kernels;
use crate::syntax::{OPERATORS, identifier, name_of, name_parts, plain_argument};

/// Some spellings repeat their operands, so nesting them multiplies the tree.
const MAX_COPIED_NODES: usize = 100_000;
/// Each one doubles the groupings.
const MAX_IN_CUBE: usize = 12;
const MAX_ROW_WIDTH: usize = 64;
const MAX_ROWS_IN_LIST: usize = 1_000;
/// The names of the function that returns its first argument that is not NULL.
pub(super) const COALESCE: [&str; 3] = ["coalesce", "nvl", "ifnull"];

/// Counts the nodes that spellings have added to one statement.
#[derive(Default)]
pub(super) struct Copies(usize);

impl Copies {
    pub fn charge(&mut self, expr: &impl ast::Visit, times: usize) -> Result<()> {
        let _ = ast::visit_expressions(expr, |_| {
            self.0 += times;
            ControlFlow::<()>::Continue(())
        });
        if self.0 > MAX_COPIED_NODES {
            refuse!(
                TooComplex,
                "coalesce, CASE, BETWEEN, named windows, or tests that repeat an operand are nested too deeply"
            );
        }
        Ok(())
    }

    /// For the copies that DataFusion will make. A copy of an operand has its own copies within.
    fn charge_repeats(&mut self, expr: &Expr) -> Result<()> {
        for operand in repeated_operands(expr) {
            self.charge(operand, 1)?;
            let within =
                |inner: &Expr| self.charge_repeats(inner).err().map_or(ControlFlow::Continue(()), ControlFlow::Break);
            ast::visit_expressions(operand, within).break_value().map_or(Ok(()), Err)?;
        }
        Ok(())
    }
}

pub(super) fn is_call_of(call: &ast::Function, names: &[&str]) -> bool {
    name_parts(&call.name).last().is_some_and(|name| names.contains(&name.as_str()))
}

fn arguments(call: &ast::Function) -> Vec<&Expr> {
    let FunctionArguments::List(list) = &call.args else { return Vec::new() };
    list.args.iter().filter_map(plain_argument).collect()
}

/// Whether DataFusion tests this for equality by comparing its argument with both ends of a range.
fn stands_for_range(value: &Expr) -> bool {
    match value {
        Expr::Floor { .. } | Expr::Extract { .. } => true,
        Expr::Nested(inner) => stands_for_range(inner),
        Expr::Function(call) if name_parts(&call.name).iter().any(|name| name.starts_with(CAST_PREFIX)) => {
            arguments(call).into_iter().any(stands_for_range)
        }
        Expr::Function(call) => is_call_of(call, &["floor", "date_part", "datepart"]),
        _ => false,
    }
}

/// DataFusion makes a test of each alternative of a regular expression, if it has up to four.
fn repeated_by_pattern<'a>(text: &'a Expr, pattern: &Expr) -> Vec<&'a Expr> {
    let copies = match pattern {
        Expr::Value(ast::ValueWithSpan { value: Value::SingleQuotedString(pattern), .. }) => {
            pattern.matches('|').take(3).count()
        }
        _ => 3,
    };
    vec![text; copies]
}

/// An operand for each further time that DataFusion writes it when it simplifies the expression, or plans it.
fn repeated_operands(expr: &Expr) -> Vec<&Expr> {
    use BinaryOperator::{Eq, NotEq, PGRegexIMatch, PGRegexMatch, PGRegexNotIMatch, PGRegexNotMatch, Question};
    match expr {
        Expr::Between { expr: value, .. } => vec![value],
        Expr::Case { operand, conditions, .. } => {
            let stop_at_case = |inner: &Expr| match inner {
                Expr::Case { .. } => ControlFlow::Break(()),
                _ => ControlFlow::Continue(()),
            };
            let tests = operand.as_deref().into_iter().chain(conditions.iter().map(|when| &when.condition));
            tests.filter(|test| ast::visit_expressions(*test, stop_at_case).is_break()).collect()
        }
        Expr::BinaryOp { left, op: Eq | NotEq, right }
        | Expr::IsDistinctFrom(left, right)
        | Expr::IsNotDistinctFrom(left, right) => {
            [&**left, &**right].into_iter().filter(|side| stands_for_range(side)).collect()
        }
        Expr::InList { expr: value, list, .. } if list.len() <= 3 && stands_for_range(value) => {
            vec![&**value; (2 * list.len()).saturating_sub(1)]
        }
        Expr::BinaryOp { left, op: PGRegexMatch | PGRegexIMatch | PGRegexNotMatch | PGRegexNotIMatch, right } => {
            repeated_by_pattern(left, right)
        }
        // The library names the result after the text of its operands.
        Expr::BinaryOp { left, op: Question, right } => vec![&**left, &**right],
        Expr::AnyOp { left, right, .. } | Expr::AllOp { left, right, .. } if !matches!(**right, Expr::Subquery(_)) => {
            [&**left, &**right].repeat(6)
        }
        Expr::Function(call) => match arguments(call).as_slice() {
            [before_last @ .., _] if is_call_of(call, &COALESCE) => before_last.to_vec(),
            [text, pattern, ..] if is_call_of(call, &["regexp_like"]) => repeated_by_pattern(text, pattern),
            [_, list] if is_call_of(call, &[kernels::MEMBER.name]) => vec![*list],
            _ => Vec::new(),
        },
        _ => Vec::new(),
    }
}

pub(crate) fn call(name: &str, arguments: Vec<Expr>) -> Expr {
    let args = arguments.into_iter().map(|argument| FunctionArg::Unnamed(FunctionArgExpr::Expr(argument))).collect();
    Expr::Function(ast::Function {
        name: vec![identifier(name)].into(),
        uses_odbc_syntax: false,
        parameters: FunctionArguments::None,
        args: FunctionArguments::List(FunctionArgumentList { duplicate_treatment: None, args, clauses: Vec::new() }),
        filter: None,
        null_treatment: None,
        over: None,
        within_group: Vec::new(),
    })
}

pub(super) fn cast(value: Expr, to: &Type) -> Expr {
    call(&format!("{CAST_PREFIX}{to}"), vec![value])
}

pub(crate) fn taken(expr: &mut Expr) -> Expr {
    std::mem::replace(expr, Expr::value(Value::Null))
}

/// `None` for a type such as `interval`, which only an expression can have. Those stay DataFusion's.
fn own_type(written: &ast::DataType) -> Result<Option<Type>> {
    if written.to_string().eq_ignore_ascii_case("vector") {
        return Ok(Some(Type::List(Type::Float.into())));
    }
    match Type::parse(&written.to_string()) {
        Err(Error { code: Code::NotSupported, .. }) => Ok(None),
        found => found.map(Some),
    }
}

pub(super) fn respell(expr: &mut Expr, copies: &mut Copies) -> Result<()> {
    copies.charge_repeats(expr)?;
    if let Some(spelt_out) = of_rows(expr, copies)?.or_else(|| with_list(expr)) {
        *expr = spelt_out;
        return Ok(());
    }
    crate::postgres::respell(expr);
    super::lists::respell(expr);
    super::json::mark_choice(expr);
    match expr {
        Expr::Identifier(word) if word.quote_style.is_none() && word.value.eq_ignore_ascii_case("current_schema") => {
            *expr = call("current_schema", Vec::new());
        }
        Expr::Cube(elements) if elements.len() > MAX_IN_CUBE => {
            refuse!(TooComplex, "CUBE takes at most {MAX_IN_CUBE} elements");
        }
        // With no dimensions it is a list, which becomes a vector where it meets one.
        Expr::Cast { expr: value, data_type, .. } if data_type.to_string().eq_ignore_ascii_case("vector") => {
            *expr = call(ANY_VECTOR, vec![taken(value)]);
        }
        Expr::CompoundFieldAccess { root, access_chain } if matches!(**root, Expr::Nested(_)) => {
            for step in access_chain {
                if let ast::AccessExpr::Dot(member) = step
                    && let Expr::Identifier(name) = member
                {
                    *member = Expr::value(Value::SingleQuotedString(name_of(name)));
                }
            }
        }
        Expr::AtTimeZone { timestamp, time_zone } => {
            *expr = call(kernels::AT_TIME_ZONE.name, vec![taken(timestamp), taken(time_zone)]);
        }
        // To DataFusion the pattern is a regular expression already.
        Expr::SimilarTo { negated, expr: text, pattern, escape_char } => {
            let escape = escape_char.take().map_or(Value::SingleQuotedString("\\".into()), |escape| escape.value);
            let op = if *negated { BinaryOperator::PGRegexNotMatch } else { BinaryOperator::PGRegexMatch };
            *expr = binary(taken(text), op, call(kernels::SIMILAR.name, vec![taken(pattern), Expr::value(escape)]));
        }
        Expr::Cast { kind: CastKind::Cast | CastKind::DoubleColon, expr: value, data_type, .. } => {
            if let Some(to) = own_type(data_type)? {
                let chars = Type::max_chars(&data_type.to_string());
                *expr = cast(taken(value), &to);
                if let Some(chars) = chars {
                    *expr = call("left", vec![taken(expr), Expr::value(Value::Number(chars.to_string(), false))]);
                }
            }
        }
        Expr::TypedString(typed) => {
            if let Some(to) = own_type(&typed.data_type)? {
                *expr = cast(Expr::Value(typed.value.clone()), &to);
            }
        }
        // A number that neither an int nor a float holds exactly is a decimal.
        Expr::Value(ast::ValueWithSpan { value: Value::Number(digits, _), .. }) => {
            let is_exact = digits.parse::<i64>().is_ok() || digits.bytes().filter(u8::is_ascii_digit).count() <= 15;
            if let (false, Some(to)) = (is_exact, exact_decimal(digits)) {
                *expr = cast(Expr::value(Value::SingleQuotedString(digits.clone())), &to);
            }
        }
        Expr::UnaryOp { op: UnaryOperator::Minus, expr: value } if is_least_integer(value) => {
            *expr = cast(Expr::value(Value::SingleQuotedString(i64::MIN.to_string())), &Type::Int);
        }
        // The library's `->` gives a union of types; PostgreSQL's gives JSON.
        Expr::BinaryOp { left, op: BinaryOperator::Arrow, right } => {
            *expr = cast(call("json_get_json", vec![taken(left), taken(right)]), &Type::Json);
        }
        // The library's `->>` is named after the text of its operands, which doubles at each level.
        Expr::BinaryOp { left, op: BinaryOperator::LongArrow, right } => {
            *expr = call("json_as_text", vec![taken(left), taken(right)]);
        }
        Expr::BinaryOp { left, op: op @ (BinaryOperator::HashArrow | BinaryOperator::HashLongArrow), right } => {
            let arguments = std::iter::once(taken(left)).chain(json_path(right)?).collect();
            *expr = match op {
                BinaryOperator::HashArrow => cast(call("json_get_json", arguments), &Type::Json),
                _ => call("json_as_text", arguments),
            };
        }
        Expr::BinaryOp { left, op: BinaryOperator::PGOverlap, right } => {
            *expr = call("array_has_any", vec![taken(left), taken(right)]);
        }
        Expr::BinaryOp { left, op: BinaryOperator::Custom(written), right }
            if let Some((_, function)) = OPERATORS.iter().find(|(operator, _)| operator == written) =>
        {
            *expr = call(function, vec![taken(left), taken(right)]);
        }
        // To DataFusion `^` is exclusive or.
        Expr::BinaryOp { left, op: BinaryOperator::PGExp, right } => {
            *expr = call("power", vec![cast(taken(left), &Type::Float), cast(taken(right), &Type::Float)]);
        }
        _ => {}
    }
    Ok(())
}

/// The steps of a path such as `'{tags,0}'`. A number steps into an array.
fn json_path(path: &Expr) -> Result<Vec<Expr>> {
    let Expr::Value(ast::ValueWithSpan { value: Value::SingleQuotedString(path), .. }) = path else {
        refuse!(NotSupported, "#> and #>> take a literal path, such as '{{a,0}}'");
    };
    let steps =
        text::column([Some(path.as_str())].into_iter(), &Type::List(Type::String.into()))?.as_list::<i32>().value(0);
    let step = |step: Option<&str>| match step {
        Some(index) if index.parse::<u32>().is_ok() => Value::Number(index.into(), false),
        step => step.map_or(Value::Null, |name| Value::SingleQuotedString(name.into())),
    };
    Ok(steps.as_string::<i32>().iter().map(step).map(Expr::value).collect())
}

/// Whether this is what the digits of the least `int` have become, being one too many without their sign.
fn is_least_integer(value: &Expr) -> bool {
    let digits = Expr::value(Value::SingleQuotedString(i64::MIN.unsigned_abs().to_string()));
    matches!(value, Expr::Function(_)) && *value == cast(digits, &Type::Decimal { precision: 19, scale: 0 })
}

fn binary(left: Expr, op: BinaryOperator, right: Expr) -> Expr {
    Expr::Nested(Box::new(Expr::BinaryOp { left: left.into(), op, right: right.into() }))
}

fn not_if(negated: bool, expr: Expr) -> Expr {
    if negated { Expr::UnaryOp { op: UnaryOperator::Not, expr: expr.into() } } else { expr }
}

/// Joins at least one term, in a tree of logarithmic depth.
fn joined(mut terms: Vec<Expr>, op: &BinaryOperator) -> Expr {
    if terms.len() == 1 {
        return terms.remove(0);
    }
    let later = terms.split_off(terms.len() / 2);
    binary(joined(terms, op), op.clone(), joined(later, op))
}

/// A comparison of rows, field by field. DataFusion would compare them as wholes, in which NULL equals NULL.
fn of_rows(expr: &Expr, copies: &mut Copies) -> Result<Option<Expr>> {
    use BinaryOperator::{And, Eq, Gt, GtEq, Lt, LtEq, NotEq, Or};
    let (left, rights) = match expr {
        Expr::BinaryOp { left, op: Eq | NotEq | Lt | LtEq | Gt | GtEq, right }
        | Expr::IsDistinctFrom(left, right)
        | Expr::IsNotDistinctFrom(left, right) => (left, std::slice::from_ref(right.as_ref())),
        Expr::InList { expr, list, .. } => (expr, list.as_slice()),
        _ => return Ok(None),
    };
    let Expr::Tuple(fields) = left.as_ref() else { return Ok(None) };
    if fields.len() > MAX_ROW_WIDTH || rights.len() > MAX_ROWS_IN_LIST {
        refuse!(TooComplex, "a comparison takes at most {MAX_ROWS_IN_LIST} rows of {MAX_ROW_WIDTH} fields; use a join");
    }
    copies.charge(left, rights.len())?;
    let mut outcomes = Vec::new();
    for right in rights {
        copies.charge(right, 1)?;
        let pairs = match right {
            Expr::Tuple(others) if others.len() == fields.len() && !fields.is_empty() => {
                fields.iter().cloned().zip(others.iter().cloned())
            }
            _ => refuse!(Syntax, "a row of {} fields is compared with another of as many", fields.len()),
        };
        outcomes.push(match expr {
            Expr::BinaryOp { op: op @ (Lt | LtEq | Gt | GtEq), .. } => {
                let strict = if matches!(op, Lt | LtEq) { Lt } else { Gt };
                let decide = |later: Option<Expr>, (a, b): (Expr, Expr)| {
                    let Some(later) = later else { return Some(binary(a, op.clone(), b)) };
                    let tied = binary(binary(a.clone(), Eq, b.clone()), And, later);
                    Some(binary(binary(a, strict.clone(), b), Or, tied))
                };
                pairs.rev().fold(None, decide).unwrap_or(Expr::value(Value::Null))
            }
            Expr::IsDistinctFrom(..) | Expr::IsNotDistinctFrom(..) => {
                joined(pairs.map(|(a, b)| Expr::IsNotDistinctFrom(a.into(), b.into())).collect(), &And)
            }
            _ => joined(pairs.map(|(a, b)| binary(a, Eq, b)).collect(), &And),
        });
    }
    let negated = matches!(
        expr,
        Expr::BinaryOp { op: NotEq, .. } | Expr::IsDistinctFrom(..) | Expr::InList { negated: true, .. }
    );
    Ok((!outcomes.is_empty()).then(|| not_if(negated, joined(outcomes, &Or))))
}

/// `ANY` and `ALL` of a list. DataFusion's `ANY` overlooks the list's NULLs, and its `ALL` does not.
fn with_list(expr: &mut Expr) -> Option<Expr> {
    use BinaryOperator::{Eq, Gt, GtEq, Lt, LtEq, NotEq};
    let is_any = matches!(expr, Expr::AnyOp { .. });
    let (Expr::AnyOp { left, compare_op, right, .. } | Expr::AllOp { left, compare_op, right }) = expr else {
        return None;
    };
    if let Expr::Subquery(rows) = right.as_ref() {
        let is_membership = *compare_op == if is_any { Eq } else { NotEq };
        return is_membership.then(|| Expr::InSubquery {
            expr: taken(left).into(),
            subquery: rows.clone(),
            negated: !is_any,
        });
    }
    let opposites = [(Eq, NotEq), (NotEq, Eq), (Lt, GtEq), (GtEq, Lt), (Gt, LtEq), (LtEq, Gt)];
    let (op, opposite) = opposites.into_iter().find(|(op, _)| op == compare_op)?;
    Some(match (if is_any { opposite } else { op }, taken(left), taken(right)) {
        (NotEq, value, Expr::Array(items)) if !items.elem.is_empty() => {
            Expr::InList { expr: value.into(), list: items.elem, negated: !is_any }
        }
        (NotEq, value, list) => not_if(!is_any, call(kernels::MEMBER.name, vec![value, list])),
        (compare_op, value, list) => not_if(is_any, Expr::AllOp { left: value.into(), compare_op, right: list.into() }),
    })
}

/// What is cast and to which type, if the cast does nothing but convert.
pub(crate) fn plain_cast(expr: &Expr) -> Option<(&Expr, Type)> {
    let Expr::Cast { kind: CastKind::Cast | CastKind::DoubleColon, expr: value, data_type, .. } = expr else {
        return None;
    };
    let to = own_type(data_type).ok()??;
    Type::max_chars(&data_type.to_string()).is_none().then_some((value, to))
}
