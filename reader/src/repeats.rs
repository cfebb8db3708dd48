//! Recognizes a write that repeats an idempotency key, and answers it as the first was answered.

use std::sync::Arc;

use arrow::array::RecordBatch;
use futures::{StreamExt, TryStreamExt};
use parking_lot::Mutex;
use quire_model::convert::Written;
use quire_model::names::shown;
use quire_model::{Error, Result, error, refuse};
use quire_proto::SyncRequest;
use quire_query::write::{self, First};
use quire_query::{Rows, Scope};
use sha2::{Digest as _, Sha256};

use crate::{Call, Outcome};

/// Sums up statements and their values. It is stored, and does not depend on Arrow types or on batches.
#[derive(Clone, Default)]
pub(crate) struct Digest(Sha256);

impl Digest {
    pub fn add(&mut self, text: Option<&str>) {
        self.0.update(text.map_or(u64::MAX, |text| text.len() as u64).to_le_bytes());
        self.0.update(text.unwrap_or_default());
    }

    pub fn add_rows(&mut self, rows: &RecordBatch) -> Result<()> {
        let columns = rows.columns().iter().map(Written::new).collect::<Result<Vec<_>>>()?;
        for row in 0..rows.num_rows() {
            columns.iter().try_for_each(|column| column.value(row).map(|value| self.add(value.as_deref())))?;
        }
        Ok(())
    }

    /// The same rows, which are added to the returned digest as they are read.
    pub fn following(mut self, rows: Option<Rows>) -> (Arc<Mutex<Self>>, Option<Rows>) {
        rows.iter().flat_map(|rows| rows.schema.fields()).for_each(|column| self.add(Some(column.name())));
        let digest = Arc::new(Mutex::new(self));
        let adding = digest.clone();
        let add =
            move |batch: Result<RecordBatch>| batch.and_then(|batch| adding.lock().add_rows(&batch).map(|()| batch));
        (digest, rows.map(|rows| Rows { batches: rows.batches.map(add).boxed(), ..rows }))
    }

    pub fn sum(&self) -> Vec<u8> {
        self.0.clone().finalize().to_vec()
    }
}

pub(crate) async fn drain(rows: Option<Rows>) -> Result<()> {
    match rows {
        Some(rows) => rows.batches.try_for_each(async |_| Ok(())).await,
        None => Ok(()),
    }
}

pub(crate) fn without_returning(first: &First) -> Error {
    error!(DuplicateKey, "commit {} has made this write already, and its RETURNING rows are not kept", first.commit)
}

impl Call<'_> {
    /// Adds the statement and its parameters.
    pub(crate) fn sum_up(&self, mut digest: Digest) -> Result<Digest> {
        digest.add(Some(self.parsed.text.trim().trim_end_matches(';')));
        self.parameters.iter().try_for_each(|rows| digest.add_rows(rows))?;
        Ok(digest)
    }

    /// The write that had this call's idempotency key, if it has one and another did.
    pub(crate) async fn first(&self, scope: &Scope) -> Result<Option<First>> {
        match &self.settings.idempotency_key {
            Some(key) => Box::pin(write::first_with(scope, key)).await,
            None => Ok(None),
        }
    }

    pub(crate) async fn repeat(
        &self,
        scope: &Scope,
        first: First,
        digest: &Digest,
        has_returning: bool,
    ) -> Result<Outcome> {
        let First { count, commit, .. } = first;
        let key = self.settings.idempotency_key.as_deref().unwrap_or_default();
        if scope.branch()?.snapshot.durable < commit {
            self.reader.writer().sync(SyncRequest { branch: scope.branch()?.id.0, through: None }).await?;
        }
        self.connection.used_key(key);
        if first.digest != digest.sum() {
            refuse!(
                BadParameter,
                "idempotency key {} was used by commit {commit}, with another statement or other values",
                shown(key)
            );
        }
        if has_returning {
            return Err(without_returning(&first));
        }
        self.committed(commit);
        Outcome::written(count, Some(commit.0))
    }
}
