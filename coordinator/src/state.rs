//! What each command does to the replicated state. A command fails only as it would on every replica.

use std::collections::{BTreeMap, HashSet};

use quire_model::{Result, error, refuse};
use quire_proto::command::Kind;
use quire_proto::{AuditAnchor, Catalog, Command, CoordinatorState, Definition, Entry, Placement, entry};

#[derive(Default)]
pub struct State {
    /// By parent and id.
    entries: BTreeMap<(u64, u64), Entry>,
    next_id: u64,
    history: Vec<Definition>,
    /// One for each branch.
    placements: BTreeMap<u64, Placement>,
    last_epoch: u64,
    /// By chain.
    pub anchors: BTreeMap<String, AuditAnchor>,
}

impl State {
    pub fn version(&self) -> u64 {
        self.history.len() as u64
    }

    pub fn catalog(&self) -> Catalog {
        Catalog { version: self.version(), next_id: self.next_id, entries: self.entries.values().cloned().collect() }
    }

    /// The entries are left out: they hold verifiers of passwords.
    pub fn history(&self) -> Vec<Definition> {
        let told = |made: &Definition| Definition { drop: Vec::new(), put: Vec::new(), ..made.clone() };
        self.history.iter().map(told).collect()
    }

    /// Returns the placement that the command was about, if it was about one.
    pub fn apply(&mut self, command: Command) -> Result<Placement> {
        let gone = || error!(UnknownDatabase, "the branch has been dropped");
        match command.kind.ok_or_else(|| error!(NotSupported, "the command is newer than this build"))? {
            Kind::Define(definition) => self.define(definition).map(|()| Placement::default()),
            Kind::Anchor(anchor) => {
                let records = |anchor: &AuditAnchor| anchor.head.as_ref().map_or(0, |head| head.records);
                if self.anchors.get(&anchor.chain).is_some_and(|held| records(held) > records(&anchor)) {
                    refuse!(Conflict, "audit chain {} is anchored at a later record", anchor.chain);
                }
                self.anchors.insert(anchor.chain.clone(), anchor);
                Ok(Placement::default())
            }
            Kind::TakeEpoch(request) => {
                let placement = self.placements.get_mut(&request.branch).ok_or_else(gone)?;
                self.last_epoch += 1;
                placement.epoch = self.last_epoch;
                Ok(placement.clone())
            }
            Kind::Publish(published) => {
                let placement = self.placements.get_mut(&published.branch).ok_or_else(gone)?;
                if placement.epoch != published.epoch {
                    refuse!(Unavailable, "epoch {} has been replaced by epoch {}", published.epoch, placement.epoch);
                }
                *placement = published;
                Ok(placement.clone())
            }
        }
    }

    fn define(&mut self, definition: Definition) -> Result<()> {
        if definition.based_on != self.version() {
            refuse!(Conflict, "another definition came first");
        }
        let mut dropping: Vec<_> = definition.drop.iter().map(|entry| (entry.parent, entry.id)).collect();
        let mut dropped = HashSet::new();
        while let Some((parent, id)) = dropping.pop() {
            self.entries.remove(&(parent, id));
            dropping.extend(self.entries.range((id, 0)..(id + 1, 0)).map(|(place, _)| *place));
            dropped.insert(id);
        }
        self.placements.retain(|branch, _| !dropped.contains(branch));
        for entry in &definition.put {
            if let Some(entry::Kind::Branch(branch)) = &entry.kind {
                let manifest = branch.first_manifest.clone();
                self.placements.entry(entry.id).or_insert(Placement {
                    branch: entry.id,
                    manifest,
                    ..Placement::default()
                });
            }
            self.next_id = self.next_id.max(entry.id + 1);
            self.entries
                .insert((entry.parent, entry.id), Entry { defined_at: definition.based_on + 1, ..entry.clone() });
        }
        self.history.push(definition);
        Ok(())
    }

    pub fn stored(&self) -> CoordinatorState {
        let (history, placements, anchors) = (self.history.clone(), self.placements.clone(), self.anchors.clone());
        CoordinatorState { catalog: Some(self.catalog()), history, placements, last_epoch: self.last_epoch, anchors }
    }

    pub fn from_stored(stored: CoordinatorState) -> Self {
        let catalog = stored.catalog.unwrap_or_default();
        Self {
            entries: catalog.entries.into_iter().map(|entry| ((entry.parent, entry.id), entry)).collect(),
            next_id: catalog.next_id,
            history: stored.history,
            placements: stored.placements,
            last_epoch: stored.last_epoch,
            anchors: stored.anchors,
        }
    }
}
