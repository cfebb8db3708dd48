//! Manifests: reading and writing them, and making one from another.

use quire_model::envelope::Format;
use quire_model::internal::{LEASES, POSITIONS};
use quire_model::{CommitId, Result, TableId, Timestamp, refuse};
use quire_proto::{Edit, File, Manifest, Segment};

use crate::layout::path_of;
use crate::{Files, Staging};

pub(crate) const FORMAT: Format = Format { magic: *b"QMAN", version: 1 };

pub async fn read(files: &Files, file: &File) -> Result<Manifest> {
    FORMAT.decode(&files.read_whole(file).await?, &file.path)
}

/// Stores it as the branch's next, less the tables that no longer exist. The caller publishes it.
pub async fn write(manifest: &mut Manifest, exists: impl Fn(TableId) -> bool, staging: &mut Staging) -> Result<File> {
    manifest.tables.retain(|id, _| exists(TableId(*id)));
    (manifest.number, manifest.path) = (manifest.number + 1, staging.new_path("manifest"));
    staging.put_at(manifest.path.clone(), FORMAT.encode(manifest).into()).await
}

/// Closures that came after the edit was made stay where they are: they name versions, wherever those lie.
pub fn edit(manifest: &mut Manifest, edit: Edit) -> Result<()> {
    let files = manifest.tables.entry(edit.table).or_default();
    let before = files.segments.len() + files.closures.len();
    let is_removed = |file: &Option<File>| edit.removed.iter().any(|path| path == path_of(file));
    files.segments.retain(|segment| !is_removed(&segment.rows));
    files.closures.retain(|closures| !is_removed(&closures.file));
    if files.segments.len() + files.closures.len() + edit.removed.len() != before {
        refuse!(Conflict, "the table's files changed while they were being compacted");
    }
    files.segments.extend(edit.segments);
    files.segments.sort_by_key(|segment| segment.first_version);
    files.closures.extend(edit.closures);
    Ok(())
}

/// The first manifest of a new branch. It shares the source's files, and hides what they hold from after the commit.
pub fn fork(source: &Manifest, at: Option<(CommitId, Timestamp)>) -> Manifest {
    let mut manifest = Manifest { next_frame: 0, number: 0, epoch: 0, answers: Default::default(), ..source.clone() };
    manifest.tables.retain(|table, _| ![POSITIONS.id, LEASES.id].contains(&TableId(*table)));
    let Some((CommitId(commit), Timestamp(time))) = at else { return manifest };
    (manifest.commit, manifest.last_write, manifest.time) = (commit, commit, time);
    manifest.indexed = manifest.indexed.min(commit);
    for files in manifest.tables.values_mut() {
        // How far a derived table had come by then is not kept, so it starts again.
        files.progress = files.progress.filter(|_| files.last_commit <= commit);
        files.last_commit = files.last_commit.min(commit);
        files.segments.retain(|segment| written(segment).0 <= time);
        for segment in &mut files.segments {
            if written(segment).1 > time {
                segment.ceiling = Some(segment.ceiling.map_or(time, |ceiling| ceiling.min(time)));
            }
            segment.sides.retain(|_, side| side.since <= Some(time));
            segment.ended_by = segment.ended_by.filter(|ended_by| *ended_by <= time);
        }
        let own = files.segments.iter_mut().flat_map(|segment| &mut segment.closures);
        own.chain(&mut files.closures).for_each(|closures| closures.through = closures.through.min(time));
    }
    manifest
}

/// When a listed segment's first and last versions were written.
fn written(segment: &Segment) -> (i64, i64) {
    let (bounds, stamped) = (segment.bounds.unwrap_or_default(), segment.stamp.as_ref().map(|stamp| stamp.time));
    (stamped.or(bounds.first_written).unwrap_or(i64::MIN), stamped.or(bounds.last_written).unwrap_or(i64::MAX))
}
