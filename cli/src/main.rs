use std::io::IsTerminal;
use std::process::ExitCode;

use quire_cli::arguments::{self, Command};
use quire_cli::{cluster, demo, load, mcp, node, serve, sql};
use quire_model::{Result, names};
use tracing_subscriber::EnvFilter;

#[global_allocator]
static ALLOCATOR: mimalloc::MiMalloc = mimalloc::MiMalloc;

fn main() -> ExitCode {
    let command = arguments::parse();
    let usual = if matches!(command, Command::Serve(_)) { "warn,quire=info,openraft=off" } else { "warn,openraft=off" };
    let filter = EnvFilter::try_from_env("QUIRE_LOG").unwrap_or_else(|_| usual.into());
    tracing_subscriber::fmt()
        .with_env_filter(filter)
        .with_writer(std::io::stderr)
        .with_ansi(std::io::stderr().is_terminal())
        .init();
    match run(command) {
        Ok(()) => ExitCode::SUCCESS,
        Err(refusal) => {
            eprintln!("error: {}", names::printable(&refusal.to_string()));
            ExitCode::FAILURE
        }
    }
}

fn run(command: Command) -> Result<()> {
    let runtime = node::runtime()?;
    let outcome = runtime.block_on(async {
        match command {
            Command::Serve(arguments) => serve::run(arguments).await,
            Command::Sql(arguments) => sql::run(arguments).await,
            Command::Load(arguments) => load::run(arguments).await,
            Command::Cluster(arguments) => cluster::run(arguments).await,
            Command::Mcp(arguments) => mcp::run(arguments).await,
            Command::Demo => demo::run().await,
        }
    });
    // All that must be durable is, so a query that is still computing need not be waited for.
    runtime.shutdown_background();
    outcome
}
