//! Values as JSON, and JSON as a value.

use arrow::array::{Array, ArrayRef, AsArray, StringViewArray, StringViewBuilder};
use arrow::compute::cast;
use arrow::datatypes::{DataType, Field, Float32Type};
use serde_json::value::RawValue;

use super::lists::are_finite;
use super::{Written, write_vector};
use crate::{Result, Type, limits};

/// The text, if it is one JSON value within the nesting limit.
pub fn valid(text: &str) -> Option<&str> {
    serde_json::from_str::<&RawValue>(text).ok().map(RawValue::get).filter(|json| !is_too_deep(json))
}

pub(super) fn is_too_deep(text: &str) -> bool {
    let (mut depth, mut quoted, mut escaped) = (0usize, false, false);
    text.bytes().any(|byte| {
        match byte {
            _ if escaped => escaped = false,
            b'\\' => escaped = true,
            b'"' => quoted = !quoted,
            b'[' | b'{' if !quoted => depth += 1,
            b']' | b'}' if !quoted => depth = depth.saturating_sub(1),
            _ => {}
        }
        depth > limits::NESTING
    })
}

pub fn string(text: &str) -> String {
    serde_json::Value::from(text).to_string()
}

/// Whether the field's text is JSON already.
pub fn holds_json(field: &Field) -> bool {
    let mut ty = Type::of(field).ok();
    while let Some(Type::List(element)) = ty {
        ty = Some(*element);
    }
    ty == Some(Type::Json)
}

/// Each value as JSON text, and NULL as NULL. With `is_json`, text is taken to be JSON already.
pub fn column(array: &ArrayRef, is_json: bool) -> Result<StringViewArray> {
    match array.data_type() {
        DataType::Dictionary(_, values) => column(&cast(array, values)?, is_json),
        text if is_json && super::is_text(text) => Ok(cast(array, &DataType::Utf8View)?.as_string_view().clone()),
        DataType::FixedSizeList(item, _)
            if *item.data_type() == DataType::Float32 && are_finite(array.as_fixed_size_list()) =>
        {
            nested(array, |row, out| {
                let _ = write_vector(out, array.as_fixed_size_list().value(row).as_primitive::<Float32Type>().values());
                Ok(())
            })
        }
        DataType::LargeList(item) | DataType::FixedSizeList(item, _) => {
            column(&cast(array, &DataType::List(item.clone()))?, is_json)
        }
        DataType::List(_) => {
            let list = array.as_list::<i32>();
            nested(array, |row, out| {
                let items = column(&list.value(row), is_json)?;
                enclose(out, '[', items.iter().map(|item| (None, item.unwrap_or("null"))), ']');
                Ok(())
            })
        }
        DataType::Struct(fields) => {
            let members = fields.iter().zip(array.as_struct().columns());
            let members = members.map(|(field, values)| Ok((string(field.name()), column(values, false)?)));
            let members = members.collect::<Result<Vec<_>>>()?;
            nested(array, |row, out| {
                object(out, &members, row, true);
                Ok(())
            })
        }
        DataType::Map(..) => nested(array, |row, out| {
            let entries = array.as_map().value(row);
            let (names, values) = (Written::new(entries.column(0))?.column()?, column(entries.column(1), false)?);
            let names: Vec<_> = names.iter().map(|name| string(name.unwrap_or_default())).collect();
            enclose(
                out,
                '{',
                names.iter().zip(&values).map(|(name, value)| (Some(&**name), value.unwrap_or("null"))),
                '}',
            );
            Ok(())
        }),
        scalar => {
            let is_bare = scalar.is_numeric() || *scalar == DataType::Boolean;
            let json = |text: &str| {
                // JSON has no NaN or infinity, so those become strings.
                if is_bare && !text.ends_with(['N', 'y']) { text.to_owned() } else { string(text) }
            };
            Ok(Written::new(array)?.column()?.iter().map(|text| text.map(json)).collect())
        }
    }
}

/// Appends one row of the members, whose names are JSON strings already, as an object.
pub fn object(out: &mut String, members: &[(String, StringViewArray)], row: usize, keeps_nulls: bool) {
    let present = members.iter().filter(|(_, values)| keeps_nulls || values.is_valid(row));
    let pairs =
        present.map(|(name, values)| (Some(&**name), if values.is_valid(row) { values.value(row) } else { "null" }));
    enclose(out, '{', pairs, '}');
}

fn nested(array: &ArrayRef, mut write: impl FnMut(usize, &mut String) -> Result<()>) -> Result<StringViewArray> {
    let (mut values, mut text) = (StringViewBuilder::with_capacity(array.len()), String::new());
    for row in 0..array.len() {
        text.clear();
        let written = array.is_valid(row).then(|| write(row, &mut text)).transpose()?;
        values.append_option(written.map(|()| &text));
    }
    Ok(values.finish())
}

fn enclose<'a>(out: &mut String, open: char, items: impl Iterator<Item = (Option<&'a str>, &'a str)>, close: char) {
    out.push(open);
    for (place, (name, value)) in items.enumerate() {
        out.extend([if place > 0 { "," } else { "" }, name.unwrap_or(""), name.map_or("", |_| ":"), value]);
    }
    out.push(close);
}
