//! Chooses how to search one index, and shortlists the rows whose true distances must then be worked out.

use roaring::RoaringBitmap;

use super::codes::Ruler;
use super::graph::Walk;
use super::{Directory, Metric};
use crate::Best;

/// A step of a walk costs about as much as scanning this many rows.
const STEP_COST: usize = 3;
/// A walk measures about this many rows for each one that it keeps, if all are allowed.
const STEPS_A_ROW: usize = 12;
const MIN_EFFORT: usize = 48;
/// The default effort finds this share of the ten nearest on the index's own vectors: well above the promised 95%,
/// since real queries lie farther out.
const TRIED_RECALL: f64 = 0.99;
const TRIED_QUERIES: usize = 64;
const TRIED_COUNT: usize = 10;

#[derive(Debug, Clone, Copy, PartialEq, Eq)]
pub enum Precision {
    Exact,
    /// With an effort, a walk keeps that many candidates.
    Approximate(Option<usize>),
}

#[derive(Debug, Clone, Copy, PartialEq, Eq)]
pub enum Method {
    Scan,
    Walk,
}

/// The rows that may be among the nearest, given how rough their distances are.
struct Shortlist<'a> {
    ruler: &'a Ruler<'a>,
    /// How much of the worst possible error is reckoned with.
    caution: f32,
    /// By the negative of the most that each distance can be.
    surest: Best<u32>,
    limit: f32,
    /// No row that measures more can be within the limit.
    farthest: f32,
    /// Each with the least that its distance can be.
    rows: Vec<(u32, f32)>,
}

impl<'a> Shortlist<'a> {
    fn new(ruler: &'a Ruler, count: usize, caution: f32) -> Self {
        Self {
            ruler,
            caution,
            surest: Best::new(count, false),
            limit: f32::INFINITY,
            farthest: f32::INFINITY,
            rows: Vec::new(),
        }
    }

    #[inline]
    fn offer(&mut self, row: u32, measured: f32) {
        if measured <= self.farthest {
            self.weigh(row, measured);
        }
    }

    #[inline(never)]
    fn weigh(&mut self, row: u32, measured: f32) {
        let (distance, error) = self.ruler.spread(row, measured);
        if distance - self.caution * error <= self.limit {
            self.rows.push((row, distance - self.caution * error));
            self.surest.offer((-distance - self.caution * error).into(), row);
            self.limit = -self.surest.floor() as f32;
            self.farthest = self.ruler.farthest_within(self.limit, self.caution);
        }
    }

    fn scan(mut self, allowed: &RoaringBitmap) -> Vec<u32> {
        // In roaring 0.12, `next_many` skips a run of 65,536 rows, so it is never shown one.
        const SPAN: u32 = 1 << 15;
        let (ruler, mut rows) = (self.ruler, [0; Ruler::AT_ONCE]);
        for first in (0..ruler.codes.sizes.len() as u32).step_by(SPAN as usize) {
            let mut rest = allowed.range(first..first + SPAN);
            while let rows @ [_, ..] = &*rest.next_many(&mut rows) {
                ruler.measure(rows, |row, measured| self.offer(row, measured));
            }
        }
        self.finish()
    }

    fn finish(self) -> Vec<u32> {
        self.rows.into_iter().filter(|(_, least)| *least <= self.limit).map(|(row, _)| row).collect()
    }
}

impl Directory {
    /// Allowed rows among which are the `count` nearest, with their ties. Fewer only if fewer have a vector.
    pub fn shortlist(
        &self,
        query: &[f32],
        allowed: &RoaringBitmap,
        count: usize,
        precision: Precision,
    ) -> (Vec<u32>, Method) {
        let Some(coded) = self.frame.encode(query) else {
            return ((allowed - &self.nulls).iter().collect(), Method::Scan);
        };
        let uncoded = &self.nulls | &self.zeros;
        let fewer = (!uncoded.is_empty()).then(|| allowed - uncoded);
        let (coded_rows, ruler) = (
            fewer.as_ref().unwrap_or(allowed),
            Ruler { codes: &self.codes, query: &coded, is_dot: self.frame.metric == Metric::Dot },
        );
        let (caution, effort) = match precision {
            Precision::Exact => (1.0, None),
            // Errors point in all directions, and few of them along the line between two vectors.
            Precision::Approximate(effort) => {
                let usual = (self.effort > 0)
                    .then(|| self.effort.saturating_add(count.saturating_sub(TRIED_COUNT).saturating_mul(2)));
                ((3.0 / (query.len() as f32).sqrt()).min(1.0), effort.or(usual))
            }
        };
        let walked = effort.and_then(|effort| self.walked(Shortlist::new(&ruler, count, caution), coded_rows, effort));
        let method = if walked.is_some() { Method::Walk } else { Method::Scan };
        let mut rows = walked.unwrap_or_else(|| Shortlist::new(&ruler, count, caution).scan(coded_rows));
        rows.extend(&self.zeros & allowed);
        (rows, method)
    }

    /// `None` if a scan is cheaper, or is needed after all.
    fn walked(&self, mut shortlist: Shortlist, allowed: &RoaringBitmap, effort: usize) -> Option<Vec<u32>> {
        let (rows, passing) = (self.codes.sizes.len(), allowed.len() as usize);
        let (effort, budget) = (effort.max(shortlist.surest.count.saturating_add(4)), passing / STEP_COST);
        if self.graph.0.is_empty() || effort.saturating_mul(STEPS_A_ROW * rows) > budget * passing {
            return None;
        }
        let walk = Walk { ruler: shortlist.ruler, effort, budget, without: None };
        let reached = self
            .graph
            .walk(&walk, |row| passing == rows || allowed.contains(row))
            .filter(|reached| reached.len() == effort)?;
        reached.iter().for_each(|reached| shortlist.offer(reached.row(), reached.measured()));
        // If the codes cannot tell the last of them from the nearest, they have not led the walk either.
        Some(shortlist.finish()).filter(|rows| rows.len() < effort)
    }

    /// The least effort at which walks are good enough, each for a row as if that were not in the index. 0 if a scan
    /// would be as cheap.
    pub(super) fn effort_needed(&self, rows: &[u32]) -> usize {
        if self.graph.0.is_empty() {
            return 0;
        }
        let (all, is_dot) = (RoaringBitmap::from_iter(rows), self.frame.metric == Metric::Dot);
        let queries =
            Vec::from_iter(rows.iter().step_by(rows.len() / TRIED_QUERIES).map(|row| (*row, self.codes.coded(*row))));
        let trials = Vec::from_iter(queries.iter().map(|(row, query)| {
            let (ruler, mut nearest) = (Ruler { codes: &self.codes, query, is_dot }, Best::new(TRIED_COUNT, false));
            for other in
                Shortlist::new(&ruler, TRIED_COUNT + 1, 0.0).scan(&all).into_iter().filter(|other| other != row)
            {
                ruler.measure(&[other], |other, measured| nearest.offer((-measured).into(), other));
            }
            (*row, ruler, -nearest.floor() as f32)
        }));
        let is_enough = |effort: &usize| {
            let found = trials.iter().flat_map(|(row, ruler, limit)| {
                let reached = self
                    .graph
                    .walk(&Walk { ruler, effort: *effort, budget: usize::MAX, without: Some(*row) }, |_| true);
                reached.into_iter().flatten().take(TRIED_COUNT).filter(move |reached| reached.measured() <= *limit)
            });
            found.count() as f64 >= TRIED_RECALL * (TRIED_COUNT * trials.len()) as f64
        };
        let efforts = std::iter::successors(Some(MIN_EFFORT), |effort| Some(effort * 3 / 2));
        efforts.take_while(|effort| effort * STEPS_A_ROW * STEP_COST <= rows.len()).find(is_enough).unwrap_or(0)
    }
}
