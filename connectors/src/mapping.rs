//! Picks the members that a consumer names out of its JSON messages, in one pass over each.
//!
//! They stay text. The write turns them into their fields' types, as it does for any insert.

use std::borrow::Cow;
use std::collections::BTreeMap;
use std::sync::Arc;

use arrow::array::{ArrayRef, RecordBatch, StringViewBuilder};
use arrow::datatypes::{Schema, SchemaRef};
use quire_model::names::shown;
use quire_model::streams::{Content, Message};
use quire_model::{Error, Result, Type, error, limits, refuse};
use serde::Deserializer as _;
use serde::de::{DeserializeSeed, IgnoredAny, MapAccess, Visitor};
use serde_json::Deserializer;
use serde_json::value::RawValue;

pub struct Mapping {
    root: Node,
    /// Each column's path as it is written, and its field's type. The key's come first.
    columns: Vec<(String, Type)>,
    key_width: usize,
    schema: SchemaRef,
}

/// Messages, a row for each, and by their places those that are bad, whose rows are NULL.
pub struct Mapped {
    pub messages: Vec<Message>,
    pub cells: RecordBatch,
    pub faults: Vec<(usize, Error)>,
}

/// A member that is wanted, or that holds one.
#[derive(Default)]
struct Node {
    columns: Vec<usize>,
    members: BTreeMap<String, Node>,
}

/// Reads an object, and notes the value of each column that it holds.
struct Picker<'a, 'de>(&'a Node, &'a mut [Option<&'de str>]);

impl<'de> Visitor<'de> for Picker<'_, 'de> {
    type Value = ();

    fn expecting(&self, f: &mut std::fmt::Formatter) -> std::fmt::Result {
        f.write_str("an object")
    }

    fn visit_map<A: MapAccess<'de>>(self, mut object: A) -> Result<(), A::Error> {
        while let Some(wanted) = object.next_key_seed(Name(self.0))? {
            let Some(node) = wanted else {
                object.next_value::<IgnoredAny>()?;
                continue;
            };
            let value = object.next_value::<&RawValue>()?.get();
            node.columns.iter().for_each(|column| self.1[*column] = Some(value).filter(|value| *value != "null"));
            if !node.members.is_empty() && value.starts_with('{') {
                Deserializer::from_str(value)
                    .deserialize_map(Picker(node, self.1))
                    .map_err(serde::de::Error::custom)?;
            }
        }
        Ok(())
    }
}

/// Reads a member's name, and finds it among those that are wanted.
struct Name<'a>(&'a Node);

impl<'de, 'a> DeserializeSeed<'de> for Name<'a> {
    type Value = Option<&'a Node>;

    fn deserialize<D: serde::Deserializer<'de>>(self, name: D) -> Result<Self::Value, D::Error> {
        name.deserialize_str(self)
    }
}

impl<'a> Visitor<'_> for Name<'a> {
    type Value = Option<&'a Node>;

    fn expecting(&self, f: &mut std::fmt::Formatter) -> std::fmt::Result {
        f.write_str("a name")
    }

    fn visit_str<E>(self, name: &str) -> Result<Self::Value, E> {
        Ok(self.0.members.get(name))
    }
}

fn text_of<'a>(what: &str, bytes: &'a [u8]) -> Result<&'a str> {
    if bytes.len() > limits::VALUE_BYTES {
        let most = limits::VALUE_BYTES >> 20;
        refuse!(Limit, "{what} has {} bytes, and may have {most} MiB; a dead letter keeps only so many", bytes.len());
    }
    str::from_utf8(bytes).map_err(|_| error!(BadEncoding, "{what} is not UTF-8: {}", shown(&start_of(bytes))))
}

fn start_of(bytes: &[u8]) -> String {
    bytes[..bytes.len().min(200)].escape_ascii().to_string()
}

fn unquoted(json: &str) -> Result<Cow<'_, str>> {
    match memchr::memchr(b'\\', json.as_bytes()).is_some() {
        false => Ok(json[1..json.len() - 1].into()),
        true => serde_json::from_str(json)
            .map(Cow::Owned)
            .map_err(|_| error!(BadEncoding, "{} has a broken escape", shown(json))),
    }
}

/// A JSON value as the text that its field's type is read from.
fn cell<'a>(json: &'a str, ty: &Type) -> Result<Cow<'a, str>> {
    match (json.as_bytes()[0], ty) {
        (_, Type::Json) | (b'[', Type::List(_) | Type::Vector(_)) => Ok(json.into()),
        (b'"', _) => unquoted(json),
        (b'[' | b'{', _) => refuse!(BadText, "{} is not a valid {ty}", shown(json)),
        // JSON has one kind of number, and some encoders write a whole one with a point.
        (_, Type::Int)
            if let Some((whole, zeros)) = json.split_once('.')
                && zeros.bytes().all(|byte| byte == b'0') =>
        {
            Ok(whole.into())
        }
        _ => Ok(json.into()),
    }
}

impl Mapping {
    /// Each path comes with the type of its field. The first `key_width` fill the key.
    pub fn new<'a>(paths: impl Iterator<Item = (&'a [String], Type)>, key_width: usize) -> Self {
        let (mut root, mut columns, mut fields) = (Node::default(), Vec::new(), Vec::new());
        for (path, ty) in paths {
            let node = path.iter().fold(&mut root, |node, name| node.members.entry(name.clone()).or_default());
            node.columns.push(columns.len());
            fields.push(if ty == Type::Json { Type::Json } else { Type::String }.arrow_field("", true));
            columns.push((path.join("."), ty));
        }
        Self { root, columns, key_width, schema: Schema::new(fields).into() }
    }

    /// What a row takes, however small its message.
    pub fn least_bytes(&self) -> usize {
        self.columns.len() * Type::String.least_bytes()
    }

    /// What a message takes, with its row.
    pub fn bytes_of(&self, message: &Message) -> usize {
        message.memory_bytes() + self.least_bytes()
    }

    pub fn read(&self, messages: Vec<Message>) -> Result<Mapped> {
        let mut columns = Vec::from_iter(self.columns.iter().map(|_| StringViewBuilder::with_capacity(messages.len())));
        let (mut picked, mut cells, mut faults) = (vec![None; columns.len()], Vec::new(), Vec::new());
        for (place, message) in messages.iter().enumerate() {
            cells.clear();
            if let Err(fault) = self.read_one(message, &mut picked, &mut cells) {
                cells.clear();
                faults.push((place, fault));
            }
            let values = cells.iter().map(Option::as_deref).chain(std::iter::repeat(None));
            columns.iter_mut().zip(values).for_each(|(column, value)| column.append_option(value));
        }
        let columns = columns.iter_mut().map(|column| Arc::new(column.finish()) as ArrayRef).collect();
        Ok(Mapped { cells: RecordBatch::try_new(self.schema.clone(), columns)?, messages, faults })
    }

    fn read_one<'a>(
        &self,
        message: &'a Message,
        picked: &mut [Option<&'a str>],
        cells: &mut Vec<Option<Cow<'a, str>>>,
    ) -> Result<()> {
        let (what, width) = match (&message.content, &message.key) {
            (Content::Lost(_) | Content::Passed, _) => return Ok(()),
            (Content::Null, _) => refuse!(Null, "the message's payload is NULL"),
            (Content::Tombstone, None) => refuse!(Null, "the message has neither a value nor a key"),
            (Content::Value(payload), _) => {
                let text = text_of("the message", payload)?;
                self.pick(text, picked)
                    .map_err(|cause| error!(BadText, "{} is not a JSON object: {cause}", shown(text)))?;
                ("message", self.columns.len())
            }
            (Content::Tombstone, Some(key)) => {
                let text = text_of("the tombstone's key", key)?;
                let is_object = text.trim_start().starts_with('{') && self.pick(text, picked).is_ok();
                if !is_object && self.key_width > 1 {
                    refuse!(
                        BadText,
                        "the tombstone's key {} is not a JSON object with the members of IDENTITY",
                        shown(text)
                    );
                }
                if !is_object {
                    let is_json = text.starts_with('"') && serde_json::from_str::<&RawValue>(text).is_ok();
                    cells.push(Some(if is_json { unquoted(text.trim_end())? } else { text.into() }));
                    return Ok(());
                }
                ("tombstone's key", self.key_width)
            }
        };
        for (place, (json, (path, ty))) in picked.iter().zip(&self.columns).enumerate().take(width) {
            if json.is_none() && place < self.key_width {
                refuse!(Null, "the {what} has no identity: {} is missing or null", shown(path));
            }
            cells.push(json.map(|json| cell(json, ty)).transpose().map_err(|fault| fault.within(shown(path)))?);
        }
        Ok(())
    }

    fn pick<'a>(&self, text: &'a str, picked: &mut [Option<&'a str>]) -> serde_json::Result<()> {
        let mut json = Deserializer::from_str(text.strip_prefix('\u{feff}').unwrap_or(text));
        picked.fill(None);
        json.deserialize_map(Picker(&self.root, picked)).and_then(|()| json.end())
    }
}

#[cfg(test)]
mod tests {
    use arrow::array::AsArray;

    use super::*;

    /// The cells, or the fault's SQLSTATE.
    fn read(key_width: usize, key: Option<&'static str>, value: Option<&'static [u8]>) -> String {
        let paths = [("id", Type::String), ("n", Type::Int), ("a.b", Type::String), ("a", Type::Json)];
        let paths = paths.map(|(path, ty)| (Vec::from_iter(path.split('.').map(str::to_owned)), ty));
        let mapping = Mapping::new(paths.iter().map(|(path, ty)| (&path[..], ty.clone())), key_width);
        let content = value.map_or(Content::Tombstone, |value| Content::Value(value.into()));
        let Mapped { cells, faults, .. } =
            mapping.read(vec![Message { key: key.map(Into::into), ..Message::bare(0, 0, content) }]).unwrap();
        let cells = cells.columns().iter().map(|column| column.as_string_view().iter().next().unwrap().unwrap_or("-"));
        faults.first().map_or(Vec::from_iter(cells).join(" "), |(_, fault)| fault.code.sqlstate().into())
    }

    #[test]
    fn members_are_picked_by_their_paths_and_a_bad_message_has_its_reason() {
        let cases: [(&[u8], &str); 11] = [
            (
                br#"{"a": {"b": "x\ty", "c": 1}, "\u0069d": 7, "n": 2.00, "z": [{}]}"#,
                "7 2 x\ty {\"b\": \"x\\ty\", \"c\": 1}",
            ),
            (b"\xef\xbb\xbf {\"id\": \"k\", \"n\": 2.5, \"a\": \"b\"}\r\n", "k 2.5 - \"b\""),
            (br#"{"id": "k", "n": null, "a": null}"#, "k - - -"),
            (br#"{"ID": "k"}"#, "23502"),
            (br#"{"id": null}"#, "23502"),
            (br#"{"id": {"x": 1}}"#, "22P02"),
            (br#"{"id": "\ud800"}"#, "22021"),
            (br#"{"id": "k"} {"id": "l"}"#, "22P02"),
            (br#"["id"]"#, "22P02"),
            (b"", "22P02"),
            (b"\xff\xfe", "22021"),
        ];
        cases.into_iter().for_each(|(value, expected)| assert_eq!(read(1, None, Some(value)), expected));
    }

    #[test]
    fn a_tombstones_key_is_plain_text_a_json_string_or_an_object() {
        for key in ["k 1", "\"k 1\"", r#"{"id": "k 1", "n": []}"#] {
            assert_eq!(read(1, Some(key), None), "k 1 - - -");
        }
        assert_eq!(read(1, Some("{k}"), None), "{k} - - -");
        assert_eq!(read(2, Some(r#"{"n": 1, "id": "k"}"#), None), "k 1 - -");
        assert_eq!(
            [read(2, Some("k"), None), read(1, Some("{}"), None), read(1, None, None)],
            ["22P02", "23502", "23502"]
        );
    }
}
