use std::io::IsTerminal;
use std::process::ExitCode;

use quire_cli::arguments::{self, Command};
use quire_model::names;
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
    match quire_cli::run(command) {
        Ok(()) => ExitCode::SUCCESS,
        Err(refusal) => {
            eprintln!("error: {}", names::printable(&refusal.to_string()));
            ExitCode::FAILURE
        }
    }
}
