//! The benchmark's compiled client. It uses prepared statements, and prints what it measured as JSON.

use std::error::Error;
use std::path::PathBuf;
use std::sync::Arc;
use std::time::{Duration, Instant};

use arrow::array::{ArrayRef, Int64Array, RecordBatch, StringArray};
use clap::Parser;
use futures::TryStreamExt;
use quire_cli::client::{Client, UpdateHandle};
use serde_json::{Value, json};

type Outcome<T> = Result<T, Box<dyn Error + Send + Sync>>;

const INSERT: &str = "INSERT INTO events VALUES ($1, $2)";

#[derive(Parser)]
enum Work {
    /// Inserts one row at a time into `events (id, body)`, from several connections
    Inserts {
        /// grpc://HOST:PORT or postgresql://USER@HOST:PORT/DATABASE; the password is QUIRE_PASSWORD
        #[arg(long)]
        url: String,
        #[arg(long)]
        clients: i64,
        #[arg(long)]
        seconds: f64,
    },
    /// Times the query in a file, and saves its last result as an Arrow stream
    Query {
        #[arg(long)]
        url: String,
        #[arg(long)]
        file: PathBuf,
        #[arg(long)]
        runs: usize,
        #[arg(long)]
        out: PathBuf,
    },
}

enum Inserter {
    Quire(Box<Client>, UpdateHandle),
    Postgres(tokio_postgres::Client, tokio_postgres::Statement),
}

impl Inserter {
    async fn connect(url: &str, password: &str) -> Outcome<Self> {
        if url.starts_with("grpc") {
            let mut client = Client::log_in(url, "root", password).await?;
            client.set("durability", "sync").await?;
            let handle = client.prepare_update(INSERT).await?;
            return Ok(Self::Quire(client.into(), handle));
        }
        let (client, connection) =
            url.parse::<tokio_postgres::Config>()?.password(password).connect(tokio_postgres::NoTls).await?;
        tokio::spawn(connection);
        let statement = client.prepare(INSERT).await?;
        Ok(Self::Postgres(client, statement))
    }

    /// Returns how many rows the server acknowledged.
    async fn insert(&mut self, id: i64) -> Outcome<u64> {
        let body = format!("event {id:094}");
        Ok(match self {
            Self::Quire(client, handle) => {
                let columns: [(_, ArrayRef); 2] =
                    [("0", Arc::new(Int64Array::from(vec![id]))), ("1", Arc::new(StringArray::from(vec![body])))];
                client.update(handle, RecordBatch::try_from_iter(columns)?).await?
            }
            Self::Postgres(client, statement) => client.execute(&*statement, &[&id, &body]).await?,
        })
    }
}

async fn inserts(url: &str, password: &str, clients: i64, length: Duration) -> Outcome<Value> {
    let inserters = futures::future::try_join_all((0..clients).map(|_| Inserter::connect(url, password))).await?;
    let started = Instant::now();
    let runs = inserters.into_iter().zip(0..).map(async |(mut inserter, first)| {
        let (mut count, mut latencies) = (0, Vec::new());
        for id in (first..).step_by(clients as usize).take_while(|_| started.elapsed() < length) {
            let sent = Instant::now();
            count += inserter.insert(id).await?;
            latencies.push(sent.elapsed());
        }
        Outcome::Ok((count, latencies))
    });
    let (counts, latencies): (Vec<u64>, Vec<_>) = futures::future::try_join_all(runs).await?.into_iter().unzip();
    let (seconds, mut latencies) = (started.elapsed().as_secs_f64(), latencies.concat());
    latencies.sort_unstable();
    let millis =
        |percent: usize| latencies.get(latencies.len() * percent / 100).map(|latency| latency.as_secs_f64() * 1e3);
    Ok(json!({"count": counts.iter().sum::<u64>(), "seconds": seconds, "p50_ms": millis(50), "p99_ms": millis(99)}))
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
    let (work, password) = (Work::parse(), std::env::var("QUIRE_PASSWORD")?);
    let measured = match work {
        Work::Inserts { url, clients, seconds } => {
            inserts(&url, &password, clients, Duration::from_secs_f64(seconds)).await?
        }
        Work::Query { url, file, runs, out } => {
            query(Client::log_in(&url, "root", &password).await?, &std::fs::read_to_string(file)?, runs, out).await?
        }
    };
    println!("{measured}");
    Ok(())
}
