//! Reading files through the cache, and writing new ones.

use std::ops::Range;
use std::sync::Arc;

use bytes::Bytes;
use quire_cache::Cache;
use quire_model::{BranchId, Epoch, Result};
use quire_proto::File;

use crate::layout;
use crate::objects::Objects;

#[derive(Clone)]
pub struct Files {
    pub objects: Arc<dyn Objects>,
    pub(crate) cache: Arc<Cache>,
}

impl Files {
    pub fn new(objects: Arc<dyn Objects>, cache_bytes: usize) -> Self {
        Self { objects, cache: Arc::new(Cache::new(cache_bytes)) }
    }

    pub(crate) async fn read(&self, file: &File, range: Range<u64>) -> Result<Bytes> {
        self.cache.read(file, range, |range| self.objects.get(&file.path, range)).await
    }

    pub(crate) async fn read_whole(&self, file: &File) -> Result<Bytes> {
        self.read(file, 0..file.bytes).await
    }
}

/// New files that nothing refers to yet. They are deleted when this is dropped, unless they are kept.
pub struct Staging {
    pub(crate) files: Files,
    branch: BranchId,
    epoch: Epoch,
    paths: Vec<String>,
}

impl Staging {
    pub fn new(files: Files, branch: BranchId, epoch: Epoch) -> Self {
        Self { files, branch, epoch, paths: Vec::new() }
    }

    pub(crate) fn new_path(&self, kind: &str) -> String {
        layout::new_path(self.branch, self.epoch, kind)
    }

    pub(crate) async fn put(&mut self, kind: &str, contents: Bytes) -> Result<File> {
        self.put_at(self.new_path(kind), contents).await
    }

    pub(crate) async fn put_at(&mut self, path: String, contents: Bytes) -> Result<File> {
        let file = quire_cache::describe(path, &contents);
        self.paths.push(file.path.clone());
        self.files.objects.put(&file.path, contents).await?;
        Ok(file)
    }

    /// Runs a request that may come to refer to the files. They are kept, even if the caller stops waiting for it,
    /// unless `refused` is sure from its outcome that it had no effect.
    pub async fn offer<T>(&mut self, request: impl Future<Output = T>, refused: impl FnOnce(&T) -> bool) -> T {
        let paths = std::mem::take(&mut self.paths);
        let outcome = request.await;
        if refused(&outcome) {
            self.paths = paths;
        }
        outcome
    }
}

impl Drop for Staging {
    fn drop(&mut self) {
        if let (false, Ok(runtime)) = (self.paths.is_empty(), tokio::runtime::Handle::try_current()) {
            let (objects, paths) = (self.files.objects.clone(), std::mem::take(&mut self.paths));
            runtime.spawn(async move {
                for path in paths {
                    if let Err(cause) = objects.delete(&path).await {
                        tracing::warn!(%cause, "an unused file stays until the next start");
                    }
                }
            });
        }
    }
}
