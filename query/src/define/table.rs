//! Builds and alters a table's definition. A new constraint is first checked against the rows that hold from now on.

use std::ops::ControlFlow;
use std::sync::Arc;

use arrow::array::{AsArray, RecordBatch};
use arrow::datatypes::Schema;
use datafusion::sql::sqlparser::ast::{Expr, visit_expressions_mut};
use futures::TryStreamExt;
use quire_model::convert::{Written, convert, json};
use quire_model::names::{self, shown, suggestion};
use quire_model::{Error, Field, FieldId, Period, Result, Table, TableId, Timestamp, Type, Window, error, ipc, refuse};
use quire_proto::entry::Kind;
use quire_proto::{Check, Embedding, Entry, Index};
use quire_store::{TableReader, check_unique, key_text};

use super::{derived, view};
use crate::Scope;
use crate::syntax::{Alteration, IfExists, IndexKind, identifier, name_of, stored_expression, text_to_store};
use crate::write::{check_formula, default_formula};

const DOC: &str = "doc";
const MAX_CONSTRAINTS: usize = 2_000;

pub(super) async fn create(scope: &Scope, name: &str, is_collection: bool, parts: &[Alteration]) -> Result<Table> {
    let table = Table::new(TableId(0), name);
    let mut editor = Editor { scope, rows: scope.open(&table).await?, present: scope.now, table };
    let mut constraints = Vec::new();
    for part in parts {
        match part {
            Alteration::AddField { field, constraints: own, .. } => {
                editor.add_field(field).await?;
                constraints.extend(own);
            }
            constraint => constraints.push(constraint),
        }
    }
    if is_collection {
        editor.table.doc = Some(editor.table.add_field(Field::new(FieldId(0), DOC, Type::Json))?);
    } else if editor.table.fields.is_empty() {
        refuse!(BadDefinition, "table {} needs at least one field; a collection takes any", shown(name));
    }
    let keys = constraints
        .extract_if(.., |constraint| matches!(constraint, Alteration::AddIndex { kind: IndexKind::Primary, .. }));
    match keys.collect::<Vec<_>>()[..] {
        [] => editor.table.set_key(&[])?,
        [Alteration::AddIndex { fields, .. }] => editor.table.set_key(fields)?,
        _ => refuse!(BadDefinition, "table {} has more than one primary key", shown(name)),
    }
    for constraint in constraints {
        editor.apply(constraint).await?;
    }
    Ok(editor.table)
}

pub(super) async fn alter(scope: &Scope, table: &Table, alterations: &[Alteration]) -> Result<Table> {
    let mut editor = Editor {
        scope,
        rows: scope.open(table).await?,
        present: scope.branch()?.snapshot.present(),
        table: table.clone(),
    };
    if alterations.iter().any(|alteration| matches!(alteration, Alteration::AddField { .. } | Alteration::Embed { .. }))
    {
        let rules =
            scope.catalog.rules(table.id).into_iter().flat_map(|rules| rules.all().map(|(_, rule)| &rule.table));
        let copies = scope.catalog.on_branches(table.id).map(|(_, copy)| copy);
        copies.chain(rules).for_each(|copy| editor.table.skip_ids_of(copy));
    }
    for alteration in alterations {
        let fields_before = editor.table.fields.len();
        let before = changes_names(alteration).then(|| editor.table.clone());
        editor.apply(alteration).await?;
        // At each step, since a later one could give a name that a view has lost to another field.
        if let Some(before) = before {
            view::check_names(scope, &table.name, &before, &editor.table)?;
        }
        if let Alteration::AddField { constraints, .. } = alteration
            && editor.table.fields.len() > fields_before
        {
            for constraint in constraints {
                editor.apply(constraint).await?;
            }
        }
    }
    Ok(editor.table)
}

fn changes_names(alteration: &Alteration) -> bool {
    use Alteration::{AddField, DropField, Embed, RenameField};
    matches!(alteration, AddField { .. } | DropField { .. } | Embed { .. } | RenameField { .. })
}

struct Editor<'a> {
    scope: &'a Scope,
    rows: TableReader,
    present: Timestamp,
    table: Table,
}

impl Editor<'_> {
    async fn apply(&mut self, alteration: &Alteration) -> Result<()> {
        self.check_alterable(alteration)?;
        match alteration {
            Alteration::Embed { name, source, model, if_exists } => self.embed(name, source, model, *if_exists)?,
            Alteration::DropField { .. }
            | Alteration::RenameField { .. }
            | Alteration::AddIndex { kind: IndexKind::Primary, .. }
                if self.table.topic.is_some() =>
            {
                return Err(self.fixed());
            }
            Alteration::AddField { field, if_not_exists: true, .. } if self.table.find(&field.name).is_some() => {}
            // `DEFINE FIELD` gives a field that exists its analyzer.
            Alteration::AddField { field: field @ Field { analyzer: Some(analyzer), .. }, constraints, .. }
                if constraints.is_empty()
                    && !field.not_null
                    && field.default.is_none()
                    && self.table.find(&field.name).is_some_and(|old| {
                        old.ty == field.ty && (field.max_chars.is_none() || field.max_chars == old.max_chars)
                    }) =>
            {
                self.set_analyzer(&field.name, Some(&analyzer.name))?;
            }
            Alteration::AddField { .. } if self.table.topic.is_some() => return Err(self.fixed()),
            Alteration::AddField { field, .. } => self.add_field(field).await?,
            Alteration::SetAnalyzer { field, analyzer } => self.set_analyzer(field, analyzer.as_deref())?,
            Alteration::DropField { name, if_exists: true } if self.table.find(name).is_none() => {}
            Alteration::DropField { name, .. } => self.drop_field(name)?,
            Alteration::RenameField { from, to } => self.rename_field(from, to)?,
            Alteration::Rename(name) => self.table.name.clone_from(name),
            Alteration::SetNotNull { field, not_null } => self.set_not_null(field, *not_null).await?,
            Alteration::SetDefault { field, default } => {
                let (scope, field) = (self.scope, self.field(field)?);
                (field.default, field.serial) = (default.clone(), false);
                default_text(scope, field)?;
            }
            Alteration::AddCheck { name, condition } => self.add_check(name.as_deref(), condition).await?,
            Alteration::AddIndex { name: Some(name), if_not_exists: true, .. }
                if self.constraint_names().any(|taken| taken == name) => {}
            Alteration::AddIndex { name, fields, kind, .. } => self.add_index(name.as_deref(), fields, *kind).await?,
            Alteration::DropIndex { name, .. } if self.table.checks.iter().any(|check| check.name == *name) => {
                refuse!(WrongKind, "{} is a check; use ALTER TABLE … DROP CONSTRAINT", shown(name))
            }
            Alteration::DropConstraint { name, if_exists } | Alteration::DropIndex { name, if_exists } => {
                self.check_constraint(name, *if_exists)?;
                self.table.checks.retain(|check| check.name != *name);
                self.table.indexes.retain(|index| index.name != *name);
            }
            Alteration::RenameConstraint { from, to } => {
                self.check_constraint(from, false)?;
                let to = self.constraint_name(Some(to.as_str()), &[], "")?;
                let checks = self.table.checks.iter_mut().map(|check| &mut check.name);
                let mut names = checks.chain(self.table.indexes.iter_mut().map(|index| &mut index.name));
                if let Some(name) = names.find(|name| name.as_str() == from.as_str()) {
                    *name = to;
                }
            }
            Alteration::StorageOptions if self.table.topic.is_some() => {
                refuse!(NotSupported, "the options of topic {} cannot be changed", shown(&self.table.name))
            }
            Alteration::StorageOptions => {}
        }
        Ok(())
    }

    fn has_declared_key(&self) -> bool {
        !self.table.fields_with(&self.table.key).any(Field::is_generated_key)
    }

    /// Refuses a name that is not of a check or an index. The key is shown as a constraint, but is neither.
    fn check_constraint(&self, name: &str, if_exists: bool) -> Result<()> {
        if self.constraint_names().any(|known| known == name) {
            return Ok(());
        }
        let table = &self.table.name;
        if name.strip_suffix("_pkey") == Some(table.as_str()) && (!if_exists || self.has_declared_key()) {
            refuse!(NotSupported, "the key of table {} cannot be dropped or renamed", shown(table));
        }
        if !if_exists {
            let hint = suggestion(name, self.constraint_names());
            refuse!(UnknownObject, "table {} has no check or index {}{hint}", shown(table), shown(name));
        }
        Ok(())
    }

    /// What the indexer fills takes no constraint, and what a graph is made of stays.
    fn check_alterable(&self, alteration: &Alteration) -> Result<()> {
        use Alteration::{AddIndex, DropConstraint, DropField, Rename, RenameField, SetDefault, SetNotNull};
        let is_constraint = matches!(alteration, AddIndex { kind: IndexKind::Unique | IndexKind::Primary, .. });
        let is = |name: &String, test: &dyn Fn(&Field) -> bool| self.table.find(name).is_some_and(test);
        match alteration {
            AddIndex { fields, .. } if fields.iter().any(|name| is(name, &Field::is_inner)) => {
                refuse!(UnknownField, "there is no such field")
            }
            AddIndex { .. } | DropConstraint { .. } | Rename(_) if !is_constraint => {}
            Alteration::DropIndex { .. } | Alteration::RenameConstraint { .. } | Alteration::StorageOptions => {}
            _ if self.table.derivation.is_some() => {
                refuse!(
                    WrongKind,
                    "{} is derived: it takes a new name and indexes, and no other change",
                    shown(&self.table.name)
                )
            }
            DropField { name, .. } | RenameField { from: name, .. } | SetNotNull { field: name, not_null: false }
                if is(name, &|field| self.table.is_end(field)) =>
            {
                refuse!(DependedOn, "field {} is an end of the edge, and stays as it is", shown(name))
            }
            SetNotNull { field, not_null: true } | SetDefault { field, .. } => {
                self.check_stored(&[self.table.field(field).map_or(FieldId(0), |field| field.id)])?
            }
            _ => {}
        }
        Ok(())
    }

    fn embed(&mut self, name: &str, source: &str, model: &str, if_exists: IfExists) -> Result<()> {
        let (catalog, old) = (&self.scope.catalog, self.table.fields.iter().position(|field| field.name == name));
        if old.is_some() && if_exists == IfExists::Skip {
            return Ok(());
        }
        derived::check_source(&self.table)?;
        let (texts, model) =
            (derived::texts(&self.table, &[source.into()], true)?, catalog.model(self.scope.database, model)?);
        let embedding = Some(Embedding { texts: Some(texts), model: model.id, table: catalog.next_id }.into());
        let field = Field { embedding, ..Field::new(FieldId(0), name, Type::vector(model.stored.dimensions.into())?) };
        match old.map(|place| &mut self.table.fields[place]).filter(|old| old.embedding.is_some()) {
            Some(old) if if_exists == IfExists::Replace => *old = Field { id: old.id, ..field },
            _ => drop(self.table.add_field(field)?),
        }
        Ok(())
    }

    fn fixed(&self) -> Error {
        error!(WrongKind, "{} is a topic, whose fields are always _offset, key and payload", shown(&self.table.name))
    }

    fn check_stored(&self, ids: &[FieldId]) -> Result<()> {
        if self.table.fields_with(ids).any(Field::is_offset) {
            refuse!(NotSupported, "the commit assigns _offset, so it takes no check, and it needs no index");
        }
        if let Some(field) = self.table.fields_with(ids).find(|field| field.embedding.is_some()) {
            refuse!(
                NotSupported,
                "field {} is embedded after its commit, so it takes no constraint or default",
                shown(&field.name)
            );
        }
        Ok(())
    }

    /// A field that a user may change.
    fn field(&mut self, name: &str) -> Result<&mut Field> {
        if Field::is_hidden(name) || self.table.field(name)?.is_offset() {
            refuse!(NotSupported, "{} is a system field, and cannot be altered", shown(name));
        }
        let id = self.table.field(name)?.id;
        Ok(self.table.fields.iter_mut().find(|field| field.id == id).expect("the field was just found"))
    }

    fn window(&self) -> Period {
        Period::since(self.present)
    }

    /// From when a new constraint is known to hold. A table that is being created has no earlier rows.
    fn since(&self) -> i64 {
        if self.is_new() { 0 } else { self.scope.now.0 }
    }

    fn is_new(&self) -> bool {
        self.table.id == TableId(0)
    }

    /// The first row, with these fields, at which `find` points.
    async fn first_row(
        &self,
        fields: &[Field],
        find: impl Fn(&RecordBatch) -> Result<Option<usize>>,
    ) -> Result<Option<RecordBatch>> {
        let mut rows = self.rows.scan(fields.into(), Window::latest(self.window()));
        while let Some(batch) = rows.try_next().await? {
            if let Some(row) = find(&batch)? {
                return Ok(Some(batch.slice(row, 1)));
            }
        }
        Ok(None)
    }

    async fn add_field(&mut self, field: &Field) -> Result<()> {
        let (backfill, differs_by_row) = default_text(self.scope, field)?;
        let has_rows = async || {
            self.first_row(&[], |batch| Ok((batch.num_rows() > 0).then_some(0))).await.map(|row| row.is_some())
        };
        if differs_by_row && has_rows().await? {
            refuse!(
                NotSupported,
                "each existing row would need its own value of {}; add it with no default, and UPDATE",
                shown(&field.name)
            );
        }
        let backfill = backfill.filter(|_| !differs_by_row && !self.is_new());
        self.table.add_field(Field { backfill, not_null: false, ..field.clone() })?;
        if let Some(analyzer) = &field.analyzer {
            self.set_analyzer(&field.name, Some(&analyzer.name))?;
        }
        if field.not_null { self.set_not_null(&field.name, true).await } else { Ok(()) }
    }

    fn set_analyzer(&mut self, name: &str, analyzer: Option<&str>) -> Result<()> {
        let (scope, id) = (self.scope, self.field(name)?.id);
        let has_it = |entry: &Entry| {
            entry.id == self.table.id.0
                && matches!(&entry.kind, Some(Kind::Table(copy)) if copy.fields.iter().any(|field| field.id == id.0))
        };
        let rules = scope.catalog.all_rules().flat_map(|(_, rules)| rules.all()).map(|(_, rule)| &rule.stored);
        let rules =
            rules.filter(|rule| rule.table.iter().chain(&rule.reads).any(has_it)).map(|rule| (&rule.name, &rule.text));
        let checks = self
            .table
            .checks
            .iter()
            .filter(|check| check.fields.contains(&id.0))
            .map(|check| (&check.name, &check.condition));
        if let Some((user, _)) = checks.chain(rules).find(|(_, text)| text.contains(" MATCHES ")) {
            refuse!(
                DependedOn,
                "the check or rule {} may depend on the analyzer of field {}; drop it first",
                shown(user),
                shown(name)
            );
        }
        let field = self.field(name)?;
        if field.ty != Type::String {
            refuse!(TypeMismatch, "field {} has type {}, and only a string takes an analyzer", shown(name), field.ty);
        }
        field.analyzer = analyzer
            .map(|name| scope.catalog.analyzer(scope.database, name))
            .transpose()?
            .map(|(_, analyzer)| analyzer.clone());
        Ok(())
    }

    fn drop_field(&mut self, name: &str) -> Result<()> {
        let id = self.field(name)?.id;
        if self.table.key.contains(&id) || self.table.doc == Some(id) {
            refuse!(
                DependedOn,
                "field {} is part of the key, or is a collection's document, and cannot be dropped",
                shown(name)
            );
        }
        if self.table.visible_fields().count() == 1 {
            refuse!(BadDefinition, "table {} needs at least one field", shown(&self.table.name));
        }
        self.table.fields.retain(|field| field.id != id);
        self.table.checks.retain(|check| !check.fields.contains(&id.0));
        self.table.indexes.retain(|index| !index.fields.contains(&id.0));
        Ok(())
    }

    fn rename_field(&mut self, from: &str, to: &str) -> Result<()> {
        self.table.check_new_name(to)?;
        self.field(from)?.name = to.into();
        for check in &mut self.table.checks {
            let mut condition = stored_expression(&check.condition)?;
            let _ = visit_expressions_mut(&mut condition, |expr| {
                if let Expr::Identifier(name) = expr
                    && name_of(name) == from
                {
                    *name = identifier(to);
                }
                ControlFlow::<()>::Continue(())
            });
            check.condition = text_to_store(condition, stored_expression)?;
        }
        Ok(())
    }

    async fn set_not_null(&mut self, name: &str, not_null: bool) -> Result<()> {
        let field = self.field(name)?.clone();
        let is_primary = self.table.indexes.iter().any(|index| index.primary && index.fields.contains(&field.id.0));
        if !not_null && (is_primary || self.table.key.contains(&field.id)) {
            refuse!(BadDefinition, "field {} is part of the primary key, and cannot take NULL", shown(name));
        }
        let has_null = |batch: &RecordBatch| Ok((batch.column(0).null_count() > 0).then_some(0));
        if not_null && !field.not_null && self.first_row(&[field], has_null).await?.is_some() {
            refuse!(Null, "field {} of table {} is NULL in some rows", shown(name), shown(&self.table.name));
        }
        let (since, field) = (self.since(), self.field(name)?);
        if field.not_null != not_null {
            (field.not_null, field.not_null_since) = (not_null, since);
        }
        Ok(())
    }

    fn constraint_names(&self) -> impl Iterator<Item = &String> {
        self.table.checks.iter().map(|check| &check.name).chain(self.table.indexes.iter().map(|index| &index.name))
    }

    /// The given name if it is free, or else one made as PostgreSQL would.
    fn constraint_name(&self, given: Option<&str>, fields: &[Field], ending: &str) -> Result<String> {
        let is_taken = |name: &str| self.constraint_names().any(|taken| taken == name);
        if self.constraint_names().count() >= MAX_CONSTRAINTS {
            refuse!(Limit, "a table has at most {MAX_CONSTRAINTS} checks and indexes");
        }
        match given {
            Some(name) if is_taken(name) => {
                refuse!(Exists, "table {} has a check or index {} already", shown(&self.table.name), shown(name))
            }
            Some(name) => names::check(name).map(|()| name.into()),
            None => {
                let words: Vec<_> = [self.table.name.as_str()]
                    .into_iter()
                    .chain(fields.iter().map(|field| field.name.as_str()))
                    .chain([ending])
                    .collect();
                let numbered = (0..)
                    .map(|number| if number == 0 { words.join("_") } else { format!("{}{number}", words.join("_")) });
                Ok(numbered.into_iter().find(|name| !is_taken(name)).unwrap_or_default())
            }
        }
    }

    async fn add_check(&mut self, name: Option<&str>, condition: &str) -> Result<()> {
        let ids = check_formula(self.scope, &self.table.fields, condition)?.1;
        self.check_stored(&ids)?;
        let fields: Vec<_> = self.table.fields_with(&ids).cloned().collect();
        let (name, formula) =
            (self.constraint_name(name, &fields, "check")?, check_formula(self.scope, &fields, condition)?.0);
        let fails = |batch: &RecordBatch| {
            Ok(formula.evaluate(batch)?.as_boolean().iter().position(|passes| passes == Some(false)))
        };
        if let Some(row) = self.first_row(&fields, fails).await? {
            refuse!(CheckFailed, "the row with {} fails check {}", key_text(&fields, row.columns(), 0), shown(&name));
        }
        self.table.checks.push(Check {
            name,
            condition: condition.into(),
            fields: FieldId::stored(&ids),
            since: self.since(),
        });
        Ok(())
    }

    fn searched_field(&self, names: &[String], wanted: &str, fits: fn(&Type) -> bool) -> Result<Vec<FieldId>> {
        let [name] = names else { refuse!(BadDefinition, "a SEARCH or VECTOR index has one field") };
        let field = self.table.field(name)?;
        if !fits(&field.ty) {
            refuse!(TypeMismatch, "field {} has type {}, and this index needs a {wanted}", shown(name), field.ty);
        }
        Ok(vec![field.id])
    }

    async fn add_index(&mut self, name: Option<&str>, names: &[String], kind: IndexKind) -> Result<()> {
        let (ids, method) = match kind {
            IndexKind::Text => (self.searched_field(names, "string", |ty| *ty == Type::String)?, Table::SEARCH),
            IndexKind::Vector(metric) => {
                (self.searched_field(names, "vector", |ty| matches!(ty, Type::Vector(_)))?, metric.word())
            }
            _ => (self.table.ordered_fields(names)?, ""),
        };
        if !matches!(kind, IndexKind::Vector(_)) {
            self.check_stored(&ids)?;
        }
        let (primary, unique) = (kind == IndexKind::Primary, matches!(kind, IndexKind::Primary | IndexKind::Unique));
        if primary {
            if self.has_declared_key() || self.table.indexes.iter().any(|index| index.primary) {
                refuse!(BadDefinition, "table {} has a primary key already", shown(&self.table.name));
            }
            for name in names {
                self.set_not_null(name, true).await?;
            }
        }
        let fields: Vec<_> = self.table.fields_with(&ids).cloned().collect();
        let name = if primary {
            self.constraint_name(name, &[], "pkey")
        } else {
            self.constraint_name(name, &fields, if unique { "key" } else { "idx" })
        }?;
        if unique {
            check_unique(&self.rows, &fields, self.window()).await?;
        }
        self.table.indexes.push(Index {
            name,
            fields: FieldId::stored(&ids),
            unique,
            primary,
            since: self.since(),
            method: method.into(),
        });
        Ok(())
    }
}

/// Checks the field's default. Returns its value as text, and whether each row would get another.
fn default_text(scope: &Scope, field: &Field) -> Result<(Option<String>, bool)> {
    let Some(default) = &field.default else { return Ok((None, field.serial)) };
    let (formula, is_volatile) = default_formula(scope, default)?;
    let value = convert(&formula.evaluate(&ipc::batch(Arc::new(Schema::empty()), Vec::new(), 1)?)?, &field.ty);
    let value = value.map_err(|refusal| refusal.within(format_args!("the default of field {}", shown(&field.name))))?;
    let text =
        if json::holds_json(&field.arrow()) { json::column(&value, true)? } else { Written::new(&value)?.column()? };
    Ok((text.iter().next().flatten().map(str::to_owned), is_volatile))
}
