//! Fills a new epoch's tail with the commits that its manifest lacks.
//!
//! They come from the node's WAL, which is the folder `<branch>`, or from a shared store. There the node keeps a copy
//! of each epoch's frames as `<branch>-<epoch>`, which stands in for one that the store has damaged.

use std::sync::{Arc, OnceLock};

use bytes::Bytes;
use prost::Message;
use quire_model::threads::blocking;
use quire_model::{BranchId, CommitId, Epoch, Result, Timestamp, error, refuse};
use quire_proto::{Frame, Placement};
use quire_store::disk::Disk;
use quire_store::shared_wal::{self, Place};
use quire_store::wal::Wal;

use crate::Context;
use crate::log::is_write;
use crate::tail::{Logged, Tail};

fn copy_folder(branch: BranchId, epoch: Epoch) -> String {
    format!("{branch}-{epoch}")
}

/// The epoch is `None` for a WAL that is no copy.
pub fn remove_wals(disk: &dyn Disk, is_done_with: impl Fn(BranchId, Option<Epoch>) -> bool) {
    let is_done_with = |folder: &String| {
        let (branch, epoch) = folder.split_once('-').unwrap_or((folder, ""));
        branch.parse().is_ok_and(|branch| is_done_with(BranchId(branch), epoch.parse().ok().map(Epoch)))
    };
    if let Err(cause) =
        disk.list("").and_then(|all| all.into_iter().filter(is_done_with).try_for_each(|wal| disk.remove(&wal)))
    {
        tracing::warn!(%cause, "a WAL that is no longer needed stays");
    }
}

/// Returns the log that the epoch is to append to.
pub async fn recover(context: &Arc<Context>, placement: &Placement, tail: &mut Tail) -> Result<Wal> {
    let (branch, own, disk) = (BranchId(placement.branch), Epoch(placement.epoch), context.disk.clone());
    let (manifest, file_bytes) = (tail.manifest.clone(), context.limits.wal_file_bytes);
    if !context.is_shared {
        let (name, from_frame) = (disk.name(&branch.to_string()), Some(manifest.next_frame));
        let (wal, frames) = blocking(move || Wal::recover(disk, branch.to_string(), from_frame, file_bytes)).await?;
        if placement.has_wal && wal.next_frame() == 0 {
            refuse!(Damaged, "{name} is damaged: its files are missing");
        }
        return replay(tail, frames, &name).map(|()| wal);
    }
    for epoch in
        placement.epochs.iter().map(|epoch| Epoch(*epoch)).filter(|epoch| (Epoch(manifest.epoch)..own).contains(epoch))
    {
        let (number, copies) = (if epoch.0 == manifest.epoch { manifest.next_frame } else { 0 }, OnceLock::new());
        let salvage = || Wal::salvage(disk.as_ref(), &copy_folder(branch, epoch)).unwrap_or_default();
        let local_copy = |number| copies.get_or_init(salvage).get(&number).cloned();
        let frames =
            shared_wal::seal(context.files.objects.as_ref(), Place { branch, epoch, number }, local_copy).await?;
        replay(tail, frames, &format!("{}/{branch}/{epoch}", shared_wal::FOLDER))?;
    }
    Ok(blocking(move || Wal::recover(disk, copy_folder(branch, own), None, file_bytes)).await?.0)
}

fn replay(tail: &mut Tail, frames: Vec<Bytes>, name: &str) -> Result<()> {
    let damaged = |cause: &dyn std::fmt::Display| error!(Damaged, "{name} is damaged: {cause}");
    for frame in frames {
        for commit in Frame::decode(frame).map_err(|cause| damaged(&cause))?.commits {
            let stamp = commit.stamp.as_ref().filter(|stamp| stamp.commit > tail.last().0);
            let stamp = stamp.ok_or_else(|| damaged(&"its commits are out of order"))?;
            for change in commit.changes.iter().filter(|change| !change.serials.is_empty()) {
                tail.serials.insert(change.table, change.serials.clone());
            }
            quire_store::answers::note(&mut tail.recovered_answers, &commit);
            tail.push(Logged {
                id: CommitId(stamp.commit),
                time: Timestamp(stamp.time),
                encoded: commit.encode_to_vec().into(),
                added: tokio::time::Instant::now(),
                has_changes: is_write(&commit),
            });
        }
    }
    Ok(())
}
