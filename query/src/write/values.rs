//! The rows of `INSERT … VALUES`. Each cell goes straight to its field's type, and literals and parameters, cast or
//! not, are never planned. DataFusion would first force a column's cells into one type of its own choice.

use std::borrow::Cow;
use std::sync::Arc;

use arrow::array::{Array, ArrayRef, RecordBatch};
use arrow::compute::{concat, concat_batches};
use arrow::datatypes::Schema;
use datafusion::common::DFSchema;
use datafusion::logical_expr::{ExprSchemable, LogicalPlanBuilder};
use datafusion::sql::sqlparser::ast::{Expr, UnaryOperator, Value};
use futures::TryStreamExt;
use quire_model::convert::{convert, json, text};
use quire_model::names::shown;
use quire_model::{Error, Result, Table, Type, error, ipc, refuse};

use super::shape::{Input, default};
use crate::Scope;
use crate::errors::Refused;
use crate::plan::{Planner, has_subquery, plain_cast, run, statement_value};
use crate::syntax::parameter;

pub(super) fn is_default(cell: &Expr) -> bool {
    matches!(cell, Expr::Identifier(word) if word.quote_style.is_none() && word.value.eq_ignore_ascii_case("default"))
}

/// The written rows, once for each row of parameters.
pub(super) async fn rows(scope: &Scope, table: &Table, inputs: &[Input], written: &[Vec<Expr>]) -> Result<RecordBatch> {
    if written.iter().any(|row| row.len() != inputs.len()) {
        refuse!(Syntax, "every row of VALUES must have the same length");
    }
    let Some(parameters) = scope.parameters.as_ref().filter(|parameters| parameters.num_rows() > 1) else {
        return batch(scope, table, inputs, written, written.len()).await;
    };
    let width = |input: &Input| if let Input::Field(field) = input { field.ty.least_bytes() } else { 16 };
    let least_bytes = parameters.num_rows() * written.len() * inputs.iter().map(width).sum::<usize>();
    let _memory = scope.engine.reserve("rows of parameters", least_bytes)?;
    if matches!(written, [row] if row.iter().all(|cell| parameter(cell).is_some())) {
        return batch(scope, table, inputs, written, parameters.num_rows()).await;
    }
    let mut batches = Vec::new();
    for row in 0..parameters.num_rows() {
        let scope = Scope { parameters: Some(parameters.slice(row, 1)), ..scope.clone() };
        batches.push(batch(&scope, table, inputs, written, written.len()).await?);
    }
    Ok(concat_batches(batches[0].schema_ref(), &batches)?)
}

async fn batch(
    scope: &Scope,
    table: &Table,
    inputs: &[Input],
    written: &[Vec<Expr>],
    rows: usize,
) -> Result<RecordBatch> {
    let (mut fields, mut columns) = (Vec::new(), Vec::new());
    for (place, input) in inputs.iter().enumerate() {
        let (name, ty) = match input {
            Input::Field(field) => (&field.name, &field.ty),
            Input::Undeclared(name) => (name, &Type::Json),
        };
        let values = column(scope, table, input, ty, &written.iter().map(|row| &row[place]).collect::<Vec<_>>()).await;
        columns.push(
            values.map_err(|refusal| Error { row: None, ..refusal.within(format_args!("field {}", shown(name))) })?,
        );
        fields.push(ty.arrow_field(name, true));
    }
    ipc::batch(Arc::new(Schema::new(fields)), columns, rows)
}

async fn column(scope: &Scope, table: &Table, input: &Input, ty: &Type, mut cells: &[&Expr]) -> Result<ArrayRef> {
    let mut pieces = Vec::new();
    while let Some(cell) = cells.first() {
        let literals: Vec<_> =
            cells.iter().map_while(|cell| literal(cell, ty).filter(|_| matches!(input, Input::Field(_)))).collect();
        cells = &cells[literals.len().max(1)..];
        pieces.push(match input {
            _ if !literals.is_empty() => text::column(literals.iter().map(Option::as_deref), ty)?,
            Input::Field(field) if is_default(cell) => default(scope, table, field, 1).await?,
            Input::Field(_) => convert(&evaluate(scope, cell, ty).await?.0, ty)?,
            Input::Undeclared(_) if is_default(cell) => arrow::array::new_null_array(&ty.arrow(), 1),
            Input::Undeclared(_) => evaluate(scope, cell, ty)
                .await
                .and_then(|(value, is_json)| json::column(&value, is_json))
                .map(Arc::new)?,
        });
    }
    Ok(concat(&pieces.iter().map(AsRef::as_ref).collect::<Vec<&dyn Array>>())?)
}

/// The cell as text that reads as the type, or NULL, if it is such a literal.
fn literal<'a>(cell: &'a Expr, ty: &Type) -> Option<Option<Cow<'a, str>>> {
    let text = match (cell, ty) {
        (Expr::Value(literal), _) => match (&literal.value, ty) {
            (Value::Null, _) => return Some(None),
            (Value::SingleQuotedString(text) | Value::EscapedStringLiteral(text), _) => Cow::from(text),
            (Value::Boolean(truth), Type::Bool) => truth.to_string().into(),
            _ => number(cell, ty)?.into(),
        },
        (Expr::Array(list), Type::Vector(_)) => {
            let numbers = list.elem.iter().map(|item| number(item, &Type::Float));
            format!("{{{}}}", numbers.collect::<Option<Vec<_>>>()?.join(",")).into()
        }
        _ => number(cell, ty)?.into(),
    };
    Some(Some(text))
}

fn number(cell: &Expr, ty: &Type) -> Option<String> {
    let (sign, Expr::Value(literal)) = (match cell {
        Expr::UnaryOp { op: UnaryOperator::Minus, expr } => ("-", expr.as_ref()),
        other => ("", other),
    }) else {
        return None;
    };
    let Value::Number(digits, _) = &literal.value else { return None };
    let reads = match ty {
        Type::Int if digits.contains('.') => return Some(text::decimal(&format!("{sign}{digits}"), 0)?.to_string()),
        Type::Int => digits.bytes().all(|byte| byte.is_ascii_digit()),
        Type::Float | Type::Decimal { .. } | Type::String => !digits.contains('_'),
        _ => false,
    };
    reads.then(|| format!("{sign}{digits}"))
}

/// As [`evaluate`], for a parameter, a cast of one, and a value of the statement's such as its time.
fn unplanned(scope: &Scope, cell: &Expr, ty: &Type) -> Result<Option<(ArrayRef, bool)>> {
    if let Expr::Function(_) = cell {
        let value = statement_value(scope, &cell.to_string()).map(|value| value.to_array().refused());
        return Ok(value.transpose()?.map(|value| (value, false)));
    }
    let (inner, cast) = plain_cast(cell).map_or((cell, None), |(inner, to)| (inner, Some(to)));
    let Some((place, given)) = parameter(inner).zip(scope.parameters.as_ref()) else { return Ok(None) };
    let (values, is_json) = (given.column(place), json::holds_json(given.schema_ref().field(place)));
    Ok(match cast {
        None => Some((values.clone(), is_json)),
        Some(to) if is_json && to != Type::Json => None,
        // A `vector` with no dimensions is told from a list only by the planner.
        Some(Type::List(_)) if !matches!(ty, Type::List(_) | Type::Vector(_)) => None,
        Some(to) => Some((convert(values, &to)?, to == Type::Json)),
    })
}

/// The cell's value, and whether that is JSON.
async fn evaluate(scope: &Scope, cell: &Expr, ty: &Type) -> Result<(ArrayRef, bool)> {
    if let Some(value) = unplanned(scope, cell, ty)? {
        return Ok(value);
    }
    let nothing = DFSchema::empty();
    let (plan, is_json) = {
        let planner = Planner::new(scope);
        let value = planner.expression(cell.clone(), &nothing)?;
        let is_json = json::holds_json(&value.to_field(&nothing).refused()?.1);
        if !has_subquery(&value) && !scope.notes.has_embedding() {
            return Ok((
                planner.formula(value, &nothing)?.evaluate(&ipc::batch(Arc::new(Schema::empty()), Vec::new(), 1)?)?,
                is_json,
            ));
        }
        (
            planner.finish(
                LogicalPlanBuilder::empty(true).project([value]).and_then(LogicalPlanBuilder::build).refused()?,
            )?,
            is_json,
        )
    };
    let row = run(scope, &plan)
        .await?
        .batches
        .try_next()
        .await?
        .ok_or_else(|| error!(Internal, "a value's query gave no row"))?;
    Ok((row.column(0).clone(), is_json))
}
