//! Prints results. Whatever a value holds, it stays text: it steers no terminal, and is no spreadsheet's formula.

use std::io::{BufWriter, IsTerminal, Write, stdout};
use std::time::Instant;

use arrow::array::RecordBatch;
use arrow::datatypes::Schema;
use comfy_table::{CellAlignment, ContentArrangement, Table, presets};
use futures::TryStreamExt;
use indicatif::HumanCount;
use quire_model::Result;
use quire_model::convert::{Written, is_text, json};
use quire_model::names::printable;

use crate::arguments::Format;
use crate::client::Answer;

/// A table is printed in pages, so that a long result starts at once and needs no memory.
const PAGE_ROWS: usize = 2000;

pub fn counted(count: u64, thing: &str) -> String {
    format!("{} {thing}{}", HumanCount(count), if count == 1 { "" } else { "s" })
}

pub async fn print(Answer { mut rows, access_path }: Answer, format: Format, started: Instant) -> Result<()> {
    let (mut out, schema) = (BufWriter::new(stdout()), rows.schema.clone());
    if schema.fields().is_empty() {
        return Ok(if format == Format::Table { writeln!(out, "ok").and_then(|()| out.flush()) } else { Ok(()) }?);
    }
    let (mut page, mut count) = (Vec::new(), 0);
    // A query that fails at once prints no header.
    let mut next = rows.batches.try_next().await?;
    if format == Format::Csv {
        csv_line(&mut out, schema.fields().iter().map(|field| (Some(field.name().clone()), true)))?;
    }
    while let Some(batch) = next {
        count += batch.num_rows() as u64;
        match format {
            Format::Jsonl => json_lines(&mut out, &batch)?,
            Format::Csv | Format::Table => {
                let columns = batch.columns().iter().map(Written::new).collect::<Result<Vec<_>>>()?;
                for row in 0..batch.num_rows() {
                    let values = columns.iter().map(|column| column.value(row)).collect::<Result<Vec<_>>>()?;
                    if format == Format::Csv {
                        csv_line(
                            &mut out,
                            values
                                .into_iter()
                                .zip(schema.fields())
                                .map(|(value, field)| (value, is_text(field.data_type()))),
                        )?;
                        continue;
                    }
                    if page.len() == PAGE_ROWS {
                        writeln!(out, "{}", table(&schema, std::mem::take(&mut page)))?;
                    }
                    page.push(values);
                }
            }
        }
        // Rows that are always ready would keep Ctrl-C from being seen.
        tokio::task::yield_now().await;
        next = rows.batches.try_next().await?;
    }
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
    table.load_preset(presets::UTF8_FULL_CONDENSED).set_content_arrangement(ContentArrangement::Dynamic);
    table.set_header(schema.fields().iter().map(|field| printable(field.name())));
    table.add_rows(rows.into_iter().map(|row| row.into_iter().map(cell)));
    for (column, _) in table.column_iter_mut().zip(schema.fields()).filter(|(_, field)| field.data_type().is_numeric())
    {
        column.set_cell_alignment(CellAlignment::Right);
    }
    table.to_string()
}

/// NULL is an empty cell, and empty text is `""`. Each value comes with whether it is a user's text.
fn csv_line(out: &mut impl Write, values: impl Iterator<Item = (Option<String>, bool)>) -> std::io::Result<()> {
    static IS_TERMINAL: std::sync::LazyLock<bool> = std::sync::LazyLock::new(|| stdout().is_terminal());
    let cells = values.map(|(value, is_text)| {
        let Some(mut text) = value.map(|text| if *IS_TERMINAL { printable(&text) } else { text }) else {
            return String::new();
        };
        if is_text && text.starts_with(['=', '+', '-', '@', '\t', '\r']) && text.parse::<f64>().is_err() {
            text.insert(0, '\'');
        }
        if text.is_empty() || text.contains([',', '"', '\n', '\r']) {
            format!("\"{}\"", text.replace('"', "\"\""))
        } else {
            text
        }
    });
    writeln!(out, "{}", cells.collect::<Vec<_>>().join(","))
}

fn json_lines(out: &mut impl Write, batch: &RecordBatch) -> Result<()> {
    let columns = batch.schema_ref().fields().iter().zip(batch.columns());
    let members =
        columns.map(|(field, values)| Ok((json::string(field.name()), json::column(values, json::holds_json(field))?)));
    let (members, mut line) = (members.collect::<Result<Vec<_>>>()?, String::new());
    for row in 0..batch.num_rows() {
        line.clear();
        json::object(&mut line, &members, row, true);
        // Stored JSON keeps its own layout, in which a line end can only be space between tokens.
        writeln!(out, "{}", line.replace(['\n', '\r'], " "))?;
    }
    Ok(())
}
