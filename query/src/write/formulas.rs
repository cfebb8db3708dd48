//! A table's defaults and checks. One that is the same for every caller and moment is planned once.

use std::sync::Arc;

use arrow::array::ArrayRef;
use arrow::datatypes::{DataType, Schema};
use datafusion::common::DFSchema;
use datafusion::logical_expr::ExprSchemable;
use quire_model::names::shown;
use quire_model::{Field, FieldId, Result, Table, ipc, refuse};

use crate::Scope;
use crate::errors::Refused;
use crate::plan::{Formula, Planner, fields_read, row_schema, statement_value};
use crate::syntax::stored_expression;

/// About what a formula holds, for each byte of its text.
const BYTES_FOR_TEXT: usize = 128;

/// A default, and whether it can differ from row to row.
pub(crate) fn default_formula(scope: &Scope, text: &str) -> Result<(Formula, bool)> {
    let (planner, nothing) = (Planner::new(scope), DFSchema::empty());
    let value = planner.expression(stored_expression(text)?, &nothing)?;
    let is_volatile = value.is_volatile();
    Ok((planner.formula(value, &nothing)?, is_volatile))
}

/// A check, over batches that start with these fields, and the fields that it reads.
pub(crate) fn check_formula(scope: &Scope, fields: &[Field], text: &str) -> Result<(Formula, Vec<FieldId>)> {
    let (planner, schema) = (Planner::new(scope), row_schema(None, fields)?);
    let condition = planner.expression(stored_expression(text)?, &schema)?;
    if condition.get_type(&schema).refused()? != DataType::Boolean {
        refuse!(TypeMismatch, "the check {} is not true or false", shown(text));
    }
    let read = fields_read(&condition, fields).iter().map(|field| field.id).collect();
    Ok((planner.formula(condition, &schema)?, read))
}

pub(super) fn default_values(scope: &Scope, text: &str, rows: usize) -> Result<ArrayRef> {
    if let Some(value) = statement_value(scope, text) {
        return value.to_array_of_size(rows).refused();
    }
    let formula = kept(scope, format!("default {text}"), |scope| Ok(default_formula(scope, text)?.0))?;
    formula.evaluate(&ipc::batch(Arc::new(Schema::empty()), Vec::new(), rows)?)
}

pub(super) fn kept_check(scope: &Scope, table: &Table, text: &str) -> Result<Arc<Formula>> {
    let key = format!("check {} {} {} {text}", scope.branch()?.id, table.id, table.defined_at);
    kept(scope, key, |scope| Ok(check_formula(scope, &Vec::from_iter(table.stored_fields().cloned()), text)?.0))
}

fn kept(scope: &Scope, key: String, plan: impl FnOnce(&Scope) -> Result<Formula>) -> Result<Arc<Formula>> {
    let cache = &scope.engine.files.cache;
    if let Some(formula) = cache.held(&key) {
        return Ok(formula);
    }
    let (scope, bytes) = (scope.apart(), BYTES_FOR_TEXT * key.len());
    let formula = plan(&scope)?;
    Ok(if scope.notes.is_timeless() { cache.hold(key, formula, bytes) } else { Arc::new(formula) })
}
