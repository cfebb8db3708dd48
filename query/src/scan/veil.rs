//! Makes the batches of a scan depend on the visible rows alone, and not on how they lie among the hidden ones.
//!
//! Otherwise the row groups that statistics skip, or where a batch ends, could decide a count in `EXPLAIN ANALYZE`, or
//! whether an expression meets a row on which it fails.

use std::sync::Arc;

use arrow::array::{AsArray, RecordBatch};
use arrow::compute::{concat_batches, filter_record_batch};
use datafusion::execution::TaskContext;
use datafusion::logical_expr::utils::conjunction;
use datafusion::logical_expr::{BinaryExpr, Expr, Operator};
use futures::{StreamExt, TryStreamExt, stream};
use quire_model::{Field, Result, ipc};
use quire_proto::ScanVeil;
use quire_store::Batches;

use crate::Engine;
use crate::govern::Masks;
use crate::plan::{Formula, row_schema};
use crate::spread::Codec;

const BATCH_ROWS: usize = 8192;
const BATCH_BYTES: usize = 32 << 20;

pub(super) struct Veil {
    fields: Arc<[Field]>,
    /// What is read for them.
    pub inputs: Arc<[Field]>,
    masks: Arc<Masks>,
    /// Those of the scan's filters that cannot fail.
    pub filters: Vec<Expr>,
    passes: Option<Formula>,
}

fn cannot_fail(filter: &Expr, fields: &[Field]) -> bool {
    use Operator::{And, Eq, Gt, GtEq, Lt, LtEq, NotEq, Or};
    let is_field = |expr: &Expr| {
        expr.try_as_col()
            .is_some_and(|column| fields.iter().any(|field| field.name == column.name && field.ty.is_ordered()))
    };
    let is_value = |expr: &Expr| expr.as_literal().is_some();
    match filter {
        Expr::BinaryExpr(BinaryExpr { left, op: And | Or, right }) => {
            cannot_fail(left, fields) && cannot_fail(right, fields)
        }
        Expr::BinaryExpr(BinaryExpr { left, op: Eq | NotEq | Lt | LtEq | Gt | GtEq, right }) => {
            (is_field(left) && is_value(right)) || (is_value(left) && is_field(right))
        }
        Expr::InList(within) => is_field(&within.expr) && within.list.iter().all(is_value),
        Expr::IsNull(inner) | Expr::IsNotNull(inner) => is_field(inner),
        _ => false,
    }
}

impl Veil {
    pub fn new<'a>(
        engine: &Engine,
        filters: impl Iterator<Item = &'a Expr>,
        fields: &Arc<[Field]>,
        masks: Arc<Masks>,
    ) -> Result<Self> {
        let filters: Vec<_> = filters.filter(|filter| cannot_fail(filter, fields)).cloned().collect();
        let passes = conjunction(filters.iter().cloned()).map(|condition| Formula::over(engine, condition, fields));
        Ok(Self { fields: fields.clone(), inputs: masks.inputs(fields), masks, filters, passes: passes.transpose()? })
    }

    pub fn pack(&self, codec: &Codec) -> Result<ScanVeil> {
        let passes = self.passes.as_ref().map(|passes| passes.pack(codec)).transpose()?;
        Ok(ScanVeil { passes, masks: self.masks.pack(&self.fields, codec)? })
    }

    pub fn unpack(sent: ScanVeil, fields: &Arc<[Field]>, task: &TaskContext, codec: &Codec) -> Result<Self> {
        let (masks, schema) = (Arc::new(Masks::unpack(sent.masks, task, codec)?), row_schema(None, fields)?);
        let passes = sent.passes.map(|passes| Formula::unpack(passes, schema.inner(), task, codec)).transpose()?;
        Ok(Self { fields: fields.clone(), inputs: masks.inputs(fields), masks, filters: Vec::new(), passes })
    }

    fn shown(&self, mut read: RecordBatch) -> Result<RecordBatch> {
        if let Some(passes) = &self.passes {
            read = filter_record_batch(&read, passes.evaluate(&read)?.as_boolean())?;
        }
        self.masks.apply(&self.fields, read)
    }

    /// Filters and masks batches of its inputs, and cuts them to one size.
    pub fn over(self: Arc<Self>, read: Batches) -> Batches {
        let shown = read.map(move |batch| self.shown(batch?)).boxed().fuse();
        let next = async |(mut shown, mut rest): (stream::Fuse<Batches>, Option<RecordBatch>)| {
            let (mut held, mut rows, mut bytes) = (Vec::new(), 0, 0);
            while rows < BATCH_ROWS && bytes < BATCH_BYTES {
                let Some(batch) = (if rest.is_some() { rest.take() } else { shown.try_next().await? }) else { break };
                let taken = batch.num_rows().min(BATCH_ROWS - rows);
                rest = (taken < batch.num_rows()).then(|| batch.slice(taken, batch.num_rows() - taken));
                let batch = batch.slice(0, taken);
                (rows, bytes) = (rows + taken, bytes + ipc::weight(&batch));
                held.extend((taken > 0).then_some(batch));
                tokio::task::coop::consume_budget().await;
            }
            let batch = match held.as_slice() {
                [] => return Result::<_>::Ok(None),
                [only] => only.clone(),
                [first, ..] => concat_batches(first.schema_ref(), &held)?,
            };
            Ok(Some((batch, (shown, rest))))
        };
        stream::try_unfold((shown, None), next).boxed()
    }
}
