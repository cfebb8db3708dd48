//! Runs expressions of the user's, subqueries included, over batches that a write holds in its hands.

use std::sync::Arc;

use arrow::array::{ArrayRef, RecordBatch};
use arrow::datatypes::{Field, Schema, SchemaRef};
use datafusion::common::{Column, TableReference};
use datafusion::datasource::{MemTable, provider_as_source};
use datafusion::logical_expr::{Expr, LogicalPlan, LogicalPlanBuilder};
use datafusion::sql::sqlparser::ast;
use futures::TryStreamExt;
use quire_model::{Result, ipc};

use super::{Planner, analyzed, run};
use crate::Scope;
use crate::errors::Refused;

pub(crate) struct Slot {
    schema: SchemaRef,
    table: Arc<MemTable>,
    plan: LogicalPlan,
    pub outputs: SchemaRef,
}

impl Slot {
    /// `SELECT outputs WHERE condition`, over batches whose columns are these fields of these tables.
    pub fn new(
        scope: &Scope,
        inputs: &[(&str, Field)],
        outputs: Vec<(String, ast::Expr)>,
        condition: Option<ast::Expr>,
    ) -> Result<Self> {
        let numbered = inputs
            .iter()
            .enumerate()
            .map(|(place, (_, field))| field.clone().with_name(place.to_string()).with_nullable(true));
        let schema = Arc::new(Schema::new(numbered.collect::<Vec<_>>()));
        let table = Arc::new(MemTable::try_new(schema.clone(), vec![Vec::new()]).refused()?);
        let named = inputs.iter().enumerate().map(|(place, (table, field))| {
            Expr::Column(Column::from_name(place.to_string()))
                .alias_qualified(Some(TableReference::bare(*table)), field.name())
        });
        let scan = LogicalPlanBuilder::scan("written", provider_as_source(table.clone()), None);
        let (mut plan, planner) = (scan.and_then(|scan| scan.project(named)).refused()?, Planner::new(scope));
        let visible = plan.schema().clone();
        if let Some(condition) = condition {
            plan = plan.filter(planner.expression(condition, &visible)?).refused()?;
        }
        let outputs =
            outputs.into_iter().map(|(name, output)| Ok(planner.expression(output, &visible)?.unalias().alias(name)));
        let plan = plan.project(outputs.collect::<Result<Vec<_>>>()?).and_then(LogicalPlanBuilder::build).refused()?;
        let plan = planner.finish(plan)?;
        Ok(Self { schema, table, outputs: analyzed(scope, plan.clone())?.schema().inner().clone(), plan })
    }

    pub async fn run(&self, scope: &Scope, columns: Vec<ArrayRef>, rows: usize) -> Result<Vec<RecordBatch>> {
        *self.table.batches[0].write().await = vec![ipc::batch(self.schema.clone(), columns, rows)?];
        run(scope, &self.plan).await?.batches.try_collect().await
    }
}
