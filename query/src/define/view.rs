//! Views, and what they keep others from changing. A view is its query's text, so it finds its tables by name.

use std::collections::BTreeSet;
use std::sync::Arc;

use datafusion::common::Column;
use datafusion::common::tree_node::{TreeNode, TreeNodeRecursion};
use datafusion::logical_expr::{Expr, LogicalPlan};
use quire_model::catalog::{self, Catalog, Relation, View};
use quire_model::names::{quoted, shown};
use quire_model::{BranchId, Error, Result, Table, TableId, error, refuse};
use quire_proto::Entry;
use quire_proto::entry::Kind;

use super::derived::succeeding;
use super::{Proposal, free_name};
use crate::derive::table_of_view;
use crate::errors::Refused;
use crate::output::shown_name;
use crate::plan::Planner;
use crate::syntax::{IfExists, stored_query};
use crate::{Branch, Scope};

pub(super) fn define(
    scope: &Scope,
    name: &str,
    names: &[String],
    query: &str,
    is_materialized: bool,
    if_exists: IfExists,
) -> Result<Proposal> {
    let branch = scope.branch()?.id;
    let id = match (scope.catalog.find(branch, name), if_exists) {
        (Some(_), IfExists::Skip) => return Ok(Proposal::default()),
        (Some(Relation::View(old)), IfExists::Replace) if old.is_materialized() == is_materialized => old.id,
        _ => free_name(scope, name).map(|()| TableId(scope.catalog.next_id))?,
    };
    let mut text = query.to_owned();
    if !names.is_empty() {
        let names: Vec<_> = names.iter().map(|name| quoted(name)).collect();
        text = format!("SELECT * FROM ({text}) AS {} ({})", quoted(name), names.join(", "));
    }
    let planner = Planner::of_definitions(scope);
    let plan = planner.query(stored_query(&text)?)?;
    let columns: Vec<_> = plan.schema().fields().iter().map(|field| shown_name(field.name()).to_owned()).collect();
    if let Some((_, twice)) = columns.iter().enumerate().find(|(place, column)| columns[..*place].contains(column)) {
        refuse!(DuplicateField, "the view has two fields called {}; give one an alias", shown(twice));
    }
    let reads = planner.named.take().into_iter().map(|id| id.0).collect();
    let mut view =
        View { id, name: name.into(), stored: quire_proto::View { query: text, columns, reads, table: None } };
    check_readers(scope, name, name, Relation::View(Arc::new(view.clone())))?;
    if is_materialized {
        let table = table_of_view(scope, &view)?;
        let old = scope.catalog.table_with(branch, id);
        view.stored.table = Some(old.into_iter().fold(table, |new, old| succeeding(scope, old, new)).stored());
    }
    Ok(Proposal::of(Vec::new(), vec![catalog::entry(branch.0, id.0, name, Kind::View(view.stored))]))
}

/// The relations that rest on any of these, directly or through each other, and are not among them.
fn readers(scope: &Scope, mut read: Vec<TableId>) -> Result<Vec<(&str, &Relation)>> {
    let (branch, mut found) = (scope.branch()?.id, Vec::new());
    while let Some((name, next)) = scope.catalog.relations(branch).find(|(_, relation)| {
        !read.contains(&relation.id()) && relation.reads().into_iter().any(|id| read.contains(&TableId(id)))
    }) {
        read.push(next.id());
        found.push((name, next));
    }
    Ok(found)
}

/// These relations, and those that go with them.
pub(super) fn with_readers(scope: &Scope, dropped: Vec<TableId>, cascade: bool) -> Result<Vec<TableId>> {
    let readers = readers(scope, dropped.clone())?;
    if let (Some((name, reader)), false) = (readers.first(), cascade) {
        refuse!(
            DependedOn,
            "{} {} reads what would be dropped; drop it first, or add CASCADE",
            reader.kind(),
            shown(name)
        );
    }
    Ok(dropped.into_iter().chain(readers.iter().map(|(_, reader)| reader.id())).collect())
}

/// A change to what a materialized view reads can change the table that holds it. Returns those views as they are to be.
pub(super) fn refitted(scope: &Scope, put: &[Entry]) -> Result<Vec<Entry>> {
    let (branches, mut all) = (BTreeSet::from_iter(put.iter().map(|entry| BranchId(entry.parent))), Vec::new());
    for id in branches.into_iter().filter(|id| scope.catalog.has_branch(*id)) {
        // Only definitions are read, so any snapshot will do.
        all.extend(refitted_on(&Scope { branch: Ok(Branch { id, ..scope.branch()?.clone() }), ..scope.clone() }, put)?);
    }
    Ok(all)
}

fn refitted_on(scope: &Scope, put: &[Entry]) -> Result<Vec<Entry>> {
    let branch = scope.branch()?.id;
    let changed = Vec::from_iter(put.iter().filter(|entry| entry.parent == branch.0).cloned());
    let ids = Vec::from_iter(changed.iter().map(|entry| TableId(entry.id)));
    let views = Vec::from_iter(readers(scope, ids)?.into_iter().filter_map(|(_, reader)| match reader {
        Relation::View(view) => Some((view, scope.catalog.table_with(branch, view.id)?)),
        Relation::Table(_) => None,
    }));
    if views.is_empty() {
        return Ok(Vec::new());
    }
    let (changed, mut trial) =
        (Catalog::new(&quire_proto::Catalog { entries: changed, ..Default::default() })?, scope.clone());
    for (name, relation) in changed.relations(branch) {
        let old_name =
            scope.catalog.relations(branch).find(|(_, old)| old.id() == relation.id()).map_or(name, |(name, _)| name);
        trial.catalog = trial.catalog.replacing(branch, old_name, name, relation.clone()).into();
    }
    let mut refitted = Vec::new();
    for (view, old) in views {
        let new = table_of_view(&trial, view).map_err(|cause| broken(view, cause))?;
        let new = succeeding(scope, old, new);
        if (&new.fields, new.derivation()) != (&old.fields, old.derivation()) {
            let stored = quire_proto::View { table: Some(new.stored()), ..view.stored.clone() };
            refitted.push(catalog::entry(branch.0, view.id.0, &view.name, Kind::View(stored)));
        }
    }
    Ok(refitted)
}

fn broken(view: &View, cause: Error) -> Error {
    error!(DependedOn, "view {} would stop working: {}", shown(&view.name), cause.message)
}

fn views_on(scope: &Scope, read: TableId) -> Result<Vec<&View>> {
    let readers = readers(scope, vec![read])?.into_iter();
    Ok(readers.filter_map(|(_, one)| if let Relation::View(view) = one { Some(&**view) } else { None }).collect())
}

fn with_relation(scope: &Scope, old_name: &str, name: &str, relation: Relation) -> Result<Scope> {
    let catalog = Arc::new(scope.catalog.replacing(scope.branch()?.id, old_name, name, relation));
    Ok(Scope { catalog, ..scope.clone() })
}

/// Refuses a new definition of a relation under which it, or a view that reads it, could not be planned.
pub(super) fn check_readers(scope: &Scope, old_name: &str, name: &str, changed: Relation) -> Result<()> {
    let readers = views_on(scope, changed.id())?;
    if readers.is_empty() && matches!(changed, Relation::Table(_)) {
        return Ok(());
    }
    let trial = with_relation(scope, old_name, name, changed.clone())?;
    let planner = Planner::of_definitions(&trial);
    if let Relation::View(view) = changed {
        planner.view(&view)?;
    }
    readers.iter().try_for_each(|view| planner.view(view).map(drop).map_err(|cause| broken(view, cause)))
}

/// Refuses to add, drop or rename one field of the table `name`, if a name in a view would lose or change its meaning.
pub(super) fn check_names(scope: &Scope, name: &str, before: &Table, after: &Table) -> Result<()> {
    let views = views_on(scope, after.id)?;
    if views.is_empty() {
        return Ok(());
    }
    let with = |table: &Table| with_relation(scope, name, name, Relation::Table(Arc::new(table.clone())));
    let (before, after) = (with(before)?, with(after)?);
    for view in views {
        let meant = |trial: &Scope| bindings(&Planner::of_definitions(trial).view_rows(view)?);
        let new = meant(&after).map_err(|cause| broken(view, cause))?;
        if meant(&before).is_ok_and(|old| old != new) {
            refuse!(
                DependedOn,
                "view {} would read, join, group or sort by other fields; replace it first",
                shown(&view.name)
            );
        }
    }
    Ok(())
}

/// The columns that the plan filters, joins, groups or sorts by, and those that it takes from an outer query, which are
/// marked. These are where a name or a position can pass from one field to another with no error. Outputs are left out,
/// since a `*` may grow.
fn bindings(plan: &LogicalPlan) -> Result<Vec<(Column, bool)>> {
    let mut found = Vec::new();
    let visit = |step: &LogicalPlan| {
        let is_condition = matches!(step, LogicalPlan::Filter(_) | LogicalPlan::Join(_) | LogicalPlan::Sort(_));
        if let LogicalPlan::Aggregate(aggregate) = step {
            let keys = aggregate.group_expr.iter().flat_map(Expr::column_refs).collect::<BTreeSet<_>>();
            found.extend(keys.into_iter().map(|column| (column.clone(), false)));
        }
        step.apply_expressions(|expr| {
            expr.apply(|part| {
                match part {
                    Expr::OuterReferenceColumn(_, column) => found.push((column.clone(), true)),
                    Expr::Column(column) if is_condition => found.push((column.clone(), false)),
                    _ => {}
                }
                Ok(TreeNodeRecursion::Continue)
            })
        })
    };
    plan.apply_with_subqueries(visit).refused()?;
    Ok(found)
}
