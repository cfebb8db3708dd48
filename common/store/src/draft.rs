//! The rows of a write before its commit. A small write stays in memory, for the WAL; a large one is staged.

use std::sync::Arc;

use arrow::array::RecordBatch;
use arrow::compute::concat_batches;
use quire_model::{FieldId, Result, Table, TableId, ipc};
use quire_proto::{Change, Segment, Stamp};
use roaring::RoaringTreemap;

use crate::closures::{Closure, ClosureList, give_own_rows_ids};
use crate::segment_writer::SegmentWriter;
use crate::{Closing, Part, Sizes, Staging, TableReader};

pub struct Draft {
    /// The key first.
    unique_sets: Vec<Vec<FieldId>>,
    sizes: Sizes,
    staging: Staging,
    held: Vec<RecordBatch>,
    held_bytes: usize,
    writer: Option<SegmentWriter>,
    pub row_count: u64,
}

/// A finished draft.
pub struct Written {
    pub staging: Staging,
    pub row_count: u64,
    key_fields: Vec<FieldId>,
    segments: Vec<Segment>,
    parts: Vec<Part>,
}

impl Draft {
    pub fn new(table: &Table, sizes: Sizes, staging: Staging) -> Self {
        Self {
            unique_sets: table.unique_sets(),
            sizes,
            staging,
            held: Vec::new(),
            held_bytes: 0,
            writer: None,
            row_count: 0,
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
            let writer = self.writer.get_or_insert_with(|| SegmentWriter::new(self.unique_sets.clone(), self.sizes));
            for rows in std::mem::take(&mut self.held) {
                for rows in ipc::split(rows, self.sizes.group_bytes) {
                    writer.write(rows, &mut self.staging).await?;
                }
            }
            // Input that is always ready must not keep a time-out, or other statements, waiting.
            tokio::task::yield_now().await;
        }
        Ok(())
    }

    pub async fn finish(mut self) -> Result<Written> {
        let segments = match self.writer {
            Some(writer) => writer.finish(&mut self.staging).await?,
            None => Vec::new(),
        };
        let key_fields = self.unique_sets.swap_remove(0);
        let mut parts = segments.iter().map(Part::of_segment).collect::<Result<Vec<_>>>()?;
        if let Some(first) = self.held.first() {
            let rows = ipc::compacted(&concat_batches(first.schema_ref(), &self.held)?)?;
            parts.push(Part::in_memory(rows, key_fields.clone(), RoaringTreemap::new())?);
        }
        Ok(Written { staging: self.staging, row_count: self.row_count, key_fields, segments, parts })
    }
}

impl Written {
    /// The rows as a table of their own, as they would read under this stamp. Their version ids count from 0.
    pub fn table(&self, stamp: Stamp, closing: Option<&Closing>) -> Result<TableReader> {
        let (stamp, mut parts) = (Arc::new(stamp), self.parts.clone());
        Part::number(&mut parts, 0, &stamp);
        let own = closing.into_iter().flat_map(Closing::stored).map(|mut closure| {
            closure.versions.clear();
            give_own_rows_ids(&mut closure, 0)?;
            Closure::new(&closure, &stamp)
        });
        let closures = [Arc::new(ClosureList::new(own.collect::<Result<_>>()?))].into();
        Ok(TableReader {
            files: self.staging.files.clone(),
            parts: parts.into_iter().map(Arc::new).collect(),
            closures,
        })
    }

    pub fn change(&self, table: TableId, closing: &Closing) -> Result<Change> {
        let rows = self.parts.iter().find_map(Part::tail_rows);
        Ok(Change {
            table: table.0,
            key_fields: FieldId::stored(&self.key_fields),
            rows: rows
                .map(|rows| ipc::encode(rows.schema_ref(), std::slice::from_ref(rows)))
                .transpose()?
                .unwrap_or_default(),
            staged: self.segments.clone(),
            row_count: self.row_count,
            closures: closing.stored(),
            ..Change::default()
        })
    }
}
