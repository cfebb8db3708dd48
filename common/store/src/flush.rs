//! Turns commits into segments, closure files and a new manifest.

use std::collections::BTreeMap;
use std::sync::Arc;

use quire_model::envelope::Format;
use quire_model::{Result, Table, TableId, error, ipc};
use quire_proto::{ClosureFile, Commit, File, Manifest, Segment, TableFiles};
use roaring::RoaringTreemap;

use crate::segment_writer::SegmentWriter;
use crate::{Files, Part, Sizes, Staging, bitmaps, closures};

const FORMAT: Format = Format { magic: *b"QMAN", version: 1 };
/// Parts joined at a time, which bounds how long a flush keeps a thread.
const JOINED: usize = 512;

pub async fn read_manifest(files: &Files, file: &File) -> Result<Manifest> {
    FORMAT.decode(&files.read_whole(file).await?, &file.path)
}

/// Writes what the commits add to `manifest`, leaving out tables that no longer exist. The caller publishes it.
pub async fn flush(
    mut manifest: Manifest,
    commits: impl Iterator<Item = Result<Commit>>,
    definition: impl Fn(TableId) -> Option<Arc<Table>>,
    sizes: Sizes,
    staging: &mut Staging,
) -> Result<(Manifest, File)> {
    manifest.tables.retain(|id, _| definition(TableId(*id)).is_some());
    let mut tables: BTreeMap<u64, TableFlush> = BTreeMap::new();
    for commit in commits {
        let commit = commit?;
        let stamp = Arc::new(commit.stamp.ok_or_else(|| error!(Damaged, "a commit has no stamp"))?);
        (manifest.commit, manifest.time) = (stamp.commit, stamp.time);
        for change in commit.changes {
            let Some(defined) = definition(TableId(change.table)) else { continue };
            let files = manifest.tables.entry(change.table).or_default();
            let table = tables.entry(change.table).or_insert_with(|| TableFlush::new(&defined, sizes));
            let mut staged = change.staged.iter();
            for part in Part::of_change(&change, &stamp)? {
                match staged.next() {
                    Some(segment) => {
                        let (versions, stamp) = (bitmaps::encode(part.versions), Some(stamp.as_ref().clone()));
                        files.segments.push(Segment { versions, stamp, ..segment.clone() });
                    }
                    None => table.push(part, sizes, staging).await?,
                }
            }
            files.serials.extend(change.serials);
            for closure in change.closures {
                table.closures.closures.push(quire_proto::Closure { stamp: Some(stamp.as_ref().clone()), ..closure });
            }
        }
    }
    for (id, table) in tables {
        table.finish(manifest.tables.entry(id).or_default(), sizes, staging).await?;
    }
    manifest.path = staging.new_path("manifest");
    let file = staging.put_at(manifest.path.clone(), FORMAT.encode(&manifest).into()).await?;
    Ok((manifest, file))
}

struct TableFlush {
    waiting: Vec<Arc<Part>>,
    writer: SegmentWriter,
    versions: RoaringTreemap,
    closures: ClosureFile,
}

impl TableFlush {
    fn new(table: &Table, sizes: Sizes) -> Self {
        let (waiting, versions, closures) = Default::default();
        Self { writer: SegmentWriter::new(table.unique_sets(), sizes), waiting, versions, closures }
    }

    async fn push(&mut self, part: Part, sizes: Sizes, staging: &mut Staging) -> Result<()> {
        if self.waiting.len() >= JOINED || self.waiting.last().is_some_and(|last| !last.joins(&part)) {
            self.write_waiting(sizes, staging).await?;
        }
        self.waiting.push(Arc::new(part));
        Ok(())
    }

    async fn write_waiting(&mut self, sizes: Sizes, staging: &mut Staging) -> Result<()> {
        if self.waiting.is_empty() {
            return Ok(());
        }
        let (rows, versions) = Part::joined(&std::mem::take(&mut self.waiting))?;
        self.versions |= versions;
        for rows in ipc::split(rows, sizes.group_bytes) {
            self.writer.write(rows, staging).await?;
        }
        tokio::task::yield_now().await;
        Ok(())
    }

    async fn finish(mut self, files: &mut TableFiles, sizes: Sizes, staging: &mut Staging) -> Result<()> {
        self.write_waiting(sizes, staging).await?;
        let mut versions = self.versions.into_iter();
        for segment in self.writer.finish(staging).await? {
            let versions = bitmaps::encode(versions.by_ref().take(segment.row_count as usize).collect());
            files.segments.push(Segment { versions, ..segment });
        }
        if !self.closures.closures.is_empty() {
            files.closures.push(staging.put("closures", closures::FORMAT.encode(&self.closures).into()).await?);
        }
        Ok(())
    }
}
