//! The closures that a write gathers before it has a commit.

use std::collections::{BTreeMap, BTreeSet};

use quire_model::{Period, Result, Timestamp, refuse};
use quire_proto::Closure;
use roaring::RoaringTreemap;

use crate::bitmaps;

/// Closures from the commit on share one bitmap, and have no limit. Each other one takes memory and WAL space.
const MAX_WITH_OWN_RANGE: usize = 1_000_000;

#[derive(Debug, Clone, Copy, PartialEq, Eq, PartialOrd, Ord)]
pub(crate) enum Target {
    Version(u64),
    /// A row of the same write, counted from 0.
    OwnRow(u64),
}

#[derive(Clone, Default)]
struct Targets {
    versions: RoaringTreemap,
    own_rows: RoaringTreemap,
}

impl Targets {
    fn insert(&mut self, target: Target) -> bool {
        match target {
            Target::Version(version) => self.versions.insert(version),
            Target::OwnRow(row) => self.own_rows.insert(row),
        }
    }

    fn contains(&self, target: Target) -> bool {
        match target {
            Target::Version(version) => self.versions.contains(version),
            Target::OwnRow(row) => self.own_rows.contains(row),
        }
    }
}

#[derive(Clone)]
pub struct Closing {
    /// Stands for the commit's time, which only the writer knows: the first instant after the snapshot's "now".
    pub at_commit: Timestamp,
    /// The two ranges that nearly every closure has: from the commit on, and all of time.
    common: [(Period, Targets); 2],
    others: BTreeSet<(Target, Period)>,
}

impl Closing {
    pub fn after(now: Timestamp) -> Self {
        let common = [Period::since(now.next()), Period::ALL].map(|range| (range, Targets::default()));
        Self { at_commit: now.next(), common, others: BTreeSet::new() }
    }

    /// Ends a version in a range. Returns false if this write has done just that already.
    pub fn close_version(&mut self, version: u64, range: Period) -> Result<bool> {
        self.close(Target::Version(version), range)
    }

    pub(crate) fn close(&mut self, target: Target, range: Period) -> Result<bool> {
        if let Some((_, targets)) = self.common.iter_mut().find(|(common, _)| *common == range) {
            return Ok(targets.insert(target));
        }
        if self.others.len() >= MAX_WITH_OWN_RANGE {
            refuse!(
                Limit,
                "a statement replaces at most {MAX_WITH_OWN_RANGE} versions that have valid periods of their own"
            );
        }
        Ok(self.others.insert((target, range)))
    }

    /// What this write's closures leave of the target's periods.
    pub(crate) fn cut(&self, target: Target, mut periods: Vec<Period>) -> Vec<Period> {
        let common = self.common.iter().filter(|(_, targets)| targets.contains(target)).map(|(range, _)| *range);
        let least = Period { from: Timestamp::EVER, to: Timestamp::EVER };
        let others = self.others.range((target, least)..).take_while(|(named, _)| *named == target);
        for range in common.chain(others.map(|(_, range)| *range)) {
            periods = periods.into_iter().flat_map(|period| period.without(range)).collect();
        }
        periods
    }

    /// How many of the write's own rows were dropped whole.
    pub fn dropped_rows(&self) -> u64 {
        self.common[1].1.own_rows.len()
    }

    pub(crate) fn stored(&self) -> Vec<Closure> {
        let mut ranges: BTreeMap<Period, Targets> = self.common.iter().cloned().collect();
        for (target, range) in &self.others {
            ranges.entry(*range).or_default().insert(*target);
        }
        ranges.retain(|_, targets| !(targets.versions.is_empty() && targets.own_rows.is_empty()));
        let closure = |(range, targets): (Period, Targets)| Closure {
            versions: bitmaps::encode(targets.versions),
            own_rows: bitmaps::encode(targets.own_rows),
            from: (range.from != self.at_commit).then_some(range.from.0),
            to: range.to.stored_end(),
            stamp: None,
        };
        ranges.into_iter().map(closure).collect()
    }
}
