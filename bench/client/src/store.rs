//! MinIO behind a proxy that delays each call, and the time that a block takes from each tier of the cache.

use std::net::SocketAddr;
use std::ops::Range;
use std::path::PathBuf;
use std::sync::Arc;
use std::time::{Duration, Instant};

use bytes::Bytes;
use quire_chaos::network::{Network, STORE};
use quire_chaos::store::{BUCKET, Store};
use quire_cli::parts::DEFAULT_LEASE;
use quire_peers::{Peers, Wire};
use quire_proto::{BlocksReply, BlocksRequest, File, Node, Refusal};
use quire_store::Lease;
use quire_store::cache::{self, BLOCK_BYTES, Cache, Disk, Origin};
use quire_store::objects::{self, Objects};
use serde_json::{Value, json};
use tokio::io::{AsyncBufReadExt, BufReader};

use crate::{Outcome, percentile};

const BLOCKS: usize = 100;

#[derive(clap::Args)]
pub struct Serve {
    #[arg(long)]
    minio: PathBuf,
    #[arg(long)]
    folder: PathBuf,
    #[arg(long)]
    address: SocketAddr,
    #[arg(long)]
    proxy: SocketAddr,
}

impl Serve {
    /// Prints the variables that lead a node to it. Each line of input is then a delay in milliseconds, which it echoes.
    pub async fn run(self) -> Outcome<Value> {
        let (network, secret) = (Arc::new(Network::default()), quire_model::password::secret());
        let store = Store::start(&self.minio, &self.folder, self.address, &secret).await?;
        tokio::spawn(network.open(Some(0), (self.proxy, STORE, store.address)).await?);
        let variables =
            store.variables(self.proxy).into_iter().chain([("QUIRE_OBJECT_STORE", format!("s3://{BUCKET}"))]);
        println!("{}", Value::from_iter(variables));
        let mut lines = BufReader::new(tokio::io::stdin()).lines();
        while let Some(line) = lines.next_line().await? {
            let delay = Duration::from_millis(line.parse()?);
            network.conditions.send_modify(|now| now.delay = delay);
            println!("{line}");
        }
        Ok(Value::Null)
    }
}

#[derive(clap::Args)]
pub struct Tiers {
    #[arg(long, env = "QUIRE_OBJECT_STORE")]
    object_store: url::Url,
    #[arg(long, env = "QUIRE_CLUSTER_SECRET", hide_env_values = true)]
    cluster_secret: String,
    /// The peer address of a cluster's one reader
    #[arg(long)]
    reader: String,
    #[arg(long)]
    folder: PathBuf,
}

struct Bucket(objects::Store);

#[async_trait::async_trait]
impl Origin for Bucket {
    async fn get(&self, path: &str, range: Range<u64>) -> quire_model::Result<Bytes> {
        self.0.get(path, range).await
    }
}

/// A ring that has only that reader.
struct Outsider(Arc<Peers>, String);

#[async_trait::async_trait]
impl cache::Peers for Outsider {
    fn own_name(&self) -> &str {
        ""
    }

    fn readers(&self) -> Vec<(String, u64)> {
        vec![(self.1.clone(), 0)]
    }

    async fn blocks_of(&self, request: BlocksRequest) -> Result<BlocksReply, Refusal> {
        self.0.blocks(request).await
    }
}

/// The median seconds of a block, each read by itself. All must come from the one tier.
async fn pass(cache: &Cache, file: &File, tier: &str) -> Outcome<f64> {
    let hits = || {
        cache
            .tiers()
            .iter()
            .find(|(name, _)| *name == tier)
            .map_or(0, |(_, counts)| counts.hits.load(std::sync::atomic::Ordering::Relaxed))
    };
    let (before, mut times) = (hits(), Vec::new());
    for start in (0..file.bytes).step_by(BLOCK_BYTES) {
        let (range, began) = (start..start + BLOCK_BYTES as u64, Instant::now());
        cache.read_all(file, std::slice::from_ref(&range)).await?;
        times.push(began.elapsed());
    }
    times.sort_unstable();
    match hits() - before {
        found if found == BLOCKS as u64 => Ok(percentile(&times, 50)),
        found => Err(format!("{found} of {BLOCKS} blocks came from {tier}").into()),
    }
}

impl Tiers {
    pub async fn run(self) -> Outcome<Value> {
        let bucket = Arc::new(Bucket(objects::Store::at(&self.object_store, 2 * DEFAULT_LEASE)?));
        let contents = Bytes::from_iter(std::iter::repeat_with(rand::random::<u8>).take(BLOCKS * BLOCK_BYTES));
        let file = cache::describe(format!("tiers/{}", rand::random::<u64>()), &contents);
        bucket.0.put(&file.path, contents).await?;
        let open = |disk, peers| Cache::open(bucket.clone(), 1 << 30, disk, peers);
        let disk = || Some(Disk { folder: self.folder.join("blocks"), bytes: 1 << 30 });
        let first = open(disk(), None).await?;
        let (store, memory) = (pass(&first, &file, "l3").await?, pass(&first, &file, "l1").await?);
        first.close().await;
        let disk = pass(&open(disk(), None).await?, &file, "l1").await?;
        let lease = Lease::new("", DEFAULT_LEASE);
        let peers = Peers::new(lease.clone(), Some(Wire::new(&self.cluster_secret, None, lease)?));
        let peers = Arc::new(Outsider(peers, self.reader));
        // The first pass has the reader fetch them.
        pass(&open(None, Some(peers.clone())).await?, &file, "l2").await?;
        let peer = pass(&open(None, Some(peers)).await?, &file, "l2").await?;
        Ok(json!({"L1 memory": memory, "L1 disk": disk, "L2": peer, "L3": store}))
    }
}
