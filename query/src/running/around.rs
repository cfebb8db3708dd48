//! A step of a plan that is run in another way, and is the same in every other respect.

use std::fmt;
use std::sync::Arc;

use datafusion::common::Result as Planned;
use datafusion::common::tree_node::TreeNodeRecursion;
use datafusion::execution::{SendableRecordBatchStream, TaskContext};
use datafusion::physical_plan::metrics::{ExecutionPlanMetricsSet, MetricsSet};
use datafusion::physical_plan::{
    ChildrenPropertiesMode, DisplayAs, DisplayFormatType, ExecutionPlan, PhysicalExpr, PlanProperties,
    ReplaceChildrenOptions,
};

type Run = dyn Fn(&Around, usize, Arc<TaskContext>) -> Planned<SendableRecordBatchStream> + Send + Sync;

pub(crate) struct Around {
    pub step: Arc<dyn ExecutionPlan>,
    pub metrics: ExecutionPlanMetricsSet,
    run: Arc<Run>,
}

impl Around {
    pub fn plan(
        step: Arc<dyn ExecutionPlan>,
        run: impl Fn(&Self, usize, Arc<TaskContext>) -> Planned<SendableRecordBatchStream> + Send + Sync + 'static,
    ) -> Arc<dyn ExecutionPlan> {
        Arc::new(Self { step, run: Arc::new(run), metrics: ExecutionPlanMetricsSet::new() })
    }
}

impl fmt::Debug for Around {
    fn fmt(&self, f: &mut fmt::Formatter<'_>) -> fmt::Result {
        fmt::Debug::fmt(&self.step, f)
    }
}

impl DisplayAs for Around {
    fn fmt_as(&self, format: DisplayFormatType, f: &mut fmt::Formatter) -> fmt::Result {
        self.step.fmt_as(format, f)
    }
}

impl ExecutionPlan for Around {
    fn name(&self) -> &str {
        self.step.name()
    }

    fn properties(&self) -> &Arc<PlanProperties> {
        self.step.properties()
    }

    fn children(&self) -> Vec<&Arc<dyn ExecutionPlan>> {
        self.step.children()
    }

    fn apply_expressions(
        &self,
        visit: &mut dyn FnMut(&Arc<dyn PhysicalExpr>) -> Planned<TreeNodeRecursion>,
    ) -> Planned<TreeNodeRecursion> {
        self.step.apply_expressions(visit)
    }

    fn with_new_children(self: Arc<Self>, children: Vec<Arc<dyn ExecutionPlan>>) -> Planned<Arc<dyn ExecutionPlan>> {
        let options = ReplaceChildrenOptions::new(ChildrenPropertiesMode::Recompute);
        let step = self.step.clone().replace_children(children, options)?;
        Ok(Arc::new(Self { step, run: self.run.clone(), metrics: ExecutionPlanMetricsSet::new() }))
    }

    fn execute(&self, partition: usize, task: Arc<TaskContext>) -> Planned<SendableRecordBatchStream> {
        (self.run)(self, partition, task)
    }

    fn metrics(&self) -> Option<MetricsSet> {
        Some(self.metrics.clone_inner())
    }
}
