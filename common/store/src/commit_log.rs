//! The rows of `system.commits` for the commits of a tail. They are made only when they are read or flushed.

use std::sync::Arc;

use arrow::array::{ArrayRef, Int64Array, RecordBatch, StringViewArray};
use parking_lot::Mutex;
use quire_model::internal::COMMITS;
use quire_model::{CommitId, Result, SystemField, Timestamp};
use quire_proto::Stamp;
use roaring::RoaringTreemap;

use crate::{rows, stored_batch};

pub(crate) struct Record {
    pub stamp: Arc<Stamp>,
    pub count: u64,
    pub idempotency_key: Option<String>,
}

/// A clone shares the records, and sees none that are added later. Only the latest clone may be added to.
#[derive(Clone, Default)]
pub(crate) struct CommitLog {
    records: Arc<Mutex<Vec<Record>>>,
    pub len: usize,
}

impl CommitLog {
    pub fn push(&mut self, record: Record) {
        let mut records = self.records.lock();
        // A clone that was added to and then given up may have left some.
        records.truncate(self.len);
        records.push(record);
        self.len += 1;
    }

    pub fn last(&self) -> Option<CommitId> {
        self.records.lock()[..self.len].last().map(|record| CommitId(record.stamp.commit))
    }

    pub fn time_of(&self, commit: CommitId) -> Option<Timestamp> {
        let records = &self.records.lock()[..self.len];
        let place = records.binary_search_by_key(&commit.0, |record| record.stamp.commit).ok()?;
        Some(Timestamp(records[place].stamp.time))
    }

    /// The stored rows, and their version ids.
    pub fn rows(&self) -> Result<(RecordBatch, RoaringTreemap)> {
        let records = &self.records.lock()[..self.len];
        let stamps: Vec<_> = records.iter().map(|record| (record.stamp.as_ref(), 1)).collect();
        let [commits, times, principals] = [SystemField::Commit, SystemField::SystemFrom, SystemField::Principal]
            .map(|field| rows::stamped(field, &stamps));
        let counts = Int64Array::from_iter_values(records.iter().map(|record| record.count as i64));
        let keys: StringViewArray = records.iter().map(|record| record.idempotency_key.as_deref()).collect();
        let columns: [ArrayRef; 7] =
            [commits, times.clone(), principals, Arc::new(counts), Arc::new(keys), times.clone(), times];
        let system = [SystemField::ValidFrom, SystemField::SystemFrom].map(SystemField::field);
        let columns: Vec<_> = COMMITS.fields.iter().chain(&system).zip(columns).collect();
        Ok((stored_batch(&columns, self.len)?, records.iter().map(|record| record.stamp.commit).collect()))
    }
}
