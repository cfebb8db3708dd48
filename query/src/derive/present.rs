//! Replaces the rows of a view that holds the present. A row that stays as it is keeps its version.

use std::collections::BTreeSet;
use std::sync::Arc;

use arrow::array::{ArrayRef, AsArray, RecordBatch};
use arrow::compute::filter_record_batch;
use arrow::datatypes::Int64Type;
use arrow::row::{RowConverter, SortField};
use quire_model::{Field, Period, Result, SystemField, Table, Window};
use sha2::{Digest, Sha256};

use super::Work;
use crate::errors::Refused;
use crate::{Reservation, Scope};

pub(super) type RowDigest = [u8; 16];

pub(super) fn digest(bytes: impl AsRef<[u8]>) -> RowDigest {
    Sha256::digest(bytes).as_chunks().0[0]
}

/// The rows that are to go, unless they are offered again.
pub(super) struct Present {
    /// The table's, and then the version's id.
    pub fields: Arc<[Field]>,
    pub window: Window,
    converter: RowConverter,
    rows: BTreeSet<(RowDigest, u64)>,
    memory: Reservation,
}

impl Present {
    pub fn new(scope: &Scope, table: &Table) -> Result<Self> {
        Ok(Self {
            fields: table.fields.iter().cloned().chain([SystemField::Version.field()]).collect(),
            window: Window::latest(Period::at(scope.now)),
            converter: RowConverter::new(table.fields.iter().map(|field| SortField::new(field.ty.arrow())).collect())?,
            rows: BTreeSet::new(),
            memory: scope.engine.reserve("a view's rows", 0)?,
        })
    }

    fn digests(&self, columns: &[ArrayRef]) -> Result<Vec<RowDigest>> {
        Ok(self.converter.convert_columns(columns)?.iter().map(digest).collect())
    }

    /// Takes stored rows with its `fields`.
    pub fn hold(&mut self, old: &RecordBatch) -> Result<()> {
        let (columns, versions) = old.columns().split_at(old.num_columns() - 1);
        self.memory.try_grow(2 * size_of::<(RowDigest, u64)>() * old.num_rows()).refused()?;
        let versions = versions[0].as_primitive::<Int64Type>().values().iter().map(|version| *version as u64);
        self.rows.extend(self.digests(columns)?.into_iter().zip(versions));
        Ok(())
    }
}

impl Work<'_> {
    /// Adds those of the rows that are not there already.
    pub(super) async fn offer(&mut self, present: &mut Present, rows: RecordBatch) -> Result<()> {
        let is_new = present.digests(rows.columns())?.into_iter().map(|digest| {
            let same = present.rows.range((digest, 0)..=(digest, u64::MAX)).next().copied();
            Some(!same.is_some_and(|same| present.rows.remove(&same)))
        });
        let is_new = is_new.collect();
        self.builder.push(filter_record_batch(&rows, &is_new)?).await
    }

    pub(super) fn end_others(&mut self, present: Present) -> Result<()> {
        present.rows.into_iter().try_for_each(|(_, version)| self.builder.end(version))
    }
}
