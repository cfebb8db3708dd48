//! The cache that every role reads files through.
//!
//! Files are immutable, so nothing is ever invalidated. No byte is returned before its block's checksum has matched.

use std::any::Any;
use std::ops::Range;
use std::sync::Arc;

use arrow::array::ArrayRef;
use bytes::Bytes;
use foyer::{CacheBuilder, S3FifoConfig};
use quire_model::{Result, refuse};
use quire_proto::File;

pub const BLOCK_BYTES: usize = 256 << 10;

/// Describes an object that is about to be stored.
pub fn describe(path: String, contents: &[u8]) -> File {
    File { path, bytes: contents.len() as u64, checksums: contents.chunks(BLOCK_BYTES).map(crc32fast::hash).collect() }
}

struct Decoded {
    value: Arc<dyn Any + Send + Sync>,
    bytes: usize,
}

/// Names a run of one column's values: a file, a field, and the run's place.
pub type ChunkKey = (u64, u32, u32);

pub struct Cache {
    blocks: foyer::Cache<(String, usize), Bytes>,
    chunks: foyer::Cache<ChunkKey, ArrayRef>,
    decoded: foyer::Cache<String, Decoded>,
}

impl Cache {
    pub fn new(memory_bytes: usize) -> Self {
        let blocks = CacheBuilder::new(memory_bytes / 2).with_shards(4).with_eviction_config(S3FifoConfig::default());
        let chunks = CacheBuilder::new(memory_bytes / 4).with_shards(4).with_eviction_config(S3FifoConfig::default());
        // One shard, since an entry must fit its shard and these can be large.
        let decoded = CacheBuilder::new(memory_bytes / 4).with_shards(1).with_eviction_config(S3FifoConfig::default());
        Self {
            blocks: blocks.with_weighter(|_, block: &Bytes| block.len() + 256).build(),
            chunks: chunks.with_weighter(|_, chunk: &ArrayRef| chunk.get_array_memory_size() + 256).build(),
            decoded: decoded.with_weighter(|_, decoded: &Decoded| decoded.bytes + 256).build(),
        }
    }

    /// The bytes of a range of a file. `fetch` is called once for each run of blocks that are not held.
    pub async fn read<F>(&self, file: &File, range: Range<u64>, fetch: impl Fn(Range<u64>) -> F) -> Result<Bytes>
    where
        F: Future<Output = Result<Bytes>>,
    {
        if let Some(held) = self.in_one_block(file, &range) {
            return Ok(held);
        }
        if range.start > range.end || range.end > file.bytes {
            refuse!(Damaged, "{} is damaged: it refers to bytes past its end", file.path);
        }
        let (start, end) = (range.start as usize, range.end as usize);
        let numbers = start / BLOCK_BYTES..end.div_ceil(BLOCK_BYTES);
        let held = |number| self.blocks.get(&(file.path.clone(), number)).map(|block| block.value().clone());
        let mut blocks: Vec<Option<Bytes>> = numbers.clone().map(held).collect();
        let mut number = numbers.start;
        for run in blocks.chunk_by_mut(|a, b| a.is_none() && b.is_none()) {
            if run[0].is_none() {
                let wanted = (number * BLOCK_BYTES) as u64..file.bytes.min(((number + run.len()) * BLOCK_BYTES) as u64);
                self.admit(file, number, &Box::pin(fetch(wanted)).await?, run)?;
            }
            number += run.len();
        }
        let mut pieces = blocks.into_iter().flatten().zip(numbers).map(|(block, number)| {
            let offset = number * BLOCK_BYTES;
            block.slice(start.saturating_sub(offset)..block.len().min(end - offset))
        });
        let first = pieces.next().unwrap_or_default();
        if first.len() == end - start {
            return Ok(first);
        }
        let mut joined = Vec::with_capacity(end - start);
        std::iter::once(first).chain(pieces).for_each(|piece| joined.extend_from_slice(&piece));
        Ok(joined.into())
    }

    /// The bytes of the range, if it is empty or lies in one block that is held.
    pub fn in_one_block(&self, file: &File, range: &Range<u64>) -> Option<Bytes> {
        let (number, start) = (range.start as usize / BLOCK_BYTES, range.start as usize % BLOCK_BYTES);
        match range.end.checked_sub(range.start).filter(|_| range.end <= file.bytes)? as usize {
            0 => Some(Bytes::new()),
            length if start + length > BLOCK_BYTES => None,
            length => Some(self.blocks.get(&(file.path.clone(), number))?.value().slice(start..start + length)),
        }
    }

    fn admit(&self, file: &File, first: usize, fetched: &[u8], run: &mut [Option<Bytes>]) -> Result<()> {
        let mut blocks = fetched.chunks(BLOCK_BYTES);
        for (slot, number) in run.iter_mut().zip(first..) {
            let Some(block) = blocks.next().filter(|block| file.checksums.get(number) == Some(&crc32fast::hash(block)))
            else {
                refuse!(Damaged, "{} is damaged: the checksum of block {number} does not match", file.path);
            };
            // A copy, so that evicting this block frees it whatever happens to its neighbours.
            let block = Bytes::copy_from_slice(block);
            self.blocks.insert((file.path.clone(), number), block.clone());
            *slot = Some(block);
        }
        Ok(())
    }

    pub fn chunk(&self, key: ChunkKey) -> Option<ArrayRef> {
        self.chunks.get(&key).map(|entry| entry.value().clone())
    }

    pub fn hold_chunk(&self, key: ChunkKey, values: ArrayRef) {
        self.chunks.insert(key, values);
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
        self.decoded.get(key).and_then(|entry| entry.value().value.clone().downcast().ok())
    }

    /// The key must name everything that went into the value.
    pub fn hold<T: Any + Send + Sync>(&self, key: String, value: T, bytes: usize) -> Arc<T> {
        let value = Arc::new(value);
        self.decoded.insert(key, Decoded { value: value.clone(), bytes });
        value
    }
}

#[cfg(test)]
mod tests {
    use std::cell::Cell;

    use quire_model::Code;

    use super::*;

    fn contents() -> Bytes {
        (0..3 * BLOCK_BYTES + 100).map(|at| (at % 251) as u8).collect()
    }

    #[tokio::test]
    async fn any_range_is_right_and_each_block_is_fetched_once() {
        let (contents, cache, fetched) = (contents(), Cache::new(64 << 20), Cell::new(0));
        let file = describe("f".into(), &contents);
        let edges = [BLOCK_BYTES + 1, 0, 7, BLOCK_BYTES, 3 * BLOCK_BYTES - 1, contents.len()];
        for (start, end) in
            edges.iter().flat_map(|start| edges.map(|end| (*start, end))).filter(|(start, end)| start <= end)
        {
            let fetch = |range: Range<u64>| {
                fetched.set(fetched.get() + range.end - range.start);
                std::future::ready(Ok(contents.slice(range.start as usize..range.end as usize)))
            };
            assert_eq!(cache.read(&file, start as u64..end as u64, fetch).await.unwrap(), contents.slice(start..end));
        }
        assert_eq!(fetched.get(), file.bytes);
    }

    #[tokio::test]
    async fn a_changed_or_short_block_is_never_returned() {
        let file = describe("f".into(), &contents());
        let mut changed = contents().to_vec();
        changed[BLOCK_BYTES + 5] ^= 1;
        for bad in [Bytes::from(changed), contents().slice(..BLOCK_BYTES)] {
            let read = Cache::new(1 << 20).read(&file, 0..file.bytes, |_| std::future::ready(Ok(bad.clone()))).await;
            assert_eq!(read.unwrap_err().code, Code::Damaged);
        }
    }
}
