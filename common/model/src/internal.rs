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

/// How far each group, and each partition of a Kafka consumer, has come: a [`crate::streams::Position`].
pub static POSITIONS: LazyLock<Arc<Table>> = LazyLock::new(|| {
    let fields = [
        ("source", Type::String),
        ("partition", Type::Int),
        ("next", Type::Int),
        ("consumer", Type::Int),
        ("detail", Type::Bytes),
    ];
    table(3, "positions", &fields, 2)
});

/// The messages that a group has handed out, and that are neither acknowledged nor dead letters.
pub static LEASES: LazyLock<Arc<Table>> =
    LazyLock::new(|| table(4, "leases", &["group", "offset", "delivery", "until"].map(|name| (name, Type::Int)), 2));

/// `system.dead_letters`.
pub static DEAD_LETTERS: LazyLock<Arc<Table>> = LazyLock::new(|| {
    let fields = [
        ("topic", Type::String),
        ("group_name", Type::String),
        ("partition_id", Type::Int),
        ("message_offset", Type::Int),
        ("payload", Type::Bytes),
        ("error", Type::String),
        ("message_key", Type::Bytes),
        ("consumer", Type::String),
        ("failed_at", Type::Timestamptz),
    ];
    table(5, "dead_letters", &fields, 0)
});

/// The first catalog gives these ids to things that are no tables, so no table gets them.
fn table(id: u64, name: &str, fields: &[(&str, Type)], key_width: usize) -> Arc<Table> {
    let mut table = Table::new(TableId(id), name);
    for (name, ty) in fields {
        table.add_field(Field::new(FieldId(0), name, ty.clone())).expect("the names are distinct");
    }
    let key: Vec<_> = fields[..key_width].iter().map(|(name, _)| name.to_string()).collect();
    if key_width > 0 {
        table.set_key(&key).expect("the key's fields were just added");
    }
    Arc::new(table)
}

pub(crate) fn of_streams() -> impl Iterator<Item = &'static Arc<Table>> {
    [&*POSITIONS, &*LEASES, &*DEAD_LETTERS].into_iter()
}

pub fn with_id(id: TableId) -> Option<&'static Arc<Table>> {
    [&*COMMITS, &*REQUESTS].into_iter().chain(of_streams()).find(|table| table.id == id)
}
