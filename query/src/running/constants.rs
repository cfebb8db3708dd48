//! Keeps the copies of large constants within memory.
//!
//! DataFusion copies a constant for each row of a batch, and counts none of it. So from the steps that have large ones
//! upward, batches are only as long as lets the copies fit. The steps below run as they were planned.

use std::future::ready;
use std::sync::Arc;

use arrow::array::{RecordBatch, UInt32Array};
use arrow::compute::take;
use datafusion::common::Result as Planned;
use datafusion::common::tree_node::{Transformed, TreeNode, TreeNodeRecursion};
use datafusion::execution::TaskContext;
use datafusion::execution::memory_pool::MemoryConsumer;
use datafusion::logical_expr::Operator;
use datafusion::physical_expr::expressions::{BinaryExpr, InListExpr, LikeExpr, Literal};
use datafusion::physical_plan::coop::CooperativeExec;
use datafusion::physical_plan::filter::FilterExec;
use datafusion::physical_plan::repartition::RepartitionExec;
use datafusion::physical_plan::stream::RecordBatchStreamAdapter;
use datafusion::physical_plan::windows::WindowAggExec;
use datafusion::physical_plan::{ChildrenPropertiesMode, ExecutionPlan, PhysicalExpr, ReplaceChildrenOptions};
use datafusion_distributed::{BroadcastExec, NetworkBoundaryExt};
use futures::{TryStreamExt, stream};
use quire_model::{Result, ipc};

use super::Around;
use crate::errors::carried;

type Plan = Arc<dyn ExecutionPlan>;

/// A step whose constants take no more than this is left as it is.
const SMALL_BYTES: usize = 4 << 10;
/// What the copies for one batch may take, unless it is one row.
const COPIES_BYTES: usize = 8 << 20;

/// The task as it was before its batches were shortened.
struct Whole(Arc<TaskContext>);

pub(super) fn in_short_batches(plan: Plan) -> Planned<Plan> {
    let Some(rows) = rows_for(copied_by_plan(&plan)?) else { return Ok(plan) };
    // A stage of a spread query is known by these at its top.
    if plan.is::<RepartitionExec>() || plan.is::<BroadcastExec>() {
        return Ok(plan.map_children(|input| in_short_batches(input).map(Transformed::yes))?.data);
    }
    let Some(top) = shortened(&plan, rows)? else { return Ok(plan) };
    Ok(Around::plan(Arc::new(CooperativeExec::new(top)), move |around, partition, task| {
        around.step.execute(partition, with_batches_of(rows, task))
    }))
}

/// How many rows the expression may be given at once.
pub(crate) fn rows_at_once(expr: &Arc<dyn PhysicalExpr>) -> usize {
    rows_for(copied_by(expr)).unwrap_or(usize::MAX)
}

/// `None` if so many bytes for each row are no reason to shorten a batch.
fn rows_for(bytes: usize) -> Option<usize> {
    (bytes > SMALL_BYTES).then(|| (COPIES_BYTES / bytes).max(1))
}

/// At most how many bytes of constants are copied for one row.
fn copied_by(expr: &Arc<dyn PhysicalExpr>) -> usize {
    if let Some(literal) = expr.downcast_ref::<Literal>() {
        return literal.value().size().saturating_sub(size_of_val(literal.value()));
    }
    // These compare their first operand with the constants that follow it, and copy none of those.
    let compares = expr.is::<InListExpr>()
        || expr.is::<LikeExpr>()
        || expr.downcast_ref::<BinaryExpr>().is_some_and(|both| *both.op() != Operator::StringConcat);
    let operands = expr.children().into_iter().enumerate();
    let copied = operands.filter(|(place, operand)| !(compares && *place > 0 && operand.is::<Literal>()));
    copied.map(|(_, operand)| copied_by(operand)).sum()
}

fn copied_by_step(step: &Plan) -> Planned<usize> {
    let mut bytes = 0;
    step.apply_expressions(&mut |expr| {
        bytes += copied_by(expr);
        Ok(TreeNodeRecursion::Continue)
    })?;
    Ok(bytes)
}

/// Of the steps that run on this node.
fn copied_by_plan(plan: &Plan) -> Planned<usize> {
    if plan.is_network_boundary() {
        return Ok(0);
    }
    let below: usize = plan.children().into_iter().map(copied_by_plan).sum::<Planned<usize>>()?;
    Ok(below + copied_by_step(plan)?)
}

/// The step, with at most `rows` rows in each batch that it is given. `None` if neither it nor one below it needs that.
fn shortened(step: &Plan, rows: usize) -> Planned<Option<Plan>> {
    let inputs = step.children();
    if inputs.is_empty() || step.is_network_boundary() {
        return Ok(None);
    }
    let short = inputs.iter().map(|input| shortened(input, rows)).collect::<Planned<Vec<_>>>()?;
    let bytes = copied_by_step(step)?;
    if bytes <= SMALL_BYTES && short.iter().all(Option::is_none) {
        return Ok(None);
    }
    // Such a window joins all its batches before it works anything out.
    let held_bytes = if step.is::<WindowAggExec>() { bytes } else { 0 };
    let inputs = inputs.into_iter().zip(short).map(|(input, short)| {
        let is_whole = short.is_none();
        sliced(short.unwrap_or_else(|| input.clone()), is_whole, rows, held_bytes)
    });
    let options = ReplaceChildrenOptions::new(ChildrenPropertiesMode::Recompute);
    let step = step.clone().replace_children(inputs.collect(), options)?;
    // Other steps take the length of their batches from the task.
    if let Some(filter) = step.downcast_ref::<FilterExec>() {
        return Ok(Some(Arc::new(filter.with_batch_size(rows)?)));
    }
    Ok(Some(step))
}

/// The input in slices of at most `rows` rows. Each row that has passed counts as `held_bytes` against the budget.
fn sliced(input: Plan, is_whole: bool, rows: usize, held_bytes: usize) -> Plan {
    Around::plan(Arc::new(CooperativeExec::new(input)), move |around, partition, task| {
        let memory = MemoryConsumer::new("a constant in a window function").register(task.memory_pool());
        let whole = task.session_config().get_extension::<Whole>().filter(|_| is_whole);
        let batches = around.step.execute(partition, whole.map_or(task, |whole| whole.0.clone()))?;
        let cut = move |batch: RecordBatch| {
            let count = batch.num_rows();
            let grown = if held_bytes > 0 { memory.try_grow(held_bytes.saturating_mul(count)) } else { Ok(()) };
            let slices = (0..count).step_by(rows).map(move |first| slice(&batch, first, rows).map_err(carried));
            ready(grown.map(|()| stream::iter(slices)))
        };
        Ok(Box::pin(RecordBatchStreamAdapter::new(around.schema(), batches.and_then(cut).try_flatten())))
    })
}

/// A copy, since a step that holds a slice is charged for all that it was cut from.
fn slice(batch: &RecordBatch, first: usize, rows: usize) -> Result<RecordBatch> {
    if batch.num_rows() <= rows {
        return Ok(batch.clone());
    }
    let places = UInt32Array::from_iter_values(first as u32..batch.num_rows().min(first + rows) as u32);
    let columns = batch.columns().iter().map(|column| take(column.as_ref(), &places, None));
    ipc::compacted(&ipc::batch(batch.schema(), columns.collect::<Result<_, _>>()?, places.len())?)
}

fn with_batches_of(rows: usize, task: Arc<TaskContext>) -> Arc<TaskContext> {
    // A sort would join short batches before it works out their keys.
    let config = task.session_config().clone().with_batch_size(rows).with_sort_in_place_threshold_bytes(0);
    Arc::new(TaskContext::new(
        task.task_id(),
        task.session_id(),
        config.with_extension(Arc::new(Whole(task.clone()))),
        task.scalar_functions().clone(),
        task.higher_order_functions().clone(),
        task.aggregate_functions().clone(),
        task.window_functions().clone(),
        task.runtime_env(),
    ))
}
