//! Who is calling, and what the connection that a bearer token names holds on this reader.

use std::collections::{BTreeMap, HashMap};
use std::sync::Arc;
use std::time::Duration;

use arrow::array::RecordBatch;
use axum::http::HeaderMap;
use axum::http::header::{AUTHORIZATION, USER_AGENT};
use base64::Engine;
use base64::engine::general_purpose::STANDARD_NO_PAD;
use parking_lot::Mutex;
use quire_model::{Result, error, password, refuse};
use quire_reader::syntax::Parsed;
use quire_reader::{Connection, Reader, Rows};
use tokio::time::Instant;
use tokio_util::sync::CancellationToken;

pub(super) const DOOR: &str = "flight-sql";
const IDLE_LIMIT: Duration = Duration::from_secs(3600);
/// Past these, the longest idle connection and the oldest unfetched result are let go.
const MAX_SESSIONS: usize = 10_000;
const MAX_RESULTS: usize = 64;
const MAX_PREPARED: usize = 1024;

#[derive(Default)]
pub(super) struct Sessions(Mutex<HashMap<String, (Arc<Session>, Instant)>>);

pub(super) struct Session {
    pub connection: Connection,
    /// The number of the last transaction that `BeginTransaction` began.
    pub begun_by_call: Mutex<Option<u64>>,
    held: Mutex<Held>,
}

#[derive(Default)]
struct Held {
    last_id: u64,
    prepared: HashMap<u64, Bound>,
    /// A result leaves its token behind when it is fetched, so that it can still be cancelled.
    results: BTreeMap<u64, (Option<Rows>, CancellationToken)>,
}

#[derive(Clone)]
pub(super) struct Bound {
    pub statement: Arc<Parsed>,
    pub parameters: Option<RecordBatch>,
    /// Whether it came with a transaction's id. A prepared one then runs in whichever transaction is open.
    pub names_transaction: bool,
}

#[derive(Clone)]
pub(super) struct Caller {
    pub session: Arc<Session>,
    /// `None` for a call with Basic credentials, whose session ends with it.
    pub token: Option<String>,
    /// From the `x-quire-*` headers.
    pub settings: Vec<(String, String)>,
}

impl Sessions {
    pub fn open(&self, connection: Connection) -> String {
        let (token, mut sessions) = (password::secret(), self.0.lock());
        sessions.retain(|_, (_, used)| used.elapsed() < IDLE_LIMIT);
        if sessions.len() >= MAX_SESSIONS {
            let idlest = sessions.iter().min_by_key(|(_, (_, used))| *used).map(|(token, _)| token.clone());
            sessions.remove(&idlest.unwrap_or_default());
        }
        sessions.insert(token.clone(), (Session::new(connection), Instant::now()));
        token
    }

    pub fn close(&self, token: &str) {
        self.0.lock().remove(token);
    }

    pub async fn caller(&self, reader: &Arc<Reader>, headers: &HeaderMap, is_handshake: bool) -> Result<Caller> {
        let text = |name| headers.get(name).map(|value| String::from_utf8_lossy(value.as_bytes()).into_owned());
        let credentials = text(AUTHORIZATION).unwrap_or_default();
        let token = match credentials.split_once(' ') {
            Some((scheme, token)) if scheme.eq_ignore_ascii_case("bearer") => token.to_owned(),
            Some((scheme, encoded)) if scheme.eq_ignore_ascii_case("basic") => {
                let connection =
                    log_in(reader.clone(), encoded, text(USER_AGENT).unwrap_or_else(|| "unknown".into())).await?;
                if !is_handshake {
                    return Ok(Caller { session: Session::new(connection), token: None, settings: settings(headers)? });
                }
                self.open(connection)
            }
            _ => refuse!(WrongLogin, "log in with a user name and a password"),
        };
        let mut sessions = self.0.lock();
        let Some((session, used)) = sessions.get_mut(&token).filter(|(_, used)| used.elapsed() < IDLE_LIMIT) else {
            refuse!(
                WrongLogin,
                "the token is unknown or has expired, as it does when the server restarts; connect again"
            );
        };
        *used = Instant::now();
        Ok(Caller { session: session.clone(), token: Some(token), settings: settings(headers)? })
    }
}

async fn log_in(reader: Arc<Reader>, encoded: &str, client: String) -> Result<Connection> {
    // Some clients pad, and some do not.
    let decoded =
        STANDARD_NO_PAD.decode(encoded.trim_end_matches('=')).ok().and_then(|bytes| String::from_utf8(bytes).ok());
    let check = move || {
        let (user, password) = decoded.as_deref().and_then(|pair| pair.split_once(':')).unwrap_or_default();
        reader.log_in(user, password, DOOR, &client)
    };
    tokio::task::spawn_blocking(check).await.map_err(std::io::Error::from)?
}

fn settings(headers: &HeaderMap) -> Result<Vec<(String, String)>> {
    let ours = headers.iter().filter_map(|(name, value)| Some((name.as_str().strip_prefix("x-quire-")?, value)));
    let setting = |(name, value): (&str, &axum::http::HeaderValue)| {
        let value =
            str::from_utf8(value.as_bytes()).map_err(|_| error!(BadEncoding, "header x-quire-{name} is not UTF-8"))?;
        Ok((name.replace('-', "_"), value.to_owned()))
    };
    ours.map(setting).collect()
}

impl Session {
    fn new(connection: Connection) -> Arc<Self> {
        Arc::new(Self { connection, begun_by_call: Mutex::default(), held: Mutex::default() })
    }

    pub fn prepare(&self, bound: Bound) -> Result<u64> {
        let mut held = self.held.lock();
        if held.prepared.len() >= MAX_PREPARED {
            refuse!(Limit, "a connection holds at most {MAX_PREPARED} prepared statements; close some");
        }
        held.last_id += 1;
        let id = held.last_id;
        held.prepared.insert(id, bound);
        Ok(id)
    }

    pub fn prepared<T>(&self, id: u64, with: impl FnOnce(&mut Bound) -> T) -> Result<T> {
        self.held
            .lock()
            .prepared
            .get_mut(&id)
            .map(with)
            .ok_or_else(|| error!(UnknownHandle, "this connection has no such prepared statement"))
    }

    pub fn close_prepared(&self, id: u64) {
        self.held.lock().prepared.remove(&id);
    }

    pub fn hold(&self, rows: Rows, cancel: CancellationToken) -> u64 {
        let mut held = self.held.lock();
        if held.results.len() >= MAX_RESULTS {
            let fetched = held
                .results
                .iter()
                .find(|(_, (rows, _))| rows.is_none())
                .or(held.results.iter().next())
                .map(|(id, _)| *id);
            held.results.remove(&fetched.unwrap_or_default());
        }
        held.last_id += 1;
        let id = held.last_id;
        held.results.insert(id, (Some(rows), cancel));
        id
    }

    pub fn fetch(&self, id: u64) -> Result<Rows> {
        let rows = self.held.lock().results.get_mut(&id).and_then(|(rows, _)| rows.take());
        rows.ok_or_else(|| {
            error!(UnknownHandle, "the result was fetched already, or {MAX_RESULTS} later ones are waiting")
        })
    }

    pub fn cancel(&self, id: u64) -> bool {
        self.held.lock().results.get(&id).inspect(|(_, cancel)| cancel.cancel()).is_some()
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
}
