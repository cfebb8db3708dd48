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
use super::veil::Veil;
use crate::errors::carried;

/// Fewer rows than this are not worth a thread of their own.
const PARTITION_ROWS: u64 = 32 << 10;

pub(super) struct Source {
    description: String,
    fields: Arc<[Field]>,
    schema: SchemaRef,
    partitions: Vec<Vec<Piece>>,
    veil: Option<Arc<Veil>>,
    /// At one instant each version is one row, so `count(*)` needs no scan.
    counts_are_exact: bool,
    bounds: Bounds,
}

#[derive(Clone)]
pub(super) struct Piece {
    pub rows: Allowed,
    /// If not, statistics say that no row of it passes the filters. It is counted, and not read.
    pub is_kept: bool,
}

impl Piece {
    pub fn kept(rows: Allowed) -> Self {
        Self { rows, is_kept: true }
    }
}

fn rows(pieces: &[Piece]) -> u64 {
    pieces.iter().map(|piece| piece.rows.count()).sum()
}

impl Source {
    pub fn new(
        description: String,
        fields: Arc<[Field]>,
        mut pieces: Vec<Piece>,
        window: Window,
        bounds: Bounds,
        veil: Option<Veil>,
        threads: usize,
    ) -> Self {
        let count = ((rows(&pieces) / PARTITION_ROWS) as usize).clamp(1, threads);
        pieces.retain(|piece| piece.rows.count() > 0);
        let partitions = if veil.is_some() { by_rank(pieces, count) } else { by_load(pieces, count) };
        let schema = Arc::new(Schema::new(fields.iter().map(Field::arrow).collect::<Vec<_>>()));
        let counts_are_exact = window.is_point() && veil.as_ref().is_none_or(|veil| veil.filters.is_empty());
        Self { description, fields, schema, partitions, veil: veil.map(Arc::new), counts_are_exact, bounds }
    }
}

fn by_load(pieces: Vec<Piece>, count: usize) -> Vec<Vec<Piece>> {
    let count = count.min(pieces.len()).max(1);
    let (mut partitions, mut loads) = (vec![Vec::new(); count], vec![0; count]);
    for piece in pieces {
        let lightest = (0..count).min_by_key(|partition| loads[*partition]).unwrap_or(0);
        loads[lightest] += piece.rows.count();
        partitions[lightest].push(piece);
    }
    partitions
}

/// Equal shares of the rows, wherever the pieces end.
fn by_rank(pieces: Vec<Piece>, count: usize) -> Vec<Vec<Piece>> {
    let (share, mut partitions, mut placed) = (rows(&pieces).div_ceil(count as u64), vec![Vec::new(); count], 0);
    for mut piece in pieces {
        while piece.rows.count() > share - placed % share {
            let (rows, rest) = piece.rows.split_at(share - placed % share);
            let partition = (placed / share) as usize;
            (placed, piece.rows) = (placed + rows.count(), rest);
            partitions[partition].push(Piece { rows, is_kept: piece.is_kept });
        }
        let partition = (placed / share) as usize;
        placed += piece.rows.count();
        partitions[partition].push(piece);
    }
    partitions
}

impl fmt::Debug for Source {
    fn fmt(&self, f: &mut fmt::Formatter<'_>) -> fmt::Result {
        let names: Vec<_> = self.fields.iter().map(|field| field.name.as_str()).collect();
        write!(f, "{}, fields=[{}]", self.description, names.join(", "))
    }
}

impl DataSource for Source {
    fn open(&self, partition: usize, _: Arc<TaskContext>) -> Planned<SendableRecordBatchStream> {
        let (fields, schema) =
            (self.veil.as_ref().map_or(&self.fields, |veil| &veil.inputs).clone(), self.schema.clone());
        let pieces = self.partitions[partition].iter().filter(|piece| piece.is_kept).map(|piece| piece.rows.clone());
        let batches =
            stream::iter(Vec::from_iter(pieces)).then(move |piece| piece.read(fields.clone())).try_flatten().boxed();
        let batches = match &self.veil {
            Some(veil) => veil.clone().over(batches),
            None => batches,
        };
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
