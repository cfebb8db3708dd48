//! The benchmark's compiled client. It uses prepared statements, and prints what it measured as JSON.

mod cluster;
mod groups;
mod kafka;
mod repeat;
mod store;

use std::error::Error;
use std::path::PathBuf;
use std::time::{Duration, Instant};

use clap::Parser;
use futures::TryStreamExt;
use quire_cli::client::Client;
use serde_json::{Value, json};

type Outcome<T> = Result<T, Box<dyn Error + Send + Sync>>;

#[derive(clap::Args)]
struct Server {
    /// grpc://HOST:PORT or postgresql://HOST:PORT/DATABASE
    #[arg(long)]
    url: String,
    #[arg(long)]
    user: String,
    #[arg(long, env = "QUIRE_PASSWORD", hide_env_values = true)]
    password: String,
}

impl Server {
    async fn on_wire(&self) -> Outcome<tokio_postgres::Client> {
        on_wire(&self.url, &self.user, &self.password).await
    }
}

async fn on_wire(url: &str, user: &str, password: &str) -> Outcome<tokio_postgres::Client> {
    let mut config: tokio_postgres::Config = url.parse()?;
    let (client, connection) = config.user(user).password(password).connect(tokio_postgres::NoTls).await?;
    tokio::spawn(connection);
    Ok(client)
}

/// Of latencies that are in order, in seconds.
fn percentile(latencies: &[Duration], percent: usize) -> f64 {
    latencies[latencies.len() * percent / 100].as_secs_f64()
}

#[derive(Parser)]
enum Work {
    /// Runs one statement again and again, from several connections
    Repeat {
        #[command(flatten)]
        server: Server,
        #[command(flatten)]
        repeat: repeat::Repeat,
    },
    /// Times the query in a file, and saves its last result as an Arrow stream
    Query {
        #[command(flatten)]
        server: Server,
        #[arg(long)]
        file: PathBuf,
        #[arg(long)]
        runs: usize,
        #[arg(long)]
        out: PathBuf,
        #[arg(long)]
        rows_per_reader: Option<String>,
    },
    /// Sends messages through a mock Kafka cluster into the table `sales`
    Kafka {
        #[command(flatten)]
        server: Server,
        #[command(flatten)]
        flow: kafka::Flow,
    },
    /// Reads and acknowledges messages of the topic `events`, as its group `g`
    Groups {
        #[command(flatten)]
        server: Server,
        #[command(flatten)]
        drain: groups::Drain,
    },
    /// Starts a cluster, and measures it
    Cluster(cluster::Measure),
    /// Serves a slow object store, until its input ends
    Store(store::Serve),
    /// Times a block from each tier of the cache
    Tiers(store::Tiers),
}

async fn query(mut client: Client, text: &str, runs: usize, out: PathBuf) -> Outcome<Value> {
    client.set("result_cache", "off").await?;
    let (mut prepared, mut seconds) = (client.prepare(text).await?, Vec::new());
    for _ in 0..runs {
        let started = Instant::now();
        let rows = client.run_prepared(&mut prepared, None).await?.rows;
        let batches: Vec<_> = rows.batches.try_collect().await?;
        seconds.push(started.elapsed().as_secs_f64());
        std::fs::write(&out, quire_model::ipc::encode(&rows.schema, &batches)?)?;
    }
    client.close().await;
    Ok(json!({"seconds": seconds}))
}

/// One thread, since the client shares its machine with the server that it measures.
#[tokio::main(flavor = "current_thread")]
async fn main() -> Outcome<()> {
    let measured = match Work::parse() {
        Work::Repeat { server, repeat } => repeat.run(&server.url, &server.user, &server.password).await?,
        Work::Query { server, file, runs, out, rows_per_reader } => {
            let mut client = Client::log_in(&server.url, &Default::default(), &server.user, &server.password).await?;
            if let Some(rows) = rows_per_reader {
                client.set("rows_per_reader", &rows).await?;
            }
            query(client, &std::fs::read_to_string(file)?, runs, out).await?
        }
        Work::Kafka { server, flow } => flow.run(&server.on_wire().await?).await?,
        Work::Groups { server, drain } => drain.run(&server.on_wire().await?).await?,
        Work::Cluster(measure) => measure.run().await?,
        Work::Store(serve) => serve.run().await?,
        Work::Tiers(tiers) => tiers.run().await?,
    };
    println!("{measured}");
    Ok(())
}
