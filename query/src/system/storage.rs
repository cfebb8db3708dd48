//! `system.segments` and `system.branches`.

use arrow::array::ArrayRef;
use quire_model::Type::{Int, String};
use quire_model::{BranchId, Result};
use quire_proto::StatusRequest;

use super::{Listing, numbers, once, texts};
use crate::Scope;

pub(super) fn segments() -> Listing {
    let fields = vec![("table_name", String), ("path", String), ("row_count", Int), ("bytes", Int)];
    Listing { fields, rows: |scope| once(segment_rows(scope)) }
}

async fn segment_rows(scope: Scope) -> Result<Vec<ArrayRef>> {
    let (branch, mut rows) = (scope.branch()?, Vec::new());
    for table in scope.catalog.tables(branch.id) {
        for segment in branch.snapshot.table(table.id).parts().filter_map(|part| part.segment()) {
            rows.extend(
                segment.rows.iter().map(|file| (&table.name, file.path.clone(), segment.row_count, file.bytes)),
            );
        }
    }
    Ok(vec![
        texts(rows.iter().map(|row| Some(row.0))),
        texts(rows.iter().map(|row| Some(&row.1))),
        numbers(rows.iter().map(|row| Some(row.2.into()))),
        numbers(rows.iter().map(|row| Some(row.3))),
    ])
}

pub(super) fn branches() -> Listing {
    let fields = vec![
        ("branch", String),
        ("parent", String),
        ("writer", String),
        ("epoch", Int),
        ("head", Int),
        ("indexed", Int),
    ];
    Listing { fields, rows: |scope| once(branch_rows(scope)) }
}

async fn branch_rows(scope: Scope) -> Result<Vec<ArrayRef>> {
    let (writer, mut statuses) = (&scope.branch()?.copies.writer, Vec::new());
    let named: Vec<_> = scope.catalog.children(scope.database).collect();
    for (_, branch) in &named {
        statuses.push(writer.status(StatusRequest { branch: *branch }).await?);
    }
    let parent = |branch: u64| {
        let source = scope.catalog.source_of(BranchId(branch))?;
        named.iter().find(|(_, id)| *id == source.0).map(|(name, _)| *name)
    };
    Ok(vec![
        texts(named.iter().map(|(name, _)| Some(name))),
        texts(named.iter().map(|(_, branch)| parent(*branch))),
        texts(statuses.iter().map(|status| Some(&status.node))),
        numbers(statuses.iter().map(|status| Some(status.epoch))),
        numbers(statuses.iter().map(|status| Some(status.head))),
        numbers(statuses.iter().map(|status| Some(status.indexed))),
    ])
}
