//! Ends a statement that is cancelled or out of time. A commit that has been sent is never interrupted.

use std::panic::AssertUnwindSafe;
use std::sync::Arc;
use std::time::Duration;

use futures::{FutureExt, StreamExt, TryStreamExt, stream};
use parking_lot::Mutex;
use quire_model::{Error, Result, error};
use quire_store::Batches;
use tokio::time::{Instant, sleep_until};
use tokio_util::sync::CancellationToken;

#[derive(Clone)]
pub(crate) struct Interrupt {
    cancel: CancellationToken,
    pub timeout: Timeout,
}

/// A statement's `statement_timeout`, if it has one, and when that began to run.
#[derive(Clone, Default)]
pub struct Timeout(Option<(Duration, Arc<Mutex<Instant>>)>);

impl Timeout {
    pub fn restart(&self) {
        self.0.iter().for_each(|(_, began)| *began.lock() = Instant::now());
    }

    fn deadline(&self) -> Option<Instant> {
        self.0.as_ref().and_then(|(length, began)| began.lock().checked_add(*length))
    }
}

/// What a caller gets if a library panics, which ends only that statement.
pub(crate) fn crashed() -> Error {
    error!(Internal, "the statement hit a fault in Quire; the server's log has the details")
}

impl Interrupt {
    pub fn new(cancel: CancellationToken, timeout: Option<Duration>) -> Self {
        Self { cancel, timeout: Timeout(timeout.map(|length| (length, Arc::new(Instant::now().into())))) }
    }

    pub fn millis_left(&self) -> Option<u64> {
        self.timeout.deadline().map(|deadline| deadline.saturating_duration_since(Instant::now()).as_millis() as u64)
    }

    /// It holds room for the work twice, so a hot caller pins that first.
    pub async fn guard<T>(&self, work: impl Future<Output = Result<T>>) -> Result<T> {
        let expired = async {
            match self.timeout.deadline() {
                Some(deadline) => sleep_until(deadline).await,
                None => std::future::pending().await,
            }
        };
        tokio::select! {
            biased;
            () = self.cancel.cancelled() => Err(error!(Cancelled, "the statement was cancelled")),
            () = expired => Err(error!(Cancelled, "the statement ran past its statement_timeout")),
            outcome = work => outcome,
        }
    }

    pub fn guard_rows(self, batches: Batches) -> Batches {
        let next = async |(interrupt, mut batches): (Self, Batches)| {
            let batch = AssertUnwindSafe(batches.try_next())
                .catch_unwind()
                .map(|batch| batch.unwrap_or_else(|_| Err(crashed())));
            Ok(interrupt.guard(batch).await?.map(|batch| (batch, (interrupt, batches))))
        };
        stream::try_unfold((self, batches), next).boxed()
    }
}
