//! Finds all the runs of some chains, whose nodes may be merging them meanwhile.

use bytes::Bytes;
use futures::future::BoxFuture;
use futures::{StreamExt, stream};
use quire_model::{Code, Result};
use quire_proto::{AuditAnchor, File};

use super::chain::MERGED_BYTES;
use super::{MAX_MERGES, runs};
use crate::objects::Objects;

const AT_ONCE: usize = 16;

/// A run, with its contents if the chain's node may yet merge it into another.
pub(crate) type Run = (File, Option<Bytes>);
type Latest<'a> = &'a (dyn Fn() -> BoxFuture<'a, Result<Vec<AuditAnchor>>> + Sync);

/// Each anchor, or a later one of its chain, with the runs that lead to its hash.
pub(crate) async fn chains<'a>(
    objects: &'a dyn Objects,
    anchors: Vec<AuditAnchor>,
    latest: Latest<'a>,
) -> Vec<(AuditAnchor, Result<Vec<Run>>)> {
    let whole = |mut anchor: AuditAnchor| async move {
        let mut runs = runs_of(objects, &anchor).await;
        for _ in 0..MAX_MERGES {
            if !runs.as_ref().is_err_and(|cause| cause.code == Code::Damaged) {
                break;
            }
            match latest().await.map(|all| all.into_iter().find(|its| its.chain == anchor.chain && *its != anchor)) {
                Ok(Some(later)) => (runs, anchor) = (runs_of(objects, &later).await, later),
                Ok(None) => break,
                Err(cause) => runs = Err(cause),
            }
        }
        (anchor, runs)
    };
    stream::iter(anchors).map(whole).buffered(AT_ONCE).collect().await
}

async fn runs_of(objects: &dyn Objects, anchor: &AuditAnchor) -> Result<Vec<Run>> {
    let (mut head, mut found, mut record_bytes) = (anchor.head.clone().unwrap_or_default(), Vec::new(), 0);
    while let Some(run) = head.run.clone() {
        let (before, records, contents) = runs::read_with_contents(objects, &head).await?;
        record_bytes += records.iter().map(Bytes::len).sum::<usize>();
        found.push((run, Some(contents).filter(|_| !anchor.has_ended && record_bytes <= MERGED_BYTES)));
        head = before;
    }
    Ok(found)
}

/// Whatever the folder of a damaged chain holds.
pub(crate) async fn runs_as_found(objects: &dyn Objects, anchor: &AuditAnchor) -> Result<Vec<Run>> {
    let (mut listed, mut found, mut bytes) = (objects.list(&runs::folder(&anchor.chain)).await?, Vec::new(), 0);
    listed.sort_by_key(|run| std::cmp::Reverse(runs::span(&run.path).map(|span| span.end)));
    for run in listed {
        if let Some(contents) = objects.find(&run.path).await?.filter(|contents| !contents.is_empty()) {
            bytes += contents.len();
            let is_recent = !anchor.has_ended && bytes <= MERGED_BYTES;
            found.push((quire_cache::describe(run.path, &contents), is_recent.then_some(contents)));
        }
    }
    Ok(found)
}
