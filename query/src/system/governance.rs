//! The audit, the definitions, and who holds which grant. Root reads all of each, and an admin the database's share.

use std::sync::Arc;

use arrow::array::{ArrayRef, BooleanArray, Float64Array, ListBuilder, StringBuilder};
use futures::{StreamExt, TryStreamExt, stream};
use quire_model::Type::{self, Bool, Float, Int, Json, List, Timestamptz};
use quire_model::access::word;
use quire_model::catalog::{CLUSTER, Catalog};
use quire_model::settings::CLASSIFICATIONS;
use quire_model::{BranchId, Code, Result};
use quire_proto::{Empty, Grant, Right};
use quire_store::audit::Entry;

use super::{Listing, is_shown, numbers, once, texts, times};
use crate::Scope;

const TEXT: Type = Type::String;

pub(super) fn audit() -> Listing {
    let fields = vec![
        ("logged_at", Timestamptz),
        ("node", TEXT),
        ("principal", TEXT),
        ("acting_as", TEXT),
        ("door", TEXT),
        ("database_name", TEXT),
        ("branch", TEXT),
        ("purpose", TEXT),
        ("statement", TEXT),
        ("tables", List(TEXT.into())),
        ("commit_id", Int),
        ("catalog_version", Int),
        ("row_count", Int),
        ("duration_ms", Float),
        ("sqlstate", TEXT),
    ];
    let rows = |scope: Scope| {
        let audit = scope.engine.governance.audit.clone();
        let entries = stream::iter(audit).then(async |audit| audit.entries().await).try_flatten();
        entries.map_ok(move |entries| audit_rows(&scope, entries)).boxed()
    };
    Listing { fields, rows }
}

fn audit_rows(scope: &Scope, mut entries: Vec<Entry>) -> Vec<ArrayRef> {
    entries.retain(|entry| is_shown(scope, entry.start.database));
    let (starts, outcomes) =
        (entries.iter().map(|entry| &entry.start), entries.iter().map(|entry| entry.outcome.as_ref()));
    let mut tables = ListBuilder::new(StringBuilder::new());
    entries.iter().for_each(|entry| tables.append_value(entry.tables.iter().map(Some)));
    let sqlstates = entries.iter().map(|entry| match &entry.outcome {
        Some(outcome) => Some(outcome.sqlstate.as_str()),
        None => entry.has_chain_ended.then_some(Code::OutcomeUnknown.sqlstate()),
    });
    vec![
        times(starts.clone().map(|start| start.time)),
        texts(entries.iter().map(|entry| Some(&entry.node))),
        texts(starts.clone().map(|start| start.principal.as_ref())),
        texts(starts.clone().map(|start| start.acting_as.as_ref())),
        texts(starts.clone().map(|start| Some(&start.door))),
        texts(starts.clone().map(|start| start.database_name.as_ref())),
        texts(starts.clone().map(|start| start.branch.as_ref())),
        texts(starts.clone().map(|start| start.purpose.as_ref())),
        texts(starts.map(|start| start.text.as_ref())),
        Arc::new(tables.finish()),
        numbers(outcomes.clone().map(|outcome| outcome?.commit)),
        numbers(entries.iter().map(|entry| Some(entry.catalog_version))),
        numbers(outcomes.clone().map(|outcome| outcome?.row_count)),
        Arc::new(outcomes.map(|outcome| Some(outcome?.micros as f64 / 1e3)).collect::<Float64Array>()),
        texts(sqlstates),
    ]
}

fn databases(catalog: &Catalog) -> impl Iterator<Item = (&str, u64)> {
    catalog.children(CLUSTER).flat_map(|(_, namespace)| catalog.children(namespace))
}

fn database_name(catalog: &Catalog, database: u64) -> Option<&str> {
    databases(catalog).find(|(_, id)| *id == database).map(|(name, _)| name)
}

pub(super) fn definitions() -> Listing {
    let fields = vec![
        ("catalog_version", Int),
        ("defined_at", Timestamptz),
        ("principal", TEXT),
        ("database_name", TEXT),
        ("statement", TEXT),
    ];
    Listing { fields, rows: |scope| once(definition_rows(scope)) }
}

async fn definition_rows(scope: Scope) -> Result<Vec<ArrayRef>> {
    let mut made = scope.engine.governance.coordinator.history(Empty {}).await?.definitions;
    // One with no text is a step that Quire took by itself.
    made.retain(|made| !made.statement.is_empty() && is_shown(&scope, made.database));
    Ok(vec![
        numbers(made.iter().map(|made| Some(made.based_on + 1))),
        times(made.iter().map(|made| made.time)),
        texts(made.iter().map(|made| Some(&made.principal))),
        texts(made.iter().map(|made| database_name(&scope.catalog, made.database))),
        texts(made.iter().map(|made| Some(&made.statement))),
    ])
}

pub(super) fn grants() -> Listing {
    let fields = vec![("grantee", TEXT), ("privilege", TEXT), ("object", TEXT), ("database_name", TEXT)];
    Listing { fields, rows: |scope| once(grant_rows(scope)) }
}

/// The name of what a grant is on, and its database. `None` if that has been dropped.
fn granted<'a>(catalog: &'a Catalog, grant: &'a Grant) -> Option<(&'a str, u64)> {
    let is_it = |(_, id): &(&str, u64)| *id == grant.on;
    let within = |(name, database): (&'a str, u64)| {
        let mut relations = catalog.children(database).flat_map(|(_, branch)| catalog.relations(BranchId(branch)));
        let name = match grant.right() {
            Right::Admin => (database == grant.on).then_some(name),
            Right::Tenant => (database == grant.on).then_some(grant.tenant.as_str()),
            Right::Purpose => catalog.purposes(database).find(is_it).map(|(name, _)| name),
            Right::Branch => catalog.children(database).find(is_it).map(|(name, _)| name),
            _ => relations.find(|(_, relation)| relation.id().0 == grant.on).map(|(name, _)| name),
        };
        Some((name?, database))
    };
    match grant.right() {
        Right::Role | Right::Impersonate => Some((&catalog.principals.with_id(grant.on)?.name, CLUSTER)),
        _ => databases(catalog).find_map(within),
    }
}

async fn grant_rows(scope: Scope) -> Result<Vec<ArrayRef>> {
    let (catalog, mut rows) = (&scope.catalog, Vec::new());
    for grantee in catalog.principals.iter() {
        for (_, grant) in catalog.principals.grants_to(grantee.id) {
            let found = granted(catalog, grant).filter(|(_, database)| is_shown(&scope, *database));
            rows.extend(found.map(|(name, database)| {
                [Some(grantee.name.as_str()), Some(word(grant.right())), Some(name), database_name(catalog, database)]
            }));
        }
    }
    Ok((0..4).map(|column| texts(rows.iter().map(|row| row[column]))).collect())
}

pub(super) fn principals() -> Listing {
    let fields = vec![
        ("name", TEXT),
        ("kind", TEXT),
        ("tenant", TEXT),
        ("clearance", TEXT),
        ("attributes", Json),
        ("disabled", Bool),
    ];
    Listing { fields, rows: |scope| once(principal_rows(scope)) }
}

async fn principal_rows(scope: Scope) -> Result<Vec<ArrayRef>> {
    let all: Vec<_> = scope.catalog.principals.iter().collect();
    let users = all.iter().map(|principal| Some(&principal.stored).filter(|stored| !stored.is_role));
    let attributes = |user: &quire_proto::Principal| {
        let members = user.attributes.iter().map(|(name, attribute)| (name.clone(), attribute.values.clone().into()));
        serde_json::Value::Object(members.collect()).to_string()
    };
    Ok(vec![
        texts(all.iter().map(|principal| Some(&principal.name))),
        texts(all.iter().map(|principal| Some(principal.kind()))),
        texts(users.clone().map(|user| user?.tenant.as_ref())),
        texts(users.clone().map(|user| CLASSIFICATIONS.get(user?.clearance as usize))),
        texts(users.clone().map(|user| user.map(attributes))),
        Arc::new(users.map(|user| Some(user?.disabled)).collect::<BooleanArray>()),
    ])
}
