//! The `quire` program: its configuration, the wiring of a node's roles, and its client commands.

// `println!` panics once the reader of a pipe has left. `print::say` and `print::warn` do not.
#![deny(clippy::print_stdout, clippy::print_stderr)]

pub mod arguments;
mod backup;
pub mod client;
mod clock;
pub mod cluster;
pub mod demo;
mod gauges;
pub mod load;
pub mod logs;
pub mod mcp;
pub mod node;
pub mod parts;
mod print;
mod progress;
pub mod serve;
mod shell;
pub mod sql;

use quire_model::Result;

use crate::arguments::Command;

/// Here and not in the binary, which would compile every command's future a second time.
pub fn run(command: Command) -> Result<()> {
    let (runtime, serves) = (node::runtime()?, matches!(command, Command::Serve(_)));
    let outcome = runtime.block_on(async {
        match command {
            Command::Serve(arguments) => serve::run(arguments).await,
            Command::Sql(arguments) => sql::run(arguments).await,
            Command::Load(arguments) => load::run(arguments).await,
            Command::Cluster(arguments) => cluster::run(arguments).await,
            Command::Backup(arguments) => backup::back_up(arguments).await,
            Command::Restore(arguments) => backup::restore(arguments).await,
            Command::Check { place } => backup::check(&place).await,
            Command::Mcp(arguments) => mcp::run(arguments).await,
            Command::Demo => demo::run().await,
        }
    });
    // All that must be durable is, so a query that is still computing need not be waited for.
    // If its task were dropped, another reader could take the end of its rows for the whole.
    if serves {
        std::mem::forget(runtime)
    } else {
        runtime.shutdown_background()
    }
    outcome
}
