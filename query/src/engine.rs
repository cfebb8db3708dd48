//! DataFusion, set up once for a node.

use std::path::Path;
use std::sync::Arc;

use datafusion::execution::disk_manager::{DiskManagerBuilder, DiskManagerMode};
use datafusion::execution::memory_pool::{MemoryConsumer, MemoryPool, MemoryReservation};
use datafusion::execution::runtime_env::RuntimeEnvBuilder;
use datafusion::execution::{SessionState, SessionStateBuilder};
use datafusion::logical_expr::planner::ExprPlanner;
use datafusion::prelude::SessionConfig;
use quire_model::sealing::Sealer;
use quire_model::{Clock, Result};
use quire_proto::Coordinator;
use quire_store::audit::Audit;
use quire_store::{Files, Lease, Sizes};
use quire_telemetry::metrics::Readings;

use crate::embed::Models;
use crate::errors::Refused;
use crate::running::{Share, floor_bytes};
use crate::spread::{self, Cluster};

pub struct Engine {
    pub(crate) state: SessionState,
    pub(crate) planners: Vec<Arc<dyn ExprPlanner>>,
    pub files: Files,
    pub sizes: Sizes,
    pub clock: Arc<dyn Clock>,
    pub governance: Governance,
    pub cluster: Cluster,
    pub(crate) worker: (datafusion_distributed::Worker, spread::Ends),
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
    /// What does not fit the budget of `files` spills to `spill_folder`, up to `spill_bytes`.
    pub fn new(
        files: Files,
        clock: Arc<dyn Clock>,
        sizes: Sizes,
        spill_folder: &Path,
        spill_bytes: u64,
        governance: Governance,
        cluster: Cluster,
    ) -> Result<Self> {
        let spill = DiskManagerBuilder::default().with_mode(DiskManagerMode::Directories(vec![spill_folder.into()]));
        let runtime = RuntimeEnvBuilder::new()
            .with_memory_pool(Share::new(files.budget.claim()))
            .with_disk_manager_builder(spill.with_max_temp_directory_size(spill_bytes));
        let mut config = SessionConfig::new();
        let options = config.options_mut();
        options.execution.time_zone = Some("UTC".into());
        // An operator cannot spill less than a batch, and a sort sets this much aside for each partition.
        let floor = floor_bytes(&files.budget);
        if files.budget.most() < 512 << 20 {
            options.set("datafusion.execution.batch_size", "2048").refused()?;
        }
        options.execution.sort_spill_reservation_bytes = (floor / 8 / *quire_model::threads::CORES).min(10 << 20);
        // A file for each batch that a repartition spills. Two threads may otherwise each have one open, and the reader
        // then waits for good at the end of the first.
        options.set("datafusion.execution.max_spill_file_size_bytes", "1").refused()?;
        // No scan reads a filter that is made while the plan runs.
        options.set("datafusion.optimizer.enable_dynamic_filter_pushdown", "false").refused()?;
        // As in PostgreSQL, `SELECT * FROM sorted_view LIMIT 10` gives the view's first rows.
        options.sql_parser.enable_subquery_sort_elimination = false;
        // The check compares field metadata too, which DataFusion does not carry through every function.
        options.execution.skip_physical_aggregate_schema_check = true;
        let mut state = SessionStateBuilder::new()
            .with_config(config)
            .with_runtime_env(runtime.build_arc().refused()?)
            .with_default_features()
            .with_analyzer_rule(Arc::new(crate::plan::FloatText))
            .with_optimizer_rules(crate::plan::optimizer_rules())
            .with_physical_optimizer_rules(crate::plan::physical_rules())
            .build();
        datafusion_functions_json::register_all(&mut state).refused()?;
        crate::plan::bound_functions(&mut state, files.budget.most()).refused()?;
        crate::running::trace_tasks();
        Ok(Self {
            planners: crate::plan::planners(&state),
            worker: spread::worker(&state, &cluster, &files),
            cluster,
            state,
            files,
            sizes,
            clock,
            governance,
            models: Models::default(),
        })
    }

    pub fn read_gauges(&self, readings: &Readings) {
        let disk = &self.state.runtime_env().disk_manager;
        readings.gauge("spill_bytes", "What queries have spilled to disk.", disk.used_disk_space());
        readings.gauge("spill_limit_bytes", "The node's --spill-limit.", disk.max_temp_directory_size());
    }

    /// Takes bytes from the node's budget until the result is dropped, or refuses with `53200`.
    pub fn reserve(&self, what: &str, bytes: usize) -> Result<MemoryReservation> {
        let share: Arc<dyn MemoryPool> = Share::new(self.files.budget.claim());
        let reservation = MemoryConsumer::new(what).register(&share);
        reservation.try_grow(bytes).refused()?;
        Ok(reservation)
    }
}
