//! Values as PostgreSQL's clients send them, in text and in binary.

use std::sync::Arc;

use arrow::array::{
    ArrayRef, BinaryArray, BooleanArray, Date32Array, Float32Array, Float64Array, Int64Array,
    IntervalMonthDayNanoArray, ListArray, Time64MicrosecondArray, TimestampMicrosecondArray, new_null_array,
};
use arrow::buffer::OffsetBuffer;
use arrow::compute::{CastOptions, cast_with_options};
use arrow::datatypes::{Field, IntervalMonthDayNano};
use bytes::Buf;
use quire_model::convert::{convert, text};
use quire_model::wire_type::*;
use quire_model::{Error, Result, Type, error, refuse};

use super::encode::{EPOCH_DAYS, EPOCH_MICROS, JSONB_VERSION, NEGATIVE};
use super::link::take_value;
use crate::parameters::Parameter;

type Cell<'a> = Option<&'a [u8]>;
type Cells<'a> = [Cell<'a>];

/// As many as a list's type can have.
const MAX_DIMENSIONS: usize = 6;

pub(super) fn parameter(oid: u32, is_binary: bool, value: Option<&[u8]>) -> Result<Parameter> {
    let field = to_column(oid);
    let values = match (value, is_binary) {
        (None, _) => new_null_array(field.data_type(), 1),
        (Some(_), true) => binary(oid, &[value])?,
        (Some(bytes), false) => from_text(oid, utf8(bytes)?, &field)?,
    };
    Ok((field.with_data_type(values.data_type().clone()), values))
}

fn utf8(bytes: &[u8]) -> Result<&str> {
    str::from_utf8(bytes).map_err(|_| error!(BadEncoding, "the text is not UTF-8"))
}

fn from_text(oid: u32, given: &str, field: &Field) -> Result<ArrayRef> {
    let read = |ty: &Type| text::column([Some(given)].into_iter(), ty);
    match find(oid).map(|(ty, is_list)| (ty.oid, is_list)) {
        Some((NUMERIC, false)) => read(&text::narrowest_decimal([given])),
        Some((NUMERIC, true)) => read(&Type::List(text::narrowest_decimal(given.split(['{', ',', '}', '"'])).into())),
        Some((VECTOR, false)) => read(&Type::vector(given.split(',').count() as u64)?),
        // Drivers write their own zone's offset after what their clock shows, and count on its being passed over.
        Some((TIMESTAMP, false)) if let Some(instant) = text::instant(given.trim()) => {
            convert(&(Arc::new(TimestampMicrosecondArray::from(vec![instant.local_micros])) as _), &Type::Timestamp)
        }
        Some((TIME | INTERVAL, false)) => {
            let strict = CastOptions { safe: false, ..CastOptions::default() };
            Ok(cast_with_options(&read(&Type::String)?, field.data_type(), &strict)?)
        }
        _ => {
            // A list's type does not say how deep it is.
            let depth = given.bytes().take_while(|byte| *byte == b'{').take(MAX_DIMENSIONS).count();
            let ty = to_type(oid).unwrap_or(Type::String);
            let deeper = if matches!(ty, Type::List(_)) { depth.saturating_sub(1) } else { 0 };
            read(&(0..deeper).fold(ty, |ty, _| Type::List(ty.into())))
        }
    }
}

fn malformed(oid: u32) -> Error {
    error!(BadBinary, "the bytes are not a binary {}", spelt(oid, -1).unwrap_or_default())
}

/// `read` gives `None` for bytes that are no such value.
fn each<'a, T, All: FromIterator<Option<T>>>(
    oid: u32,
    cells: &Cells<'a>,
    read: impl Fn(&'a [u8]) -> Option<T>,
) -> Result<All> {
    let cell = |(row, cell): (usize, &Option<&'a [u8]>)| {
        cell.map(|bytes| read(bytes).ok_or_else(|| malformed(oid).at_row(row))).transpose()
    };
    cells.iter().enumerate().map(cell).collect()
}

/// Of any width: a table that was made with `int4` has 64 bits, and its client may not know.
fn integer(mut bytes: &[u8]) -> Option<i64> {
    [2, 4, 8].contains(&bytes.len()).then(|| bytes.get_int(bytes.len()))
}

fn float(mut bytes: &[u8]) -> Option<f64> {
    match bytes.len() {
        // By its shortest text, so that 0.1 stays 0.1.
        4 => bytes.get_f32().to_string().parse().ok(),
        length => (length == 8).then(|| bytes.get_f64()),
    }
}

pub(super) fn binary(oid: u32, cells: &Cells) -> Result<ArrayRef> {
    let (Some((ty, is_list)), Some(own)) = (find(oid), to_type(oid)) else {
        refuse!(NotSupported, "the type with oid {oid} has no binary form here; send it as text");
    };
    let spelt_out = |texts: Vec<Option<String>>, ty: &Type| text::column(texts.iter().map(Option::as_deref), ty);
    let wide = |bytes: &[u8]| Some(i64::from_be_bytes(bytes.try_into().ok()?));
    let checked = |values: ArrayRef| convert(&values, &own);
    match ty.oid {
        _ if is_list => lists(oid, ty.oid, cells),
        INT2 | INT4 | INT8 => Ok(Arc::new(each::<_, Int64Array>(oid, cells, integer)?)),
        OID => Ok(Arc::new(each::<_, Int64Array>(oid, cells, |bytes| {
            Some(i64::from(u32::from_be_bytes(bytes.try_into().ok()?)))
        })?)),
        FLOAT4 | FLOAT8 => Ok(Arc::new(each::<_, Float64Array>(oid, cells, float)?)),
        BOOL => Ok(Arc::new(each::<_, BooleanArray>(oid, cells, |bytes| (bytes.len() == 1).then(|| bytes[0] != 0))?)),
        BYTEA => Ok(Arc::new(BinaryArray::from_iter(cells))),
        DATE => {
            let day = |bytes: &[u8]| Some(i32::from_be_bytes(bytes.try_into().ok()?).saturating_add(EPOCH_DAYS));
            checked(Arc::new(each::<_, Date32Array>(oid, cells, day)?))
        }
        TIMESTAMP | TIMESTAMPTZ => {
            let instant = |bytes| Some(wide(bytes)?.saturating_add(EPOCH_MICROS));
            checked(Arc::new(each::<_, TimestampMicrosecondArray>(oid, cells, instant)?))
        }
        TIME => {
            let time = |bytes| wide(bytes).filter(|micros| (0..text::MICROS_PER_DAY).contains(micros));
            Ok(Arc::new(each::<_, Time64MicrosecondArray>(oid, cells, time)?))
        }
        INTERVAL => Ok(Arc::new(each::<_, IntervalMonthDayNanoArray>(oid, cells, interval)?)),
        UUID => spelt_out(each(oid, cells, |bytes| (bytes.len() == 16).then(|| hex::encode(bytes)))?, &own),
        NUMERIC => {
            let numbers: Vec<_> = each(oid, cells, numeric)?;
            let ty = text::narrowest_decimal(numbers.iter().flatten().map(String::as_str));
            spelt_out(numbers, &ty)
        }
        VECTOR => vectors(cells),
        JSON | JSONB | TEXT | VARCHAR | BPCHAR | NAME | CHAR => {
            let bare = |bytes: &&'_ [u8]| usize::from(own == Type::Json && bytes.starts_with(&[JSONB_VERSION]));
            let texts = cells.iter().enumerate().map(|(row, cell)| {
                cell.map(|bytes| utf8(&bytes[bare(&bytes)..]).map_err(|refusal| refusal.at_row(row))).transpose()
            });
            text::column(texts.collect::<Result<Vec<_>>>()?.into_iter(), &own)
        }
        _ => refuse!(NotSupported, "type {} has no binary form here; send it as text", ty.name),
    }
}

fn interval(mut bytes: &[u8]) -> Option<IntervalMonthDayNano> {
    let (micros, days, months) = (bytes.len() == 16).then(|| (bytes.get_i64(), bytes.get_i32(), bytes.get_i32()))?;
    Some(IntervalMonthDayNano::new(months, days, micros.checked_mul(1000)?))
}

/// As digits and an exponent, with as many after the point as it was sent with.
fn numeric(mut bytes: &[u8]) -> Option<String> {
    let mut word = || bytes.try_get_u16().ok();
    let (count, weight, sign, scale) = (word()?, word()? as i16, word()?, word()?);
    let groups = (0..count).map(|_| word().filter(|group| *group < 10_000).map(|group| format!("{group:04}")));
    let mut digits = groups.collect::<Option<String>>().filter(|_| bytes.is_empty())?;
    let (mut exponent, wanted) = (4 * (i32::from(weight) + 1 - i32::from(count)), -i32::from(scale.min(38)));
    while exponent < wanted && digits.ends_with('0') {
        digits.pop();
        exponent += 1;
    }
    let zeros = if exponent <= 38 { (exponent - wanted).max(0) } else { 0 };
    let number = format!("0{digits}{}e{}", "0".repeat(zeros as usize), exponent - zeros);
    Some(match sign {
        0 => number,
        NEGATIVE => format!("-{number}"),
        _ => "NaN".into(),
    })
}

fn nested(items: ArrayRef, lengths: impl IntoIterator<Item = usize>, cells: Option<&Cells>) -> Result<ArrayRef> {
    let item = Arc::new(Field::new_list_field(items.data_type().clone(), true));
    let nulls = cells.map(|cells| cells.iter().map(Option::is_some).collect());
    Ok(Arc::new(ListArray::try_new(item, OffsetBuffer::from_lengths(lengths), items, nulls)?))
}

/// They have the dimensions of the first.
fn vectors(cells: &Cells) -> Result<ArrayRef> {
    let floats = |bytes: &'_ [u8]| {
        let ([high, low, ..], rest) = bytes.split_first_chunk::<4>()?;
        (rest.len() == 4 * usize::from(u16::from_be_bytes([*high, *low]))).then_some(rest.len() / 4)
    };
    let lengths: Vec<_> = each(VECTOR, cells, floats)?;
    let mut values = Vec::with_capacity(lengths.iter().flatten().sum());
    for bytes in cells.iter().flatten() {
        values.extend(bytes[4..].as_chunks().0.iter().map(|word| f32::from_be_bytes(*word)));
    }
    let first = lengths.iter().flatten().next().map(|dimensions| Type::vector(*dimensions as u64));
    let lists =
        nested(Arc::new(Float32Array::from(values)), lengths.iter().map(|length| length.unwrap_or(0)), Some(cells))?;
    first.map_or(Ok(lists.clone()), |ty| convert(&lists, &ty?))
}

/// The length of each of its dimensions, and its items.
fn list(mut bytes: &[u8]) -> Option<(Vec<usize>, Vec<Cell<'_>>)> {
    let mut word = || bytes.try_get_u32().ok().map(|word| word as usize);
    let (dimensions, _, _) = (word().filter(|dimensions| *dimensions <= MAX_DIMENSIONS)?, word()?, word()?);
    let mut lengths = (0..dimensions).map(|_| Some(word().zip(word())?.0)).collect::<Option<Vec<_>>>()?;
    let count = lengths.iter().try_fold(usize::from(dimensions > 0), |count, length| count.checked_mul(*length))?;
    lengths.retain(|_| count > 0);
    let items = (0..count).map(|_| take_value(&mut bytes)).collect::<Option<_>>()?;
    bytes.is_empty().then_some((lengths, items))
}

fn lists(oid: u32, element: u32, cells: &Cells) -> Result<ArrayRef> {
    let lists: Vec<_> = each(oid, cells, list)?;
    let items = Vec::from_iter(lists.iter().flatten().flat_map(|(_, items)| items).copied());
    let mut values = binary(element, &items).map_err(|refusal| Error { row: None, ..refusal })?;
    if values.data_type() == &arrow::datatypes::DataType::Utf8View {
        values = arrow::compute::cast(&values, &arrow::datatypes::DataType::Utf8)?;
    }
    let shapes = || lists.iter().flatten().map(|(lengths, _)| lengths).filter(|lengths| !lengths.is_empty());
    let depth = shapes().next().map_or(1, Vec::len);
    if shapes().any(|lengths| lengths.len() != depth) {
        refuse!(BadValue, "the lists of one field have the same number of dimensions");
    }
    for level in (1..depth).rev() {
        let lengths =
            shapes().flat_map(|lengths| std::iter::repeat_n(lengths[level], lengths[..level].iter().product()));
        values = nested(values, lengths, None)?;
    }
    let outermost =
        lists.iter().map(|list| list.as_ref().and_then(|(lengths, _)| lengths.first().copied()).unwrap_or(0));
    nested(values, outermost, Some(cells))
}
