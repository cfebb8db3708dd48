//! The benchmark's compiled client. It uses prepared statements, and prints what it measured as JSON.

mod repeat;

use std::error::Error;
use std::path::PathBuf;
use std::time::Instant;

use clap::{Parser, Subcommand};
use futures::TryStreamExt;
use quire_cli::client::Client;
use serde_json::{Value, json};

type Outcome<T> = Result<T, Box<dyn Error + Send + Sync>>;

#[derive(Parser)]
struct Arguments {
    /// grpc://HOST:PORT or postgresql://HOST:PORT/DATABASE
    #[arg(long)]
    url: String,
    /// The password is QUIRE_PASSWORD
    #[arg(long)]
    user: String,
    #[command(subcommand)]
    work: Work,
}

#[derive(Subcommand)]
enum Work {
    /// Runs one statement again and again, from several connections
    Repeat(repeat::Repeat),
    /// Times the query in a file, and saves its last result as an Arrow stream
    Query {
        #[arg(long)]
        file: PathBuf,
        #[arg(long)]
        runs: usize,
        #[arg(long)]
        out: PathBuf,
    },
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
    let (Arguments { url, user, work }, password) = (Arguments::parse(), std::env::var("QUIRE_PASSWORD")?);
    let measured = match work {
        Work::Repeat(repeat) => repeat.run(&url, &user, &password).await?,
        Work::Query { file, runs, out } => {
            query(
                Client::log_in(&url, &Default::default(), &user, &password).await?,
                &std::fs::read_to_string(file)?,
                runs,
                out,
            )
            .await?
        }
    };
    println!("{measured}");
    Ok(())
}
