//! Parameters that are given as JSON, by position or by name.

use std::borrow::Cow;
use std::collections::{HashMap, HashSet};
use std::fmt::{self, Formatter};
use std::sync::Arc;

use arrow::array::{ArrayRef, NullArray, RecordBatch};
use arrow::datatypes::{DataType, Field, Schema};
use quire_model::convert::text;
use quire_model::names::shown;
use quire_model::{Result, Type, error, refuse};
use serde::de::{Deserialize, Deserializer, IgnoredAny, MapAccess, SeqAccess, Visitor};
use serde_json::value::RawValue;

/// One value, and its type.
pub type Parameter = (Field, ArrayRef);

/// `None` if there are no parameters.
pub fn row(values: impl IntoIterator<Item = Result<Parameter>>) -> Result<Option<RecordBatch>> {
    let (fields, columns): (Vec<_>, Vec<_>) = values.into_iter().collect::<Result<_>>()?;
    Ok((!fields.is_empty()).then(|| RecordBatch::try_new(Arc::new(Schema::new(fields)), columns)).transpose()?)
}

/// The value for each of a statement's parameters, whose names may be `$1`.
pub fn by_name<'a, T: 'a>(names: &[String], given: impl Fn(&str) -> Option<&'a T>) -> Result<Vec<&'a T>> {
    let value = |name: &String| {
        let bare = bare(name);
        let found = given(bare).or_else(|| given(&format!("${bare}")));
        found.ok_or_else(|| error!(UnknownParameter, "there is no value for the parameter ${bare}"))
    };
    names.iter().map(value).collect()
}

/// Refuses more values than the statement has parameters, before any of them is built.
pub(crate) fn check_count(names: &[String], given: usize) -> Result<()> {
    if given > names.len() {
        refuse!(UnknownParameter, "the statement has {} parameters, and {given} were given", names.len());
    }
    Ok(())
}

/// Refuses a value whose name is not among the parameters.
pub fn check_used<'a>(names: &[String], given: impl IntoIterator<Item = &'a String>) -> Result<()> {
    let wanted = HashSet::<&str>::from_iter(names.iter().map(|name| bare(name)));
    if let Some(name) = given.into_iter().find(|name| !wanted.contains(bare(name))) {
        refuse!(UnknownParameter, "a value is given for {}, which is no parameter of the SQL", shown(name));
    }
    Ok(())
}

/// `given` is a list, an object or null.
pub fn from_json(names: &[String], given: &str) -> Result<Option<RecordBatch>> {
    let read = serde_json::Deserializer::from_str(given).deserialize_any(Picker(names));
    match read.map_err(|_| error!(BadParameter, "params is a list, or an object of names and values"))? {
        Given::List(values, count) => {
            check_count(names, count).and_then(|()| row(values.into_iter().map(|value| json_value(value.get()))))
        }
        Given::Named(named, unused) => {
            let values = by_name(names, |name| named.get(name))?;
            check_used(names, unused.as_ref())?;
            row(values.into_iter().map(|value| json_value(value.get())))
        }
    }
}

enum Given<'a> {
    /// With how many there were.
    List(Vec<&'a RawValue>, usize),
    /// With the first name that no parameter has.
    Named(HashMap<String, &'a RawValue>, Option<String>),
}

/// Keeps only the values that these parameters could take, however many are given.
struct Picker<'a>(&'a [String]);

impl<'a> Visitor<'a> for Picker<'_> {
    type Value = Given<'a>;

    fn expecting(&self, f: &mut Formatter) -> fmt::Result {
        f.write_str("a list or an object")
    }

    fn visit_unit<E>(self) -> Result<Given<'a>, E> {
        Ok(Given::List(Vec::new(), 0))
    }

    fn visit_seq<A: SeqAccess<'a>>(self, mut items: A) -> Result<Given<'a>, A::Error> {
        let (mut values, mut count) = (Vec::new(), 0);
        while let Some(value) = items.next_element()? {
            values.extend((count < self.0.len()).then_some::<&RawValue>(value));
            count += 1;
        }
        Ok(Given::List(values, count))
    }

    fn visit_map<A: MapAccess<'a>>(self, mut members: A) -> Result<Given<'a>, A::Error> {
        let (wanted, mut named) = (HashSet::<&str>::from_iter(self.0.iter().map(|name| bare(name))), HashMap::new());
        let mut unused = None;
        while let Some((name, value)) = members.next_entry::<String, &RawValue>()? {
            if wanted.contains(bare(&name)) {
                named.insert(name, value);
            } else {
                unused = unused.or(Some(name));
            }
        }
        Ok(Given::Named(named, unused))
    }
}

fn bare(name: &str) -> &str {
    name.strip_prefix('$').unwrap_or(name)
}

pub(crate) fn null() -> Parameter {
    (Field::new("", DataType::Null, true), Arc::new(NullArray::new(1)))
}

/// The type that holds two items of a list.
pub(crate) fn wider(a: Type, b: Type) -> Type {
    match (a, b) {
        (Type::Int, Type::Float) | (Type::Float, Type::Int) => Type::Float,
        (a, b) if a == b => a,
        _ => Type::Json,
    }
}

/// The type of a list, given the one that holds all its items, if it has any but nulls.
pub(crate) fn list_of(items: Option<Type>) -> Type {
    match items.unwrap_or(Type::String) {
        Type::Json => Type::Json,
        element => Type::List(element.into()),
    }
}

/// The type of a JSON value, found without building the value. `None` for null.
#[derive(Default)]
struct Told(Option<Type>);

impl<'a> Deserialize<'a> for Told {
    fn deserialize<D: Deserializer<'a>>(json: D) -> Result<Self, D::Error> {
        json.deserialize_any(Self::default())
    }
}

impl<'a> Visitor<'a> for Told {
    type Value = Self;

    fn expecting(&self, f: &mut Formatter) -> fmt::Result {
        f.write_str("a value")
    }

    fn visit_unit<E>(self) -> Result<Self, E> {
        Ok(self)
    }

    fn visit_bool<E>(self, _: bool) -> Result<Self, E> {
        Ok(Self(Some(Type::Bool)))
    }

    fn visit_i64<E>(self, _: i64) -> Result<Self, E> {
        Ok(Self(Some(Type::Int)))
    }

    fn visit_u64<E>(self, number: u64) -> Result<Self, E> {
        Ok(Self(Some(if i64::try_from(number).is_ok() { Type::Int } else { Type::Float })))
    }

    fn visit_f64<E>(self, _: f64) -> Result<Self, E> {
        Ok(Self(Some(Type::Float)))
    }

    fn visit_str<E>(self, _: &str) -> Result<Self, E> {
        Ok(Self(Some(Type::String)))
    }

    fn visit_seq<A: SeqAccess<'a>>(self, mut items: A) -> Result<Self, A::Error> {
        let mut common = None;
        while let Some(Self(item)) = items.next_element()? {
            common = common.into_iter().chain(item).reduce(wider);
        }
        Ok(Self(Some(list_of(common))))
    }

    fn visit_map<A: MapAccess<'a>>(self, members: A) -> Result<Self, A::Error> {
        IgnoredAny.visit_map(members).map(|_| Self(Some(Type::Json)))
    }
}

/// A number that neither an int nor a float holds exactly is a decimal.
pub fn json_value(json: &str) -> Result<Parameter> {
    let malformed = |cause| error!(BadText, "{} is not a value: {cause}", shown(json));
    let Told(Some(ty)) = serde_json::from_str(json).map_err(malformed)? else { return Ok(null()) };
    let loses_digits = |float: f64| float.to_string() != json && json.bytes().filter(u8::is_ascii_digit).count() > 15;
    let (ty, text) = match ty {
        Type::Float if !json.contains(['e', 'E']) && json.parse().is_ok_and(loses_digits) => {
            (text::narrowest_decimal([json]), json.into())
        }
        Type::String => (ty, Cow::Owned(serde_json::from_str(json).map_err(malformed)?)),
        _ => (ty, json.into()),
    };
    Ok((ty.arrow_field("", true), text::column([Some(&*text)].into_iter(), &ty)?))
}
