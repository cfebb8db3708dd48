//! Grouped `min` and `max` of floats, in the order in which floats sort.
//!
//! DataFusion's start from the largest finite value, and take or drop a NaN by where it comes among the rows.

use std::cmp::Ordering;
use std::sync::Arc;

use arrow::datatypes::{DataType, Float64Type};
use datafusion::common::{DFSchema, Result as Planned};
use datafusion::functions_aggregate::min_max::{max_udaf, min_udaf};
use datafusion::logical_expr::expr::AggregateFunctionParams;
use datafusion::logical_expr::function::AccumulatorArgs;
use datafusion::logical_expr::utils::AggregateOrderSensitivity;
use datafusion::logical_expr::{Accumulator, AggregateUDF, AggregateUDFImpl, Expr, GroupsAccumulator, Signature};
use datafusion_functions_aggregate_common::aggregate::groups_accumulator::prim_op::PrimitiveGroupsAccumulator;

use super::expressions::type_of;

pub(super) fn conform(call: &mut Expr, input: &DFSchema) {
    match call {
        Expr::Alias(alias) => conform(&mut alias.expr, input),
        Expr::AggregateFunction(call)
            if call.params.args.iter().all(|one| type_of(one, input) == DataType::Float64) =>
        {
            if let Some(extreme) = Extreme::named(&format!("{}_float", call.func.name())) {
                call.func = extreme.into();
            }
        }
        _ => {}
    }
}

#[derive(Debug, PartialEq, Eq, Hash)]
pub(crate) struct Extreme {
    plain: Arc<AggregateUDF>,
    wins: Ordering,
}

impl Extreme {
    pub fn named(name: &str) -> Option<AggregateUDF> {
        match name {
            "min_float" => Some(Self { plain: min_udaf(), wins: Ordering::Less }.into()),
            "max_float" => Some(Self { plain: max_udaf(), wins: Ordering::Greater }.into()),
            _ => None,
        }
    }
}

impl AggregateUDFImpl for Extreme {
    /// Another reader knows a function by this alone, and one plan may call both this and the plain one.
    fn name(&self) -> &str {
        if self.wins == Ordering::Less { "min_float" } else { "max_float" }
    }

    fn schema_name(&self, call: &AggregateFunctionParams) -> Planned<String> {
        self.plain.schema_name(call)
    }

    fn display_name(&self, call: &AggregateFunctionParams) -> Planned<String> {
        self.plain.display_name(call)
    }

    fn human_display(&self, call: &AggregateFunctionParams) -> Planned<String> {
        self.plain.human_display(call)
    }

    fn signature(&self) -> &Signature {
        self.plain.signature()
    }

    fn coerce_types(&self, given: &[DataType]) -> Planned<Vec<DataType>> {
        Ok(given.into())
    }

    fn return_type(&self, _: &[DataType]) -> Planned<DataType> {
        Ok(DataType::Float64)
    }

    fn order_sensitivity(&self) -> AggregateOrderSensitivity {
        AggregateOrderSensitivity::Insensitive
    }

    fn accumulator(&self, arguments: AccumulatorArgs) -> Planned<Box<dyn Accumulator>> {
        self.plain.accumulator(arguments)
    }

    fn groups_accumulator_supported(&self, _: AccumulatorArgs) -> bool {
        true
    }

    fn create_groups_accumulator(&self, _: AccumulatorArgs) -> Planned<Box<dyn GroupsAccumulator>> {
        let wins = self.wins;
        let keep = move |known: &mut f64, new: f64| {
            if new.total_cmp(known) == wins {
                *known = new;
            }
        };
        // The two ends of the total order are NaNs.
        let loser = f64::from_bits(if wins == Ordering::Less { u64::MAX >> 1 } else { u64::MAX });
        let groups = PrimitiveGroupsAccumulator::<Float64Type, _>::new(&DataType::Float64, keep);
        Ok(Box::new(groups.with_starting_value(loser)))
    }
}
