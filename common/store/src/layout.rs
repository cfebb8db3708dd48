//! How objects are named: `branches/<branch>/<epoch>-<random>.<kind>`.

use quire_model::{BranchId, Epoch};
use quire_proto::{File, Manifest, Segment, segment};

pub const BRANCHES: &str = "branches";

pub fn new_path(branch: BranchId, epoch: Epoch, kind: &str) -> String {
    path(branch, epoch, rand::random(), kind)
}

pub(crate) fn path(branch: BranchId, epoch: Epoch, number: u128, kind: &str) -> String {
    format!("{BRANCHES}/{branch}/{epoch}-{number:032x}.{kind}")
}

/// Who wrote the object, if the path is one of ours.
pub fn origin(path: &str) -> Option<(BranchId, Epoch)> {
    let (branch, name) = path.strip_prefix(BRANCHES)?.strip_prefix('/')?.split_once('/')?;
    Some((BranchId(branch.parse().ok()?), Epoch(name.split_once('-')?.0.parse().ok()?)))
}

/// The numbers that make up the last part of a path, between hyphens and before this ending.
pub fn numbers_in<const N: usize>(path: &str, ending: &str) -> Option<[u64; N]> {
    let numbers = path.rsplit_once('/')?.1.strip_suffix(ending)?.split('-').map(|number| number.parse().ok());
    numbers.collect::<Option<Vec<_>>>()?.try_into().ok()
}

/// All that a manifest lists.
pub fn files_in(manifest: &Manifest) -> impl Iterator<Item = &File> {
    manifest.tables.values().flat_map(|table| {
        table.segments.iter().flat_map(files_of).chain(table.closures.iter().flat_map(|closures| &closures.file))
    })
}

/// A segment's rows, and then its side files.
pub fn files_of(segment: &Segment) -> impl Iterator<Item = &File> {
    written_files_of(segment).chain(segment.sides.values().flat_map(|side| &side.files))
}

/// Those that come of writing the table. The indexer adds the others to any segment, shared or not.
pub fn written_files_of(segment: &Segment) -> impl Iterator<Item = &File> {
    let versions = match &segment.versions {
        Some(segment::Versions::VersionFile(file)) => Some(file),
        _ => None,
    };
    let indexes = segment.indexes.iter().flat_map(|index| &index.file);
    segment.rows.iter().chain(indexes).chain(versions).chain(segment.closures.iter().flat_map(|own| &own.file))
}

/// Empty if there is no file, which only a damaged message can say.
pub(crate) fn path_of(file: &Option<File>) -> &str {
    file.as_ref().map_or("", |file| &file.path)
}
