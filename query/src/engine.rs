//! DataFusion, set up once for a node.

use std::path::Path;
use std::sync::Arc;

use datafusion::execution::disk_manager::{DiskManagerBuilder, DiskManagerMode};
use datafusion::execution::memory_pool::{FairSpillPool, MemoryConsumer, MemoryReservation};
use datafusion::execution::runtime_env::RuntimeEnvBuilder;
use datafusion::execution::{SessionState, SessionStateBuilder};
use datafusion::logical_expr::planner::ExprPlanner;
use datafusion::prelude::SessionConfig;
use quire_model::sealing::Sealer;
use quire_model::{Clock, Result};
use quire_proto::Coordinator;
use quire_store::audit::Audit;
use quire_store::{Files, Lease, Sizes};

use crate::embed::Models;
use crate::errors::Refused;

pub struct Engine {
    pub(crate) state: SessionState,
    pub(crate) planners: Vec<Arc<dyn ExprPlanner>>,
    pub files: Files,
    pub sizes: Sizes,
    pub clock: Arc<dyn Clock>,
    pub governance: Governance,
    /// What statements and derivations share.
    pub(crate) memory_bytes: usize,
    pub(crate) models: Models,
}

/// What access control and the tables of `system` need of the node.
pub struct Governance {
    pub coordinator: Arc<dyn Coordinator>,
    pub lease: Lease,
    /// Only a reader has one.
    pub audit: Option<Arc<Audit>>,
    /// How many bitmap operations one caller's rules may cost on a table.
    pub acl_budget: usize,
    pub sealer: Sealer,
}

impl Engine {
    /// Statements share `memory_bytes`. What does not fit spills to `spill_folder`, up to `spill_bytes`.
    pub fn new(
        files: Files,
        clock: Arc<dyn Clock>,
        sizes: Sizes,
        memory_bytes: usize,
        spill_folder: &Path,
        spill_bytes: u64,
        governance: Governance,
    ) -> Result<Self> {
        let spill = DiskManagerBuilder::default().with_mode(DiskManagerMode::Directories(vec![spill_folder.into()]));
        let runtime = RuntimeEnvBuilder::new()
            .with_memory_pool(Arc::new(FairSpillPool::new(memory_bytes)))
            .with_disk_manager_builder(spill.with_max_temp_directory_size(spill_bytes));
        let mut config = SessionConfig::new();
        let options = config.options_mut();
        options.execution.time_zone = Some("UTC".into());
        // The check compares field metadata too, which DataFusion does not carry through every function.
        options.execution.skip_physical_aggregate_schema_check = true;
        let mut state = SessionStateBuilder::new()
            .with_config(config)
            .with_runtime_env(runtime.build_arc().refused()?)
            .with_default_features()
            .with_physical_optimizer_rule(Arc::new(crate::plan::YieldingJoins))
            .build();
        datafusion_functions_json::register_all(&mut state).refused()?;
        Ok(Self {
            planners: crate::plan::planners(&state),
            state,
            files,
            sizes,
            clock,
            governance,
            memory_bytes,
            models: Models::default(),
        })
    }

    /// Takes bytes from the statements' shared memory until the result is dropped, or refuses with `53200`.
    pub fn reserve(&self, what: &str, bytes: usize) -> Result<MemoryReservation> {
        let reservation = MemoryConsumer::new(what).register(&self.state.runtime_env().memory_pool);
        reservation.try_grow(bytes).refused()?;
        Ok(reservation)
    }
}
