//! Values that were computed once, held in memory by name.

use std::any::Any;
use std::sync::Arc;

use foyer::{CacheBuilder, S3FifoConfig};

/// About what an entry costs beside its value.
pub(crate) const ENTRY_BYTES: usize = 256;

struct Held {
    value: Arc<dyn Any + Send + Sync>,
    bytes: usize,
}

pub struct Shelf(foyer::Cache<String, Held>);

impl Shelf {
    pub(crate) fn new(bytes: usize) -> Self {
        // One shard, since an entry must fit its shard and these can be large.
        let shelf = CacheBuilder::new(bytes).with_shards(1).with_eviction_config(S3FifoConfig::default());
        Self(shelf.with_weighter(|_, held: &Held| held.bytes + ENTRY_BYTES).build())
    }

    pub fn capacity_bytes(&self) -> usize {
        self.0.capacity()
    }

    pub fn held<T: Any + Send + Sync>(&self, key: &str) -> Option<Arc<T>> {
        self.0.get(key).and_then(|entry| entry.value().value.clone().downcast().ok())
    }

    /// The key must name everything that went into the value.
    pub fn hold<T: Any + Send + Sync>(&self, key: String, value: T, bytes: usize) -> Arc<T> {
        let value = Arc::new(value);
        self.0.insert(key, Held { value: value.clone(), bytes });
        value
    }
}
