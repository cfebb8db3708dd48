//! A model's files as one object in the store, so that every node runs the very bytes that root has defined.

use quire_model::Result;
use quire_model::envelope::Format;
use quire_model::threads::blocking;
use quire_proto::{File, ModelFiles};

use crate::{Files, Staging};

const FORMAT: Format = Format { magic: *b"QMOD", version: 1 };

pub async fn put(model: ModelFiles, staging: &mut Staging) -> Result<File> {
    staging.put("model", blocking(move || Ok(FORMAT.encode(&model))).await?.into()).await
}

/// It is read once, and so goes past the cache.
pub async fn get(files: &Files, file: &File) -> Result<ModelFiles> {
    let (sealed, name) = (files.objects.get(&file.path, 0..file.bytes).await?, file.path.clone());
    blocking(move || FORMAT.decode(&sealed, &name)).await
}
