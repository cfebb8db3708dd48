//! The copy of the coordinators' state in a shared store, from which new coordinators can recover a cluster.
//!
//! Each definition is `catalog/<generation>-<version>.definition`. The rest is
//! `catalog/states/<generation>-<index>-<version>.state`, which is written after the definitions that it counts, and
//! replaces the one before. So a new leader learns what is stored from a short list, however many definitions there are.

use std::sync::Arc;

use futures::{StreamExt, TryStreamExt, stream};
use prost::Message;
use quire_model::envelope::Format;
use quire_model::{Result, error};
use quire_proto::{CoordinatorState, Definition};
use quire_store::claims;
use quire_store::layout::numbers_in;
use quire_store::objects::Objects;
use tokio::sync::{Mutex, watch};

use crate::machine::Machine;
use crate::state::State;

const FOLDER: &str = "catalog";
const STATES: &str = "catalog/states";
const DEFINITION: Format = Format { magic: *b"QDEF", version: 1 };
const STATE: Format = Format { magic: *b"QSTA", version: 1 };
const AT_ONCE: usize = 16;

pub struct Archive {
    /// Absent if the store is not shared, and keeps no copy.
    objects: Option<Arc<dyn Objects>>,
    /// The catalog version that the store is known to have.
    version: watch::Sender<Option<u64>>,
    /// The last state that this process stored.
    last: Mutex<Option<Place>>,
}

/// What the name of a state says of it.
#[derive(Clone, Copy, PartialEq, Eq, PartialOrd, Ord)]
struct Place {
    generation: u64,
    index: u64,
    version: u64,
}

impl Place {
    fn path(self) -> String {
        format!("{STATES}/{}-{}-{}.state", self.generation, self.index, self.version)
    }
}

fn definition_path(generation: u64, version: u64) -> String {
    format!("{FOLDER}/{generation}-{version}.definition")
}

async fn states(objects: &dyn Objects) -> Result<Vec<Place>> {
    let named = objects.list(STATES).await?.into_iter().filter_map(|object| numbers_in(&object.path, ".state"));
    Ok(named.map(|[generation, index, version]| Place { generation, index, version }).collect())
}

/// Deletes the states before `new`. An earlier generation's go after its definitions, so that the next leader finishes the work.
async fn delete_replaced(objects: &dyn Objects, mut states: Vec<Place>, new: Place) -> Result<()> {
    states.retain(|state| *state < new);
    if states.iter().any(|state| state.generation < new.generation) {
        let is_earlier = |path: &String| numbers_in(path, ".definition").is_some_and(|[its, _]| its < new.generation);
        let paths = objects.list(FOLDER).await?.into_iter().map(|object| object.path);
        objects.delete(&Vec::from_iter(paths.filter(is_earlier))).await?;
    }
    objects.delete(&Vec::from_iter(states.into_iter().map(Place::path))).await
}

impl Archive {
    pub fn new(objects: Option<Arc<dyn Objects>>) -> Self {
        Self { objects, version: watch::Sender::default(), last: Mutex::default() }
    }

    pub fn version(&self) -> Option<u64> {
        *self.version.borrow()
    }

    pub fn has_version(&self, version: u64) -> bool {
        self.objects.is_none() || self.version() >= Some(version)
    }

    pub fn watch(&self) -> watch::Receiver<Option<u64>> {
        self.version.subscribe()
    }

    /// Returns once the store has all that is applied, and no later generation can have missed it.
    pub async fn cover(&self, machine: &Machine) -> Result<()> {
        let (Some(objects), wanted) = (self.objects.as_deref(), machine.watch().borrow().index()) else {
            return Ok(());
        };
        let mut last = self.last.lock().await;
        if last.is_some_and(|last| last.index >= wanted) {
            return Ok(());
        }
        let (index, version, outline) = {
            let applied = machine.watch();
            let applied = applied.borrow();
            (applied.index(), applied.state.version(), applied.state.outline())
        };
        let cluster = outline.roster.as_ref().and_then(|roster| roster.cluster.clone()).unwrap_or_default();
        let generation = cluster.generation;
        let stored = match *last {
            Some(last) => vec![last],
            None => {
                claims::check(objects, &cluster).await?;
                states(objects).await?
            }
        };
        let store = |version: u64| {
            let contents = machine.read(|state| DEFINITION.encode(&state.history[version as usize - 1]));
            async move { objects.put(&definition_path(generation, version), contents.into()).await }
        };
        let known = stored.iter().filter(|state| state.generation == generation).map(|state| state.version).max();
        stream::iter(known.unwrap_or(0) + 1..=version).map(store).buffer_unordered(AT_ONCE).try_collect::<()>().await?;
        let new = Place { generation, index, version };
        objects.put(&new.path(), STATE.encode(&outline).into()).await?;
        claims::check_unfenced(objects, &cluster).await?;
        *last = Some(new);
        self.version.send_if_modified(|known| known.replace(version) != Some(version));
        if let Err(cause) = delete_replaced(objects, stored, new).await {
            tracing::warn!(%cause, "an earlier copy of the catalog stays");
        }
        Ok(())
    }
}

async fn read<M: Message + Default>(objects: &dyn Objects, format: Format, path: String) -> Result<M> {
    let contents =
        objects.find(&path).await?.ok_or_else(|| error!(Damaged, "{path} is missing from the object store"))?;
    format.decode(&contents, &path)
}

/// The latest state that the store holds, if any.
pub async fn latest(objects: &dyn Objects) -> Result<Option<State>> {
    let Some(place) = states(objects).await?.into_iter().max() else {
        return Ok(None);
    };
    let outline: CoordinatorState = read(objects, STATE, place.path()).await?;
    let versions = 1..=outline.catalog.as_ref().map_or(0, |catalog| catalog.version);
    let definitions =
        stream::iter(versions).map(|version| read(objects, DEFINITION, definition_path(place.generation, version)));
    let mut replayed = State::default();
    definitions
        .buffered(AT_ONCE)
        .try_collect::<Vec<Definition>>()
        .await?
        .into_iter()
        .for_each(|made| replayed.record(made));
    let catalog = Some(replayed.catalog());
    Ok(Some(State::from_stored(CoordinatorState { catalog, history: replayed.history, ..outline })))
}

/// As [`latest`], for one who is no coordinator.
pub async fn archived_state(objects: &dyn Objects) -> Result<Option<CoordinatorState>> {
    Ok(latest(objects).await?.map(|state| state.stored()))
}
