//! Keeps the best few of the hits that it is offered.

use std::cmp::Ordering;
use std::collections::BinaryHeap;

/// The higher score is the better, and then the lower id.
#[derive(Debug, Clone, Copy, PartialEq)]
pub struct Hit<T> {
    pub score: f64,
    pub id: T,
}

impl<T: Ord> Eq for Hit<T> {}

impl<T: Ord> Ord for Hit<T> {
    fn cmp(&self, other: &Self) -> Ordering {
        other.score.total_cmp(&self.score).then_with(|| self.id.cmp(&other.id))
    }
}

impl<T: Ord> PartialOrd for Hit<T> {
    fn partial_cmp(&self, other: &Self) -> Option<Ordering> {
        Some(self.cmp(other))
    }
}

pub struct Best<T> {
    pub count: usize,
    /// Whether it also keeps every hit that scores the same as the last one.
    keeps_ties: bool,
    /// The worst is on top.
    kept: BinaryHeap<Hit<T>>,
    ties: Vec<Hit<T>>,
}

impl<T: Ord + Copy> Best<T> {
    pub fn new(count: usize, keeps_ties: bool) -> Self {
        Self { count: count.max(1), keeps_ties, kept: BinaryHeap::new(), ties: Vec::new() }
    }

    /// No lower score can be kept any more.
    pub fn floor(&self) -> f64 {
        self.kept.peek().filter(|_| self.kept.len() == self.count).map_or(f64::NEG_INFINITY, |worst| worst.score)
    }

    pub fn offer(&mut self, score: f64, id: T) {
        let (mut hit, before) = (Hit { score, id }, self.floor());
        if self.kept.len() < self.count {
            return self.kept.push(hit);
        }
        if let Some(mut worst) = self.kept.peek_mut().filter(|worst| hit < **worst) {
            std::mem::swap(&mut *worst, &mut hit);
        }
        if self.floor() > before {
            self.ties.clear();
        } else if self.keeps_ties && hit.score == before {
            self.ties.push(hit);
        }
    }

    /// The best first.
    pub fn finish(mut self) -> Vec<Hit<T>> {
        self.ties.extend(self.kept);
        self.ties.sort_unstable();
        self.ties
    }
}

#[cfg(test)]
mod tests {
    use super::*;

    #[test]
    fn ties_with_the_last_are_kept_only_if_asked_for() {
        let ids = |keeps_ties| {
            let mut best = Best::new(2, keeps_ties);
            [1.0, 1.0, 1.0, 2.0, 2.0, 0.5, 3.0, 2.0].into_iter().zip(0..).for_each(|(score, id)| best.offer(score, id));
            Vec::from_iter(best.finish().iter().map(|hit| hit.id))
        };
        assert_eq!((ids(false), ids(true)), (vec![6, 3], vec![6, 3, 4, 7]));
    }
}
