use std::os::unix::fs::FileExt;
use std::sync::Weak;
use std::sync::atomic::Ordering::Relaxed;
use std::sync::atomic::{AtomicBool, AtomicUsize};

use parking_lot::Mutex;
use quire_model::Code;
use quire_proto::Refusal;

use super::*;

const BLOCK: u64 = BLOCK_BYTES as u64;

/// Gives the same contents for every path, and notes what it was asked for.
struct Store(Mutex<Bytes>, Mutex<Vec<Range<u64>>>);

#[async_trait::async_trait]
impl Origin for Store {
    async fn get(&self, _: &str, range: Range<u64>) -> Result<Bytes> {
        self.1.lock().push(range.clone());
        tokio::task::yield_now().await;
        let contents = self.0.lock();
        Ok(contents.slice(range.start as usize..contents.len().min(range.end as usize)))
    }
}

impl Store {
    fn of(blocks: usize) -> Arc<Self> {
        let block = |number: usize| Vec::from_iter((0..251).map(|at| (at + number) as u8)).repeat(1100);
        let contents = Vec::from_iter((0..blocks).map(|number| block(number)[..BLOCK_BYTES].to_vec())).concat();
        Arc::new(Self(Mutex::new(Bytes::from(contents).slice(100..)), Mutex::default()))
    }

    fn file(&self, path: impl ToString) -> File {
        describe(path.to_string(), &self.0.lock())
    }

    fn requests(&self) -> Vec<Range<u64>> {
        std::mem::take(&mut self.1.lock())
    }

    async fn cache(self: &Arc<Self>, disk: Option<Disk>) -> Cache {
        Cache::open(self.clone(), 128 << 20, disk, None).await.unwrap()
    }

    async fn check(&self, cache: &Cache, file: &File) {
        assert!(whole(cache, file).await.unwrap() == self.0.lock().clone());
    }
}

async fn whole(cache: &Cache, file: &File) -> Result<Bytes> {
    Ok(cache.read_all(file, std::slice::from_ref(&(0..file.bytes))).await?.remove(0))
}

#[tokio::test]
async fn a_file_that_is_shorter_than_it_is_said_to_be_is_damaged_whether_it_is_held_or_not() {
    let store = Store::of(1);
    let (cache, sound) = (store.cache(None).await, store.file("f"));
    let longer = File { bytes: sound.bytes + 16, ..sound.clone() };
    for range in [0..longer.bytes, 0..longer.bytes, sound.bytes + 8..longer.bytes] {
        assert_eq!(cache.read_all(&longer, &[range]).await.unwrap_err().code, Code::Damaged);
        store.check(&cache, &sound).await;
    }
}

#[tokio::test]
async fn any_range_is_right_and_each_block_is_fetched_once() {
    let store = Store::of(4);
    let (cache, file, contents) = (store.cache(None).await, store.file("f"), store.0.lock().clone());
    let edges = [BLOCK + 1, 0, 7, BLOCK, 3 * BLOCK - 1, file.bytes];
    let ranges = edges.iter().flat_map(|start| edges.map(|end| *start..end)).filter(|range| range.start <= range.end);
    let check = async |range: Range<u64>| {
        let read = cache.read_all(&file, std::slice::from_ref(&range)).await.unwrap();
        assert!(read == [contents.slice(range.start as usize..range.end as usize)]);
    };
    futures::future::join_all(ranges.map(check)).await;
    assert_eq!(store.requests().iter().map(|range| range.end - range.start).sum::<u64>(), file.bytes);
}

#[tokio::test]
async fn near_blocks_share_a_request_of_a_bounded_size() {
    let store = Store::of(40);
    let ranges = [0..1, 3 * BLOCK..3 * BLOCK + 1, 9 * BLOCK..30 * BLOCK];
    store.cache(None).await.read_all(&store.file("f"), &ranges).await.unwrap();
    assert_eq!(store.requests(), [0..4 * BLOCK, 9 * BLOCK..25 * BLOCK, 25 * BLOCK..30 * BLOCK]);
}

#[tokio::test]
async fn a_changed_or_short_block_is_never_returned() {
    let store = Store::of(3);
    let (file, sound) = (store.file("f"), store.0.lock().clone());
    let mut changed = sound.to_vec();
    changed[BLOCK_BYTES + 5] ^= 1;
    for bad in [Bytes::from(changed), sound.slice(..BLOCK_BYTES)] {
        *store.0.lock() = bad;
        assert_eq!(whole(&store.cache(None).await, &file).await.unwrap_err().code, Code::Damaged);
    }
}

#[tokio::test]
async fn a_scan_larger_than_the_cache_leaves_the_hot_set() {
    let store = Store::of(8);
    let (cache, hot) = (store.cache(None).await, store.file("hot"));
    for _ in 0..4 {
        whole(&cache, &hot).await.unwrap();
    }
    for cold in (0..100).map(|number| File { path: number.to_string(), ..hot.clone() }) {
        whole(&cache, &cold).await.unwrap();
        whole(&cache, &cold).await.unwrap();
    }
    store.requests();
    whole(&cache, &hot).await.unwrap();
    assert_eq!(store.requests(), []);
    whole(&cache, &store.file(0)).await.unwrap();
    assert_ne!(store.requests(), []);
}

#[tokio::test]
async fn the_disk_is_warm_after_a_restart_and_a_damaged_or_unusable_one_only_costs_reads() {
    let (store, folder) = (Store::of(8), tempfile::tempdir().unwrap());
    let (file, path) = (store.file("f"), folder.path().join("blocks"));
    let requests = async |path: &std::path::Path| {
        let cache = store.cache(Some(Disk { folder: path.into(), bytes: MIN_DISK_BYTES })).await;
        store.check(&cache, &file).await;
        cache.close().await;
        store.requests().len()
    };
    assert_eq!([requests(&path).await, requests(&path).await], [1, 0]);
    let regions = Vec::from_iter(path.read_dir().unwrap().map(|region| region.unwrap().path()));
    assert_eq!(regions.iter().map(|region| region.metadata().unwrap().len()).sum::<u64>(), MIN_DISK_BYTES);
    for step in [100_000, 1000] {
        for disk in regions.iter().map(|region| std::fs::File::options().write(true).open(region).unwrap()) {
            (1..4 << 20).step_by(step).for_each(|at| disk.write_all_at(&[0xff; 40], at).unwrap());
        }
        assert_eq!(requests(&path).await, 1);
    }
    assert_eq!(requests(&regions[0]).await, 1);
    Disk { folder: path.clone(), bytes: 0 }.trim().unwrap();
    assert!(!path.exists());
}

#[derive(Default)]
struct Cluster {
    readers: Mutex<Vec<(String, Weak<Cache>)>>,
    is_silent: AtomicBool,
    lies: AtomicBool,
    calls: AtomicUsize,
}

struct Member(Arc<Cluster>, String);

#[async_trait::async_trait]
impl Peers for Member {
    fn own_name(&self) -> &str {
        &self.1
    }

    fn readers(&self) -> Vec<(String, u64)> {
        self.0.readers.lock().iter().map(|(name, _)| (name.clone(), 0)).collect()
    }

    async fn blocks_of(&self, request: BlocksRequest) -> Result<BlocksReply, Refusal> {
        self.0.calls.fetch_add(1, Relaxed);
        if self.0.is_silent.load(Relaxed) {
            return std::future::pending().await;
        }
        let peer = self.0.readers.lock().iter().find(|(name, _)| *name == request.node).unwrap().1.upgrade().unwrap();
        let mut reply = peer.serve(request).await?;
        reply.blocks.values_mut().filter(|_| self.0.lies.load(Relaxed)).for_each(|block| *block = block.slice(1..));
        Ok(reply)
    }
}

impl Cluster {
    async fn join(self: &Arc<Self>, store: &Arc<Store>) -> Arc<Cache> {
        let name = format!("reader {}", self.readers.lock().len());
        let member = Arc::new(Member(self.clone(), name.clone()));
        let cache = Arc::new(Cache::open(store.clone(), 128 << 20, None, Some(member)).await.unwrap());
        self.readers.lock().push((name, Arc::downgrade(&cache)));
        cache
    }
}

#[tokio::test]
async fn a_cluster_reads_a_block_once_and_a_new_reader_gets_all_from_its_peers() {
    let (store, cluster) = (Store::of(1), Arc::new(Cluster::default()));
    let mut readers = vec![cluster.join(&store).await, cluster.join(&store).await, cluster.join(&store).await];
    let files = Vec::from_iter((0..30).map(|number| store.file(number)));
    for file in &files {
        store.check(&readers[0], file).await;
    }
    readers.push(cluster.join(&store).await);
    for file in &files {
        store.check(&readers[3], file).await;
    }
    assert_eq!(store.requests().len(), files.len());
    let counts = readers[3].tiers().map(|(_, counts)| [&counts.hits, &counts.misses].map(|count| count.load(Relaxed)));
    assert_eq!(counts[2..], [[30, 0], [0, 0]]);
}

#[tokio::test]
async fn a_peer_that_lies_or_is_silent_is_done_without_and_costs_one_time_out() {
    let (store, cluster) = (Store::of(1), Arc::new(Cluster::default()));
    let (first, file) = (cluster.join(&store).await, store.file("f"));
    store.check(&first, &file).await;
    let second = cluster.join(&store).await;
    cluster.lies.store(true, Relaxed);
    store.check(&second, &file).await;
    assert_eq!(store.requests().len(), 2);
    cluster.is_silent.store(true, Relaxed);
    store.check(&second, &store.file("g")).await;
    let calls = cluster.calls.load(Relaxed);
    for number in 0..5 {
        store.check(&second, &store.file(number)).await;
    }
    assert_eq!((cluster.calls.load(Relaxed), store.requests().len()), (calls, 6));
}

#[tokio::test]
async fn only_scans_that_recur_and_fit_are_worth_holding() {
    let cache = Store::of(1).cache(None).await;
    let due = |all: &[AtomicU64], bytes| all.iter().filter(|last| cache.is_scanned_again(last, bytes)).count();
    let passes = |count: usize, bytes| {
        let all = Vec::from_iter((0..count).map(|_| AtomicU64::default()));
        [(); 3].map(|()| due(&all, bytes))
    };
    // Of 56 MiB.
    assert_eq!([passes(40, 1 << 20), passes(50, 1 << 20), passes(1, 4 << 20)], [[0, 40, 40], [0; 3], [0; 3]]);
}
