//! A snapshot is a manifest plus a tail: one branch as of one commit. It never changes once it is shared.

use std::collections::{BTreeMap, HashMap};
use std::sync::Arc;

use arrow::array::{AsArray, Int64Array};
use arrow::datatypes::TimestampMicrosecondType;
use futures::TryStreamExt;
use quire_index::Keys;
use quire_model::internal::COMMITS;
use quire_model::{CommitId, Epoch, Result, SystemField, TableId, Timestamp, VersionId, Window, error, ipc};
use quire_proto::{Change, Closures, Commit, Manifest, Progress, Stamp};

use crate::closures::{ClosureList, Gathering};
use crate::commit_log::{CommitLog, Record};
use crate::part::stamp_of;
use crate::pins::Pin;
use crate::{Files, Part, Pins, TableReader, layout};

/// This many small pieces of the tail are joined into one, so that there are always few of them.
const JOINED: usize = 16;
/// A part of the tail with more rows or bytes is not copied again.
const SMALL_ROWS: usize = 4096;
const SMALL_BYTES: usize = 1 << 20;

pub(crate) type Tables = Arc<HashMap<TableId, Arc<TableSnapshot>>>;

#[derive(Clone, Default)]
pub struct Snapshot {
    pub epoch: Epoch,
    /// The last commit that it holds, and the last of them that is durable.
    pub head: CommitId,
    pub durable: CommitId,
    /// Every commit that it holds is at or before this time, and every other is after it.
    pub now: Timestamp,
    /// No crash can change what it says of this time or an earlier one.
    pub settled: Timestamp,
    pub manifest: Arc<Manifest>,
    _manifest_pin: Option<Arc<Pin>>,
    tables: Tables,
    commits: CommitLog,
    /// Whether a transaction has laid its own writes over it.
    has_pending: bool,
}

#[derive(Clone, Default)]
pub struct TableSnapshot {
    flushed: Arc<[Arc<Part>]>,
    closure_files: Arc<[(Closures, Arc<Pin>)]>,
    tail: Vec<Arc<Part>>,
    tail_closures: Vec<Arc<ClosureList>>,
    pending_rows: u64,
    /// No later commit has changed it.
    pub last_commit: CommitId,
    /// For a topic.
    pub last_offset: u64,
    /// For a derived table.
    pub progress: Option<Progress>,
}

impl Snapshot {
    /// The manifest's state. The tail is kept if the manifest only lists the same commits in other files.
    pub(crate) fn with_manifest(&self, epoch: Epoch, manifest: Manifest, pins: &Pins) -> Result<Self> {
        let mut next = match (epoch, manifest.commit) == (self.epoch, self.manifest.commit) {
            true => self.clone(),
            false => Self { epoch, head: CommitId(manifest.commit), ..Self::default() },
        };
        for (id, files) in &manifest.tables {
            let table = next.table_mut(*id);
            let flushed = files.segments.iter().map(|segment| Part::of_segment(segment, pins).map(Arc::new));
            table.flushed = flushed.collect::<Result<_>>()?;
            if table.last_commit.0 <= files.last_commit {
                (table.last_commit, table.progress) = (CommitId(files.last_commit), files.progress);
            }
            table.note_offset(&files.serials);
            table.closure_files = files
                .closures
                .iter()
                .map(|closures| (closures.clone(), pins.pin(layout::path_of(&closures.file))))
                .collect();
        }
        (next._manifest_pin, next.manifest) = (Some(pins.pin(&manifest.path)), Arc::new(manifest));
        Ok(next)
    }

    fn table_mut(&mut self, id: u64) -> &mut TableSnapshot {
        Arc::make_mut(Arc::make_mut(&mut self.tables).entry(TableId(id)).or_default())
    }

    /// Adds a commit to the tail, unless it holds it already.
    pub(crate) fn apply(&mut self, commit: Commit, pins: &Pins) -> Result<()> {
        let stamp = Arc::new(commit.stamp.ok_or_else(|| error!(Damaged, "a commit has no stamp"))?);
        if CommitId(stamp.commit) > self.head {
            for change in &commit.changes {
                self.table_mut(change.table).apply(change, &stamp_of(change, &stamp), pins)?;
            }
            self.head = CommitId(stamp.commit);
            if stamp.provenance.is_some() {
                self.commits.push(Record { stamp, count: commit.count, idempotency_key: commit.idempotency_key });
            }
        }
        Ok(())
    }

    /// Lays a transaction's own change over it, as if that were committed just after its "now".
    pub fn lay_over(&mut self, change: &Change, files: &Files) -> Result<()> {
        let stamp = Arc::new(Stamp {
            commit: 0,
            time: self.now.next().0,
            provenance: change.provenance.clone(),
            valid_to: None,
        });
        self.has_pending = true;
        let table = self.table_mut(change.table);
        table.pending_rows += change.row_count;
        table.apply(change, &stamp, &files.pins)
    }

    /// An empty branch at the same time, to lay changes over and read them alone.
    pub fn emptied(&self) -> Self {
        Self { now: self.now, ..Self::default() }
    }

    /// The instant at which it shows the latest state, a transaction's own writes included.
    pub fn present(&self) -> Timestamp {
        if self.has_pending { self.now.next() } else { self.now }
    }

    /// Its last commit that `system.commits` lists, if it has any.
    pub fn last_write(&self) -> Option<CommitId> {
        self.commits.last().or(Some(CommitId(self.manifest.last_write))).filter(|commit| commit.0 > 0)
    }

    /// Lets go of the tables that no statement can name any more, and so of their files.
    pub(crate) fn forget(&mut self, is_dropped: impl Fn(TableId) -> bool) {
        if self.tables.keys().any(|id| is_dropped(*id)) {
            Arc::make_mut(&mut self.tables).retain(|id, _| !is_dropped(*id));
        }
    }

    pub fn table(&self, id: TableId) -> Arc<TableSnapshot> {
        self.tables.get(&id).cloned().unwrap_or_default()
    }

    pub async fn open(&self, id: TableId, files: &Files) -> Result<TableReader> {
        let mut reader = self.table(id).open(&self.tables, files).await?;
        if id == COMMITS.id && self.commits.len > 0 {
            let (rows, versions) = self.commits.rows()?;
            let latest = Arc::new(Part::in_memory(rows, COMMITS.key.clone(), versions)?);
            reader.parts = reader.parts.iter().cloned().chain([latest]).collect();
        }
        Ok(TableReader { pending: self.has_pending.then(|| self.present()), ..reader })
    }

    /// The table as the manifest has it, with none of the tail.
    pub(crate) async fn open_flushed(&self, id: TableId, files: &Files) -> Result<TableReader> {
        let table = self.table(id);
        let (parts, closures, siblings) =
            (table.flushed.clone(), table.flushed_closures(files).await?.into(), self.tables.clone());
        Ok(TableReader { files: files.clone(), parts, closures, pending: None, permit: None, siblings: Some(siblings) })
    }

    /// `None` if the branch has no such commit.
    pub async fn time_of(&self, commit: CommitId, files: &Files) -> Result<Option<Timestamp>> {
        if commit.0 > self.manifest.commit {
            return Ok(self.commits.time_of(commit));
        }
        let key = Keys::of(&[Arc::new(Int64Array::from(vec![commit.0 as i64]))])?;
        let flushed = self.open_flushed(COMMITS.id, files).await?;
        let found = flushed.find(&COMMITS.fields[..1], &key.sorted(), Window::ALL).await?.pop();
        let Some(found) = found else { return Ok(None) };
        let row = found.read(COMMITS.fields[1..2].into()).await?.try_next().await?;
        Ok(row.map(|row| Timestamp(row.column(0).as_primitive::<TimestampMicrosecondType>().value(0))))
    }
}

impl TableSnapshot {
    pub(crate) async fn open(&self, siblings: &Tables, files: &Files) -> Result<TableReader> {
        let parts = if self.tail.is_empty() { self.flushed.clone() } else { self.parts().cloned().collect() };
        let closures = self.flushed_closures(files).await?.into_iter().chain(self.tail_closures.iter().cloned());
        let (files, siblings) = (files.clone(), Some(siblings.clone()));
        Ok(TableReader { files, parts, closures: closures.collect(), pending: None, permit: None, siblings })
    }

    fn apply(&mut self, change: &Change, stamp: &Arc<Stamp>, pins: &Pins) -> Result<()> {
        self.last_commit = self.last_commit.max(CommitId(stamp.commit));
        self.note_offset(&change.serials);
        self.progress = change.progress.or(self.progress);
        self.tail.extend(Part::of_change(change, stamp, pins)?.into_iter().map(Arc::new));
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
            let mut closures = Gathering::default();
            change.closures.iter().try_for_each(|closure| closures.add(closure, stamp))?;
            self.tail_closures.push(Arc::new(closures.finish()));
        }
        while let Some(start) = crowd(&self.tail_closures, ClosureList::len) {
            let mut closures = Gathering::default();
            self.tail_closures.drain(start..).for_each(|list| closures.take(&list, None));
            self.tail_closures.push(Arc::new(closures.finish()));
        }
        Ok(())
    }

    fn note_offset(&mut self, serials: &BTreeMap<u32, i64>) {
        let last = serials.get(&SystemField::Version.id().0);
        self.last_offset = self.last_offset.max(last.map_or(0, |last| *last as u64));
    }

    pub fn parts(&self) -> impl Iterator<Item = &Arc<Part>> {
        self.flushed.iter().chain(&self.tail)
    }

    /// Whether a large write has left segments that no manifest lists yet.
    pub fn has_staged(&self) -> bool {
        self.tail.iter().any(|part| part.segment().is_some())
    }

    /// The id that the next row of the transaction has until its commit.
    pub fn next_provisional(&self) -> u64 {
        VersionId::PROVISIONAL + self.pending_rows
    }

    async fn flushed_closures(&self, files: &Files) -> Result<Vec<Arc<ClosureList>>> {
        let each = self.closure_files.iter().map(|(closures, _)| ClosureList::of_file(files, closures));
        futures::future::try_join_all(Vec::from_iter(each)).await
    }
}

/// Where the last [`JOINED`] pieces start, if joining them would about double the largest. So each item is copied
/// only a logarithmic number of times.
fn crowd<T>(pieces: &[Arc<T>], size: impl Fn(&T) -> usize) -> Option<usize> {
    let start = pieces.len().checked_sub(JOINED)?;
    let sizes = pieces[start..].iter().map(|piece| size(piece));
    (sizes.clone().sum::<usize>() >= 2 * sizes.max()?).then_some(start)
}
