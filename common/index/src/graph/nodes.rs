//! Numbers a graph's nodes in the order of their keys.

use std::cmp::Ordering;
use std::sync::Arc;

use arrow::array::{Array, ArrayRef, AsArray, UInt32Array, make_comparator};
use arrow::compute::{SortOptions, concat, sort_to_indices, take};
use quire_model::{Result, refuse};

/// The distinct keys of each side, in order. A graph has one side, or two if its edges lead from one table to another.
pub struct Nodes {
    sides: Vec<ArrayRef>,
    /// How many the first side has, and how many there are in all.
    on_first_side: u32,
    count: u32,
}

impl Nodes {
    pub(super) fn new(sides: Vec<ArrayRef>) -> Self {
        let mut counts = sides.iter().map(|keys| keys.len() as u32);
        Self { count: counts.clone().sum(), on_first_side: counts.next().unwrap_or(0), sides }
    }

    /// Also gives the number of each value, in the shape of `sides`. Each side has at least one column.
    pub(super) fn of(sides: &[Vec<ArrayRef>]) -> Result<(Self, Vec<Vec<u32>>)> {
        let (mut nodes, mut numbers) = (Self::new(Vec::new()), Vec::new());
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
            nodes.sides.push(keys.as_string_view_opt().map_or(keys.clone(), |texts| Arc::new(texts.gc())));
            nodes = Self::new(nodes.sides);
            numbers.push(own);
        }
        Ok((nodes, numbers))
    }

    #[inline]
    pub fn count(&self) -> u32 {
        self.count
    }

    pub fn sides(&self) -> &[ArrayRef] {
        &self.sides
    }

    /// The number of a side's first node.
    pub(super) fn first_of(&self, side: usize) -> u32 {
        if side == 0 { 0 } else { self.on_first_side }
    }

    /// A node's side, and its place there.
    pub(super) fn place(&self, node: u32) -> (usize, u32) {
        node.checked_sub(self.on_first_side).map_or((0, node), |place| (1, place))
    }

    /// For each key, its node, or else the first node that comes after it.
    pub fn find(&self, side: usize, keys: &dyn Array) -> Result<Vec<Result<u32, u32>>> {
        let (compare, first) = (make_comparator(&self.sides[side], keys, SortOptions::default())?, self.first_of(side));
        let search = |row: usize| {
            let (mut low, mut high) = (0, self.sides[side].len());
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
