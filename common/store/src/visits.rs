//! Which branches this node's connections are in, so that none is dropped from under one.

use std::collections::BTreeSet;
use std::sync::{Arc, Weak};
use std::time::Duration;

use parking_lot::Mutex;
use quire_model::BranchId;
use tokio::time::Instant;

/// A client may leave without a word, so a connection that has been silent for this long no longer counts.
const PRESENT_FOR: Duration = Duration::from_secs(60);

#[derive(Default)]
pub struct Visits(Mutex<Vec<Weak<Visit>>>);

pub struct Visit {
    pub branch: BranchId,
    /// `None` for a transaction, which counts until it ends.
    pub seen: Mutex<Option<Instant>>,
}

impl Visits {
    pub fn start(&self, branch: BranchId, seen: Option<Instant>) -> Arc<Visit> {
        let (visit, mut visits) = (Arc::new(Visit { branch, seen: seen.into() }), self.0.lock());
        visits.retain(|visit| visit.strong_count() > 0);
        visits.push(Arc::downgrade(&visit));
        visit
    }

    pub fn in_use(&self) -> Vec<u64> {
        let is_present = |visit: &Arc<Visit>| visit.seen.lock().is_none_or(|seen| seen.elapsed() < PRESENT_FOR);
        let visits = self.0.lock();
        let branches = visits.iter().filter_map(Weak::upgrade).filter(is_present).map(|visit| visit.branch.0);
        BTreeSet::from_iter(branches).into_iter().collect()
    }
}
