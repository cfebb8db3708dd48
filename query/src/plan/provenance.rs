//! `WITH PROVENANCE`: the PROV-O columns of each row, for a query whose rows are one table's.

use datafusion::logical_expr::LogicalPlan;
use datafusion::sql::sqlparser::ast::{Expr, Query, SelectItem, SetExpr, TableFactor};
use quire_model::catalog::Relation;
use quire_model::{Result, SystemField, error};

use crate::Scope;
use crate::syntax::{identifier, name_parts};

const COLUMNS: [(&str, SystemField); 5] = [
    ("prov_had_primary_source", SystemField::Source),
    ("prov_was_attributed_to", SystemField::Principal),
    ("prov_was_generated_by", SystemField::Collector),
    ("prov_generated_at_time", SystemField::SystemFrom),
    ("prov_confidence", SystemField::Confidence),
];

/// `plain` is the plan of the query as it is.
pub(super) fn append(scope: &Scope, mut query: Box<Query>, plain: &LogicalPlan) -> Result<Box<Query>> {
    let is_table = |table: &TableFactor| {
        let (TableFactor::Table { name, .. }, Ok(branch)) = (table, &scope.branch) else { return false };
        name_parts(name)
            .last()
            .is_some_and(|name| matches!(scope.catalog.find(branch.id, name), Some(Relation::Table(_))))
    };
    match query.body.as_mut() {
        SetExpr::Select(select)
            if keeps_rows(plain)
                && query.pipe_operators.is_empty()
                && select.from.iter().any(|from| is_table(&from.relation)) =>
        {
            if select.projection.is_empty() {
                select.projection.push(SelectItem::Wildcard(Default::default()));
            }
            let item = |(alias, field): (&str, SystemField)| SelectItem::ExprWithAlias {
                expr: Expr::Identifier(identifier(field.name())),
                alias: identifier(alias),
            };
            select.projection.extend(COLUMNS.map(item));
            Ok(query)
        }
        _ => Err(error!(
            NotSupported,
            "WITH PROVENANCE needs the rows of one table, with no join, aggregate, view or pipe; select the fields {} instead",
            COLUMNS.map(|(_, field)| field.name()).join(", ")
        )),
    }
}

fn keeps_rows(plan: &LogicalPlan) -> bool {
    use LogicalPlan::{Filter, Limit, Projection, Sort, SubqueryAlias, TableScan, Unnest, Window};
    match plan {
        TableScan(_) => true,
        Projection(_) | Filter(_) | Sort(_) | Limit(_) | Window(_) | SubqueryAlias(_) | Unnest(_) => {
            plan.inputs().into_iter().all(keeps_rows)
        }
        _ => false,
    }
}
