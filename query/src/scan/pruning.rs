//! Uses the statistics of row groups: to skip those that no row of passes, and to tell the optimizer what to expect.

use std::collections::HashSet;
use std::sync::Arc;

use arrow::array::{ArrayRef, BooleanArray, UInt64Array};
use arrow::datatypes::SchemaRef;
use datafusion::catalog::Session;
use datafusion::common::pruning::PruningStatistics;
use datafusion::common::stats::Precision;
use datafusion::common::{Column, ColumnStatistics, DFSchema, ScalarValue, Statistics};
use datafusion::logical_expr::Expr;
use datafusion::logical_expr::utils::conjunction;
use datafusion::physical_optimizer::pruning::{PruningPredicate, PruningPredicateBuilder};
use quire_model::{Field, FieldId};
use quire_store::{Footer, GroupStatistics};

pub(super) struct Pruner<'a> {
    predicate: Option<Arc<PruningPredicate>>,
    fields: &'a [Field],
}

impl<'a> Pruner<'a> {
    pub fn new(session: &dyn Session, filters: &[Expr], schema: &SchemaRef, fields: &'a [Field]) -> Self {
        let predicate = conjunction(filters.iter().cloned()).and_then(|filter| {
            let filter = session.create_physical_expr(filter, &DFSchema::try_from(schema.clone()).ok()?).ok()?;
            PruningPredicateBuilder::new().with_file_schema(schema.clone()).build(filter)
        });
        Self { predicate, fields }
    }

    /// The numbers of the groups that may hold a row that passes. A filter that cannot be judged keeps them all.
    pub fn kept_groups(&self, footer: &Footer) -> Vec<usize> {
        let kept =
            self.predicate.as_ref().and_then(|predicate| predicate.prune(&Groups { footer, fields: self.fields }).ok());
        (0..footer.groups.len()).filter(|group| kept.as_ref().is_none_or(|kept| kept[*group])).collect()
    }
}

struct Groups<'a> {
    footer: &'a Footer,
    fields: &'a [Field],
}

impl Groups<'_> {
    fn of(&self, column: &Column) -> Option<&GroupStatistics> {
        self.footer.statistics(self.fields.iter().find(|field| field.name == column.name)?.id)
    }
}

impl PruningStatistics for Groups<'_> {
    fn min_values(&self, column: &Column) -> Option<ArrayRef> {
        Some(self.of(column)?.min.clone())
    }

    fn max_values(&self, column: &Column) -> Option<ArrayRef> {
        Some(self.of(column)?.max.clone())
    }

    fn num_containers(&self) -> usize {
        self.footer.groups.len()
    }

    fn null_counts(&self, column: &Column) -> Option<ArrayRef> {
        Some(Arc::new(self.of(column)?.nulls.clone()))
    }

    fn row_counts(&self) -> Option<ArrayRef> {
        Some(Arc::new(UInt64Array::from_iter_values(self.footer.groups.iter().map(|group| group.len() as u64))))
    }

    fn contained(&self, _: &Column, _: &HashSet<ScalarValue>) -> Option<BooleanArray> {
        None
    }
}

/// Estimates for the columns of a scan. They leave out the tail and count closed versions, so none is exact.
pub(super) struct Bounds(Vec<ColumnBounds>);

struct ColumnBounds {
    field: FieldId,
    range: Option<(ScalarValue, ScalarValue)>,
    width: usize,
}

impl Bounds {
    pub fn new(fields: &[Field]) -> Self {
        let width = |field: &Field| field.ty.arrow().primitive_width().unwrap_or(16);
        Self(fields.iter().map(|field| ColumnBounds { field: field.id, range: None, width: width(field) }).collect())
    }

    pub fn include(&mut self, footer: &Footer, groups: &[usize]) {
        for column in &mut self.0 {
            column.width = column.width.max(footer.width(column.field));
            let Some(statistics) = footer.statistics(column.field) else { continue };
            for group in groups {
                let value = |values| ScalarValue::try_from_array(values, *group).ok().filter(|value| !value.is_null());
                let Some((min, max)) = value(&statistics.min).zip(value(&statistics.max)) else { continue };
                let (low, high) = column.range.take().unwrap_or_else(|| (min.clone(), max.clone()));
                column.range = Some((if min < low { min } else { low }, if max > high { max } else { high }));
            }
        }
    }

    pub fn statistics(&self, num_rows: Precision<usize>) -> Statistics {
        let bytes = |width: usize| Precision::Inexact(width * num_rows.get_value().unwrap_or(&0));
        let column = |column: &ColumnBounds| {
            let (min, max) = column
                .range
                .clone()
                .map(|(min, max)| (Precision::Inexact(min), Precision::Inexact(max)))
                .unwrap_or_default();
            ColumnStatistics {
                min_value: min,
                max_value: max,
                byte_size: bytes(column.width),
                ..ColumnStatistics::new_unknown()
            }
        };
        let total_byte_size = bytes(self.0.iter().map(|column| column.width).sum());
        Statistics { num_rows, total_byte_size, column_statistics: self.0.iter().map(column).collect() }
    }
}
