//! `quire sql`.

use std::io::{IsTerminal, stdin};
use std::sync::Arc;
use std::time::Instant;

use arrow::array::{ArrayRef, NullArray, RecordBatch};
use arrow::datatypes::{DataType, Field, Schema};
use quire_doors::flight::refusal;
use quire_model::convert::text;
use quire_model::names::shown;
use quire_model::{Code, Error, Result, Type, error, refuse};
use quire_reader::syntax::{self, Control, Statement};
use serde_json::Value;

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
    let mut runner = Runner {
        client: Client::connect(&arguments.connect).await?,
        format: arguments.format,
        parameters: arguments.param,
    };
    let outcome = match script {
        Some(script) => runner.script(script.trim_start_matches('\u{feff}')).await,
        None => shell::run(&mut runner).await,
    };
    runner.client.close().await;
    // Whoever was reading, such as `head`, has had enough.
    outcome.or_else(|cause| {
        if cause.code == Code::Io && cause.message.starts_with("Broken pipe") { Ok(()) } else { Err(cause) }
    })
}

impl Runner {
    /// Stops at the first statement that is refused.
    async fn script(&mut self, text: &str) -> Result<()> {
        let script = syntax::split(text);
        let statements: Vec<_> = script.complete.into_iter().chain(script.rest).collect();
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
        let mut prepared = self.client.prepare(text).await?;
        let outcome = async {
            let bound = self.bound(prepared.parameter_schema().map_err(refusal)?)?;
            print(self.client.run_prepared(&mut prepared, bound).await?, self.format, started).await
        };
        outcome.await.and(prepared.close().await.map_err(refusal))
    }

    fn bound(&self, wanted: &Schema) -> Result<Option<RecordBatch>> {
        let values = wanted.fields().iter().map(|field| {
            let name = field.name().trim_start_matches('$');
            let given = self.parameters.iter().rfind(|(given, _)| given == name);
            value(
                &given
                    .ok_or_else(|| error!(UnknownParameter, "there is no value for ${name}; add --param {name}=…"))?
                    .1,
            )
        });
        let (fields, columns): (Vec<_>, Vec<_>) = values.collect::<Result<_>>()?;
        Ok((!fields.is_empty()).then(|| RecordBatch::try_new(Arc::new(Schema::new(fields)), columns)).transpose()?)
    }
}

fn type_of(value: &Value) -> Type {
    match value {
        Value::Bool(_) => Type::Bool,
        Value::Number(number) if number.is_i64() => Type::Int,
        Value::Number(_) => Type::Float,
        Value::String(_) | Value::Null => Type::String,
        Value::Array(items) => {
            let types = items.iter().filter(|item| !item.is_null()).map(type_of);
            let common = types.reduce(|a, b| match (a, b) {
                (Type::Int, Type::Float) | (Type::Float, Type::Int) => Type::Float,
                (a, b) => {
                    if a == b {
                        a
                    } else {
                        Type::Json
                    }
                }
            });
            match common.unwrap_or(Type::String) {
                Type::Json => Type::Json,
                element => Type::List(element.into()),
            }
        }
        Value::Object(_) => Type::Json,
    }
}

fn value(json: &str) -> Result<(Field, ArrayRef)> {
    let value: Value =
        serde_json::from_str(json).map_err(|cause| error!(BadText, "{} is not a value: {cause}", shown(json)))?;
    let is_long_integer = value.is_number() && !value.is_i64() && !json.contains(['.', 'e', 'E']);
    let ty = if is_long_integer { Type::Decimal { precision: 38, scale: 0 } } else { type_of(&value) };
    match value {
        Value::Null => Ok((Field::new("", DataType::Null, true), Arc::new(NullArray::new(1)))),
        value => Ok((ty.arrow_field("", true), text::column([Some(value.as_str().unwrap_or(json))].into_iter(), &ty)?)),
    }
}
