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
use crate::syntax::name_of;

pub(crate) struct Slot {
    work: Work,
    pub outputs: SchemaRef,
}

enum Work {
    /// Each output is the input at that place.
    Picks(Vec<usize>),
    Plan {
        schema: SchemaRef,
        table: Arc<MemTable>,
        plan: Box<LogicalPlan>,
    },
}

/// The place of the one input that the expression names.
fn pick(inputs: &[(&str, Field)], output: &ast::Expr) -> Option<usize> {
    let (table, name) = match output {
        // That one calls a function.
        ast::Expr::Identifier(name) if name_of(name) != "current_schema" => (None, name_of(name)),
        ast::Expr::CompoundIdentifier(path) if let [table, name] = &path[..] => (Some(name_of(table)), name_of(name)),
        _ => return None,
    };
    let is_named =
        |(own, field): &(&str, Field)| *field.name() == name && table.as_ref().is_none_or(|table| table == own);
    let mut places = (0..inputs.len()).filter(|place| is_named(&inputs[*place]));
    places.next().filter(|_| places.next().is_none())
}

impl Slot {
    /// `SELECT outputs WHERE condition`, over batches whose columns are these fields of these tables.
    pub fn new(
        scope: &Scope,
        inputs: &[(&str, Field)],
        outputs: Vec<(String, ast::Expr)>,
        condition: Option<ast::Expr>,
    ) -> Result<Self> {
        let picks: Option<Vec<_>> = outputs.iter().map(|(_, output)| pick(inputs, output)).collect();
        if let Some(picks) = picks.filter(|_| condition.is_none()) {
            let named = picks.iter().zip(outputs).map(|(place, (name, _))| inputs[*place].1.clone().with_name(name));
            let outputs = Arc::new(Schema::new(Vec::from_iter(named.map(|field| field.with_nullable(true)))));
            return Ok(Self { work: Work::Picks(picks), outputs });
        }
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
        let outputs = analyzed(scope, plan.clone())?.schema().inner().clone();
        Ok(Self { work: Work::Plan { schema, table, plan: plan.into() }, outputs })
    }

    pub async fn run(&self, scope: &Scope, columns: Vec<ArrayRef>, rows: usize) -> Result<Vec<RecordBatch>> {
        match &self.work {
            Work::Picks(places) => {
                let picked = places.iter().map(|place| columns[*place].clone());
                Ok(vec![ipc::batch(self.outputs.clone(), picked.collect(), rows)?])
            }
            Work::Plan { schema, table, plan } => {
                *table.batches[0].write().await = vec![ipc::batch(schema.clone(), columns, rows)?];
                run(scope, plan).await?.batches.try_collect().await
            }
        }
    }
}
