use std::io::{Write, stderr};
use std::process::ExitCode;

use quire_cli::{arguments, logs};
use quire_model::names;

#[global_allocator]
static ALLOCATOR: mimalloc::MiMalloc = mimalloc::MiMalloc;

fn main() -> ExitCode {
    let command = arguments::parse();
    let (cause, status) = match logs::start(&command).map(|()| quire_cli::run(command)) {
        Ok(Ok(())) => return ExitCode::SUCCESS,
        Ok(Err(refusal)) => (refusal.to_string(), 1),
        Err(wrong_use) => (wrong_use, 2),
    };
    _ = writeln!(stderr(), "error: {}", names::printable(&cause));
    status.into()
}
