//! What is known of a field's values without reading the rows: a segment's value indexes, and its statistics.

use std::collections::HashSet;

use arrow::array::AsArray;
use futures::FutureExt;
use futures::future::BoxFuture;
use quire_index::value_index::{self, Span};
use quire_model::{Field, Result, SystemField};
use quire_proto::File;
use roaring::RoaringBitmap;

use crate::key_cursor::{KeyCursor, KeyIndex};
use crate::{Files, Part, Side, rows};

/// A look-up that meets more values than one in this many rows is dearer than a scan.
const ROWS_A_VALUE: u32 = 32;

/// Which keys of value indexes the rows that pass a filter can have.
pub enum Lookup {
    All(Vec<Lookup>),
    Any(Vec<Lookup>),
    /// The spans are in order, and apart.
    Within(Field, Vec<Span>),
}

impl Part {
    pub(crate) fn value_file(&self, files: &Files, field: &Field) -> Option<&File> {
        self.side_file(&Side::Values(field.clone()), files)
    }

    /// The positions at which the field has one of the keys. `None` if no sound index tells.
    pub(crate) async fn holding(
        &self,
        files: &Files,
        field: &Field,
        keys: &HashSet<Vec<u8>>,
    ) -> Result<Option<RoaringBitmap>> {
        let Some(file) = self.value_file(files, field) else { return Ok(None) };
        let mut spans = Vec::from_iter(keys.iter().map(|key| [key.clone(), key.clone()]));
        spans.sort_unstable();
        Ok(files.unless_damaged(file, look_up(files, file, &spans, usize::MAX).await)?.flatten())
    }

    /// Positions among which are all that pass. `None` for every position.
    pub(crate) fn looked_up<'a>(
        &'a self,
        files: &'a Files,
        lookup: &'a Lookup,
    ) -> BoxFuture<'a, Result<Option<RoaringBitmap>>> {
        let found = async move {
            let mut found = Vec::new();
            match lookup {
                Lookup::Within(field, spans) => {
                    let Some(file) = self.value_file(files, field) else { return Ok(None) };
                    let most_values = spans.len() + (self.row_count / ROWS_A_VALUE).max(64) as usize;
                    return Ok(files.unless_damaged(file, look_up(files, file, spans, most_values).await)?.flatten());
                }
                Lookup::All(members) | Lookup::Any(members) => {
                    for member in members {
                        found.push(self.looked_up(files, member).await?);
                    }
                }
            }
            Ok(match lookup {
                Lookup::All(_) => found.into_iter().flatten().reduce(|a, b| a & b),
                _ => found.into_iter().try_fold(RoaringBitmap::new(), |all, some| Some(all | some?)),
            })
        };
        found.boxed()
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

/// `None` if the spans hold more than `most_values`.
async fn look_up(files: &Files, file: &File, spans: &[Span], most_values: usize) -> Result<Option<RoaringBitmap>> {
    let (mut cursor, mut places) = (KeyCursor::new(KeyIndex::of_file(files, file).await?), Vec::new());
    for [low, high] in spans {
        let mut stands = cursor.seek(files, low).await?;
        while stands && cursor.at.key <= *high {
            places.push(value_index::locate_length(&cursor.index.directory, cursor.at.position));
            if places.len() > most_values {
                return Ok(None);
            }
            stands = cursor.step(files).await?;
        }
        if !stands {
            break;
        }
    }
    // A bit for each position, since a union of many sparse bitmaps copies each container again and again.
    let (mut bits, is_one) = (Vec::new(), places.len() == 1);
    for length in places {
        let place = value_index::locate_bitmap(length.clone(), &files.read(file, length).await?);
        let positions = value_index::decode_bitmap(&files.read(file, place).await?, &file.path)?;
        if is_one {
            return Ok(Some(positions));
        }
        bits.resize(bits.len().max(positions.max().unwrap_or(0) as usize / 8 + 1), 0u8);
        positions.iter().for_each(|position| bits[position as usize / 8] |= 1 << (position % 8));
        tokio::task::coop::consume_budget().await;
    }
    Ok(Some(RoaringBitmap::from_lsb0_bytes(0, &bits)))
}
