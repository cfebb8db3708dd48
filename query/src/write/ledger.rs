//! The internal tables that keep track of streams: positions, leases and dead letters.
//!
//! They are written as any table is, so they commit together with the rows that they are about, and two writes that
//! move one position conflict. A row is found by its key and closed by its id, which costs the same however many
//! versions it has had.

use std::collections::BTreeMap;
use std::sync::Arc;

use arrow::array::{
    ArrayRef, AsArray, BinaryArray, Int64Array, RecordBatch, StringViewArray, TimestampMicrosecondArray,
};
use arrow::datatypes::Int64Type;
use futures::TryStreamExt;
use quire_index::Keys;
use quire_model::internal::{DEAD_LETTERS, POSITIONS};
use quire_model::streams::{Message, Position};
use quire_model::{Field, Period, Result, SystemField, Table, Type, Window, limits};
use quire_store::stored_batch;

use super::builder::{Builder, Built, Rule};
use crate::Scope;

pub(super) fn numbers(values: impl IntoIterator<Item = i64>) -> ArrayRef {
    Arc::new(Int64Array::from_iter_values(values))
}

pub(super) fn texts(values: impl IntoIterator<Item = impl AsRef<str>>) -> ArrayRef {
    Arc::new(StringViewArray::from_iter_values(values))
}

pub(super) fn number_at(rows: &RecordBatch, column: usize, row: usize) -> i64 {
    rows.column(column).as_primitive::<Int64Type>().value(row)
}

pub(super) fn present(scope: &Scope) -> Result<Window> {
    Ok(Window::latest(Period::at(scope.branch()?.snapshot.present())))
}

/// The rows that hold now, each followed by its version's id. With keys, just those, which then count as read.
pub(super) async fn current(scope: &Scope, table: &Table, keys: Option<&[ArrayRef]>) -> Result<Vec<RecordBatch>> {
    let (reader, window) = (scope.open(table).await?, present(scope)?);
    let fields: Arc<[Field]> = table.fields.iter().cloned().chain([SystemField::Version.field()]).collect();
    let Some(keys) = keys.map(Keys::of).transpose()? else { return reader.scan(fields, window).try_collect().await };
    let (key_fields, keys, mut rows) = (&table.fields[..table.key.len()], keys.sorted(), Vec::new());
    scope.reads.looked_up(table, key_fields, &keys);
    // A search for one key ends at its latest version, and a position has very many.
    for keys in keys.chunks(if table.id == POSITIONS.id { 1 } else { usize::MAX }) {
        for found in reader.find(key_fields, keys, window).await? {
            rows.extend(found.read(fields.clone()).await?.try_collect::<Vec<_>>().await?);
        }
    }
    Ok(rows)
}

/// Closes versions, which have these keys, and adds rows.
pub(super) async fn change<'a>(
    scope: &'a Scope,
    table: &Arc<Table>,
    (closed, keys): (Vec<u64>, &[ArrayRef]),
    added: Vec<ArrayRef>,
) -> Result<Builder<'a>> {
    let mut builder = Builder::new(scope, table, vec![Rule::new(table, &table.key, None)])?;
    if !closed.is_empty() {
        closed.into_iter().try_for_each(|version| builder.end(version))?;
        builder.closed(keys)?;
        scope.reads.looked_up(table, &table.fields[..keys.len()], &Keys::of(keys)?.sorted());
    }
    let rows = added[0].len();
    builder.push(stored_batch(&Vec::from_iter(table.fields.iter().zip(added)), rows)?).await?;
    Ok(builder)
}

/// The stored positions of one source, by partition, each with its version's id.
pub(super) struct Positions {
    source: String,
    stored: BTreeMap<i32, (u64, Position)>,
}

impl Positions {
    /// Of these partitions, so that a commit is refused if one of them has moved. Or else of all, just to be looked at.
    pub async fn of(scope: &Scope, source: String, partitions: Option<&[i32]>) -> Result<Self> {
        let mut positions = Self { source, stored: BTreeMap::new() };
        let keys = partitions.map(|partitions| positions.keys(partitions.iter()));
        for rows in current(scope, &POSITIONS, keys.as_ref().map(|keys| &keys[..])).await? {
            for row in
                (0..rows.num_rows()).filter(|row| rows.column(0).as_string_view().value(*row) == positions.source)
            {
                let [partition, next, consumer, version] = [1, 2, 3, 5].map(|column| number_at(&rows, column, row));
                let detail = rows.column(4).as_binary::<i32>().value(row).to_vec().into();
                let position = Position { next, consumer: consumer as u64, detail };
                positions.stored.insert(partition as i32, (version as u64, position));
            }
        }
        Ok(positions)
    }

    fn keys<'a>(&self, partitions: impl ExactSizeIterator<Item = &'a i32>) -> [ArrayRef; 2] {
        [texts(vec![&self.source; partitions.len()]), numbers(partitions.map(|partition| i64::from(*partition)))]
    }

    pub fn get(&self, partition: i32) -> Option<&Position> {
        self.stored.get(&partition).map(|(_, position)| position)
    }

    pub fn all(self) -> BTreeMap<i32, Position> {
        self.stored.into_iter().map(|(partition, (_, position))| (partition, position)).collect()
    }

    pub async fn move_to(&self, scope: &Scope, moved: BTreeMap<i32, Position>) -> Result<Built> {
        let (keys, positions) = (self.keys(moved.keys()), moved.values());
        let closed = moved.keys().filter_map(|partition| Some(self.stored.get(partition)?.0)).collect();
        let values = [
            numbers(positions.clone().map(|position| position.next)),
            numbers(positions.clone().map(|position| position.consumer as i64)),
            Arc::new(BinaryArray::from_iter_values(positions.map(|position| &position.detail))),
        ];
        change(scope, &POSITIONS, (closed, &keys), [&keys[..], &values].concat()).await?.finish().await
    }
}

/// Where dead letters come from.
#[derive(Clone, Copy)]
pub(super) struct Sender<'a> {
    pub topic: &'a str,
    pub group: &'a str,
    pub consumer: Option<&'a str>,
    /// Those of a topic are retained for as long as its messages are.
    pub retain_micros: Option<i64>,
}

/// Sets each message aside with its reason.
pub(super) async fn dead_letters(scope: &Scope, from: Sender<'_>, letters: &[(&Message, String)]) -> Result<Built> {
    let (messages, count) = (letters.iter().map(|(message, _)| *message), letters.len());
    let bytes = |pick: fn(&Message) -> Option<&bytes::Bytes>| {
        let kept = messages.clone().map(|message| pick(message).map(|all| &all[..all.len().min(limits::VALUE_BYTES)]));
        Arc::new(BinaryArray::from_iter(kept))
    };
    let columns = vec![
        texts(vec![from.topic; count]),
        texts(vec![from.group; count]),
        numbers(messages.clone().map(|message| message.partition.into())),
        numbers(messages.clone().map(|message| message.offset)),
        bytes(Message::payload),
        texts(letters.iter().map(|(_, reason)| reason)),
        bytes(|message| message.key.as_ref()),
        Arc::new(StringViewArray::from(vec![from.consumer; count])),
        Arc::new(TimestampMicrosecondArray::from_value(scope.now.0, count).with_data_type(Type::Timestamptz.arrow())),
    ];
    let mut builder = change(scope, &DEAD_LETTERS, (Vec::new(), &[]), columns).await?;
    builder.lasts_micros = from.retain_micros;
    builder.finish().await
}
