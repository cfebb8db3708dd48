//! The value index: for each value of one field, a bitmap of the positions that hold it.
//!
//! It is a key index from each value to the place of its bitmap, and then the bitmaps. A list counts as its items.

use std::collections::HashMap;
use std::ops::Range;

use arrow::array::{Array, ArrayRef, AsArray};
use bytes::Bytes;
use quire_model::envelope::{Format, HEADER_BYTES};
use quire_model::{Result, Type, error};
use roaring::RoaringBitmap;
use sha2::{Digest, Sha256};

use crate::key_index::{self, Directory};
use crate::keys::encoder;

const FORMAT: Format = Format { magic: *b"QVAL", version: 1 };
/// Each bitmap follows its length.
const LENGTH_BYTES: u64 = 4;

/// The key of NULL. Every other starts with one of the two marks below.
pub const NULL: &[u8] = &[0];
const WHOLE: u8 = 1;
const HASHED: u8 = 2;
const MAX_WHOLE_BYTES: usize = 64;

/// Whether two values of the type, or two of its items, are equal just when their keys are.
pub fn holds(ty: &Type) -> bool {
    let item = if let Type::List(item) = ty { item } else { ty };
    item.is_ordered() && *item != Type::Float
}

/// Calls `found` with each row and the key of each of its values. A NULL inside a list has none.
pub fn each_key(column: &ArrayRef, mut found: impl FnMut(usize, &[u8])) -> Result<()> {
    let lists = column.as_list_opt::<i32>();
    let values = lists.map_or(column, |lists| lists.values());
    let (encode, mut key) = (encoder(values)?, Vec::new());
    for row in 0..column.len() {
        if column.is_null(row) {
            found(row, NULL);
            continue;
        }
        let ends = lists.map(|lists| &lists.value_offsets()[row..]);
        let places = ends.map_or(row..row + 1, |ends| ends[0] as usize..ends[1] as usize);
        for place in places.filter(|place| lists.is_none() || values.is_valid(*place)) {
            key.clear();
            key.push(WHOLE);
            encode(place, &mut key);
            if key.len() > MAX_WHOLE_BYTES {
                key = [&[HASHED], Sha256::digest(&key).as_slice()].concat();
            }
            found(row, &key);
        }
    }
    Ok(())
}

/// Keys from one to another, both included.
pub type Span = [Vec<u8>; 2];

/// Spans, in order, that hold the key of every value from this one up, or with `is_upper` of every value up to it.
/// They hold some others too: the keys of long values and of NaN say nothing of their order.
pub fn spans_from(bound: &ArrayRef, is_upper: bool) -> Result<Vec<Span>> {
    let (mut key, past_numbers) = (vec![WHOLE], [&[WHOLE][..], &(f64::NAN.to_bits() | 1 << 63).to_be_bytes()].concat());
    encoder(bound)?(0, &mut key);
    let unordered = if bound.data_type().is_floating() { past_numbers } else { vec![HASHED] };
    let end = vec![HASHED + 1];
    Ok(match is_upper {
        true if key < unordered => vec![[vec![WHOLE], key], [unordered, end]],
        true => vec![[vec![WHOLE], end]],
        false if key < unordered => vec![[key, end]],
        false => vec![[vec![WHOLE], end]],
    })
}

#[derive(Default)]
pub struct Builder {
    positions: HashMap<Box<[u8]>, Vec<u32>>,
    rows: u32,
}

impl Builder {
    pub fn push(&mut self, column: &ArrayRef) -> Result<()> {
        let Self { positions, rows } = self;
        each_key(column, |row, key| match positions.get_mut(key) {
            Some(known) => known.push(*rows + row as u32),
            None => drop(positions.insert(key.into(), vec![*rows + row as u32])),
        })?;
        *rows += column.len() as u32;
        Ok(())
    }

    pub fn finish(self) -> Result<Bytes> {
        let mut values: Vec<_> = self.positions.iter().collect();
        values.sort_unstable_by_key(|(key, _)| *key);
        let (mut entries, mut bitmaps) = (Vec::new(), Vec::new());
        for (key, positions) in values {
            let mut positions: RoaringBitmap = positions.iter().collect();
            positions.optimize();
            let place = u32::try_from(bitmaps.len()).map_err(|_| error!(Limit, "a value index is over 4 GiB"))?;
            entries.push((key.as_ref(), place));
            bitmaps.extend((positions.serialized_size() as u32).to_le_bytes());
            positions.serialize_into(&mut bitmaps)?;
        }
        Ok([&key_index::of_entries(entries).0[..], &FORMAT.seal(&[&bitmaps])].concat().into())
    }
}

/// Where the length of a bitmap lies, from the number that the key index has for its value.
pub fn locate_length(keys: &Directory, number: u32) -> Range<u64> {
    let start = keys.index_bytes() + HEADER_BYTES as u64 + u64::from(number);
    start..start + LENGTH_BYTES
}

/// Where the bitmap lies, from the place and the bytes of its length.
pub fn locate_bitmap(place: Range<u64>, length: &[u8]) -> Range<u64> {
    place.end..place.end + u64::from(length.first_chunk().map_or(0, |length| u32::from_le_bytes(*length)))
}

pub fn decode_bitmap(bytes: &[u8], name: &str) -> Result<RoaringBitmap> {
    RoaringBitmap::deserialize_from(bytes).map_err(|cause| error!(Damaged, "{name} is damaged: {cause}"))
}
