//! Batches as they are stored, where a column is known by its field's id and not by its name.

use std::cell::RefCell;
use std::sync::Arc;

use arrow::array::{
    Array, ArrayRef, AsArray, Float64Array, Int64Array, RecordBatch, StringViewArray, TimestampMicrosecondArray,
};
use arrow::datatypes::{Schema, SchemaRef, TimestampMicrosecondType};
use futures::stream::BoxStream;
use parquet::arrow::PARQUET_FIELD_ID_META_KEY;
use quire_model::{Field, FieldId, Period, Result, SystemField, Timestamp, Type, error, ipc};
use quire_proto::Stamp;

pub type Batches = BoxStream<'static, Result<RecordBatch>>;

/// How many schemas a thread keeps. One costs more to make than a row does to read.
const KEPT_SCHEMAS: usize = 8;

thread_local! {
    /// The latest first.
    static SCHEMAS: RefCell<Vec<(Vec<Field>, SchemaRef)>> = const { RefCell::new(Vec::new()) };
}

/// Every column may hold NULL, so that a change of constraints needs no new layout.
pub fn stored_schema<'a>(fields: impl IntoIterator<Item = &'a Field> + Clone) -> SchemaRef {
    let is_same = |(a, b): (&Field, &Field)| (a.id, &a.ty, &a.name) == (b.id, &b.ty, &b.name);
    let stored = |field: &Field| {
        let mut column = field.ty.arrow_field(&field.name, true);
        column.metadata_mut().insert(PARQUET_FIELD_ID_META_KEY.into(), field.id.to_string());
        column
    };
    SCHEMAS.with_borrow_mut(|kept| {
        let fields = || fields.clone().into_iter();
        let fits = |known: &[Field]| known.len() == fields().count() && known.iter().zip(fields()).all(is_same);
        match kept.iter().position(|(known, _)| fits(known)) {
            Some(place) => kept[..=place].rotate_right(1),
            None => {
                kept.truncate(KEPT_SCHEMAS - 1);
                kept.insert(0, (fields().cloned().collect(), Schema::new(Vec::from_iter(fields().map(stored))).into()));
            }
        }
        kept[0].1.clone()
    })
}

/// The columns, which have their fields' types, as a batch that can be stored.
pub fn stored_batch(columns: &[(&Field, ArrayRef)], rows: usize) -> Result<RecordBatch> {
    let schema = stored_schema(columns.iter().map(|(field, _)| *field));
    ipc::batch(schema, columns.iter().map(|(_, values)| values.clone()).collect(), rows)
}

pub(crate) fn field_ids(schema: &Schema) -> Result<Vec<FieldId>> {
    let id = |column: &arrow::datatypes::FieldRef| {
        column.metadata().get(PARQUET_FIELD_ID_META_KEY)?.parse().ok().map(FieldId)
    };
    schema
        .fields()
        .iter()
        .map(id)
        .collect::<Option<_>>()
        .ok_or_else(|| error!(Damaged, "a stored column has no field id"))
}

/// The fields of a stored batch, as far as it tells them.
pub(crate) fn stored_fields(schema: &Schema) -> Result<Vec<Field>> {
    let columns = schema.fields().iter().zip(field_ids(schema)?);
    columns.map(|(column, id)| Ok(Field::new(id, column.name(), Type::of(column)?))).collect()
}

/// The columns with these ids, of a batch whose columns have the ids `held`.
pub(crate) fn columns(batch: &RecordBatch, held: &[FieldId], wanted: &[FieldId]) -> Result<Vec<ArrayRef>> {
    let column = |id| held.iter().position(|held| held == id).map(|place| batch.column(place).clone());
    wanted.iter().map(column).collect::<Option<_>>().ok_or_else(|| error!(Damaged, "stored rows lack a key field"))
}

pub(crate) fn times(values: impl IntoIterator<Item = Option<i64>>) -> ArrayRef {
    Arc::new(values.into_iter().collect::<TimestampMicrosecondArray>().with_data_type(Type::Timestamptz.arrow()))
}

/// Each row's period, from its `_valid_from` and `_valid_to`. A NULL start is `at_commit`.
pub fn periods_of(from: &dyn Array, to: &dyn Array, at_commit: Timestamp) -> Vec<Period> {
    let ends =
        from.as_primitive::<TimestampMicrosecondType>().iter().zip(to.as_primitive::<TimestampMicrosecondType>());
    ends.map(|(from, to)| Period { from: from.map_or(at_commit, Timestamp), to: Timestamp::end(to) }).collect()
}

/// The inverse of [`periods_of`].
pub fn period_columns(periods: &[Period], at_commit: Timestamp) -> [ArrayRef; 2] {
    let starts = periods.iter().map(|period| (period.from != at_commit).then_some(period.from.0));
    [times(starts), times(periods.iter().map(|period| period.to.stored_end()))]
}

/// A system field's column, for runs of rows that each share a stamp.
pub(crate) fn stamped(field: SystemField, runs: &[(&Stamp, usize)]) -> ArrayRef {
    let stamps = || runs.iter().flat_map(|(stamp, rows)| std::iter::repeat_n(*stamp, *rows));
    let text = |pick: fn(&quire_proto::Provenance) -> Option<&str>| -> ArrayRef {
        // One view a run, repeated, so that the text itself is held once.
        let distinct: StringViewArray =
            runs.iter().map(|(stamp, _)| stamp.provenance.as_ref().and_then(pick)).collect();
        let places = runs.iter().zip(0u32..).flat_map(|((_, rows), run)| std::iter::repeat_n(run, *rows));
        let places = arrow::array::UInt32Array::from_iter_values(places);
        arrow::compute::take(&distinct, &places, None).expect("every place is a run's")
    };
    match field {
        SystemField::ValidFrom | SystemField::SystemFrom => times(stamps().map(|stamp| Some(stamp.time))),
        SystemField::ValidTo => times(stamps().map(|stamp| stamp.valid_to)),
        SystemField::SystemTo => times(stamps().map(|_| None)),
        SystemField::Commit => Arc::new(Int64Array::from_iter_values(stamps().map(|stamp| stamp.commit as i64))),
        SystemField::Version => Arc::new(Int64Array::new_null(stamps().count())),
        SystemField::Principal => text(|by| Some(&by.principal)),
        SystemField::Tenant => text(|by| by.tenant.as_deref()),
        SystemField::Classification => text(|by| Some(&by.classification)),
        SystemField::Source => text(|by| Some(&by.source)),
        SystemField::Collector => text(|by| Some(&by.collector)),
        SystemField::Confidence => {
            Arc::new(stamps().map(|stamp| stamp.provenance.as_ref().map(|by| by.confidence)).collect::<Float64Array>())
        }
    }
}
