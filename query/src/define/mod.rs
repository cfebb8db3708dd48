//! Turns a definition into a change of the catalog, after checking it against the catalog and the rows.

mod analyzer;
mod branch;
mod derived;
mod model;
mod principals;
mod rules;
mod streams;
mod table;
mod view;

use std::sync::Arc;

use quire_model::catalog::{self, CLUSTER, DEFAULT, Level, MAIN, Relation};
use quire_model::names::{self, shown};
use quire_model::{Code, Error, Result, Table, TableId, error, refuse};
use quire_proto::entry::Kind;
use quire_proto::{Empty, Entry, Right};
use quire_store::Staging;

pub use self::model::{Tried, try_model};
use crate::Scope;
use crate::syntax::{Alteration, Definition, Derived, Deriving, Governing};

/// What to take out of the catalog, and then to put in. Both are empty if there is nothing to do.
#[derive(Default)]
pub struct Proposal {
    pub drop: Vec<Entry>,
    pub put: Vec<Entry>,
    /// Keeps the files that a new branch or model refers to, until it is defined.
    pub files: Option<Staging>,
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

/// Whether the definition is about the cluster, and not about the connection's database.
pub fn is_of_cluster(definition: &Definition) -> bool {
    match definition {
        Definition::Container { level, .. } | Definition::DropContainer { level, .. } => *level != Level::Branch,
        Definition::Govern(Governing::Principal { .. } | Governing::DropPrincipal { .. }) => true,
        Definition::Govern(Governing::Grant { rights, .. }) => {
            rights.iter().any(|(right, _)| matches!(right, Right::Role | Right::Impersonate))
        }
        _ => false,
    }
}

/// Refuses a caller who may not make the definition, before anything is looked up or held for it.
pub fn authorize(scope: &Scope, definition: &Definition) -> Result<()> {
    match definition {
        Definition::Govern(change) if principals::sets_own_password(scope, change) => Ok(()),
        // Each database that it names is checked as it is found.
        Definition::Govern(Governing::Grant { rights, .. })
            if rights.iter().all(|(right, _)| *right == Right::Admin) =>
        {
            Ok(())
        }
        // It names a folder or a host for the server to read.
        Definition::Derive(Deriving { what: Derived::Model(_), .. }) => scope.require_root("DEFINE MODEL"),
        _ if is_of_cluster(definition) => scope.require_root("a change to users, roles, databases or namespaces"),
        _ => scope.require_admin("a definition or a grant"),
    }
}

/// `tried` is what [`try_model`] gave for it.
pub async fn propose(scope: &Scope, definition: &Definition, tried: Option<&Tried>) -> Result<Proposal> {
    authorize(scope, definition)?;
    let mut proposal = change_for(scope, definition, tried).await?;
    proposal.put.extend(view::refitted(scope, &proposal.put)?);
    for entry in proposal.put.iter().filter(|entry| matches!(entry.kind, Some(Kind::Table(_) | Kind::View(_)))) {
        scope.notes.named(&entry.name);
    }
    streams::check_uses(scope, &proposal)?;
    rules::check_uses(scope, &proposal).map(|()| proposal)
}

async fn govern(scope: &Scope, change: &Governing) -> Result<Proposal> {
    let purpose = |name| scope.catalog.purpose(scope.database, name);
    match change {
        Governing::Principal { name, is_role, clauses, making } => {
            principals::define(scope, name, *is_role, clauses, *making)
        }
        Governing::DropPrincipal { name, is_role, if_exists } => principals::drop(scope, name, *is_role, *if_exists),
        Governing::Grant { rights, grantees, revokes } => principals::grant(scope, rights, grantees, *revokes),
        Governing::Purpose { name, if_not_exists } if purpose(name).is_some() => {
            unless(*if_not_exists, exists("purpose", name))
        }
        Governing::Purpose { name, .. } => {
            names::check(name)?;
            let (database, id) = (parent_of(scope, Level::Branch)?, scope.catalog.next_id);
            Ok(Proposal::of(Vec::new(), vec![catalog::entry(database, id, name, Kind::Purpose(Empty {}))]))
        }
        Governing::DropPurpose { name, if_exists } => match purpose(name) {
            Some(id) => Ok(Proposal::of(vec![Entry { parent: scope.database, id, ..Entry::default() }], Vec::new())),
            None => unless(*if_exists, error!(UnknownObject, "purpose {} does not exist", shown(name))),
        },
        Governing::Rule(rule) => rules::define(scope, rule).await,
        Governing::DropRule { table, name, is_mask, if_exists } => {
            rules::drop(scope, table, name, *is_mask, *if_exists)
        }
        Governing::EnforcePolicies { table, is_on, if_exists } => {
            rules::switch(scope, table, *if_exists, |rules| rules.enforces_policies = *is_on)
        }
        Governing::RequirePurpose { table, is_on, if_exists } => {
            rules::switch(scope, table, *if_exists, |rules| rules.requires_purpose = *is_on)
        }
    }
}

async fn change_for(scope: &Scope, definition: &Definition, tried: Option<&Tried>) -> Result<Proposal> {
    let catalog = &scope.catalog;
    match definition {
        Definition::Govern(change) => govern(scope, change).await,
        Definition::Stream(change) => streams::change(scope, change),
        Definition::Derive(new) => derived::define(scope, new, tried).await,
        Definition::DropModel { name, if_exists } => model::drop(scope, name, *if_exists),
        Definition::Analyzer { name, filters, if_not_exists } => analyzer::define(scope, name, filters, *if_not_exists),
        Definition::DropAnalyzer { name, if_exists } => analyzer::drop(scope, name, *if_exists),
        Definition::Container { level, name, if_not_exists } => {
            let (parent, id) = (parent_of(scope, *level)?, catalog.next_id);
            if catalog.child(*level, parent, name).is_ok() {
                return unless(*if_not_exists, exists(level.word(), name));
            }
            names::check(name)?;
            // They separate the parts of `namespace.database@branch` on the PostgreSQL wire.
            if name.contains(['.', '@']) {
                refuse!(BadName, "the name of {} {} cannot hold . or @", level.word(), shown(name));
            }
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
        Definition::View { name, columns, query, is_materialized, if_exists } => {
            view::define(scope, name, columns, query, *is_materialized, *if_exists)
        }
        Definition::DropRelations { names, kind, if_exists, cascade } => {
            let (branch, mut dropped) = (scope.branch()?.id, Vec::new());
            for name in names.iter().filter(|name| !*if_exists || catalog.find(branch, name).is_some()) {
                let relation = scope.relation(name)?;
                let is = relation.kind();
                if is != *kind && !(*kind == "table" && ["collection", "edge"].contains(&is)) {
                    refuse!(WrongKind, "{} is a {is}; use DROP {}", shown(name), is.to_uppercase());
                }
                dropped.push(relation.id());
            }
            Ok(Proposal::of(with_dependants(scope, dropped, *cascade)?, Vec::new()))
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
    scope.require_admin("a new table")?;
    let drop = match scope.catalog.table(branch, &table.name) {
        Ok(old) if replaces && old.topic.is_none() && old.rests_on().is_empty() => {
            with_dependants(scope, vec![old.id], false)?
        }
        _ => free_name(scope, &table.name).map(|()| Vec::new())?,
    };
    let put = vec![catalog::entry(branch.0, scope.catalog.next_id, &table.name, Kind::Table(table.stored()))];
    let proposal = Proposal::of(drop, put);
    rules::check_uses(scope, &proposal).map(|()| proposal)
}

/// The entries to drop for these relations to go.
fn with_dependants(scope: &Scope, dropped: Vec<TableId>, cascade: bool) -> Result<Vec<Entry>> {
    let dropped = view::with_readers(scope, dropped, cascade)?;
    let entries = dropped.iter().map(|id| entry_of(scope, *id)).collect::<Result<_>>()?;
    Ok([streams::resting_on(scope, &dropped, cascade)?, entries].concat())
}

async fn alter(scope: &Scope, old: &Arc<Table>, alterations: &[Alteration]) -> Result<Proposal> {
    let table = table::alter(scope, old, alterations).await?;
    if table == **old {
        return Ok(Proposal::default());
    }
    derived::check_uses(scope, &table)?;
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
        Some(taken) => Err(exists(&taken.kind().replace("collection", "table"), name)),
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
