//! `quire demo`: the tour, on a node that lasts as long as the command.

use std::io::{IsTerminal, stdin, stdout};

use quire_model::Result;
use quire_reader::syntax;

use crate::arguments::{Connect, Format};
use crate::client::Client;
use crate::print::say;
use crate::shell;
use crate::sql::Runner;

const TOUR: &str = include_str!("../../examples/tour.sql");

pub async fn run() -> Result<()> {
    let folder = tempfile::Builder::new().prefix("quire-demo-").tempdir()?;
    let client = Client::connect(&Connect { data: Some(folder.path().into()), ..Connect::default() }).await?;
    let mut runner = Runner { client, format: Format::Table, parameters: Vec::new() };
    let outcome = tour(&mut runner).await;
    runner.client.close().await;
    outcome
}

async fn tour(runner: &mut Runner) -> Result<()> {
    let mut rest = TOUR;
    for statement in syntax::split(TOUR).complete {
        let (comments, after) = rest.split_once(statement).unwrap_or_default();
        say(&format!("{}{statement};", comments.strip_prefix(";\n").unwrap_or(comments)))?;
        runner.statement(statement).await?;
        rest = after;
    }
    if stdin().is_terminal() && stdout().is_terminal() {
        say("\nThe tables are yours until you leave.")?;
        shell::run(runner).await?;
    }
    Ok(())
}
