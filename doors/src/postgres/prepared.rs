//! Prepared statements: their parameters' types, and the columns that the client has been told to expect.

use std::collections::HashMap;
use std::sync::{Arc, OnceLock};

use parking_lot::Mutex;
use quire_model::names::shown;
use quire_model::settings::Location;
use quire_model::wire_type::TEXT;
use quire_model::{Result, error, refuse};
use quire_reader::syntax::{Parsed, Wire, memory_to_parse};

use super::decode;
use super::results::{Column, Columns};
use super::session::Session;
use crate::parameters;

/// PostgreSQL's own words, which drivers look for.
pub(super) const STALE: &str = "cached plan must not change result type";
const MAX_NAMED: usize = 1024;
const MAX_NAMED_BYTES: usize = 256 << 20;
/// Short statements without a name are kept by their text, since many drivers send the same ones again and again.
const MAX_RECENT: usize = 128;
const MAX_RECENT_TEXT_BYTES: usize = 2 << 10;
/// The type that a client gives a parameter whose type it leaves open, besides 0.
const UNKNOWN: u32 = 705;

/// The catalog's version, and the connection's place in it.
type Stamp = (u64, Location);

pub(super) struct Prepared {
    pub parsed: Arc<Parsed>,
    declared: Vec<u32>,
    types: OnceLock<Vec<u32>>,
    promised: Mutex<Option<(Stamp, Columns)>>,
}

#[derive(Default)]
pub(super) struct Statements {
    named: HashMap<String, Arc<Prepared>>,
    named_bytes: usize,
    unnamed: Option<Arc<Prepared>>,
    recent: HashMap<String, Arc<Prepared>>,
    /// What the recent ones were prepared for.
    stamp: Option<Stamp>,
}

impl Prepared {
    pub fn promised(&self) -> Option<Columns> {
        self.promised.lock().as_ref().map(|(_, columns)| columns.clone())
    }

    /// Whether the client gets rows, other than by `COPY` or through a cursor.
    pub fn sends_rows(&self) -> bool {
        self.parsed.statement.returns_rows() && self.parsed.wire.is_none()
    }
}

impl Statements {
    pub fn named(&self, name: &str) -> Result<Arc<Prepared>> {
        let found = if name.is_empty() { self.unnamed.as_ref() } else { self.named.get(name) };
        found.cloned().ok_or_else(|| error!(UnknownHandle, "prepared statement {} does not exist", shown(name)))
    }

    /// Returns whether there was one.
    pub fn close(&mut self, name: &str) -> bool {
        if name.is_empty() {
            return self.unnamed.take().is_some();
        }
        self.named
            .remove(name)
            .inspect(|closed| self.named_bytes -= name.len() + memory_to_parse(&closed.parsed.text))
            .is_some()
    }

    pub fn close_all(&mut self) {
        (self.named, self.named_bytes) = Default::default();
    }
}

impl Session<'_> {
    /// `None` if it is still this one.
    fn newer_stamp(&self, known: Option<&Stamp>) -> Result<Option<Stamp>> {
        let (version, settings) = (self.reader.catalog_version(), self.connection.settings_with(&[])?);
        let is_same = known.is_some_and(|known| (known.0, &known.1) == (version, &settings.location));
        Ok((!is_same).then(|| (version, settings.location.clone())))
    }

    fn parsed(&self, text: &str, declared: Vec<u32>) -> Result<Arc<Prepared>> {
        let parsed = self.reader.parse_for_wire(text).map_err(|refusal| self.refuse(text, refusal))?;
        Ok(Arc::new(Prepared { parsed, declared, types: OnceLock::new(), promised: Mutex::default() }))
    }

    /// A statement that has no name.
    pub fn prepared(&mut self, text: &str, declared: Vec<u32>) -> Result<Arc<Prepared>> {
        if let Some(stamp) = self.newer_stamp(self.statements.stamp.as_ref())? {
            (self.statements.stamp, self.statements.recent) = (Some(stamp), HashMap::new());
        }
        if let Some(known) = self.statements.recent.get(text).filter(|known| known.declared == declared) {
            return Ok(known.clone());
        }
        let (prepared, recent) = (self.parsed(text, declared)?, &mut self.statements.recent);
        if text.len() <= MAX_RECENT_TEXT_BYTES && !prepared.parsed.parameters.is_empty() {
            if recent.len() >= MAX_RECENT {
                recent.clear();
            }
            recent.insert(text.into(), prepared.clone());
        }
        Ok(prepared)
    }

    pub fn prepare(&mut self, name: String, text: String, declared: Vec<u32>) -> Result<()> {
        if name.is_empty() {
            self.statements.unnamed = None;
            self.statements.unnamed = Some(self.prepared(&text, declared)?);
            return Ok(());
        }
        let Statements { named, named_bytes, .. } = &self.statements;
        let bytes = named_bytes + name.len() + memory_to_parse(&text);
        if named.contains_key(&name) {
            refuse!(DuplicateHandle, "prepared statement {} exists already", shown(&name));
        }
        if named.len() >= MAX_NAMED || (bytes > MAX_NAMED_BYTES && !named.is_empty()) {
            refuse!(
                Limit,
                "a connection holds at most {MAX_NAMED} prepared statements, in {} MiB; close some",
                MAX_NAMED_BYTES >> 20
            );
        }
        let prepared = self.parsed(&text, declared)?;
        self.statements.named.insert(name, prepared);
        self.statements.named_bytes = bytes;
        Ok(())
    }

    /// Those that the client has not declared are told from where they stand, once. If nothing tells, it is `text`.
    pub async fn types_of<'p>(&mut self, prepared: &'p Prepared) -> Result<&'p [u32]> {
        if let Some(types) = prepared.types.get() {
            return Ok(types);
        }
        let count = prepared.declared.len().max(prepared.parsed.parameters.len());
        let declared = |place: usize| prepared.declared.get(place).copied().filter(|oid| ![0, UNKNOWN].contains(oid));
        let told = match (0..count).all(|place| declared(place).is_some()) {
            true => Vec::new(),
            false => Box::pin(self.reader.parameter_types(self.connection, &prepared.parsed)).await?,
        };
        let types = (0..count).map(|place| declared(place).or_else(|| *told.get(place)?).unwrap_or(TEXT));
        Ok(prepared.types.get_or_init(|| types.collect()))
    }

    /// The columns of its rows, which every later run must have too. `None` if it sends no rows.
    pub async fn promise(&mut self, prepared: &Prepared) -> Result<Option<Columns>> {
        if let Some(Wire::Fetch { cursor, sends: true, .. }) = &prepared.parsed.wire {
            return Ok(self.portals.get(cursor).and_then(|cursor| cursor.columns()));
        }
        if !prepared.sends_rows() {
            return Ok(None);
        }
        let newer = self.newer_stamp(prepared.promised.lock().as_ref().map(|(stamp, _)| stamp))?;
        let Some(stamp) = newer else { return Ok(prepared.promised()) };
        let types = &self.types_of(prepared).await?[..prepared.parsed.parameters.len()];
        let typed = parameters::row(types.iter().map(|oid| decode::parameter(*oid, false, None)))?;
        let described = Box::pin(self.reader.describe(self.connection, &prepared.parsed, &[], typed)).await?;
        let columns = Column::all(&described.0);
        if prepared.promised().is_some_and(|promised| promised != columns) {
            return Err(
                self.refuse(&prepared.parsed.text, error!(NotSupported, "{STALE}; prepare the statement again"))
            );
        }
        *prepared.promised.lock() = Some((stamp, columns.clone()));
        Ok(Some(columns))
    }
}
