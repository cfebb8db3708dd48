//! Turns commits into segments and closure files.

use std::collections::BTreeMap;
use std::sync::Arc;

use quire_model::internal::COMMITS;
use quire_model::{Result, Table, TableId, error};
use quire_proto::{Commit, Manifest, Segment, TableFiles};
use roaring::RoaringTreemap;

use crate::closures::Gathering;
use crate::commit_log::{CommitLog, Record};
use crate::part::stamp_of;
use crate::segment_writer::SegmentWriter;
use crate::{Part, Sizes, Staging, answers, versions};

/// Parts joined at a time, which bounds how long a flush keeps a thread.
const JOINED: usize = 512;

/// Writes the files that the commits add, and lists them in `manifest`. A table with no definition is left out.
pub async fn flush(
    manifest: &mut Manifest,
    commits: impl Iterator<Item = Result<Commit>>,
    definition: impl Fn(TableId) -> Option<Arc<Table>>,
    sizes: Sizes,
    staging: &mut Staging,
) -> Result<()> {
    let (mut tables, mut log) = (BTreeMap::new(), CommitLog::default());
    for commit in commits {
        let commit = commit?;
        answers::note(&mut manifest.answers, &commit);
        let Commit { stamp, changes, count, idempotency_key, .. } = commit;
        let stamp = Arc::new(stamp.ok_or_else(|| error!(Damaged, "a commit has no stamp"))?);
        (manifest.commit, manifest.time) = (stamp.commit, stamp.time);
        for change in changes {
            let Some(defined) = definition(TableId(change.table)) else { continue };
            let (files, stamp) = (manifest.tables.entry(change.table).or_default(), stamp_of(&change, &stamp));
            let table = tables.entry(change.table).or_insert_with(|| TableFlush::new(&defined, sizes));
            for part in Part::of_change(&change, &stamp, &staging.files.pins)? {
                let Some(staged) = part.segment() else {
                    table.push(part, staging).await?;
                    continue;
                };
                let mut segment = Segment { stamp: Some(stamp.as_ref().clone()), ..staged.clone() };
                versions::attach(&mut segment, part.versions.set.clone(), staging).await?;
                files.segments.push(segment);
            }
            files.serials.extend(change.serials);
            (files.last_commit, files.progress) = (stamp.commit, change.progress.or(files.progress));
            change.closures.iter().try_for_each(|closure| table.closures.add(closure, &stamp))?;
        }
        if stamp.provenance.is_some() {
            manifest.last_write = stamp.commit;
            log.push(Record { stamp, count, idempotency_key });
        }
    }
    if log.len > 0 {
        let ((rows, versions), mut table) = (log.rows()?, TableFlush::new(&COMMITS, sizes));
        table.writer.write(rows, staging).await?;
        tables.insert(COMMITS.id.0, TableFlush { versions, ..table });
    }
    for (id, table) in tables {
        table.finish(manifest.tables.entry(id).or_default(), staging).await?;
    }
    Ok(())
}

struct TableFlush {
    waiting: Vec<Arc<Part>>,
    writer: SegmentWriter,
    versions: RoaringTreemap,
    closures: Gathering,
}

impl TableFlush {
    fn new(table: &Table, sizes: Sizes) -> Self {
        let (waiting, versions, closures) = Default::default();
        Self { writer: SegmentWriter::new(table, sizes), waiting, versions, closures }
    }

    async fn push(&mut self, part: Part, staging: &mut Staging) -> Result<()> {
        if self.waiting.len() >= JOINED || self.waiting.last().is_some_and(|last| !last.joins(&part)) {
            self.write_waiting(staging).await?;
        }
        self.waiting.push(Arc::new(part));
        Ok(())
    }

    async fn write_waiting(&mut self, staging: &mut Staging) -> Result<()> {
        if !self.waiting.is_empty() {
            let (rows, versions) = Part::joined(&std::mem::take(&mut self.waiting))?;
            self.versions |= versions;
            self.writer.write(rows, staging).await?;
        }
        Ok(())
    }

    async fn finish(mut self, files: &mut TableFiles, staging: &mut Staging) -> Result<()> {
        self.write_waiting(staging).await?;
        let segments = self.writer.finish_with(self.versions, staging).await?;
        files.segments.extend(segments.into_iter().map(|(segment, _)| segment));
        files.closures.extend(self.closures.finish().store(staging).await?);
        Ok(())
    }
}
