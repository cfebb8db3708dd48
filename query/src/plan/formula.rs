//! Expressions that are worked out on batches of rows, outside a plan.

use std::sync::Arc;

use arrow::array::{ArrayRef, RecordBatch};
use arrow::compute::concat;
use arrow::datatypes::Schema;
use bytes::Bytes;
use datafusion::common::{DFSchema, ScalarValue, TableReference};
use datafusion::execution::TaskContext;
use datafusion::logical_expr::Expr;
use datafusion::logical_expr::expr_rewriter::unnormalize_col;
use datafusion::physical_plan::PhysicalExpr;
use datafusion::physical_plan::expressions::Column;
use datafusion_proto::physical_plan::from_proto::parse_physical_expr;
use datafusion_proto::physical_plan::to_proto::serialize_physical_expr;
use prost::Message;
use quire_model::{Field, Result, error};

use super::folded;
use crate::Engine;
use crate::errors::Refused;
use crate::running::rows_at_once;
use crate::spread::Codec;

/// An expression over the columns of a batch, with no subquery.
pub(crate) struct Formula {
    expression: Arc<dyn PhysicalExpr>,
    rows_at_once: usize,
}

impl Formula {
    fn of(expression: Arc<dyn PhysicalExpr>) -> Self {
        Self { rows_at_once: rows_at_once(&expression), expression }
    }

    pub fn new(engine: &Engine, expression: Expr, schema: &DFSchema) -> Result<Self> {
        if let Some(place) = expression.try_as_col().and_then(|column| schema.maybe_index_of_column(column)) {
            return Ok(Self::column(schema.field(place).name(), place));
        }
        // Some functions, such as `coalesce`, exist only until they are folded.
        let expression = folded(expression, schema).refused()?;
        engine.state.create_physical_expr(expression, schema).map(Self::of).refused()
    }

    fn column(name: &str, place: usize) -> Self {
        Self::of(Arc::new(Column::new(name, place)))
    }

    /// For batches of exactly these fields.
    pub fn over(engine: &Engine, expression: Expr, fields: &[Field]) -> Result<Self> {
        match expression.try_as_col().and_then(|column| fields.iter().position(|field| field.name == column.name)) {
            Some(place) => Ok(Self::column(&fields[place].name, place)),
            None => Self::new(engine, unnormalize_col(expression), &row_schema(None, fields)?),
        }
    }

    pub fn pack(&self, codec: &Codec) -> Result<Bytes> {
        Ok(serialize_physical_expr(&self.expression, codec).refused()?.encode_to_vec().into())
    }

    pub fn unpack(packed: Bytes, schema: &Schema, task: &TaskContext, codec: &Codec) -> Result<Self> {
        let sent = Message::decode(packed).map_err(|cause| error!(Protocol, "a peer's expression: {cause}"))?;
        parse_physical_expr(&sent, task, schema, codec).map(Self::of).refused()
    }

    pub fn evaluate(&self, rows: &RecordBatch) -> Result<ArrayRef> {
        let of = |rows: &RecordBatch| {
            self.expression.evaluate(rows).and_then(|values| values.into_array(rows.num_rows())).refused()
        };
        let (count, most) = (rows.num_rows(), self.rows_at_once);
        if count <= most {
            return of(rows);
        }
        let pieces = (0..count).step_by(most).map(|first| of(&rows.slice(first, most.min(count - first))));
        Ok(concat(&Vec::from_iter(pieces.collect::<Result<Vec<_>>>()?.iter().map(AsRef::as_ref)))?)
    }
}

/// Any of the fields may be NULL: a row may be older than a constraint, or not yet checked.
pub(crate) fn row_schema(table: Option<&str>, fields: &[Field]) -> Result<DFSchema> {
    let schema = Schema::new(Vec::from_iter(fields.iter().map(|field| field.arrow().with_nullable(true))));
    match table {
        Some(table) => DFSchema::try_from_qualified_schema(TableReference::bare(table), &schema).refused(),
        None => DFSchema::try_from(schema).refused(),
    }
}

pub(crate) fn fields_read(expression: &Expr, fields: &[Field]) -> Arc<[Field]> {
    let columns = expression.column_refs();
    fields.iter().filter(|field| columns.iter().any(|column| column.name == field.name)).cloned().collect()
}

/// The expression's value, if it is written out and has the field's very type.
pub(crate) fn literal_for<'a>(field: &Field, value: &'a Expr) -> Option<&'a ScalarValue> {
    value.as_literal().filter(|value| value.data_type() == field.ty.arrow())
}
