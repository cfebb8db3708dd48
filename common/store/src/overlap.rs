//! Keeps the rule that a key has at most one version at any pair of times.
//!
//! The key indexes of the new and the existing parts are merged, skipping wherever only one of them has keys. So one
//! row costs a look-up, and a load of any size costs at most one pass in constant memory.

use std::cmp::Ordering;
use std::collections::{BTreeMap, BinaryHeap};
use std::sync::Arc;

use arrow::array::ArrayRef;
use futures::TryStreamExt;
use quire_model::convert::value_text;
use quire_model::names::printable;
use quire_model::{Error, Field, Period, Result, Timestamp, error};

use crate::closing::Target;
use crate::closures::fragments;
use crate::key_cursor::KeyCursor;
use crate::{Closing, Part, TableReader, bitmaps};

/// What a new row does to a version, or an earlier new row, whose key and period it shares.
#[derive(Debug, Clone, Copy, PartialEq, Eq)]
pub enum OnOverlap {
    Refuse,
    Replace,
    Skip,
}

/// One row's values of some fields, as `(a, b) = (1, x)`.
pub fn key_text(fields: &[Field], columns: &[ArrayRef], row: usize) -> String {
    let names: Vec<_> = fields.iter().map(|field| field.name.as_str()).collect();
    let values: Vec<_> =
        columns.iter().map(|column| value_text(column, row).chars().take(120).collect::<String>()).collect();
    printable(&format!("({}) = ({})", names.join(", "), values.join(", ")))
}

/// Refuses fields whose values two versions share somewhere in the window.
pub async fn check_unique(table: &TableReader, fields: &[Field], window: Period) -> Result<()> {
    let nothing = TableReader { parts: [].into(), ..table.clone() };
    let settled = Closing::after(window.from).settle(&nothing, table, fields, window, OnOverlap::Refuse).await;
    settled.map(drop).map_err(|error| Error { row: None, ..error })
}

impl Closing {
    /// Applies the rule, within the window, to each new row in turn, and gathers the closures that follow.
    ///
    /// The outcome assumed that the commit comes before the returned time, if there is one.
    pub async fn settle(
        &mut self,
        existing: &TableReader,
        new: &TableReader,
        fields: &[Field],
        window: Period,
        rule: OnOverlap,
    ) -> Result<Option<Timestamp>> {
        let mut sides = [existing, new].map(|table| Side { table, periods: vec![None; table.parts.len()] });
        let (mut merge, mut stamp_before) = (Merge::new(existing, new, fields).await?, Timestamp::NEVER);
        while let Some(entries) = merge.next_shared_key().await? {
            let (old, fresh) = entries.split_at(entries.partition_point(|entry| !entry.is_new));
            let mut rows = Vec::with_capacity(fresh.len());
            for entry in fresh {
                let (version, periods) = sides[1].periods(*entry, window).await?;
                rows.push((*entry, Target::OwnRow(version), self.cut(Target::OwnRow(version), periods)));
            }
            let starts = || rows.iter().flat_map(|(.., periods)| periods).map(|period| period.from);
            // A version that ends with the commit is clear of a row that starts later only while that is so.
            stamp_before = starts().filter(|start| *start > self.at_commit).fold(stamp_before, Timestamp::min);
            let Some(earliest) = starts().min() else { continue };
            let mut held = Held::default();
            for entry in old {
                let (version, periods) = sides[0].periods(*entry, Period::since(earliest)).await?;
                self.cut(Target::Version(version), periods)
                    .into_iter()
                    .for_each(|period| held.add(period, Target::Version(version)));
            }
            for (entry, row, periods) in rows {
                match rule {
                    OnOverlap::Replace => {
                        for period in &periods {
                            held.clear(*period)
                                .into_iter()
                                .try_for_each(|target| self.close(target, *period).map(drop))?;
                        }
                    }
                    _ if periods.iter().all(|period| held.overlapping(*period).next().is_none()) => {}
                    OnOverlap::Refuse => return Err(duplicate(new, entry, fields).await?),
                    OnOverlap::Skip => {
                        self.close(row, Period::ALL)?;
                        continue;
                    }
                }
                periods.into_iter().for_each(|period| held.add(period, row));
            }
        }
        Ok((rule != OnOverlap::Replace && stamp_before != Timestamp::NEVER).then_some(stamp_before))
    }
}

async fn duplicate(new: &TableReader, entry: Entry, fields: &[Field]) -> Result<Error> {
    let part = &new.parts[entry.part];
    let mut rows = part.read(&new.files, fields.into(), bitmaps::positions(entry.position..entry.position + 1)).await?;
    let key = rows.try_next().await?.map(|row| key_text(fields, row.columns(), 0)).unwrap_or_default();
    Ok(error!(DuplicateKey, "duplicate key {key}").at_row(part.version_at(entry.position) as usize))
}

/// The stretches of time in which one key is taken, and by what. They never overlap.
#[derive(Default)]
struct Held(BTreeMap<Timestamp, (Period, Target)>);

impl Held {
    fn add(&mut self, period: Period, target: Target) {
        self.0.insert(period.from, (period, target));
    }

    fn overlapping(&self, period: Period) -> impl Iterator<Item = (Period, Target)> {
        self.0.range(..period.to).rev().map(|(_, held)| *held).take_while(move |(held, _)| held.to > period.from)
    }

    /// Frees the period, and returns what held any of it.
    fn clear(&mut self, period: Period) -> Vec<Target> {
        let overlapping: Vec<_> = self.overlapping(period).collect();
        for (held, target) in &overlapping {
            self.0.remove(&held.from);
            held.without(period).for_each(|piece| self.add(piece, *target));
        }
        overlapping.into_iter().map(|(_, target)| target).collect()
    }
}

struct Side<'a> {
    table: &'a TableReader,
    /// By part, once they were needed.
    periods: Vec<Option<Arc<Vec<Period>>>>,
}

impl Side<'_> {
    /// The entry's version, and where in the window it holds.
    async fn periods(&mut self, entry: Entry, window: Period) -> Result<(u64, Vec<Period>)> {
        let part: &Arc<Part> = &self.table.parts[entry.part];
        let own = match (part.shared_period(), &mut self.periods[entry.part]) {
            (Some(period), _) => period,
            _ if part.covers(window) => window,
            (_, Some(periods)) => periods[entry.position as usize],
            (_, unread) => unread.insert(part.periods(&self.table.files).await?)[entry.position as usize],
        };
        let version = part.version_at(entry.position);
        let left = fragments(&self.table.closures, version, own, window);
        Ok((version, left.into_iter().map(|fragment| fragment.period.intersection(window)).collect()))
    }
}

/// Sorts existing versions first, then new rows in the order of their write.
#[derive(Debug, Clone, Copy, PartialEq, Eq, PartialOrd, Ord)]
struct Entry {
    is_new: bool,
    part: usize,
    position: u32,
}

/// Orders so that a `BinaryHeap` gives the lowest key first.
struct Lane {
    cursor: KeyCursor,
    part: usize,
}

impl Ord for Lane {
    fn cmp(&self, other: &Self) -> Ordering {
        other.cursor.at.key.cmp(&self.cursor.at.key)
    }
}

impl PartialOrd for Lane {
    fn partial_cmp(&self, other: &Self) -> Option<Ordering> {
        Some(self.cmp(other))
    }
}

impl PartialEq for Lane {
    fn eq(&self, other: &Self) -> bool {
        self.cmp(other).is_eq()
    }
}

impl Eq for Lane {}

struct Merge<'a> {
    files: &'a crate::Files,
    old: BinaryHeap<Box<Lane>>,
    new: BinaryHeap<Box<Lane>>,
    key: Vec<u8>,
}

impl<'a> Merge<'a> {
    async fn new(existing: &'a TableReader, new: &TableReader, fields: &[Field]) -> Result<Self> {
        let mut merge =
            Self { files: &existing.files, old: BinaryHeap::new(), new: BinaryHeap::new(), key: Vec::new() };
        for (part, rows) in new.parts.iter().enumerate() {
            let mut cursor = KeyCursor::new(rows.index(merge.files, fields).await?);
            if cursor.step(merge.files).await? {
                merge.new.push(Box::new(Lane { cursor, part }));
            }
        }
        let low = merge.new.peek().map(|lane| lane.cursor.at.key.clone());
        let high = merge.new.iter().map(|lane| lane.cursor.index.directory.key_range().1).max();
        let Some((low, high)) = low.zip(high) else { return Ok(merge) };
        for (part, rows) in existing.parts.iter().enumerate() {
            if rows.may_hold(fields, &low, &high) {
                let mut cursor = KeyCursor::new(rows.index(merge.files, fields).await?);
                if cursor.seek(merge.files, &low).await? {
                    merge.old.push(Box::new(Lane { cursor, part }));
                }
            }
        }
        Ok(merge)
    }

    /// Every entry of the next key that a new row shares with any other entry.
    async fn next_shared_key(&mut self) -> Result<Option<Vec<Entry>>> {
        let mut entries = Vec::new();
        while let Some(mut lane) = self.new.pop() {
            tokio::task::coop::consume_budget().await;
            self.key.clone_from(&lane.cursor.at.key);
            while self.old.peek().is_some_and(|behind| behind.cursor.at.key < self.key)
                && let Some(mut behind) = self.old.pop()
            {
                if behind.cursor.seek(self.files, &self.key).await? {
                    self.old.push(behind);
                }
            }
            let others = self.old.peek().into_iter().chain(self.new.peek());
            let next_elsewhere = others.map(|other| other.cursor.at.key.as_slice()).min();
            if !lane.cursor.index.directory.has_repeats() && next_elsewhere != Some(&self.key) {
                if let Some(next) = next_elsewhere
                    && lane.cursor.seek(self.files, next).await?
                {
                    self.new.push(lane);
                }
                continue;
            }
            self.new.push(lane);
            entries.clear();
            for (is_new, lanes) in [(false, &mut self.old), (true, &mut self.new)] {
                while lanes.peek().is_some_and(|lane| lane.cursor.at.key == self.key)
                    && let Some(mut lane) = lanes.pop()
                {
                    entries.push(Entry { is_new, part: lane.part, position: lane.cursor.at.position });
                    if lane.cursor.step(self.files).await? {
                        lanes.push(lane);
                    }
                }
            }
            if entries.len() > 1 {
                entries.sort_unstable();
                return Ok(Some(entries));
            }
        }
        Ok(None)
    }
}
