//! Views, and what they keep others from changing. A view is its query's text, so it finds its tables by name.

use std::sync::Arc;

use quire_model::catalog::{self, Relation, View};
use quire_model::names::{quoted, shown};
use quire_model::{Result, TableId, error, refuse};
use quire_proto::Entry;
use quire_proto::entry::Kind;

use super::{Proposal, entry_of, free_name};
use crate::Scope;
use crate::output::shown_name;
use crate::plan::Planner;
use crate::syntax::{IfExists, stored_query};

pub(super) fn define(
    scope: &Scope,
    name: &str,
    names: &[String],
    query: &str,
    if_exists: IfExists,
) -> Result<Proposal> {
    let branch = scope.branch()?.id;
    let id = match (scope.catalog.find(branch, name), if_exists) {
        (Some(_), IfExists::Skip) => return Ok(Proposal::default()),
        (Some(Relation::View(old)), IfExists::Replace) => old.id,
        _ => free_name(scope, name).map(|()| TableId(scope.catalog.next_id))?,
    };
    let mut text = query.to_owned();
    if !names.is_empty() {
        let names: Vec<_> = names.iter().map(|name| quoted(name)).collect();
        text = format!("SELECT * FROM ({text}) AS {} ({})", quoted(name), names.join(", "));
    }
    let planner = Planner::new(scope);
    let plan = planner.query(stored_query(&text)?)?;
    let columns: Vec<_> = plan.schema().fields().iter().map(|field| shown_name(field.name()).to_owned()).collect();
    if let Some((_, twice)) = columns.iter().enumerate().find(|(place, column)| columns[..*place].contains(column)) {
        refuse!(DuplicateField, "the view has two fields called {}; give one an alias", shown(twice));
    }
    let stored =
        quire_proto::View { query: text, columns, reads: planner.named.take().into_iter().map(|id| id.0).collect() };
    let put = vec![catalog::entry(branch.0, id.0, name, Kind::View(stored.clone()))];
    check_readers(scope, name, name, Relation::View(Arc::new(View { id, name: name.into(), stored })))?;
    Ok(Proposal::of(Vec::new(), put))
}

/// The views that read any of these relations, directly or through each other, and are not among them.
fn readers(scope: &Scope, mut read: Vec<TableId>) -> Result<Vec<Arc<View>>> {
    let (branch, mut found) = (scope.branch()?.id, Vec::new());
    loop {
        let mut views = scope
            .catalog
            .relations(branch)
            .filter_map(|(_, relation)| if let Relation::View(view) = relation { Some(view) } else { None });
        let next = views
            .find(|view| !read.contains(&view.id) && view.stored.reads.iter().any(|id| read.contains(&TableId(*id))));
        let Some(view) = next else { return Ok(found) };
        read.push(view.id);
        found.push(view.clone());
    }
}

/// The entries to drop for these relations to go.
pub(super) fn with_readers(scope: &Scope, dropped: Vec<TableId>, cascade: bool) -> Result<Vec<Entry>> {
    let readers = readers(scope, dropped.clone())?;
    if let (Some(view), false) = (readers.first(), cascade) {
        refuse!(DependedOn, "view {} reads what would be dropped; drop it first, or add CASCADE", shown(&view.name));
    }
    dropped.into_iter().chain(readers.iter().map(|view| view.id)).map(|id| entry_of(scope, id)).collect()
}

/// Refuses a new definition of a relation under which it, or a view that reads it, could not be planned.
pub(super) fn check_readers(scope: &Scope, old_name: &str, name: &str, changed: Relation) -> Result<()> {
    let readers = readers(scope, vec![changed.id()])?;
    if readers.is_empty() && matches!(changed, Relation::Table(_)) {
        return Ok(());
    }
    let catalog = Arc::new(scope.catalog.replacing(scope.branch()?.id, old_name, name, changed.clone()));
    let trial = Scope { catalog, ..scope.clone() };
    let planner = Planner::new(&trial);
    if let Relation::View(view) = changed {
        planner.view(&view)?;
    }
    readers.iter().try_for_each(|view| {
        planner
            .view(view)
            .map(drop)
            .map_err(|cause| error!(DependedOn, "view {} would stop working: {}", shown(&view.name), cause.message))
    })
}
