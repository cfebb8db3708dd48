//! When a read takes a materialized view's stored rows, and when its query.
//!
//! Any rule can restrict a caller who is no admin, if only by tenant. So such a caller always gets the query, and so
//! learns nothing of the stored rows.

use std::collections::BTreeSet;
use std::sync::Arc;

use datafusion::common::tree_node::{Transformed, TreeNode, TreeNodeRecursion};
use datafusion::common::{Result as Planned, ScalarValue};
use datafusion::logical_expr::{
    Distinct, Expr, ExprSchemable, Limit, LogicalPlan, LogicalPlanBuilder, Sort, TableType, ident, lit,
};
use quire_model::catalog::{ROOT, Relation, View};
use quire_model::{Field, Result, SystemField, Table, Type};
use quire_proto::Upkeep;

use super::{Cast, Planner};
use crate::Scope;
use crate::derive::{Form, Groups, Standing, title, upkeep_of};
use crate::errors::Refused;
use crate::output::shown_name;
use crate::scan::{TableScan, shown_fields};
use crate::syntax::stored_query;
use crate::when::When;

impl Planner<'_> {
    /// The view's rows, with the system fields among `hidden`.
    pub(super) fn materialized(
        &self,
        view: &View,
        table: &Arc<Table>,
        hidden: &BTreeSet<String>,
        when: When,
    ) -> Result<LogicalPlan> {
        let (scope, is_by_row) = (self.scope, upkeep_of(table) == Some(Upkeep::ByRow));
        let may_read_rows =
            scope.is_admin && !scope.is_of_rule && !self.is_of_definitions && (is_by_row || !when.names_valid_time());
        // Until its first step, it has no rows for the present.
        if may_read_rows && (!when.is_open() || !when.is_point() || Standing::of(scope, table)?.progress.is_some()) {
            return TableScan::new(scope, table, hidden, when)
                .into_plan()
                .and_then(LogicalPlanBuilder::build)
                .refused();
        }
        let (plan, fields) = (self.unfinished_view(view, when)?, shown_fields(table, hidden));
        let (own, system) = fields.split_at(view.stored.columns.len());
        let by_row = || Form::of(&self.finish(plan.clone()).ok()?, when).filter(|form| form.calls.is_none());
        let (rows, outputs, has_versions) = match (is_by_row && !system.is_empty()).then(by_row).flatten() {
            Some(form) => {
                let hidden =
                    SystemField::ALL.map(|field| field.name().into()).into_iter().chain([Field::GENERATED_KEY.into()]);
                let hidden = hidden.filter(|name: &String| form.scan.table.declared_type(name).is_some()).collect();
                (form.filtered(TableScan::new(scope, &form.scan.table, &hidden, when)).refused()?, form.outputs, true)
            }
            None => (
                LogicalPlanBuilder::from(plan.clone()),
                plan.schema().columns().into_iter().map(Expr::Column).collect(),
                false,
            ),
        };
        // The types of numbers and times are not settled yet.
        let typed = |(output, field): (Expr, &Field)| match output.get_type(rows.schema()) {
            Ok(ty) if ty == field.ty.arrow() && !ty.is_primitive() => output,
            _ => Cast::of(output, field.ty.clone()),
        };
        let stamp = |field: &Field| match SystemField::with_id(field.id) {
            Some(SystemField::Collector) => lit(title(table)),
            Some(SystemField::Source) => lit("query"),
            Some(SystemField::Principal) => lit(ROOT),
            _ if has_versions => ident(&field.name),
            Some(SystemField::Confidence) => lit(1.0),
            _ => lit(ScalarValue::Null),
        };
        let outputs = outputs.into_iter().chain(system.iter().map(stamp)).zip(own.iter().chain(system));
        let outputs = Vec::from_iter(outputs.map(|(output, field)| typed((output, field)).alias(&field.name)));
        rows.project(outputs).and_then(LogicalPlanBuilder::build).refused()
    }

    /// The plan, with each part that a current view holds replaced by a scan of that view.
    pub(super) fn with_views(&self, mut plan: LogicalPlan) -> Result<LogicalPlan> {
        let scope = self.scope;
        // A transaction must know which rows it has read, and a score must find its table.
        let may_use = scope.is_admin && !scope.is_in_transaction && !scope.is_described && !scope.notes.has_search();
        let (Ok(branch), true) = (&scope.branch, may_use) else { return Ok(plan) };
        for (_, relation) in scope.catalog.relations(branch.id) {
            let Relation::View(view) = relation else { continue };
            let Some(table) = scope.catalog.table_with(branch.id, view.id) else { continue };
            let standing = Standing::of(scope, table)?;
            if standing.is_current() && standing.sources.iter().any(|source| self.reached.borrow().contains(source)) {
                let held = Held::new(scope, view, table)?;
                let replace = |step: LogicalPlan| {
                    let Some(scan) = held.instead_of(&step)? else { return Ok(Transformed::no(step)) };
                    scope.notes.used(&format!("view {}", view.name));
                    Ok(Transformed::new(scan, true, TreeNodeRecursion::Jump))
                };
                plan = plan.transform_down_with_subqueries(replace).refused()?.data;
            }
        }
        Ok(plan)
    }
}

/// Whether every table in the plan is one of the user's, as it is now. Two plans can be equal and differ in that.
fn reads_the_present(plan: &LogicalPlan) -> bool {
    let look = |step: &LogicalPlan| match step {
        LogicalPlan::TableScan(scan)
            if scan.source.table_type() != TableType::Temporary
                && TableScan::of_plan(step).is_none_or(|scan| scan.when != When::default()) =>
        {
            Ok(TreeNodeRecursion::Stop)
        }
        _ => Ok(TreeNodeRecursion::Continue),
    };
    plan.apply_with_subqueries(look).is_ok_and(|end| end != TreeNodeRecursion::Stop)
}

/// What one view holds.
struct Held<'a> {
    scope: &'a Scope,
    table: &'a Arc<Table>,
    /// Its query, less an `ORDER BY` that no `LIMIT` follows.
    query: Option<LogicalPlan>,
    rows: Option<Form>,
    groups: Option<Groups>,
}

impl<'a> Held<'a> {
    fn new(scope: &'a Scope, view: &View, table: &'a Arc<Table>) -> Result<Self> {
        let apart = Scope { parameters: None, ..scope.apart() };
        let planner = Planner::of_definitions(&apart);
        let (form, upkeep) = (Form::of(&planner.view_rows(view)?, When::default()), upkeep_of(table));
        let query = match planner.query(stored_query(&view.stored.query)?)? {
            LogicalPlan::Sort(Sort { input, fetch: None, .. }) => Arc::unwrap_or_clone(input),
            other => other,
        };
        let names = query.schema().fields().iter().map(|field| shown_name(field.name()));
        let is_whole = names.eq(&view.stored.columns) && reads_the_present(&query);
        Ok(Self {
            scope,
            table,
            query: is_whole.then_some(query),
            rows: form.clone().filter(|_| upkeep == Some(Upkeep::ByRow)),
            groups: form.filter(|_| upkeep == Some(Upkeep::ByGroup)).and_then(Groups::of),
        })
    }

    fn columns(&self) -> impl Iterator<Item = Expr> {
        self.table.visible_fields().map(|field| ident(&field.name))
    }

    /// A scan of the view with the step's own outputs, if the view holds the step's rows.
    fn instead_of(&self, step: &LogicalPlan) -> Planned<Option<LogicalPlan>> {
        let (outputs, order) = match self.query.as_ref().filter(|query| *query == step && reads_the_present(step)) {
            Some(query) if let Some(order) = order_of(query) => (self.columns().collect(), order),
            _ if let Some(outputs) = self.by_form(step) => (outputs, &[][..]),
            _ => return Ok(None),
        };
        let rows = TableScan::of_fields(self.scope, self.table, self.table.fields[1..].to_vec(), When::default())
            .into_plan()?;
        let named = |(output, (table, field)): (Expr, (Option<&_>, &Arc<arrow::datatypes::Field>))| {
            let output = match Type::of(field) {
                Ok(ty) if ty.arrow() == *field.data_type() && output.get_type(rows.schema())? != ty.arrow() => {
                    Cast::of(output, ty)
                }
                _ => output.cast_to(field.data_type(), rows.schema())?,
            };
            Ok(output.alias_qualified(table.cloned(), field.name()))
        };
        let outputs = outputs.into_iter().zip(step.schema().iter()).map(named).collect::<Planned<Vec<_>>>()?;
        let rows = rows.project(outputs)?;
        if order.is_empty() { rows.build() } else { rows.sort(order.to_vec())?.build() }.map(Some)
    }

    /// The step's outputs over the view's fields, however the two were written.
    fn by_form(&self, step: &LogicalPlan) -> Option<Vec<Expr>> {
        match (step, &self.rows, &self.groups) {
            (LogicalPlan::Aggregate(_), _, Some(Groups { form: own, values, .. })) => {
                let asked = Form::of(step, When::default()).filter(|asked| asked.has_rows_of(own))?;
                let keys = asked
                    .keys
                    .iter()
                    .map(|key| Some(ident(Form::key_name(own.keys.iter().position(|own| own == key)?))));
                let calls = asked
                    .calls
                    .iter()
                    .flatten()
                    .map(|call| Some(values[own.calls.as_ref()?.iter().position(|own| own == call)?].clone()));
                keys.chain(calls).collect::<Option<_>>().filter(|_| own.keys.iter().all(|key| asked.keys.contains(key)))
            }
            (LogicalPlan::Projection(_), Some(own), _) => {
                let asked = Form::of(step, When::default());
                let asked =
                    asked.filter(|asked| asked.has_rows_of(own) && asked.calls.is_none() && !asked.is_sorted)?;
                let held = Vec::from_iter(own.outputs.iter().zip(self.columns()));
                let mut is_held = true;
                let mut replace = |part: Expr| match held.iter().find(|(output, _)| **output == part) {
                    Some((_, column)) => Ok(Transformed::new(column.clone(), true, TreeNodeRecursion::Jump)),
                    None => {
                        is_held &= !matches!(part, Expr::Column(_));
                        Ok(Transformed::no(part))
                    }
                };
                let outputs =
                    asked.outputs.into_iter().map(|output| Some(output.transform_down(&mut replace).ok()?.data));
                outputs.collect::<Option<_>>().filter(|_| is_held)
            }
            _ => None,
        }
    }
}

/// The order of a plan's rows, over its own outputs. `None` if it has one that those do not tell.
fn order_of(plan: &LogicalPlan) -> Option<&[datafusion::logical_expr::SortExpr]> {
    match plan {
        LogicalPlan::Limit(Limit { input, .. }) => order_of(input),
        LogicalPlan::Sort(sort) => Some(&sort.expr),
        LogicalPlan::Projection(_) | LogicalPlan::SubqueryAlias(_) | LogicalPlan::Filter(_) => {
            order_of(plan.inputs()[0]).filter(|order| order.is_empty())
        }
        LogicalPlan::Distinct(Distinct::On(first)) if first.sort_expr.is_some() => None,
        _ => Some(&[]),
    }
}
