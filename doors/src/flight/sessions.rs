//! Who is calling, and what the connection that a bearer token names holds on this reader.

use std::collections::{BTreeMap, HashMap};
use std::sync::Arc;
use std::time::Duration;

use arrow::array::RecordBatch;
use axum::http::request::Parts;
use parking_lot::Mutex;
use quire_model::{Result, error, ipc, password, refuse};
use quire_reader::syntax::{Parsed, memory_to_parse};
use quire_reader::{Connection, Proof, Reader, Rows};
use tokio::time::Instant;
use tokio_util::sync::CancellationToken;

use crate::callers::{log_in, proof, settings};
use crate::port::Peer;

pub(super) const DOOR: &str = "flight-sql";
const IDLE_LIMIT: Duration = Duration::from_secs(3600);
const SWEEP_EVERY: Duration = Duration::from_secs(60);
/// Past these, the longest idle connection and the oldest unfetched result are let go.
const MAX_SESSIONS: usize = 10_000;
const MAX_RESULTS: usize = 64;
const MAX_PREPARED: usize = 1024;
/// With their parameters. One alone may take more.
const MAX_PREPARED_BYTES: usize = 256 << 20;

#[derive(Default)]
pub(super) struct Sessions(Mutex<HashMap<String, (Arc<Session>, Instant)>>);

pub(super) struct Session {
    pub connection: Connection,
    /// The number of the last transaction that `BeginTransaction` began.
    pub begun_by_call: Mutex<Option<u64>>,
    /// One that no login could replace is kept however long it is idle.
    is_lasting: bool,
    held: Mutex<Held>,
}

#[derive(Default)]
struct Held {
    last_id: u64,
    prepared: HashMap<u64, Prepared>,
    /// A result leaves its token behind when it is fetched, so that it can still be cancelled.
    results: BTreeMap<u64, (Option<Rows>, CancellationToken)>,
}

struct Prepared {
    bound: Bound,
    statement_bytes: usize,
    parameter_bytes: usize,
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
    /// `None` for a call that logs in by itself, whose session ends with it.
    pub token: Option<String>,
    /// From the `x-quire-*` headers.
    pub settings: Vec<(String, String)>,
}

impl Sessions {
    pub fn open_lasting(&self, connection: Connection) -> String {
        self.keep(Session::new(connection, true))
    }

    fn keep(&self, session: Arc<Session>) -> String {
        let (token, mut sessions) = (password::secret(), self.0.lock());
        if sessions.len() >= MAX_SESSIONS {
            let idlest = sessions.iter().min_by_key(|(_, (session, used))| (session.is_lasting, *used));
            let idlest = idlest.map(|(token, _)| token.clone());
            sessions.remove(&idlest.unwrap_or_default());
        }
        sessions.insert(token.clone(), (session, Instant::now()));
        token
    }

    /// Lets go of idle connections, with the results and snapshots that they hold. It never returns.
    pub async fn sweep(self: Arc<Self>) {
        loop {
            tokio::time::sleep(SWEEP_EVERY).await;
            self.0.lock().retain(|_, (session, used)| session.is_alive(*used));
        }
    }

    pub fn close(&self, token: &str) {
        self.0.lock().remove(token);
    }

    fn find(&self, token: &str) -> Option<Arc<Session>> {
        let mut sessions = self.0.lock();
        let (session, used) = sessions.get_mut(token).filter(|(session, used)| session.is_alive(*used))?;
        *used = Instant::now();
        Some(session.clone())
    }

    pub async fn caller(&self, reader: &Reader, call: &Parts) -> Result<Caller> {
        let proof = proof(call);
        let (session, token) = match &proof {
            Proof::Token(token) if let Some(session) = self.find(token) => {
                reader.readmit(&session.connection).inspect_err(|_| self.close(token))?;
                Peer::of(&call.extensions).stay.note_login();
                (session, Some(token.clone()))
            }
            _ => {
                let session = Session::new(log_in(reader, call, proof, DOOR).await?, false);
                (session.clone(), call.uri.path().ends_with("/Handshake").then(|| self.keep(session)))
            }
        };
        Ok(Caller { session, token, settings: settings(&call.headers)? })
    }
}

impl Held {
    /// Refuses to let this prepared statement take so many bytes, if the others leave no room for them.
    fn check_room(&self, id: u64, bytes: usize) -> Result<()> {
        let others = self.prepared.iter().filter(|(other, _)| **other != id);
        let taken: usize = others.map(|(_, other)| other.statement_bytes + other.parameter_bytes).sum();
        if taken > 0 && taken + bytes > MAX_PREPARED_BYTES {
            let mebibytes = MAX_PREPARED_BYTES >> 20;
            refuse!(Limit, "a connection holds at most {mebibytes} MiB of prepared statements; close some");
        }
        Ok(())
    }

    fn find(&mut self, id: u64) -> Result<&mut Prepared> {
        self.prepared
            .get_mut(&id)
            .ok_or_else(|| error!(UnknownHandle, "this connection has no such prepared statement"))
    }
}

impl Session {
    fn new(connection: Connection, is_lasting: bool) -> Arc<Self> {
        Arc::new(Self { connection, begun_by_call: Mutex::default(), is_lasting, held: Mutex::default() })
    }

    fn is_alive(&self, used: Instant) -> bool {
        self.is_lasting || used.elapsed() < IDLE_LIMIT
    }

    pub fn prepare(&self, bound: Bound) -> Result<u64> {
        let statement_bytes = memory_to_parse(&bound.statement.text);
        let mut held = self.held.lock();
        if held.prepared.len() >= MAX_PREPARED {
            refuse!(Limit, "a connection holds at most {MAX_PREPARED} prepared statements; close some");
        }
        held.last_id += 1;
        let id = held.last_id;
        held.check_room(id, statement_bytes)?;
        held.prepared.insert(id, Prepared { bound, statement_bytes, parameter_bytes: 0 });
        Ok(id)
    }

    pub fn prepared(&self, id: u64) -> Result<Bound> {
        self.held.lock().find(id).map(|prepared| prepared.bound.clone())
    }

    pub fn bind(&self, id: u64, parameters: Option<RecordBatch>) -> Result<()> {
        let parameter_bytes = parameters.as_ref().map_or(0, ipc::weight);
        let mut held = self.held.lock();
        let statement_bytes = held.find(id)?.statement_bytes;
        held.check_room(id, statement_bytes + parameter_bytes)?;
        let prepared = held.find(id)?;
        (prepared.bound.parameters, prepared.parameter_bytes) = (parameters, parameter_bytes);
        Ok(())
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
