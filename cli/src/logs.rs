//! The log, which goes to standard error.

use std::io::{IsTerminal, stderr};

use tracing_subscriber::EnvFilter;

use crate::arguments::{Command, LogFormat};

/// A wrong `QUIRE_LOG` is an error.
pub fn start(command: &Command) -> Result<(), String> {
    let (usual, format) = match command {
        Command::Serve(serve) => ("warn,quire=info,openraft=off", serve.log_format),
        _ => ("warn,openraft=off", LogFormat::Text),
    };
    let given = std::env::var("QUIRE_LOG").ok().filter(|given| !given.is_empty());
    let filter =
        EnvFilter::try_new(given.as_deref().unwrap_or(usual)).map_err(|cause| format!("QUIRE_LOG: {cause}"))?;
    // Its report of a failed write would go to standard error too, and panic there.
    let log = tracing_subscriber::fmt().log_internal_errors(false).with_env_filter(filter).with_writer(stderr);
    match format {
        LogFormat::Text => log.with_ansi(stderr().is_terminal()).init(),
        LogFormat::Json => log.json().flatten_event(true).with_span_list(false).init(),
    }
    Ok(())
}
