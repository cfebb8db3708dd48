//! The cache that every role reads files through.
//!
//! Files are immutable, so nothing is ever invalidated. No byte is returned before its block's checksum has matched,
//! whichever tier it came from.

mod blocks;
mod local;
mod neighbours;
mod ring;
mod shelf;
#[cfg(test)]
mod tests;

use std::any::Any;
use std::collections::BTreeSet;
use std::ops::Range;
use std::sync::Arc;
use std::sync::atomic::{AtomicU64, Ordering};

use arrow::array::ArrayRef;
use bytes::Bytes;
use foyer::{CacheBuilder, S3FifoConfig};
use quire_model::{Result, error, refuse};
use quire_proto::{BlocksReply, BlocksRequest, BlocksWanted, File};

use self::blocks::{Blocks, Found};
pub use self::blocks::{Counts, Origin};
use self::local::Local;
pub use self::local::{Disk, MIN_DISK_BYTES, damaged_block, is_sound};
use self::neighbours::Neighbours;
pub use self::neighbours::Peers;
pub use self::ring::Ring;
use self::shelf::ENTRY_BYTES;
pub use self::shelf::Shelf;

pub const BLOCK_BYTES: usize = 256 << 10;

/// Describes an object that is about to be stored.
pub fn describe(path: String, contents: &[u8]) -> File {
    File { path, bytes: contents.len() as u64, checksums: contents.chunks(BLOCK_BYTES).map(crc32fast::hash).collect() }
}

/// Names a run of one column's values: a file, a field, and the run's positions.
pub type ChunkKey = (u64, u32, Range<u32>);

pub struct Cache {
    blocks: Arc<Blocks>,
    chunks: foyer::Cache<ChunkKey, ArrayRef>,
    /// The bytes that scans have decoded so far.
    scanned: AtomicU64,
    decoded: Shelf,
    /// Of whole queries.
    pub results: Shelf,
    pub result_counts: Counts,
}

fn numbers(range: &Range<u64>) -> Range<u32> {
    let end = if range.is_empty() { 0 } else { range.end.div_ceil(BLOCK_BYTES as u64) };
    (range.start / BLOCK_BYTES as u64) as u32..end as u32
}

/// What the block with this number holds of the range. `None` if the file is shorter than it is said to be.
fn piece(block: &Bytes, number: u32, range: &Range<u64>) -> Option<Bytes> {
    let offset = number as usize * BLOCK_BYTES;
    let end = BLOCK_BYTES.min(range.end as usize - offset);
    (end <= block.len()).then(|| block.slice((range.start as usize).saturating_sub(offset)..end))
}

fn cut(found: &Found, range: &Range<u64>) -> Option<Bytes> {
    let pieces = numbers(range).map(|number| piece(&found[&number], number, range));
    Some(match &pieces.collect::<Option<Vec<_>>>()?[..] {
        [only] => only.clone(),
        pieces => pieces.concat().into(),
    })
}

impl Cache {
    /// Only a reader of a cluster has `peers`.
    pub async fn open(
        origin: Arc<dyn Origin>,
        memory_bytes: usize,
        disk: Option<Disk>,
        peers: Option<Arc<dyn Peers>>,
    ) -> Result<Self> {
        let (sixteenth, chunks) = (memory_bytes / 16, CacheBuilder::new(memory_bytes / 16 * 7).with_shards(4));
        let (local, chunks) =
            (Local::open(4 * sixteenth, disk).await?, chunks.with_eviction_config(S3FifoConfig::default()));
        Ok(Self {
            blocks: Blocks::new(local, peers.map(Neighbours::new), origin, 4 * sixteenth).into(),
            chunks: chunks.with_weighter(|_, chunk: &ArrayRef| chunk.get_array_memory_size() + ENTRY_BYTES).build(),
            scanned: AtomicU64::new(1),
            decoded: Shelf::new(4 * sixteenth),
            results: Shelf::new(sixteenth),
            result_counts: Counts::default(),
        })
    }

    pub async fn close(&self) {
        self.blocks.local.close().await;
    }

    /// By the names that `system.cache` shows.
    pub fn tiers(&self) -> [(&'static str, &Counts); 4] {
        let [l1, l2, l3] = &self.blocks.counts;
        [("result", &self.result_counts), ("l1", l1), ("l2", l2), ("l3", l3)]
    }

    /// `None` on a node that is no reader of a cluster.
    pub fn ring(&self) -> Option<Arc<Ring>> {
        self.blocks.neighbours.as_ref().map(Neighbours::ring)
    }

    /// The bytes of each range. Blocks that are not held are fetched side by side, and neighbouring ones together.
    pub async fn read_all(&self, file: &File, ranges: &[Range<u64>]) -> Result<Vec<Bytes>> {
        let past_the_end = || error!(Damaged, "{} is damaged: it refers to bytes past its end", file.path);
        if ranges.iter().any(|range| range.start > range.end || range.end > file.bytes) {
            return Err(past_the_end());
        }
        if let Some(held) = ranges.iter().map(|range| self.in_one_block(file, range)).collect() {
            self.blocks.counts[0].add(ranges.iter().filter(|range| !range.is_empty()).count(), 0);
            return Ok(held);
        }
        let (held, fetches) = self.blocks.start(file, ranges.iter().flat_map(numbers).collect(), false);
        let found = if fetches.is_empty() { held } else { Box::pin(blocks::finish(held, fetches)).await? };
        ranges.iter().map(|range| cut(&found, range).ok_or_else(past_the_end)).collect()
    }

    /// The bytes of the range, if it is empty or lies in one block that memory holds.
    fn in_one_block(&self, file: &File, range: &Range<u64>) -> Option<Bytes> {
        match numbers(range) {
            none if none.is_empty() => Some(Bytes::new()),
            one if one.len() == 1 => piece(&self.blocks.local.in_memory(file, one.start)?, one.start, range),
            _ => None,
        }
    }

    /// Starts to fetch a range that is about to be read.
    pub fn prefetch(&self, file: &File, range: Range<u64>) {
        drop(self.blocks.start(file, numbers(&range).collect(), false));
    }

    /// Answers another reader.
    pub async fn serve(&self, request: BlocksRequest) -> Result<BlocksReply> {
        let (wanted, numbers, file) = (request.wanted(), request.numbers, request.file.unwrap_or_default());
        if numbers.iter().any(|number| *number as usize >= file.checksums.len()) {
            refuse!(Protocol, "a peer asks for blocks past the end of {}", file.path);
        }
        if wanted == BlocksWanted::Held {
            return Ok(BlocksReply { blocks: self.blocks.held(&file, &numbers).await });
        }
        let (held, fetches) = self.blocks.start(&file, BTreeSet::from_iter(numbers.iter().copied()), true);
        let mut blocks = blocks::finish(held, fetches).await?;
        blocks.retain(|number, _| wanted == BlocksWanted::All && numbers.contains(number));
        Ok(BlocksReply { blocks })
    }

    pub fn chunk(&self, key: ChunkKey) -> Option<ArrayRef> {
        self.chunks.get(&key).map(|entry| entry.value().clone())
    }

    pub fn hold_chunk(&self, key: ChunkKey, values: ArrayRef) {
        self.chunks.insert(key, values);
    }

    /// Notes that a scan decodes so many bytes, and says whether they are worth holding as chunks: they were decoded
    /// before, and all that has been since would fit too. So what is read once is not held, nor is too large a scan.
    /// `last` belongs to those bytes, and starts at 0.
    pub fn is_scanned_again(&self, last: &AtomicU64, bytes: usize) -> bool {
        let (now, room) = (self.scanned.fetch_add(bytes as u64, Ordering::Relaxed), self.chunks.capacity());
        let before = last.swap(now, Ordering::Relaxed);
        before > 0 && now.saturating_sub(before) <= room as u64 / 4 * 3 && bytes <= room / 16
    }

    /// For a scan that has found its chunks, and so reads no block.
    pub fn count_hits(&self, hits: usize) {
        self.blocks.counts[0].add(hits, 0);
    }

    /// Something computed from immutable files alone. `compute` also says how many bytes it holds.
    pub async fn decoded<T, F>(&self, key: &str, compute: impl FnOnce() -> F) -> Result<Arc<T>>
    where
        T: Any + Send + Sync,
        F: Future<Output = Result<(T, usize)>>,
    {
        if let Some(value) = self.held(key) {
            return Ok(value);
        }
        // Boxed, since each future around it would be as large, even where the value is held.
        let (value, bytes) = Box::pin(compute()).await?;
        Ok(self.hold(key.into(), value, bytes))
    }

    pub fn held<T: Any + Send + Sync>(&self, key: &str) -> Option<Arc<T>> {
        self.decoded.held(key)
    }

    /// As [`Shelf::hold`].
    pub fn hold<T: Any + Send + Sync>(&self, key: String, value: T, bytes: usize) -> Arc<T> {
        self.decoded.hold(key, value, bytes)
    }
}
