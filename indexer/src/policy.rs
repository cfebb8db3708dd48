//! Decides which of a table's segments to rewrite next.

use std::collections::BTreeMap;

use quire_model::BranchId;
use quire_proto::{Closures, File};
use quire_store::{Sizes, Standing, layout};

/// A tier's segments are within this factor of each other in rows, and are merged once there are as many.
const TIER: u32 = 4;
/// Segments with fewer rows are all of the lowest tier. Fewer dead rows than this wait for that tier's merge.
const FEW_ROWS: u32 = 1024;
/// The most segments in one step, each of which may have a row group in memory.
const MAX_GROUP: usize = 16;

#[derive(Debug, Clone, Copy, PartialEq, Eq)]
pub(crate) enum Effort {
    Busy,
    Idle,
    /// `COMPACT`.
    Full,
}

pub(crate) struct Policy {
    pub branch: BranchId,
    pub effort: Effort,
    pub sizes: Sizes,
}

impl Policy {
    /// `None` if there is nothing to do. The group is empty if only closure files are to be merged.
    pub fn next(&self, standings: Vec<Standing>, closure_files: &[Closures]) -> Option<Vec<Standing>> {
        let is_own = |file: &File| layout::origin(&file.path).is_some_and(|(branch, _)| branch == self.branch);
        let has_own_segment =
            standings.iter().flat_map(|standing| layout::written_files_of(&standing.segment)).any(is_own);
        let expired = Vec::from_iter(standings.iter().filter(|standing| self.is_mostly_expired(standing)).cloned());
        if !expired.is_empty() {
            return Some(self.bounded(expired.into_iter()));
        }
        // Rewriting a table that the branch has never written would only copy what it shares.
        if self.effort != Effort::Full
            && !has_own_segment
            && !closure_files.iter().flat_map(|closures| &closures.file).any(is_own)
        {
            return None;
        }
        let (stale, sound): (Vec<_>, Vec<_>) = standings.into_iter().partition(|standing| self.is_stale(standing));
        if !stale.is_empty() {
            // What is left of them is merged with the small segments of the present at no further cost.
            let small = sound
                .into_iter()
                .filter(|other| other.segment.ended_by.is_none() && other.segment.row_count < FEW_ROWS);
            return Some(self.bounded(stale.into_iter().chain(small.filter(|other| !self.is_full(other)))));
        }
        let mut tiers: BTreeMap<_, Vec<_>> = BTreeMap::new();
        for standing in sound.into_iter().filter(|standing| !self.is_full(standing)) {
            let tier = (standing.segment.row_count / (FEW_ROWS / TIER)).max(1).ilog(TIER);
            let tier = if self.effort == Effort::Full { 0 } else { tier };
            tiers.entry((tier, standing.segment.ended_by.is_some())).or_default().push(standing);
        }
        let (enough_segments, enough_files) =
            if self.effort == Effort::Full { (2, 1) } else { (TIER as usize, TIER as usize) };
        let crowded = tiers.into_values().find(|tier| tier.len() >= enough_segments);
        crowded
            .map(|tier| self.bounded(tier.into_iter()))
            .or_else(|| (closure_files.len() >= enough_files).then(Vec::new))
    }

    fn is_stale(&self, Standing { live, dead, lacks_index, has_expired, .. }: &Standing) -> bool {
        let is_worth = |one_in: u64| !has_expired && dead * one_in >= live + dead && *dead >= self.few_dead();
        *lacks_index
            || match self.effort {
                Effort::Busy => is_worth(5),
                Effort::Idle => is_worth(20),
                Effort::Full => *dead > 0,
            }
    }

    /// A segment that is expiring is rewritten each time that half of it has gone, however few rows that is.
    fn is_mostly_expired(&self, standing: &Standing) -> bool {
        standing.has_expired && (standing.dead >= standing.live || standing.has_last_expired)
    }

    fn few_dead(&self) -> u64 {
        u64::from(FEW_ROWS).min(self.sizes.segment_rows as u64 / 2).max(1)
    }

    /// Whether merging it with others would leave about as many segments.
    fn is_full(&self, standing: &Standing) -> bool {
        let bytes: u64 = layout::written_files_of(&standing.segment).map(|file| file.bytes).sum();
        standing.segment.row_count as usize > self.sizes.segment_rows / 2
            || bytes as usize > self.sizes.segment_bytes / 4
    }

    /// The first few, up to about two segments' worth of rows, whose closures are then all in memory.
    fn bounded(&self, standings: impl Iterator<Item = Standing>) -> Vec<Standing> {
        let mut rows = 0;
        let has_room = |standing: &Standing| {
            rows += standing.segment.row_count as usize;
            rows - (standing.segment.row_count as usize) < 2 * self.sizes.segment_rows
        };
        standings.take(MAX_GROUP).take_while(has_room).collect()
    }
}
