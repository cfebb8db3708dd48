//! The closures that a write gathers before it has a commit. Its own rows have provisional ids.

use std::collections::{BTreeMap, BTreeSet};

use quire_model::{Period, Result, Timestamp, VersionId, refuse};
use quire_proto::Closure;
use roaring::RoaringTreemap;

use crate::bitmaps;

/// The first few ranges each have a bitmap, and no limit. A closure of any other takes memory and WAL space.
const COMMON_RANGES: usize = 8;
const MAX_WITH_OWN_RANGE: usize = 1_000_000;

#[derive(Clone)]
pub struct Closing {
    /// Stands for the commit's time, which only the writer knows: the first instant after the snapshot's "now".
    pub at_commit: Timestamp,
    /// The outcome is right only if the commit is stamped before this.
    pub stamp_before: Timestamp,
    /// The first range is all of time, and the second starts with the commit.
    common: Vec<(Period, RoaringTreemap)>,
    others: BTreeSet<(u64, Period)>,
}

impl Closing {
    pub fn after(now: Timestamp) -> Self {
        let common = [Period::ALL, Period::since(now.next())].map(|range| (range, RoaringTreemap::new())).into();
        Self { at_commit: now.next(), stamp_before: Timestamp::NEVER, common, others: BTreeSet::new() }
    }

    /// Ends a version in a range. Returns false if this write has done just that already.
    pub fn close(&mut self, version: u64, range: Period) -> Result<bool> {
        if let Some((_, versions)) = self.common.iter_mut().find(|(common, _)| *common == range) {
            return Ok(versions.insert(version));
        }
        if self.common.len() < COMMON_RANGES {
            self.common.push((range, RoaringTreemap::from([version])));
            return Ok(true);
        }
        if self.others.len() >= MAX_WITH_OWN_RANGE {
            refuse!(
                Limit,
                "a statement replaces at most {MAX_WITH_OWN_RANGE} versions that have valid periods of their own"
            );
        }
        Ok(self.others.insert((version, range)))
    }

    /// Notes that the write took the commit to come before this time, if that is a later one.
    pub fn assume_before(&mut self, time: Timestamp) {
        if time > self.at_commit {
            self.stamp_before = self.stamp_before.min(time);
        }
    }

    /// What this write's closures leave of the version's periods.
    pub(crate) fn cut(&self, version: u64, mut periods: Vec<Period>) -> Vec<Period> {
        let common = self.common.iter().filter(|(_, versions)| versions.contains(version)).map(|(range, _)| *range);
        let least = Period { from: Timestamp::EVER, to: Timestamp::EVER };
        let others = self.others.range((version, least)..).take_while(|(named, _)| *named == version);
        for range in common.chain(others.map(|(_, range)| *range)) {
            periods = periods.into_iter().flat_map(|period| period.without(range)).collect();
        }
        periods
    }

    /// How many of the write's own rows were dropped whole.
    pub fn dropped_rows(&self) -> u64 {
        self.common[0].1.len() - self.common[0].1.rank(VersionId::PROVISIONAL - 1)
    }

    pub(crate) fn stored(&self) -> Vec<Closure> {
        let mut ranges: BTreeMap<_, _> =
            self.common.iter().filter(|(_, versions)| !versions.is_empty()).cloned().collect();
        for (version, range) in &self.others {
            ranges.entry(*range).or_default().insert(*version);
        }
        let closure = |(range, versions): (Period, RoaringTreemap)| Closure {
            versions: bitmaps::encode(versions),
            from: (range.from != self.at_commit).then_some(range.from.0),
            to: range.to.stored_end().filter(|_| range.to != self.at_commit),
            until_commit: range.to == self.at_commit,
        };
        ranges.into_iter().map(closure).collect()
    }
}
