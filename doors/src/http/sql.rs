//! `POST /v1/sql`.

use std::sync::Arc;

use arrow::array::RecordBatch;
use arrow::datatypes::Schema;
use arrow::ipc::writer::StreamWriter;
use axum::Extension;
use axum::body::Body;
use axum::extract::Request;
use axum::http::StatusCode;
use axum::http::header::{ACCEPT, CONTENT_TYPE};
use axum::response::{IntoResponse, Response};
use futures::{StreamExt, TryStreamExt, stream};
use quire_model::{Result, error, limits};
use quire_reader::Rows;
use serde_json::value::RawValue;
use utoipa::openapi::schema::{Object, ObjectBuilder, SchemaType, Type};

use super::problem::Problem;
use super::{media_type, receive};
use crate::callers::{Visitor, header};
use crate::{formats, parameters};

const JSON: &str = "application/json";
const JSON_LINES: &str = "application/x-ndjson";
const CSV: &str = "text/csv";
const ARROW: &str = "application/vnd.apache.arrow.stream";
/// So much of a result is made before its status is sent, so that an early error is still a problem with a status.
const FIRST_BYTES: usize = 256 << 10;

#[derive(serde::Deserialize, utoipa::ToSchema)]
#[serde(deny_unknown_fields)]
struct Statement<'a> {
    /// One statement. Its parameters are `$1`, `?` or `$name`.
    #[schema(example = "SELECT 1 AS one")]
    sql: String,
    #[serde(borrow)]
    #[schema(schema_with = parameters_schema, required = false)]
    params: Option<&'a RawValue>,
}

fn parameters_schema() -> Object {
    let kinds = SchemaType::Array(vec![Type::Array, Type::Object, Type::Null]);
    ObjectBuilder::new().schema_type(kinds).description(Some("Their values, by position or by name")).build()
}

/// A write without `RETURNING` has the columns `count` and `commit_id`.
#[derive(utoipa::ToSchema)]
#[expect(dead_code, reason = "it describes what is written as a stream")]
struct Answer {
    columns: Vec<String>,
    rows: Vec<Vec<serde_json::Value>>,
}

enum Encoder {
    Json { has_rows: bool },
    JsonLines,
    Csv,
    Arrow(Box<StreamWriter<Vec<u8>>>),
}

/// The format that `Accept` likes best.
fn accepted(accept: &str) -> Option<&'static str> {
    let offer = |offer: &str| {
        let mut parts = offer.split(';').map(str::trim);
        let format = match parts.next()?.to_lowercase().as_str() {
            JSON | "*/*" | "application/*" | "" => JSON,
            JSON_LINES | "application/jsonl" | "application/jsonlines" | "application/x-jsonlines" => JSON_LINES,
            CSV | "text/*" => CSV,
            ARROW => ARROW,
            _ => return None,
        };
        let weight = parts.find_map(|part| part.strip_prefix("q=")?.parse().ok()).unwrap_or(1f32);
        (weight > 0.0).then_some(((weight, !offer.contains('*')), format))
    };
    accept
        .split(',')
        .filter_map(offer)
        .reduce(|best, next| if next.0 > best.0 { next } else { best })
        .map(|best| best.1)
}

impl Encoder {
    /// With what comes before the first row.
    fn new(format: &str, schema: &Schema) -> Result<(Self, Vec<u8>)> {
        let mut head = String::new();
        let encoder = match format {
            JSON_LINES => Self::JsonLines,
            CSV if schema.fields().is_empty() => Self::Csv,
            CSV => {
                formats::csv_header(&mut head, schema, std::convert::identity);
                Self::Csv
            }
            ARROW => Self::Arrow(StreamWriter::try_new(Vec::new(), schema)?.into()),
            _ => {
                head = formats::json_head(schema);
                Self::Json { has_rows: false }
            }
        };
        Ok((encoder, head.into()))
    }

    /// With no batch, what comes after the last row.
    fn encode(&mut self, batch: Option<RecordBatch>) -> Result<Vec<u8>> {
        let mut text = String::new();
        match (self, batch) {
            (Self::Arrow(writer), batch) => {
                if let Some(batch) = batch { writer.write(&batch) } else { writer.finish() }?;
                return Ok(std::mem::take(writer.get_mut()));
            }
            (Self::Json { has_rows }, Some(batch)) => {
                for row in formats::json_rows(&batch)? {
                    text.extend([if std::mem::replace(has_rows, true) { "," } else { "" }, &row]);
                }
            }
            (Self::Json { .. }, None) => text.push_str("]}\n"),
            (Self::JsonLines, Some(batch)) => formats::json_lines(&mut text, &batch)?,
            (Self::Csv, Some(batch)) => formats::csv_rows(&mut text, &batch, std::convert::identity)?,
            (Self::JsonLines | Self::Csv, None) => {}
        }
        Ok(text.into())
    }
}

/// Runs one statement.
///
/// The result is streamed, in the format that `Accept` asks for. An error that comes after its start breaks the
/// connection off, so a part of a result never looks whole.
#[utoipa::path(
    post,
    path = "/v1/sql",
    request_body = Statement,
    security(("basic" = []), ("bearer" = [])),
    responses(
        (status = 200, description = "The result", content(
            (Answer = "application/json"),
            (String = "text/csv"),
            (String = "application/x-ndjson"),
            ("application/vnd.apache.arrow.stream"),
        )),
        Problem,
    ),
)]
pub(super) async fn sql(Extension(visitor): Extension<Arc<Visitor>>, request: Request) -> Result<Response, Problem> {
    let ((head, body), mut bytes) = (request.into_parts(), Vec::new());
    let Some(format) = accepted(&header(&head, ACCEPT).unwrap_or_default()) else {
        let refusal = error!(NotSupported, "a result is {JSON}, {CSV}, {JSON_LINES} or {ARROW}");
        return Err(Problem::with(StatusCode::NOT_ACCEPTABLE, refusal));
    };
    // A form on another site can send any other type, with the login that the browser remembers.
    if media_type(&head) != JSON {
        return Err(Problem::unsupported("send the statement as JSON, with Content-Type: application/json"));
    }
    receive(&head, body, limits::MESSAGE_BYTES as u64, &mut bytes).await?;
    let malformed = |cause| error!(Protocol, "the body is not {{\"sql\": …, \"params\": …}}: {cause}");
    let is_object = bytes.trim_ascii_start().starts_with(b"{");
    let statement = serde_json::from_slice(if is_object { &bytes } else { b"null" }).map_err(malformed);
    let Statement { sql, params } = statement?;
    let request = visitor.request(&sql, |names| parameters::from_json(names, params.map_or("null", RawValue::get)))?;
    let Rows { schema, batches } = visitor.execute(request).await?.rows;

    let (mut encoder, mut first) = Encoder::new(format, &schema)?;
    let batches = batches.map_ok(Some).chain(stream::iter([Ok(None)]));
    let mut rest = batches.map(move |batch| encoder.encode(batch?)).fuse();
    while first.len() < FIRST_BYTES
        && let Some(bytes) = rest.try_next().await?
    {
        first.extend(bytes);
    }
    let body = if rest.is_done() { first.into() } else { Body::from_stream(stream::iter([Ok(first)]).chain(rest)) };
    Ok(([(CONTENT_TYPE, if format == CSV { "text/csv; charset=utf-8" } else { format })], body).into_response())
}

#[cfg(test)]
mod tests {
    use super::*;

    #[test]
    fn the_format_that_is_liked_best_is_chosen() {
        let asked = [
            "",
            "*/*, text/csv",
            "text/csv;q=0.5, application/json",
            "text/html, */*;q=0.1",
            "text/html",
            "text/csv;q=0",
        ];
        assert_eq!(asked.map(accepted), [Some(JSON), Some(CSV), Some(JSON), Some(JSON), None, None]);
    }
}
