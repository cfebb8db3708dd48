//! Remembers what recent commits wrote, to refuse a write that read any of it on an older snapshot.

use std::collections::{HashMap, VecDeque};
use std::hash::{BuildHasher, RandomState};

use quire_model::CommitId;
use quire_proto::Footprint;

#[derive(Default)]
struct TableWrites {
    last: CommitId,
    /// The last commit whose keys are not known, because they were too many or have been forgotten.
    last_unknown: CommitId,
}

pub struct Conflicts {
    tables: HashMap<u64, TableWrites>,
    /// By the hash of table and key. A collision costs only a retry.
    keys: HashMap<u64, CommitId>,
    oldest_first: VecDeque<(u64, u64, CommitId)>,
    hasher: RandomState,
    capacity: usize,
}

impl Conflicts {
    pub fn new(capacity: usize) -> Self {
        Self {
            tables: HashMap::new(),
            keys: HashMap::new(),
            oldest_first: VecDeque::new(),
            hasher: RandomState::new(),
            capacity,
        }
    }

    pub fn changed_since(&self, snapshot: CommitId, read: &Footprint) -> bool {
        let Some(writes) = self.tables.get(&read.table).filter(|writes| writes.last > snapshot) else { return false };
        let key_changed =
            |key| self.keys.get(&self.hasher.hash_one((read.table, key))).is_some_and(|at| *at > snapshot);
        read.whole || (!read.keys.is_empty() && writes.last_unknown > snapshot) || read.keys.iter().any(key_changed)
    }

    pub fn record(&mut self, commit: CommitId, written: &Footprint) {
        let writes = self.tables.entry(written.table).or_default();
        writes.last = commit;
        if written.whole {
            writes.last_unknown = commit;
        }
        for hash in written.keys.iter().map(|key| self.hasher.hash_one((written.table, key))) {
            self.keys.insert(hash, commit);
            self.oldest_first.push_back((written.table, hash, commit));
        }
        for (table, hash, at) in self.oldest_first.drain(..self.oldest_first.len().saturating_sub(self.capacity)) {
            if self.keys.get(&hash) == Some(&at) {
                self.keys.remove(&hash);
            }
            self.tables.entry(table).and_modify(|writes| writes.last_unknown = writes.last_unknown.max(at));
        }
    }
}

#[cfg(test)]
mod tests {
    use super::*;

    fn key(key: &'static str) -> Footprint {
        Footprint { table: 1, keys: vec![key.into()], whole: false }
    }

    #[test]
    fn only_a_later_write_of_the_same_key_conflicts_until_keys_are_forgotten() {
        let mut conflicts = Conflicts::new(2);
        conflicts.record(CommitId(1), &key("a"));
        conflicts.record(CommitId(2), &key("b"));
        let changed = |conflicts: &Conflicts, snapshot, read| conflicts.changed_since(CommitId(snapshot), &read);
        assert!(
            changed(&conflicts, 0, key("a")) && !changed(&conflicts, 1, key("a")) && !changed(&conflicts, 0, key("z"))
        );
        assert!(changed(&conflicts, 1, Footprint { whole: true, ..key("z") }));
        assert!(!changed(&conflicts, 0, Footprint { table: 2, ..key("a") }));
        conflicts.record(CommitId(3), &key("c"));
        assert!(changed(&conflicts, 0, key("a")) && !changed(&conflicts, 1, key("a")));
    }
}
