//! The object store, as narrow as Quire needs it.

use std::io;
use std::ops::Range;
use std::path::{Path, PathBuf};

use async_trait::async_trait;
use bytes::Bytes;
use futures::TryStreamExt;
use object_store::local::LocalFileSystem;
use object_store::{ObjectStore, ObjectStoreExt};
use quire_model::{Error, Result, error};

use crate::disk::{create_folder, sync_path};

#[async_trait]
pub trait Objects: Send + Sync + 'static {
    /// Once this returns, the whole object survives a loss of power. After an error it may exist or not.
    async fn put(&self, path: &str, contents: Bytes) -> Result<()>;
    /// Only what a manifest or the catalog names is read, so a missing or short object is damage.
    async fn get(&self, path: &str, range: Range<u64>) -> Result<Bytes>;
    /// A missing object is no error.
    async fn delete(&self, path: &str) -> Result<()>;
    async fn list(&self, prefix: &str) -> Result<Vec<String>>;
}

/// Objects in a folder of this machine.
pub struct LocalObjects {
    store: LocalFileSystem,
    root: PathBuf,
}

impl LocalObjects {
    pub fn open(root: &Path) -> Result<Self> {
        create_folder(root)?;
        remove_unfinished(root)?;
        let store = LocalFileSystem::new_with_prefix(root).map_err(|cause| failure(&root.to_string_lossy(), &cause))?;
        Ok(Self { store, root: root.to_owned() })
    }
}

/// `object_store` writes to `name#n` and renames it, and neither lists nor deletes what a crash leaves of that.
fn remove_unfinished(folder: &Path) -> io::Result<()> {
    for entry in std::fs::read_dir(folder)? {
        let entry = entry?;
        if entry.file_type()?.is_dir() {
            remove_unfinished(&entry.path())?;
        } else if entry.file_name().to_string_lossy().contains('#') {
            std::fs::remove_file(entry.path())?;
        }
    }
    Ok(())
}

fn failure(path: &str, cause: &object_store::Error) -> Error {
    match cause {
        object_store::Error::NotFound { .. } => error!(Damaged, "{path} is missing from the object store"),
        _ => Error::cause_of(cause).unwrap_or_else(|| error!(Io, "{cause}")).within(path),
    }
}

#[async_trait]
impl Objects for LocalObjects {
    async fn put(&self, path: &str, contents: Bytes) -> Result<()> {
        self.store.put(&path.into(), contents.into()).await.map_err(|cause| failure(path, &cause))?;
        // `object_store` syncs neither the file, nor the folders that it made for it.
        let (root, file) = (self.root.clone(), self.root.join(path));
        let sync = move || file.ancestors().take_while(|path| path.starts_with(&root)).try_for_each(sync_path);
        let synced = tokio::task::spawn_blocking(sync).await.map_err(io::Error::from).flatten();
        synced.map_err(|cause| Error::from(cause).within(path))
    }

    async fn get(&self, path: &str, range: Range<u64>) -> Result<Bytes> {
        let location = path.into();
        match self.store.get_range(&location, range.clone()).await {
            Ok(bytes) => Ok(bytes),
            Err(_) if self.store.head(&location).await.is_ok_and(|found| found.size < range.end) => {
                Err(error!(Damaged, "{path} is damaged: it is cut short"))
            }
            Err(cause) => Err(failure(path, &cause)),
        }
    }

    async fn delete(&self, path: &str) -> Result<()> {
        match self.store.delete(&path.into()).await {
            Ok(()) | Err(object_store::Error::NotFound { .. }) => Ok(()),
            Err(cause) => Err(failure(path, &cause)),
        }
    }

    async fn list(&self, prefix: &str) -> Result<Vec<String>> {
        let paths = self.store.list(Some(&prefix.into())).map_ok(|object| object.location.to_string());
        paths.try_collect().await.map_err(|cause| failure(prefix, &cause))
    }
}
