//! `quire sql`.

use std::io::{IsTerminal, stdin};
use std::time::Instant;

use quire_doors::parameters;
use quire_model::names::shown;
use quire_model::{Error, Result, refuse};
use quire_reader::syntax::{self, Control, Statement};

use crate::arguments::{Format, Sql};
use crate::client::Client;
use crate::print::print;
use crate::shell;

/// A longer statement is not worth parsing to see whether it begins or ends a transaction.
const MAX_CONTROL_BYTES: usize = 4 << 10;

/// A connection, and how its statements are run and shown.
pub(crate) struct Runner {
    pub client: Client,
    pub format: Format,
    /// Names, and values as JSON.
    pub parameters: Vec<(String, String)>,
}

pub async fn run(arguments: Sql) -> Result<()> {
    let script = match (arguments.command, &arguments.file) {
        (Some(text), _) => Some(text),
        (None, Some(path)) => {
            Some(std::fs::read_to_string(path).map_err(|cause| Error::from(cause).within(path.display()))?)
        }
        (None, None) => (!stdin().is_terminal()).then(|| std::io::read_to_string(stdin())).transpose()?,
    };
    if let Some(script) = script.as_ref().filter(|_| arguments.has_param_flag) {
        check_used(script, &arguments.param)?;
    }
    let mut runner = Runner {
        client: Client::connect(&arguments.connect).await?,
        format: arguments.format,
        parameters: arguments.param,
    };
    let outcome = match script {
        Some(script) => runner.script(&script).await,
        None => shell::run(&mut runner).await,
    };
    runner.client.close().await;
    outcome
}

fn statements_of(text: &str) -> Vec<&str> {
    let script = syntax::split(text.trim_start_matches('\u{feff}'));
    script.complete.into_iter().chain(script.rest).collect()
}

/// Refuses a value that no statement takes. A script that does not parse is left for the server to refuse.
fn check_used(script: &str, given: &[(String, String)]) -> Result<()> {
    let names = statements_of(script).into_iter().map(|text| syntax::parse(text).map(|parsed| parsed.parameters));
    match names.collect::<Result<Vec<_>>>() {
        Ok(names) => parameters::check_used(&names.concat(), given.iter().map(|(name, _)| name)),
        Err(_) => Ok(()),
    }
}

impl Runner {
    /// Stops at the first statement that is refused.
    async fn script(&mut self, text: &str) -> Result<()> {
        let statements = statements_of(text);
        for (number, statement) in (1..).zip(&statements) {
            self.statement(statement).await.map_err(|mut refusal| {
                if statements.len() > 1 {
                    let told = syntax::without_secrets(statement);
                    refusal.message +=
                        &format!(" (in statement {number}: {})", shown(told.lines().next().unwrap_or_default()));
                }
                refusal
            })?;
        }
        let begins = |statement: &&str| match syntax::parse(statement).ok()?.statement {
            Statement::Transaction(Control::Begin(_)) => Some(true),
            Statement::Transaction(Control::Commit | Control::Rollback) => Some(false),
            _ => None,
        };
        if statements.iter().rev().filter(|statement| statement.len() < MAX_CONTROL_BYTES).find_map(begins)
            == Some(true)
        {
            refuse!(InTransaction, "the script ends without COMMIT, so its last transaction is rolled back");
        }
        Ok(())
    }

    pub async fn statement(&mut self, text: &str) -> Result<()> {
        let started = Instant::now();
        if self.parameters.is_empty() {
            return print(self.client.run(text).await?, self.format, started).await;
        }
        let given = |name: &str| self.parameters.iter().rfind(|(given, _)| given == name).map(|(_, json)| json);
        let bind = |names: &[String]| {
            let values = parameters::by_name(names, given).map_err(|mut missing| {
                missing.message += "; add --param NAME=JSON";
                missing
            });
            parameters::row(values?.into_iter().map(|json| parameters::json_value(json)))
        };
        print(self.client.run_with(text, bind).await?, self.format, started).await
    }
}
