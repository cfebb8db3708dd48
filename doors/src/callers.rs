//! Who makes a call over HTTP or gRPC, and the statements of a call that logs in by itself.

use std::borrow::Cow;
use std::sync::Arc;

use arrow::array::RecordBatch;
use arrow::datatypes::{Field, Schema, SchemaRef};
use axum::http::header::{AUTHORIZATION, USER_AGENT};
use axum::http::request::Parts;
use axum::http::{HeaderMap, HeaderName};
use base64::Engine;
use base64::engine::general_purpose::STANDARD_NO_PAD;
use quire_model::names::quoted;
use quire_model::{Error, Result, Table, error};
use quire_reader::syntax::{Fill, Parsed, Statement};
use quire_reader::{Connection, Origin, Outcome, Proof, Reader, Request, Rows};
use quire_telemetry::Trace;

use crate::port::Peer;

/// Its connection ends with the call.
pub(crate) struct Visitor {
    pub reader: Arc<Reader>,
    pub connection: Connection,
    /// From the `x-quire-*` headers.
    pub settings: Vec<(String, String)>,
    /// Its statements may run on other tasks than the call.
    trace: Trace,
}

pub(crate) fn header(call: &Parts, name: HeaderName) -> Option<Cow<'_, str>> {
    call.headers.get(name).map(|value| String::from_utf8_lossy(value.as_bytes()))
}

/// A token or a password comes before a certificate. A call that has none of them offers an empty password.
pub(crate) fn proof(call: &Parts) -> Proof {
    let credentials = header(call, AUTHORIZATION).unwrap_or_default();
    let pair = match credentials.split_once(' ') {
        Some((scheme, token)) if scheme.eq_ignore_ascii_case("bearer") => return Proof::Token(token.into()),
        // Some clients pad, and some do not.
        Some((scheme, pair)) if scheme.eq_ignore_ascii_case("basic") => {
            STANDARD_NO_PAD.decode(pair.trim_end_matches('=')).ok()
        }
        _ => None,
    };
    let pair = pair.and_then(|bytes| String::from_utf8(bytes).ok()).unwrap_or_default();
    let (given, password) = pair.split_once(':').unwrap_or_default();
    let certificate = Peer::of(&call.extensions).certificate_of(given).filter(|_| password.is_empty());
    certificate.unwrap_or_else(|| Proof::Password { user: given.into(), password: password.into() })
}

pub(crate) async fn log_in(reader: &Reader, call: &Parts, proof: Proof, door: &'static str) -> Result<Connection> {
    let client = header(call, USER_AGENT).unwrap_or("unknown".into()).into();
    let peer = Peer::of(&call.extensions);
    let connection = Box::pin(reader.log_in(proof, Origin { door, client, address: peer.address })).await?;
    peer.stay.note_login();
    Ok(connection)
}

/// A header may be repeated, as some drivers do, but only with the same value.
pub(crate) fn settings(headers: &HeaderMap) -> Result<Vec<(String, String)>> {
    let mut settings = Vec::<(String, String)>::new();
    for (header, value) in headers {
        let name = match header.as_str() {
            usual @ "idempotency-key" => Some(usual),
            other => other.strip_prefix("x-quire-"),
        };
        let Some(name) = name.map(|name| name.replace('-', "_")) else { continue };
        let value =
            str::from_utf8(value.as_bytes()).map_err(|_| error!(BadEncoding, "header {header} is not UTF-8"))?;
        match settings.iter().find(|(earlier, _)| *earlier == name) {
            None => settings.push((name, value.to_owned())),
            Some((_, earlier)) if earlier == value => {}
            Some(_) => return Err(error!(BadParameter, "the headers give the setting {name} two different values")),
        }
    }
    Ok(settings)
}

/// Refuses a statement whose whole effect is on a connection, for a caller who has none.
pub fn check_stands_alone(statement: &Statement) -> Result<()> {
    match statement {
        Statement::Transaction(_) => Err(error!(NotSupported, "this call has no connection to hold a transaction")),
        sets if sets.changes_settings() => {
            Err(error!(NotSupported, "a setting would not outlast this call; send an x-quire-… header"))
        }
        _ => Ok(()),
    }
}

/// The statement that an upload is.
pub(crate) fn upload(fill: Fill) -> Arc<Parsed> {
    let text = format!("COPY {} FROM STDIN{}", quoted(&fill.table), if fill.upserts { " WITH (UPSERT)" } else { "" });
    Arc::new(Parsed::of(text, Statement::Fill(fill)))
}

/// The columns of a load that names these fields, or with no names those that an insert gives. `undeclared` makes one that
/// the table lacks, for a collection to keep or for the write to refuse.
pub(crate) fn load_schema(table: Option<&Table>, names: &[String], undeclared: fn(&str) -> Field) -> SchemaRef {
    let declared = |name: &str| Some(table?.declared_type(name)?.arrow_field(name, true));
    let named = names.iter().map(|name| declared(name).unwrap_or_else(|| undeclared(name)));
    let all = table.into_iter().filter(|_| names.is_empty()).flat_map(Table::given_fields);
    Arc::new(Schema::new(Vec::from_iter(named.chain(all.map(|field| field.ty.arrow_field(&field.name, true))))))
}

impl Visitor {
    pub async fn admit(reader: Arc<Reader>, call: &Parts, door: &'static str) -> Result<Arc<Self>> {
        let connection = log_in(&reader, call, proof(call), door).await?;
        Ok(Arc::new(Self { reader, connection, settings: settings(&call.headers)?, trace: Trace::current() }))
    }

    /// Records a refusal that came before the statement could run.
    pub fn refuse(&self, text: &str, refusal: Error) -> Error {
        self.reader.refuse(&self.connection, text, &self.settings, refusal)
    }

    /// `bind` is given the names of the statement's parameters.
    pub fn request(&self, text: &str, bind: impl FnOnce(&[String]) -> Result<Option<RecordBatch>>) -> Result<Request> {
        let made = self.reader.parse(text).and_then(|parsed| {
            check_stands_alone(&parsed.statement)?;
            Ok(Request { parameters: bind(&parsed.parameters)?, ..Request::new(parsed) })
        });
        made.map_err(|refusal| self.refuse(text, refusal))
    }

    /// The request's own settings come after the call's.
    pub async fn execute(&self, request: Request) -> Result<Outcome> {
        let settings = self.settings.iter().cloned().chain(request.settings).collect();
        self.trace.over(Box::pin(self.reader.execute(&self.connection, Request { settings, ..request }))).await
    }

    /// Returns how many rows were written, and the commit.
    pub async fn upload(&self, statement: Arc<Parsed>, rows: Rows) -> Result<(u64, Option<u64>)> {
        let outcome = self.execute(Request { rows: Some(rows), ..Request::new(statement) }).await?;
        Ok((outcome.count.unwrap_or(0), self.connection.last_commit().map(|commit| commit.0)))
    }
}

#[cfg(test)]
mod tests {
    use super::*;

    #[test]
    fn a_header_names_a_setting_with_hyphens() {
        let headers = HeaderMap::from_iter([
            ("x-quire-result-cache".parse().unwrap(), "off".parse().unwrap()),
            (USER_AGENT, "x".parse().unwrap()),
        ]);
        assert_eq!(settings(&headers).unwrap(), [("result_cache".to_owned(), "off".to_owned())]);
    }

    #[test]
    fn a_setting_has_one_value() {
        let read = |headers: [(&str, &str); 2]| {
            settings(&HeaderMap::from_iter(headers.map(|(name, value)| {
                (name.parse::<HeaderName>().unwrap(), value.parse::<axum::http::HeaderValue>().unwrap())
            })))
        };
        assert_eq!(read([("x-quire-branch", "a"); 2]).unwrap(), [("branch".to_owned(), "a".to_owned())]);
        assert!(read([("x-quire-branch", "a"), ("x-quire-branch", "b")]).is_err());
        assert!(read([("x-quire-idempotency-key", "a"), ("idempotency-key", "b")]).is_err());
    }
}
