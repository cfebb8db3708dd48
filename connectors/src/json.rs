//! Cuts JSON into cells: an array of objects, or objects one after another. Numbers keep every digit.

use std::collections::HashMap;
use std::io::{self, BufRead, Read};

use quire_model::names::shown;
use quire_model::{Error, Result, error, limits, refuse};
use serde::Deserialize;
use serde::de::{Deserializer, MapAccess, Visitor};
use serde_json::value::RawValue;

use crate::cells::{CHUNK_BYTES, CHUNK_ROWS, Cell, Chunk, Chunks, Kind, MAX_ROW_BYTES};
use crate::source::{not_utf8, unreadable};

/// What may come next, between two objects.
#[derive(Clone, Copy, PartialEq, Eq)]
enum Place {
    Outside,
    AfterOpening,
    AfterObject,
    AfterComma,
}

pub(crate) struct Json<'a, R> {
    text: Counted<R>,
    place: Place,
    null: Option<&'a str>,
    names: Vec<String>,
    /// By each spelling of a name.
    columns: HashMap<String, usize>,
}

struct Counted<R> {
    text: R,
    line: u64,
}

impl<R: BufRead> Read for Counted<R> {
    fn read(&mut self, buffer: &mut [u8]) -> io::Result<usize> {
        let count = self.text.read(buffer)?;
        self.line += buffer[..count].iter().filter(|byte| **byte == b'\n').count() as u64;
        Ok(count)
    }
}

/// An object's members in their order, with their values unread.
struct Members;

impl<'de> Visitor<'de> for Members {
    type Value = Vec<(String, &'de RawValue)>;

    fn expecting(&self, f: &mut std::fmt::Formatter) -> std::fmt::Result {
        f.write_str("an object")
    }

    fn visit_map<A: MapAccess<'de>>(self, mut object: A) -> Result<Self::Value, A::Error> {
        std::iter::from_fn(|| object.next_entry().transpose()).collect()
    }
}

fn malformed(line: u64, cause: serde_json::Error) -> Error {
    let text = cause.to_string();
    match text.split(" at line ").next().unwrap_or_default() {
        _ if cause.is_io() => unreadable(cause.into()),
        "invalid unicode code point" => not_utf8(line),
        what => error!(BadFile, "line {line} is not valid JSON: {what}"),
    }
}

impl<'a, R: BufRead> Json<'a, R> {
    pub fn new(text: R, null: Option<&'a str>) -> Self {
        Self {
            text: Counted { text, line: 1 },
            place: Place::Outside,
            null,
            names: Vec::new(),
            columns: HashMap::new(),
        }
    }

    /// Moves to the start of the next object, if there is one.
    fn find_object(&mut self) -> Result<bool> {
        loop {
            let ahead = self.text.text.fill_buf().map_err(unreadable)?;
            self.place = match (ahead.first(), self.place) {
                (None, Place::Outside) => return Ok(false),
                (None, _) => refuse!(BadFile, "it is cut short: its array is never closed"),
                (Some(b'{'), Place::Outside) => return Ok(true),
                (Some(b'{'), Place::AfterOpening | Place::AfterComma) => {
                    self.place = Place::AfterObject;
                    return Ok(true);
                }
                (Some(space), place) if space.is_ascii_whitespace() => place,
                (Some(b'['), Place::Outside) => Place::AfterOpening,
                (Some(b','), Place::AfterObject) => Place::AfterComma,
                (Some(b']'), Place::AfterOpening | Place::AfterObject | Place::AfterComma) => Place::Outside,
                (Some(0 | 0x80..), _) => return Err(not_utf8(self.text.line)),
                _ => {
                    let found = String::from_utf8_lossy(&ahead[..ahead.len().min(30)]);
                    refuse!(
                        BadFile,
                        "line {}: expected an object, found {}",
                        self.text.line,
                        shown(found.lines().next().unwrap_or_default())
                    )
                }
            };
            self.text.read_exact(&mut [0]).map_err(unreadable)?;
        }
    }

    fn column(&mut self, name: String, line: u64) -> Result<usize> {
        if let Some(column) = self.columns.get(&name) {
            return Ok(*column);
        }
        if self.names.len() >= limits::FIELDS {
            refuse!(TooManyFields, "line {line}: the objects have more than {} different names", limits::FIELDS);
        }
        self.columns.insert(name.clone(), self.names.len());
        self.names.push(name);
        Ok(self.names.len() - 1)
    }

    fn add_object(&mut self, chunk: &mut Chunk) -> Result<()> {
        let (line, row, mut limited) = (self.text.line, chunk.lines.len(), (&mut self.text).take(MAX_ROW_BYTES as u64));
        let object = Box::<RawValue>::deserialize(&mut serde_json::Deserializer::from_reader(&mut limited));
        if limited.limit() == 0 {
            refuse!(Limit, "line {line}: the object is longer than {} MiB", MAX_ROW_BYTES >> 20);
        }
        let object = object.map_err(|cause| malformed(self.text.line, cause))?;
        for (name, value) in serde_json::Deserializer::from_str(object.get())
            .deserialize_map(Members)
            .map_err(|cause| malformed(line, cause))?
        {
            let (column, start) = (self.column(name, line)?, chunk.text.len());
            let mut kind = match value.get().as_bytes() {
                b"null" => Kind::Null,
                [b'"', ..] => Kind::Text,
                [b'[' | b'{', ..] => Kind::Nested,
                _ => Kind::Scalar,
            };
            match kind {
                Kind::Text => {
                    chunk.text +=
                        &serde_json::from_str::<String>(value.get()).map_err(|cause| malformed(line, cause))?
                }
                _ => chunk.text += value.get(),
            }
            if kind == Kind::Text && self.null == Some(&chunk.text[start..]) {
                kind = Kind::Null;
            }
            chunk.columns.resize(self.names.len(), Vec::new());
            chunk.columns[column].resize(row, Cell::default());
            chunk.columns[column].push(Cell { start: start as u32, end: chunk.text.len() as u32, kind });
        }
        chunk.lines.push(line);
        Ok(())
    }
}

impl<R: BufRead> Chunks for Json<'_, R> {
    fn next_chunk(&mut self) -> Result<Option<Chunk>> {
        let mut chunk = Chunk::default();
        while chunk.lines.len() < CHUNK_ROWS
            && chunk.text.len() + 4 * chunk.lines.len() * self.names.len() < CHUNK_BYTES
            && self.find_object()?
        {
            self.add_object(&mut chunk)?;
        }
        chunk.columns.resize(self.names.len(), Vec::new());
        chunk.columns.iter_mut().for_each(|column| column.resize(chunk.lines.len(), Cell::default()));
        Ok((!chunk.lines.is_empty()).then_some(chunk))
    }

    fn names(&self) -> &[String] {
        &self.names
    }
}
