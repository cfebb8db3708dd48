//! Ties a stage's life to its query's.
//!
//! The library keeps a stage's plan in a cache that drops it at no certain time, and ends a stream whose task has panicked
//! as if it were complete. So it gets only a stand-in for the plan.

use std::collections::HashMap;
use std::fmt;
use std::panic::AssertUnwindSafe;
use std::sync::Arc;
use std::sync::atomic::{AtomicUsize, Ordering};

use arrow::datatypes::SchemaRef;
use datafusion::common::tree_node::{Transformed, TreeNode};
use datafusion::common::{DataFusionError, Result as Planned};
use datafusion::execution::{SendableRecordBatchStream, TaskContext};
use datafusion::physical_plan::repartition::RepartitionExec;
use datafusion::physical_plan::stream::RecordBatchStreamAdapter;
use datafusion::physical_plan::streaming::{PartitionStream, StreamingTableExec};
use datafusion::physical_plan::{ExecutionPlan, ExecutionPlanProperties};
use datafusion_distributed::BroadcastExec;
use futures::{StreamExt, TryStreamExt, stream};
use parking_lot::Mutex;
use quire_model::error;
use quire_model::memory::exhausted;
use tokio_util::sync::CancellationToken;
use tonic::codegen::http::{HeaderMap, HeaderValue};

use crate::errors::carried;
use crate::running::Revocable;

const HEADER: &str = "x-quire-stages";

/// By the header that their plans came with, what tells this reader's stages that their query has ended.
#[derive(Clone, Default)]
pub(crate) struct Ends(Arc<Mutex<HashMap<HeaderValue, CancellationToken>>>);

/// Ends some stages when it is dropped.
pub(crate) struct Stages(Ends, HeaderValue);

impl Ends {
    /// For the plans that will come with these headers.
    pub(super) fn open(&self, headers: &mut HeaderMap) -> Stages {
        let name = HeaderValue::from(rand::random::<u64>());
        headers.insert(HEADER, name.clone());
        self.0.lock().insert(name.clone(), CancellationToken::new());
        Stages(self.clone(), name)
    }

    pub(super) fn of(&self, headers: &HeaderMap) -> Planned<CancellationToken> {
        headers.get(HEADER).and_then(|name| self.0.lock().get(name).cloned()).ok_or_else(ended)
    }
}

impl Drop for Stages {
    fn drop(&mut self) {
        let end = self.0.0.lock().remove(&self.1);
        end.iter().for_each(CancellationToken::cancel);
    }
}

fn ended() -> DataFusionError {
    carried(error!(Unavailable, "a reader has lost its part of the query, so the result is not whole; run it again"))
}

fn after(end: &CancellationToken, work: impl FnOnce() + Send + 'static) {
    let end = end.clone();
    tokio::spawn(async move {
        end.cancelled().await;
        work();
    });
}

/// The library replaces an exchange at the top of a stage, so the stand-in goes below that. A broadcast keeps all its rows
/// and asks no budget, so it gets at most `broadcast_bytes`.
pub(super) fn stand_in(
    plan: Arc<dyn ExecutionPlan>,
    end: &CancellationToken,
    broadcast_bytes: usize,
) -> Planned<Arc<dyn ExecutionPlan>> {
    let with_room = |plan: Arc<dyn ExecutionPlan>, room: usize| {
        let (schema, order, count) =
            (plan.schema(), plan.output_ordering().cloned(), plan.output_partitioning().partition_count());
        let stage = Arc::new(Stage {
            schema: schema.clone(),
            plan: Some(plan).into(),
            end: end.clone(),
            room,
            given: 0.into(),
        });
        let parts = (0..count).map(|number| Arc::new(Partition(stage.clone(), number)) as _).collect();
        after(end, move || drop(stage.plan.lock().take()));
        Planned::Ok(Arc::new(StreamingTableExec::try_new(schema, parts, None, order, false, None)?) as _)
    };
    let below = |step: Arc<dyn ExecutionPlan>| match plan.is::<BroadcastExec>() {
        true => with_room(step, broadcast_bytes).map(Transformed::yes),
        false => stand_in(step, end, broadcast_bytes).map(Transformed::yes),
    };
    if plan.is::<RepartitionExec>() || plan.is::<BroadcastExec>() {
        return Ok(plan.clone().map_children(below)?.data);
    }
    with_room(plan.clone(), usize::MAX)
}

struct Stage {
    schema: SchemaRef,
    plan: Mutex<Option<Arc<dyn ExecutionPlan>>>,
    end: CancellationToken,
    room: usize,
    /// Bytes, as `room` is.
    given: AtomicUsize,
}

struct Partition(Arc<Stage>, usize);

impl PartitionStream for Partition {
    fn schema(&self) -> &SchemaRef {
        &self.0.schema
    }

    fn execute(&self, task: Arc<TaskContext>) -> SendableRecordBatchStream {
        let (stage, plan) = (self.0.clone(), self.0.plan.lock().clone());
        let rows = stream::iter([plan.ok_or_else(ended).and_then(|plan| plan.execute(self.1, task))]).try_flatten();
        let rows = AssertUnwindSafe(rows).catch_unwind().map(move |batch| {
            let batch = batch
                .map_err(|_| carried(error!(Internal, "a reader hit a fault in Quire; its log has the details")))??;
            let bytes = batch.get_array_memory_size();
            let fits = stage.given.fetch_add(bytes, Ordering::Relaxed).saturating_add(bytes) <= stage.room;
            if fits { Ok(batch) } else { Err(carried(exhausted("a side of a join"))) }
        });
        let rows = Revocable::new(rows.boxed());
        let watched = Arc::downgrade(&rows);
        after(&self.0.end, move || watched.upgrade().iter().for_each(|rows| rows.revoke(ended())));
        Box::pin(RecordBatchStreamAdapter::new(self.0.schema.clone(), rows.rows()))
    }
}

impl fmt::Debug for Partition {
    fn fmt(&self, f: &mut fmt::Formatter<'_>) -> fmt::Result {
        write!(f, "partition {} of a stage", self.1)
    }
}

#[cfg(test)]
mod tests {
    use arrow::array::{Int64Array, RecordBatch};
    use quire_model::Code;

    use super::*;

    /// Gives batches without end, or panics.
    #[derive(Debug)]
    struct Source(RecordBatch, bool);

    impl PartitionStream for Source {
        fn schema(&self) -> &SchemaRef {
            self.0.schema_ref()
        }

        fn execute(&self, _: Arc<TaskContext>) -> SendableRecordBatchStream {
            let (batch, panics) = (self.0.clone(), self.1);
            let next = move || if panics { panic!("on purpose") } else { Ok(batch.clone()) };
            Box::pin(RecordBatchStreamAdapter::new(self.0.schema(), stream::repeat_with(next)))
        }
    }

    fn plan(panics: bool) -> Arc<dyn ExecutionPlan> {
        let batch = RecordBatch::try_from_iter([("k", Arc::new(Int64Array::from(vec![1; 100])) as _)]).unwrap();
        let (schema, source) = (batch.schema(), Arc::new(Source(batch, panics)));
        Arc::new(StreamingTableExec::try_new(schema, vec![source], None, [], false, None).unwrap())
    }

    async fn outcome(rows: SendableRecordBatchStream) -> Code {
        super::super::refusal(&rows.try_for_each(async |_| Ok(())).await.unwrap_err()).code
    }

    #[tokio::test]
    async fn a_panic_and_a_long_broadcast_end_with_an_error() {
        for (plan, code) in
            [(plan(true), Code::Internal), (Arc::new(BroadcastExec::new(plan(false), 1)), Code::OutOfMemory)]
        {
            let stage = stand_in(plan, &CancellationToken::new(), 10_000).unwrap();
            assert_eq!(outcome(stage.execute(0, Arc::default()).unwrap()).await, code);
        }
    }

    #[tokio::test]
    async fn the_end_of_its_query_drops_the_plan_of_a_stage_that_is_kept() {
        let (ends, mut headers, plan) = (Ends::default(), HeaderMap::new(), plan(false));
        let (stages, watched) = (ends.open(&mut headers), Arc::downgrade(&plan));
        let stage = stand_in(plan, &ends.of(&headers).unwrap(), 0).unwrap();
        let rows = stage.execute(0, Arc::default()).unwrap();
        drop(stages);
        assert_eq!(outcome(rows).await, Code::Unavailable);
        assert!(watched.upgrade().is_none() && ends.of(&headers).is_err());
    }
}
