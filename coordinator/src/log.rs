//! The Raft log, the vote and the latest snapshot: held in memory, and made durable by the same WAL as a branch's.
//!
//! Each commit is followed by a record that says so. A damaged last frame, which looks torn, therefore never holds
//! an acknowledged entry.

use std::collections::BTreeMap;
use std::fmt::Debug;
use std::ops::RangeBounds;
use std::sync::Arc;

use openraft::storage::{LogFlushed, RaftLogStorage};
use openraft::{Entry, LogId, LogState, RaftLogReader, Vote};
use parking_lot::Mutex;
use prost::Message;
use quire_model::{Error, Result, error, refuse};
use quire_proto::{RaftEntry, RaftLogId, RaftRecord, RaftSnapshot, RaftVote};
use quire_store::disk::Disk;
use quire_store::wal::Wal;

use crate::raft_types::{Stored, Types, entry, fault, log_id, stored_entry, stored_id, stored_vote, vote};

const FOLDER: &str = "log";
const FILE_BYTES: usize = 4 << 20;
/// Room for the framing of an entry, and for the record of its commit.
const SLACK_BYTES: usize = 512;

#[derive(Clone)]
pub struct Log(Arc<Mutex<Durable>>);

struct Durable {
    wal: Wal,
    broken: Option<Error>,
    contents: Contents,
}

#[derive(Default)]
struct Contents {
    raft_id: Option<u64>,
    vote: Option<RaftVote>,
    entries: BTreeMap<u64, RaftEntry>,
    committed: Option<RaftLogId>,
    purged: Option<RaftLogId>,
    snapshot: Option<RaftSnapshot>,
}

impl Contents {
    fn apply(&mut self, record: RaftRecord) {
        if record.checkpoint {
            *self = Self::default();
        }
        (self.raft_id, self.vote) = (record.raft_id.or(self.raft_id), record.vote.or(self.vote));
        record.truncate_from.into_iter().for_each(|index| drop(self.entries.split_off(&index)));
        self.entries.extend(record.entries.into_iter().map(|entry| (entry.id.unwrap_or_default().index, entry)));
        self.committed = record.committed.or(self.committed);
        if let Some(purged) = record.purged {
            (self.entries, self.purged) = (self.entries.split_off(&(purged.index + 1)), Some(purged));
        }
        self.snapshot = record.snapshot.or(self.snapshot.take());
    }

    /// The index of the last entry that the snapshot covers.
    fn covered(&self) -> Option<u64> {
        Some(self.snapshot.as_ref()?.last_applied?.index)
    }

    fn checkpoint(&self) -> RaftRecord {
        let Self { raft_id, vote, committed, purged, .. } = *self;
        let (entries, snapshot) = (self.entries.values().cloned().collect(), self.snapshot.clone());
        RaftRecord { checkpoint: true, raft_id, vote, truncate_from: None, entries, committed, purged, snapshot }
    }
}

impl Durable {
    fn write(&mut self, record: &RaftRecord) -> Result<()> {
        self.broken.clone().map_or(Ok(()), Err)?;
        self.wal.make_room(record.encoded_len())?;
        self.wal.append(&record.encode_to_vec()).inspect_err(|cause| self.broken = Some(cause.clone()))
    }

    /// Writes the whole state, and removes the files that held its history.
    fn checkpoint(&mut self) -> Result<()> {
        let (frame, record) = (self.wal.next_frame(), self.contents.checkpoint());
        self.wal.make_room(record.encoded_len() + SLACK_BYTES)?;
        self.write(&record)?;
        self.write(&RaftRecord::default())?;
        self.wal.trim(frame)
    }
}

impl Log {
    pub fn recover(disk: Arc<dyn Disk>) -> Result<Self> {
        let name = disk.name(FOLDER);
        let (wal, frames) = Wal::recover(disk, FOLDER.into(), None, FILE_BYTES)?;
        let (mut contents, mut is_whole) = (Contents::default(), wal.next_frame() == frames.len() as u64);
        for frame in frames {
            let record = RaftRecord::decode(frame).map_err(|cause| error!(Damaged, "{name} is damaged: {cause}"))?;
            is_whole |= record.checkpoint;
            contents.apply(record);
        }
        if !is_whole {
            refuse!(Damaged, "{name} is damaged: its first file is missing");
        }
        let mut durable = Durable { wal, broken: None, contents };
        if durable.contents.raft_id.is_none() {
            let record = RaftRecord { raft_id: Some(rand::random_range(1..u64::MAX)), ..RaftRecord::default() };
            durable.write(&record)?;
            durable.contents.apply(record);
        }
        Ok(Self(Arc::new(Mutex::new(durable))))
    }

    pub fn raft_id(&self) -> u64 {
        self.0.lock().contents.raft_id.unwrap_or_default()
    }

    pub fn last_index(&self) -> Option<u64> {
        self.0.lock().contents.entries.last_key_value().map(|(index, _)| *index)
    }

    pub fn is_empty(&self) -> bool {
        let contents = &self.0.lock().contents;
        contents.entries.is_empty() && contents.purged.is_none()
    }

    async fn on_disk(&self, work: impl FnOnce(&mut Durable) -> Result<()> + Send + 'static) -> Result<()> {
        let durable = self.0.clone();
        quire_model::threads::blocking(move || work(&mut durable.lock())).await
    }

    /// Finds a full disk before Raft does, since to Raft a failed append is the end.
    pub async fn make_room(&self, command_bytes: usize) -> Result<()> {
        self.on_disk(move |durable| durable.wal.make_room(command_bytes + SLACK_BYTES)).await
    }

    async fn record(&self, record: RaftRecord) -> Stored<()> {
        self.on_disk(|durable| durable.write(&record).map(|()| durable.contents.apply(record))).await.map_err(fault)
    }

    pub fn snapshot(&self) -> Option<RaftSnapshot> {
        self.0.lock().contents.snapshot.clone()
    }

    /// A snapshot of this node's own log becomes durable when the entries that it replaces are purged.
    pub fn keep_built(&self, snapshot: RaftSnapshot) {
        let contents = &mut self.0.lock().contents;
        // A later one may have been received while this one was built.
        if snapshot.last_applied.map(|last| last.index) >= contents.covered() {
            contents.snapshot = Some(snapshot);
        }
    }

    /// One record holds the snapshot, and purges the entries that it replaces.
    pub async fn keep_received(&self, snapshot: RaftSnapshot) -> Stored<()> {
        let purged = snapshot.last_applied;
        self.record(RaftRecord { purged, snapshot: Some(snapshot), ..RaftRecord::default() }).await
    }
}

impl RaftLogReader<Types> for Log {
    async fn try_get_log_entries<R: RangeBounds<u64> + Clone + Debug + Send>(
        &mut self,
        range: R,
    ) -> Stored<Vec<Entry<Types>>> {
        Ok(self.0.lock().contents.entries.range(range).map(|(_, stored)| entry(stored.clone())).collect())
    }
}

impl RaftLogStorage<Types> for Log {
    type LogReader = Self;

    async fn get_log_state(&mut self) -> Stored<LogState<Types>> {
        let contents = &self.0.lock().contents;
        let last = contents.entries.values().next_back().map_or(contents.purged, |entry| entry.id);
        Ok(LogState { last_purged_log_id: contents.purged.map(log_id), last_log_id: last.map(log_id) })
    }

    async fn get_log_reader(&mut self) -> Self {
        self.clone()
    }

    async fn save_vote(&mut self, vote: &Vote<u64>) -> Stored<()> {
        self.record(RaftRecord { vote: Some(stored_vote(*vote)), ..RaftRecord::default() }).await
    }

    async fn read_vote(&mut self) -> Stored<Option<Vote<u64>>> {
        Ok(self.0.lock().contents.vote.map(vote))
    }

    async fn save_committed(&mut self, committed: Option<LogId<u64>>) -> Stored<()> {
        self.record(RaftRecord { committed: committed.map(stored_id), ..RaftRecord::default() }).await
    }

    async fn read_committed(&mut self) -> Stored<Option<LogId<u64>>> {
        Ok(self.0.lock().contents.committed.map(log_id))
    }

    async fn append<I: IntoIterator<Item = Entry<Types>> + Send>(
        &mut self,
        entries: I,
        flushed: LogFlushed<Types>,
    ) -> Stored<()> {
        let entries = entries.into_iter().map(stored_entry).collect();
        self.record(RaftRecord { entries, ..RaftRecord::default() }).await?;
        flushed.log_io_completed(Ok(()));
        Ok(())
    }

    async fn truncate(&mut self, from: LogId<u64>) -> Stored<()> {
        self.record(RaftRecord { truncate_from: Some(from.index), ..RaftRecord::default() }).await
    }

    async fn purge(&mut self, through: LogId<u64>) -> Stored<()> {
        let purge = move |durable: &mut Durable| {
            durable.contents.apply(RaftRecord { purged: Some(stored_id(through)), ..RaftRecord::default() });
            // Raft purges for a received snapshot without waiting until that is kept. So the disk keeps its entries.
            // It gives the log no other work until then, so no checkpoint or later entry can come between.
            if durable.contents.covered() < Some(through.index) {
                return Ok(());
            }
            // Without the checkpoint the disk still has the entries, so a lack of space need not stop the node.
            durable.checkpoint().or_else(|cause| {
                tracing::warn!(%cause, "the Raft log stays untrimmed");
                durable.broken.clone().map_or(Ok(()), Err)
            })
        };
        self.on_disk(purge).await.map_err(fault)
    }
}
