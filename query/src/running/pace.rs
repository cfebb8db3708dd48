//! Lets a join with no `=` be stopped, and others run, while it finds no match.
//!
//! It compares each batch with all of its other side before it asks for the next, however long that takes. So it is given
//! slices that it gets through in a moment.

use std::sync::Arc;
use std::time::{Duration, Instant};

use arrow::array::RecordBatch;
use datafusion::common::Result as Planned;
use datafusion::execution::{SendableRecordBatchStream as Stream, TaskContext};
use datafusion::physical_plan::ExecutionPlan;
use datafusion::physical_plan::coop::CooperativeExec;
use datafusion::physical_plan::stream::RecordBatchStreamAdapter;
use futures::{TryStreamExt, stream};

use super::Around;

const MOMENT: Duration = Duration::from_millis(10);

pub(super) fn paced(probes: &Arc<dyn ExecutionPlan>) -> Arc<dyn ExecutionPlan> {
    Around::plan(Arc::new(CooperativeExec::new(probes.clone())), run)
}

struct Slices {
    batches: Stream,
    rest: RecordBatch,
    rows: usize,
    given_at: Instant,
    /// Since it last let others run.
    busy: Duration,
}

impl Slices {
    async fn next(mut self) -> Planned<Option<(RecordBatch, Self)>> {
        let took = self.given_at.elapsed();
        self.rows = if took < MOMENT { self.rows.saturating_mul(2) } else { self.rows.div_ceil(2) };
        self.busy += took;
        if self.busy >= MOMENT {
            self.busy = Duration::ZERO;
            tokio::task::yield_now().await;
        }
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
    let slices = Slices { batches, rest, rows: 1, given_at: Instant::now(), busy: Duration::ZERO };
    Ok(Box::pin(RecordBatchStreamAdapter::new(around.schema(), stream::try_unfold(slices, Slices::next))))
}
