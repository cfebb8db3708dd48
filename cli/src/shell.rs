//! The interactive shell.

use std::path::PathBuf;

use quire_model::names::printable;
use quire_model::{Result, error};
use quire_reader::syntax;
use rustyline::error::ReadlineError;
use rustyline::{Config, DefaultEditor};

use crate::print::{say, warn};
use crate::sql::Runner;

const HELP: &str = "End a statement with a semicolon. Ctrl-C cancels, and Ctrl-D or \\q leaves.\n\\d lists the tables, and \\d NAME describes one.";

fn history_file() -> Option<PathBuf> {
    let state = std::env::var_os("XDG_STATE_HOME")
        .map(PathBuf::from)
        .or_else(|| Some(std::env::home_dir()?.join(".local/state")))?;
    std::fs::create_dir_all(state.join("quire")).ok().map(|()| state.join("quire/history"))
}

pub(crate) async fn run(runner: &mut Runner) -> Result<()> {
    let broken = |cause: ReadlineError| error!(Io, "the terminal failed: {cause}");
    let mut editor = DefaultEditor::with_config(Config::builder().max_history_size(2000).map_err(broken)?.build())
        .map_err(broken)?;
    // The shell works without a history, as it must on its first run.
    let history = history_file().inspect(|file| drop(editor.load_history(file)));
    say(HELP)?;
    let mut typed = String::new();
    loop {
        match tokio::task::block_in_place(|| editor.readline(if typed.is_empty() { "quire> " } else { "  ...> " })) {
            Ok(line) => typed.extend([if typed.is_empty() { "" } else { "\n" }, &line]),
            Err(ReadlineError::Interrupted) => typed.clear(),
            Err(ReadlineError::Eof) => return Ok(()),
            Err(cause) => return Err(broken(cause)),
        }
        let command = typed.trim().trim_end_matches(';');
        let statements = match (command.split_once(' ').unwrap_or((command, "")), syntax::split(&typed)) {
            (("\\q" | "quit" | "exit", ""), _) => return Ok(()),
            (("\\d" | "\\dt", ""), _) => vec!["INFO FOR DATABASE".to_owned()],
            (("\\d", table), _) => vec![format!("INFO FOR TABLE {table}")],
            ((word, _), _) if word.starts_with('\\') || command == "help" => {
                say(HELP)?;
                Vec::new()
            }
            (_, script) if script.rest.is_some() => continue,
            (_, script) => script.complete.into_iter().map(str::to_owned).collect(),
        };
        if editor.add_history_entry(syntax::without_secrets(&std::mem::take(&mut typed))).unwrap_or(false) {
            history.iter().for_each(|file| drop(editor.append_history(file)));
        }
        for statement in statements {
            // Dropping the call ends the statement on the server.
            let outcome = tokio::select! {
                outcome = runner.statement(&statement) => outcome,
                _ = tokio::signal::ctrl_c() => Err(error!(Cancelled, "cancelled; a write has taken effect whole or not at all")),
            };
            if let Err(refusal) = outcome {
                warn(&format!("error: {}", printable(&refusal.to_string())));
                break;
            }
        }
    }
}
