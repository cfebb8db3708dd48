//! Finds the keys that a write's rows share with existing versions, or with each other.
//!
//! The key indexes of the new and the existing parts are merged, skipping wherever only one of them has keys. So one
//! row costs a look-up, and a load of any size costs at most one pass in constant memory.

use std::cmp::Ordering;
use std::collections::BinaryHeap;
use std::collections::binary_heap::PeekMut;

use quire_index::compare_keys;
use quire_model::{Field, Result, Window};

use crate::key_cursor::KeyCursor;
use crate::{Files, TableReader};

#[derive(Debug, Clone, Copy)]
pub(crate) struct Entry {
    pub part: usize,
    pub position: u32,
}

/// Orders so that a `BinaryHeap` gives the lowest key first, and of one key the earliest part.
struct Lane {
    cursor: KeyCursor,
    part: usize,
}

impl Ord for Lane {
    fn cmp(&self, other: &Self) -> Ordering {
        compare_keys(&other.cursor.at.key, &self.cursor.at.key).then(other.part.cmp(&self.part))
    }
}

impl PartialOrd for Lane {
    fn partial_cmp(&self, other: &Self) -> Option<Ordering> {
        Some(self.cmp(other))
    }
}

impl PartialEq for Lane {
    fn eq(&self, other: &Self) -> bool {
        self.cmp(other).is_eq()
    }
}

impl Eq for Lane {}

#[derive(Default)]
struct Lanes(BinaryHeap<Box<Lane>>);

impl Lanes {
    /// One for each part that has a key from `low` to `high`, standing on the first such.
    async fn between(table: &TableReader, fields: &[Field], window: Window, low: &[u8], high: &[u8]) -> Result<Self> {
        let (files, mut lanes) = (&table.files, Self::default());
        for (part, rows) in table.parts.iter().enumerate() {
            if rows.may_show(window) && rows.may_hold(fields, low, high) {
                let mut cursor = KeyCursor::new(rows.index(files, fields).await?);
                if cursor.seek(files, low).await? && compare_keys(&cursor.at.key, high).is_le() {
                    lanes.0.push(Box::new(Lane { cursor, part }));
                }
            }
        }
        Ok(lanes)
    }

    fn lowest(&self) -> Option<&[u8]> {
        self.0.peek().map(|lane| lane.cursor.at.key.as_slice())
    }

    /// The next entry of the key, if the lanes stand on one.
    async fn take(&mut self, files: &Files, key: &[u8]) -> Result<Option<Entry>> {
        let Some(mut lane) = (self.lowest() == Some(key)).then(|| self.0.pop()).flatten() else { return Ok(None) };
        let entry = Entry { part: lane.part, position: lane.cursor.at.position };
        if lane.cursor.step(files).await? {
            self.0.push(lane);
        }
        tokio::task::coop::consume_budget().await;
        Ok(Some(entry))
    }

    async fn seek(&mut self, files: &Files, key: &[u8]) -> Result<()> {
        while let Some(mut behind) = self.0.peek_mut().filter(|lane| compare_keys(&lane.cursor.at.key, key).is_lt()) {
            if !behind.cursor.seek(files, key).await? {
                PeekMut::pop(behind);
            }
        }
        Ok(())
    }
}

pub(crate) struct SharedKeys<'a> {
    files: &'a Files,
    old: Lanes,
    new: Lanes,
    key: Vec<u8>,
    /// The key's first new row, which was taken to see whether another follows.
    first: Option<Entry>,
}

impl<'a> SharedKeys<'a> {
    pub async fn new(existing: &'a TableReader, new: &TableReader, fields: &[Field], window: Window) -> Result<Self> {
        let files = &existing.files;
        let mut shared = Self { files, old: Lanes::default(), new: Lanes::default(), key: Vec::new(), first: None };
        let lone = if let [only] = &new.parts[..] { only.lone_key(fields) } else { None };
        if let Some(key) = lone {
            shared.old = Lanes::between(existing, fields, window, key, key).await?;
            if shared.old.0.is_empty() {
                return Ok(shared);
            }
        }
        for (part, rows) in new.parts.iter().enumerate() {
            let mut cursor = KeyCursor::new(rows.index(files, fields).await?);
            if cursor.step(files).await? {
                shared.new.0.push(Box::new(Lane { cursor, part }));
            }
        }
        let highest = || shared.new.0.iter().map(|lane| lane.cursor.index.directory.key_range().1).max();
        if lone.is_none()
            && let Some((low, high)) = shared.new.lowest().zip(highest())
        {
            shared.old = Lanes::between(existing, fields, window, low, &high).await?;
        }
        Ok(shared)
    }

    /// Moves to the next key that a new row shares with any other entry, once the last key's new rows are taken.
    pub async fn next_key(&mut self) -> Result<bool> {
        while let Some(mut lane) = self.new.0.pop() {
            tokio::task::coop::consume_budget().await;
            self.key.clone_from(&lane.cursor.at.key);
            self.old.seek(self.files, &self.key).await?;
            let next_elsewhere =
                self.old.lowest().into_iter().chain(self.new.lowest()).min_by(|a, b| compare_keys(a, b));
            if !lane.cursor.index.directory.has_repeats()
                && next_elsewhere.is_none_or(|next| compare_keys(next, &self.key).is_ne())
            {
                if let Some(next) = next_elsewhere
                    && lane.cursor.seek(self.files, next).await?
                {
                    self.new.0.push(lane);
                }
                continue;
            }
            self.new.0.push(lane);
            self.first = self.new.take(self.files, &self.key).await?;
            if [self.old.lowest(), self.new.lowest()].contains(&Some(&self.key)) {
                return Ok(true);
            }
        }
        Ok(false)
    }

    /// The key's next existing version.
    pub async fn next_old(&mut self) -> Result<Option<Entry>> {
        self.old.take(self.files, &self.key).await
    }

    /// The key's next new row, in the order of their write.
    pub async fn next_new(&mut self) -> Result<Option<Entry>> {
        match self.first.take() {
            None => self.new.take(self.files, &self.key).await,
            first => Ok(first),
        }
    }
}
