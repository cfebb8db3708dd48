//! Writes a backup to its place, and a store from a backup. Either can be run again after it was cut short.

use std::collections::BTreeMap;
use std::pin::pin;

use bytes::{Bytes, BytesMut};
use futures::{Stream, StreamExt, TryStreamExt, stream};
use quire_model::{BranchId, Epoch, Result, error, refuse};
use quire_proto::{BackupIndex, Cluster, CoordinatorState, File, Manifest};

use super::{
    BEGUN, Copied, INDEX, Piece, Progress, RESTORED, RESTORED_FORMAT, files_of, missing, read_index, read_verified,
    side_by_side, verify, verify_length,
};
use crate::objects::Objects;
use crate::{layout, manifest};

/// By path, the bytes of each object.
type Listing = BTreeMap<String, u64>;

async fn listing(objects: &dyn Objects) -> Result<Listing> {
    Ok(objects.list("").await?.into_iter().map(|object| (object.path, object.bytes)).collect())
}

fn check_listed(files: &BTreeMap<String, File>, listed: &Listing) -> Result<()> {
    files.values().try_for_each(|file| verify_length(file, *listed.get(&file.path).ok_or_else(|| missing(&file.path))?))
}

/// Where a backup is to be kept.
pub struct Place<'a> {
    objects: &'a dyn Objects,
    listed: Listing,
    cluster: Option<Cluster>,
}

/// The next object whose pieces have all come.
async fn whole(pieces: &mut (impl Stream<Item = Result<Piece>> + Unpin)) -> Result<Option<(String, Bytes)>> {
    let Some(Piece { path, bytes, contents }) = pieces.try_next().await? else { return Ok(None) };
    if contents.len() as u64 >= bytes {
        return Ok(Some((path, contents)));
    }
    let mut whole = BytesMut::with_capacity(bytes.min(1 << 30) as usize);
    whole.extend_from_slice(&contents);
    while (whole.len() as u64) < bytes {
        let next = pieces.try_next().await?.filter(|next| next.path == path);
        whole.extend_from_slice(
            &next.ok_or_else(|| error!(Protocol, "the server has sent only a part of {path}"))?.contents,
        );
    }
    Ok(Some((path, whole.freeze())))
}

impl<'a> Place<'a> {
    /// Refuses one that holds anything but a backup.
    pub async fn open(objects: &'a dyn Objects) -> Result<Self> {
        let (listed, begun) = (listing(objects).await?, objects.find(BEGUN.0).await?);
        if let (Some(path), None) = (listed.keys().next(), &begun) {
            refuse!(Exists, "it is not empty, and holds no backup: there is {path}");
        }
        Ok(Self { objects, listed, cluster: begun.map(|begun| BEGUN.1.decode(&begun, BEGUN.0)).transpose()? })
    }

    /// The paths that need not be sent.
    pub fn held(&self) -> impl Iterator<Item = &str> {
        self.listed.keys().map(String::as_str).filter(|path| ![BEGUN.0, INDEX.0].contains(path))
    }

    /// An earlier backup stays whole until this one is. Its files that this one does not need are then deleted.
    pub async fn fill(&self, pieces: impl Stream<Item = Result<Piece>>, progress: &dyn Progress) -> Result<Copied> {
        let (objects, mut pieces) = (self.objects, pin!(pieces));
        let (_, encoded) = whole(&mut pieces).await?.ok_or_else(|| error!(Protocol, "the server has sent no index"))?;
        let index: BackupIndex = INDEX.1.decode(&encoded, "the server's index")?;
        let (files, roster) = (&files_of(&index)?, index.state.as_ref().and_then(|state| state.roster.clone()));
        let id = roster.and_then(|roster| roster.cluster).unwrap_or_default().id;
        match &self.cluster {
            None => drop(objects.create(BEGUN.0, BEGUN.1.encode(&Cluster { id, ..Cluster::default() }).into()).await?),
            Some(known) if known.id == id => {}
            Some(other) => refuse!(Exists, "it holds a backup of another cluster, {}; this is {id}", other.id),
        }
        let copied = start_copy(files, &self.listed, &index, progress);
        let next = async |mut pieces| Ok(whole(&mut pieces).await?.map(|object| (object, pieces)));
        let store = |(path, contents): (String, Bytes)| {
            let bytes = contents.len() as u64;
            let stored = async move {
                let file = files
                    .get(&path)
                    .ok_or_else(|| error!(Protocol, "the server has sent a file that it did not list"))?;
                verify(file, &contents)?;
                objects.create(&path, contents).await.map(drop)
            };
            (bytes, stored)
        };
        side_by_side(stream::try_unfold(pieces, next).map_ok(store), progress).await?;
        check_listed(files, &listing(objects).await?)?;
        objects.put(INDEX.0, encoded).await?;
        let is_ours = |path: &&str| layout::origin(path).is_some() || path.ends_with(".audit");
        let unused = self.held().filter(is_ours).filter(|path| !files.contains_key(*path));
        objects.delete(&Vec::from_iter(unused.map(String::from))).await.map(|()| copied)
    }
}

fn start_copy(files: &BTreeMap<String, File>, held: &Listing, index: &BackupIndex, progress: &dyn Progress) -> Copied {
    let new = files.values().filter(|file| !held.contains_key(&file.path));
    let (count, bytes) = (new.clone().count(), new.map(|file| file.bytes).sum());
    progress.start("copying", bytes);
    Copied { time: index.time, faults: index.faults.clone(), files: count, bytes, held_files: files.len() - count }
}

/// The target holds nothing, or only what an unfinished restore of this backup has left.
pub async fn restore(from: &dyn Objects, to: &dyn Objects, progress: &dyn Progress) -> Result<Copied> {
    let (index, held) = (read_index(from).await?, listing(to).await?);
    let (files, BackupIndex { state, manifests, time, .. }) = (files_of(&index)?, index.clone());
    let (mut state, path_of) =
        (state.unwrap_or_default(), |branch| layout::path(BranchId(branch), Epoch(0), time as u128, "manifest"));
    let is_own = |path: &String| files.contains_key(path) || manifests.keys().any(|branch| path_of(*branch) == *path);
    if let Some(path) = held.keys().find(|path| !is_own(path)) {
        refuse!(Exists, "the target is not empty: there is {path}");
    }
    check_listed(&files, &listing(from).await?)?;
    let copied = start_copy(&files, &held, &index, progress);
    let copy = async |file: &File| to.create(&file.path, read_verified(from, file).await?).await.map(drop);
    let new = files.values().filter(|file| !held.contains_key(&file.path));
    side_by_side(stream::iter(new).map(|file| Ok((file.bytes, copy(file)))), progress).await?;
    for (branch, manifest) in manifests {
        let contents = manifest::FORMAT.encode(&Manifest { path: path_of(branch), ..manifest });
        state.placements.entry(branch).or_default().manifest = Some(quire_cache::describe(path_of(branch), &contents));
        to.put(&path_of(branch), contents.into()).await?;
    }
    // No node of the new cluster has the rest of these chains.
    state.anchors.values_mut().for_each(|anchor| anchor.has_ended = true);
    to.create(RESTORED, RESTORED_FORMAT.encode(&state).into()).await.map(|_| copied)
}

/// What [`restore`] has left for the coordinators, if the store has not been started since.
pub async fn restored(objects: &dyn Objects) -> Result<Option<CoordinatorState>> {
    objects.find(RESTORED).await?.map(|contents| RESTORED_FORMAT.decode(&contents, RESTORED)).transpose()
}
