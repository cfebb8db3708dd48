//! Results as CSV and as JSON. Whatever a value holds, it stays text, and is no spreadsheet's formula.

use arrow::array::{Array, RecordBatch, StringViewArray};
use arrow::datatypes::Schema;
use quire_model::Result;
use quire_model::convert::{Written, is_text, json};

/// Changes a cell's text before it is written, as a terminal needs.
pub type Shown = fn(String) -> String;

pub fn csv_header(out: &mut String, schema: &Schema, shown: Shown) {
    csv_line(out, schema.fields().iter().map(|field| (Some(shown(field.name().clone())), true)));
}

pub fn csv_rows(out: &mut String, batch: &RecordBatch, shown: Shown) -> Result<()> {
    let columns = batch.columns().iter().map(Written::new).collect::<Result<Vec<_>>>()?;
    let are_text = Vec::from_iter(batch.columns().iter().map(|column| is_text(column.data_type())));
    for row in 0..batch.num_rows() {
        let values = columns.iter().map(|column| column.value(row)).collect::<Result<Vec<_>>>()?;
        csv_line(out, values.into_iter().map(|value| value.map(shown)).zip(are_text.iter().copied()));
    }
    Ok(())
}

/// NULL is an empty cell, and empty text is `""`. Each value comes with whether it is a user's text.
fn csv_line(out: &mut String, values: impl Iterator<Item = (Option<String>, bool)>) {
    for (place, (value, is_text)) in values.enumerate() {
        out.extend((place > 0).then_some(','));
        let Some(mut text) = value else { continue };
        if is_text && text.starts_with(['=', '+', '-', '@', '\t', '\r']) && text.parse::<f64>().is_err() {
            text.insert(0, '\'');
        }
        if text.is_empty() || text.contains([',', '"', '\n', '\r']) {
            text = format!("\"{}\"", text.replace('"', "\"\""));
        }
        out.push_str(&text);
    }
    out.push('\n');
}

fn json_columns(batch: &RecordBatch) -> Result<Vec<StringViewArray>> {
    let columns = batch.schema_ref().fields().iter().zip(batch.columns());
    columns.map(|(field, values)| json::column(values, json::holds_json(field))).collect()
}

/// An object for each row, on a line of its own.
pub fn json_lines(out: &mut String, batch: &RecordBatch) -> Result<()> {
    let names = batch.schema_ref().fields().iter().map(|field| json::string(field.name()));
    let (members, mut line) = (Vec::from_iter(names.zip(json_columns(batch)?)), String::new());
    for row in 0..batch.num_rows() {
        line.clear();
        json::object(&mut line, &members, row, true);
        // Stored JSON keeps its own layout, in which a line end can only be space between tokens.
        out.extend([&line.replace(['\n', '\r'], " "), "\n"]);
    }
    Ok(())
}

/// The start of `{"columns": […], "rows": [[…]]}`, up to its first row.
pub(crate) fn json_head(schema: &Schema) -> String {
    let names = Vec::from_iter(schema.fields().iter().map(|field| json::string(field.name())));
    format!("{{\"columns\":[{}],\"rows\":[", names.join(","))
}

/// A list for each row.
pub(crate) fn json_rows(batch: &RecordBatch) -> Result<impl Iterator<Item = String> + use<>> {
    let columns = json_columns(batch)?;
    Ok((0..batch.num_rows()).map(move |row| {
        let cells = columns.iter().map(|column| if column.is_valid(row) { column.value(row) } else { "null" });
        format!("[{}]", Vec::from_iter(cells).join(","))
    }))
}
