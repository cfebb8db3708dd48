//! Reads a load on a thread of its own, for a write that takes its rows as a stream.

use arrow::array::RecordBatch;
use arrow::datatypes::SchemaRef;
use futures::stream::{self, BoxStream, StreamExt};
use quire_model::{Result, error};
use tokio_util::sync::CancellationToken;

use crate::load::{Load, Places};

impl Load {
    /// Returns what `write` does. A refusal of a row, by the files or by `write`, names its line.
    pub async fn feed<T, Writing: Future<Output = Result<T>>>(
        self,
        write: impl FnOnce(SchemaRef, BoxStream<'static, Result<RecordBatch>>) -> Writing,
    ) -> Result<T> {
        let ((sender, receiver), schema) = (tokio::sync::mpsc::channel(2), self.schema());
        let reading = tokio::task::spawn_blocking(move || {
            let mut places = Places::default();
            let outcome = self.read(&mut places, |batch| sender.blocking_send(Ok(Some(batch))).is_ok());
            // Only this mark ends the rows. If the thread ends any other way, the write is given up.
            let _ = sender.blocking_send(outcome.clone().map(|()| None));
            (places, outcome)
        });
        let refused = CancellationToken::new();
        let batches = stream::try_unfold((receiver, refused.clone()), async |(mut receiver, refused)| {
            let next = refused.run_until_cancelled(receiver.recv()).await.flatten();
            let next = next.ok_or_else(|| error!(Cancelled, "the files were not read to their end"))?;
            Ok(next?.map(|batch| (batch, (receiver, refused))))
        });
        let written = write(schema, batches.boxed()).await;
        refused.cancel();
        let (places, read) = reading.await.map_err(|cause| error!(BadFile, "reading the files failed: {cause}"))?;
        written.map_err(|refusal| read.err().unwrap_or_else(|| places.locate(refusal)))
    }
}
