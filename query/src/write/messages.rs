//! `READ`, `ACK` and `NACK`.

use std::sync::Arc;

use arrow::array::{Array, ArrayRef, AsArray, RecordBatch};
use arrow::datatypes::{DataType, Int64Type, Schema, SchemaRef};
use datafusion::sql::sqlparser::ast::{Expr, Value};
use quire_model::convert::{convert, is_text};
use quire_model::{Field, Result, Table, Type, refuse};
use quire_proto::Right;
use roaring::RoaringTreemap;

use super::groups::{Deliveries, Lease};
use super::ledger::{number_at, numbers, present};
use super::{OfStream, Prepared};
use crate::Scope;
use crate::output::client_schema;
use crate::plan::{constant, plain_cast};
use crate::syntax::parameter;

/// Of one `READ`, `ACK` or `NACK`.
const MAX_MESSAGES: u64 = 100_000;

fn columns(topic: &Table) -> Schema {
    let fields = topic.fields.iter().map(|field| field.ty.arrow_field(&field.name, true));
    Schema::new(Vec::from_iter(fields.chain([Type::Int.arrow_field("delivery", true)])))
}

pub(super) fn schema(topic: &Table) -> SchemaRef {
    client_schema(columns(topic).fields())
}

/// The numbers that an expression gives: one, or the members of a list.
fn whole_numbers(scope: &Scope, written: &Expr, what: &str) -> Result<Vec<i64>> {
    let is_whole = |ty: &Type| *ty == Type::Int || *ty == Type::List(Type::Int.into());
    let bare = plain_cast(written).filter(|(_, to)| is_whole(to)).map_or(written, |(inner, _)| inner);
    let given: ArrayRef = match (written, parameter(bare).zip(scope.parameters.as_ref())) {
        (Expr::Value(literal), _)
            if let Value::Number(digits, _) = &literal.value
                && let Ok(number) = digits.parse() =>
        {
            return Ok(vec![number]);
        }
        (_, Some((place, row))) => row.column(place).clone(),
        _ => constant(scope, written, what)?,
    };
    let starts_list =
        |text: ArrayRef| text.is_valid(0) && text.as_string_view().value(0).trim_start().starts_with(['{', '[']);
    let members = match given.data_type() {
        text if is_text(text) && starts_list(convert(&given, &Type::String)?) => {
            convert(&given, &Type::List(Type::Int.into()))?.as_list::<i32>().value(0)
        }
        DataType::List(_) if given.is_valid(0) => given.as_list::<i32>().value(0),
        _ => given,
    };
    let is_whole = members.data_type().is_integer() || is_text(members.data_type()) || members.is_empty();
    if !is_whole || members.logical_null_count() > 0 {
        refuse!(BadParameter, "{what} is a whole number, and not NULL");
    }
    let numbers = (!members.is_empty()).then(|| convert(&members, &Type::Int)).transpose()?;
    Ok(numbers.map_or(Vec::new(), |numbers| numbers.as_primitive::<Int64Type>().values().to_vec()))
}

pub(super) async fn read(scope: &Scope, topic: &Arc<Table>, group: &str, limit: &Expr) -> Result<Prepared> {
    let count = match whole_numbers(scope, limit, "a LIMIT")?[..] {
        [count] if count > MAX_MESSAGES as i64 => refuse!(Limit, "a READ takes at most {MAX_MESSAGES} messages"),
        [count] if count >= 0 => count as u64,
        _ => refuse!(BadLimit, "a LIMIT is one number, and not negative"),
    };
    let branch = scope.branch()?;
    let group = scope.catalog.group(branch.id, topic, group)?;
    let mut deliveries = Deliveries::of(scope, topic, group, None).await?;
    let rows = deliveries.next(count, scope.engine.sizes.group_bytes).await?;
    // A transaction's own time stands still.
    let now = if scope.is_in_transaction { branch.copies.snapshot(branch.id).await?.now } else { scope.now };
    let until = now.0 + group.stored.lease_micros;
    // A consumer passes over them itself, and records the loss.
    if !deliveries.has_consumer()
        && let Some(last) = deliveries.expired().await?.max()
    {
        deliveries.pass_over(last);
    }
    deliveries.sweep().await?;
    let counts = numbers((0..rows.num_rows()).map(|row| {
        let offset = number_at(&rows, 0, row) as u64;
        let delivery = deliveries.lease(offset).map_or(1, |lease| lease.delivery + 1);
        deliveries.set(offset, Some(Lease { delivery, until }));
        delivery.into()
    }));
    let rows =
        RecordBatch::try_new(columns(topic).into(), [&rows.columns()[..topic.fields.len()], &[counts]].concat())?;
    let of_stream = OfStream { count: rows.num_rows() as u64, rows: Some(rows), rests_on: vec![group.id] };
    Ok(Prepared::of_stream(deliveries.finish().await?, of_stream))
}

/// An offset that has no lease, or whose message the caller does not see, is not counted.
pub(super) async fn answer(
    scope: &Scope,
    topic: &Arc<Table>,
    group: &str,
    written: &[Expr],
    acknowledges: bool,
) -> Result<Prepared> {
    let (group, mut offsets) = (scope.catalog.group(scope.branch()?.id, topic, group)?, RoaringTreemap::new());
    for offset in written {
        for offset in whole_numbers(scope, offset, "an offset")? {
            if offset < 1 {
                refuse!(BadParameter, "{offset} is no {}: they start at 1", Field::OFFSET);
            }
            offsets.insert(offset as u64);
        }
        if offsets.len() > MAX_MESSAGES {
            refuse!(Limit, "an ACK or a NACK names at most {MAX_MESSAGES} offsets");
        }
    }
    let mut deliveries = Deliveries::of(scope, topic, group, Some(&offsets)).await?;
    let (seen, mut spent) = (scope.open_for(topic, &[Right::Select]).await?, RoaringTreemap::new());
    let answered = seen.first_among(&deliveries.leased(), MAX_MESSAGES, present(scope)?).await?;
    for offset in &answered {
        match deliveries.lease(offset).filter(|_| !acknowledges) {
            Some(lease) if deliveries.is_spent(lease) => drop(spent.insert(offset)),
            returned => deliveries.set(offset, returned.map(|lease| Lease { until: scope.now.0, ..lease })),
        }
    }
    if !spent.is_empty() {
        deliveries.bury(spent).await?;
    }
    let of_stream = OfStream { count: answered.len(), rows: None, rests_on: vec![group.id] };
    Ok(Prepared::of_stream(deliveries.finish().await?, of_stream))
}
