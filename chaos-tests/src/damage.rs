//! Changes stored bytes.

use std::path::Path;

use futures::TryStreamExt;
use object_store::{ObjectStore, ObjectStoreExt};
use quire_model::Result;
use rand::RngExt;
use rand::rngs::StdRng;

use crate::store::{Store, failure};

/// Changes a byte of each file below the folder, before the zeros that a WAL ends with. Returns how many files.
pub fn files(folder: &Path, random: &mut StdRng) -> Result<usize> {
    let mut count = 0;
    for entry in std::fs::read_dir(folder)? {
        let path = entry?.path();
        if path.is_dir() {
            count += files(&path, random)?;
            continue;
        }
        let mut contents = std::fs::read(&path)?;
        if let Some(last) = contents.iter().rposition(|byte| *byte != 0) {
            contents[random.random_range(0..=last)] ^= 0x55;
            std::fs::write(path, contents)?;
            count += 1;
        }
    }
    Ok(count)
}

/// Oldest first.
pub async fn objects(store: &Store, folder: &str, endings: &[&str]) -> Result<Vec<String>> {
    let mut listed: Vec<_> = store.bucket.list(Some(&folder.into())).try_collect().await.map_err(failure)?;
    listed.sort_by_key(|object| object.last_modified);
    let paths = listed.into_iter().map(|object| object.location.to_string());
    Ok(paths.filter(|path| endings.iter().any(|ending| path.ends_with(ending))).collect())
}

/// Returns what the object held, unless it has been collected.
pub async fn object(store: &Store, path: &str, random: &mut StdRng) -> Result<Option<Vec<u8>>> {
    let whole = match async { store.bucket.get(&path.into()).await?.bytes().await }.await {
        Err(object_store::Error::NotFound { .. }) => return Ok(None),
        found => found.map_err(failure)?.to_vec(),
    };
    let mut changed = whole.clone();
    changed[random.random_range(0..whole.len())] ^= 0x55;
    put(store, path, changed).await.map(|()| Some(whole))
}

pub async fn put(store: &Store, path: &str, contents: Vec<u8>) -> Result<()> {
    store.bucket.put(&path.into(), contents.into()).await.map(drop).map_err(failure)
}
