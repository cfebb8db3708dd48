//! What a caller is told of, each thing with its `oid`.

use std::sync::Arc;

use datafusion::sql::sqlparser::keywords::{ALL_KEYWORDS, ALL_KEYWORDS_INDEX, RESERVED_FOR_TABLE_ALIAS};
use quire_index::vector::Metric;
use quire_model::access::TABLE_RIGHTS;
use quire_model::catalog::{CLUSTER, DEFAULT, Level, MAIN, Relation};
use quire_model::names::quoted;
use quire_model::principals::{PUBLIC_ID, Principal};
use quire_model::{BranchId, FieldId, Table};
use quire_proto::{Check, Right};

use crate::Scope;

pub(super) const PG_CATALOG: u32 = 11;
pub(super) const PUBLIC: u32 = 2200;
pub(super) const INFORMATION_SCHEMA: u32 = 13000;
pub(super) const SYSTEM: u32 = 13001;
pub(super) const SCHEMAS: [(u32, &str); 4] =
    [(PG_CATALOG, "pg_catalog"), (PUBLIC, "public"), (INFORMATION_SCHEMA, "information_schema"), (SYSTEM, "system")];
pub(super) const METHODS: [(u32, &str); 4] = [(2, "heap"), (403, "btree"), (16390, "hnsw"), (16391, "bm25")];
/// Indexes and constraints have no id in the catalog, so they are numbered as they are listed.
const FIRST_PART: u32 = 1 << 30;

/// The `oid` of a thing that has an id in the catalog.
pub(super) fn oid(id: u64) -> u32 {
    (20_000 + id) as u32
}

/// Words that mean something of their own where a name could stand, besides those that cannot be a table's alias.
const RESERVED: &str = "all and any array asc between both case cast check collate column constraint create
    current_catalog current_date current_role current_schema current_time current_timestamp current_user default desc
    distinct do else end exists false foreign grant ilike in interval into is leading like localtime localtimestamp not
    null only or primary references returning session_user some table then to trailing true unique user when";

/// The name in quotes, if it needs them.
pub(super) fn as_identifier(name: &str) -> String {
    let is_plain = name.bytes().all(|byte| matches!(byte, b'a'..=b'z' | b'0'..=b'9' | b'_'));
    let keyword = ALL_KEYWORDS.binary_search(&name.to_uppercase().as_str()).map(|place| ALL_KEYWORDS_INDEX[place]);
    let is_reserved = keyword.is_ok_and(|keyword| RESERVED_FOR_TABLE_ALIAS.contains(&keyword))
        || RESERVED.split_whitespace().any(|word| word == name);
    if is_plain && name.starts_with(|c: char| !c.is_ascii_digit()) && !is_reserved { name.into() } else { quoted(name) }
}

/// Each field's place among those that `*` gives, from 1.
pub(super) fn numbers(table: &Table, fields: &[FieldId]) -> Vec<usize> {
    fields.iter().filter_map(|id| Some(table.visible_fields().position(|field| field.id == *id)? + 1)).collect()
}

/// An index. One that is unique is a constraint too, with the next `oid`.
pub(super) struct Index {
    pub oid: u32,
    pub table: Arc<Table>,
    pub stored: quire_proto::Index,
}

impl Index {
    pub fn fields(&self) -> Vec<FieldId> {
        FieldId::all(&self.stored.fields)
    }

    pub fn metric(&self) -> Option<Metric> {
        Metric::named(&self.stored.method)
    }

    pub fn method(&self) -> (u32, &'static str) {
        METHODS[if self.stored.method.is_empty() { 1 } else { 3 - usize::from(self.metric().is_some()) }]
    }

    pub fn field_names(&self) -> Vec<String> {
        self.table.fields_with(&self.fields()).map(|field| as_identifier(&field.name)).collect()
    }

    pub fn definition(&self) -> String {
        let class = self.metric().map(|metric| format!(" {}", crate::syntax::operator_class(metric)));
        format!(
            "CREATE {}INDEX {} ON public.{} USING {} ({}{})",
            if self.stored.unique { "UNIQUE " } else { "" },
            as_identifier(&self.stored.name),
            as_identifier(&self.table.name),
            self.method().1,
            self.field_names().join(", "),
            class.unwrap_or_default()
        )
    }

    pub fn constraint(&self) -> String {
        format!("{} ({})", if self.stored.primary { "PRIMARY KEY" } else { "UNIQUE" }, self.field_names().join(", "))
    }
}

pub(super) struct Objects {
    pub scope: Scope,
    pub relations: Vec<(String, Relation)>,
    pub indexes: Vec<Index>,
    pub checks: Vec<(u32, Arc<Table>, Check)>,
}

impl Objects {
    pub fn of(scope: &Scope) -> Self {
        let all = scope.branch.iter().flat_map(|branch| scope.catalog.relations(branch.id));
        let known = all.filter(|(_, relation)| scope.knows(relation.id()));
        let relations = Vec::from_iter(known.map(|(name, relation)| (name.to_owned(), relation.clone())));
        let (mut indexes, mut checks, mut oids) = (Vec::new(), Vec::new(), (FIRST_PART..).step_by(2));
        for (_, relation) in &relations {
            let Relation::Table(table) = relation else { continue };
            let (name, fields) = (format!("{}_pkey", table.name), FieldId::stored(&table.key));
            let key = quire_proto::Index { name, fields, unique: true, primary: true, ..Default::default() };
            let declared = Some(key).filter(|_| !numbers(table, &table.key).is_empty());
            let stored = declared.into_iter().chain(table.indexes.iter().cloned());
            indexes.extend(stored.zip(&mut oids).map(|(stored, oid)| Index { oid, table: table.clone(), stored }));
            checks.extend(table.checks.iter().zip(&mut oids).map(|(check, oid)| (oid, table.clone(), check.clone())));
        }
        Self { scope: scope.clone(), relations, indexes, checks }
    }

    pub fn relation(&self, wanted: u32) -> Option<&(String, Relation)> {
        self.relations.iter().find(|(_, relation)| oid(relation.id().0) == wanted)
    }

    pub fn index(&self, wanted: u32) -> Option<&Index> {
        self.indexes.binary_search_by_key(&wanted, |index| index.oid).ok().map(|place| &self.indexes[place])
    }

    /// The tables of the schema `system` that the caller may read.
    pub fn system_tables(&self) -> impl Iterator<Item = (u32, &'static str)> {
        (SYSTEM + 1..).zip(crate::system::SYSTEM_TABLES).filter(|(_, name)| crate::system::may_read(&self.scope, name))
    }

    /// Root is told of all. Anyone else is told of themselves and of their roles.
    pub fn principals(&self) -> impl Iterator<Item = &Arc<Principal>> {
        let Scope { access, catalog, .. } = &self.scope;
        let is_told =
            |found: &&Arc<Principal>| found.id != PUBLIC_ID && (access.is_root() || access.is_among(&[found.id]));
        catalog.principals.iter().filter(is_told)
    }

    /// The connection's own, and those in which the caller has a right, by the names that connect to them.
    pub fn databases(&self) -> Vec<(u64, String)> {
        let Scope { access, catalog, database: own, .. } = &self.scope;
        let may_use = |database: u64| {
            let main = catalog.child(Level::Branch, database, MAIN).into_iter();
            let mut tables = main.flat_map(|main| catalog.relations(BranchId(main))).map(|(_, table)| table.id().0);
            access.has(Right::Admin, database)
                || tables.any(|id| TABLE_RIGHTS.iter().any(|right| access.has(*right, id)))
        };
        let all = catalog.children(CLUSTER).flat_map(|(namespace, id)| {
            let whole =
                move |name: &str| if namespace == DEFAULT { name.into() } else { format!("{namespace}.{name}") };
            catalog.children(id).map(move |(name, id)| (id, whole(name)))
        });
        all.filter(|(id, _)| id == own || may_use(*id)).collect()
    }
}
