//! Which files this node still needs. Whatever can read a file, or is about to refer to it, holds its pin.

use std::collections::{HashMap, HashSet};
use std::sync::{Arc, Weak};

use parking_lot::Mutex;
use quire_proto::File;

#[derive(Clone, Default)]
pub struct Pins(Arc<Mutex<Registry>>);

#[derive(Default)]
struct Registry {
    held: HashMap<String, Weak<Pin>>,
    releases: u64,
    session: u64,
}

pub(crate) struct Pin {
    path: String,
    pins: Pins,
}

/// Keeps some files for as long as it lives.
#[derive(Clone, Default)]
pub struct Pinned(pub(crate) Vec<Arc<Pin>>);

impl Pinned {
    pub fn is_empty(&self) -> bool {
        self.0.is_empty()
    }
}

impl Pins {
    pub fn pin_all<'a>(&self, files: impl IntoIterator<Item = &'a File>) -> Pinned {
        Pinned(files.into_iter().map(|file| self.pin(&file.path)).collect())
    }

    /// The other nodes honour pins only while the session in which they were made lasts.
    pub fn session(&self) -> u64 {
        self.0.lock().session
    }

    pub(crate) fn start_session(&self, session: u64) {
        self.0.lock().session = session;
    }

    pub(crate) fn pin(&self, path: &str) -> Arc<Pin> {
        let mut registry = self.0.lock();
        registry.held.get(path).and_then(Weak::upgrade).unwrap_or_else(|| {
            let pin = Arc::new(Pin { path: path.into(), pins: self.clone() });
            registry.held.insert(path.into(), Arc::downgrade(&pin));
            pin
        })
    }

    pub fn paths(&self) -> HashSet<String> {
        self.0.lock().held.keys().cloned().collect()
    }

    /// Rises whenever a file loses its last pin.
    pub fn releases(&self) -> u64 {
        self.0.lock().releases
    }
}

impl Drop for Pin {
    fn drop(&mut self) {
        let mut registry = self.pins.0.lock();
        // The path may have been pinned anew since the last holder let go.
        if registry.held.get(&self.path).is_some_and(|pin| pin.strong_count() == 0) {
            registry.held.remove(&self.path);
            registry.releases += 1;
        }
    }
}
