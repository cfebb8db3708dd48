//! Runs a plan within the node's memory, and on other readers too if it is large.
//!
//! Until its first row has left, a plan that fails for where or how it ran is replaced by a safer one.

mod around;
mod constants;
mod joins;
mod pace;
mod revocable;
mod share;
mod tasks;

use std::sync::Arc;
use std::time::Duration;

use datafusion::execution::{SessionState, TaskContext};
use datafusion::logical_expr::LogicalPlan;
use datafusion::physical_plan::{ExecutionPlan, execute_stream};
use futures::{StreamExt, TryStreamExt, stream};
use quire_model::{Code, Error, Result};
use quire_store::Batches;

use self::around::Around;
pub(crate) use self::constants::rows_at_once;
pub(crate) use self::pace::in_turns;
pub use self::revocable::Revocable;
pub(crate) use self::share::{Share, admit, floor_bytes};
pub(crate) use self::tasks::trace_tasks;
use crate::errors::{Refused, refusal};
use crate::plan::by_row;
use crate::spread::Spread;
use crate::{Rows, Scope};

/// For how long rows may lie unread, while they hold memory that others wait for.
const UNREAD: Duration = Duration::from_secs(60);

/// The state, with some of DataFusion's settings changed.
pub(crate) fn with_options(state: &SessionState, options: &[(&str, &str)]) -> Result<SessionState> {
    let mut state = state.clone();
    for (name, value) in options {
        state.config_mut().options_mut().set(&format!("datafusion.{name}"), value).refused()?;
    }
    Ok(state)
}

const NO_SHARED_JOIN_TABLES: [(&str, &str); 2] = [
    ("optimizer.hash_join_single_partition_threshold", "0"),
    ("optimizer.hash_join_single_partition_threshold_rows", "0"),
];

pub(crate) async fn physical(
    scope: &Scope,
    state: &SessionState,
    plan: &LogicalPlan,
) -> Result<Arc<dyn ExecutionPlan>> {
    let by_row = || by_row(scope, plan).refused();
    match scope.notes.has_subqueries_by_row().then(by_row).transpose()?.flatten() {
        Some(plan) => state.create_physical_plan(&plan).await,
        None => match state.create_physical_plan(plan).await {
            Err(cause)
                if Error::cause_of(&cause).is_none()
                    && let Some(plan) = by_row()? =>
            {
                state.create_physical_plan(&plan).await
            }
            planned => planned,
        },
    }
    .refused()
}

/// The plan with the steps that run on this node kept within its memory.
pub(crate) fn spilling(plan: Arc<dyn ExecutionPlan>) -> datafusion::common::Result<Arc<dyn ExecutionPlan>> {
    joins::spilling(constants::in_short_batches(plan)?)
}

/// For a plan whose searches are settled. Nothing runs until the stream is read.
pub(crate) async fn execute(scope: &Scope, plan: &LogicalPlan) -> Result<Rows> {
    start(scope, plan, false).await
}

/// As [`execute`], for a whole query, which other readers may share.
pub(crate) async fn execute_query(scope: &Scope, plan: &LogicalPlan) -> Result<Rows> {
    start(scope, plan, true).await
}

async fn start(scope: &Scope, plan: &LogicalPlan, is_query: bool) -> Result<Rows> {
    let local = physical(scope, &scope.engine.state, plan).await?;
    let spread = if is_query { Box::pin(Spread::of(scope, plan, &local)).await? } else { None };
    let (schema, scope) = (local.schema(), scope.clone());
    let again =
        (joins::may_outgrow_its_estimate(&local) && !matches!(plan, LogicalPlan::Analyze(_))).then(|| plan.clone());
    let begin = async move {
        let share = Share::for_plan(&scope, &local).await?;
        let batches = first_that_begins(&scope, &share, spread, local, again).await?;
        let is_watched = is_query && share.has_floor();
        Ok::<_, Error>(if is_watched {
            revocable::while_read(batches, scope.engine.files.budget.clone(), UNREAD)
        } else {
            batches
        })
    };
    Ok(Rows { schema, batches: stream::once(Box::pin(begin)).try_flatten().boxed() })
}

/// `again` is for a plan that may do better with no shared join table.
async fn first_that_begins(
    scope: &Scope,
    share: &Arc<Share>,
    spread: Option<Spread>,
    local: Arc<dyn ExecutionPlan>,
    again: Option<LogicalPlan>,
) -> Result<Batches> {
    if let Some(Spread { plan, task, stages }) = spread {
        match begun(plan, task, share, crate::spread::refusal).await {
            Err(cause) if !cause.is_of_rows() => {
                tracing::info!(sqlstate = cause.code.sqlstate(), "a spread query runs again here")
            }
            outcome => return Ok(holding(outcome?, stages)),
        }
    }
    let state = &scope.engine.state;
    match (begun(local, state.into(), share, refusal).await, again) {
        (Err(cause), Some(plan)) if cause.code == Code::OutOfMemory => {
            let safer = physical(scope, &with_options(state, &NO_SHARED_JOIN_TABLES)?, &plan).await?;
            begun(safer, state.into(), share, refusal).await
        }
        (outcome, _) => outcome,
    }
}

/// Drops what is held with the last batch, or with the stream.
pub fn holding<T: Send + 'static>(batches: Batches, held: T) -> Batches {
    let next =
        async |(mut batches, held): (Batches, T)| Ok(batches.try_next().await?.map(|batch| (batch, (batches, held))));
    stream::try_unfold((batches, held), next).boxed()
}

/// The plan's rows, once it has made the first.
async fn begun(
    plan: Arc<dyn ExecutionPlan>,
    task: TaskContext,
    share: &Arc<Share>,
    refusal: fn(&datafusion::error::DataFusionError) -> Error,
) -> Result<Batches> {
    let runtime = share.within(&task.runtime_env());
    let batches = spilling(plan).and_then(|plan| execute_stream(plan, task.with_runtime(runtime).into()));
    let mut batches = batches.refused()?.map_err(move |cause| refusal(&cause)).boxed();
    let Some(first) = batches.try_next().await? else { return Ok(stream::empty().boxed()) };
    Ok(stream::iter([Ok(first)]).chain(holding(batches, share.clone())).boxed())
}
