//! Which cluster a shared store belongs to. Each group of coordinators claims it once, as `cluster/<generation>`.

use bytes::Bytes;
use quire_model::envelope::Format;
use quire_model::{Result, refuse};
use quire_proto::Cluster;

use crate::layout::numbers_in;
use crate::objects::Objects;

const FORMAT: Format = Format { magic: *b"QCLU", version: 1 };
const FOLDER: &str = "cluster";

fn path(generation: u64) -> String {
    format!("{FOLDER}/{generation}")
}

async fn read(objects: &dyn Objects, generation: u64) -> Result<Option<Cluster>> {
    let path = path(generation);
    objects.find(&path).await?.map(|contents| FORMAT.decode(&contents, &path)).transpose()
}

pub async fn latest(objects: &dyn Objects) -> Result<Option<Cluster>> {
    let listed = objects.list(FOLDER).await?;
    match listed.iter().filter_map(|object| numbers_in(&object.path, "")).max() {
        Some([generation]) => read(objects, generation).await,
        None => Ok(None),
    }
}

pub async fn make(objects: &dyn Objects, cluster: &Cluster) -> Result<()> {
    let contents = Bytes::from(FORMAT.encode(cluster));
    if objects.create(&path(cluster.generation), contents.clone()).await? != contents {
        refuse!(BadParameter, "another cluster has just claimed the object store");
    }
    Ok(())
}

/// Refuses a store that is not this cluster's.
pub async fn check(objects: &dyn Objects, cluster: &Cluster) -> Result<()> {
    match latest(objects).await? {
        Some(claim) if claim == *cluster => Ok(()),
        Some(claim) if claim.id == cluster.id => check_unfenced(objects, cluster).await,
        Some(claim) => {
            refuse!(BadParameter, "the object store holds another cluster, {}; this is {}", claim.id, cluster.id)
        }
        None => refuse!(BadParameter, "the object store holds no cluster; give every node the same --object-store"),
    }
}

/// What was stored before this returns is seen by whoever takes the store over.
pub async fn check_unfenced(objects: &dyn Objects, cluster: &Cluster) -> Result<()> {
    if objects.find(&path(cluster.generation + 1)).await?.is_some() {
        refuse!(BadParameter, "new coordinators have taken the object store over with --recover");
    }
    Ok(())
}

/// Refuses a store on which a second create-only PUT replaces the first, since nothing could be fenced there.
pub async fn check_create_only(objects: &dyn Objects) -> Result<()> {
    let path = format!("probes/{:032x}", rand::random::<u128>());
    let probe = async {
        let first = objects.create(&path, "first".into()).await?;
        objects.create(&path, "second".into()).await?;
        objects.find(&path).await.map(|kept| kept == Some(first))
    };
    let keeps_first: Result<bool> = probe.await;
    let deleted = objects.delete(&[path]).await;
    if !keeps_first? {
        refuse!(NotSupported, "the object store ignores create-only PUT (If-None-Match), so it cannot fence a writer");
    }
    deleted
}
