//! The one way to rows: `allowed`, the positions of a part that a read may see.
//!
//! An [`Allowed`] can be made only here, and afterwards only narrowed. So whatever decides visibility is written once.

use std::ops::Range;
use std::sync::Arc;

use arrow::array::{AsArray, RecordBatch, UInt32Array};
use arrow::compute::take;
use arrow::datatypes::{Int64Type, SchemaRef, TimestampMicrosecondType};
use futures::{StreamExt, TryStreamExt, stream};
use quire_model::{Field, Period, Result, SystemField, Timestamp, ipc};
use roaring::RoaringBitmap;

use crate::closures::{ClosureList, fragments};
use crate::key_cursor::KeyCursor;
use crate::{Batches, Files, Part, bitmaps, rows};

/// One table of one snapshot, ready to be read.
#[derive(Clone)]
pub struct TableReader {
    pub files: Files,
    pub parts: Arc<[Arc<Part>]>,
    pub(crate) closures: Arc<[Arc<ClosureList>]>,
}

/// The versions of one part that hold somewhere in a window of valid time.
#[derive(Clone)]
pub struct Allowed {
    table: TableReader,
    part: Arc<Part>,
    window: Period,
    positions: RoaringBitmap,
}

impl TableReader {
    pub async fn allowed(&self, part: &Arc<Part>, window: Period) -> Result<Allowed> {
        self.allowed_among(part, bitmaps::positions(0..part.row_count), window).await
    }

    async fn allowed_among(&self, part: &Arc<Part>, mut positions: RoaringBitmap, window: Period) -> Result<Allowed> {
        let mut doubtful = RoaringBitmap::new();
        // A few positions are cheaper to look up than a part's worth of closures is to translate.
        if positions.len() * 64 < u64::from(part.row_count) {
            doubtful = positions.clone();
        } else {
            for (gone, cut) in self.closures.iter().map(|list| list.verdicts(window)) {
                gone.into_iter().for_each(|gone| positions -= part.positions_of(gone));
                cut.for_each(|cut| doubtful |= part.positions_of(cut));
            }
        }
        let periods =
            if part.covers(window) || positions.is_empty() { None } else { Some(part.periods(&self.files).await?) };
        let period = |position: u32| periods.as_ref().map_or(window, |periods| periods[position as usize]);
        if periods.is_some() {
            positions = positions.into_iter().filter(|position| period(*position).overlaps(window)).collect();
        }
        let is_closed = |at: &u32| fragments(&self.closures, part.version_at(*at), period(*at), window).is_empty();
        positions -= (doubtful & &positions).into_iter().filter(is_closed).collect::<RoaringBitmap>();
        Ok(Allowed { table: self.clone(), part: part.clone(), window, positions })
    }

    /// The allowed versions whose values of these fields encode to one of the keys, which are sorted and distinct.
    pub async fn find(&self, fields: &[Field], keys: &[&[u8]], window: Period) -> Result<Vec<Allowed>> {
        let (Some(low), Some(high), mut found) = (keys.first(), keys.last(), Vec::new()) else { return Ok(Vec::new()) };
        for part in self.parts.iter() {
            if !part.may_hold(fields, low, high) {
                continue;
            }
            let (mut cursor, mut positions) =
                (KeyCursor::new(part.index(&self.files, fields).await?), RoaringBitmap::new());
            for key in keys {
                let mut stands = cursor.seek(&self.files, key).await?;
                while stands && cursor.at.key == *key {
                    positions.insert(cursor.at.position);
                    stands = cursor.step(&self.files).await?;
                }
                if !stands {
                    break;
                }
            }
            if !positions.is_empty() {
                found.push(self.allowed_among(part, positions, window).await?);
            }
        }
        found.retain(|allowed| allowed.count() > 0);
        Ok(found)
    }

    /// Every fragment in the window, one part after another.
    pub fn scan(&self, fields: Arc<[Field]>, window: Period) -> Batches {
        let table = self.clone();
        let read = move |place: usize| {
            let (table, fields) = (table.clone(), fields.clone());
            async move { table.allowed(&table.parts[place], window).await?.read(fields).await }
        };
        stream::iter(0..self.parts.len()).then(read).try_flatten().boxed()
    }
}

impl Allowed {
    /// Versions, not fragments.
    pub fn count(&self) -> u64 {
        self.positions.len()
    }

    pub fn within(&self, range: Range<u32>) -> Self {
        let positions = &self.positions & bitmaps::positions(range);
        Self { table: self.table.clone(), part: self.part.clone(), window: self.window, positions }
    }

    /// One row a version; or, if a field is asked for that closures change, one row a fragment in the window.
    pub async fn read(self, fields: Arc<[Field]>) -> Result<Batches> {
        let Self { table, part, window, positions } = self;
        if positions.is_empty() {
            return Ok(stream::empty().boxed());
        }
        let follows = |field: &Field| SystemField::with_id(field.id).is_some_and(SystemField::follows_closures);
        if table.closures.is_empty() || !fields.iter().any(follows) {
            return part.read(&table.files, fields, positions).await;
        }
        let needed = [SystemField::Version, SystemField::ValidFrom, SystemField::ValidTo].map(SystemField::field);
        let versions = part.read(&table.files, fields.iter().cloned().chain(needed).collect(), positions).await?;
        let schema = rows::stored_schema(fields.iter());
        Ok(versions.map(move |batch| expand(&batch?, &fields, &schema, &table.closures, window)).boxed())
    }
}

/// Replaces each version by its fragments. The batch has the fields, then the version's id and own period.
fn expand(
    batch: &RecordBatch,
    fields: &[Field],
    schema: &SchemaRef,
    closures: &[Arc<ClosureList>],
    window: Period,
) -> Result<RecordBatch> {
    let (columns, needed) = batch.columns().split_at(fields.len());
    let versions = needed[0].as_primitive::<Int64Type>().values();
    if !versions.iter().any(|version| closures.iter().any(|list| list.names(*version as u64))) {
        return ipc::batch(schema.clone(), columns.to_vec(), batch.num_rows());
    }
    let (mut sources, mut pieces) = (Vec::new(), Vec::new());
    for (row, period) in rows::periods_of(&needed[1], &needed[2], Timestamp::EVER).into_iter().enumerate() {
        pieces.extend(fragments(closures, versions[row] as u64, period, window));
        sources.resize(pieces.len(), row as u32);
    }
    let sources = UInt32Array::from(sources);
    let columns = fields.iter().zip(columns).map(|(field, column)| {
        let repeated = take(column, &sources, None)?;
        Ok(match SystemField::with_id(field.id) {
            Some(SystemField::ValidFrom) => rows::times(pieces.iter().map(|piece| Some(piece.period.from.0))),
            Some(SystemField::ValidTo) => rows::times(pieces.iter().map(|piece| piece.period.to.stored_end())),
            Some(SystemField::SystemFrom) => {
                let written_at = repeated.as_primitive::<TimestampMicrosecondType>();
                rows::times(
                    pieces.iter().zip(written_at).map(|(piece, written)| piece.cut_at.map(|at| at.0).or(written)),
                )
            }
            _ => repeated,
        })
    });
    ipc::batch(schema.clone(), columns.collect::<Result<_>>()?, pieces.len())
}
