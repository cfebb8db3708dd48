//! The object store, as narrow as Quire needs it: a folder, an S3 bucket or a Google Cloud Storage bucket.

use std::io;
use std::ops::Range;
use std::path::{Path, PathBuf};
use std::sync::Arc;
use std::time::{Duration, Instant};

use async_trait::async_trait;
use bytes::Bytes;
use futures::stream::BoxStream;
use futures::{StreamExt, TryStreamExt, stream};
use object_store::aws::{AmazonS3Builder, AmazonS3ConfigKey};
use object_store::gcp::GoogleCloudStorageBuilder;
use object_store::local::LocalFileSystem;
use object_store::prefix::PrefixStore;
use object_store::{BackoffConfig, ObjectStore, ObjectStoreExt, PutMode, PutPayload, RetryConfig};
use quire_model::{Code, Error, Result, error};
use quire_telemetry::{Trace, metrics};
use url::Url;

use crate::disk::create_folder;
use crate::folder;

/// A call is given more time for its bytes, as if they moved this slowly.
const BYTES_A_SECOND: u64 = 1 << 20;
const RETRIES: usize = 6;
/// In a shared folder, a file that has been unfinished for this long has lost its writer.
pub const ABANDONED_AFTER: Duration = Duration::from_secs(3600);

pub type Pieces<'a> = BoxStream<'a, Result<Bytes>>;

pub struct Listed {
    pub path: String,
    pub bytes: u64,
}

#[async_trait]
pub trait Objects: Send + Sync + 'static {
    /// Once this returns, the whole object survives a loss of power. After an error it may exist or not.
    async fn put(&self, path: &str, contents: Bytes) -> Result<()>;
    /// As [`Objects::put`], unless the object exists. Returns what it holds, either way.
    async fn create(&self, path: &str, contents: Bytes) -> Result<Bytes>;
    /// As [`Objects::put`], of what the pieces add up to. An error among them leaves no object.
    async fn put_pieces(&self, path: &str, pieces: Pieces<'_>) -> Result<()> {
        self.put(path, pieces.try_collect::<Vec<_>>().await?.concat().into()).await
    }
    /// For what a manifest or the catalog names, so a missing or short object is damage.
    async fn get(&self, path: &str, range: Range<u64>) -> Result<Bytes>;
    /// The whole of an object that need not exist.
    async fn find(&self, path: &str) -> Result<Option<Bytes>>;
    /// A missing object is no error.
    async fn delete(&self, paths: &[String]) -> Result<()>;
    async fn list(&self, folder: &str) -> Result<Vec<Listed>>;
    /// Whether a call costs so little that small ones are best.
    fn is_near(&self) -> bool {
        false
    }
}

pub struct Store {
    store: Arc<dyn ObjectStore>,
    /// Present for a folder of this machine.
    root: Option<PathBuf>,
    /// How long a call to a bucket may take, retries included.
    patience: Duration,
}

impl Store {
    /// In a node's own folder, which no other process uses.
    pub fn in_folder(root: &Path) -> Result<Self> {
        let store = Self::of_folder(root)?;
        store.sweep(Duration::ZERO).map(|()| store)
    }

    /// Deletes what crashes have left unfinished in a folder. Only for one that is known to be Quire's.
    pub fn sweep(&self, abandoned_after: Duration) -> Result<()> {
        match self.root.iter().try_for_each(|root| folder::remove_unfinished(root, abandoned_after)) {
            // Another node may delete something meanwhile.
            Err(cause) if cause.kind() != io::ErrorKind::NotFound => Err(cause.into()),
            _ => Ok(()),
        }
    }

    pub fn of_folder(root: &Path) -> Result<Self> {
        create_folder(root)?;
        let store = LocalFileSystem::new_with_prefix(root).map_err(|cause| error!(Io, "{cause}"))?;
        Ok(Self { store: Arc::new(store), root: Some(root.to_owned()), patience: Duration::MAX })
    }

    /// A bucket takes its keys and its endpoint from the usual `AWS_*` or `GOOGLE_*` variables.
    pub fn at(url: &Url, patience: Duration) -> Result<Self> {
        let unusable =
            |cause: &dyn std::fmt::Display| error!(BadParameter, "the object store's URL cannot be used: {cause}");
        if url.query().is_some() || url.fragment().is_some() {
            return Err(unusable(&"it takes no query or fragment; in a name, write ? as %3F and # as %23"));
        }
        if !url.username().is_empty() || url.password().is_some() || url.port().is_some() {
            return Err(unusable(&"it takes no user, password or port; set the AWS_* or GOOGLE_* variables"));
        }
        let backoff = BackoffConfig { init_backoff: patience / 200, max_backoff: patience / 10, base: 2.0 };
        let retry = RetryConfig { backoff, max_retries: RETRIES, retry_timeout: patience };
        let bucket: Result<Arc<dyn ObjectStore>, _> = match url.scheme() {
            "file" => {
                let root = url.to_file_path().map_err(|()| unusable(&"a folder is written file:///absolute/path"))?;
                return Self::of_folder(&root);
            }
            "s3" => {
                let builder = AmazonS3Builder::from_env().with_url(url.as_str()).with_retry(retry);
                let is_plain = |key| builder.get_config_value(&key).is_some_and(|url| url.starts_with("http://"));
                let is_plain = is_plain(AmazonS3ConfigKey::Endpoint) || is_plain(AmazonS3ConfigKey::S3Endpoint);
                builder.with_allow_http(is_plain).build().map(|store| Arc::new(store) as _)
            }
            "gs" => {
                let builder = GoogleCloudStorageBuilder::from_env().with_url(url.as_str()).with_retry(retry);
                builder.build().map(|store| Arc::new(store) as _)
            }
            _ => return Err(unusable(&"it must start with file://, s3:// or gs://")),
        };
        let prefix = object_store::path::Path::from_url_path(url.path()).map_err(|cause| unusable(&cause))?;
        let store = Arc::new(PrefixStore::new(bucket.map_err(|cause| unusable(&cause))?, prefix));
        Ok(Self { store, root: None, patience })
    }

    /// `None` if there is no such object.
    async fn call<T>(
        &self,
        path: &str,
        bytes: u64,
        call: impl Future<Output = object_store::Result<T>>,
    ) -> Result<Option<T>> {
        use object_store::Error::{AlreadyExists, NotFound, PermissionDenied, Precondition, Unauthenticated};
        let patience = self.patience.saturating_add(Duration::from_secs(bytes / BYTES_A_SECOND));
        let late = |_| error!(Unavailable, "the object store has not answered for {path} in {patience:?}");
        Err(match tokio::time::timeout(patience, call).await.map_err(late)? {
            Ok(outcome) => return Ok(Some(outcome)),
            Err(NotFound { .. }) => return Ok(None),
            Err(AlreadyExists { .. } | Precondition { .. }) => error!(Exists, "{path} exists"),
            Err(cause) if self.root.is_some() => {
                Error::cause_of(&cause).unwrap_or_else(|| error!(Io, "{cause}")).within(path)
            }
            Err(cause @ (PermissionDenied { .. } | Unauthenticated { .. })) => {
                error!(Io, "the object store refuses this node's keys: {cause}")
            }
            Err(cause) => error!(Unavailable, "the object store has failed for {path}: {cause}"),
        })
    }

    async fn write(&self, path: &str, pieces: Pieces<'_>, mode: PutMode) -> Result<()> {
        if let Some(root) = &self.root {
            return folder::write(root, path, pieces, mode == PutMode::Overwrite)
                .await
                .map_err(|cause| cause.within(path));
        }
        let (contents, location) = (PutPayload::from_iter(pieces.try_collect::<Vec<_>>().await?), path.into());
        let bytes = contents.content_length() as u64;
        let written = self.call(path, bytes, self.store.put_opts(&location, contents, mode.into())).await?;
        written.map(drop).ok_or_else(|| error!(Io, "the object store's bucket does not exist"))
    }
}

fn one_piece(contents: Bytes) -> Pieces<'static> {
    stream::iter([Ok(contents)]).boxed()
}

/// Counts a call, and adds it to the trace.
async fn observed<T>(operation: &'static str, call: impl Future<Output = Result<T>>) -> Result<T> {
    let (began, trace) = (Instant::now(), Trace::current().step("store"));
    trace.tell("quire.store.operation", || operation);
    let outcome = call.await;
    metrics::store_call(operation, began.elapsed(), outcome.is_err());
    trace.end(outcome.as_ref().err().map(|cause| cause.code));
    outcome
}

#[async_trait]
impl Objects for Store {
    fn is_near(&self) -> bool {
        self.root.is_some()
    }

    async fn put(&self, path: &str, contents: Bytes) -> Result<()> {
        self.put_pieces(path, one_piece(contents)).await
    }

    async fn put_pieces(&self, path: &str, pieces: Pieces<'_>) -> Result<()> {
        observed("put", self.write(path, pieces, PutMode::Overwrite)).await
    }

    /// A conflict is settled by reading: it may be with this call's own first try, or with a PUT that came to nothing.
    async fn create(&self, path: &str, contents: Bytes) -> Result<Bytes> {
        let call = async {
            for _ in 0..RETRIES {
                match self.write(path, one_piece(contents.clone()), PutMode::Create).await {
                    Err(cause) if cause.code == Code::Exists => {}
                    outcome => return outcome.map(|()| contents),
                }
                if let Some(held) = self.find(path).await? {
                    return Ok(held);
                }
            }
            Err(error!(Unavailable, "the object store says that {path} exists, and does not have it"))
        };
        observed("create", call).await
    }

    async fn get(&self, path: &str, range: Range<u64>) -> Result<Bytes> {
        let call = async {
            let (location, wanted) = (path.into(), range.end - range.start);
            let is_short = async || {
                let found = self.call(path, 0, self.store.head(&location)).await;
                found.is_ok_and(|found| found.is_some_and(|found| found.size < range.end))
            };
            match self.call(path, wanted, self.store.get_range(&location, range.clone())).await {
                Ok(Some(bytes)) if bytes.len() as u64 == wanted => Ok(bytes),
                Ok(None) => Err(error!(Damaged, "{path} is missing from the object store")),
                Err(cause) if !is_short().await => Err(cause),
                _ => Err(error!(Damaged, "{path} is damaged: it is cut short")),
            }
        };
        observed("get", call).await
    }

    async fn find(&self, path: &str) -> Result<Option<Bytes>> {
        let call = async {
            let Some(found) = self.call(path, 0, self.store.get(&path.into())).await? else { return Ok(None) };
            self.call(path, found.meta.size, found.bytes()).await
        };
        observed("find", call).await
    }

    async fn delete(&self, paths: &[String]) -> Result<()> {
        if paths.is_empty() {
            return Ok(());
        }
        let call = async {
            let locations = Vec::from_iter(paths.iter().map(|path| Ok(path.as_str().into())));
            let mut deleted = self.store.delete_stream(stream::iter(locations).boxed());
            for path in paths {
                self.call(path, 0, deleted.try_next()).await?;
            }
            Ok(())
        };
        observed("delete", call).await
    }

    async fn list(&self, folder: &str) -> Result<Vec<Listed>> {
        let call = async {
            let (mut objects, mut listed) = (self.store.list(Some(&folder.into())), Vec::new());
            loop {
                match self.call(folder, 0, objects.try_next()).await? {
                    Some(Some(object)) => listed.push(Listed { path: object.location.to_string(), bytes: object.size }),
                    Some(None) => return Ok(listed),
                    None => return Err(error!(Io, "the object store's bucket does not exist")),
                }
            }
        };
        observed("list", call).await
    }
}
