//! Measures a cluster of nine processes over MinIO, with the default lease. Each call starts a cluster of its own.

use std::path::PathBuf;
use std::time::{Duration, Instant};

use object_store::{ObjectStore, PutMode};
use quire_chaos::cluster::{Cluster, Plan, READERS};
use quire_chaos::session::eventually;
use quire_cli::parts::DEFAULT_LEASE;
use serde_json::{Value, json};

use crate::Outcome;
use crate::repeat::Repeat;

const SECONDS: f64 = 5.0;
/// About one commit's frame.
const PUT_BYTES: usize = 1500;
const KEYS: i64 = 100_000;

#[derive(clap::Args)]
pub struct Measure {
    #[arg(long)]
    quire: PathBuf,
    #[arg(long)]
    minio: PathBuf,
    #[arg(long)]
    folder: PathBuf,
    /// Adds this to each call to the store, and inserts from `--clients` connections. Without it, the rest is measured
    #[arg(long, requires = "clients")]
    delay_ms: Option<u64>,
    #[arg(long)]
    clients: Option<i64>,
}

impl Measure {
    pub async fn run(self) -> Outcome<Value> {
        let Self { quire, minio, folder, delay_ms, clients } = self;
        let (lease, proxies_store) = (DEFAULT_LEASE, delay_ms.is_some());
        let mut cluster =
            Cluster::start(Plan { quire, minio, folder, lease, proxies_peers: false, proxies_store }).await?;
        let measured = match delay_ms.zip(clients) {
            Some((delay_ms, clients)) => {
                cluster.network.conditions.send_modify(|now| now.delay = Duration::from_millis(delay_ms));
                json!({"inserts": inserts(&cluster, clients, 2.0 * SECONDS).await?})
            }
            None => {
                // A PUT's time drifts, so it is taken on both sides of the inserts.
                let before = bare_put(&cluster, "before").await?;
                json!({
                    "inserts": inserts(&cluster, 1, SECONDS).await?,
                    "put": before.midpoint(bare_put(&cluster, "after").await?),
                    "reads": reads(&cluster).await?,
                    "failover": failover(&mut cluster).await?,
                })
            }
        };
        cluster.stop().await;
        Ok(measured)
    }
}

async fn repeat(cluster: &Cluster, repeat: Repeat) -> Outcome<Value> {
    repeat.run(&cluster.door(READERS.start).url, "root", &cluster.secret).await
}

async fn inserts(cluster: &Cluster, clients: i64, seconds: f64) -> Outcome<Value> {
    cluster.root().values("CREATE TABLE events (id bigint PRIMARY KEY, body text)").await?;
    let measured = repeat(cluster, Repeat::new("INSERT INTO events VALUES ($1, $2)", clients, seconds, None)).await?;
    let stored = cluster.root().numbers("SELECT count(*), sum(id) FROM events").await?;
    if json!(stored) != json!([measured["count"], measured["key_sum"]]) {
        return Err(format!("the table's count and sum are {stored:?} after {measured}").into());
    }
    Ok(measured)
}

/// The median seconds of a create-only PUT.
async fn bare_put(cluster: &Cluster, folder: &str) -> Outcome<f64> {
    let (began, mut times) = (Instant::now(), Vec::new());
    while began.elapsed().as_secs_f64() < SECONDS / 2.0 {
        let (path, sent) = (format!("{folder}/1/1/{:020}", times.len()).into(), Instant::now());
        cluster.store.bucket.put_opts(&path, vec![7; PUT_BYTES].into(), PutMode::Create.into()).await?;
        times.push(sent.elapsed());
    }
    times.sort_unstable();
    Ok(times[times.len() / 2].as_secs_f64())
}

async fn reads(cluster: &Cluster) -> Outcome<Value> {
    let fill = format!("INSERT INTO numbers SELECT value, value FROM range({KEYS})");
    for statement in ["CREATE TABLE numbers (id bigint PRIMARY KEY, n bigint)", &fill, "COMPACT"] {
        cluster.root().values(statement).await?;
    }
    let read = |seconds| repeat(cluster, Repeat::new("SELECT n FROM numbers WHERE id = $1", 1, seconds, Some(KEYS)));
    let measured = read(1.0).await.and(read(SECONDS).await)?;
    if measured["value_sum"] != measured["key_sum"] {
        return Err(format!("the reads have wrong answers: {measured}").into());
    }
    Ok(measured)
}

/// The seconds from the kill to the next acknowledged write.
async fn failover(cluster: &mut Cluster) -> Outcome<f64> {
    let (mut root, writer) = (cluster.root(), cluster.writer_of("main").await?);
    let (count, insert) = ("SELECT count(*) FROM events", "INSERT INTO events VALUES (-1, '') ON CONFLICT DO NOTHING");
    let (before, patience, killed) = (root.numbers(count).await?, root.door.patience(), Instant::now());
    cluster.kill([writer]).await?;
    eventually(patience, async || root.values(insert).await).await?;
    let seconds = killed.elapsed().as_secs_f64();
    if root.numbers(count).await? != [before[0] + 1] {
        return Err("the failover has lost or doubled a row".into());
    }
    Ok(seconds)
}
