//! Prints results. Whatever a value holds, it stays text: it steers no terminal, and is no spreadsheet's formula.

use std::io::{BufWriter, IsTerminal, Write, stderr, stdout};
use std::time::Instant;

use arrow::datatypes::Schema;
use comfy_table::{CellAlignment, ContentArrangement, Table, presets};
use futures::TryStreamExt;
use indicatif::HumanCount;
use quire_doors::formats;
use quire_model::convert::Written;
use quire_model::names::printable;
use quire_model::{Code, Error, Result};

use crate::arguments::Format;
use crate::client::Answer;

/// A table is printed in pages, so that a long result starts at once and needs no memory.
const PAGE_ROWS: usize = 2000;

pub fn counted(count: u64, thing: &str) -> String {
    format!("{} {thing}{}", HumanCount(count), if count == 1 { "" } else { "s" })
}

/// A reader that has had enough, such as `head`, neither stops a command nor changes its exit code.
fn even_if_unread(printed: Result<()>) -> Result<()> {
    match printed {
        Err(cause) if cause.code == Code::Io && cause.message.starts_with("Broken pipe") => Ok(()),
        other => other,
    }
}

/// A line on standard output.
pub fn say(line: &str) -> Result<()> {
    even_if_unread(writeln!(stdout(), "{line}").map_err(Error::from))
}

/// A line on standard error. If that fails, there is nowhere to report it.
pub fn warn(line: &str) {
    _ = writeln!(stderr(), "{line}");
}

pub async fn print(answer: Answer, format: Format, started: Instant) -> Result<()> {
    even_if_unread(print_rows(answer, format, started).await)
}

async fn print_rows(Answer { mut rows, access_path }: Answer, format: Format, started: Instant) -> Result<()> {
    let (mut out, schema) = (BufWriter::new(stdout()), rows.schema.clone());
    if schema.fields().is_empty() {
        return Ok(if format == Format::Table { writeln!(out, "ok").and_then(|()| out.flush()) } else { Ok(()) }?);
    }
    let (mut page, mut count) = (Vec::new(), 0);
    // A query that fails at once prints no header.
    let mut next = rows.batches.try_next().await?;
    let shown: formats::Shown = if stdout().is_terminal() { |text| printable(&text) } else { std::convert::identity };
    let mut text = String::new();
    if format == Format::Csv {
        formats::csv_header(&mut text, &schema, shown);
    }
    while let Some(batch) = next {
        count += batch.num_rows() as u64;
        match format {
            Format::Jsonl => formats::json_lines(&mut text, &batch)?,
            Format::Csv => formats::csv_rows(&mut text, &batch, shown)?,
            Format::Table => {
                let columns = batch.columns().iter().map(Written::new).collect::<Result<Vec<_>>>()?;
                for row in 0..batch.num_rows() {
                    if page.len() == PAGE_ROWS {
                        writeln!(out, "{}", table(&schema, std::mem::take(&mut page)))?;
                    }
                    page.push(columns.iter().map(|column| column.value(row)).collect::<Result<_>>()?);
                }
            }
        }
        out.write_all(std::mem::take(&mut text).as_bytes())?;
        // Rows that are always ready would keep Ctrl-C from being seen.
        tokio::task::yield_now().await;
        next = rows.batches.try_next().await?;
    }
    out.write_all(text.as_bytes())?;
    if format == Format::Table {
        let via = if access_path.is_empty() { String::new() } else { format!(" via {}", printable(&access_path)) };
        let time = if stdout().is_terminal() { format!(" in {:.1?}", started.elapsed()) } else { String::new() };
        writeln!(out, "{}\n{}{via}{time}", table(&schema, page), counted(count, "row"))?;
    }
    Ok(out.flush()?)
}

fn table(schema: &Schema, rows: Vec<Vec<Option<String>>>) -> String {
    let cell = |value: Option<String>| {
        value.map_or("NULL".into(), |text| {
            text.trim_end_matches('\n').split('\n').map(printable).collect::<Vec<_>>().join("\n")
        })
    };
    let mut table = Table::new();
    table.load_preset(presets::UTF8_FULL_CONDENSED);
    // A terminal that was never told its size reports no columns.
    if table.width().is_some_and(|columns| columns > 0) {
        table.set_content_arrangement(ContentArrangement::Dynamic);
    }
    table.set_header(schema.fields().iter().map(|field| printable(field.name())));
    table.add_rows(rows.into_iter().map(|row| row.into_iter().map(cell)));
    for (column, _) in table.column_iter_mut().zip(schema.fields()).filter(|(_, field)| field.data_type().is_numeric())
    {
        column.set_cell_alignment(CellAlignment::Right);
    }
    table.to_string()
}
