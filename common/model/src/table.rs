//! The definition of a table, a collection or a topic.

use quire_proto as proto;

use crate::names::{self, shown, suggestion};
use crate::{FieldId, Result, SystemField, TableId, Timestamp, Type, error, limits, refuse};

#[derive(Debug, Clone, PartialEq)]
pub struct Field {
    pub id: FieldId,
    pub name: String,
    pub ty: Type,
    pub not_null: bool,
    /// When `not_null` was checked against the rows; 0 if no row is older than it.
    pub not_null_since: i64,
    /// An SQL expression.
    pub default: Option<String>,
    pub serial: bool,
    /// The value, as text, that rows written before the field existed read.
    pub backfill: Option<String>,
    pub max_chars: Option<u32>,
    pub analyzer: Option<proto::Analyzer>,
    pub embedding: Option<Box<proto::Embedding>>,
}

impl Field {
    /// The name of a topic's first field.
    pub const OFFSET: &str = "_offset";
    /// The name of the key of a table that declares none.
    pub const GENERATED_KEY: &str = "_id";
    /// In an Arrow field's metadata, the filters of its analyzer. So they follow the field through a plan.
    pub const FILTERS_KEY: &str = "quire.filters";

    pub fn new(id: FieldId, name: &str, ty: Type) -> Self {
        Self {
            id,
            name: name.into(),
            ty,
            not_null: false,
            not_null_since: 0,
            default: None,
            serial: false,
            backfill: None,
            max_chars: None,
            analyzer: None,
            embedding: None,
        }
    }

    pub fn from_stored(field: &proto::Field) -> Result<Self> {
        Ok(Self {
            not_null: field.not_null,
            not_null_since: field.not_null_since,
            default: field.default.clone(),
            serial: field.serial,
            backfill: field.backfill.clone(),
            max_chars: field.max_chars,
            analyzer: field.analyzer.clone(),
            embedding: field.embedding.clone().map(Box::new),
            ..Self::new(FieldId(field.id), &field.name, Type::parse(&field.r#type)?)
        })
    }

    pub fn stored(&self) -> proto::Field {
        proto::Field {
            id: self.id.0,
            name: self.name.clone(),
            r#type: self.ty.to_string(),
            not_null: self.not_null,
            not_null_since: self.not_null_since,
            default: self.default.clone(),
            serial: self.serial,
            backfill: self.backfill.clone(),
            max_chars: self.max_chars,
            analyzer: self.analyzer.clone(),
            embedding: self.embedding.as_deref().cloned(),
        }
    }

    pub fn is_generated_key(&self) -> bool {
        self.name == Self::GENERATED_KEY
    }

    /// Whether it is one of a derived table's own, which no statement can name.
    pub fn is_inner(&self) -> bool {
        self.name.starts_with('\u{1f}')
    }

    /// Whether it is a topic's offset, which is its version's id, and so is neither given nor stored.
    pub fn is_offset(&self) -> bool {
        self.id == SystemField::Version.id() && self.name == Self::OFFSET
    }

    /// Whether `*` leaves out the field of this name. No user can define one.
    pub fn is_hidden(name: &str) -> bool {
        name == Self::GENERATED_KEY || SystemField::named(name).is_some()
    }

    /// As queries see it.
    pub fn arrow(&self) -> arrow::datatypes::Field {
        let mut field = self.ty.arrow_field(&self.name, !self.not_null);
        field
            .metadata_mut()
            .extend(self.analyzer.as_ref().map(|analyzer| (Self::FILTERS_KEY.into(), analyzer.filters.join(" "))));
        field
    }
}

#[derive(Debug, Clone, PartialEq)]
pub struct Table {
    pub id: TableId,
    pub name: String,
    /// The catalog version that last changed it.
    pub defined_at: u64,
    /// `_id` is among them if it is the key; the system fields are not.
    pub fields: Vec<Field>,
    /// Empty if its rows are never replaced.
    pub key: Vec<FieldId>,
    /// For a collection, the field that keeps what nobody declared.
    pub doc: Option<FieldId>,
    pub checks: Vec<proto::Check>,
    pub indexes: Vec<proto::Index>,
    pub topic: Option<proto::Topic>,
    pub edge: Option<proto::Edge>,
    pub derivation: Option<proto::Derivation>,
    next_field_id: u32,
}

impl Table {
    /// The method of a text index.
    pub const SEARCH: &str = "search";
    /// Lower ids are kept for system fields.
    pub(crate) const FIRST_FIELD_ID: u32 = 64;

    /// A table with no fields and no key yet.
    pub fn new(id: TableId, name: &str) -> Self {
        Self::from_parts(
            id,
            name,
            0,
            &proto::Table { next_field_id: Self::FIRST_FIELD_ID, ..Default::default() },
            vec![],
        )
    }

    /// A topic with no id yet.
    pub fn new_topic(name: &str, topic: proto::Topic) -> Result<Self> {
        let mut table = Self { topic: Some(topic), ..Self::new(TableId(0), name) };
        table.fields.push(Field::new(SystemField::Version.id(), Field::OFFSET, Type::Int));
        table.add_field(Field::new(FieldId(0), "key", Type::String))?;
        table.add_field(Field::new(FieldId(0), "payload", Type::Json))?;
        Ok(table)
    }

    pub fn retain_micros(&self) -> Option<i64> {
        self.topic?.retain_micros
    }

    /// If not, compaction drops the versions that no longer hold.
    pub fn keeps_history(&self) -> bool {
        self.topic.is_none() && !crate::internal::of_streams().any(|table| table.id == self.id)
    }

    /// Adds a field under a new id.
    pub fn add_field(&mut self, field: Field) -> Result<FieldId> {
        self.check_new_name(&field.name)?;
        if self.visible_fields().count() >= limits::FIELDS {
            refuse!(TooManyFields, "a table has at most {} fields", limits::FIELDS);
        }
        self.push_field(field);
        Ok(FieldId(self.next_field_id - 1))
    }

    /// Adds a field under a new id, and checks nothing.
    pub fn push_field(&mut self, field: Field) {
        let id = self.take_field_id();
        self.fields.push(Field { id, ..field });
    }

    /// Adds a field whose name is Quire's own.
    pub fn add_own_field(&mut self, name: &str, ty: Type) -> FieldId {
        self.push_field(Field::new(FieldId(0), name, ty));
        FieldId(self.next_field_id - 1)
    }

    /// Keeps new fields clear of the ids that another branch's copy has given out. Rules name fields by id.
    pub fn skip_ids_of(&mut self, other: &Self) {
        self.next_field_id = self.next_field_id.max(other.next_field_id);
    }

    fn take_field_id(&mut self) -> FieldId {
        self.next_field_id += 1;
        FieldId(self.next_field_id - 1)
    }

    pub fn check_new_name(&self, name: &str) -> Result<()> {
        names::check(name)?;
        if Field::is_hidden(name) {
            refuse!(DuplicateField, "{} is the name of a system field", shown(name));
        }
        if self.find(name).is_some() {
            refuse!(DuplicateField, "field {} of table {} exists already", shown(name), shown(&self.name));
        }
        Ok(())
    }

    /// Makes the named fields the key, or with none, a new field `_id`.
    pub fn set_key(&mut self, names: &[String]) -> Result<()> {
        if names.is_empty() {
            let id = self.take_field_id();
            self.fields.push(Field::new(id, Field::GENERATED_KEY, Type::String));
            self.key = vec![id];
        } else {
            self.key = self.ordered_fields(names)?;
        }
        self.fields.iter_mut().filter(|field| self.key.contains(&field.id)).for_each(|field| field.not_null = true);
        Ok(())
    }

    /// The ids of fields that are to make a key or an index.
    pub fn ordered_fields(&self, names: &[String]) -> Result<Vec<FieldId>> {
        let mut ids = Vec::new();
        for name in names {
            let field = self.field(name)?;
            if !field.ty.is_ordered() {
                refuse!(BadDefinition, "field {} has type {}, which a key or index cannot hold", shown(name), field.ty);
            }
            if ids.contains(&field.id) {
                refuse!(DuplicateField, "field {} is named twice", shown(name));
            }
            ids.push(field.id);
        }
        Ok(ids)
    }

    /// What `*` gives.
    pub fn visible_fields(&self) -> impl Iterator<Item = &Field> {
        self.fields.iter().filter(|field| !field.is_generated_key() && !field.is_inner())
    }

    /// What a write with no list of fields gives.
    pub fn given_fields(&self) -> impl Iterator<Item = &Field> {
        self.visible_fields().filter(|field| !field.is_offset() && field.embedding.is_none())
    }

    /// What its segments have a column for, beside the system fields.
    pub fn stored_fields(&self) -> impl Iterator<Item = &Field> {
        self.fields.iter().filter(|field| !field.is_offset() && field.embedding.is_none())
    }

    pub fn find(&self, name: &str) -> Option<&Field> {
        self.fields.iter().find(|field| field.name == name)
    }

    /// Of one of its fields, or of a system field.
    pub fn declared_type(&self, name: &str) -> Option<Type> {
        self.find(name).map(|field| field.ty.clone()).or_else(|| SystemField::named(name).map(|field| field.field().ty))
    }

    pub fn field(&self, name: &str) -> Result<&Field> {
        self.find(name).ok_or_else(|| {
            let hint = suggestion(name, self.fields.iter().filter(|field| !field.is_inner()).map(|field| &field.name));
            error!(UnknownField, "field {} of table {} does not exist{hint}", shown(name), shown(&self.name))
        })
    }

    pub fn fields_with<'a>(&'a self, ids: &'a [FieldId]) -> impl Iterator<Item = &'a Field> {
        ids.iter().filter_map(|id| self.fields.iter().find(|field| field.id == *id))
    }

    /// The first index of this method that has the field.
    pub fn index_on(&self, field: FieldId, method: &str) -> Option<&proto::Index> {
        self.indexes.iter().find(|index| !index.unique && index.method == method && index.fields.contains(&field.0))
    }

    /// Each set of fields that no two rows may share, or that a derived table is looked up by: the key first.
    pub fn unique_sets(&self) -> Vec<Vec<FieldId>> {
        let indexes = self.indexes.iter().filter(|index| index.unique);
        let others = indexes.map(|index| FieldId::all(&index.fields)).chain(self.second_key().map(|id| vec![id]));
        std::iter::once(self.key.clone()).chain(others).collect()
    }

    /// The table with only those constraints that the rows of this time were held to.
    pub fn constrained_as_of(&self, time: Timestamp) -> Self {
        let mut table = self.clone();
        table.checks.retain(|check| check.since < time.0);
        table.indexes.retain(|index| index.since < time.0);
        table.fields.iter_mut().for_each(|field| field.not_null &= field.not_null_since < time.0);
        table
    }

    pub fn from_entry(entry: &proto::Entry, stored: &proto::Table) -> Result<Self> {
        let fields = stored.fields.iter().map(Field::from_stored);
        Ok(Self::from_parts(TableId(entry.id), &entry.name, entry.defined_at, stored, fields.collect::<Result<_>>()?))
    }

    fn from_parts(id: TableId, name: &str, defined_at: u64, stored: &proto::Table, fields: Vec<Field>) -> Self {
        Self {
            id,
            name: name.into(),
            defined_at,
            fields,
            key: FieldId::all(&stored.key),
            doc: stored.doc.map(FieldId),
            checks: stored.checks.clone(),
            indexes: stored.indexes.clone(),
            topic: stored.topic,
            edge: stored.edge,
            derivation: stored.derivation.clone(),
            next_field_id: stored.next_field_id,
        }
    }

    pub fn stored(&self) -> proto::Table {
        proto::Table {
            fields: self.fields.iter().map(Field::stored).collect(),
            key: FieldId::stored(&self.key),
            next_field_id: self.next_field_id,
            doc: self.doc.map(|id| id.0),
            checks: self.checks.clone(),
            indexes: self.indexes.clone(),
            topic: self.topic,
            edge: self.edge,
            derivation: self.derivation.clone(),
        }
    }
}
