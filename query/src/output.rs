//! Results as clients get them: the names that they wrote, the plainest Arrow types, and batches of a modest size.

use std::sync::Arc;

use arrow::array::{ArrayRef, RecordBatch};
use arrow::compute::{CastOptions, cast_with_options};
use arrow::datatypes::{DataType, Field, FieldRef, Schema, SchemaRef, TimeUnit};
use futures::{StreamExt, TryStreamExt, stream};
use quire_model::{Result, Type, ipc};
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
            let (batch, strict) = (batch?, CastOptions { safe: false, ..CastOptions::default() });
            let columns = batch.columns().iter().zip(wanted.fields());
            let columns = columns.map(|(column, field)| cast_with_options(column, field.data_type(), &strict));
            ipc::batch(wanted.clone(), columns.collect::<Result<_, _>>()?, batch.num_rows())
        });
        Self { schema, batches: plain.boxed() }
    }
}

pub(crate) fn client_schema(fields: &[FieldRef]) -> SchemaRef {
    Arc::new(Schema::new(fields.iter().map(|field| client_field(field).with_nullable(true)).collect::<Vec<_>>()))
}

pub(crate) fn client_field(field: &Field) -> Field {
    let metadata = Type::of(field).map(|ty| ty.arrow_field("", true).metadata().clone()).unwrap_or_default();
    Field::new(shown_name(field.name()), plain(field.data_type()), field.is_nullable()).with_metadata(metadata)
}

fn plain(data_type: &DataType) -> DataType {
    let child = |field: &FieldRef| Arc::new(field.as_ref().clone().with_data_type(plain(field.data_type())));
    match data_type {
        DataType::Utf8View | DataType::LargeUtf8 => DataType::Utf8,
        DataType::BinaryView | DataType::LargeBinary => DataType::Binary,
        integer if integer.is_integer() => DataType::Int64,
        DataType::Timestamp(_, zone) => DataType::Timestamp(TimeUnit::Microsecond, zone.clone()),
        DataType::Dictionary(_, values) => plain(values),
        DataType::List(item) | DataType::LargeList(item) => DataType::List(child(item)),
        DataType::Struct(fields) => DataType::Struct(fields.iter().map(child).collect()),
        other => other.clone(),
    }
}
