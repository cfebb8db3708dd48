//! A wall clock that the chaos tests can set wrong.

use std::path::PathBuf;
use std::sync::Arc;
use std::sync::atomic::{AtomicI64, Ordering};
use std::time::Duration;

use quire_model::{Clock, SystemClock, Timestamp};

const READ_EVERY: Duration = Duration::from_millis(50);

/// The system's clock, plus the microseconds that a file holds.
pub struct SkewedClock(AtomicI64);

impl SkewedClock {
    pub fn following(file: PathBuf) -> Arc<Self> {
        let read = move || std::fs::read_to_string(&file).ok()?.trim().parse().ok();
        let clock = Arc::new(Self(read().unwrap_or(0).into()));
        let following = clock.clone();
        tokio::spawn(async move {
            loop {
                tokio::time::sleep(READ_EVERY).await;
                read().inspect(|skew| following.0.store(*skew, Ordering::Relaxed));
            }
        });
        clock
    }
}

impl Clock for SkewedClock {
    fn now(&self) -> Timestamp {
        Timestamp(SystemClock.now().0.saturating_add(self.0.load(Ordering::Relaxed)))
    }
}
