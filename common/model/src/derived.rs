//! Derived tables and edge tables as they are defined: their fixed fields, and what they read.

use std::sync::Arc;

use quire_proto as proto;
use quire_proto::derivation::Kind;

use crate::{Field, FieldId, Result, Table, TableId, Type, error};

/// The key of every derived table, which rows may share: the id of the version that a row comes of, or for a view
/// that is not kept by row, a digest of its group.
pub const ORIGIN: &str = "\u{1f}origin";
/// The id of an extractor's field, that of a mentioned version, or the digest of an embedded text.
pub const DETAIL: &str = "\u{1f}detail";
pub const SRC: &str = "src";
pub const DST: &str = "dst";
/// Of an extractor.
pub const VALUE: &str = "value";

#[derive(Debug, Clone)]
pub struct Model {
    pub id: u64,
    pub name: String,
    pub stored: proto::Model,
}

impl Model {
    /// As much of the text as the model gets.
    pub fn cut<'a>(&self, text: &'a str) -> &'a str {
        &text[..text.floor_char_boundary(self.stored.text_bytes as usize)]
    }

    /// `None` for an endpoint.
    pub fn file(&self) -> Option<&proto::File> {
        if let Some(proto::model::Place::Files(file)) = &self.stored.place { Some(file) } else { None }
    }
}

/// Of those that the entry takes: each embedded field has a table of its own.
pub fn highest_id(entry: &proto::Entry) -> u64 {
    let Some(proto::entry::Kind::Table(table)) = &entry.kind else { return entry.id };
    table.fields.iter().filter_map(|field| Some(field.embedding.as_ref()?.table)).fold(entry.id, u64::max)
}

impl Table {
    /// A table that has only its key yet.
    pub fn derived(id: TableId, name: &str, kind: Kind, made_in: u64, origin: Type) -> Self {
        let mut table = Self::new(id, name);
        table.derivation = Some(proto::Derivation { kind: Some(kind), made_in });
        table.key = vec![table.add_own_field(ORIGIN, origin)];
        table
    }

    pub fn derivation(&self) -> Option<&Kind> {
        self.derivation.as_ref()?.kind.as_ref()
    }

    /// The tables of its embedded fields. Each has the name of its field, after this table's.
    pub(crate) fn embedding_tables(&self) -> impl Iterator<Item = Arc<Self>> {
        self.fields.iter().filter_map(|field| {
            let (embedding, name) = (*field.embedding.clone()?, format!("{}.{}", self.name, field.name));
            let mut table = Self::derived(TableId(embedding.table), &name, Kind::Embedding(embedding), 0, Type::Int);
            table.add_own_field(DETAIL, Type::Bytes);
            table.add_own_field(VALUE, field.ty.clone());
            table.defined_at = self.defined_at;
            Some(table.into())
        })
    }

    /// The texts that it is derived from, and for mentions then the names.
    pub fn texts(&self) -> Vec<&proto::Texts> {
        match self.derivation() {
            Some(Kind::Extractor(proto::Extractor { texts, .. }) | Kind::Embedding(proto::Embedding { texts, .. })) => {
                texts.iter().collect()
            }
            Some(Kind::Mentions(mentions)) => mentions.texts.iter().chain(&mentions.names).collect(),
            _ => Vec::new(),
        }
    }

    /// The tables that its definition rests on.
    pub fn rests_on(&self) -> Vec<u64> {
        let ends = self.edge.iter().flat_map(|edge| [edge.from, edge.to]);
        self.texts().into_iter().map(|texts| texts.table).chain(ends).collect()
    }

    /// The field other than its key by which the rows of a derived table are looked up.
    pub(crate) fn second_key(&self) -> Option<FieldId> {
        let name = match self.derivation()? {
            Kind::Extractor(_) => VALUE,
            Kind::Mentions(_) | Kind::Embedding(_) => DETAIL,
            Kind::View(_) => return None,
        };
        Some(self.find(name)?.id)
    }

    /// For an edge table, `src` and `dst`.
    pub fn ends(&self) -> Result<[Field; 2]> {
        Ok([self.field(SRC)?.clone(), self.field(DST)?.clone()])
    }

    pub fn is_end(&self, field: &Field) -> bool {
        self.edge.is_some() && [SRC, DST].contains(&field.name.as_str())
    }

    pub fn field_with(&self, id: u32) -> Result<&Field> {
        let found = self.fields.iter().find(|field| field.id.0 == id);
        found.ok_or_else(|| error!(Damaged, "a field that derived data comes of is missing"))
    }
}

impl Field {
    /// For an embedded field: the fields `ORIGIN` and `VALUE` of its table.
    pub fn embedding_columns(&self) -> [Self; 2] {
        let with = |place: u32, name, ty| Self::new(FieldId(Table::FIRST_FIELD_ID + place), name, ty);
        [with(0, ORIGIN, Type::Int), with(2, VALUE, self.ty.clone())]
    }
}
