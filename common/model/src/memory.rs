//! The one budget from which a node's statements, tails and index builds take their memory.
//!
//! A tenth of it is kept for small claims, so that large work never starves a read by key. Large work that finds the
//! rest taken waits in one line, in the order in which it came.

use std::sync::Arc;
use std::sync::atomic::{AtomicUsize, Ordering};
use std::time::Duration;

use parking_lot::Mutex;
use tokio::sync::Notify;

use crate::{Error, Result, error, refuse};

const SMALL_BYTES: usize = 1 << 20;
const MAX_WAITING: usize = 1024;
/// How long the first in line waits.
const PATIENCE: Duration = Duration::from_secs(120);

pub struct Budget {
    bytes: usize,
    taken: Mutex<Taken>,
    line: tokio::sync::Mutex<()>,
    waiting: AtomicUsize,
    freed: Notify,
}

#[derive(Default, Clone, Copy)]
struct Taken {
    small: usize,
    large: usize,
}

impl Taken {
    fn by(&mut self, claim_bytes: usize) -> &mut usize {
        if claim_bytes <= SMALL_BYTES { &mut self.small } else { &mut self.large }
    }
}

/// Holds some of the budget until it is dropped.
pub struct Claim {
    pub budget: Arc<Budget>,
    bytes: usize,
}

pub fn exhausted(what: &str) -> Error {
    error!(OutOfMemory, "out of memory: {what} needs more than is free of --memory-limit")
}

/// Counts as waiting for as long as it lives.
struct Waiting<'a>(&'a AtomicUsize);

impl Drop for Waiting<'_> {
    fn drop(&mut self) {
        self.0.fetch_sub(1, Ordering::Relaxed);
    }
}

impl Budget {
    pub fn new(bytes: usize) -> Arc<Self> {
        let (taken, line, waiting, freed) = Default::default();
        Arc::new(Self { bytes, taken, line, waiting, freed })
    }

    /// The most that large claims get together.
    pub fn most(&self) -> usize {
        self.bytes - self.bytes / 10
    }

    /// For large claims.
    pub fn free(&self) -> usize {
        let Taken { small, large } = *self.taken.lock();
        self.most().min(self.bytes.saturating_sub(small)).saturating_sub(large)
    }

    /// What is claimed, and of how much.
    pub fn used(&self) -> (usize, usize) {
        let Taken { small, large } = *self.taken.lock();
        (small.saturating_add(large), self.bytes)
    }

    /// How many are in line.
    pub fn waiting(&self) -> usize {
        self.waiting.load(Ordering::Relaxed)
    }

    pub fn is_awaited(&self) -> bool {
        self.waiting() > 0
    }

    /// Of nothing yet.
    pub fn claim(self: &Arc<Self>) -> Claim {
        Claim { budget: self.clone(), bytes: 0 }
    }

    /// Waits behind all who asked earlier, and then until so much is free.
    pub async fn wait_for(self: &Arc<Self>, what: &str, bytes: usize) -> Result<Claim> {
        let (ahead, _waiting) = (self.waiting.fetch_add(1, Ordering::Relaxed), Waiting(&self.waiting));
        if ahead >= MAX_WAITING {
            refuse!(QueueFull, "{MAX_WAITING} statements are waiting for memory; try again later");
        }
        if bytes > self.most() {
            return Err(exhausted(what));
        }
        let (_first, mut claim) = (self.line.lock().await, self.claim());
        let room = async {
            while !claim.try_resize(bytes) {
                self.freed.notified().await;
            }
        };
        tokio::time::timeout(PATIENCE, room).await.map_err(|_| exhausted(what)).map(|()| claim)
    }
}

impl Claim {
    pub fn bytes(&self) -> usize {
        self.bytes
    }

    /// False, with no change, if the budget has too little left.
    pub fn try_resize(&mut self, bytes: usize) -> bool {
        self.change(bytes, true)
    }

    /// For memory that is in use already. What it takes beyond the budget, others have to wait for.
    pub fn resize(&mut self, bytes: usize) {
        self.change(bytes, false);
    }

    fn change(&mut self, bytes: usize, is_checked: bool) -> bool {
        if bytes == self.bytes {
            return true;
        }
        let (budget, mut taken) = (&self.budget, self.budget.taken.lock());
        let mut next = *taken;
        *next.by(self.bytes) -= self.bytes;
        *next.by(bytes) = next.by(bytes).saturating_add(bytes);
        let is_within = next.small.saturating_add(next.large) <= budget.bytes;
        let fits = match bytes {
            ..=SMALL_BYTES => is_within || next.small <= budget.bytes - budget.most(),
            _ => is_within && next.large <= budget.most(),
        };
        if bytes < self.bytes {
            budget.freed.notify_one();
        } else if is_checked && !fits {
            return false;
        }
        (*taken, self.bytes) = (next, bytes);
        true
    }
}

impl Drop for Claim {
    fn drop(&mut self) {
        self.resize(0);
    }
}

#[cfg(test)]
mod tests {
    use futures::poll;

    use super::*;
    use crate::Code;

    const MIB: usize = 1 << 20;

    #[test]
    fn small_claims_keep_their_tenth_whatever_large_ones_take() {
        let budget = Budget::new(100 * MIB);
        let (mut large, mut small) = (budget.claim(), Vec::from_iter((0..11).map(|_| budget.claim())));
        assert!(!large.try_resize(91 * MIB) && !large.try_resize(usize::MAX) && large.try_resize(90 * MIB));
        large.resize(500 * MIB);
        assert_eq!(small.iter_mut().filter_map(|claim| claim.try_resize(MIB).then_some(())).count(), 10);
        drop((large, small));
        assert_eq!(budget.free(), 90 * MIB);
    }

    #[tokio::test]
    async fn nobody_passes_one_who_waits() {
        let budget = Budget::new(100 * MIB);
        let held = budget.wait_for("a", 60 * MIB).await.unwrap();
        let [mut first, mut second] = [50, 10].map(|size| Box::pin(budget.wait_for("b", size * MIB)));
        assert!(poll!(&mut first).is_pending() && poll!(&mut second).is_pending() && budget.is_awaited());
        assert_eq!(budget.wait_for("c", 91 * MIB).await.err().map(|refusal| refusal.code), Some(Code::OutOfMemory));
        drop(held);
        let both = [first.await.unwrap(), second.await.unwrap()];
        assert_eq!((both.each_ref().map(Claim::bytes), budget.is_awaited()), ([50 * MIB, 10 * MIB], false));
    }
}
