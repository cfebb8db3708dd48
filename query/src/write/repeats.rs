//! Idempotency keys. A keyed write also writes a row of an internal table, so the two commit, and conflict, together.

use std::sync::Arc;

use arrow::array::{Array, ArrayRef, AsArray, BinaryArray, Int64Array, StringViewArray, TimestampMicrosecondArray};
use arrow::datatypes::Int64Type;
use futures::TryStreamExt;
use quire_index::Keys;
use quire_model::convert::text::MICROS_PER_DAY;
use quire_model::internal::REQUESTS;
use quire_model::{CommitId, Field, Period, Result, SystemField, TableId, Type, Window, refuse};
use quire_proto::{CommitRequest, Stamp};
use quire_store::{OnOverlap, Staging, stored_batch};

use super::builder::{Builder, Rule};
use crate::Scope;

const REMEMBERED_MICROS: i64 = 7 * MICROS_PER_DAY;

/// The first write that had a key.
pub struct First {
    /// Of its statements and their values.
    pub digest: Vec<u8>,
    pub count: u64,
    pub commit: CommitId,
}

fn key_columns(scope: &Scope, key: &str) -> [ArrayRef; 2] {
    [scope.access.user.name.as_str(), key].map(|text| Arc::new(StringViewArray::from(vec![text])) as _)
}

pub async fn first_with(scope: &Scope, key: &str) -> Result<Option<First>> {
    let (key_fields, others) = REQUESTS.fields.split_at(2);
    let (keys, window) = (Keys::of(&key_columns(scope, key))?, Window::latest(Period::at(scope.now)));
    let Some(found) = scope.open(&REQUESTS).await?.find(key_fields, &keys.sorted(), window).await?.pop() else {
        return Ok(None);
    };
    let fields: Arc<[Field]> = others.iter().cloned().chain([SystemField::Commit.field()]).collect();
    let Some(row) = found.read(fields).await?.try_next().await? else { return Ok(None) };
    let number = |place: usize| row.column(place).as_primitive::<Int64Type>().value(0) as u64;
    // A crash between its commit and its naming takes a new table away, and the write must then be made again.
    if row.column(2).is_valid(0) {
        let view = scope.engine.governance.lease.view();
        match scope.catalog.unnamed.iter().find(|entry| entry.id == number(2)) {
            Some(entry) if view.is_abandoned(entry) => return Ok(None),
            Some(_) => refuse!(Conflict, "another node is still making the table of this idempotency key; try again"),
            None if scope.catalog.table_with(scope.branch()?.id, TableId(number(2))).is_none() => return Ok(None),
            None => {}
        }
    }
    Ok(Some(First {
        digest: row.column(0).as_binary::<i32>().value(0).into(),
        count: number(1),
        commit: CommitId(number(3)),
    }))
}

/// Adds the key's row to a request. `created` is the table that the write makes, if it makes one.
pub async fn remember(
    scope: &Scope,
    key: &str,
    digest: &[u8],
    created: Option<TableId>,
    request: &mut CommitRequest,
) -> Result<Staging> {
    let (count, ends) = (request.count, [SystemField::ValidFrom, SystemField::ValidTo].map(SystemField::field));
    let time = |time| Arc::new(TimestampMicrosecondArray::from(vec![time]).with_data_type(Type::Timestamptz.arrow()));
    let values: [ArrayRef; 5] = [
        Arc::new(BinaryArray::from(vec![digest])),
        Arc::new(Int64Array::from(vec![count as i64])),
        Arc::new(Int64Array::from(vec![created.map(|table| table.0 as i64)])),
        time(None),
        time(Some(scope.now.0 + REMEMBERED_MICROS)),
    ];
    let columns: Vec<_> =
        REQUESTS.fields.iter().chain(&ends).zip(key_columns(scope, key).into_iter().chain(values)).collect();
    let mut builder =
        Builder::new(scope, &REQUESTS, vec![Rule::new(&REQUESTS, &REQUESTS.key, Some(OnOverlap::Replace))])?;
    builder.push(stored_batch(&columns, 1)?).await?;
    let built = builder.finish().await?;
    built.settle(scope, &Stamp { time: scope.now.next().0, ..Stamp::default() }, request).await?;
    (request.count, request.idempotency_key) = (count, Some(key.into()));
    Ok(built.written.staging)
}
