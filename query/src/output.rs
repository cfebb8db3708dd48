//! Results as clients get them: the names that they wrote, the plainest Arrow types, and batches of a modest size.

use std::sync::Arc;

use arrow::array::{ArrayRef, RecordBatch};
use arrow::compute::{CastOptions, cast_with_options};
use arrow::datatypes::{DataType, Field, FieldRef, Schema, SchemaRef, TimeUnit};
use futures::{StreamExt, TryStreamExt, stream};
use quire_model::{Result, Type, ipc, wire_type};
use quire_store::Batches;

/// DataFusion wants the names of a query's outputs to differ. What follows this mark makes them so, and is not shown.
pub(crate) const DISTINCT_MARK: char = '\u{1f}';
const BATCH_BYTES: usize = 2 << 20;

pub(crate) fn shown_name(name: &str) -> &str {
    name.split(DISTINCT_MARK).next().unwrap_or(name)
}

pub struct Rows {
    pub schema: SchemaRef,
    pub batches: Batches,
}

impl Rows {
    /// What a statement with no result gives.
    pub fn none() -> Self {
        Self { schema: Arc::new(Schema::empty()), batches: stream::empty().boxed() }
    }

    /// A whole result, whose columns clients can take as they are.
    pub fn ready(batch: RecordBatch) -> Self {
        Self { schema: batch.schema(), batches: stream::iter([Ok(batch)]).boxed() }
    }

    pub fn of(columns: Vec<(&str, ArrayRef)>) -> Result<Self> {
        let batch =
            RecordBatch::try_from_iter_with_nullable(columns.into_iter().map(|(name, values)| (name, values, true)))?;
        Ok(Self::for_clients(batch.schema_ref().clone().as_ref(), stream::iter([Ok(batch)]).boxed()))
    }

    pub(crate) fn for_clients(schema: &Schema, batches: Batches) -> Self {
        let schema = client_schema(schema.fields());
        let wanted = schema.clone();
        let pieces = batches.map_ok(|batch| stream::iter(ipc::split(batch, BATCH_BYTES)).map(Ok)).try_flatten();
        let plain = pieces.map(move |batch: Result<RecordBatch>| {
            batch.and_then(|batch| for_client(&wanted, batch.columns(), batch.num_rows()))
        });
        Self { schema, batches: plain.boxed() }
    }
}

/// The columns with the types of a [`client_schema`].
pub(crate) fn for_client(schema: &SchemaRef, columns: &[ArrayRef], rows: usize) -> Result<RecordBatch> {
    let strict = CastOptions { safe: false, ..CastOptions::default() };
    let columns =
        columns.iter().zip(schema.fields()).map(|(column, field)| match column.data_type() == field.data_type() {
            true => Ok(column.clone()),
            false => cast_with_options(column, field.data_type(), &strict),
        });
    ipc::batch(schema.clone(), columns.collect::<Result<_, _>>()?, rows)
}

pub(crate) fn client_schema(fields: &[FieldRef]) -> SchemaRef {
    Arc::new(Schema::new(fields.iter().map(|field| client_field(field).with_nullable(true)).collect::<Vec<_>>()))
}

pub(crate) fn client_field(field: &Field) -> Field {
    let mut metadata = Type::of(field).map(|ty| ty.arrow_field("", true).metadata().clone()).unwrap_or_default();
    metadata
        .extend(field.metadata().get_key_value(wire_type::METADATA_KEY).map(|(key, name)| (key.clone(), name.clone())));
    Field::new(shown_name(field.name()), plain(field.data_type()), field.is_nullable()).with_metadata(metadata)
}

fn plain(data_type: &DataType) -> DataType {
    let child = |field: &FieldRef| Arc::new(field.as_ref().clone().with_data_type(plain(field.data_type())));
    match data_type {
        DataType::Utf8View | DataType::LargeUtf8 => DataType::Utf8,
        DataType::BinaryView | DataType::LargeBinary => DataType::Binary,
        // An `oid` of PostgreSQL's catalog.
        DataType::UInt32 => DataType::UInt32,
        integer if integer.is_integer() => DataType::Int64,
        DataType::Timestamp(_, zone) => DataType::Timestamp(TimeUnit::Microsecond, zone.clone()),
        DataType::Dictionary(_, values) => plain(values),
        DataType::List(item) | DataType::LargeList(item) => DataType::List(child(item)),
        DataType::Struct(fields) => DataType::Struct(fields.iter().map(child).collect()),
        other => other.clone(),
    }
}
