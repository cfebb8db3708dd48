//! A reader's side of a backup: one consistent state of the cluster, whose files stay pinned while they are sent.

use std::collections::{BTreeMap, HashSet};
use std::ops::Range;
use std::sync::Arc;

use bytes::Bytes;
use futures::stream::BoxStream;
use futures::{FutureExt, StreamExt, TryStreamExt, stream};
use quire_model::{BranchId, Code, Result, Timestamp, refuse};
use quire_proto::{BackupIndex, Coordinator, CoordinatorState, Empty, File, FlushRequest, Manifest, Placement};
use quire_telemetry::Trace;

use super::{INDEX, Piece, files_of, models_of, ranges, read_piece, without_dropped};
use crate::audit::{self, Audit};
use crate::{Branches, Files, Pinned, Snapshot};

const AT_ONCE: usize = 16;
const TRIES: usize = 20;

/// The index, and then each file whose path is not `held`.
pub async fn take(
    branches: &Branches,
    audit: &Arc<Audit>,
    coordinator: &dyn Coordinator,
    Timestamp(time): Timestamp,
    held: &HashSet<String>,
) -> Result<BoxStream<'static, Result<Piece>>> {
    let (mut state, manifests, pinned) = settled(branches, coordinator).await?;
    let (mut audit_runs, mut at_hand, mut faults) = (Vec::new(), BTreeMap::new(), Vec::new());
    let (objects, latest) =
        (branches.files.objects.as_ref(), || async { Ok(coordinator.anchors(Empty {}).await?.anchors) }.boxed());
    audit.ship().await?;
    state.anchors.clear();
    for (anchor, runs) in audit::chains(objects, latest().await?, &latest).await {
        let runs = match runs {
            // Nobody can mend it, so it must not keep the tables from being backed up.
            Err(cause) if cause.code == Code::Damaged => {
                faults.push(cause.message);
                audit::runs_as_found(objects, &anchor).await?
            }
            runs => runs?,
        };
        state.anchors.insert(anchor.chain.clone(), anchor);
        for (run, contents) in runs {
            at_hand.extend(contents.map(|contents| (run.path.clone(), contents)));
            audit_runs.push(run);
        }
    }
    let index = BackupIndex { state: Some(state), manifests, audit_runs, time, faults };
    let (wanted, index) =
        (files_of(&index)?.into_values().filter(|file| !held.contains(&file.path)), INDEX.1.encode(&index));
    let all = Vec::from_iter(
        [File { path: INDEX.0.into(), bytes: index.len() as u64, checksums: Vec::new() }].into_iter().chain(wanted),
    );
    at_hand.insert(INDEX.0.into(), Bytes::from(index));
    let files = branches.files.clone();
    let objects = files.objects.clone();
    let starts = move |file: File| ranges(objects.as_ref(), &file).zip(std::iter::repeat(Arc::new(file)));
    let read = move |(range, file): (Range<u64>, Arc<File>)| {
        let (_pinned, files) = (&pinned, files.clone());
        let known = at_hand.get(&file.path).map(|whole| whole.slice(range.start as usize..range.end as usize));
        // On a task of its own, so that it does not run out of time while the caller is slow to read.
        tokio::spawn(Trace::current().over(async move {
            let contents = if let Some(known) = known { known } else { read_own(&files, &file, range).await? };
            Ok(Piece { path: file.path.clone(), bytes: file.bytes, contents })
        }))
    };
    let pieces = stream::iter(all.into_iter().flat_map(starts)).map(read).buffered(AT_ONCE);
    Ok(pieces.map(|piece| piece.map_err(std::io::Error::from)?).boxed())
}

/// If it is of an index and is damaged, the indexer hears of that, and the next backup gets a new one.
async fn read_own(files: &Files, file: &File, range: Range<u64>) -> Result<Bytes> {
    match read_piece(files.objects.as_ref(), file, range).await {
        Err(cause) if cause.code == Code::Damaged => {
            files.note_damaged(vec![file.path.clone()]);
            Err(cause.within("in the cluster's own store"))
        }
        outcome => outcome,
    }
}

/// A manifest of each branch, and a catalog that held from before the first was made until after the last.
async fn settled(
    branches: &Branches,
    coordinator: &dyn Coordinator,
) -> Result<(CoordinatorState, BTreeMap<u64, Manifest>, (Vec<Snapshot>, Pinned))> {
    let mut version = 0;
    for _ in 0..TRIES {
        let catalog = branches.lease.held_when(|view| view.catalog.version >= version).await?.catalog.clone();
        let (ids, models) = (Vec::from_iter(catalog.branches()), branches.files.pins.pin_all(models_of(&catalog)));
        let flushed = |branch: BranchId| async move {
            branches.writer.flush(FlushRequest { branch: branch.0 }).await?;
            branches.snapshot(branch).await
        };
        let snapshots = stream::iter(ids.clone()).map(flushed).buffered(AT_ONCE).try_collect::<Vec<_>>().await;
        let mut state = coordinator.export(Empty {}).await?;
        version = state.catalog.as_ref().map_or(0, |catalog| catalog.version);
        match snapshots {
            Err(cause) if cause.code != Code::UnknownDatabase => return Err(cause),
            Ok(snapshots) if version == catalog.version => {
                let mut manifests = BTreeMap::new();
                for (BranchId(branch), snapshot) in ids.into_iter().zip(&snapshots) {
                    // A restored branch starts with an empty WAL, and stamps no time that has been read here.
                    let manifest =
                        Manifest { next_frame: 0, answers: BTreeMap::new(), ..Manifest::clone(&snapshot.manifest) };
                    manifests.insert(branch, without_dropped(manifest, branch, &catalog));
                    state
                        .placements
                        .insert(branch, Placement { branch, floor: Some(snapshot.now.0), ..Placement::default() });
                }
                return Ok((state, manifests, (snapshots, models)));
            }
            _ => {}
        }
    }
    refuse!(Conflict, "a definition came between the backup's first step and its last, {TRIES} times over; try again")
}
