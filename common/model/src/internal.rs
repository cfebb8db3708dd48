//! The tables that every branch has and that no statement defines. They are stored and compacted like any other.

use std::sync::{Arc, LazyLock};

use crate::{Field, FieldId, Table, TableId, Type};

/// `system.commits`. A version's id is its commit's number.
pub static COMMITS: LazyLock<Arc<Table>> = LazyLock::new(|| {
    let fields = [
        ("commit_id", Type::Int),
        ("committed_at", Type::Timestamptz),
        ("principal", Type::String),
        ("row_count", Type::Int),
        ("idempotency_key", Type::String),
    ];
    table(1, "commits", &fields, 1)
});

/// The writes that had an idempotency key. Each is valid for as long as a repeat is recognized.
pub static REQUESTS: LazyLock<Arc<Table>> = LazyLock::new(|| {
    let fields = [
        ("principal", Type::String),
        ("key", Type::String),
        ("digest", Type::Bytes),
        ("count", Type::Int),
        ("created", Type::Int),
    ];
    table(2, "requests", &fields, 2)
});

/// The first catalog gives these ids to things that are no tables, so no table gets them.
fn table(id: u64, name: &str, fields: &[(&str, Type)], key_width: usize) -> Arc<Table> {
    let mut table = Table::new(TableId(id), name);
    for (name, ty) in fields {
        table.add_field(Field::new(FieldId(0), name, ty.clone())).expect("the names are distinct");
    }
    let key: Vec<_> = fields[..key_width].iter().map(|(name, _)| name.to_string()).collect();
    table.set_key(&key).expect("the key's fields were just added");
    Arc::new(table)
}

pub fn with_id(id: TableId) -> Option<&'static Arc<Table>> {
    [&*COMMITS, &*REQUESTS].into_iter().find(|table| table.id == id)
}
