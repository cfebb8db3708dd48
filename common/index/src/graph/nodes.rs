//! Numbers a graph's nodes in the order of their keys.

use std::cmp::Ordering;
use std::sync::Arc;

use arrow::array::{Array, ArrayRef, AsArray, UInt32Array, make_comparator};
use arrow::compute::{SortOptions, concat, sort_to_indices, take};
use quire_model::{Result, refuse};

/// The distinct keys of each side, in order. A graph has one side, or two if its edges lead from one table to another.
pub struct Nodes(pub(super) Vec<ArrayRef>);

impl Nodes {
    /// Also gives the number of each value, in the shape of `sides`. Each side has at least one column.
    pub(super) fn of(sides: &[Vec<ArrayRef>]) -> Result<(Self, Vec<Vec<u32>>)> {
        let (mut nodes, mut numbers) = (Self(Vec::new()), Vec::new());
        for columns in sides {
            let all = concat(&Vec::from_iter(columns.iter().map(AsRef::as_ref)))?;
            if all.len() + nodes.count() as usize >= u32::MAX as usize {
                refuse!(Limit, "a graph has fewer than 2 billion edges");
            }
            let (compare, first) = (make_comparator(&all, &all, SortOptions::default())?, nodes.count());
            let (mut distinct, mut own) = (Vec::<u32>::new(), vec![0; all.len()]);
            for place in sort_to_indices(&all, None, None)?.values() {
                if distinct.last().is_none_or(|last| compare(*last as usize, *place as usize).is_ne()) {
                    distinct.push(*place);
                }
                own[*place as usize] = first + distinct.len() as u32 - 1;
            }
            let keys = take(&all, &UInt32Array::from(distinct), None)?;
            nodes.0.push(keys.as_string_view_opt().map_or(keys.clone(), |texts| Arc::new(texts.gc())));
            numbers.push(own);
        }
        Ok((nodes, numbers))
    }

    pub fn count(&self) -> u32 {
        self.0.iter().map(|keys| keys.len() as u32).sum()
    }

    pub fn sides(&self) -> &[ArrayRef] {
        &self.0
    }

    /// The number of a side's first node.
    pub(super) fn first_of(&self, side: usize) -> u32 {
        self.0[..side].iter().map(|keys| keys.len() as u32).sum()
    }

    /// A node's side, and its place there.
    pub(super) fn place(&self, node: u32) -> (usize, u32) {
        node.checked_sub(self.0[0].len() as u32).map_or((0, node), |place| (1, place))
    }

    /// For each key, its node, or else the first node that comes after it.
    pub fn find(&self, side: usize, keys: &dyn Array) -> Result<Vec<Result<u32, u32>>> {
        let (compare, first) = (make_comparator(&self.0[side], keys, SortOptions::default())?, self.first_of(side));
        let search = |row: usize| {
            let (mut low, mut high) = (0, self.0[side].len());
            while low < high {
                let middle = low.midpoint(high);
                match compare(middle, row) {
                    Ordering::Less => low = middle + 1,
                    Ordering::Equal => return Ok(first + middle as u32),
                    Ordering::Greater => high = middle,
                }
            }
            Err(first + low as u32)
        };
        Ok((0..keys.len()).map(search).collect())
    }
}
