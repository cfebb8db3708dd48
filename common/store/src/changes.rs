//! What has changed in a table since a time, for checking a transaction that began then.

use std::sync::Arc;

use arrow::array::AsArray;
use arrow::datatypes::Int64Type;
use futures::{StreamExt, TryStreamExt, stream};
use quire_index::Keys;
use quire_model::{Field, Result, SystemField, Table, Timestamp, Window};
use roaring::{RoaringBitmap, RoaringTreemap};

use crate::closures::ClosureList;
use crate::{Batches, Part, TableReader, bitmaps};

impl TableReader {
    /// Each version that was written or closed after the time, once, as it was written.
    pub fn changed_after(&self, time: Timestamp, fields: Arc<[Field]>) -> Batches {
        let (table, closed) = (self.clone(), Arc::new(named_after(&self.closures, time)));
        let read = move |place: usize| {
            let (table, fields, closed) = (table.clone(), fields.clone(), closed.clone());
            async move {
                let part = &table.parts[place];
                part.read(&table.files, fields, table.changed_in(part, time, &closed).await?).await
            }
        };
        stream::iter(0..self.parts.len()).then(read).try_flatten().boxed()
    }

    async fn changed_in(&self, part: &Arc<Part>, time: Timestamp, closed: &RoaringTreemap) -> Result<RoaringBitmap> {
        let mut positions = RoaringBitmap::new();
        if part.written().1 > time {
            positions = part.timeline(&self.files, Window::ALL).await?.positions(|written| written.at > time);
        }
        let own = part.segment().and_then(|segment| segment.closures.as_ref()).filter(|own| own.through > time.0);
        let mut closed = bitmaps::within(closed, part.version_span());
        if let Some(own) = own {
            closed |= named_after(&[ClosureList::of_file(&self.files, own).await?], time);
        }
        if !closed.is_empty() {
            positions |= part.versions(&self.files).await?.positions_of(&closed);
        }
        self.permitted(part, positions).await
    }

    /// For a transaction's own writes: whether a change after the time is to a version that they close, or has a key or
    /// a unique value of one of their rows.
    pub async fn collides_with(&self, latest: &Self, time: Timestamp, table: &Table) -> Result<bool> {
        if !self.closures.is_empty() {
            let mut changed = latest.changed_after(time, [SystemField::Version.field()].into());
            while let Some(batch) = changed.try_next().await? {
                let versions = batch.column(0).as_primitive::<Int64Type>().values();
                if versions.iter().any(|version| self.closures.iter().any(|list| list.names(*version as u64))) {
                    return Ok(true);
                }
            }
        }
        // A row that was skipped or overwritten counts too: its key was looked at.
        let proposed = Self { closures: [].into(), ..self.clone() };
        for set in table.unique_sets().iter().filter(|_| !self.parts.is_empty()) {
            let fields: Arc<[Field]> = table.fields_with(set).cloned().collect();
            let mut changed = latest.changed_after(time, fields.clone());
            while let Some(batch) = changed.try_next().await? {
                if !proposed.find(&fields, &Keys::of(batch.columns())?.sorted(), Window::ALL).await?.is_empty() {
                    return Ok(true);
                }
            }
        }
        Ok(false)
    }
}

fn named_after(lists: &[Arc<ClosureList>], time: Timestamp) -> RoaringTreemap {
    let later = lists.iter().filter(|list| list.last_time > time);
    later.fold(RoaringTreemap::new(), |named, list| named | list.named(|cut| cut.time > time))
}
