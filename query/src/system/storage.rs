//! `system.segments` and `system.branches`.

use std::sync::Arc;

use arrow::array::{ArrayRef, ListBuilder, StringBuilder};
use quire_model::Type::{Int, List, String};
use quire_model::{BranchId, Result};
use quire_proto::StatusRequest;
use quire_store::Side;

use super::{Listing, numbers, once, texts};
use crate::Scope;

pub(super) fn segments() -> Listing {
    let fields = vec![
        ("table_name", String),
        ("path", String),
        ("row_count", Int),
        ("bytes", Int),
        ("lacks", List(String.into())),
    ];
    Listing { fields, rows: |scope| once(segment_rows(scope)) }
}

async fn segment_rows(scope: Scope) -> Result<Vec<ArrayRef>> {
    let (branch, mut rows, mut lacks) = (scope.branch()?, Vec::new(), ListBuilder::new(StringBuilder::new()));
    for table in scope.catalog.tables(branch.id) {
        let indexes = table
            .indexes
            .iter()
            .map(|index| Ok((&index.name, Side::of_index(table, index)?)))
            .collect::<Result<Vec<_>>>()?;
        for segment in branch.snapshot.table(table.id).parts().filter_map(|part| part.segment()) {
            let Some(file) = &segment.rows else { continue };
            rows.push((&table.name, file.path.clone(), segment.row_count, file.bytes));
            let is_built = |side: &Side| side.of(segment, &scope.engine.files).is_some();
            lacks.append_value(
                indexes.iter().filter(|(_, sides)| !sides.iter().all(is_built)).map(|(name, _)| Some(name)),
            );
        }
    }
    Ok(vec![
        texts(rows.iter().map(|row| Some(row.0))),
        texts(rows.iter().map(|row| Some(&row.1))),
        numbers(rows.iter().map(|row| Some(row.2.into()))),
        numbers(rows.iter().map(|row| Some(row.3))),
        Arc::new(lacks.finish()),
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
