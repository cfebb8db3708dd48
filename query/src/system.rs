//! The tables of the schema `system`.

use std::collections::BTreeSet;
use std::fmt;
use std::sync::Arc;

use arrow::array::{ArrayRef, Int64Array, RecordBatch, StringViewArray};
use arrow::datatypes::{Schema, SchemaRef};
use async_trait::async_trait;
use datafusion::catalog::{Session, TableProvider};
use datafusion::common::Result as Planned;
use datafusion::datasource::MemTable;
use datafusion::logical_expr::{Expr, TableType};
use datafusion::physical_plan::ExecutionPlan;
use quire_model::catalog::Level;
use quire_model::internal::COMMITS;
use quire_model::names::{shown, suggestion};
use quire_model::{BranchId, Result, Type, refuse};
use quire_proto::StatusRequest;

use crate::Scope;
use crate::errors::carried;
use crate::scan::TableScan;
use crate::when::When;

pub const SYSTEM_TABLES: [&str; 3] = ["branches", "commits", "segments"];
const NOT_BUILT: [&str; 6] = ["nodes", "cache", "queries", "audit", "definitions", "dead_letters"];

pub(crate) fn table(scope: &Scope, name: &str) -> Result<Arc<dyn TableProvider>> {
    use Type::{Int, String};
    let (listing, columns) = match name {
        "commits" => {
            let when = When::of_statement(scope)?.without_valid_time();
            return Ok(Arc::new(TableScan::new(scope, &COMMITS, &BTreeSet::new(), when)));
        }
        "segments" => {
            (Listing::Segments, vec![("table_name", String), ("path", String), ("row_count", Int), ("bytes", Int)])
        }
        "branches" => (
            Listing::Branches,
            vec![
                ("branch", String),
                ("parent", String),
                ("writer", String),
                ("epoch", Int),
                ("head", Int),
                ("indexed", Int),
            ],
        ),
        _ if NOT_BUILT.contains(&name) => refuse!(NotSupported, "system.{name} is not supported yet"),
        _ => {
            let hint = suggestion(name, SYSTEM_TABLES);
            refuse!(UnknownTable, "table {} does not exist{hint}", shown(&format!("system.{name}")))
        }
    };
    let schema = Schema::new(columns.iter().map(|(name, ty)| ty.arrow_field(name, true)).collect::<Vec<_>>());
    Ok(Arc::new(Listed { scope: scope.clone(), listing, schema: Arc::new(schema) }))
}

#[derive(Debug)]
enum Listing {
    Segments,
    Branches,
}

/// A table whose rows are gathered when it is scanned.
struct Listed {
    scope: Scope,
    listing: Listing,
    schema: SchemaRef,
}

fn texts<'a>(values: impl Iterator<Item = Option<&'a str>>) -> ArrayRef {
    Arc::new(values.collect::<StringViewArray>())
}

fn numbers(values: impl Iterator<Item = u64>) -> ArrayRef {
    Arc::new(Int64Array::from_iter_values(values.map(|value| value as i64)))
}

fn segments(scope: &Scope) -> Result<Vec<ArrayRef>> {
    let (branch, mut rows) = (scope.branch()?, Vec::new());
    for table in scope.catalog.tables(branch.id) {
        for segment in branch.snapshot.table(table.id).parts().filter_map(|part| part.segment()) {
            rows.extend(
                segment.rows.iter().map(|file| (&table.name, file.path.clone(), segment.row_count, file.bytes)),
            );
        }
    }
    Ok(vec![
        texts(rows.iter().map(|row| Some(row.0.as_str()))),
        texts(rows.iter().map(|row| Some(row.1.as_str()))),
        numbers(rows.iter().map(|row| row.2.into())),
        numbers(rows.iter().map(|row| row.3)),
    ])
}

async fn branches(scope: &Scope) -> Result<Vec<ArrayRef>> {
    let named: Vec<_> =
        scope.catalog.children(scope.catalog.locate(&scope.settings.location, Level::Database)?).collect();
    let mut statuses = Vec::new();
    for (_, branch) in &named {
        statuses.push(scope.branch()?.copies.writer.status(StatusRequest { branch: *branch }).await?);
    }
    let parent = |branch: u64| {
        let source = scope.catalog.source_of(BranchId(branch))?;
        named.iter().find(|(_, id)| *id == source.0).map(|(name, _)| *name)
    };
    Ok(vec![
        texts(named.iter().map(|(name, _)| Some(*name))),
        texts(named.iter().map(|(_, branch)| parent(*branch))),
        texts(statuses.iter().map(|status| Some(status.node.as_str()))),
        numbers(statuses.iter().map(|status| status.epoch)),
        numbers(statuses.iter().map(|status| status.head)),
        numbers(statuses.iter().map(|status| status.indexed)),
    ])
}

impl fmt::Debug for Listed {
    fn fmt(&self, f: &mut fmt::Formatter<'_>) -> fmt::Result {
        self.listing.fmt(f)
    }
}

#[async_trait]
impl TableProvider for Listed {
    fn schema(&self) -> SchemaRef {
        self.schema.clone()
    }

    fn table_type(&self) -> TableType {
        TableType::View
    }

    async fn scan(
        &self,
        session: &dyn Session,
        projection: Option<&Vec<usize>>,
        filters: &[Expr],
        limit: Option<usize>,
    ) -> Planned<Arc<dyn ExecutionPlan>> {
        let columns = match self.listing {
            Listing::Segments => segments(&self.scope),
            Listing::Branches => branches(&self.scope).await,
        };
        let rows = RecordBatch::try_new(self.schema(), columns.map_err(carried)?)?;
        MemTable::try_new(self.schema(), vec![vec![rows]])?.scan(session, projection, filters, limit).await
    }
}
