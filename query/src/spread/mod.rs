//! Spreads a large query over the readers, on `datafusion-distributed`.
//!
//! The reader that plans it works out `allowed` as for any query, and hands the others parcels of those rows. A plan that
//! cannot be sent exactly as it is stays here.

mod codec;
mod crew;
mod stage;
mod worker;

use std::sync::Arc;

use async_trait::async_trait;
use datafusion::catalog::Session;
use datafusion::common::tree_node::{Transformed, TreeNode};
use datafusion::common::{DataFusionError, Result as Planned};
use datafusion::datasource::source::DataSourceExec;
use datafusion::execution::context::QueryPlanner;
use datafusion::execution::{SessionStateBuilder, TaskContext};
use datafusion::logical_expr::{Expr, LogicalPlan, Subquery};
use datafusion::physical_plan::ExecutionPlan;
use datafusion::physical_plan::coalesce_partitions::CoalescePartitionsExec;
use datafusion::physical_plan::sorts::sort::SortExec;
use datafusion::physical_plan::sorts::sort_preserving_merge::SortPreservingMergeExec;
use datafusion_distributed::{
    DesiredTaskCountEvent, DesiredTaskCountEventResponse, DistributedExec, DistributedExt, DistributedLeafExec,
    RouteTasksEvent, RouteTasksEventResponse, ScaleUpLeafNodeEvent, ScaleUpLeafNodeEventResponse,
    SessionStateBuilderExt, WorkerResolver,
};
use quire_model::threads::CORES;
use quire_model::{Code, Error, Result, error};
use url::Url;

pub(crate) use self::codec::Codec;
pub(crate) use self::crew::Crew;
pub(crate) use self::stage::Ends;
use self::stage::Stages;
pub(crate) use self::worker::worker;
pub use self::worker::{Cluster, Dial};
use crate::Scope;
use crate::errors::{Refused, carried};
use crate::running::{floor_bytes, physical, with_options};
use crate::scan::Source;

/// A merge of longer sorted streams is done as one sort.
const MERGED_ROWS: usize = 1000;

pub(crate) struct Spread {
    pub plan: Arc<dyn ExecutionPlan>,
    pub task: TaskContext,
    /// Those that run on this reader.
    pub stages: Stages,
}

impl Spread {
    /// `None` if the query is to run as `local`.
    pub async fn of(scope: &Scope, logical: &LogicalPlan, local: &Arc<dyn ExecutionPlan>) -> Result<Option<Self>> {
        let crew = Crew::for_rows(scope, || Source::most_rows(local));
        let Some(crew) = crew.filter(|_| subqueries_give_one_row(logical)) else { return Ok(None) };
        // With one partition, a plan would have no exchange at which to cut it.
        let (engine, partitions) = (&scope.engine, CORES.max(2).to_string());
        let joined_subqueries = ("optimizer.enable_physical_uncorrelated_scalar_subquery", "false");
        let options = [joined_subqueries, ("execution.target_partitions", &partitions)];
        let state = with_options(&engine.state, &options)?;
        let Ok(whole) = physical(scope, &state, logical).await else { return Ok(None) };
        let whole = whole.transform_up(without_long_merge).refused()?.data;
        let Some(mut headers) = Codec::functions_of(&whole, &state, &engine.files) else { return Ok(None) };
        let ((worker, ends), buffer_bytes) = (&engine.worker, floor_bytes(&engine.files.budget).min(128 << 20) / 4);
        let stages = ends.open(&mut headers);
        let mut builder = SessionStateBuilder::new_from_existing(state)
            .with_query_planner(Arc::new(Given(whole)))
            .with_distributed_planner()
            .with_distributed_passthrough_headers(headers)
            .and_then(|builder| builder.with_distributed_worker_connection_buffer_budget_bytes(buffer_bytes))
            .and_then(|builder| builder.with_distributed_metrics_collection(false))
            .and_then(|builder| builder.with_distributed_compression(None))
            // It would move a scan's shares to other readers than they were cut for.
            .and_then(|builder| builder.with_distributed_children_isolator_unions(false))
            .refused()?
            .with_distributed_local_worker_context(worker.to_local_worker_context(worker::url(&crew.readers[0])?));
        engine.cluster.connect(&mut builder, &engine.files);
        let readers = crew.readers.len();
        let state = with_crew(builder, crew, scope.settings.rows_per_reader)?.build();
        let plan = state.query_planner().create_physical_plan(logical, &state).await;
        let Some(plan) = plan.ok().filter(|plan| plan.is::<DistributedExec>()) else { return Ok(None) };
        scope.notes.used(&format!("spread over {readers} readers"));
        Ok(Some(Self { plan, task: (&state).into(), stages }))
    }
}

/// A spread plan joins each subquery that stands for a value, and so would not notice a second row.
fn subqueries_give_one_row(plan: &LogicalPlan) -> bool {
    let may_give_more =
        |its: &Subquery| its.outer_ref_columns.is_empty() && its.subquery.max_rows().is_none_or(|rows| rows > 1);
    !crate::plan::has_expression(plan, |expr| matches!(expr, Expr::ScalarSubquery(its) if may_give_more(its)))
}

/// A reader's partitions come in one stream with a bounded buffer. A merge that waited for one of them, while another
/// filled the buffer, would wait for good.
fn without_long_merge(step: Arc<dyn ExecutionPlan>) -> Planned<Transformed<Arc<dyn ExecutionPlan>>> {
    let merge = step.downcast_ref::<SortPreservingMergeExec>();
    let Some(merge) = merge.filter(|merge| merge.fetch().is_none_or(|rows| rows > MERGED_ROWS)) else {
        return Ok(Transformed::no(step));
    };
    let sort = merge.input().downcast_ref::<SortExec>().filter(|sort| sort.fetch().is_none());
    let rows = Arc::new(CoalescePartitionsExec::new(sort.map_or(merge.input(), SortExec::input).clone()));
    Ok(Transformed::yes(Arc::new(SortExec::new(merge.expr().clone(), rows).with_fetch(merge.fetch()))))
}

/// Task `n` of every stage runs on the crew's reader `n`, and a scan is cut to suit that.
fn with_crew(builder: SessionStateBuilder, crew: Crew, rows_each: u64) -> Result<SessionStateBuilder> {
    let urls = Urls(crew.readers.iter().map(|name| worker::url(name)).collect::<Result<_>>()?);
    let count = move |event: DesiredTaskCountEvent| {
        let source = Source::of(event.plan)?;
        // The steps above a scan with one partition rely on seeing all its rows.
        Some(Ok(match source.partition_count() {
            1 => DesiredTaskCountEventResponse::maximum(1),
            _ => DesiredTaskCountEventResponse::desired(((source.expected_rows / rows_each) as usize).max(1)),
        }))
    };
    let cut = move |event: ScaleUpLeafNodeEvent| {
        let shares = Source::of(event.plan)?.shares(&crew, event.task_count);
        let shares = shares.into_iter().map(|share| DataSourceExec::from_data_source(share) as _);
        let leaf = DistributedLeafExec::try_new(event.plan.clone(), shares);
        Some(leaf.map(|leaf| ScaleUpLeafNodeEventResponse::new(Arc::new(leaf))))
    };
    let builder = builder.with_distributed_worker_resolver(urls.clone());
    let route = move |event: RouteTasksEvent| {
        let too_many = || carried(error!(Internal, "a stage has more tasks than there are readers"));
        Some(urls.0.get(..event.task_count).map(|urls| RouteTasksEventResponse::new(urls.into())).ok_or_else(too_many))
    };
    Ok(builder
        .with_distributed_desired_task_count_handler(count)
        .with_distributed_scale_up_leaf_node_handler(cut)
        .with_distributed_route_tasks_handler(route))
}

#[derive(Clone)]
struct Urls(Vec<Url>);

impl WorkerResolver for Urls {
    fn get_urls(&self) -> Planned<Vec<Url>> {
        Ok(self.0.clone())
    }
}

/// Hands the library a plan that is made already.
#[derive(Debug)]
struct Given(Arc<dyn ExecutionPlan>);

#[async_trait]
impl QueryPlanner for Given {
    async fn create_physical_plan(&self, _: &LogicalPlan, _: &dyn Session) -> Planned<Arc<dyn ExecutionPlan>> {
        Ok(self.0.clone())
    }
}

/// Another reader's error comes as text. Whatever is not about the query's rows or memory is that reader's failure.
pub(crate) fn refusal(cause: &DataFusionError) -> Error {
    let causes = std::iter::successors(Some(cause as &dyn std::error::Error), |cause| cause.source());
    let ours = causes.filter_map(|cause| Error::from_text(&cause.to_string())).next();
    match (ours, crate::errors::refusal(cause), cause.find_root()) {
        (Some(ours), ..) => ours,
        (None, known, _) if known.code == Code::OutOfMemory => known,
        (None, known, _) if known.code == Code::Io => lost(cause),
        (None, _, DataFusionError::External(_) | DataFusionError::IoError(_)) => lost(cause),
        (None, _, DataFusionError::Execution(text)) if text.starts_with("Worker::execute_task timed-out") => {
            lost(cause)
        }
        (None, known, _) => known,
    }
}

fn lost(cause: &DataFusionError) -> Error {
    tracing::debug!(%cause, "a reader was lost to a query");
    error!(Unavailable, "a reader that shared the query has failed, so its result is not whole; run it again")
}
