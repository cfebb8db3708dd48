//! Turns a definition into a change of the catalog, after checking it against the catalog and the rows.

mod branch;
mod table;
mod view;

use std::sync::Arc;

use quire_model::catalog::{self, CLUSTER, DEFAULT, Level, MAIN, Relation};
use quire_model::names::{self, shown};
use quire_model::{Code, Error, Result, Table, TableId, error, refuse};
use quire_proto::Entry;
use quire_proto::entry::Kind;
use quire_store::{Snapshot, Staging};

use crate::Scope;
use crate::syntax::{Alteration, Definition};

/// What to take out of the catalog, and then to put in. Both are empty if there is nothing to do.
#[derive(Default)]
pub struct Proposal {
    pub drop: Vec<Entry>,
    pub put: Vec<Entry>,
    /// Keeps the files that a new branch refers to, until it is defined.
    pub files: Option<(Staging, Snapshot)>,
}

impl Proposal {
    pub fn of(drop: Vec<Entry>, put: Vec<Entry>) -> Self {
        Self { drop, put, files: None }
    }
}

/// The table whose rows must stand still from before the scope's snapshot until the definition is made.
pub fn checked_table(definition: &Definition) -> Option<&str> {
    if let Definition::Alter { table, .. } = definition { Some(table) } else { None }
}

pub async fn propose(scope: &Scope, definition: &Definition) -> Result<Proposal> {
    let catalog = &scope.catalog;
    match definition {
        Definition::Container { level, name, if_not_exists } => {
            let (parent, id) = (parent_of(scope, *level)?, catalog.next_id);
            if catalog.child(*level, parent, name).is_ok() {
                return unless(*if_not_exists, exists(level.word(), name));
            }
            names::check(name)?;
            let main = (*level == Level::Database).then(|| Level::Branch.entry(id, id + 1, MAIN));
            Ok(Proposal::of(Vec::new(), [level.entry(parent, id, name)].into_iter().chain(main).collect()))
        }
        Definition::Branch { name, source, if_not_exists } => {
            let database = parent_of(scope, Level::Branch)?;
            if catalog.child(Level::Branch, database, name).is_ok() {
                return unless(*if_not_exists, exists("branch", name));
            }
            names::check(name)?;
            branch::define(scope, database, name, source.as_deref()).await
        }
        Definition::DropContainer { level, name, if_exists } => {
            let parent = parent_of(scope, *level)?;
            let id = match catalog.child(*level, parent, name) {
                Err(unknown) => return unless(*if_exists, unknown),
                Ok(id) => id,
            };
            let is_where_all_start = match level {
                Level::Namespace => name == DEFAULT,
                Level::Database => name == DEFAULT && scope.settings.location.namespace == DEFAULT,
                Level::Branch => name == MAIN,
            };
            if is_where_all_start || catalog.locate(&scope.settings.location, *level) == Ok(id) {
                let reason = if is_where_all_start { "connections start in it" } else { "this connection is in it" };
                refuse!(InUse, "{} {} cannot be dropped: {reason}", level.word(), shown(name));
            }
            Ok(Proposal::of(vec![level.entry(parent, id, name)], Vec::new()))
        }
        Definition::Table { name, is_collection, parts, if_not_exists } => match free_name(scope, name) {
            Err(taken) if taken.code == Code::Exists => unless(*if_not_exists, taken),
            free => free.and(new_table(scope, &table::create(scope, name, *is_collection, parts).await?, false)),
        },
        Definition::View { name, columns, query, if_exists } => view::define(scope, name, columns, query, *if_exists),
        Definition::DropRelations { names, are_views, if_exists, cascade } => {
            let (branch, mut dropped) = (scope.branch()?.id, Vec::new());
            for name in names.iter().filter(|name| !*if_exists || catalog.find(branch, name).is_some()) {
                match (catalog.relation(branch, name)?, are_views) {
                    (Relation::View(_), false) => refuse!(WrongKind, "{} is a view; use DROP VIEW", shown(name)),
                    (Relation::Table(_), true) => refuse!(WrongKind, "{} is a table; use DROP TABLE", shown(name)),
                    (relation, _) => dropped.push(relation.id()),
                }
            }
            Ok(Proposal::of(view::with_readers(scope, dropped, *cascade)?, Vec::new()))
        }
        Definition::Alter { table, alterations, if_exists } => match catalog.table(scope.branch()?.id, table) {
            Ok(table) => alter(scope, table, alterations).await,
            Err(unknown) => unless(*if_exists && unknown.code == Code::UnknownTable, unknown),
        },
        Definition::DropIndex { name, if_exists } => {
            let owners = catalog
                .tables(scope.branch()?.id)
                .filter(|table| table.indexes.iter().any(|index| index.name == *name));
            match owners.collect::<Vec<_>>()[..] {
                [] => unless(*if_exists, error!(UnknownObject, "index {} does not exist", shown(name))),
                [table] => {
                    alter(scope, table, &[Alteration::DropConstraint { name: name.clone(), if_exists: false }]).await
                }
                _ => refuse!(AmbiguousField, "several tables have an index {}; add ON and the table", shown(name)),
            }
        }
    }
}

/// Gives the table the catalog's next id. With `replaces`, it takes the place of the table that has its name.
pub fn new_table(scope: &Scope, table: &Table, replaces: bool) -> Result<Proposal> {
    let branch = scope.branch()?.id;
    let drop = match scope.catalog.table(branch, &table.name) {
        Ok(old) if replaces => view::with_readers(scope, vec![old.id], false)?,
        _ => free_name(scope, &table.name).map(|()| Vec::new())?,
    };
    Ok(Proposal::of(
        drop,
        vec![catalog::entry(branch.0, scope.catalog.next_id, &table.name, Kind::Table(table.stored()))],
    ))
}

async fn alter(scope: &Scope, old: &Arc<Table>, alterations: &[Alteration]) -> Result<Proposal> {
    let table = table::alter(scope, old, alterations).await?;
    if table == **old {
        return Ok(Proposal::default());
    }
    if table.name != old.name {
        free_name(scope, &table.name)?;
    }
    let put = vec![catalog::entry(scope.branch()?.id.0, table.id.0, &table.name, Kind::Table(table.stored()))];
    view::check_readers(scope, &old.name, &table.name.clone(), Relation::Table(Arc::new(table)))?;
    Ok(Proposal::of(Vec::new(), put))
}

fn parent_of(scope: &Scope, level: Level) -> Result<u64> {
    match level {
        Level::Namespace => Ok(CLUSTER),
        Level::Database => scope.catalog.locate(&scope.settings.location, Level::Namespace),
        Level::Branch => scope.catalog.locate(&scope.settings.location, Level::Database),
    }
}

fn free_name(scope: &Scope, name: &str) -> Result<()> {
    match scope.catalog.find(scope.branch()?.id, name) {
        Some(Relation::Table(_)) => Err(exists("table", name)),
        Some(Relation::View(_)) => Err(exists("view", name)),
        None => names::check(name),
    }
}

fn exists(kind: &str, name: &str) -> Error {
    error!(Exists, "{kind} {} exists already", shown(name))
}

fn unless(is_excused: bool, refusal: Error) -> Result<Proposal> {
    if is_excused { Ok(Proposal::default()) } else { Err(refusal) }
}

fn entry_of(scope: &Scope, id: TableId) -> Result<Entry> {
    Ok(Entry { parent: scope.branch()?.id.0, id: id.0, ..Entry::default() })
}
