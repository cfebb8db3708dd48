//! Sets of version ids as they are stored, and sets of positions as readers want them.

use std::ops::Range;

use bytes::Bytes;
use quire_model::{Result, error};
use roaring::{RoaringBitmap, RoaringTreemap};

pub fn encode(mut versions: RoaringTreemap) -> Bytes {
    let mut bytes = Vec::new();
    if !versions.is_empty() {
        versions.optimize();
        versions.serialize_into(&mut bytes).expect("writing to memory cannot fail");
    }
    bytes.into()
}

pub fn decode(bytes: &[u8]) -> Result<RoaringTreemap> {
    if bytes.is_empty() {
        return Ok(RoaringTreemap::new());
    }
    RoaringTreemap::deserialize_from(bytes).map_err(|cause| error!(Damaged, "a set of versions is damaged: {cause}"))
}

/// Only for ids of one epoch. Those of two lie so far apart that the set would take hundreds of megabytes.
pub fn versions(range: Range<u64>) -> RoaringTreemap {
    let mut versions = RoaringTreemap::new();
    versions.insert_range(range);
    versions
}

pub fn within(versions: &RoaringTreemap, range: Range<u64>) -> RoaringTreemap {
    let mut within = versions.clone();
    within.remove_range(range.end..);
    within.remove_range(..range.start);
    within
}

/// The intersection. Roaring's own starts by copying one of the two.
pub fn shared(a: &RoaringTreemap, b: &RoaringTreemap) -> RoaringTreemap {
    let mut others = b.bitmaps().peekable();
    let with_other = |(high, own): (u32, &RoaringBitmap)| {
        while others.next_if(|(other, _)| *other < high).is_some() {}
        let (_, other) = others.next_if(|(other, _)| *other == high)?;
        (own.min() <= other.max() && other.min() <= own.max()).then(|| (high, own & other))
    };
    RoaringTreemap::from_bitmaps(a.bitmaps().filter_map(with_other).filter(|(_, both)| !both.is_empty()))
}

pub fn any_within(versions: &RoaringTreemap, range: Range<u64>) -> bool {
    let before = |end: u64| end.checked_sub(1).map_or(0, |last| versions.rank(last));
    before(range.start) < before(range.end)
}

pub fn positions(range: Range<u32>) -> RoaringBitmap {
    let mut positions = RoaringBitmap::new();
    positions.insert_range(range);
    positions
}

/// The runs of consecutive members, ascending.
pub fn runs(positions: &RoaringBitmap) -> impl Iterator<Item = Range<u64>> {
    let mut members = positions.iter();
    std::iter::from_fn(move || members.next_range()).map(|run| u64::from(*run.start())..u64::from(*run.end()) + 1)
}

pub fn version_runs(versions: &RoaringTreemap) -> impl Iterator<Item = Range<u64>> {
    versions.bitmaps().flat_map(|(high, low)| {
        let base = u64::from(high) << 32;
        runs(low).map(move |run| base + run.start..base + run.end)
    })
}

/// The positions, counted from `first`.
pub fn shifted_down(positions: &RoaringBitmap, first: u32) -> RoaringBitmap {
    let mut bits = vec![0u8; positions.max().map_or(0, |last| (last - first) as usize / 8 + 1)];
    for run in runs(positions) {
        let (mut row, end) = (run.start as usize - first as usize, run.end as usize - first as usize);
        while row < end {
            let count = (8 - row % 8).min(end - row);
            bits[row / 8] |= u8::MAX >> (8 - count) << (row % 8);
            row += count;
        }
    }
    RoaringBitmap::from_lsb0_bytes(0, &bits)
}

#[cfg(test)]
mod tests {
    use super::*;

    #[test]
    fn a_range_over_any_number_of_epochs_is_never_made_a_set() {
        let ids = [0, 5, 1 << 37, (1 << 37) + 1, 1 << 62];
        for (start, end) in ids.into_iter().flat_map(|start| ids.map(|end| (start, end + 1))) {
            let expected = RoaringTreemap::from_iter(ids.into_iter().filter(|id| (start..end).contains(id)));
            assert_eq!(within(&ids.into(), start..end), expected);
            assert_eq!(shared(&ids.into(), &(&expected | RoaringTreemap::from([3, 1 << 40]))), expected);
            assert_eq!(any_within(&ids.into(), start..end), !expected.is_empty());
        }
        assert!(!any_within(&ids.into(), 6..1 << 37));
    }
}
