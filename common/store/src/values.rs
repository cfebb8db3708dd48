//! What is known of a field's values without reading the rows: a segment's value indexes, and its statistics.

use std::collections::HashSet;
use std::sync::Arc;

use arrow::array::AsArray;
use futures::TryStreamExt;
use quire_index::value_index;
use quire_model::{Code, Field, Result, SystemField};
use quire_proto::{File, Segment};
use roaring::RoaringBitmap;

use crate::key_cursor::{KeyCursor, KeyIndex};
use crate::{Files, Part, Staging, bitmaps, rows};

impl Part {
    pub(crate) fn value_file(&self, field: &Field) -> Option<&File> {
        self.segment()?.values.get(&field.id.0)
    }

    /// The positions at which the field has one of the keys. `None` if no sound index tells.
    pub(crate) async fn holding(
        &self,
        files: &Files,
        field: &Field,
        keys: &HashSet<Vec<u8>>,
    ) -> Result<Option<RoaringBitmap>> {
        let Some(file) = self.value_file(field) else { return Ok(None) };
        match look_up(files, file, keys).await {
            Err(cause) if cause.code == Code::Damaged => {
                tracing::warn!(%cause, "rows are judged without their value index");
                Ok(None)
            }
            found => found.map(Some),
        }
    }

    /// Whether this is a segment whose every row is known to have this value of a stamp that is text.
    pub(crate) async fn has_only(&self, files: &Files, stamp: SystemField, value: Option<&str>) -> Result<bool> {
        let Some(footer) = self.footer(files).await? else { return Ok(false) };
        let are_all = |values: &arrow::array::ArrayRef| {
            values.as_string_view_opt().is_some_and(|values| values.iter().all(|held| held == value))
        };
        Ok(match (footer.statistics(stamp.id()), &self.stamp) {
            (Some(groups), _) => {
                let nulls = footer.groups.iter().map(|group| Some(value.map_or(group.len() as u64, |_| 0)));
                groups.nulls.iter().eq(nulls) && (value.is_none() || (are_all(&groups.min) && are_all(&groups.max)))
            }
            (None, Some(own)) => !footer.ids.contains(&stamp.id()) && are_all(&rows::stamped(stamp, &[(own, 1)])),
            (None, None) => false,
        })
    }
}

async fn look_up(files: &Files, file: &File, keys: &HashSet<Vec<u8>>) -> Result<RoaringBitmap> {
    let (mut cursor, mut keys) = (KeyCursor::new(KeyIndex::of_file(files, file).await?), Vec::from_iter(keys));
    keys.sort_unstable();
    // A bit for each position, since a union of many sparse bitmaps copies each container again and again.
    let mut bits = Vec::new();
    for key in keys {
        if !cursor.seek(files, key).await? {
            break;
        }
        if cursor.at.key == *key {
            let length = value_index::locate_length(&cursor.index.directory, cursor.at.position);
            let place = value_index::locate_bitmap(length.clone(), &files.read(file, length).await?);
            let positions = value_index::decode_bitmap(&files.read(file, place).await?, &file.path)?;
            bits.resize(bits.len().max(positions.max().unwrap_or(0) as usize / 8 + 1), 0u8);
            positions.iter().for_each(|position| bits[position as usize / 8] |= 1 << (position % 8));
        }
        tokio::task::coop::consume_budget().await;
    }
    Ok(RoaringBitmap::from_lsb0_bytes(0, &bits))
}

/// Gives the segment a value index for each of these fields, and for no other.
pub(crate) async fn index(segment: &mut Segment, fields: &[Field], staging: &mut Staging) -> Result<()> {
    let part = Arc::new(Part::of_segment(segment, &staging.files.pins)?);
    segment.values.retain(|id, _| fields.iter().any(|field| field.id.0 == *id));
    for field in fields.iter().filter(|field| part.value_file(field).is_none()) {
        let all = bitmaps::positions(0..part.row_count);
        let mut batches = part.read(&staging.files, [field.clone()].into(), all).await?;
        let mut builder = value_index::Builder::default();
        while let Some(batch) = batches.try_next().await? {
            builder.push(batch.column(0))?;
            tokio::task::yield_now().await;
        }
        let built = tokio::task::spawn_blocking(|| builder.finish()).await.map_err(std::io::Error::from)??;
        segment.values.insert(field.id.0, staging.put("values", built).await?);
    }
    Ok(())
}
