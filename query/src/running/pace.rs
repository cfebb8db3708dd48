//! Lets a query be stopped, and others run, every few milliseconds.
//!
//! DataFusion yields after 128 batches, however long those take. Meanwhile its thread serves no peer and no read by key.

use std::sync::Arc;
use std::time::{Duration, Instant};

use arrow::array::RecordBatch;
use datafusion::common::Result as Planned;
use datafusion::execution::{SendableRecordBatchStream as Stream, TaskContext};
use datafusion::physical_plan::ExecutionPlan;
use datafusion::physical_plan::coop::CooperativeExec;
use datafusion::physical_plan::stream::RecordBatchStreamAdapter;
use futures::{StreamExt, TryStreamExt, stream};
use quire_store::Batches;

use super::Around;

const MOMENT: Duration = Duration::from_millis(2);

/// When a stream last let others run.
struct Turn(Instant);

impl Turn {
    async fn end_if_long(&mut self) {
        if self.0.elapsed() >= MOMENT {
            tokio::task::yield_now().await;
            self.0 = Instant::now();
        }
    }
}

pub(crate) fn in_turns(batches: Batches) -> Batches {
    let next = async |(mut batches, mut turn): (Batches, Turn)| {
        turn.end_if_long().await;
        Ok(batches.try_next().await?.map(|batch| (batch, (batches, turn))))
    };
    stream::try_unfold((batches, Turn(Instant::now())), next).boxed()
}

/// A join with no `=` compares each batch with all of its other side before it asks for the next. So it is given slices
/// that it gets through in a moment.
pub(super) fn paced(probes: &Arc<dyn ExecutionPlan>) -> Arc<dyn ExecutionPlan> {
    Around::plan(Arc::new(CooperativeExec::new(probes.clone())), run)
}

struct Slices {
    batches: Stream,
    rest: RecordBatch,
    rows: usize,
    given_at: Instant,
    turn: Turn,
}

impl Slices {
    async fn next(mut self) -> Planned<Option<(RecordBatch, Self)>> {
        let took = self.given_at.elapsed();
        self.rows = if took < 5 * MOMENT { self.rows.saturating_mul(2) } else { self.rows.div_ceil(2) };
        self.turn.end_if_long().await;
        while self.rest.num_rows() == 0 {
            let Some(batch) = self.batches.try_next().await? else { return Ok(None) };
            self.rest = batch;
        }
        self.rows = self.rows.min(self.rest.num_rows());
        let slice = self.rest.slice(0, self.rows);
        (self.rest, self.given_at) = (self.rest.slice(self.rows, self.rest.num_rows() - self.rows), Instant::now());
        Ok(Some((slice, self)))
    }
}

fn run(around: &Around, partition: usize, task: Arc<TaskContext>) -> Planned<Stream> {
    let (batches, rest) = (around.step.execute(partition, task)?, RecordBatch::new_empty(around.schema()));
    let slices = Slices { batches, rest, rows: 1, given_at: Instant::now(), turn: Turn(Instant::now()) };
    Ok(Box::pin(RecordBatchStreamAdapter::new(around.schema(), stream::try_unfold(slices, Slices::next))))
}
