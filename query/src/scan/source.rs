//! Streams allowed rows into a DataFusion plan.

use std::fmt;
use std::sync::Arc;

use arrow::datatypes::{Schema, SchemaRef};
use datafusion::common::runtime::SpawnedTask;
use datafusion::common::stats::Precision;
use datafusion::common::tree_node::TreeNodeRecursion;
use datafusion::common::{Result as Planned, Statistics};
use datafusion::datasource::source::{DataSource, DataSourceExec};
use datafusion::execution::{SendableRecordBatchStream, TaskContext};
use datafusion::physical_expr::EquivalenceProperties;
use datafusion::physical_expr::projection::ProjectionExprs;
use datafusion::physical_plan::coop::cooperative;
use datafusion::physical_plan::execution_plan::SchedulingType;
use datafusion::physical_plan::stream::RecordBatchStreamAdapter;
use datafusion::physical_plan::{DisplayFormatType, ExecutionPlan, Partitioning, PhysicalExpr};
use futures::future::BoxFuture;
use futures::{FutureExt, StreamExt, TryStreamExt, stream};
use quire_model::{Field, Result, Window, ipc};
use quire_store::{Allowed, Batches};

use super::pruning::Bounds;
use super::veil::Veil;
use crate::errors::carried;

/// Fewer rows than this are not worth a thread of their own.
pub(super) const PARTITION_ROWS: u64 = 32 << 10;
/// So many pieces are fetched at once, of which the first is being read.
const PIECES_AHEAD: usize = 3;
/// A smaller piece is not worth a task.
const AHEAD_FROM_ROWS: u64 = 4096;

pub(crate) struct Source {
    pub(super) description: String,
    pub(super) fields: Arc<[Field]>,
    schema: SchemaRef,
    pub(super) partitions: Vec<Vec<Piece>>,
    pub(super) veil: Option<Arc<Veil>>,
    /// At one instant each version is one row, so `count(*)` needs no scan.
    counts_are_exact: bool,
    bounds: Bounds,
    /// The most that it is to read.
    pub expected_rows: u64,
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
    /// `most` are the partitions that it may have, and the rows that each is to have at least.
    pub(super) fn new(
        description: String,
        fields: Arc<[Field]>,
        mut pieces: Vec<Piece>,
        window: Window,
        bounds: Bounds,
        veil: Option<Veil>,
        (most, least_rows): (usize, u64),
    ) -> Self {
        let count = ((rows(&pieces) / least_rows) as usize).clamp(1, most);
        pieces.retain(|piece| piece.rows.count() > 0);
        let counts_are_exact = window.is_point() && veil.as_ref().is_none_or(|veil| veil.filters.is_empty());
        let partitions = partitions(pieces, count, veil.is_some());
        Self { counts_are_exact, bounds, ..Self::of_partitions(description, fields, partitions, veil) }
    }

    pub(super) fn of_partitions(
        description: String,
        fields: Arc<[Field]>,
        partitions: Vec<Vec<Piece>>,
        veil: Option<impl Into<Arc<Veil>>>,
    ) -> Self {
        let schema = Arc::new(Schema::new(fields.iter().map(Field::arrow).collect::<Vec<_>>()));
        let (bounds, expected_rows) = (Bounds::new(&fields), partitions.iter().map(|pieces| rows(pieces)).sum());
        let veil = veil.map(Into::into);
        Self { description, fields, schema, partitions, veil, counts_are_exact: false, bounds, expected_rows }
    }

    /// The same scan of other rows.
    pub(super) fn with(&self, partitions: Vec<Vec<Piece>>) -> Self {
        Self::of_partitions(self.description.clone(), self.fields.clone(), partitions, self.veil.clone())
    }

    pub fn of(step: &Arc<dyn ExecutionPlan>) -> Option<&Self> {
        step.downcast_ref::<DataSourceExec>()?.data_source().downcast_ref()
    }

    /// Of any scan in the plan.
    pub fn most_rows(plan: &Arc<dyn ExecutionPlan>) -> u64 {
        let own = Self::of(plan).map(|source| source.expected_rows);
        own.or_else(|| plan.children().into_iter().map(Self::most_rows).max()).unwrap_or(0)
    }

    pub fn partition_count(&self) -> usize {
        self.partitions.len()
    }

    /// What is read for its fields.
    pub(super) fn inputs(&self) -> &Arc<[Field]> {
        self.veil.as_ref().map_or(&self.fields, |veil| &veil.inputs)
    }
}

/// Exactly so many.
pub(super) fn partitions(pieces: Vec<Piece>, count: usize, is_veiled: bool) -> Vec<Vec<Piece>> {
    if is_veiled || pieces.len() < count { by_rank(pieces, count) } else { by_load(pieces, count) }
}

/// The piece's rows. For a large one, a task of its own fetches their bytes, whether or not the caller is waiting.
fn begin(piece: Allowed, fields: Arc<[Field]>, may_run_ahead: bool) -> BoxFuture<'static, Result<Batches>> {
    if !may_run_ahead || piece.count() < AHEAD_FROM_ROWS {
        return piece.read(fields).boxed();
    }
    let fetch = SpawnedTask::spawn(async move {
        let (first, rest) = piece.read(fields).await?.into_future().await;
        Ok(stream::iter(first).chain(rest).boxed())
    });
    async move { fetch.join_unwind().await.map_err(std::io::Error::from)? }.boxed()
}

fn by_load(pieces: Vec<Piece>, count: usize) -> Vec<Vec<Piece>> {
    let (mut partitions, mut loads) = (vec![Vec::new(); count], vec![0; count]);
    for piece in pieces {
        let lightest = (0..count).min_by_key(|partition| loads[*partition]).unwrap_or(0);
        loads[lightest] += piece.rows.count();
        partitions[lightest].push(piece);
    }
    partitions
}

/// Equal shares of the rows, wherever the pieces end.
pub(super) fn by_rank(pieces: Vec<Piece>, count: usize) -> Vec<Vec<Piece>> {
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
        let (fields, schema) = (self.inputs().clone(), self.schema.clone());
        let pieces = self.partitions[partition].iter().filter(|piece| piece.is_kept).map(|piece| piece.rows.clone());
        let pieces = Vec::from_iter(pieces);
        let may_run_ahead = pieces.len() > 1;
        let pieces = stream::iter(pieces).map(move |piece| begin(piece, fields.clone(), may_run_ahead));
        let batches = pieces.buffered(PIECES_AHEAD).try_flatten().boxed();
        let batches = match &self.veil {
            Some(veil) => veil.clone().over(batches),
            None => batches,
        };
        let batches = crate::running::in_turns(batches).map(move |batch| {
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
