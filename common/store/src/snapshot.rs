//! A snapshot is a manifest plus a tail: one branch as of one commit. It never changes once it is shared.

use std::collections::HashMap;
use std::sync::Arc;

use quire_model::{CommitId, Epoch, Result, TableId, Timestamp, error, ipc};
use quire_proto::{Change, Commit, File, Manifest, Stamp};

use crate::closures::{Closure, ClosureList};
use crate::{Files, Part, TableReader};

/// This many small pieces of the tail are joined into one, so that there are always few of them.
const JOINED: usize = 16;
/// A part of the tail with more rows or bytes is not copied again.
const SMALL_ROWS: usize = 4096;
const SMALL_BYTES: usize = 1 << 20;

#[derive(Clone, Default)]
pub struct Snapshot {
    pub epoch: Epoch,
    /// The last commit that it holds, and the last that its manifest covers.
    pub head: CommitId,
    pub flushed: CommitId,
    /// Every commit that it holds is at or before this time, and every other is after it.
    pub now: Timestamp,
    manifest_path: Arc<str>,
    tables: Arc<HashMap<TableId, Arc<TableSnapshot>>>,
}

#[derive(Clone, Default)]
pub struct TableSnapshot {
    flushed: Arc<[Arc<Part>]>,
    closure_files: Arc<[File]>,
    tail: Vec<Arc<Part>>,
    tail_closures: Vec<Arc<ClosureList>>,
}

impl Snapshot {
    pub(crate) fn of(epoch: Epoch, manifest: &Manifest) -> Result<Self> {
        let tables = manifest.tables.iter().map(|(id, files)| {
            let flushed =
                files.segments.iter().map(|segment| Part::of_segment(segment).map(Arc::new)).collect::<Result<_>>()?;
            let table =
                TableSnapshot { flushed, closure_files: files.closures.as_slice().into(), ..Default::default() };
            Ok((TableId(*id), Arc::new(table)))
        });
        let (head, tables) = (CommitId(manifest.commit), Arc::new(tables.collect::<Result<_>>()?));
        Ok(Self {
            epoch,
            head,
            flushed: head,
            now: Timestamp(manifest.time),
            manifest_path: manifest.path.as_str().into(),
            tables,
        })
    }

    /// Adds a commit to the tail, unless it holds it already.
    pub(crate) fn apply(&mut self, commit: Commit) -> Result<()> {
        let stamp = Arc::new(commit.stamp.ok_or_else(|| error!(Damaged, "a commit has no stamp"))?);
        if CommitId(stamp.commit) > self.head {
            for change in &commit.changes {
                let table = Arc::make_mut(&mut self.tables).entry(TableId(change.table)).or_default();
                Arc::make_mut(table).apply(change, &stamp)?;
            }
            self.head = CommitId(stamp.commit);
        }
        Ok(())
    }

    pub fn table(&self, id: TableId) -> Arc<TableSnapshot> {
        self.tables.get(&id).cloned().unwrap_or_default()
    }

    /// The path of every file that it refers to. No statement can read a table that no longer exists.
    pub fn paths(&self, exists: impl Fn(TableId) -> bool) -> impl Iterator<Item = &str> {
        let tables = self.tables.iter().filter(move |(id, _)| exists(**id));
        let files =
            tables.flat_map(|(_, table)| table.parts().flat_map(|part| part.files()).chain(table.closure_files.iter()));
        files.map(|file| file.path.as_str()).chain([self.manifest_path.as_ref()])
    }
}

impl TableSnapshot {
    fn apply(&mut self, change: &Change, stamp: &Arc<Stamp>) -> Result<()> {
        self.tail.extend(Part::of_change(change, stamp)?.into_iter().map(Arc::new));
        let is_small = |part: &Part| {
            (part.row_count as usize) < SMALL_ROWS
                && part.tail_rows().is_some_and(|rows| ipc::weight(rows) < SMALL_BYTES)
        };
        while let Some(start) = crowd(&self.tail, |part| part.row_count as usize)
            && self.tail[start..].iter().all(|part| part.joins(&self.tail[start]) && is_small(part))
        {
            let (rows, versions) = Part::joined(&self.tail[start..])?;
            let joined = Part::in_memory(ipc::compacted(&rows)?, self.tail[start].key_fields.clone(), versions)?;
            self.tail.splice(start.., [Arc::new(joined)]);
        }
        if !change.closures.is_empty() {
            let closures = change.closures.iter().map(|closure| Closure::new(closure, stamp)).collect::<Result<_>>()?;
            self.tail_closures.push(Arc::new(ClosureList::new(closures)));
        }
        while let Some(start) = crowd(&self.tail_closures, |list| list.closures.len()) {
            let closures = self.tail_closures.drain(start..).flat_map(|list| list.closures.clone()).collect();
            self.tail_closures.push(Arc::new(ClosureList::new(closures)));
        }
        Ok(())
    }

    pub fn parts(&self) -> impl Iterator<Item = &Arc<Part>> {
        self.flushed.iter().chain(&self.tail)
    }

    pub async fn open(&self, files: &Files) -> Result<TableReader> {
        let mut closures = Vec::with_capacity(self.closure_files.len() + self.tail_closures.len());
        for file in self.closure_files.iter() {
            closures.push(ClosureList::of_file(files, file).await?);
        }
        closures.extend(self.tail_closures.iter().cloned());
        Ok(TableReader { files: files.clone(), parts: self.parts().cloned().collect(), closures: closures.into() })
    }
}

/// Where the last [`JOINED`] pieces start, if joining them would about double the largest. So each item is copied
/// only a logarithmic number of times.
fn crowd<T>(pieces: &[Arc<T>], size: impl Fn(&T) -> usize) -> Option<usize> {
    let start = pieces.len().checked_sub(JOINED)?;
    let sizes = pieces[start..].iter().map(|piece| size(piece));
    (sizes.clone().sum::<usize>() >= 2 * sizes.max()?).then_some(start)
}
