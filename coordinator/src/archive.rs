//! The copy of the coordinators' state in a shared store, from which new coordinators can recover a cluster.
//!
//! Each definition is `catalog/<generation>-<version>.definition`. The rest is `catalog/<generation>-<index>.state`,
//! which is written after the definitions that it counts, and replaces the one before.

use std::collections::HashSet;
use std::sync::Arc;

use futures::{StreamExt, TryStreamExt, stream};
use prost::Message;
use quire_model::envelope::Format;
use quire_model::{Result, error};
use quire_proto::{CoordinatorState, Definition};
use quire_store::claims;
use quire_store::objects::Objects;
use tokio::sync::{Mutex, watch};

use crate::machine::Machine;
use crate::state::State;

const FOLDER: &str = "catalog";
const DEFINITION: Format = Format { magic: *b"QDEF", version: 1 };
const STATE: Format = Format { magic: *b"QSTA", version: 1 };
const AT_ONCE: usize = 16;

pub struct Archive {
    /// Absent if the store is not shared, and keeps no copy.
    objects: Option<Arc<dyn Objects>>,
    /// The catalog version that the store is known to have.
    version: watch::Sender<Option<u64>>,
    /// The log index of the last state that this process stored.
    index: Mutex<Option<u64>>,
}

fn path(generation: u64, number: u64, kind: &str) -> String {
    format!("{FOLDER}/{generation}-{number}.{kind}")
}

/// The generation and the number, if the object is of this kind.
fn place(path: &str, kind: &str) -> Option<(u64, u64)> {
    let (generation, number) = path.rsplit_once('/')?.1.strip_suffix(kind)?.strip_suffix('.')?.split_once('-')?;
    Some((generation.parse().ok()?, number.parse().ok()?))
}

impl Archive {
    pub fn new(objects: Option<Arc<dyn Objects>>) -> Self {
        Self { objects, version: watch::Sender::default(), index: Mutex::default() }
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
        let mut last = self.index.lock().await;
        if *last >= Some(wanted) {
            return Ok(());
        }
        let (index, version, outline) = {
            let applied = machine.watch();
            let applied = applied.borrow();
            (applied.index(), applied.state.version(), applied.state.outline())
        };
        let cluster = outline.roster.as_ref().and_then(|roster| roster.cluster.clone()).unwrap_or_default();
        let generation = cluster.generation;
        let listed: HashSet<_> = match *last {
            Some(last) => [path(generation, last, "state")].into(),
            None => {
                claims::check(objects, &cluster).await?;
                objects.list(FOLDER).await?.into_iter().map(|object| object.path).collect()
            }
        };
        let store = |version: u64| {
            let contents = machine.read(|state| DEFINITION.encode(&state.history[version as usize - 1]));
            async move { objects.put(&path(generation, version, "definition"), contents.into()).await }
        };
        let unknown = self.version().unwrap_or(0) + 1..=version;
        let missing =
            Vec::from_iter(unknown.filter(|version| !listed.contains(&path(generation, *version, "definition"))));
        stream::iter(missing).map(store).buffer_unordered(AT_ONCE).try_collect::<()>().await?;
        objects.put(&path(generation, index, "state"), STATE.encode(&outline).into()).await?;
        claims::check_unfenced(objects, &cluster).await?;
        *last = Some(index);
        self.version.send_if_modified(|known| known.replace(version) != Some(version));
        let is_replaced = |path: &String| {
            place(path, "state").is_some_and(|place| place < (generation, index))
                || place(path, "definition").is_some_and(|(its, _)| its < generation)
        };
        if let Err(cause) = objects.delete(&Vec::from_iter(listed.into_iter().filter(is_replaced))).await {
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
    let listed = objects.list(FOLDER).await?;
    let Some((generation, index)) = listed.iter().filter_map(|object| place(&object.path, "state")).max() else {
        return Ok(None);
    };
    let outline: CoordinatorState = read(objects, STATE, path(generation, index, "state")).await?;
    let versions = 1..=outline.catalog.as_ref().map_or(0, |catalog| catalog.version);
    let definitions =
        stream::iter(versions).map(|version| read(objects, DEFINITION, path(generation, version, "definition")));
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
