//! What a statement or a transaction has read, so that it can be told whether a later commit changed any of it.

use std::collections::{BTreeMap, BTreeSet};
use std::sync::Arc;

use arrow::array::{AsArray, RecordBatch};
use bytes::Bytes;
use futures::TryStreamExt;
use parking_lot::Mutex;
use quire_index::Keys;
use quire_model::{Field, FieldId, Result, Table, TableId, Timestamp};
use quire_proto::Footprint;
use quire_store::{Permit, TableReader};

use crate::plan::Formula;

/// A footprint of more keys than this stands for the whole table.
pub(crate) const MAX_FOOTPRINT_KEYS: usize = 4096;
/// Past these, a transaction is taken to have read the whole table.
const MAX_KEYS: usize = 1 << 16;
const MAX_FILTERS: usize = 1024;

#[derive(Default)]
pub struct Reads(Mutex<BTreeMap<TableId, TableReads>>);

#[derive(Clone, Default)]
struct TableReads {
    /// The values that were looked up, by the key or unique index that they are of.
    keys: BTreeMap<Vec<FieldId>, BTreeSet<Bytes>>,
    filters: Vec<Arc<Filter>>,
    is_whole: bool,
    /// Whether it read anything but keys, which are all that the writer knows.
    needs_rows: bool,
}

/// What a scan asked for: the rows that its caller may see, and that pass its conditions over these fields.
#[derive(Default)]
pub(crate) struct Filter {
    pub permit: Option<Arc<Permit>>,
    pub fields: Arc<[Field]>,
    pub condition: Option<Formula>,
}

/// Adds keys to a footprint; `None` is every row.
pub(crate) fn widen<'a>(footprint: &mut Footprint, keys: Option<impl Iterator<Item = &'a [u8]>>) {
    footprint.whole |= keys.is_none();
    if !footprint.whole {
        footprint.keys.extend(keys.into_iter().flatten().take(MAX_FOOTPRINT_KEYS + 1).map(Bytes::copy_from_slice));
        footprint.whole = footprint.keys.len() > MAX_FOOTPRINT_KEYS;
    }
    if footprint.whole {
        footprint.keys = Vec::new();
    }
}

/// Adds one footprint to that of the same table among others.
pub fn merge_footprint(footprints: &mut Vec<Footprint>, added: Footprint) {
    match footprints.iter_mut().find(|footprint| footprint.table == added.table) {
        Some(footprint) => widen(footprint, (!added.whole).then(|| added.keys.iter().map(AsRef::as_ref))),
        None => footprints.push(added),
    }
}

impl Reads {
    fn note(&self, table: TableId, add: impl FnOnce(&mut TableReads)) {
        let mut tables = self.0.lock();
        let reads = tables.entry(table).or_default();
        if !reads.is_whole {
            add(reads);
        }
        if reads.is_whole || reads.filters.len() > MAX_FILTERS || reads.keys.values().any(|keys| keys.len() > MAX_KEYS)
        {
            *reads = TableReads { is_whole: true, needs_rows: true, ..TableReads::default() };
        }
    }

    pub(crate) fn looked_up(&self, table: &Table, fields: &[Field], keys: &[&[u8]]) {
        let ids: Vec<_> = fields.iter().map(|field| field.id).collect();
        self.note(table.id, |reads| {
            reads.needs_rows |= ids != table.key;
            reads.keys.entry(ids).or_default().extend(keys.iter().copied().map(Bytes::copy_from_slice));
        });
    }

    /// With no filter, every row was read.
    pub(crate) fn scanned(&self, table: TableId, filter: Option<Filter>) {
        self.note(table, |reads| {
            (reads.needs_rows, reads.is_whole) = (true, filter.is_none());
            reads.filters.extend(filter.map(Arc::new));
        });
    }

    /// A look-up by key leaves half of the filters to scans, which have nothing else to fall back on.
    pub(crate) fn has_room_for_filter(&self, table: TableId) -> bool {
        self.0.lock().get(&table).is_none_or(|reads| reads.filters.len() < MAX_FILTERS / 2)
    }

    pub fn tables(&self) -> Vec<TableId> {
        self.0.lock().keys().copied().collect()
    }

    /// For the writer, whose check by keys alone may find a conflict where there is none.
    pub fn footprints(&self) -> Vec<Footprint> {
        let footprint = |(table, reads): (&TableId, &TableReads)| {
            let mut footprint = Footprint { table: table.0, ..Footprint::default() };
            widen(&mut footprint, (!reads.needs_rows).then(|| reads.keys.values().flatten().map(AsRef::as_ref)));
            footprint
        };
        self.0.lock().iter().map(footprint).collect()
    }

    /// Whether a version that was written or closed after the time is among those that were asked for.
    pub async fn changed_after(&self, time: Timestamp, table: &Table, latest: &TableReader) -> Result<bool> {
        let Some(reads) = self.0.lock().get(&table.id).cloned() else { return Ok(false) };
        let any = async |permit, fields: Arc<[Field]>, is_hit: &(dyn Fn(&RecordBatch) -> bool + Sync)| {
            let mut changed = latest.clone().under(permit).changed_after(time, fields);
            while let Some(batch) = changed.try_next().await? {
                if is_hit(&batch) {
                    return Ok(true);
                }
            }
            Result::<_>::Ok(false)
        };
        let mut is_changed = reads.is_whole && any(None, [].into(), &|batch| batch.num_rows() > 0).await?;
        for (ids, keys) in &reads.keys {
            let fields: Arc<[Field]> = table.fields_with(ids).cloned().collect();
            let is_dropped = fields.len() < ids.len();
            let is_hit = |batch: &RecordBatch| {
                is_dropped
                    || Keys::of(batch.columns()).map_or(true, |found| found.iter().any(|(key, _)| keys.contains(key)))
            };
            is_changed = is_changed || any(None, fields, &is_hit).await?;
        }
        for filter in &reads.filters {
            // A row on which the filter fails would have failed the read.
            let is_hit = |batch: &RecordBatch| {
                let passes = filter.condition.as_ref().and_then(|condition| condition.evaluate(batch).ok());
                passes.is_none_or(|passes| passes.as_boolean().true_count() > 0)
            };
            is_changed = is_changed || any(filter.permit.clone(), filter.fields.clone(), &is_hit).await?;
        }
        Ok(is_changed)
    }
}
