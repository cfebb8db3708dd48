//! One version of the catalog, indexed for look-ups by name.

use std::collections::{BTreeMap, HashMap, HashSet};
use std::sync::Arc;

use quire_proto as proto;
use quire_proto::derivation::Kind as Derived;
use quire_proto::entry::Kind;

use crate::derived::Model;
use crate::names::{shown, suggestion};
use crate::principals::{PUBLIC, PUBLIC_ID, Principal, Principals, ROOT_ID};
use crate::rules::Rules;
use crate::settings::Location;
use crate::streams::{Consumer, ConsumerKind, Defined, Group};
use crate::{BranchId, Result, Table, TableId, error};

pub const DEFAULT: &str = "default";
pub const MAIN: &str = "main";
pub const ROOT: &str = "root";
/// The name of a table that is being filled, and that no statement can see yet.
pub const UNNAMED: &str = "";
/// The parent of namespaces, users and roles.
pub const CLUSTER: u64 = 0;

#[derive(Debug, Clone)]
pub struct View {
    pub id: TableId,
    pub name: String,
    pub stored: proto::View,
}

impl View {
    pub fn is_materialized(&self) -> bool {
        self.stored.table.is_some()
    }
}

/// Tables and views share the names of a branch.
#[derive(Debug, Clone)]
pub enum Relation {
    Table(Arc<Table>),
    View(Arc<View>),
}

impl Relation {
    pub fn kind(&self) -> &'static str {
        match self {
            Self::Table(table) if table.doc.is_some() => "collection",
            Self::Table(table) if table.topic.is_some() => "topic",
            Self::Table(table) => match table.derivation() {
                Some(Derived::Extractor(_)) => "extractor",
                Some(_) => "mentions",
                None if table.edge.is_some() => "edge",
                None => "table",
            },
            Self::View(view) if view.is_materialized() => "materialized view",
            Self::View(_) => "view",
        }
    }

    pub fn id(&self) -> TableId {
        match self {
            Self::Table(table) => table.id,
            Self::View(view) => view.id,
        }
    }

    /// The tables and views that its definition names.
    pub fn reads(&self) -> Vec<u64> {
        match self {
            Self::Table(table) => table.rests_on(),
            Self::View(view) => view.stored.reads.clone(),
        }
    }
}

/// The three things that hold others.
#[derive(Debug, Clone, Copy, PartialEq, Eq)]
pub enum Level {
    Namespace,
    Database,
    Branch,
}

impl Level {
    pub fn word(self) -> &'static str {
        match self {
            Self::Namespace => "namespace",
            Self::Database => "database",
            Self::Branch => "branch",
        }
    }

    pub fn entry(self, parent: u64, id: u64, name: &str) -> proto::Entry {
        let kind = match self {
            Self::Namespace => Kind::Namespace(proto::Empty {}),
            Self::Database => Kind::Database(proto::Empty {}),
            Self::Branch => Kind::Branch(proto::Branch::default()),
        };
        entry(parent, id, name, kind)
    }
}

pub fn entry(parent: u64, id: u64, name: &str, kind: Kind) -> proto::Entry {
    proto::Entry { parent, id, name: name.into(), kind: Some(kind), ..proto::Entry::default() }
}

/// What a new cluster holds: root, the role `public`, and `default` / `default` / `main`.
pub fn first_entries(password: proto::Verifier) -> Vec<proto::Entry> {
    let root = proto::Principal { password: Some(password), clearance: 3, ..Principal::plain(false) };
    vec![
        entry(CLUSTER, ROOT_ID, ROOT, Kind::Principal(root)),
        entry(CLUSTER, PUBLIC_ID, PUBLIC, Kind::Principal(Principal::plain(true))),
        Level::Namespace.entry(CLUSTER, 2, DEFAULT),
        Level::Database.entry(2, 3, DEFAULT),
        Level::Branch.entry(3, 4, MAIN),
    ]
}

#[derive(Debug, Default, Clone)]
pub struct Catalog {
    pub version: u64,
    /// The lowest id that nothing has ever had.
    pub next_id: u64,
    pub principals: Principals,
    /// By database.
    purposes: HashMap<u64, BTreeMap<String, u64>>,
    analyzers: HashMap<u64, BTreeMap<String, proto::Entry>>,
    models: HashMap<u64, BTreeMap<String, Arc<Model>>>,
    rules: BTreeMap<TableId, Arc<Rules>>,
    containers: HashMap<u64, BTreeMap<String, u64>>,
    relations: HashMap<BranchId, BTreeMap<String, Relation>>,
    tables: HashMap<(BranchId, TableId), Arc<Table>>,
    /// By id.
    groups: BTreeMap<u64, Arc<Group>>,
    consumers: BTreeMap<u64, Arc<Consumer>>,
    /// What each branch was made from.
    sources: HashMap<BranchId, BranchId>,
    /// The entries of the tables that have no name yet, enough to drop them by.
    pub unnamed: Vec<proto::Entry>,
}

impl Catalog {
    pub fn new(stored: &proto::Catalog) -> Result<Self> {
        let mut catalog = Self { version: stored.version, next_id: stored.next_id, ..Self::default() };
        for entry in &stored.entries {
            let (name, branch) = (entry.name.clone(), BranchId(entry.parent));
            match entry.kind.as_ref().ok_or_else(|| error!(NotSupported, "the catalog is newer than this build"))? {
                Kind::Principal(principal) => catalog.principals.add(entry, principal),
                Kind::Grant(grant) => catalog.principals.add_grant(entry, grant),
                Kind::Purpose(_) => drop(catalog.purposes.entry(entry.parent).or_default().insert(name, entry.id)),
                Kind::Analyzer(_) => {
                    drop(catalog.analyzers.entry(entry.parent).or_default().insert(name, entry.clone()))
                }
                Kind::Model(model) => {
                    let model = Model { id: entry.id, name: name.clone(), stored: model.clone() };
                    catalog.models.entry(entry.parent).or_default().insert(name, model.into());
                }
                Kind::Rules(rules) => {
                    Arc::make_mut(catalog.rules.entry(Rules::table_of(entry, rules)).or_default()).add(entry, rules)?
                }
                Kind::Group(group) => drop(catalog.groups.insert(entry.id, Defined::from_entry(entry, group))),
                Kind::Consumer(consumer) => {
                    drop(catalog.consumers.insert(entry.id, Defined::from_entry(entry, consumer)))
                }
                Kind::Table(table) => {
                    let table = Arc::new(Table::from_entry(entry, table)?);
                    let with_embedded = table.embedding_tables().chain([table.clone()]);
                    catalog.tables.extend(with_embedded.map(|table| ((branch, table.id), table)));
                    if name == UNNAMED {
                        catalog.unnamed.push(proto::Entry { kind: None, ..entry.clone() });
                    } else {
                        catalog.relations.entry(branch).or_default().insert(name, Relation::Table(table));
                    }
                }
                Kind::View(view) => {
                    if let Some(table) = &view.table {
                        catalog.tables.insert((branch, TableId(entry.id)), Table::from_entry(entry, table)?.into());
                    }
                    let view = Arc::new(View { id: TableId(entry.id), name: name.clone(), stored: view.clone() });
                    catalog.relations.entry(branch).or_default().insert(name, Relation::View(view));
                }
                kind @ (Kind::Namespace(_) | Kind::Database(_) | Kind::Branch(_)) => {
                    catalog.containers.entry(entry.parent).or_default().insert(name, entry.id);
                    if let Kind::Branch(stored) = kind {
                        catalog.sources.insert(BranchId(entry.id), BranchId(stored.source));
                        catalog.relations.entry(BranchId(entry.id)).or_default();
                    }
                }
            }
        }
        // A table's rules end with its last branch.
        let tables: HashSet<_> = catalog.tables.keys().map(|(_, table)| *table).collect();
        catalog.rules.retain(|table, _| tables.contains(table));
        Ok(catalog)
    }

    /// The catalog as it would be with one name of a branch taken away, and another given. For trying a definition.
    pub fn replacing(&self, branch: BranchId, old_name: &str, name: &str, relation: Relation) -> Self {
        let mut catalog = self.clone();
        let relations = catalog.relations.entry(branch).or_default();
        relations.remove(old_name);
        relations.insert(name.into(), relation);
        catalog
    }

    pub fn purposes(&self, database: u64) -> impl Iterator<Item = (&str, u64)> {
        self.purposes.get(&database).into_iter().flatten().map(|(name, id)| (name.as_str(), *id))
    }

    pub fn purpose(&self, database: u64, name: &str) -> Option<u64> {
        self.purposes.get(&database)?.get(name).copied()
    }

    /// Each with its id.
    pub fn analyzers(&self, database: u64) -> impl Iterator<Item = (u64, &proto::Analyzer)> + Clone {
        self.analyzers.get(&database).into_iter().flatten().filter_map(|(_, entry)| match &entry.kind {
            Some(Kind::Analyzer(analyzer)) => Some((entry.id, analyzer)),
            _ => None,
        })
    }

    pub fn analyzer(&self, database: u64, name: &str) -> Result<(u64, &proto::Analyzer)> {
        self.analyzers(database).find(|(_, analyzer)| analyzer.name == name).ok_or_else(|| {
            let hint = suggestion(name, self.analyzers(database).map(|(_, analyzer)| &analyzer.name));
            error!(UnknownObject, "analyzer {} does not exist{hint}", shown(name))
        })
    }

    pub fn models(&self, database: u64) -> impl Iterator<Item = &Arc<Model>> + Clone {
        self.models.get(&database).into_iter().flat_map(BTreeMap::values)
    }

    pub fn model(&self, database: u64, name: &str) -> Result<&Arc<Model>> {
        self.models(database).find(|model| model.name == name).ok_or_else(|| {
            let hint = suggestion(name, self.models(database).map(|model| &model.name));
            error!(UnknownObject, "model {} does not exist{hint}", shown(name))
        })
    }

    /// Of the databases that there are.
    pub fn all_models(&self) -> impl Iterator<Item = &Arc<Model>> {
        self.models.values().flat_map(BTreeMap::values)
    }

    pub fn rules(&self, table: TableId) -> Option<&Arc<Rules>> {
        self.rules.get(&table)
    }

    pub fn all_rules(&self) -> impl Iterator<Item = (TableId, &Arc<Rules>)> {
        self.rules.iter().map(|(table, rules)| (*table, rules))
    }

    /// The table as each branch has it.
    pub fn on_branches(&self, table: TableId) -> impl Iterator<Item = (BranchId, &Arc<Table>)> {
        self.branches().filter_map(move |branch| Some((branch, self.tables.get(&(branch, table))?)))
    }

    /// The names and ids of the namespaces, databases or branches that `parent` holds.
    pub fn children(&self, parent: u64) -> impl Iterator<Item = (&str, u64)> {
        self.containers.get(&parent).into_iter().flatten().map(|(name, id)| (name.as_str(), *id))
    }

    pub fn child(&self, level: Level, parent: u64, name: &str) -> Result<u64> {
        self.containers.get(&parent).and_then(|children| children.get(name)).copied().ok_or_else(|| {
            let hint = suggestion(name, self.children(parent).map(|(name, _)| name));
            error!(UnknownDatabase, "{} {} does not exist{hint}", level.word(), shown(name))
        })
    }

    /// The id of the namespace, database or branch that a connection is in.
    pub fn locate(&self, location: &Location, level: Level) -> Result<u64> {
        match level {
            Level::Namespace => self.child(level, CLUSTER, &location.namespace),
            Level::Database => self.child(level, self.locate(location, Level::Namespace)?, &location.database),
            Level::Branch => self.child(level, self.locate(location, Level::Database)?, &location.branch),
        }
    }

    /// The inverse of [`Catalog::locate`].
    pub fn location_of(&self, branch: BranchId) -> Option<Location> {
        let place = |id: u64| {
            let within = |parent: &u64| Some((*parent, self.children(*parent).find(|child| child.1 == id)?.0.into()));
            self.containers.keys().find_map(within)
        };
        let (database, branch) = place(branch.0)?;
        let (namespace, database) = place(database)?;
        Some(Location { namespace: place(namespace)?.1, database, branch })
    }

    pub fn branches(&self) -> impl Iterator<Item = BranchId> {
        self.relations.keys().copied()
    }

    /// The branch that this one was made from, unless that has been dropped.
    pub fn source_of(&self, branch: BranchId) -> Option<BranchId> {
        self.sources.get(&branch).copied().filter(|source| self.has_branch(*source))
    }

    pub fn has_branch(&self, branch: BranchId) -> bool {
        self.relations.contains_key(&branch)
    }

    pub fn relations(&self, branch: BranchId) -> impl Iterator<Item = (&str, &Relation)> {
        self.relations.get(&branch).into_iter().flatten().map(|(name, relation)| (name.as_str(), relation))
    }

    /// With those of materialized views and of embedded fields.
    pub fn tables(&self, branch: BranchId) -> impl Iterator<Item = &Arc<Table>> {
        let named = self.relations(branch).filter_map(move |(_, relation)| self.table_with(branch, relation.id()));
        named.flat_map(move |table| {
            let embedded = table.fields.iter().filter_map(|field| field.embedding.as_ref());
            std::iter::once(table).chain(embedded.filter_map(move |its| self.table_with(branch, TableId(its.table))))
        })
    }

    pub fn relation_with(&self, branch: BranchId, id: u64) -> Option<&Relation> {
        self.relations(branch).map(|(_, relation)| relation).find(|relation| relation.id().0 == id)
    }

    pub fn find(&self, branch: BranchId, name: &str) -> Option<&Relation> {
        self.relations.get(&branch)?.get(name)
    }

    pub fn relation(&self, branch: BranchId, name: &str) -> Result<&Relation> {
        self.find(branch, name).ok_or_else(|| {
            let hint = suggestion(name, self.relations(branch).map(|(name, _)| name));
            error!(UnknownTable, "table {} does not exist{hint}", shown(name))
        })
    }

    pub fn table(&self, branch: BranchId, name: &str) -> Result<&Arc<Table>> {
        match self.relation(branch, name)? {
            Relation::Table(table) => Ok(table),
            view => Err(error!(WrongKind, "{} is a {}, not a table", shown(name), view.kind())),
        }
    }

    pub fn table_with(&self, branch: BranchId, id: TableId) -> Option<&Arc<Table>> {
        self.tables.get(&(branch, id)).or_else(|| crate::internal::with_id(id))
    }

    pub fn topic(&self, branch: BranchId, name: &str) -> Result<&Arc<Table>> {
        match self.relation(branch, name)? {
            Relation::Table(table) if table.topic.is_some() => Ok(table),
            other => Err(error!(WrongKind, "{} is a {}, not a topic", shown(name), other.kind())),
        }
    }

    pub fn groups(&self, branch: BranchId, topic: TableId) -> impl Iterator<Item = &Arc<Group>> {
        self.groups.values().filter(move |group| (group.branch, group.stored.topic) == (branch, topic.0))
    }

    pub fn group(&self, branch: BranchId, topic: &Table, name: &str) -> Result<&Arc<Group>> {
        self.groups(branch, topic.id).find(|group| group.name == name).ok_or_else(|| {
            let hint = suggestion(name, self.groups(branch, topic.id).map(|group| &group.name));
            error!(UnknownObject, "topic {} has no consumer group {}{hint}", shown(&topic.name), shown(name))
        })
    }

    pub fn group_with(&self, id: u64) -> Option<&Arc<Group>> {
        self.groups.get(&id)
    }

    /// Of every branch, oldest first.
    pub fn all_consumers(&self) -> impl Iterator<Item = &Arc<Consumer>> {
        self.consumers.values()
    }

    pub fn consumers(&self, branch: BranchId) -> impl Iterator<Item = &Arc<Consumer>> {
        self.all_consumers().filter(move |consumer| consumer.branch == branch)
    }

    pub fn consumer(&self, branch: BranchId, kind: ConsumerKind, name: &str) -> Result<&Arc<Consumer>> {
        let known = || self.consumers(branch).filter(move |consumer| consumer.kind() == kind);
        known().find(|consumer| consumer.name == name).ok_or_else(|| {
            let hint = suggestion(name, known().map(|consumer| &consumer.name));
            error!(UnknownObject, "{} {} does not exist{hint}", kind.words(), shown(name))
        })
    }

    /// The version that last changed a table, a group or a consumer that a commit rests on.
    pub fn defined_at(&self, branch: BranchId, id: u64) -> Option<u64> {
        let table = self.table_with(branch, TableId(id)).map(|table| table.defined_at);
        table.or_else(|| Some(self.groups.get(&id)?.defined_at)).or_else(|| Some(self.consumers.get(&id)?.defined_at))
    }
}
