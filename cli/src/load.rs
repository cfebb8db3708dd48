//! `quire load`. The files are read here, and their rows stream to the server as one bulk ingest.

use std::collections::HashMap;
use std::sync::Arc;
use std::time::Instant;

use arrow::array::AsArray;
use arrow::datatypes::Int64Type;
use arrow_flight::sql::{CommandStatementIngest, TableDefinitionOptions, TableExistsOption, TableNotExistOption};
use bytesize::ByteSize;
use futures::TryStreamExt;
use quire_connectors::{Load, Options, Target};
use quire_doors::flight::{KEY_OPTION, UPSERT_OPTION};
use quire_model::names::{printable, shown, suggestion};
use quire_model::{Result, error, refuse};
use quire_query::KIND_KEY;
use tokio::task::spawn_blocking;

use crate::arguments;
use crate::client::Client;
use crate::print::{counted, say};
use crate::progress::Bar;

pub async fn run(arguments: arguments::Load) -> Result<()> {
    let mut client = Client::connect(&arguments.connect).await?;
    let outcome = load(&mut client, arguments).await;
    client.close().await;
    let summary = outcome?;
    say(&summary).map_err(|cause| cause.within(format_args!("{summary}, but cannot print that")))
}

async fn load(client: &mut Client, arguments: arguments::Load) -> Result<String> {
    let started = Instant::now();
    let (table, target, creates) = target(client, &arguments).await?;
    let progress = Arc::new(Bar::on_terminal());
    let bar = progress.bar.clone();
    let arguments::Load {
        files,
        null,
        delimiter,
        encoding,
        date_format,
        decimal_mark,
        source,
        confidence,
        key,
        upsert,
        ..
    } = arguments;
    let options = Options { null, delimiter, encoding, date_format, decimal_mark, progress: Some(progress) };
    let names_files = source.is_none() && files.len() > 1;
    client.set("source", &source.unwrap_or_else(|| files[0].display().to_string())).await?;
    client.set("collector", "quire load").await?;
    client.set("confidence", &confidence.unwrap_or(1.0).to_string()).await?;
    let load =
        spawn_blocking(move || Load::plan(&files, target, options, names_files)).await.map_err(reading_failed)??;

    let key: Vec<_> = key.iter().map(|name| name.trim().to_lowercase()).collect();
    let (if_not_exist, if_exists) = if creates {
        (TableNotExistOption::Create, TableExistsOption::Fail)
    } else {
        (TableNotExistOption::Fail, TableExistsOption::Append)
    };
    let command = CommandStatementIngest {
        table: table.clone(),
        table_definition_options: Some(TableDefinitionOptions {
            if_not_exist: if_not_exist.into(),
            if_exists: if_exists.into(),
        }),
        options: HashMap::from([
            (KEY_OPTION.into(), serde_json::Value::from(key).to_string()),
            (UPSERT_OPTION.into(), upsert.to_string()),
        ]),
        ..Default::default()
    };
    let (schema, bytes) = (load.schema(), load.bytes());
    let count = load.feed(|schema, batches| client.ingest(command, schema, batches)).await;
    bar.finish_and_clear();
    let (count, seconds) = (count?, started.elapsed().as_secs_f64());
    let commit = client.run("SELECT last_commit_id()").await?.rows.batches.try_next().await?;
    let commit = commit.map_or(0, |row| row.column(0).as_primitive::<Int64Type>().value(0));
    let made = if creates {
        format!(
            "new table {} of {}",
            printable(&table),
            counted(schema.fields().len() as u64 - u64::from(names_files), "field")
        )
    } else {
        printable(&table)
    };
    Ok(format!("loaded {} ({}) into {made} in {seconds:.1} s, commit {commit}", counted(count, "row"), ByteSize(bytes)))
}

/// The table's name as the catalog has it, its fields, and whether it is yet to be made.
async fn target(client: &mut Client, arguments: &arguments::Load) -> Result<(String, Target, bool)> {
    let (tables, written) = (client.tables().await?, arguments.into.strip_prefix("public.").unwrap_or(&arguments.into));
    let folded = written.to_lowercase();
    match [written, &folded].into_iter().find_map(|wanted| tables.iter().find(|(name, _)| name == wanted)) {
        Some((name, schema)) => {
            let is_collection = schema.metadata().get(KIND_KEY).is_some_and(|kind| kind == "collection");
            Ok((name.clone(), Target::existing(schema, is_collection)?, false))
        }
        None if arguments.create => Ok((folded.clone(), Target::new_table(), true)),
        None => {
            let hint = Some(suggestion(written, tables.iter().map(|(name, _)| name))).filter(|hint| !hint.is_empty());
            refuse!(
                UnknownTable,
                "table {} does not exist{}",
                shown(written),
                hint.unwrap_or_else(|| "; --create makes it".into())
            )
        }
    }
}

fn reading_failed(cause: tokio::task::JoinError) -> quire_model::Error {
    error!(BadFile, "reading the files failed: {cause}")
}
