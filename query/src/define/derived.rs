//! Extractors, mentions and edges, and what derived data keeps others from changing.

use std::collections::BTreeSet;
use std::sync::Arc;

use quire_model::catalog::{self, Relation};
use quire_model::derived::{DETAIL, DST, ORIGIN, SRC, VALUE};
use quire_model::names::shown;
use quire_model::{Field, FieldId, Result, Table, TableId, Type, refuse};
use quire_proto::derivation::Kind as Derivation;
use quire_proto::entry::Kind;
use quire_proto::{Edge, Extractor, Mentions, Texts};

use super::model::{self, Tried};
use super::{Proposal, free_name, table, view};
use crate::Scope;
use crate::syntax::{Alteration, Derived, Deriving, IfExists, IndexKind};

pub(super) async fn define(scope: &Scope, new: &Deriving, tried: Option<&Tried>) -> Result<Proposal> {
    let (Deriving { name, if_exists, what }, branch) = (new, scope.branch()?.id);
    let kind = match what {
        Derived::Model(_) => return model::define(scope, name, *if_exists, tried),
        Derived::Extractor { .. } => "extractor",
        Derived::Mentions(_) => "mentions",
        Derived::Edge { .. } => "edge",
    };
    let old = match (scope.catalog.find(branch, name), if_exists) {
        (Some(_), IfExists::Skip) => return Ok(Proposal::default()),
        (Some(same @ Relation::Table(old)), IfExists::Replace) if same.kind() == kind => Some(old),
        _ => free_name(scope, name).map(|()| None)?,
    };
    let mut table = match what {
        Derived::Extractor { table, fields, kinds } => extractor(scope, name, table, fields, kinds)?,
        Derived::Mentions(ends) => mentions(scope, name, ends)?,
        Derived::Edge { ends, parts } => edge(scope, name, ends, parts).await?,
        Derived::Model(_) => refuse!(Internal, "a model is no table"),
    };
    table.id = TableId(scope.catalog.next_id);
    if let Some(old) = old {
        if table.derivation.is_none() {
            if old.stored() != table.stored() {
                refuse!(
                    NotSupported,
                    "edge {} holds rows that nothing could recompute; alter it, or drop it",
                    shown(name)
                );
            }
            return Ok(Proposal::default());
        }
        table = succeeding(scope, old, table);
        view::check_readers(scope, name, name, Relation::Table(Arc::new(table.clone())))?;
    }
    Ok(Proposal::of(Vec::new(), vec![catalog::entry(branch.0, table.id.0, name, Kind::Table(table.stored()))]))
}

/// The new table in the place of the old. A field that stays keeps its id, and so its past, its indexes and its rules.
pub(super) fn succeeding(scope: &Scope, old: &Table, mut new: Table) -> Table {
    // The ids of other texts' versions must never be taken for those of the new ones.
    let has_same_texts = old.texts() == new.texts();
    new.id = old.id;
    scope.catalog.on_branches(old.id).for_each(|(_, copy)| new.skip_ids_of(copy));
    for field in std::mem::take(&mut new.fields) {
        match old.find(&field.name).filter(|known| known.ty == field.ty && (has_same_texts || !field.is_inner())) {
            Some(known) => new.fields.push(Field { id: known.id, ..field }),
            None => new.push_field(field),
        }
    }
    new.key = new.find(ORIGIN).iter().map(|origin| origin.id).collect();
    let stays = |index: &&quire_proto::Index| index.fields.iter().all(|id| new.field_with(*id).is_ok());
    new.indexes = old.indexes.iter().filter(stays).cloned().collect();
    new
}

/// A table whose rows others can come of, or be linked by.
fn source<'a>(scope: &'a Scope, name: &str) -> Result<&'a Arc<Table>> {
    let table = scope.table(name)?;
    check_source(table).map(|()| table)
}

pub(super) fn check_source(table: &Table) -> Result<()> {
    if table.topic.is_some() || table.derivation.is_some() {
        refuse!(WrongKind, "{} is a topic or is derived itself, and this needs a table's own rows", shown(&table.name));
    }
    Ok(())
}

pub(super) fn texts(table: &Table, names: &[String], takes_json: bool) -> Result<Texts> {
    let mut fields = BTreeSet::new();
    for name in names {
        let field = table.field(name)?;
        if field.ty != Type::String && !(takes_json && field.ty == Type::Json) {
            refuse!(TypeMismatch, "field {} has type {}, and text is needed", shown(name), field.ty);
        }
        fields.insert(field.id.0);
    }
    Ok(Texts { table: table.id.0, fields: fields.into_iter().collect() })
}

fn key_type(table: &Table) -> Result<Type> {
    let [key] = table.fields_with(&table.key).collect::<Vec<_>>()[..] else {
        refuse!(
            BadDefinition,
            "the key of table {} has several fields, and an end of an edge is one",
            shown(&table.name)
        );
    };
    Ok(key.ty.clone())
}

fn with_fields(mut table: Table, fields: &[(&str, Type)]) -> Table {
    table.add_own_field(DETAIL, Type::Int);
    for (name, ty) in fields.iter().chain([&("confidence", Type::Float)]) {
        table.add_own_field(name, ty.clone());
    }
    table
}

fn extractor(scope: &Scope, name: &str, on: &str, fields: &[String], kinds: &[quire_extract::Kind]) -> Result<Table> {
    let source = source(scope, on)?;
    let kinds = quire_extract::Kind::ALL.into_iter().filter(|kind| kinds.contains(kind)).map(|kind| kind.word().into());
    let extractor =
        Derivation::Extractor(Extractor { texts: Some(texts(source, fields, true)?), kinds: kinds.collect() });
    let record = key_type(source).unwrap_or(Type::String);
    let fields = [("record", record), ("field", Type::String), ("kind", Type::String), (VALUE, Type::String)];
    Ok(with_fields(Table::derived(TableId(0), name, extractor, scope.catalog.version, Type::Int), &fields))
}

fn mentions(scope: &Scope, name: &str, [(from, text), (to, named)]: &[(String, String); 2]) -> Result<Table> {
    let (from, to) = (source(scope, from)?, source(scope, to)?);
    let mentions = Derivation::Mentions(Mentions {
        texts: Some(texts(from, std::slice::from_ref(text), true)?),
        names: Some(texts(to, std::slice::from_ref(named), false)?),
    });
    let mut table = Table::derived(TableId(0), name, mentions, scope.catalog.version, Type::Int);
    table.edge = Some(Edge { from: from.id.0, to: to.id.0 });
    Ok(with_fields(table, &[(SRC, key_type(from)?), (DST, key_type(to)?)]))
}

async fn edge(scope: &Scope, name: &str, [from, to]: &[String; 2], parts: &[Alteration]) -> Result<Table> {
    let (from, to) = (source(scope, from)?, source(scope, to)?);
    let end = |name, table| {
        let field = Field { not_null: true, ..Field::new(FieldId(0), name, key_type(table)?) };
        Result::<_>::Ok(Alteration::AddField { field, constraints: Vec::new(), if_not_exists: false })
    };
    let is_key = |part: &Alteration| matches!(part, Alteration::AddIndex { kind: IndexKind::Primary, .. });
    let has_key = |part| {
        is_key(part) || matches!(part, Alteration::AddField { constraints, .. } if constraints.iter().any(is_key))
    };
    if parts.iter().any(has_key) {
        refuse!(BadDefinition, "an edge is keyed by _id; to forbid parallel edges, add UNIQUE (src, dst)");
    }
    let mut table = table::create(scope, name, false, &[&[end(SRC, from)?, end(DST, to)?], parts].concat()).await?;
    table.edge = Some(Edge { from: from.id.0, to: to.id.0 });
    Ok(table)
}

/// Refuses a new definition of a table that lacks a field which something is derived from.
pub(super) fn check_uses(scope: &Scope, table: &Table) -> Result<()> {
    let is_lost =
        |texts: &Texts| texts.table == table.id.0 && texts.fields.iter().any(|id| table.field_with(*id).is_err());
    let mut named = scope
        .catalog
        .tables(scope.branch()?.id)
        .filter(|other| !matches!(other.derivation(), Some(Derivation::Embedding(_))));
    let extracted = named.find(|other| other.texts().into_iter().any(is_lost)).map(|other| &other.name);
    let embedded = table.fields.iter().find(|field| field.embedding.iter().flat_map(|its| &its.texts).any(is_lost));
    if let Some(name) = extracted.or(embedded.map(|field| &field.name)) {
        refuse!(DependedOn, "{} is derived from that field; drop it first", shown(name));
    }
    Ok(())
}
