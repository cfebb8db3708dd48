//! Streams allowed rows into a DataFusion plan.

use std::fmt;
use std::sync::Arc;

use arrow::datatypes::{Schema, SchemaRef};
use datafusion::common::stats::Precision;
use datafusion::common::tree_node::TreeNodeRecursion;
use datafusion::common::{Result as Planned, Statistics};
use datafusion::datasource::source::DataSource;
use datafusion::execution::{SendableRecordBatchStream, TaskContext};
use datafusion::physical_expr::EquivalenceProperties;
use datafusion::physical_expr::projection::ProjectionExprs;
use datafusion::physical_plan::coop::cooperative;
use datafusion::physical_plan::execution_plan::SchedulingType;
use datafusion::physical_plan::stream::RecordBatchStreamAdapter;
use datafusion::physical_plan::{DisplayFormatType, Partitioning, PhysicalExpr};
use futures::{StreamExt, TryStreamExt, stream};
use quire_model::{Field, Window, ipc};
use quire_store::Allowed;

use super::pruning::Bounds;
use crate::errors::carried;

/// Fewer rows than this are not worth a thread of their own.
const PARTITION_ROWS: u64 = 32 << 10;

pub(super) struct Source {
    description: String,
    fields: Arc<[Field]>,
    schema: SchemaRef,
    partitions: Vec<Vec<Allowed>>,
    /// At one instant each version is one row, so `count(*)` needs no scan.
    counts_are_exact: bool,
    bounds: Bounds,
}

fn rows(pieces: &[Allowed]) -> u64 {
    pieces.iter().map(Allowed::count).sum()
}

impl Source {
    pub fn new(
        description: String,
        fields: Arc<[Field]>,
        pieces: Vec<Allowed>,
        window: Window,
        bounds: Bounds,
        threads: usize,
    ) -> Self {
        let count = ((rows(&pieces) / PARTITION_ROWS) as usize).min(pieces.len()).clamp(1, threads);
        let (mut partitions, mut loads) = (vec![Vec::new(); count], vec![0; count]);
        for piece in pieces.into_iter().filter(|piece| piece.count() > 0) {
            let lightest = (0..count).min_by_key(|partition| loads[*partition]).unwrap_or(0);
            loads[lightest] += piece.count();
            partitions[lightest].push(piece);
        }
        let schema = Arc::new(Schema::new(fields.iter().map(Field::arrow).collect::<Vec<_>>()));
        Self { description, fields, schema, partitions, counts_are_exact: window.is_point(), bounds }
    }
}

impl fmt::Debug for Source {
    fn fmt(&self, f: &mut fmt::Formatter<'_>) -> fmt::Result {
        let names: Vec<_> = self.fields.iter().map(|field| field.name.as_str()).collect();
        write!(f, "{}, fields=[{}]", self.description, names.join(", "))
    }
}

impl DataSource for Source {
    fn open(&self, partition: usize, _: Arc<TaskContext>) -> Planned<SendableRecordBatchStream> {
        let (fields, schema) = (self.fields.clone(), self.schema.clone());
        let batches = stream::iter(self.partitions[partition].clone())
            .then(move |piece| piece.read(fields.clone()))
            .try_flatten();
        let batches = batches.map(move |batch| {
            batch.and_then(|batch| ipc::batch(schema.clone(), batch.columns().to_vec(), batch.num_rows()))
        });
        Ok(Box::pin(cooperative(RecordBatchStreamAdapter::new(self.schema.clone(), batches.map_err(carried).boxed()))))
    }

    fn fmt_as(&self, _: DisplayFormatType, f: &mut fmt::Formatter) -> fmt::Result {
        write!(f, "{self:?}")
    }

    fn output_partitioning(&self) -> Partitioning {
        Partitioning::UnknownPartitioning(self.partitions.len())
    }

    fn eq_properties(&self) -> EquivalenceProperties {
        EquivalenceProperties::new(self.schema.clone())
    }

    fn scheduling_type(&self) -> SchedulingType {
        SchedulingType::Cooperative
    }

    fn partition_statistics(&self, partition: Option<usize>) -> Planned<Arc<Statistics>> {
        let partitions = partition.map_or(&self.partitions[..], |partition| &self.partitions[partition..=partition]);
        let count = Precision::Exact(partitions.iter().map(|pieces| rows(pieces) as usize).sum());
        Ok(Arc::new(self.bounds.statistics(if self.counts_are_exact { count } else { count.to_inexact() })))
    }

    fn with_fetch(&self, _: Option<usize>) -> Option<Arc<dyn DataSource>> {
        None
    }

    fn fetch(&self) -> Option<usize> {
        None
    }

    fn try_swapping_with_projection(&self, _: &ProjectionExprs) -> Planned<Option<Arc<dyn DataSource>>> {
        Ok(None)
    }

    fn apply_expressions(
        &self,
        _: &mut dyn FnMut(&Arc<dyn PhysicalExpr>) -> Planned<TreeNodeRecursion>,
    ) -> Planned<TreeNodeRecursion> {
        Ok(TreeNodeRecursion::Continue)
    }
}
