//! One statement's share of the node's budget, as a memory pool of DataFusion's.
//!
//! A heavy plan waits in line for a floor, which is then its own. Above that, an operator that can spill never holds
//! more than half of what is left free. So there is always room for the next operator, for the next statement, and for the
//! copies that spilling makes and the allocator keeps for a while.

use std::fmt;
use std::sync::Arc;
use std::thread::{self, ThreadId};

use datafusion::common::tree_node::TreeNode;
use datafusion::common::{DataFusionError, Result as Planned};
use datafusion::execution::memory_pool::{MemoryConsumer, MemoryPool, MemoryReservation};
use datafusion::execution::runtime_env::RuntimeEnv;
use datafusion::physical_plan::ExecutionPlan;
use datafusion::physical_plan::aggregates::AggregateExec;
use datafusion::physical_plan::sorts::sort::SortExec;
use datafusion::physical_plan::windows::WindowAggExec;
use parking_lot::Mutex;
use quire_model::Result;
use quire_model::memory::{Budget, Claim};

use crate::Scope;
use crate::scan::Source;

/// A plan that reads fewer rows waits for nobody.
const HEAVY_ROWS: u64 = 64 << 10;
/// How DataFusion's names start for a sort, for the merge within it, and for the merge of sorted partitions.
const SORT: &str = "ExternalSorter[";
const MERGE_OF_RUNS: &str = "ExternalSorterMerge";
const LAST_MERGE: &str = "SortPreservingMerge";

pub(crate) struct Share {
    floor: usize,
    /// With the bytes that are in use.
    claim: Mutex<(Claim, usize)>,
    sorts: Mutex<Vec<Sort>>,
}

/// One that may have rows in memory, with the ids of its two consumers. One thread registers both, the merge last.
struct Sort {
    id: usize,
    thread: ThreadId,
    merge: Option<usize>,
}

/// What a heavy plan is sure of. At least two run at once, and at most sixteen.
pub(crate) fn floor_bytes(budget: &Budget) -> usize {
    (budget.most() / 16).max((budget.most() / 2).min(64 << 20))
}

fn is_heavy(plan: &Arc<dyn ExecutionPlan>) -> bool {
    let holds_rows = |step: &Arc<dyn ExecutionPlan>| {
        let is_grouped = step.downcast_ref::<AggregateExec>().is_some_and(|step| !step.group_expr().is_empty());
        let is_sorted = step.is::<SortExec>() && step.fetch().is_none();
        Ok(is_grouped || is_sorted || step.is::<WindowAggExec>() || step.name().contains("Join"))
    };
    Source::most_rows(plan) >= HEAVY_ROWS && plan.exists(holds_rows).unwrap_or(true)
}

/// A statement that holds memory does not join the line: two such could wait for each other.
pub(crate) async fn admit(scope: &Scope, what: &str, bytes: usize) -> Result<Claim> {
    let budget = &scope.engine.files.budget;
    if !scope.notes.holds_memory() {
        return budget.wait_for(what, bytes).await;
    }
    let mut claim = budget.claim();
    claim.resize(bytes);
    Ok(claim)
}

impl Share {
    /// With whatever the claim has as its floor.
    pub fn new(claim: Claim) -> Arc<Self> {
        Arc::new(Self { floor: claim.bytes(), claim: Mutex::new((claim, 0)), sorts: Mutex::default() })
    }

    /// A statement waits once, however many plans it runs within each other.
    pub(super) async fn for_plan(scope: &Scope, plan: &Arc<dyn ExecutionPlan>) -> Result<Arc<Self>> {
        let budget = &scope.engine.files.budget;
        match scope.notes.share() {
            Some(admitted) => Ok(admitted),
            None if is_heavy(plan) => {
                let share = Self::new(admit(scope, "the query", floor_bytes(budget)).await?);
                scope.notes.was_admitted(&share);
                Ok(share)
            }
            None => Ok(Self::new(budget.claim())),
        }
    }

    pub(super) fn has_floor(&self) -> bool {
        self.floor > 0
    }

    pub fn within(self: &Arc<Self>, runtime: &RuntimeEnv) -> Arc<RuntimeEnv> {
        Arc::new(RuntimeEnv { memory_pool: self.clone(), ..runtime.clone() })
    }

    fn set(&self, used: impl FnOnce(usize) -> usize) {
        let (claim, own) = &mut *self.claim.lock();
        *own = used(*own);
        claim.resize(self.floor.max(*own));
    }
}

impl MemoryPool for Share {
    fn name(&self) -> &str {
        "share"
    }

    fn register(&self, consumer: &MemoryConsumer) {
        let (mut sorts, thread) = (self.sorts.lock(), thread::current().id());
        if consumer.name().starts_with(SORT) {
            sorts.push(Sort { id: consumer.id(), thread, merge: None });
        } else if consumer.name().starts_with(MERGE_OF_RUNS)
            && let Some(sort) = sorts.iter_mut().rfind(|sort| sort.thread == thread)
        {
            sort.merge = Some(consumer.id());
        }
    }

    fn unregister(&self, consumer: &MemoryConsumer) {
        self.sorts.lock().retain(|sort| sort.id != consumer.id());
    }

    fn grow(&self, _: &MemoryReservation, bytes: usize) {
        self.set(|used| used + bytes);
    }

    fn shrink(&self, _: &MemoryReservation, bytes: usize) {
        self.set(|used| used - bytes);
    }

    fn try_grow(&self, reservation: &MemoryReservation, bytes: usize) -> Planned<()> {
        let ((claim, used), consumer) = (&mut *self.claim.lock(), reservation.consumer());
        let (wanted, own) = (used.saturating_add(bytes), reservation.size().saturating_add(bytes));
        let is_merge = consumer.name().starts_with(MERGE_OF_RUNS);
        // Once a sort has spilled all its rows, its merge takes as many runs at once as it is given memory for.
        let is_greedy = consumer.can_spill() || is_merge;
        // One that holds little has little to spill.
        let is_modest = !is_greedy || reservation.size() == 0 || own <= floor_bytes(&claim.budget) / 4 || {
            let room = if claim.budget.is_awaited() { self.floor } else { claim.bytes() + claim.budget.free() };
            own <= room.saturating_sub(wanted) / 2
        };
        // The last merge holds a batch of each partition, which exists already. By then the sorts can give nothing back.
        let is_last = consumer.name().starts_with(LAST_MERGE);
        // A sort merges the rows that it holds in order to spill them, and has no other way to free them.
        let takes_over = is_merge && self.sorts.lock().iter().any(|sort| sort.merge == Some(consumer.id()));
        let is_owed = (is_last || takes_over) && own <= claim.budget.most();
        if is_owed || (is_modest && claim.try_resize(self.floor.max(wanted))) {
            claim.resize(self.floor.max(wanted));
            *used = wanted;
            return Ok(());
        }
        // A size would tell of hidden rows.
        let what = consumer.name().split('[').next().unwrap_or_default();
        Err(DataFusionError::ResourcesExhausted(format!("{what} needs more than is free of --memory-limit")))
    }

    fn reserved(&self) -> usize {
        self.claim.lock().1
    }
}

impl fmt::Debug for Share {
    fn fmt(&self, f: &mut fmt::Formatter<'_>) -> fmt::Result {
        f.write_str(self.name())
    }
}

impl fmt::Display for Share {
    fn fmt(&self, f: &mut fmt::Formatter<'_>) -> fmt::Result {
        fmt::Debug::fmt(self, f)
    }
}

#[cfg(test)]
mod tests {
    use std::num::NonZeroUsize;

    use arrow::datatypes::{DataType, Field, Schema};
    use datafusion::datasource::memory::MemorySourceConfig;
    use datafusion::execution::TaskContext;
    use datafusion::execution::memory_pool::{TrackConsumersPool, UnboundedMemoryPool};
    use datafusion::execution::runtime_env::RuntimeEnvBuilder;
    use datafusion::physical_expr::expressions::Column;
    use datafusion::physical_expr::{LexOrdering, PhysicalSortExpr};
    use datafusion::physical_plan::sorts::sort_preserving_merge::SortPreservingMergeExec;

    use super::*;

    #[test]
    fn a_merge_gets_the_rows_that_its_own_sort_holds_however_full_the_budget_is() {
        const MIB: usize = 1 << 20;
        let budget = Budget::new(100 * MIB);
        let pool: Arc<dyn MemoryPool> = Share::new(budget.claim());
        let pair = || {
            [format!("{SORT}0]"), format!("{MERGE_OF_RUNS}[0]")].map(|name| MemoryConsumer::new(name).register(&pool))
        };
        let ([sort, merge], [_other_sort, _other_merge], mut rival) = (pair(), pair(), budget.claim());
        rival.resize(budget.most());
        assert!(merge.try_grow(20 * MIB).is_ok() && merge.try_grow(budget.most()).is_err());
        drop(sort);
        assert!(merge.try_grow(2 * MIB).is_err());
    }

    #[tokio::test]
    async fn the_merges_of_a_sort_have_the_names_that_a_share_knows() {
        let schema = Arc::new(Schema::new(vec![Field::new("k", DataType::Int64, true)]));
        let rows = MemorySourceConfig::try_new_exec(&[Vec::new(), Vec::new()], schema, None).unwrap();
        let order = LexOrdering::from([PhysicalSortExpr::new_default(Arc::new(Column::new("k", 0)))]);
        let sort = SortExec::new(order.clone(), rows).with_preserve_partitioning(true);
        let pool = Arc::new(TrackConsumersPool::new(UnboundedMemoryPool::default(), NonZeroUsize::MIN));
        let runtime = RuntimeEnvBuilder::new().with_memory_pool(pool.clone()).build_arc().unwrap();
        let merge = SortPreservingMergeExec::new(order, Arc::new(sort));
        let _rows = merge.execute(0, Arc::new(TaskContext::default().with_runtime(runtime))).unwrap();
        let consumers = pool.report_top(100);
        for name in [SORT, MERGE_OF_RUNS, LAST_MERGE] {
            assert!(consumers.lines().any(|line| line.trim_start().starts_with(name)), "{name} in {consumers}");
        }
    }
}
