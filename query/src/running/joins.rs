//! Makes DataFusion's hash join spill.
//!
//! The build side is gathered first. If it fits, the join runs as it was planned, and if the other side fits, with the
//! two swapped. If neither does, both go to disk in buckets by their keys' hash, and each pair of buckets is joined in the
//! same way. So no estimate has to be right.

use std::fmt;
use std::sync::Arc;

use arrow::array::{RecordBatch, UInt32Array};
use arrow::compute::{BatchCoalescer, take_record_batch};
use arrow::datatypes::SchemaRef;
use datafusion::common::hash_utils::{RandomState, create_hashes};
use datafusion::common::tree_node::{Transformed, TreeNode, TreeNodeRecursion};
use datafusion::common::utils::memory::get_record_batch_memory_size;
use datafusion::common::{DataFusionError, Result as Planned, internal_datafusion_err};
use datafusion::execution::memory_pool::{MemoryConsumer, MemoryReservation, UnboundedMemoryPool};
use datafusion::execution::runtime_env::RuntimeEnv;
use datafusion::execution::{SendableRecordBatchStream as Stream, TaskContext};
use datafusion::physical_plan::joins::{HashJoinExec, NestedLoopJoinExec, PartitionMode};
use datafusion::physical_plan::limit::LimitStream;
use datafusion::physical_plan::metrics::{BaselineMetrics, ExecutionPlanMetricsSet, SpillMetrics};
use datafusion::physical_plan::stream::{EmptyRecordBatchStream, RecordBatchStreamAdapter};
use datafusion::physical_plan::streaming::{PartitionStream, StreamingTableExec};
use datafusion::physical_plan::{
    ChildrenPropertiesMode, ExecutionPlan, ExecutionPlanProperties, ReplaceChildrenOptions, SpillManager,
};
use datafusion_distributed::NetworkBoundaryExt;
use futures::future::BoxFuture;
use futures::{FutureExt, StreamExt, TryStreamExt, stream};
use parking_lot::Mutex;
use quire_model::ipc;

use super::Around;
use crate::errors::carried;

const BUCKETS: usize = 16;
/// How often rows are put into buckets, at most.
const LEVELS: u64 = 4;
/// What the hash table takes for a row.
const ROW_BYTES: usize = 48;

/// Buckets would lose the order of the rows, and what `NOT IN` must know of all the NULLs.
fn can_spill(join: &HashJoinExec) -> bool {
    let has_own_table =
        join.mode == PartitionMode::Partitioned || join.right.output_partitioning().partition_count() == 1;
    has_own_table && !join.null_aware && join.properties().output_ordering().is_none()
}

/// Whether it has a join whose partitions share one table, since that was expected to be small.
pub(super) fn may_outgrow_its_estimate(plan: &Arc<dyn ExecutionPlan>) -> bool {
    let is_shared =
        |join: &HashJoinExec| join.mode == PartitionMode::CollectLeft && !join.null_aware && !can_spill(join);
    plan.exists(|step| Ok(step.downcast_ref().is_some_and(is_shared))).unwrap_or(false)
}

/// For the joins that run on this node.
pub(super) fn spilling(plan: Arc<dyn ExecutionPlan>) -> Planned<Arc<dyn ExecutionPlan>> {
    let wrap = |step: Arc<dyn ExecutionPlan>| match step.downcast_ref() {
        Some(join) if can_spill(join) => Ok(Transformed::yes(Around::plan(step, run))),
        _ if let Some(join) = step.downcast_ref::<NestedLoopJoinExec>() => {
            let sides = vec![join.left().clone(), super::pace::paced(join.right())];
            step.replace_children(sides, ReplaceChildrenOptions::new(ChildrenPropertiesMode::Recompute))
                .map(Transformed::yes)
        }
        _ if step.is_network_boundary() => Ok(Transformed::new(step, false, TreeNodeRecursion::Jump)),
        _ => Ok(Transformed::no(step)),
    };
    Ok(plan.transform_down(wrap)?.data)
}

fn run(around: &Around, partition: usize, task: Arc<TaskContext>) -> Planned<Stream> {
    let join = Join { step: around.step.clone(), task, metrics: around.metrics.clone(), partition };
    let side = |side: &Arc<dyn ExecutionPlan>| side.execute(partition, join.task.clone());
    let sides = [side(join.planned()?.left())?, side(join.planned()?.right())?];
    let rows = stream::once(Arc::new(join).of(sides, 0)).try_flatten();
    let (rows, counts) = (streamed(around.schema(), rows), BaselineMetrics::new(&around.metrics, partition));
    Ok(Box::pin(LimitStream::new(rows, 0, around.step.fetch(), counts)))
}

fn streamed(schema: SchemaRef, rows: impl futures::Stream<Item = Planned<RecordBatch>> + Send + 'static) -> Stream {
    Box::pin(RecordBatchStreamAdapter::new(schema, rows))
}

/// One partition of a join.
struct Join {
    step: Arc<dyn ExecutionPlan>,
    task: Arc<TaskContext>,
    metrics: ExecutionPlanMetricsSet,
    partition: usize,
}

/// Opens one side's rows of one bucket, and says how many there are.
type Bucket = (Box<dyn FnOnce() -> Planned<Stream> + Send>, usize);

fn bytes_to_join(batch: &RecordBatch) -> usize {
    get_record_batch_memory_size(batch) + ROW_BYTES * batch.num_rows()
}

struct Held {
    schema: SchemaRef,
    batches: Vec<RecordBatch>,
    memory: MemoryReservation,
}

impl Held {
    fn rows(&mut self) -> Stream {
        streamed(self.schema.clone(), stream::iter(std::mem::take(&mut self.batches)).map(Ok))
    }

    /// Each batch gives its memory back as it is read.
    fn freed(mut self) -> Stream {
        let (rows, Self { schema, memory, .. }) = (self.rows(), self);
        streamed(schema, rows.inspect_ok(move |batch| memory.shrink(memory.size().min(bytes_to_join(batch)))))
    }
}

impl Join {
    fn planned(&self) -> Planned<&HashJoinExec> {
        self.step.downcast_ref().ok_or_else(|| internal_datafusion_err!("a step that spills is no hash join"))
    }

    fn of(self: Arc<Self>, [mut build, mut probe]: [Stream; 2], level: u64) -> BoxFuture<'static, Planned<Stream>> {
        let joined = async move {
            let first = match self.gather(&mut build, level).await? {
                (mut held, None) => return self.in_memory([held.rows(), probe], held.memory, false),
                (_, Some(shortage)) if level >= LEVELS => return Err(shortage),
                (held, Some(_)) => self.scatter(held.freed(), 0, level).await?,
            };
            let (mut held, shortage) = self.gather(&mut probe, level).await?;
            if shortage.is_none() && self.planned()?.join_type().supports_swap() {
                let first = stream::iter(first).map(|(open, _)| open()).try_flatten();
                return self.in_memory([streamed(build.schema(), first.chain(build)), held.rows()], held.memory, true);
            }
            let rest = stream::iter(shortage.map(|_| probe)).flatten();
            let probes = self.scatter(streamed(held.schema.clone(), held.freed().chain(rest)), 1, level).await?;
            let builds = Vec::from_iter(first.into_iter().zip(self.scatter(build, 0, level).await?));
            // Rows with one key stay together, however often they are scattered.
            let is_split = builds.iter().filter(|(first, rest)| first.1 + rest.1 > 0).count() > 1;
            let (schema, next) = (self.step.schema(), if is_split { level + 1 } else { LEVELS });
            let each = move |(((first, _), (rest, _)), (probe, _)): ((Bucket, Bucket), Bucket)| {
                let this = self.clone();
                async move {
                    let first = first()?;
                    this.of([streamed(first.schema(), first.chain(rest()?)), probe()?], next).await
                }
            };
            Ok(streamed(schema, stream::iter(builds.into_iter().zip(probes)).then(each).try_flatten()))
        };
        joined.boxed()
    }

    /// A side's first rows, and the shortage of memory that has kept it from taking the rest.
    async fn gather(&self, side: &mut Stream, level: u64) -> Planned<(Held, Option<DataFusionError>)> {
        let memory = MemoryConsumer::new("a join").with_can_spill(level < LEVELS).register(self.task.memory_pool());
        let mut held = Held { schema: side.schema(), batches: Vec::new(), memory };
        while let Some(mut batch) = side.try_next().await? {
            if get_record_batch_memory_size(&batch) > 2 * ipc::weight(&batch) {
                batch = ipc::compacted(&batch).map_err(carried)?;
            }
            let grown = held.memory.try_grow(bytes_to_join(&batch));
            held.batches.push(batch);
            if grown.is_err() {
                return Ok((held, grown.err()));
            }
        }
        Ok((held, None))
    }

    /// `memory` covers the side that is held, so DataFusion's join is not asked to count it again.
    fn in_memory(&self, sides: [Stream; 2], memory: MemoryReservation, holds_probe: bool) -> Planned<Stream> {
        let side = |rows: Stream| {
            let (schema, once) = (rows.schema(), Arc::new(Once(rows.schema(), Mutex::new(Some(rows)))));
            Ok(Arc::new(StreamingTableExec::try_new(schema, vec![once], None, [], false, None)?) as _)
        };
        let join = self.planned()?.builder().reset_state().with_partition_mode(PartitionMode::CollectLeft);
        let join = join.with_new_children(sides.into_iter().map(side).collect::<Planned<_>>()?)?;
        let runtime =
            RuntimeEnv { memory_pool: Arc::new(UnboundedMemoryPool::default()), ..(*self.task.runtime_env()).clone() };
        let task = TaskContext::default().with_session_config(self.task.session_config().clone());
        let join = join.recompute_properties().build()?;
        let join = if holds_probe { join.swap_inputs(PartitionMode::CollectLeft)? } else { Arc::new(join) };
        let rows = join.execute(0, task.with_runtime(runtime.into()).into())?;
        Ok(streamed(self.step.schema(), rows.inspect(move |_| _ = memory.size())))
    }

    async fn scatter(&self, mut rows: Stream, side: usize, level: u64) -> Planned<Vec<Bucket>> {
        let keys = Vec::from_iter(self.planned()?.on().iter().map(|(left, right)| [left, right][side].clone()));
        let disk =
            SpillManager::new(self.task.runtime_env(), SpillMetrics::new(&self.metrics, self.partition), rows.schema());
        let files = (0..BUCKETS).map(|_| Ok((disk.create_in_progress_file("a join")?, 0)));
        let (mut files, seed) = (files.collect::<Planned<Vec<_>>>()?, RandomState::with_seed(0x5ca7 + level));
        while let Some(batch) = rows.try_next().await? {
            let keys = keys.iter().map(|key| key.evaluate(&batch)?.into_array(batch.num_rows()));
            let (mut hashes, mut places) = (vec![0; batch.num_rows()], vec![Vec::new(); BUCKETS]);
            create_hashes(&keys.collect::<Planned<Vec<_>>>()?, &seed, &mut hashes)?;
            // The multiplication mixes in the bits by which the rows came to this partition, and to this bucket.
            let bucket = |hash: u64| (hash.wrapping_mul(0x9E37_79B9_7F4A_7C15) >> (60 - 4 * level)) as usize % BUCKETS;
            hashes.into_iter().zip(0..).for_each(|(hash, row)| places[bucket(hash)].push(row));
            for ((file, count), places) in files.iter_mut().zip(places).filter(|(_, places)| !places.is_empty()) {
                *count += places.len();
                file.append_batch(&take_record_batch(&batch, &UInt32Array::from(places))?)?;
            }
        }
        let (mut buckets, batch_rows) = (Vec::<Bucket>::new(), self.task.session_config().batch_size());
        for (mut file, count) in files {
            let (file, disk) = (file.finish()?, disk.clone());
            let open = move || match file {
                Some(file) => Ok(coalesced(disk.read_spill_as_stream_unbuffered(file, None)?, batch_rows)),
                None => Ok(Box::pin(EmptyRecordBatchStream::new(disk.schema().clone())) as Stream),
            };
            buckets.push((Box::new(open), count));
        }
        Ok(buckets)
    }
}

/// A bucket has a sixteenth of each batch.
fn coalesced(rows: Stream, batch_rows: usize) -> Stream {
    let next = async |(mut rows, mut joined): (stream::Fuse<Stream>, BatchCoalescer)| {
        while !joined.has_completed_batch() && !rows.is_done() {
            match rows.try_next().await? {
                Some(batch) => joined.push_batch(batch)?,
                None => joined.finish_buffered_batch()?,
            }
        }
        Ok(joined.next_completed_batch().map(|batch| (batch, (rows, joined))))
    };
    let (schema, joined) = (rows.schema(), BatchCoalescer::new(rows.schema(), batch_rows));
    streamed(schema, stream::try_unfold((rows.fuse(), joined), next))
}

/// Rows that are under way, as a plan that can run once.
struct Once(SchemaRef, Mutex<Option<Stream>>);

impl PartitionStream for Once {
    fn schema(&self) -> &SchemaRef {
        &self.0
    }

    fn execute(&self, _: Arc<TaskContext>) -> Stream {
        let twice = || Err(internal_datafusion_err!("a join has read a side twice"));
        self.1.lock().take().unwrap_or_else(|| streamed(self.0.clone(), stream::iter([twice()])))
    }
}

impl fmt::Debug for Once {
    fn fmt(&self, f: &mut fmt::Formatter<'_>) -> fmt::Result {
        f.write_str("a side of a join")
    }
}

#[cfg(test)]
mod tests {
    use arrow::array::{ArrayRef, AsArray, Int64Array};
    use arrow::datatypes::Int64Type;
    use datafusion::common::{JoinType, NullEquality};
    use datafusion::datasource::memory::MemorySourceConfig;
    use datafusion::execution::runtime_env::RuntimeEnvBuilder;
    use datafusion::physical_expr::expressions::Column;
    use datafusion::physical_plan::{PhysicalExpr, collect};

    use super::*;

    /// One column, with a batch for each thousand of the keys.
    fn side(name: &str, keys: std::ops::Range<i64>) -> Arc<dyn ExecutionPlan> {
        let batch = |keys: &[i64]| {
            RecordBatch::try_from_iter([(name, Arc::new(Int64Array::from(keys.to_vec())) as ArrayRef)]).unwrap()
        };
        let batches = Vec::from_iter(Vec::from_iter(keys).chunks(1000).map(batch));
        let schema = batches[0].schema();
        MemorySourceConfig::try_new_exec(&[batches], schema, None).unwrap()
    }

    #[tokio::test]
    async fn sides_are_swapped_if_only_the_second_fits() {
        let key = |name: &str| Arc::new(Column::new(name, 0)) as Arc<dyn PhysicalExpr>;
        let join = HashJoinExec::try_new(
            side("many", 0..100_000),
            side("few", 99_990..100_010),
            vec![(key("many"), key("few"))],
            None,
            &JoinType::Left,
            None,
            PartitionMode::CollectLeft,
            NullEquality::NullEqualsNothing,
            false,
        );
        let plan = spilling(Arc::new(join.unwrap())).unwrap();
        let runtime = RuntimeEnvBuilder::new().with_memory_limit(1 << 20, 1.0).build_arc().unwrap();
        let rows = collect(plan.clone(), Arc::new(TaskContext::default().with_runtime(runtime))).await.unwrap();
        let sum = |place: usize| {
            rows.iter().flat_map(|rows| rows.column(place).as_primitive::<Int64Type>().iter().flatten()).sum::<i64>()
        };
        assert_eq!([sum(0), sum(1)], [(0..100_000).sum::<i64>(), (99_990..100_000).sum::<i64>()]);
        // With buckets, every row would go to disk.
        let spilled = plan.metrics().unwrap().spilled_rows().unwrap();
        assert!((1..50_000).contains(&spilled), "{spilled} rows went to disk");
    }
}
