//! Keeps a condition from growing exponentially on its way down a plan.
//!
//! DataFusion pushes a condition through a step by writing out each column's expression in it. So steps that each read a
//! column twice double it. It pushes nothing through a volatile call, and a column that has grown large is wrapped in one
//! that returns its argument.

use std::collections::HashMap;

use arrow::datatypes::{DataType, Field, FieldRef};
use datafusion::common::tree_node::{Transformed, TreeNode, TreeNodeRecursion};
use datafusion::common::{Column, Result as Planned, ScalarValue};
use datafusion::logical_expr::expr_rewriter::NamePreserver;
use datafusion::logical_expr::utils::grouping_set_to_exprlist;
use datafusion::logical_expr::{
    ColumnarValue, Expr, LogicalPlan, ReturnFieldArgs, ScalarFunctionArgs, ScalarUDF, ScalarUDFImpl, Signature,
    TypeSignature, Volatility,
};
use datafusion::optimizer::{OptimizerConfig, OptimizerRule};

const MAX_READS: usize = 256;
const FENCE: &str = "fence of";

#[derive(Debug)]
pub(super) struct Fences;

impl OptimizerRule for Fences {
    fn name(&self) -> &str {
        "fences"
    }

    fn rewrite(&self, plan: LogicalPlan, _: &dyn OptimizerConfig) -> Planned<Transformed<LogicalPlan>> {
        fenced(plan)
    }
}

/// How many reads of columns each column stands for when it is written out, where that is more than one.
type Reads = HashMap<Column, usize>;

fn reads_of(expr: &Expr, below: &Reads) -> Planned<usize> {
    let mut reads = 0;
    expr.apply(|part| {
        if let Expr::Column(column) = part {
            reads += below.get(column).copied().unwrap_or(1);
        }
        Ok(TreeNodeRecursion::Continue)
    })?;
    Ok(if reads > 1 && expr.is_volatile() { 1 } else { reads })
}

fn fenced(plan: LogicalPlan) -> Planned<Transformed<LogicalPlan>> {
    // Of the steps whose parent is still to come, so those of a step's inputs are last.
    let mut pending: Vec<Reads> = Vec::new();
    plan.transform_up(|step| {
        let mut step = step.map_subqueries(fenced)?;
        let inputs = pending.split_off(pending.len().saturating_sub(step.data.inputs().len()));
        let mut outputs = Vec::new();
        match &mut step.data {
            LogicalPlan::Projection(projection) => {
                let below = Reads::from_iter(inputs.into_iter().flatten());
                for (place, expr) in projection.expr.iter_mut().enumerate() {
                    let reads = reads_of(expr, &below)?;
                    if reads > MAX_READS {
                        let name = NamePreserver::new_for_projection().save(expr);
                        *expr = name.restore(fence().call(vec![std::mem::take(expr)]));
                        step.transformed = true;
                    } else {
                        outputs.push((place, reads));
                    }
                }
            }
            LogicalPlan::Aggregate(aggregate) => {
                let below = Reads::from_iter(inputs.into_iter().flatten());
                for (place, key) in grouping_set_to_exprlist(&aggregate.group_expr)?.into_iter().enumerate() {
                    outputs.push((place, reads_of(key, &below)?));
                }
            }
            renaming @ (LogicalPlan::SubqueryAlias(_) | LogicalPlan::Union(_)) => {
                for (input, below) in renaming.inputs().into_iter().zip(inputs) {
                    for (column, reads) in below {
                        outputs.extend(input.schema().maybe_index_of_column(&column).map(|place| (place, reads)));
                    }
                }
            }
            _ => {
                pending.push(inputs.into_iter().flatten().collect());
                return Ok(step);
            }
        }
        let (schema, mut above) = (step.data.schema(), Reads::new());
        for (place, reads) in outputs.into_iter().filter(|(_, reads)| *reads > 1) {
            let most = above.entry(Column::from(schema.qualified_field(place))).or_default();
            *most = reads.max(*most);
        }
        pending.push(above);
        Ok(step)
    })
}

/// Returns its first argument, or NULL if it has none.
pub(super) fn fence() -> ScalarUDF {
    let shapes = vec![TypeSignature::Nullary, TypeSignature::VariadicAny];
    Fence(Signature::one_of(shapes, Volatility::Volatile)).into()
}

pub(super) fn named(name: &str) -> Option<ScalarUDF> {
    (name == FENCE).then(fence)
}

#[derive(Debug, PartialEq, Eq, Hash)]
struct Fence(Signature);

impl ScalarUDFImpl for Fence {
    fn name(&self) -> &str {
        FENCE
    }

    fn signature(&self) -> &Signature {
        &self.0
    }

    fn return_type(&self, given: &[DataType]) -> Planned<DataType> {
        Ok(given.first().cloned().unwrap_or(DataType::Null))
    }

    fn return_field_from_args(&self, given: ReturnFieldArgs) -> Planned<FieldRef> {
        Ok(given.arg_fields.first().cloned().unwrap_or_else(|| Field::new(FENCE, DataType::Null, true).into()))
    }

    fn invoke_with_args(&self, call: ScalarFunctionArgs) -> Planned<ColumnarValue> {
        Ok(call.args.into_iter().next().unwrap_or(ScalarValue::Null.into()))
    }
}
