//! Analyzers. They belong to the database, and never change, so a field keeps a copy of its own.

use quire_model::catalog::{self, Level};
use quire_model::names::{self, shown};
use quire_model::{BranchId, Result, refuse};
use quire_proto::entry::Kind;
use quire_proto::{Analyzer, Entry};

use super::{Proposal, exists, parent_of, unless};
use crate::Scope;

pub(super) fn define(scope: &Scope, name: &str, filters: &[String], if_not_exists: bool) -> Result<Proposal> {
    let database = parent_of(scope, Level::Branch)?;
    if scope.catalog.analyzer(database, name).is_ok() {
        return unless(if_not_exists, exists("analyzer", name));
    }
    names::check(name)?;
    quire_index::text::Analyzer::new(filters)?;
    let analyzer = Kind::Analyzer(Analyzer { name: name.into(), filters: filters.into() });
    Ok(Proposal::of(Vec::new(), vec![catalog::entry(database, scope.catalog.next_id, name, analyzer)]))
}

pub(super) fn drop(scope: &Scope, name: &str, if_exists: bool) -> Result<Proposal> {
    let (catalog, database) = (&scope.catalog, scope.database);
    let (id, analyzer) = match catalog.analyzer(database, name) {
        Err(unknown) => return unless(if_exists, unknown),
        Ok(found) => found,
    };
    for table in catalog.children(database).flat_map(|(_, branch)| catalog.tables(BranchId(branch))) {
        if let Some(field) = table.fields.iter().find(|field| field.analyzer.as_ref() == Some(analyzer)) {
            refuse!(
                DependedOn,
                "field {} of table {} uses analyzer {}",
                shown(&field.name),
                shown(&table.name),
                shown(name)
            );
        }
    }
    Ok(Proposal::of(vec![Entry { parent: database, id, ..Entry::default() }], Vec::new()))
}
