//! Encodes the key of each row as bytes that compare as the values do.
//!
//! The encoding is stored, so it is ours: Arrow's row format may change between releases.

use std::cmp::Ordering;

use arrow::array::{Array, ArrayRef, AsArray};
use arrow::datatypes::{DataType, Date32Type, Decimal128Type, Float64Type, Int64Type, TimestampMicrosecondType};
use quire_model::{Result, error, limits, refuse};

/// The keys of some rows, in the rows' order. A row with a NULL among its values has none.
#[derive(Debug, Default)]
pub struct Keys {
    bytes: Vec<u8>,
    ends: Vec<usize>,
}

type Encoder<'a> = Box<dyn Fn(usize, &mut Vec<u8>) + 'a>;

/// The order of two keys' bytes. Most pairs differ in their first eight, which spares a call of `memcmp`.
#[inline]
pub fn compare_keys(a: &[u8], b: &[u8]) -> Ordering {
    match (a.first_chunk(), b.first_chunk()) {
        (Some(a), Some(b)) if a != b => u64::from_be_bytes(*a).cmp(&u64::from_be_bytes(*b)),
        _ => a.cmp(b),
    }
}

impl Keys {
    pub fn of(columns: &[ArrayRef]) -> Result<Self> {
        let mut keys = Self::default();
        keys.append(columns)?;
        Ok(keys)
    }

    pub fn append(&mut self, columns: &[ArrayRef]) -> Result<()> {
        let encoders = columns.iter().map(encoder).collect::<Result<Vec<_>>>()?;
        let with_nulls: Vec<_> = columns.iter().filter(|column| column.null_count() > 0).collect();
        for row in 0..columns.first().map_or(0, |column| column.len()) {
            let start = self.bytes.len();
            if with_nulls.iter().all(|column| column.is_valid(row)) {
                encoders.iter().for_each(|encode| encode(row, &mut self.bytes));
            }
            if self.bytes.len() - start > limits::KEY_BYTES {
                return Err(error!(Limit, "a key or unique value is at most {} bytes", limits::KEY_BYTES).at_row(row));
            }
            self.ends.push(self.bytes.len());
        }
        Ok(())
    }

    pub fn rows(&self) -> usize {
        self.ends.len()
    }

    pub fn memory_bytes(&self) -> usize {
        self.bytes.len() + size_of_val(self.ends.as_slice())
    }

    pub fn get(&self, row: usize) -> Option<&[u8]> {
        let start = row.checked_sub(1).map_or(0, |before| self.ends[before]);
        Some(&self.bytes[start..self.ends[row]]).filter(|key| !key.is_empty())
    }

    /// Each key with its row.
    pub fn iter(&self) -> impl Iterator<Item = (&[u8], u32)> {
        (0..self.rows()).filter_map(|row| Some((self.get(row)?, row as u32)))
    }

    /// The distinct keys, in order.
    pub fn sorted(&self) -> Vec<&[u8]> {
        let mut keys: Vec<_> = self.iter().map(|(key, _)| key).collect();
        keys.sort_unstable_by(|a, b| compare_keys(a, b));
        keys.dedup();
        keys
    }
}

pub(crate) fn encoder(column: &ArrayRef) -> Result<Encoder<'_>> {
    fn signed(values: &[i64]) -> Encoder<'_> {
        Box::new(|row, out| out.extend((values[row] ^ i64::MIN).to_be_bytes()))
    }
    Ok(match column.data_type() {
        DataType::Int64 => signed(column.as_primitive::<Int64Type>().values()),
        DataType::Timestamp(..) => signed(column.as_primitive::<TimestampMicrosecondType>().values()),
        DataType::Date32 => {
            let days = column.as_primitive::<Date32Type>();
            Box::new(|row, out| out.extend((days.value(row) ^ i32::MIN).to_be_bytes()))
        }
        DataType::Decimal128(..) => {
            let decimals = column.as_primitive::<Decimal128Type>();
            Box::new(|row, out| out.extend((decimals.value(row) ^ i128::MIN).to_be_bytes()))
        }
        DataType::Float64 => {
            let floats = column.as_primitive::<Float64Type>();
            Box::new(|row, out| {
                // The two zeros are one key, and so are all NaNs.
                let bits = if floats.value(row).is_nan() { f64::NAN } else { floats.value(row) + 0.0 }.to_bits();
                out.extend(if bits >> 63 == 1 { !bits } else { bits | 1 << 63 }.to_be_bytes());
            })
        }
        DataType::Boolean => Box::new(|row, out| out.push(column.as_boolean().value(row).into())),
        DataType::Utf8View => {
            let text = column.as_string_view();
            Box::new(|row, out| terminated(text.value(row).as_bytes(), out))
        }
        DataType::Utf8 => Box::new(|row, out| terminated(column.as_string::<i32>().value(row).as_bytes(), out)),
        DataType::Binary => Box::new(|row, out| terminated(column.as_binary::<i32>().value(row), out)),
        other => refuse!(TypeMismatch, "a key cannot hold a value of type {other}"),
    })
}

/// `00 00` ends the value, and a zero inside it is `00 FF`, so a value sorts before its extensions.
fn terminated(value: &[u8], out: &mut Vec<u8>) {
    for (place, piece) in value.split(|byte| *byte == 0).enumerate() {
        if place > 0 {
            out.extend([0, 0xFF]);
        }
        out.extend_from_slice(piece);
    }
    out.extend([0, 0]);
}

#[cfg(test)]
mod tests {
    use std::sync::Arc;

    use arrow::array::{Float64Array, Int64Array, StringViewArray};

    use super::*;

    #[test]
    fn keys_compare_as_their_values_do() {
        let ascending: [Vec<ArrayRef>; 3] = [
            vec![Arc::new(Int64Array::from(vec![i64::MIN, -1, 0, 255, 256, i64::MAX]))],
            vec![Arc::new(Float64Array::from(vec![f64::NEG_INFINITY, -1.5, -1e-300, 0.0, 2.0, f64::NAN]))],
            vec![
                Arc::new(StringViewArray::from(vec!["", "a", "a", "a\0", "a\0\0", "ab"])),
                Arc::new(Int64Array::from(vec![9, -1, i64::MAX, i64::MIN, 0, 0])),
            ],
        ];
        for columns in ascending {
            assert!(Keys::of(&columns).unwrap().iter().is_sorted_by(|a, b| a.0 < b.0), "{columns:?}");
        }
    }

    #[test]
    fn keys_of_any_lengths_are_in_the_order_of_their_bytes() {
        let with =
            |length: usize, place: usize, byte: u8| (0..length).map(move |at| if at == place { byte } else { 1 });
        let of_length = |length| (0..=length).flat_map(move |at| [0, 255].map(|byte| with(length, at, byte).collect()));
        let keys: Vec<Vec<u8>> = (0..11).flat_map(of_length).collect();
        keys.iter().for_each(|a| keys.iter().for_each(|b| assert_eq!(compare_keys(a, b), a.cmp(b))));
    }

    #[test]
    fn the_stored_encoding_is_fixed_and_null_has_no_key() {
        let ints: ArrayRef = Arc::new(Int64Array::from(vec![Some(1), None]));
        let keys = Keys::of(&[ints, Arc::new(StringViewArray::from(vec!["a\0", "b"]))]).unwrap();
        assert_eq!(keys.get(0).unwrap(), [0x80, 0, 0, 0, 0, 0, 0, 1, b'a', 0, 0xFF, 0, 0]);
        assert_eq!(keys.get(1), None);
    }
}
