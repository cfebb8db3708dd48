//! Which fields of a table get value indexes.

use quire_index::value_index;
use quire_model::catalog::Catalog;
use quire_model::{Field, SystemField, TableId};

/// The stamps that every caller is judged by, and the fields that a policy names. A table on which nothing is granted
/// is read only by admins, and needs none.
pub(crate) fn fields(catalog: &Catalog, table: TableId) -> Vec<Field> {
    let is_ours = quire_model::internal::with_id(table).is_some();
    if is_ours || !catalog.principals.grants().any(|grant| grant.on == table.0) {
        return Vec::new();
    }
    let policies = catalog.rules(table).into_iter().flat_map(|rules| &rules.policies);
    let named = policies.flat_map(|policy| &policy.table.fields).filter(|field| value_index::holds(&field.ty));
    let mut fields: Vec<_> =
        named.cloned().chain([SystemField::Tenant, SystemField::Classification].map(SystemField::field)).collect();
    fields.sort_unstable_by_key(|field| field.id);
    fields.dedup_by_key(|field| field.id);
    fields
}
