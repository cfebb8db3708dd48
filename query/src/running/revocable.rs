//! Rows that can be ended from outside, so that their work and memory go even if nobody reads them.

use std::sync::Arc;
use std::task::{Context, Poll, Waker};
use std::time::Duration;

use arrow::array::RecordBatch;
use futures::StreamExt;
use futures::stream::{self, BoxStream};
use parking_lot::Mutex;
use quire_model::memory::Budget;
use quire_model::{Error, Result, error};
use quire_store::Batches;
use tokio::time::Instant;

pub struct Revocable<E = Error>(Mutex<State<E>>);

struct State<E> {
    /// With the reason, until that has been read.
    rows: Result<BoxStream<'static, Result<RecordBatch, E>>, Option<E>>,
    reader: Reader,
}

enum Reader {
    Waits(Waker),
    AwaySince(Instant),
}

impl<E: Send + 'static> Revocable<E> {
    pub fn new(rows: BoxStream<'static, Result<RecordBatch, E>>) -> Arc<Self> {
        Arc::new(Self(Mutex::new(State { rows: Ok(rows), reader: Reader::AwaySince(Instant::now()) })))
    }

    /// This waits for a batch that is being made.
    pub fn revoke(&self, reason: E) {
        let mut state = self.0.lock();
        let ended = std::mem::replace(&mut state.rows, Err(Some(reason)));
        if let Reader::Waits(waker) = &state.reader {
            waker.wake_by_ref();
        }
        drop((state, ended));
    }

    pub fn rows(self: Arc<Self>) -> BoxStream<'static, Result<RecordBatch, E>> {
        let next = move |context: &mut Context| {
            let mut state = self.0.lock();
            let next = match &mut state.rows {
                Ok(rows) => rows.poll_next_unpin(context),
                Err(reason) => Poll::Ready(reason.take().map(Err)),
            };
            state.reader = match next {
                Poll::Pending => Reader::Waits(context.waker().clone()),
                Poll::Ready(_) => Reader::AwaySince(Instant::now()),
            };
            next
        };
        stream::poll_fn(next).boxed()
    }
}

/// The same rows, unless their client stops reading them while other statements wait for memory.
pub(super) fn while_read(batches: Batches, budget: Arc<Budget>, patience: Duration) -> Batches {
    let rows = Revocable::new(batches);
    let watched = Arc::downgrade(&rows);
    tokio::spawn(async move {
        loop {
            tokio::time::sleep(patience / 10).await;
            let Some(rows) = watched.upgrade() else { return };
            let is_left =
                |state: &State<Error>| matches!(state.reader, Reader::AwaySince(then) if then.elapsed() >= patience);
            if budget.is_awaited() && rows.0.try_lock().is_some_and(|state| is_left(&state)) {
                let seconds = patience.as_secs();
                return rows.revoke(error!(
                    OutOfMemory,
                    "the result lay unread for {seconds} s while others waited for its memory"
                ));
            }
        }
    });
    rows.rows()
}

#[cfg(test)]
mod tests {
    use arrow::datatypes::Schema;
    use futures::TryStreamExt;
    use quire_model::Code;

    use super::*;

    #[tokio::test]
    async fn unread_rows_lose_their_memory_only_to_one_who_waits() {
        let budget = Budget::new(100 << 20);
        let claim = budget.wait_for("a", 60 << 20).await.unwrap();
        let batch = move || Ok(RecordBatch::new_empty(Schema::empty().into())).inspect(|_| _ = claim.bytes());
        let mut rows = while_read(stream::repeat_with(batch).boxed(), budget.clone(), Duration::from_millis(20));
        tokio::time::sleep(Duration::from_millis(100)).await;
        assert!(rows.try_next().await.unwrap().is_some());
        budget.wait_for("b", 60 << 20).await.unwrap();
        assert_eq!(rows.try_next().await.unwrap_err().code, Code::OutOfMemory);
    }
}
