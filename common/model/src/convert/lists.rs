//! Lists and vectors, from other lists and from text.

use std::sync::Arc;

use arrow::array::{
    Array, ArrayRef, AsArray, FixedSizeListArray, Float32Array, ListArray, StringViewBuilder, new_empty_array,
};
use arrow::buffer::OffsetBuffer;
use arrow::compute::cast;
use arrow::datatypes::{DataType, Field, Float32Type, Float64Type};
use serde_json::value::RawValue;

use super::text;
use crate::{Error, Result, Type, error};

/// Whether the vectors hold no NULL, NaN or infinity.
pub(super) fn are_finite(vectors: &FixedSizeListArray) -> bool {
    let values = vectors.values().as_primitive::<Float32Type>();
    values.null_count() == 0 && values.values().iter().fold(true, |all, value| all & value.is_finite())
}

pub(super) fn convert(array: &ArrayRef, to: &Type) -> Result<ArrayRef> {
    if let Some(vectors) = array.as_fixed_size_list_opt().filter(|_| *array.data_type() == to.arrow())
        && vectors.null_count() == 0
        && are_finite(vectors)
    {
        return Ok(array.clone());
    }
    let list = match array.data_type() {
        DataType::LargeList(item) | DataType::FixedSizeList(item, _) => cast(array, &DataType::List(item.clone()))?,
        _ => array.clone(),
    };
    let list = list.as_list::<i32>();
    let (first, last) = (list.value_offsets()[0] as usize, list.value_offsets()[list.len()] as usize);
    let (items, offsets) =
        (list.values().slice(first, last - first), OffsetBuffer::from_lengths(list.offsets().lengths()));
    let at_list = |mut error: Error| {
        error.row = error.row.map(|item| offsets.partition_point(|start| *start as u64 <= item) as u64 - 1);
        error
    };
    match to {
        Type::List(element) => {
            let DataType::List(item) = to.arrow() else { unreachable!("a list type is an Arrow list") };
            // An empty list is one of any type.
            let items = if items.is_empty() {
                new_empty_array(item.data_type())
            } else {
                super::convert(&items, element).map_err(at_list)?
            };
            let items = cast(&items, item.data_type())?;
            Ok(Arc::new(ListArray::try_new(item, offsets, items, list.nulls().cloned())?))
        }
        Type::Vector(dimensions) => {
            let floats: Float32Array = match items.as_primitive_opt::<Float32Type>() {
                Some(floats) => floats.clone(),
                None => super::convert(&items, &Type::Float)
                    .map_err(at_list)?
                    .as_primitive::<Float64Type>()
                    .unary(|x| x as f32),
            };
            vectors(list, &offsets, &floats, usize::from(*dimensions))
        }
        _ => unreachable!("the caller asks for a list or a vector"),
    }
}

fn vectors(list: &ListArray, offsets: &[i32], floats: &Float32Array, dimensions: usize) -> Result<ArrayRef> {
    let mut values = Vec::with_capacity(floats.len());
    for row in 0..list.len() {
        if list.is_null(row) {
            values.resize(values.len() + dimensions, 0.0);
            continue;
        }
        let span = offsets[row] as usize..offsets[row + 1] as usize;
        if span.len() != dimensions {
            return Err(error!(BadValue, "expected {dimensions} dimensions, not {}", span.len()).at_row(row));
        }
        let has_null = floats.null_count() > 0 && span.clone().any(|item| floats.is_null(item));
        if has_null || !floats.values()[span.clone()].iter().all(|value| value.is_finite()) {
            return Err(error!(BadValue, "a vector cannot hold NULL, NaN or infinity").at_row(row));
        }
        values.extend_from_slice(&floats.values()[span]);
    }
    let item = Arc::new(Field::new_list_field(DataType::Float32, true));
    let values = Arc::new(Float32Array::from(values));
    Ok(Arc::new(FixedSizeListArray::try_new(item, dimensions as i32, values, list.nulls().cloned())?))
}

/// Reads `[1, 2]` as JSON does, and `{a,b}` as PostgreSQL does.
pub(super) fn from_text(cells: &[Option<&str>], to: &Type) -> Result<ArrayRef> {
    let keeps_quotes = matches!(to, Type::List(element) if **element == Type::Json);
    let (mut items, mut lengths) = (StringViewBuilder::new(), Vec::with_capacity(cells.len()));
    for (row, cell) in cells.iter().enumerate() {
        let text = cell.map_or("[]", str::trim_ascii);
        let read = if text.starts_with('{') { braced_items(text) } else { json_items(text, keeps_quotes) };
        let read = read.ok_or_else(|| text::refusal(text, to).at_row(row))?;
        lengths.push(read.len());
        items.extend(read);
    }
    let item = Arc::new(Field::new_list_field(DataType::Utf8View, true));
    let nulls = cells.iter().map(Option::is_some).collect();
    let list = ListArray::try_new(item, OffsetBuffer::from_lengths(lengths), Arc::new(items.finish()), Some(nulls))?;
    convert(&(Arc::new(list) as ArrayRef), to)
}

fn json_items(text: &str, keeps_quotes: bool) -> Option<Vec<Option<String>>> {
    let items: Vec<&RawValue> = serde_json::from_str(text).ok()?;
    let item = |raw: &str| match raw {
        "null" => Some(None),
        quoted if quoted.starts_with('"') && !keeps_quotes => serde_json::from_str(quoted).ok(),
        other => Some(Some(other.to_owned())),
    };
    items.into_iter().map(|raw| item(raw.get())).collect()
}

fn braced_items(text: &str) -> Option<Vec<Option<String>>> {
    let inner = text.strip_prefix('{')?.strip_suffix('}')?;
    if inner.trim_ascii().is_empty() {
        return Some(Vec::new());
    }
    let (mut items, mut start, mut depth, mut quoted, mut escaped) = (Vec::new(), 0, 0usize, false, false);
    for (at, byte) in inner.bytes().chain([b',']).enumerate() {
        match byte {
            _ if escaped => escaped = false,
            b'\\' => escaped = true,
            b'"' => quoted = !quoted,
            b'{' if !quoted => depth += 1,
            b'}' if !quoted => depth = depth.checked_sub(1)?,
            b',' if !quoted && depth == 0 => {
                items.push(braced_item(inner[start..at].trim_ascii())?);
                start = at + 1;
            }
            _ => {}
        }
    }
    (start == inner.len() + 1).then_some(items)
}

fn braced_item(item: &str) -> Option<Option<String>> {
    match item {
        "" => None,
        null if null.eq_ignore_ascii_case("null") => Some(None),
        nested if nested.starts_with('{') => Some(Some(nested.to_owned())),
        _ => {
            let mut chars = item.strip_prefix('"').and_then(|rest| rest.strip_suffix('"')).unwrap_or(item).chars();
            let unescaped =
                std::iter::from_fn(|| chars.next().and_then(|c| if c == '\\' { chars.next() } else { Some(c) }));
            Some(Some(unescaped.collect()))
        }
    }
}
