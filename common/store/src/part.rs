//! A part is an immutable run of a table's versions, in order of their ids: a segment, or a piece of the tail.
//!
//! Both kinds answer the same questions here, so nothing above this file tells them apart.

use std::sync::Arc;

use arrow::array::{ArrayRef, Int64Array, RecordBatch, UInt32Array, new_null_array};
use arrow::compute::kernels::zip::zip;
use arrow::compute::{concat, is_not_null, take, take_record_batch};
use futures::{StreamExt, TryStreamExt, stream};
use quire_index::Keys;
use quire_model::convert::text;
use quire_model::{Field, FieldId, Period, Result, SystemField, Timestamp, error, ipc, refuse};
use quire_proto::{Change, File, KeyFile, Segment, Stamp};
use roaring::{RoaringBitmap, RoaringTreemap};

use crate::key_cursor::KeyIndex;
use crate::rows::{self, PeriodBounds};
use crate::{Batches, Files, Footer, bitmaps};

#[derive(Clone)]
pub struct Part {
    pub row_count: u32,
    pub(crate) versions: RoaringTreemap,
    /// Supplies the system fields that the rows do not hold.
    pub(crate) stamp: Option<Arc<Stamp>>,
    pub(crate) key_fields: Vec<FieldId>,
    bounds: PeriodBounds,
    body: Body,
}

#[derive(Clone)]
enum Body {
    Tail { rows: RecordBatch, ids: Vec<FieldId>, keys: Arc<KeyIndex> },
    Segment { rows: Arc<File>, indexes: Arc<[KeyFile]> },
}

/// Refuses a change whose rows could not be read back. Once in the WAL, it would stop every reader.
pub fn check_rows(change: &Change) -> Result<()> {
    let rows: u64 = Part::of_change(change, &Arc::default())?.iter().map(|part| u64::from(part.row_count)).sum();
    if rows != change.row_count {
        refuse!(Protocol, "a write of {} rows holds {rows}", change.row_count);
    }
    Ok(())
}

fn are(fields: &[Field], ids: impl Iterator<Item = FieldId>) -> bool {
    fields.iter().map(|field| field.id).eq(ids)
}

impl Part {
    pub(crate) fn in_memory(rows: RecordBatch, key_fields: Vec<FieldId>, versions: RoaringTreemap) -> Result<Self> {
        let (ids, mut bounds) = (rows::field_ids(rows.schema_ref())?, PeriodBounds::default());
        bounds.include(&rows, &ids);
        let keys = Arc::new(KeyIndex::in_memory(&Keys::of(&rows::columns(&rows, &ids, &key_fields)?)?));
        let row_count = rows.num_rows() as u32;
        Ok(Self { row_count, versions, stamp: None, key_fields, bounds, body: Body::Tail { rows, ids, keys } })
    }

    pub(crate) fn of_segment(segment: &Segment) -> Result<Self> {
        let (Some(rows), Some(key)) = (&segment.rows, segment.indexes.first()) else {
            refuse!(Damaged, "a segment lacks a file");
        };
        let &Segment { earliest_start, latest_start, earliest_end, .. } = segment;
        Ok(Self {
            row_count: segment.row_count,
            versions: bitmaps::decode(&segment.versions)?,
            stamp: segment.stamp.clone().map(Arc::new),
            key_fields: FieldId::all(&key.fields),
            bounds: PeriodBounds { earliest_start, latest_start, earliest_end },
            body: Body::Segment { rows: Arc::new(rows.clone()), indexes: segment.indexes.as_slice().into() },
        })
    }

    /// The parts that a commit adds to a table.
    pub(crate) fn of_change(change: &Change, stamp: &Arc<Stamp>) -> Result<Vec<Self>> {
        let mut parts = change.staged.iter().map(Self::of_segment).collect::<Result<Vec<_>>>()?;
        if !change.rows.is_empty() {
            for rows in ipc::decode(change.rows.clone())?.1 {
                parts.push(Self::in_memory(rows, FieldId::all(&change.key_fields), RoaringTreemap::new())?);
            }
        }
        Self::number(&mut parts, change.first_version, stamp);
        Ok(parts)
    }

    /// Gives the parts of one write their version ids and their stamp.
    pub(crate) fn number(parts: &mut [Self], mut next_version: u64, stamp: &Arc<Stamp>) {
        for part in parts {
            part.versions = bitmaps::versions(next_version..next_version + u64::from(part.row_count));
            part.stamp = Some(stamp.clone());
            next_version += u64::from(part.row_count);
        }
    }

    /// The Parquet file and then the side files, for a segment.
    pub fn files(&self) -> Vec<&File> {
        match &self.body {
            Body::Tail { .. } => Vec::new(),
            Body::Segment { rows, indexes } => {
                [rows.as_ref()].into_iter().chain(indexes.iter().flat_map(|index| &index.file)).collect()
            }
        }
    }

    pub(crate) fn tail_rows(&self) -> Option<&RecordBatch> {
        match &self.body {
            Body::Tail { rows, .. } => Some(rows),
            Body::Segment { .. } => None,
        }
    }

    /// For a segment, its row groups and their statistics.
    pub async fn footer(&self, files: &Files) -> Result<Option<Arc<Footer>>> {
        match &self.body {
            Body::Tail { .. } => Ok(None),
            Body::Segment { rows, .. } => Footer::of(files, rows).await.map(Some),
        }
    }

    pub(crate) fn version_at(&self, position: u32) -> u64 {
        match (self.versions.min(), self.versions.max()) {
            (Some(first), Some(last)) if last - first + 1 == u64::from(self.row_count) => first + u64::from(position),
            _ => self.versions.select(position.into()).unwrap_or_default(),
        }
    }

    /// The positions of those of the versions that are here.
    pub(crate) fn positions_of(&self, versions: &RoaringTreemap) -> RoaringBitmap {
        let (here, mut positions) = (&self.versions & versions, RoaringBitmap::new());
        for run in bitmaps::version_runs(&here) {
            let first = self.versions.rank(run.start) as u32 - 1;
            positions.insert_range(first..first + (run.end - run.start) as u32);
        }
        positions
    }

    /// Whether every version's own period covers the window, so that none has to be read.
    pub(crate) fn covers(&self, window: Period) -> bool {
        let latest_start = self.bounds.latest_start.max(self.stamp.as_ref().map(|stamp| stamp.time));
        Period { from: latest_start.map_or(Timestamp::EVER, Timestamp), to: Timestamp::end(self.bounds.earliest_end) }
            .covers(window)
    }

    /// No version's own period starts before this.
    pub(crate) fn earliest_start(&self) -> Timestamp {
        let starts = self.bounds.earliest_start.into_iter().chain(self.stamp.as_ref().map(|stamp| stamp.time));
        starts.min().map_or(Timestamp::EVER, Timestamp)
    }

    /// The period of every version, if none gave one of its own.
    pub(crate) fn shared_period(&self) -> Option<Period> {
        let stamp =
            self.stamp.as_ref().filter(|_| self.bounds.latest_start.is_none() && self.bounds.earliest_end.is_none());
        stamp.map(|stamp| Period::since(Timestamp(stamp.time)))
    }

    /// Each version's own period, before any closure.
    pub(crate) async fn periods(self: &Arc<Self>, files: &Files) -> Result<Arc<Vec<Period>>> {
        self.derived(files, format!("periods@{:?}", self.stamp.as_ref().map(|stamp| stamp.time)), async || {
            let fields = [SystemField::ValidFrom.field(), SystemField::ValidTo.field()];
            let mut batches = self.read(files, fields.into(), bitmaps::positions(0..self.row_count)).await?;
            let mut periods = Vec::with_capacity(self.row_count as usize);
            while let Some(batch) = batches.try_next().await? {
                periods.extend(rows::periods_of(batch.column(0), batch.column(1), Timestamp::EVER));
            }
            let bytes = size_of_val(periods.as_slice());
            Ok((periods, bytes))
        })
        .await
    }

    /// Whether an index on these fields could hold a key between the two.
    pub(crate) fn may_hold(&self, fields: &[Field], low: &[u8], high: &[u8]) -> bool {
        match (&self.body, self.stored_index(fields)) {
            (Body::Tail { keys, .. }, _) if are(fields, self.key_fields.iter().copied()) => {
                keys.directory.may_hold(low, high)
            }
            (_, Some(index)) => index.min_key.as_ref() <= high && low <= index.max_key.as_ref(),
            _ => true,
        }
    }

    fn stored_index(&self, fields: &[Field]) -> Option<&KeyFile> {
        let Body::Segment { indexes, .. } = &self.body else { return None };
        indexes.iter().find(|index| are(fields, index.fields.iter().copied().map(FieldId)))
    }

    /// The stored index on these fields, or if the part is older than that index, one that is built from the rows.
    pub(crate) async fn index(self: &Arc<Self>, files: &Files, fields: &[Field]) -> Result<Arc<KeyIndex>> {
        match (&self.body, self.stored_index(fields).and_then(|index| index.file.as_ref())) {
            (Body::Tail { keys, .. }, _) if are(fields, self.key_fields.iter().copied()) => return Ok(keys.clone()),
            (_, Some(file)) => return KeyIndex::of_file(files, file).await,
            _ => {}
        }
        // A definition that is tried and refused leaves its field's id free for another.
        let identity: Vec<_> = fields.iter().map(|field| (field.id, &field.ty, &field.backfill)).collect();
        self.derived(files, format!("index{identity:?}"), async || {
            let mut batches = self.read(files, fields.into(), bitmaps::positions(0..self.row_count)).await?;
            let mut keys = Keys::default();
            while let Some(batch) = batches.try_next().await? {
                keys.append(batch.columns())?;
            }
            let index = KeyIndex::in_memory(&keys);
            let bytes = index.memory_bytes();
            Ok((index, bytes))
        })
        .await
    }

    /// Computes something from the rows, once for a segment. The tail is small, and soon replaced.
    async fn derived<T, F>(&self, files: &Files, what: String, compute: impl FnOnce() -> F) -> Result<Arc<T>>
    where
        T: Send + Sync + 'static,
        F: Future<Output = Result<(T, usize)>>,
    {
        match &self.body {
            Body::Tail { .. } => Ok(Arc::new(compute().await?.0)),
            Body::Segment { rows, .. } => files.cache.decoded(format!("{}#{what}", rows.path), compute).await,
        }
    }

    /// The versions at these positions as they were written, with today's fields.
    pub(crate) async fn read(
        self: &Arc<Self>,
        files: &Files,
        fields: Arc<[Field]>,
        positions: RoaringBitmap,
    ) -> Result<Batches> {
        let wanted = |id: &&FieldId| fields.iter().any(|field| field.id == **id);
        let (ids, stored): (Vec<FieldId>, Batches) = match &self.body {
            Body::Tail { rows, ids, .. } => {
                let places: Vec<_> = (0..ids.len()).filter(|place| wanted(&&ids[*place])).collect();
                let mut rows = rows.project(&places)?;
                if positions.len() < u64::from(self.row_count) && !places.is_empty() {
                    rows = take_record_batch(&rows, &positions.iter().collect::<UInt32Array>())?;
                }
                let rows = rows.slice(0, positions.len() as usize);
                (ids.iter().filter(wanted).copied().collect(), stream::iter([Ok(rows)]).boxed())
            }
            Body::Segment { rows, .. } => {
                let footer = Footer::of(files, rows).await?;
                let ids: Vec<_> = footer.ids.iter().filter(wanted).copied().collect();
                let stored = footer.rows(files, rows, &ids, &positions)?;
                (ids, stored)
            }
        };
        let (part, schema, mut positions) = (self.clone(), rows::stored_schema(fields.iter()), positions.into_iter());
        let complete = move |stored: Result<RecordBatch>| {
            let stored = stored?;
            let rows = stored.num_rows();
            let versions = fields.iter().any(|field| field.id == SystemField::Version.id()).then(|| {
                let versions = positions.by_ref().take(rows).map(|position| part.version_at(position) as i64);
                Arc::new(Int64Array::from_iter_values(versions)) as ArrayRef
            });
            let columns = fields.iter().map(|field| match &versions {
                Some(versions) if field.id == SystemField::Version.id() => Ok(versions.clone()),
                _ => part.column(
                    field,
                    ids.iter().position(|id| *id == field.id).map(|place| stored.column(place)),
                    rows,
                ),
            });
            ipc::batch(schema.clone(), columns.collect::<Result<_>>()?, rows)
        };
        Ok(stored.map(complete).boxed())
    }

    /// A field's values: those stored, else the stamp's, else what the field read before it existed.
    fn column(&self, field: &Field, stored: Option<&ArrayRef>, rows: usize) -> Result<ArrayRef> {
        let stamped = SystemField::with_id(field.id).zip(self.stamp.as_deref());
        Ok(match (stored, stamped, &field.backfill) {
            (Some(starts), Some((from @ SystemField::ValidFrom, stamp)), _) if starts.null_count() > 0 => {
                zip(&is_not_null(starts)?, starts, &rows::stamped(from, &[(stamp, rows)]))?
            }
            (Some(stored), ..) => stored.clone(),
            (None, Some((system, stamp)), _) => rows::stamped(system, &[(stamp, rows)]),
            (None, None, Some(backfill)) => take(
                &text::column([Some(backfill.as_str())].into_iter(), &field.ty)?,
                &UInt32Array::from_value(0, rows),
                None,
            )?,
            (None, None, None) => new_null_array(&field.ty.arrow(), rows),
        })
    }

    /// Whether both are in the tail and hold the same fields of the user's. Only then can they be joined, since a
    /// missing field does not read as NULL.
    pub(crate) fn joins(&self, other: &Self) -> bool {
        let (Body::Tail { ids: ours, .. }, Body::Tail { ids: theirs, .. }) = (&self.body, &other.body) else {
            return false;
        };
        let is_users = |id: &&FieldId| SystemField::with_id(**id).is_none();
        ours.iter().filter(is_users).eq(theirs.iter().filter(is_users))
    }

    /// The rows and versions of parts that [`Part::joins`] allows, with their stamps written into the rows.
    pub(crate) fn joined(parts: &[Arc<Self>]) -> Result<(RecordBatch, RoaringTreemap)> {
        let bodies = parts.iter().filter_map(|part| match &part.body {
            Body::Tail { rows, ids, .. } => Some((part, rows, ids)),
            Body::Segment { .. } => None,
        });
        let (_, latest, _) = bodies.clone().next_back().ok_or_else(|| error!(Internal, "no rows to join"))?;
        let mut fields = rows::stored_fields(latest.schema_ref())?;
        fields.retain(|field| SystemField::with_id(field.id).is_none());
        let computed = [SystemField::SystemTo, SystemField::Version];
        fields.extend(SystemField::ALL.into_iter().filter(|field| !computed.contains(field)).map(SystemField::field));
        let columns = fields.iter().map(|field| {
            let stored = bodies
                .clone()
                .map(|(part, rows, ids)| (part, ids.iter().position(|id| *id == field.id).map(|at| rows.column(at))));
            let runs = stored.clone().map(|(part, stored)| {
                Some((part.stamp.as_deref().filter(|_| stored.is_none())?, part.row_count as usize))
            });
            if let Some((system, runs)) = SystemField::with_id(field.id).zip(runs.collect::<Option<Vec<_>>>()) {
                return Ok(rows::stamped(system, &runs));
            }
            let pieces = stored
                .map(|(part, stored)| part.column(field, stored, part.row_count as usize))
                .collect::<Result<Vec<_>>>()?;
            Ok(concat(&pieces.iter().map(AsRef::as_ref).collect::<Vec<_>>())?)
        });
        let rows = RecordBatch::try_new(rows::stored_schema(&fields), columns.collect::<Result<_>>()?)?;
        Ok((rows, parts.iter().fold(RoaringTreemap::new(), |all, part| all | &part.versions)))
    }
}
