//! What the catalog says of itself: `INFO FOR …`, and the tables' schemas. A caller is told of what it has a right on.

use std::collections::HashMap;
use std::sync::Arc;

use arrow::array::{ArrayRef, StringViewArray};
use arrow::datatypes::{Schema, SchemaRef};
use quire_model::access::word;
use quire_model::catalog::Relation;
use quire_model::names::quoted;
use quire_model::rules::Rule;
use quire_model::{Code, FieldId, Result, Table, TableId};
use quire_proto::derivation::Kind;
use quire_proto::{ConsumerGroup, Model, Troubles};

use crate::output::{client_field, client_schema};
use crate::plan::Planner;
use crate::system::SYSTEM_TABLES;
use crate::{Rows, Scope, derive, system};

/// The key of a table's schema metadata that says what kind of relation it is, such as `table` or `view`.
pub const KIND_KEY: &str = "quire.kind";
pub const INFO_COLUMNS: [&str; 3] = ["kind", "name", "definition"];

/// A table or a view, for a door's catalog calls.
pub struct Listed {
    pub is_of_system: bool,
    pub name: String,
    pub is_view: bool,
    /// The fields that `*` gives, if they were asked for.
    pub schema: SchemaRef,
}

pub fn listing(scope: &Scope, with_fields: bool) -> Result<Vec<Listed>> {
    let Ok(branch) = scope.branch() else { return Ok(Vec::new()) };
    let mut listed = Vec::new();
    for (name, relation) in scope.catalog.relations(branch.id).filter(|(_, relation)| scope.knows(relation.id())) {
        let schema = if with_fields { table_schema(scope, relation)? } else { Schema::empty().into() };
        listed.push(Listed {
            is_of_system: false,
            name: name.into(),
            is_view: matches!(relation, Relation::View(_)),
            schema,
        });
    }
    for (name, table) in SYSTEM_TABLES.into_iter().filter_map(|name| Some((name, system::table(scope, name).ok()?))) {
        listed.push(Listed {
            is_of_system: true,
            name: name.into(),
            is_view: false,
            schema: client_schema(table.schema().fields()),
        });
    }
    Ok(listed)
}

pub(crate) fn table_schema(scope: &Scope, relation: &Relation) -> Result<SchemaRef> {
    let fields: Vec<_> = match relation {
        Relation::Table(table) => table.visible_fields().map(|field| client_field(&field.arrow())).collect(),
        Relation::View(view) => match Planner::new(scope).view(view) {
            Err(refusal) if refusal.code == Code::Denied => Vec::new(),
            plan => plan?.schema().fields().iter().map(|field| client_field(field)).collect(),
        },
    };
    Ok(Arc::new(Schema::new_with_metadata(fields, HashMap::from([(KIND_KEY.into(), relation.kind().into())]))))
}

/// One row for each relation of the branch, or for each part of one relation. Then those that tell how derived data stands.
pub fn info(scope: &Scope, table: Option<&str>, troubles: &Troubles) -> Result<Rows> {
    let branch = scope.branch()?.id;
    let summary = |(name, relation): (&str, &Relation)| {
        let definition = match relation {
            Relation::View(view) => view.stored.query.clone(),
            Relation::Table(table) if table.derivation.is_some() => {
                derive::definition(scope, table)?.unwrap_or_default()
            }
            Relation::Table(table) => {
                let parts = parts(scope, table)?.into_iter().filter(|(kind, ..)| *kind != "index");
                let parts = parts
                    .map(|(kind, name, text)| if kind == "field" { format!("{} {text}", quoted(&name)) } else { text });
                let (ends, retention) = (derive::definition(scope, table)?, retention(table).map(|(.., text)| text));
                Vec::from_iter(
                    ends.into_iter().chain([format!("({})", Vec::from_iter(parts).join(", "))]).chain(retention),
                )
                .join(" ")
            }
        };
        Result::<_>::Ok((relation.kind(), name.to_owned(), definition))
    };
    let named = table.map(|name| scope.relation(name).map(|relation| (name, relation))).transpose()?;
    let mut rows = match named {
        None => {
            let analyzers = scope
                .catalog
                .analyzers(scope.database)
                .map(|(_, analyzer)| ("analyzer", analyzer.name.clone(), analyzer.filters.join(", ")));
            let consumers = scope.catalog.consumers(branch).filter(|_| scope.is_admin).filter_map(|consumer| {
                let table = scope.catalog.table_with(branch, consumer.table())?;
                Some((consumer.kind().words(), consumer.name.clone(), format!("INTO {}", quoted(&table.name))))
            });
            let models = scope
                .catalog
                .models(scope.database)
                .map(|model| ("model", model.name.clone(), told_of(scope, &model.stored)));
            let known = scope.catalog.relations(branch).filter(|(_, relation)| scope.knows(relation.id()));
            known.map(summary).chain(analyzers.chain(models).chain(consumers).map(Ok)).collect::<Result<_>>()?
        }
        Some((name, relation @ Relation::Table(table))) => {
            let groups = scope.catalog.groups(branch, table.id).map(|group| {
                let ConsumerGroup { lease_micros, deliveries, .. } = group.stored;
                ("group", group.name.clone(), format!("LEASE '{}' DELIVERIES {deliveries}", duration(lease_micros)))
            });
            let sources = derive::definition(scope, table)?.map(|text| (relation.kind(), name.into(), text));
            sources
                .into_iter()
                .chain(parts(scope, table)?)
                .chain(retention(table))
                .chain(groups)
                .chain(rules(scope, table))
                .collect()
        }
        Some(view) => vec![summary(view)?],
    };
    for derived in scope.catalog.tables(branch).filter(|table| table.derivation.is_some()) {
        let owner = if let Some(Kind::Embedding(_)) = derived.derivation() {
            TableId(derived.texts()[0].table)
        } else {
            derived.id
        };
        if named.map_or(scope.knows(owner), |(_, relation)| relation.id() == owner) {
            rows.extend(derive::state(scope, derived, troubles)?);
        }
    }
    let columns = [
        text(rows.iter().map(|row| row.0)),
        text(rows.iter().map(|row| row.1.as_str())),
        text(rows.iter().map(|row| row.2.as_str())),
    ];
    Rows::of(INFO_COLUMNS.into_iter().zip(columns).collect())
}

/// Where a model comes from is for admins.
fn told_of(scope: &Scope, model: &Model) -> String {
    let (url, pin) = (model.url.replace('\'', "''"), hex::encode(&model.fingerprint));
    let from = if scope.is_admin { format!(" FROM '{url}', pinned by SHA-256 {pin}") } else { String::new() };
    format!("vector({}){from}", model.dimensions)
}

fn duration(micros: i64) -> impl std::fmt::Display {
    humantime::format_duration(std::time::Duration::from_micros(micros as u64))
}

fn retention(table: &Table) -> Option<(&'static str, String, String)> {
    Some(("option", "retain".into(), format!("RETAIN '{}'", duration(table.retain_micros()?))))
}

fn parts(scope: &Scope, table: &Table) -> Result<Vec<(&'static str, String, String)>> {
    let names =
        |ids: &[FieldId]| table.fields_with(ids).map(|field| quoted(&field.name)).collect::<Vec<_>>().join(", ");
    let fields = table.visible_fields().map(|field| {
        let ty = match field.max_chars {
            Some(chars) => format!("varchar({chars})"),
            None if field.serial => "serial".into(),
            None => field.ty.to_string(),
        };
        let default = field.default.as_ref().map(|default| format!(" DEFAULT {default}")).unwrap_or_default();
        let analyzer =
            field.analyzer.as_ref().map(|analyzer| format!(" ANALYZER {}", quoted(&analyzer.name))).unwrap_or_default();
        let embedded =
            field.embedding.as_ref().map(|its| derive::definition(scope, scope.source(its.table)?)).transpose()?;
        let embedded = embedded.flatten().map(|text| format!(" {text}")).unwrap_or_default();
        Ok((
            "field",
            field.name.clone(),
            format!("{ty}{embedded}{analyzer}{}{default}", if field.not_null { " NOT NULL" } else { "" }),
        ))
    });
    let fields = fields.collect::<Result<Vec<_>>>()?;
    let key = ("key", format!("{}_pkey", table.name), format!("PRIMARY KEY ({})", names(&table.key)));
    let checks = table.checks.iter().map(|check| ("check", check.name.clone(), format!("CHECK ({})", check.condition)));
    let indexes = table.indexes.iter().map(|index| {
        let (kind, word) = if index.unique { ("unique", "UNIQUE") } else { ("index", "FIELDS") };
        let method = match index.method.as_str() {
            "" => String::new(),
            Table::SEARCH => " SEARCH".into(),
            metric => format!(" VECTOR {metric}"),
        };
        (kind, index.name.clone(), format!("{word} ({}){method}", names(&FieldId::all(&index.fields))))
    });
    let key = (table.topic.is_none() && table.derivation.is_none()).then_some(key);
    Ok(fields.into_iter().chain(key).chain(checks).chain(indexes).collect())
}

/// For admins alone: a rule's text may itself be a secret.
fn rules(scope: &Scope, table: &Table) -> Vec<(&'static str, String, String)> {
    let Some(rules) = scope.catalog.rules(table.id).filter(|_| scope.is_admin) else { return Vec::new() };
    let told = |(kind, rule): (&'static str, &Rule)| {
        let (stored, text) = (&rule.stored, &rule.stored.text);
        let roles = stored.roles.iter().filter_map(|id| Some(quoted(&scope.catalog.principals.with_id(*id)?.name)));
        let roles = roles.collect::<Vec<_>>().join(", ");
        let definition = match rule.table.fields.iter().find(|field| field.id.0 == stored.field) {
            Some(field) if roles.is_empty() => format!("FIELD {} USING ({text})", quoted(&field.name)),
            Some(field) => format!("FIELD {} USING ({text}) EXCEPT {roles}", quoted(&field.name)),
            None => format!(
                "{}FOR {} TO {roles} USING ({text})",
                if stored.is_restrictive { "AS RESTRICTIVE " } else { "" },
                stored.command.map_or("ALL", |_| word(stored.command()))
            ),
        };
        (kind, stored.name.clone(), definition)
    };
    let switches = [
        (rules.stored.enforces_policies, "policies", "ENABLE POLICIES"),
        (rules.stored.requires_purpose, "purpose", "REQUIRE PURPOSE"),
    ];
    let switches =
        switches.into_iter().filter(|(is_on, ..)| *is_on).map(|(_, name, text)| ("option", name.into(), text.into()));
    rules.all().map(told).chain(switches).collect()
}

fn text<'a>(values: impl Iterator<Item = &'a str>) -> ArrayRef {
    Arc::new(StringViewArray::from_iter_values(values))
}
