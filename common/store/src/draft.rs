//! The rows of a write before its commit. A small write stays in memory, for the WAL; a large one is staged.

use std::sync::Arc;

use arrow::array::RecordBatch;
use arrow::compute::concat_batches;
use quire_model::{FieldId, Result, Table, TableId, Timestamp, ipc};
use quire_proto::{Change, Segment, Stamp};
use roaring::RoaringTreemap;

use crate::closures::Gathering;
use crate::segment_writer::SegmentWriter;
use crate::{Closing, Part, Sizes, Staging, TableReader, logged_rows};

pub struct Draft {
    table: Arc<Table>,
    sizes: Sizes,
    staging: Staging,
    held: Vec<RecordBatch>,
    held_bytes: usize,
    writer: Option<Box<SegmentWriter>>,
    pub row_count: u64,
    /// The provisional id of its first row.
    pub first_version: u64,
}

/// A finished draft.
pub struct Written {
    pub staging: Staging,
    pub row_count: u64,
    first_version: u64,
    key_fields: Vec<FieldId>,
    segments: Vec<Segment>,
    parts: Vec<Part>,
}

impl Draft {
    pub fn new(table: &Arc<Table>, first_version: u64, sizes: Sizes, staging: Staging) -> Self {
        Self {
            table: table.clone(),
            sizes,
            staging,
            held: Vec::new(),
            held_bytes: 0,
            writer: None,
            row_count: 0,
            first_version,
        }
    }

    pub fn is_staged(&self) -> bool {
        self.writer.is_some()
    }

    /// Adds rows made by [`crate::stored_batch`], with the same fields each time.
    pub async fn push(&mut self, rows: RecordBatch) -> Result<()> {
        if rows.num_rows() == 0 {
            return Ok(());
        }
        self.row_count += rows.num_rows() as u64;
        self.held_bytes += ipc::weight(&rows);
        self.held.push(rows);
        if self.held_bytes > self.sizes.wal_write_bytes {
            let writer = self.writer.get_or_insert_with(|| SegmentWriter::new(&self.table, self.sizes).into());
            for rows in std::mem::take(&mut self.held) {
                Box::pin(writer.write(rows, &mut self.staging)).await?;
            }
        }
        Ok(())
    }

    pub async fn finish(mut self) -> Result<Written> {
        let segments = match self.writer {
            Some(writer) => Box::pin(writer.finish(&mut self.staging)).await?,
            None => Vec::new(),
        };
        let key_fields = self.table.key.clone();
        let mut parts = segments
            .iter()
            .map(|segment| Part::of_segment(segment, &self.staging.files.pins))
            .collect::<Result<Vec<_>>>()?;
        if let Some(first) = self.held.first() {
            let rows = ipc::compacted(&concat_batches(first.schema_ref(), &self.held)?)?;
            parts.push(Part::in_memory(rows, key_fields.clone(), RoaringTreemap::new())?);
        }
        Ok(Written {
            staging: self.staging,
            row_count: self.row_count,
            first_version: self.first_version,
            key_fields,
            segments,
            parts,
        })
    }
}

impl Written {
    /// The rows as a table of their own, as they would read under this stamp, which is provisional if it has no number.
    /// With `first_version`, they have the ids that their commit has given them. They must then close none of their own.
    pub fn table(&self, stamp: Stamp, first_version: Option<u64>, closing: Option<&Closing>) -> Result<TableReader> {
        let (stamp, mut parts, mut own) = (Arc::new(stamp), self.parts.clone(), Gathering::default());
        Part::number(&mut parts, first_version.unwrap_or(self.first_version), &stamp);
        closing.into_iter().flat_map(Closing::stored).try_for_each(|closure| own.add(&closure, &stamp))?;
        Ok(TableReader {
            files: self.staging.files.clone(),
            parts: parts.into_iter().map(Arc::new).collect(),
            closures: closing.map(|_| Arc::new(own.finish())).into_iter().collect(),
            pending: (stamp.commit == 0).then_some(Timestamp(stamp.time)),
            permit: None,
            siblings: None,
        })
    }

    pub fn change(&self, table: TableId, closing: &Closing) -> Result<Change> {
        let rows = self.parts.iter().find_map(Part::tail_rows);
        Ok(Change {
            table: table.0,
            key_fields: FieldId::stored(&self.key_fields),
            rows: rows.map(logged_rows::encode).transpose()?.unwrap_or_default(),
            staged: self.segments.clone(),
            row_count: self.row_count,
            first_version: self.first_version,
            closures: closing.stored(),
            ..Change::default()
        })
    }
}
