//! A result on its way to the client. Only one batch of it is held, however slowly the client reads.

use std::pin::pin;
use std::sync::Arc;

use arrow::array::ArrayRef;
use arrow::datatypes::Schema;
use bytes::BytesMut;
use futures::TryStreamExt;
use pgwire::messages::data::{FieldDescription, NoData, RowDescription};
use quire_model::{Result, refuse, wire_type};
use quire_reader::{Outcome, Rows, Timeout};
use tokio_util::sync::CancellationToken;

use super::encode;
use super::link::without_nul;
use super::prepared::STALE;
use super::session::{Cancellable, Session, watched};

#[derive(PartialEq)]
pub(super) struct Column {
    pub name: String,
    pub oid: u32,
    modifier: i32,
}

pub(super) type Columns = Arc<[Column]>;

/// Appends one row of a batch to the output.
pub(super) trait Writer: FnMut(&mut BytesMut, &[Column], &[ArrayRef], usize) -> Result<()> {}

impl<F: FnMut(&mut BytesMut, &[Column], &[ArrayRef], usize) -> Result<()>> Writer for F {}

pub(super) struct Cursor {
    pub columns: Columns,
    /// Until its last batch has been taken.
    rows: Option<Rows>,
    batch: Vec<ArrayRef>,
    /// The rows of the batch that are still to be sent.
    left: std::ops::Range<usize>,
    cancel: CancellationToken,
    timeout: Timeout,
}

/// No format means text, and one format is for every value.
pub(super) fn is_binary(formats: &[i16], place: usize) -> bool {
    formats.get(if formats.len() == 1 { 0 } else { place }) == Some(&1)
}

impl Column {
    pub fn all(schema: &Schema) -> Columns {
        let column = |field: &arrow::datatypes::FieldRef| {
            let (oid, modifier) = wire_type::of_column(field);
            Self { name: without_nul(field.name()), oid, modifier }
        };
        schema.fields().iter().map(column).collect()
    }
}

impl Cursor {
    pub fn new(
        Outcome { rows, timeout, .. }: Outcome,
        promised: Option<Columns>,
        cancel: CancellationToken,
    ) -> Result<Self> {
        let columns = promised.unwrap_or_else(|| Column::all(&rows.schema));
        if columns.len() != rows.schema.fields().len() {
            refuse!(NotSupported, "{STALE}; prepare the statement again");
        }
        Ok(Self { columns, rows: Some(rows), batch: Vec::new(), left: 0..0, cancel, timeout })
    }

    /// As in PostgreSQL, each fetch has a `statement_timeout` of its own.
    pub fn resume(&self) {
        self.timeout.restart();
    }

    pub fn has_ended(&self) -> bool {
        self.rows.is_none()
    }

    /// Goes on to a batch that has rows left, or to the end.
    async fn refill(&mut self) -> Result<()> {
        while let Some(rows) = self.rows.as_mut().filter(|_| self.left.is_empty()) {
            let Some(batch) = rows.batches.try_next().await? else {
                (self.rows, self.batch) = (None, Vec::new());
                break;
            };
            let columns = batch.columns().iter().zip(rows.schema.fields()).zip(self.columns.iter());
            let columns = columns.map(|((values, field), column)| encode::as_type(values, field, column.oid));
            (self.batch, self.left) = (columns.collect::<Result<_>>()?, 0..batch.num_rows());
        }
        Ok(())
    }
}

impl Session<'_> {
    pub fn describe_rows(&mut self, columns: Option<&[Column]>, formats: &[i16]) {
        let Some(columns) = columns else { return self.link.send(NoData::new()) };
        let fields = columns.iter().enumerate().map(|(place, Column { name, oid, modifier })| {
            let bytes = wire_type::bytes(*oid);
            FieldDescription::new(name.clone(), 0, 0, *oid, bytes, *modifier, is_binary(formats, place).into())
        });
        self.link.send(RowDescription::new(fields.collect()));
    }

    /// Returns how many rows were sent. It looks past the last one, so that a result which is whole is known to be.
    pub async fn send_rows(&mut self, cursor: &mut Cursor, most: Option<u64>, write: &mut impl Writer) -> Result<u64> {
        if self.connection.has_failed() {
            refuse!(TransactionFailed, "an earlier statement of the transaction failed; send ROLLBACK");
        }
        let (cancel, mut sent) = (cursor.cancel.clone(), 0);
        let _cancellable = Cancellable::new(self.running, &cancel);
        loop {
            if cursor.left.is_empty() {
                watched(self.link, &cancel, pin!(cursor.refill())).await?;
            }
            let Some(row) = (most != Some(sent)).then(|| cursor.left.next()).flatten() else { return Ok(sent) };
            let start = self.link.output.len();
            write(&mut self.link.output, &cursor.columns, &cursor.batch, row)
                .inspect_err(|_| self.link.output.truncate(start))?;
            sent += 1;
            self.link.make_way().await?;
        }
    }
}
