//! What a branch's log thread, its flusher and its readers share: the manifest, and the commits after it.

use std::collections::{BTreeMap, HashMap, VecDeque};
use std::sync::Arc;

use bytes::Bytes;
use quire_model::memory::Claim;
use quire_model::{CommitId, Epoch, Error, Result, Timestamp};
use quire_proto::{Answers, HeadReply, HeadRequest, Manifest};
use tokio::time::Instant;

use crate::Context;

/// A commit as it lies in the WAL.
#[derive(Clone)]
pub struct Logged {
    pub id: CommitId,
    pub time: Timestamp,
    pub encoded: Bytes,
    pub added: Instant,
    /// False for a mark.
    pub has_changes: bool,
}

/// The last commit that is synced.
#[derive(Clone, Copy)]
pub struct Durable {
    pub commit: CommitId,
    pub time: Timestamp,
    /// The frame after its own.
    pub next_frame: u64,
    /// How many commits the epoch has made up to it.
    pub count: u64,
}

pub struct Tail {
    epoch: Epoch,
    pub manifest: Arc<Manifest>,
    commits: VecDeque<Logged>,
    /// Of the commits.
    pub memory: Claim,
    /// Readers see commits up to this one.
    visible: CommitId,
    pub durable: Durable,
    /// The indexer's offset, which the next manifest records.
    pub indexed: CommitId,
    /// No commit is stamped at or before this.
    pub promised: Timestamp,
    /// The time of the earliest commit that is stamped and not yet visible.
    unseen_from: Option<Timestamp>,
    /// By table and field, the last value handed out.
    pub serials: HashMap<u64, BTreeMap<u32, i64>>,
    /// What the requests of earlier epochs have committed.
    pub recovered_answers: BTreeMap<u64, Answers>,
    pub flush_failure: Option<Error>,
    pub stopped: Option<Error>,
}

impl Tail {
    pub fn new(epoch: Epoch, manifest: Manifest, memory: Claim) -> Self {
        Self {
            epoch,
            commits: VecDeque::new(),
            memory,
            visible: CommitId(manifest.commit),
            durable: Durable {
                commit: CommitId(manifest.commit),
                time: Timestamp(manifest.time),
                next_frame: manifest.next_frame,
                count: 0,
            },
            indexed: CommitId(manifest.indexed),
            promised: Timestamp(manifest.time),
            unseen_from: None,
            serials: manifest.tables.iter().map(|(table, files)| (*table, files.serials.clone())).collect(),
            recovered_answers: manifest.answers.clone(),
            flush_failure: None,
            stopped: None,
            manifest: Arc::new(manifest),
        }
    }

    pub fn head(&mut self, known: &HeadRequest, clock: Timestamp) -> Result<HeadReply> {
        self.stopped.clone().map_or(Ok(()), Err)?;
        // "Now" stops short of a commit that is still being synced: an answer about the past never changes.
        self.promised = self.promised.max(clock);
        let now = self.unseen_from.map_or(self.promised, Timestamp::previous);
        let starts_again = known.epoch != self.epoch.0 || known.flushed != self.manifest.commit;
        let commits = self.between(CommitId(if starts_again { 0 } else { known.head }), self.visible);
        let commits = commits.map(|commit| commit.encoded.clone()).collect();
        Ok(HeadReply {
            epoch: self.epoch.0,
            now: now.0,
            manifest: (starts_again || known.manifest != self.manifest.number).then(|| self.manifest.as_ref().clone()),
            commits,
            durable: self.durable.commit.0,
            durable_time: self.durable.time.0,
            ..HeadReply::default()
        })
    }

    pub fn between(&self, after: CommitId, through: CommitId) -> impl Iterator<Item = &Logged> {
        let first = self.commits.partition_point(|commit| commit.id <= after);
        self.commits.range(first..).take_while(move |commit| commit.id <= through)
    }

    /// The time for the next commit, if it can be before `limit`. Times rise strictly, whatever the clock does.
    pub fn stamp(&mut self, clock: Timestamp, limit: Timestamp) -> Option<Timestamp> {
        self.promised = Some(clock.max(self.promised.next())).filter(|time| *time < limit)?;
        self.unseen_from.get_or_insert(self.promised);
        Some(self.promised)
    }

    pub fn push(&mut self, commit: Logged) {
        self.memory.resize(self.memory.bytes() + commit.encoded.len());
        self.promised = self.promised.max(commit.time);
        self.commits.push_back(commit);
    }

    pub fn last(&self) -> CommitId {
        self.commits.back().map_or(CommitId(self.manifest.commit), |commit| commit.id)
    }

    pub fn last_time(&self) -> Timestamp {
        self.commits.back().map_or(Timestamp(self.manifest.time), |commit| commit.time)
    }

    /// Whether the time has passed, and no commit records that yet.
    pub fn needs_mark(&self, time: Timestamp, clock: Timestamp) -> bool {
        self.last_time() < time && time <= self.promised.max(clock)
    }

    /// The last visible commit that is no mark, and the last such that the indexer has reached.
    pub fn progress(&self) -> (CommitId, CommitId) {
        let last_write = |through: CommitId| {
            let found = self.commits.iter().rev().find(|commit| commit.has_changes && commit.id <= through);
            found.map_or(CommitId(self.manifest.last_write).min(through), |commit| commit.id)
        };
        (last_write(self.visible), last_write(self.indexed))
    }

    /// Lets readers see the commits up to this one.
    pub fn show(&mut self, through: CommitId) {
        self.visible = self.visible.max(through);
        let unseen_from = self.between(self.visible, self.last()).next().map(|commit| commit.time);
        self.unseen_from = unseen_from;
    }

    /// Whether it is time for a flush, whatever the tail's age.
    pub fn is_large(&self, context: &Context) -> bool {
        // After a takeover, a flush spares the next writer the earlier epochs.
        let has_many_frames = match self.manifest.epoch == self.epoch.0 {
            true => self.durable.next_frame >= self.manifest.next_frame + context.limits.flush_frames,
            false => self.durable.count > 0,
        };
        self.memory.bytes() >= context.limits.flush_bytes || (context.is_shared && has_many_frames)
    }

    pub fn oldest_change(&self) -> Option<Instant> {
        self.commits.iter().find(|commit| commit.has_changes).map(|commit| commit.added)
    }

    /// Swaps in a manifest, and lets go of the commits that it covers.
    pub fn flushed(&mut self, manifest: Manifest) {
        let covered = self.commits.partition_point(|commit| commit.id.0 <= manifest.commit);
        let freed: usize = self.commits.drain(..covered).map(|commit| commit.encoded.len()).sum();
        self.memory.resize(self.memory.bytes() - freed);
        self.manifest = Arc::new(manifest);
    }
}
