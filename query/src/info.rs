//! What the catalog says of itself: `INFO FOR …`, and a table's schema.

use std::collections::HashMap;
use std::sync::Arc;

use arrow::array::{ArrayRef, StringViewArray};
use arrow::datatypes::{Schema, SchemaRef};
use quire_model::catalog::Relation;
use quire_model::names::quoted;
use quire_model::{FieldId, Result, Table};

use crate::output::client_field;
use crate::plan::Planner;
use crate::{Rows, Scope};

/// The key of a table's schema metadata that says whether it is a `table`, a `collection` or a `view`.
pub const KIND_KEY: &str = "quire.kind";

fn kind(relation: &Relation) -> &'static str {
    match relation {
        Relation::Table(table) if table.doc.is_some() => "collection",
        Relation::Table(_) => "table",
        Relation::View(_) => "view",
    }
}

/// The fields that `*` gives of a table or view.
pub fn table_schema(scope: &Scope, name: &str) -> Result<SchemaRef> {
    let relation = scope.catalog.relation(scope.branch()?.id, name)?;
    let fields: Vec<_> = match relation {
        Relation::Table(table) => table.visible_fields().map(|field| client_field(&field.arrow())).collect(),
        Relation::View(view) => {
            Planner::new(scope).view(view)?.schema().fields().iter().map(|field| client_field(field)).collect()
        }
    };
    Ok(Arc::new(Schema::new_with_metadata(fields, HashMap::from([(KIND_KEY.into(), kind(relation).into())]))))
}

/// One row for each relation of the branch, or for each part of one relation.
pub fn info(scope: &Scope, table: Option<&str>) -> Result<Rows> {
    let branch = scope.branch()?.id;
    let summary = |(name, relation): (&str, &Relation)| {
        let definition = match relation {
            Relation::View(view) => view.stored.query.clone(),
            Relation::Table(table) => {
                let parts = parts(table).into_iter().filter(|(kind, ..)| *kind != "index");
                let parts = parts
                    .map(|(kind, name, text)| if kind == "field" { format!("{} {text}", quoted(&name)) } else { text });
                format!("({})", parts.collect::<Vec<_>>().join(", "))
            }
        };
        (kind(relation), name.to_owned(), definition)
    };
    let rows =
        match table.map(|name| scope.catalog.relation(branch, name).map(|relation| (name, relation))).transpose()? {
            None => scope.catalog.relations(branch).map(summary).collect(),
            Some((_, Relation::Table(table))) => parts(table),
            Some(view) => vec![summary(view)],
        };
    Rows::of(vec![
        ("kind", text(rows.iter().map(|row| row.0))),
        ("name", text(rows.iter().map(|row| row.1.as_str()))),
        ("definition", text(rows.iter().map(|row| row.2.as_str()))),
    ])
}

fn parts(table: &Table) -> Vec<(&'static str, String, String)> {
    let names =
        |ids: &[FieldId]| table.fields_with(ids).map(|field| quoted(&field.name)).collect::<Vec<_>>().join(", ");
    let fields = table.visible_fields().map(|field| {
        let ty = match field.max_chars {
            Some(chars) => format!("varchar({chars})"),
            None if field.serial => "serial".into(),
            None => field.ty.to_string(),
        };
        let default = field.default.as_ref().map(|default| format!(" DEFAULT {default}")).unwrap_or_default();
        ("field", field.name.clone(), format!("{ty}{}{default}", if field.not_null { " NOT NULL" } else { "" }))
    });
    let key = ("key", format!("{}_pkey", table.name), format!("PRIMARY KEY ({})", names(&table.key)));
    let checks = table.checks.iter().map(|check| ("check", check.name.clone(), format!("CHECK ({})", check.condition)));
    let indexes = table.indexes.iter().map(|index| {
        let (kind, word) = if index.unique { ("unique", "UNIQUE") } else { ("index", "FIELDS") };
        (kind, index.name.clone(), format!("{word} ({})", names(&FieldId::all(&index.fields))))
    });
    fields.chain([key]).chain(checks).chain(indexes).collect()
}

fn text<'a>(values: impl Iterator<Item = &'a str>) -> ArrayRef {
    Arc::new(StringViewArray::from_iter_values(values))
}
