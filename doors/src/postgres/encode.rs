//! Values as PostgreSQL sends them, in text and in binary.

use std::fmt::Write;

use arrow::array::{Array, ArrayRef, AsArray};
use arrow::compute::cast;
use arrow::datatypes::{
    DataType, Date32Type, Decimal128Type, Field, Float32Type, Float64Type, Int64Type, IntervalMonthDayNano,
    IntervalMonthDayNanoType, IntervalUnit, Time64MicrosecondType, TimeUnit, TimestampMicrosecondType, UInt32Type,
};
use bytes::{BufMut, BytesMut};
use chrono::{DateTime, NaiveDate};
use quire_model::convert::text::MICROS_PER_DAY;
use quire_model::convert::{convert, write_float, write_vector};
use quire_model::wire_type::{self, INT2VECTOR, JSONB, NUMERIC, OIDVECTOR, UUID, VECTOR};
use quire_model::{Result, Type, error, refuse};

use super::results::{Column, Writer, is_binary};

/// From 1970 to 2000, from which PostgreSQL counts.
pub(super) const EPOCH_DAYS: i32 = 10_957;
pub(super) const EPOCH_MICROS: i64 = EPOCH_DAYS as i64 * MICROS_PER_DAY;
pub(super) const JSONB_VERSION: u8 = 1;
pub(super) const NEGATIVE: u16 = 0x4000;

fn is_written(data_type: &DataType) -> bool {
    use DataType::*;
    match data_type {
        Boolean | Int64 | UInt32 | Float64 | Utf8 | Utf8View | Binary | Date32 | Decimal128(_, 0..) => true,
        Timestamp(unit, _) | Time64(unit) => *unit == TimeUnit::Microsecond,
        Interval(unit) => *unit == IntervalUnit::MonthDayNano,
        FixedSizeList(item, _) => *item.data_type() == Float32,
        List(item) => is_written(item.data_type()),
        _ => false,
    }
}

/// The values in a form that can be written as the type that the client expects.
pub(super) fn as_type(values: &ArrayRef, field: &Field, oid: u32) -> Result<ArrayRef> {
    let own = wire_type::of_column(field).0;
    if own == oid && is_written(values.data_type()) {
        return Ok(values.clone());
    }
    let (element, is_list) = wire_type::find(oid).map_or((oid, false), |(ty, is_list)| (ty.oid, is_list));
    let plain = match element {
        wire_type::OID => DataType::UInt32,
        wire_type::TIME | wire_type::INTERVAL => wire_type::to_column(element).data_type().clone(),
        _ if own == oid || oid == VECTOR => return convert(values, &Type::of(field)?),
        _ => return convert(values, &wire_type::to_type(oid).unwrap_or(Type::String)),
    };
    Ok(cast(values, &if is_list { DataType::new_list(plain, true) } else { plain })?)
}

/// Writes what `body` appends, after its length in bytes and `more`.
pub(super) fn counted(out: &mut BytesMut, more: usize, body: impl FnOnce(&mut BytesMut) -> Result<()>) -> Result<()> {
    let start = out.len();
    out.put_i32(0);
    body(out)?;
    let length =
        i32::try_from(out.len() - start - 4 + more).map_err(|_| error!(Limit, "a row is larger than 2 GiB"))?;
    out[start..start + 4].copy_from_slice(&length.to_be_bytes());
    Ok(())
}

/// A count and the values, as a `DataRow` and a binary `COPY` both have them.
pub(super) fn tuple(
    out: &mut BytesMut,
    columns: &[Column],
    batch: &[ArrayRef],
    row: usize,
    formats: &[i16],
) -> Result<()> {
    out.put_i16(columns.len() as i16);
    for (place, (column, values)) in columns.iter().zip(batch).enumerate() {
        match is_binary(formats, place) {
            _ if values.is_null(row) => out.put_i32(-1),
            true => counted(out, 0, |out| binary(out, values, row, column.oid))?,
            false => counted(out, 0, |out| text(out, values, row, column.oid))?,
        }
    }
    Ok(())
}

/// They are written in place, since `pgwire` would copy each row.
pub(super) fn data_rows(formats: &[i16]) -> impl Writer {
    move |out: &mut BytesMut, columns: &[Column], batch: &[ArrayRef], row| {
        out.put_u8(b'D');
        counted(out, 4, |out| tuple(out, columns, batch, row, formats))
    }
}

fn string(values: &ArrayRef, row: usize) -> &str {
    values.as_string_view_opt().map_or_else(|| values.as_string::<i32>().value(row), |views| views.value(row))
}

fn element_of(list: u32) -> u32 {
    match list {
        INT2VECTOR => wire_type::INT2,
        OIDVECTOR => wire_type::OID,
        _ => wire_type::find(list).map_or(list, |(ty, _)| ty.oid),
    }
}

fn out_of_time() -> quire_model::Error {
    error!(TimeOutOfRange, "a time lies outside the years 1 to 9999")
}

/// The value is not NULL.
pub(super) fn text(out: &mut BytesMut, values: &ArrayRef, row: usize, oid: u32) -> Result<()> {
    let written = match values.data_type() {
        DataType::Utf8 | DataType::Utf8View => out.write_str(string(values, row)),
        DataType::Int64 => write!(out, "{}", values.as_primitive::<Int64Type>().value(row)),
        DataType::UInt32 => write!(out, "{}", values.as_primitive::<UInt32Type>().value(row)),
        DataType::Boolean => out.write_str(if values.as_boolean().value(row) { "t" } else { "f" }),
        DataType::Float64 => write_float(out, values.as_primitive::<Float64Type>().value(row)),
        DataType::Decimal128(_, scale) => {
            decimal(out, values.as_primitive::<Decimal128Type>().value(row), *scale as usize)
        }
        DataType::Binary => write!(out, "\\x{}", hex::encode(values.as_binary::<i32>().value(row))),
        DataType::Date32 => {
            let day = NaiveDate::from_epoch_days(values.as_primitive::<Date32Type>().value(row));
            write!(out, "{}", day.ok_or_else(out_of_time)?)
        }
        DataType::Timestamp(_, zone) => {
            let micros = values.as_primitive::<TimestampMicrosecondType>().value(row);
            write!(out, "{} ", DateTime::from_timestamp_micros(micros).ok_or_else(out_of_time)?.date_naive())
                .and_then(|()| clock(out, micros.rem_euclid(MICROS_PER_DAY) as u64))
                .and_then(|()| out.write_str(if zone.is_some() { "+00" } else { "" }))
        }
        DataType::Time64(_) => clock(out, values.as_primitive::<Time64MicrosecondType>().value(row).unsigned_abs()),
        DataType::Interval(_) => interval(out, values.as_primitive::<IntervalMonthDayNanoType>().value(row)),
        DataType::FixedSizeList(..) => {
            write_vector(out, values.as_fixed_size_list().value(row).as_primitive::<Float32Type>().values())
        }
        DataType::List(_) => return list_text(out, &values.as_list::<i32>().value(row), oid),
        other => refuse!(NotSupported, "a value of type {other} cannot be sent; cast it to text"),
    };
    written.map_err(|_| error!(Limit, "a value is too large to send"))
}

fn decimal(out: &mut impl Write, digits: i128, scale: usize) -> std::fmt::Result {
    let padded = format!("{:01$}", digits.unsigned_abs(), scale + 1);
    let (whole, fraction) = padded.split_at(padded.len() - scale);
    write!(out, "{}{whole}{}{fraction}", if digits < 0 { "-" } else { "" }, if scale > 0 { "." } else { "" })
}

fn clock(out: &mut BytesMut, micros: u64) -> std::fmt::Result {
    let (seconds, fraction) = (micros / 1_000_000, format!(".{:06}", micros % 1_000_000));
    let fraction = fraction.trim_end_matches('0').trim_end_matches('.');
    write!(out, "{:02}:{:02}:{:02}{fraction}", seconds / 3600, seconds / 60 % 60, seconds % 60)
}

fn interval(
    out: &mut BytesMut,
    IntervalMonthDayNano { months, days, nanoseconds }: IntervalMonthDayNano,
) -> std::fmt::Result {
    let (mut gap, mut follows_negative) = ("", false);
    for (count, unit) in
        [(months / 12, "year"), (months % 12, "mon"), (days, "day")].into_iter().filter(|(count, _)| *count != 0)
    {
        let (plus, plural) = (if follows_negative && count > 0 { "+" } else { "" }, if count == 1 { "" } else { "s" });
        write!(out, "{gap}{plus}{count} {unit}{plural}")?;
        (gap, follows_negative) = (" ", count < 0);
    }
    if nanoseconds == 0 && !gap.is_empty() {
        return Ok(());
    }
    let sign = if nanoseconds < 0 {
        "-"
    } else if follows_negative {
        "+"
    } else {
        ""
    };
    write!(out, "{gap}{sign}").and_then(|()| clock(out, nanoseconds.unsigned_abs() / 1000))
}

fn list_text(out: &mut BytesMut, items: &ArrayRef, oid: u32) -> Result<()> {
    let (open, gap, close) = if matches!(oid, INT2VECTOR | OIDVECTOR) { ("", " ", "") } else { ("{", ",", "}") };
    let is_special = |byte: &u8| b"{},\"\\".contains(byte) || byte.is_ascii_whitespace() || *byte == 0x0b;
    out.put_slice(open.as_bytes());
    for row in 0..items.len() {
        out.put_slice(if row > 0 { gap } else { "" }.as_bytes());
        let start = out.len();
        match items.data_type() {
            _ if items.is_null(row) => out.put_slice(b"NULL"),
            DataType::List(_) => text(out, items, row, oid)?,
            _ => {
                text(out, items, row, element_of(oid))?;
                if out.len() == start
                    || out[start..].eq_ignore_ascii_case(b"null")
                    || out[start..].iter().any(is_special)
                {
                    let bare = out[start..].to_vec();
                    out.truncate(start);
                    quote(out, &bare, b'"', b'\\');
                }
            }
        }
    }
    out.put_slice(close.as_bytes());
    Ok(())
}

pub(super) fn quote(out: &mut BytesMut, bare: &[u8], mark: u8, escape: u8) {
    out.put_u8(mark);
    for byte in bare {
        out.extend([mark, escape].contains(byte).then_some(escape).into_iter().chain([*byte]));
    }
    out.put_u8(mark);
}

fn binary(out: &mut BytesMut, values: &ArrayRef, row: usize, oid: u32) -> Result<()> {
    match (values.data_type(), oid) {
        (DataType::Utf8 | DataType::Utf8View, UUID) => {
            let digits = hex::decode(string(values, row).replace('-', ""));
            out.put_slice(&digits.map_err(|_| error!(BadText, "a value is not a valid uuid"))?);
        }
        (DataType::Utf8 | DataType::Utf8View, _) => {
            out.extend((oid == JSONB).then_some(JSONB_VERSION));
            out.put_slice(string(values, row).as_bytes());
        }
        (DataType::Int64, wire_type::INT2) => out.put_i16(values.as_primitive::<Int64Type>().value(row) as i16),
        (DataType::Int64, _) => out.put_i64(values.as_primitive::<Int64Type>().value(row)),
        (DataType::UInt32, _) => out.put_u32(values.as_primitive::<UInt32Type>().value(row)),
        (DataType::Boolean, _) => out.put_u8(values.as_boolean().value(row).into()),
        (DataType::Float64, _) => out.put_f64(values.as_primitive::<Float64Type>().value(row)),
        (DataType::Decimal128(_, scale), NUMERIC) => {
            numeric(out, values.as_primitive::<Decimal128Type>().value(row), *scale as usize)
        }
        (DataType::Binary, _) => out.put_slice(values.as_binary::<i32>().value(row)),
        (DataType::Date32, _) => out.put_i32(values.as_primitive::<Date32Type>().value(row).saturating_sub(EPOCH_DAYS)),
        (DataType::Timestamp(..), _) => {
            out.put_i64(values.as_primitive::<TimestampMicrosecondType>().value(row).saturating_sub(EPOCH_MICROS));
        }
        (DataType::Time64(_), _) => out.put_i64(values.as_primitive::<Time64MicrosecondType>().value(row)),
        (DataType::Interval(_), _) => {
            let span = values.as_primitive::<IntervalMonthDayNanoType>().value(row);
            out.put_i64(span.nanoseconds / 1000);
            [span.days, span.months].into_iter().for_each(|count| out.put_i32(count));
        }
        (DataType::FixedSizeList(_, dimensions), _) => {
            [*dimensions as u16, 0].into_iter().for_each(|word| out.put_u16(word));
            let vector = values.as_fixed_size_list().value(row);
            vector.as_primitive::<Float32Type>().values().iter().for_each(|value| out.put_f32(*value));
        }
        (DataType::List(_), VECTOR) => {
            let ty = Type::vector(values.as_list::<i32>().value_length(row) as u64)?;
            binary(out, &convert(&values.slice(row, 1), &ty)?, 0, VECTOR)?;
        }
        (DataType::List(_), _) => list_binary(out, values.as_list::<i32>().value(row), element_of(oid))?,
        (other, _) => refuse!(NotSupported, "a value of type {other} cannot be sent; cast it to text"),
    }
    Ok(())
}

/// Digits of base 10,000, the first of which has the weight that is given.
fn numeric(out: &mut BytesMut, digits: i128, scale: usize) {
    let fraction_groups = scale.div_ceil(4);
    let text = format!("{}{}", digits.unsigned_abs(), "0".repeat(4 * fraction_groups - scale));
    let group = |digits: &[u8]| digits.iter().fold(0, |value, digit| value * 10 + u16::from(digit - b'0'));
    let mut groups = Vec::from_iter(text.trim_start_matches('0').as_bytes().rchunks(4).rev().map(group));
    let weight = if digits == 0 { 0 } else { groups.len() as i16 - fraction_groups as i16 - 1 };
    while groups.pop_if(|last| *last == 0).is_some() {}
    let head = [groups.len() as u16, weight as u16, if digits < 0 { NEGATIVE } else { 0 }, scale as u16];
    head.into_iter().chain(groups).for_each(|word| out.put_u16(word));
}

fn list_binary(out: &mut BytesMut, mut items: ArrayRef, element: u32) -> Result<()> {
    let mut lengths = vec![items.len() as i32];
    while let Some(lists) = items.as_list_opt::<i32>().filter(|lists| !lists.is_empty()) {
        let (first, length) = (lists.value_offsets()[0] as usize, lists.value_length(0));
        if lists.null_count() > 0 || (0..lists.len()).any(|row| lists.value_length(row) != length) {
            refuse!(NotSupported, "lists of different lengths in a list have no binary form; cast it to json");
        }
        lengths.push(length);
        items = lists.values().slice(first, lists.len() * length as usize);
    }
    lengths.retain(|_| !items.is_empty());
    let head = [lengths.len() as i32, (items.null_count() > 0).into(), element as i32];
    head.into_iter().chain(lengths.into_iter().flat_map(|length| [length, 1])).for_each(|word| out.put_i32(word));
    for row in 0..items.len() {
        if items.is_null(row) { out.put_i32(-1) } else { counted(out, 0, |out| binary(out, &items, row, element))? }
    }
    Ok(())
}
