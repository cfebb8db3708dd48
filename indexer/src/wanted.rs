//! Which side files the segments of a table are to have.

use quire_index::value_index;
use quire_model::catalog::Catalog;
use quire_model::{Field, Result, SystemField, Table};
use quire_proto::derivation::Kind;
use quire_store::Side;

pub(crate) fn sides(catalog: &Catalog, table: &Table) -> Result<Vec<Side>> {
    let mut sides = Vec::from_iter(judged(catalog, table).into_iter().map(Side::Values));
    for index in &table.indexes {
        sides.extend(Side::of_index(table, index)?);
    }
    sides.extend(Side::of_edges(table)?);
    sides.sort_by_cached_key(Side::name);
    sides.dedup_by_key(|side| side.name());
    Ok(sides)
}

/// The stamps that every caller is judged by, and the fields that a policy names. A table on which nothing is granted
/// is read only by admins, and has none. Nor has that of a view.
fn judged(catalog: &Catalog, table: &Table) -> Vec<Field> {
    let is_ours = quire_model::internal::with_id(table.id).is_some();
    if is_ours
        || matches!(table.derivation(), Some(Kind::View(_)))
        || !catalog.principals.grants().any(|grant| grant.on == table.id.0)
    {
        return Vec::new();
    }
    let policies = catalog.rules(table.id).into_iter().flat_map(|rules| &rules.policies);
    let named = policies.flat_map(|policy| &policy.table.fields).filter(|field| value_index::holds(&field.ty));
    named.cloned().chain([SystemField::Tenant, SystemField::Classification].map(SystemField::field)).collect()
}
