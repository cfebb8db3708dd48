//! `BACKUP`, which sends a backup to its caller. So the server needs no access to the place where that is kept.

use std::collections::HashSet;
use std::sync::Arc;

use arrow::array::{AsArray, BinaryArray, Int64Array, RecordBatch, StringArray};
use arrow::buffer::OffsetBuffer;
use arrow::datatypes::{DataType, Field, Schema, SchemaRef};
use futures::{StreamExt, TryStreamExt, stream};
use quire_model::Result;
use quire_query::{Rows, Scope};
use quire_store::backup::{self, Piece};

use crate::Call;

pub(crate) fn columns() -> SchemaRef {
    let columns = [("path", DataType::Utf8), ("bytes", DataType::Int64), ("piece", DataType::Binary)];
    Arc::new(Schema::new(Vec::from_iter(columns.map(|(name, ty)| Field::new(name, ty, true)))))
}

fn row(Piece { path, bytes, contents }: Piece) -> Result<RecordBatch> {
    let piece = BinaryArray::try_new(OffsetBuffer::from_lengths([contents.len()]), contents.into(), None)?;
    let (path, bytes) = (StringArray::from(vec![path]), Int64Array::from(vec![bytes as i64]));
    Ok(RecordBatch::try_new(columns(), vec![Arc::new(path), Arc::new(bytes), Arc::new(piece)])?)
}

impl Call<'_> {
    /// Nothing happens until the rows are read.
    pub(crate) fn backup(&self, scope: &Scope) -> Result<Rows> {
        scope.require_root("a backup")?;
        let given =
            self.parameters.as_ref().map(|row| arrow::compute::cast(row.column(0), &DataType::Utf8)).transpose()?;
        let texts = given.iter().flat_map(|given| given.as_string::<i32>()).flatten();
        let held = HashSet::from_iter(texts.flat_map(str::lines).map(String::from));
        let (branches, audit) = (self.reader.branches.clone(), self.reader.audit.clone());
        let (coordinator, now) = (self.reader.coordinator.clone(), self.reader.engine.clock.now());
        let pieces = async move { backup::take(&branches, &audit, coordinator.as_ref(), now, &held).await };
        let batches = stream::once(pieces).try_flatten().map(|piece| piece.and_then(row));
        Ok(Rows { schema: columns(), batches: batches.boxed() })
    }
}
