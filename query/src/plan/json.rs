//! PostgreSQL's operators on `jsonb`: `||`, `-`, `@>`, `<@`, `?`, `?|` and `?&`.
//!
//! Values stay text, so that no number loses digits.

use std::collections::{BTreeMap, BTreeSet};
use std::sync::Arc;

use arrow::array::{Array, ArrayRef, AsArray, BooleanArray, StringViewArray};
use arrow::compute::cast;
use arrow::datatypes::{DataType, Int64Type};
use datafusion::common::{DFSchema, Result as Planned};
use datafusion::logical_expr::planner::{ExprPlanner, PlannerResult, RawBinaryExpr};
use datafusion::logical_expr::{Expr, ExprSchemable};
use datafusion::sql::sqlparser::ast::BinaryOperator::{
    ArrowAt, AtArrow, Custom, Minus, Question, QuestionAnd, QuestionPipe, StringConcat,
};
use datafusion::sql::sqlparser::ast::{self, Value};
use quire_model::convert::{convert, is_text, json, text};
use quire_model::{Error, Result, Type, error, refuse};
use serde_json::value::RawValue;

use super::expressions::{is_untyped, type_of};
use super::functions::Cast;
use super::kernels::Kernel;
use super::spellings::{COALESCE, is_call_of, taken};

/// The operator that [`mark_choice`] writes. No plan holds it.
const CHOSEN: &str = "\u{1f}chosen";

const JOINED: Kernel = Kernel { name: "json joined", arguments: 2..=2, returns: |_| DataType::Utf8View, run: joined };
const WITHOUT: Kernel =
    Kernel { name: "json without", arguments: 2..=2, returns: |_| DataType::Utf8View, run: without };
const CONTAINS: Kernel =
    Kernel { name: "json contains", arguments: 2..=2, returns: |_| DataType::Boolean, run: contains };
const HAS_ANY: Kernel =
    Kernel { name: "json has any", arguments: 2..=2, returns: |_| DataType::Boolean, run: |given| has(given, false) };
const HAS_ALL: Kernel =
    Kernel { name: "json has all", arguments: 2..=2, returns: |_| DataType::Boolean, run: |given| has(given, true) };
pub(super) const KERNELS: [Kernel; 5] = [JOINED, WITHOUT, CONTAINS, HAS_ANY, HAS_ALL];

/// To DataFusion, a choice between JSON values is plain text. It shows its planners no `CASE` and no call, so each
/// choice becomes the left operand of an operator, whose planning gives it its type.
pub(super) fn mark_choice(expr: &mut ast::Expr) {
    let is_choice = match &*expr {
        ast::Expr::Case { .. } => true,
        ast::Expr::Function(call) => is_call_of(call, &COALESCE) || is_call_of(call, &["nullif"]),
        _ => false,
    };
    if is_choice {
        let (left, right) = (Box::new(taken(expr)), Box::new(ast::Expr::value(Value::Null)));
        *expr = ast::Expr::BinaryOp { left, op: Custom(CHOSEN.into()), right };
    }
}

#[derive(Debug)]
pub(super) struct Operators;

impl ExprPlanner for Operators {
    fn plan_binary_op(&self, raw: RawBinaryExpr, schema: &DFSchema) -> Planned<PlannerResult<RawBinaryExpr>> {
        if matches!(&raw.op, Custom(name) if name == CHOSEN) {
            let choice = if may_choose_json(&raw.left, schema) { Cast::of(raw.left, Type::Json) } else { raw.left };
            return Ok(PlannerResult::Planned(choice));
        }
        let adapts = |value: &Expr| {
            is_untyped(value)
                || matches!(value, Expr::Placeholder(_))
                || value.as_literal().is_some_and(|value| value.is_null())
        };
        let is_ours = match raw.op {
            Minus => is_json(&raw.left, schema) && !is_json(&raw.right, schema),
            StringConcat | AtArrow | ArrowAt => match (is_json(&raw.left, schema), is_json(&raw.right, schema)) {
                (true, other) => other || adapts(&raw.right),
                (false, other) => other && adapts(&raw.left),
            },
            Question => is_json(&raw.left, schema) && !type_of(&raw.right, schema).is_integer(),
            QuestionPipe | QuestionAnd => is_json(&raw.left, schema) || adapts(&raw.left),
            _ => false,
        };
        if !is_ours {
            return Ok(PlannerResult::Original(raw));
        }
        let RawBinaryExpr { op, left, right } = raw;
        let typed = |value: Expr| Cast::of(value, Type::Json);
        let operand = |value: Expr| if adapts(&value) { typed(value) } else { value };
        let listed = |keys: Expr| Cast::of(keys, Type::List(Type::String.into()));
        Ok(PlannerResult::Planned(match op {
            Question => HAS_ANY.of([left, Cast::of(right, Type::String)]),
            QuestionPipe => HAS_ANY.of([operand(left), listed(right)]),
            QuestionAnd => HAS_ALL.of([operand(left), listed(right)]),
            Minus => typed(WITHOUT.of([left, right])),
            StringConcat => typed(JOINED.of([operand(left), operand(right)])),
            AtArrow => CONTAINS.of([operand(left), operand(right)]),
            _ => CONTAINS.of([operand(right), operand(left)]),
        }))
    }
}

fn may_choose_json(choice: &Expr, schema: &DFSchema) -> bool {
    match choice {
        Expr::ScalarFunction(call) => call.args.iter().any(|value| is_json(value, schema)),
        Expr::Case(case) => {
            let mut outcomes = case.when_then_expr.iter().map(|(_, then)| then).chain(&case.else_expr);
            outcomes.any(|value| is_json(value, schema))
        }
        _ => false,
    }
}

fn is_json(value: &Expr, schema: &DFSchema) -> bool {
    !matches!(value, Expr::BinaryExpr(_) | Expr::Case(_))
        && value.to_field(schema).is_ok_and(|(_, field)| Type::of(&field) == Ok(Type::Json))
}

/// Checks each value, and so bounds its nesting and trims it.
fn documents(given: &ArrayRef) -> Result<StringViewArray> {
    let texts = convert(given, &Type::String)?;
    Ok(text::column(texts.as_string_view().iter(), &Type::Json)?.as_string_view().clone())
}

fn unreadable(cause: serde_json::Error) -> Error {
    error!(BadText, "the JSON cannot be read: {cause}")
}

fn members(object: &str) -> Result<BTreeMap<String, &str>> {
    let members: BTreeMap<String, &RawValue> = serde_json::from_str(object).map_err(unreadable)?;
    Ok(members.into_iter().map(|(name, value)| (name, value.get())).collect())
}

/// What is no array counts as an array of itself.
fn items(value: &str) -> Result<Vec<&str>> {
    if !value.starts_with('[') {
        return Ok(vec![value]);
    }
    let items: Vec<&RawValue> = serde_json::from_str(value).map_err(unreadable)?;
    Ok(items.into_iter().map(RawValue::get).collect())
}

fn object_of(members: &BTreeMap<String, &str>) -> String {
    let members: Vec<_> = members.iter().map(|(name, value)| format!("{}:{value}", json::string(name))).collect();
    format!("{{{}}}", members.join(","))
}

fn array_of(items: &[&str]) -> String {
    format!("[{}]", items.join(","))
}

fn joined(given: &[ArrayRef]) -> Result<ArrayRef> {
    let join = |(left, right): (&str, &str)| -> Result<String> {
        if left.starts_with('{') && right.starts_with('{') {
            let mut all = members(left)?;
            all.extend(members(right)?);
            return Ok(object_of(&all));
        }
        Ok(array_of(&[items(left)?, items(right)?].concat()))
    };
    let (lefts, rights) = (documents(&given[0])?, documents(&given[1])?);
    let rows = lefts.iter().zip(rights.iter()).map(|(left, right)| left.zip(right).map(join).transpose());
    Ok(Arc::new(rows.collect::<Result<StringViewArray>>()?))
}

fn without(given: &[ArrayRef]) -> Result<ArrayRef> {
    let (values, removed) = (documents(&given[0])?, &given[1]);
    let rows: Result<StringViewArray> = match removed.data_type() {
        ty if ty.is_integer() => {
            let places = convert(removed, &Type::Int)?;
            let pairs = values.iter().zip(places.as_primitive::<Int64Type>().iter());
            pairs.map(|(value, place)| value.zip(place).map(without_item).transpose()).collect()
        }
        ty if is_text(ty) || ty.is_null() => {
            let keys = convert(removed, &Type::String)?;
            let pairs = values.iter().zip(keys.as_string_view().iter());
            pairs.map(|(value, key)| value.zip(key).map(without_key).transpose()).collect()
        }
        _ => refuse!(TypeMismatch, "- takes one key or one index from JSON"),
    };
    Ok(Arc::new(rows?))
}

/// A negative place counts from the end.
fn without_item((array, place): (&str, i64)) -> Result<String> {
    if !array.starts_with('[') {
        refuse!(BadParameter, "an index can be removed only from a JSON array");
    }
    let mut items = items(array)?;
    let count = items.len() as i64;
    if (-count..count).contains(&place) {
        items.remove(place.rem_euclid(count) as usize);
    }
    Ok(array_of(&items))
}

fn without_key((value, key): (&str, &str)) -> Result<String> {
    if value.starts_with('{') {
        let mut members = members(value)?;
        members.remove(key);
        return Ok(object_of(&members));
    }
    if !value.starts_with('[') {
        refuse!(BadParameter, "a key can be removed only from a JSON object or array");
    }
    let mut items = items(value)?;
    items.retain(|item| !serde_json::from_str::<String>(item).is_ok_and(|item| item == key));
    Ok(array_of(&items))
}

/// What `?` looks among: an object's names, an array's strings, or a string itself.
fn keys_of(value: &str) -> Result<BTreeSet<String>> {
    if value.starts_with('{') {
        return Ok(members(value)?.into_keys().collect());
    }
    Ok(items(value)?.into_iter().filter_map(|item| serde_json::from_str::<String>(item).ok()).collect())
}

/// Takes a list of keys, in which a NULL is passed over, or one key. Each value is scanned once, for its top level.
fn has(given: &[ArrayRef], needs_all: bool) -> Result<ArrayRef> {
    let keys = match given[1].data_type() {
        DataType::List(_) => convert(&given[1], &Type::List(Type::String.into()))?,
        _ => cast(&given[1], &DataType::Utf8)?,
    };
    let test = |row: usize, value: &str| -> Result<bool> {
        let own = keys_of(value.trim_ascii_start())?;
        let asked = keys.as_list_opt::<i32>().map_or_else(|| keys.slice(row, 1), |lists| lists.value(row));
        let mut asked = asked.as_string::<i32>().iter().flatten();
        Ok(if needs_all { asked.all(|key| own.contains(key)) } else { asked.any(|key| own.contains(key)) })
    };
    let values = convert(&given[0], &Type::String)?;
    let rows = values.as_string_view().iter().enumerate();
    let rows = rows.map(|(row, value)| value.filter(|_| keys.is_valid(row)).map(|value| test(row, value)).transpose());
    Ok(Arc::new(rows.collect::<Result<BooleanArray>>()?))
}

fn contains(given: &[ArrayRef]) -> Result<ArrayRef> {
    let test = |(whole, part): (&str, &str)| -> Result<bool> {
        Ok(match (Tree::of(whole)?, Tree::of(part)?) {
            // Only at the top does an array contain a bare value.
            (Tree::Array(items), part @ Tree::Scalar(_)) => items.iter().any(|item| item.contains(&part)),
            (whole, part) => whole.contains(&part),
        })
    };
    let (wholes, parts) = (documents(&given[0])?, documents(&given[1])?);
    let rows = wholes.iter().zip(parts.iter()).map(|(whole, part)| whole.zip(part).map(test).transpose());
    Ok(Arc::new(rows.collect::<Result<BooleanArray>>()?))
}

enum Tree {
    Object(BTreeMap<String, Tree>),
    Array(Vec<Tree>),
    /// In one spelling for all that are equal.
    Scalar(String),
}

impl Tree {
    fn of(value: &str) -> Result<Self> {
        Ok(match value.bytes().next() {
            Some(b'{') => {
                let members = members(value)?.into_iter().map(|(name, value)| Self::of(value).map(|tree| (name, tree)));
                Self::Object(members.collect::<Result<_>>()?)
            }
            Some(b'[') => Self::Array(items(value)?.into_iter().map(Self::of).collect::<Result<_>>()?),
            Some(b'"') => Self::Scalar(format!("\"{}", serde_json::from_str::<String>(value).map_err(unreadable)?)),
            Some(b't' | b'f' | b'n') => Self::Scalar(value.into()),
            _ => Self::Scalar(plain_number(value).unwrap_or_else(|| value.into())),
        })
    }

    /// Each pair of nodes meets at most once.
    fn contains(&self, part: &Self) -> bool {
        match (self, part) {
            (Self::Object(own), Self::Object(wanted)) => {
                wanted.iter().all(|(name, part)| own.get(name).is_some_and(|value| value.contains(part)))
            }
            (Self::Array(own), Self::Array(wanted)) => {
                wanted.iter().all(|part| own.iter().any(|item| item.contains(part)))
            }
            (Self::Scalar(own), Self::Scalar(wanted)) => own == wanted,
            _ => false,
        }
    }
}

/// The digits with no zeros around them, and an exponent: `1.50` is `15e-1`.
fn plain_number(number: &str) -> Option<String> {
    let (sign, unsigned) = number.split_at(usize::from(number.starts_with('-')));
    let (digits, exponent) = unsigned.split_once(['e', 'E']).unwrap_or((unsigned, "0"));
    let (whole, fraction) = digits.split_once('.').unwrap_or((digits, ""));
    let digits = format!("{whole}{fraction}");
    let kept = digits.trim_end_matches('0');
    let exponent = exponent.parse::<i64>().ok()?.checked_add(whole.len() as i64 - kept.len() as i64)?;
    Some(if kept.is_empty() { "0".into() } else { format!("{sign}{}e{exponent}", kept.trim_start_matches('0')) })
}
