//! The tables of the schema `system`. They are for admins, except one's own commits and queries.

mod cluster;
mod governance;
mod queries;
mod storage;

use std::collections::BTreeSet;
use std::fmt;
use std::sync::Arc;

use arrow::array::{ArrayRef, Int64Array, RecordBatch, StringViewArray, TimestampMicrosecondArray};
use arrow::datatypes::{Schema, SchemaRef};
use datafusion::catalog::TableProvider;
use datafusion::catalog::streaming::StreamingTable;
use datafusion::execution::{SendableRecordBatchStream, TaskContext};
use datafusion::physical_plan::stream::RecordBatchStreamAdapter;
use datafusion::physical_plan::streaming::PartitionStream;
use futures::stream::BoxStream;
use futures::{StreamExt, TryStreamExt};
use quire_model::internal::{COMMITS, DEAD_LETTERS};
use quire_model::names::{shown, suggestion};
use quire_model::{Result, Type, refuse};

pub use self::queries::cancel;
use crate::Scope;
use crate::errors::{Refused, carried};
use crate::scan::TableScan;
use crate::when::When;

pub(crate) const SYSTEM_TABLES: [&str; 11] = [
    "audit",
    "branches",
    "cache",
    "commits",
    "dead_letters",
    "definitions",
    "grants",
    "nodes",
    "principals",
    "queries",
    "segments",
];

/// Batches of a table's columns.
type Columns = BoxStream<'static, Result<Vec<ArrayRef>>>;

struct Listing {
    fields: Vec<(&'static str, Type)>,
    rows: fn(Scope) -> Columns,
}

pub(crate) fn table(scope: &Scope, name: &str) -> Result<Arc<dyn TableProvider>> {
    if scope.is_of_rule {
        refuse!(NotSupported, "a policy or a mask cannot read the tables of schema system");
    }
    let listing = match name {
        "commits" | "dead_letters" => None,
        "segments" => Some(storage::segments()),
        "branches" => Some(storage::branches()),
        "nodes" => Some(cluster::nodes()),
        "audit" => Some(governance::audit()),
        "definitions" => Some(governance::definitions()),
        "grants" => Some(governance::grants()),
        "principals" => Some(governance::principals()),
        "cache" => Some(cluster::cache()),
        "queries" => Some(queries::queries()),
        _ => {
            let hint = suggestion(name, SYSTEM_TABLES);
            refuse!(UnknownTable, "table {} does not exist{hint}", shown(&format!("system.{name}")))
        }
    };
    scope.notes.named(&format!("system.{name}"));
    require(scope, name)?;
    let Some(Listing { fields, rows }) = listing else {
        let (table, when) = (if name == "commits" { &COMMITS } else { &DEAD_LETTERS }, When::of_statement(scope)?);
        return Ok(Arc::new(TableScan::new(scope, table, &BTreeSet::new(), when.without_valid_time())));
    };
    gathered(scope, Schema::new(Vec::from_iter(fields.iter().map(|(name, ty)| ty.arrow_field(name, true)))), rows)
}

fn require(scope: &Scope, name: &str) -> Result<()> {
    match name {
        "commits" | "queries" => Ok(()),
        "principals" => scope.require_root("system.principals"),
        _ => scope.require_admin(&format!("system.{name}")),
    }
}

pub(crate) fn may_read(scope: &Scope, name: &str) -> bool {
    require(scope, name).is_ok()
}

/// A table whose rows are gathered each time that it is read.
pub(crate) fn gathered(
    scope: &Scope,
    schema: Schema,
    rows: impl Fn(Scope) -> Columns + Send + Sync + 'static,
) -> Result<Arc<dyn TableProvider>> {
    let schema = Arc::new(schema);
    let listed = Arc::new(Listed { scope: scope.clone(), rows: Box::new(rows), schema: schema.clone() });
    Ok(Arc::new(StreamingTable::try_new(schema, vec![listed]).refused()?))
}

struct Listed {
    scope: Scope,
    rows: Box<dyn Fn(Scope) -> Columns + Send + Sync>,
    schema: SchemaRef,
}

fn texts(values: impl Iterator<Item = Option<impl AsRef<str>>>) -> ArrayRef {
    Arc::new(values.collect::<StringViewArray>())
}

fn numbers(values: impl Iterator<Item = Option<u64>>) -> ArrayRef {
    Arc::new(values.map(|value| value.map(|value| value as i64)).collect::<Int64Array>())
}

fn times(values: impl Iterator<Item = i64>) -> ArrayRef {
    Arc::new(TimestampMicrosecondArray::from_iter_values(values).with_data_type(Type::Timestamptz.arrow()))
}

fn is_shown(scope: &Scope, database: u64) -> bool {
    scope.access.is_root() || database == scope.database
}

pub(crate) fn once(columns: impl Future<Output = Result<Vec<ArrayRef>>> + Send + 'static) -> Columns {
    futures::stream::once(columns).boxed()
}

impl fmt::Debug for Listed {
    fn fmt(&self, f: &mut fmt::Formatter<'_>) -> fmt::Result {
        f.write_str("system")
    }
}

impl PartitionStream for Listed {
    fn schema(&self) -> &SchemaRef {
        &self.schema
    }

    fn execute(&self, _: Arc<TaskContext>) -> SendableRecordBatchStream {
        let schema = self.schema.clone();
        let batches =
            (self.rows)(self.scope.clone()).map(move |columns| Ok(RecordBatch::try_new(schema.clone(), columns?)?));
        Box::pin(RecordBatchStreamAdapter::new(self.schema.clone(), batches.map_err(carried)))
    }
}
