//! Reads values from their text, as PostgreSQL spells them. Dates and times are ISO 8601.

use std::ops::Range;
use std::sync::Arc;
use std::time::Duration;

use arrow::array::timezone::Tz;
use arrow::array::{ArrayRef, BinaryBuilder, BooleanBuilder, PrimitiveBuilder, StringViewBuilder};
use arrow::datatypes::{
    ArrowPrimitiveType, Date32Type, Decimal128Type, Float64Type, Int64Type, TimestampMicrosecondType,
};
use chrono::{DateTime, NaiveDate, Offset, TimeZone};

use super::{json, lists};
use crate::names::shown;
use crate::{Code, Error, Result, Type, error};

pub const MICROS_PER_DAY: i64 = 86_400_000_000;
/// The years 1 to 9999, counted from 1970.
pub const DAYS: Range<i32> = -719_162..2_932_897;
pub const MICROS: Range<i64> = DAYS.start as i64 * MICROS_PER_DAY..DAYS.end as i64 * MICROS_PER_DAY;

/// Reads each cell as a value of the type.
pub fn column<'a>(cells: impl Iterator<Item = Option<&'a str>>, ty: &Type) -> Result<ArrayRef> {
    let rows = cells.size_hint().0;
    match ty {
        Type::Int => primitives::<Int64Type>(cells, ty, integer),
        Type::Float => primitives::<Float64Type>(cells, ty, float),
        Type::Decimal { precision, scale } => {
            let bound = 10i128.pow((*precision).into());
            primitives::<Decimal128Type>(cells, ty, |text| decimal(text, *scale).filter(|digits| digits.abs() < bound))
        }
        Type::Date => primitives::<Date32Type>(cells, ty, date),
        Type::Timestamp | Type::Timestamptz => {
            primitives::<TimestampMicrosecondType>(cells, ty, |text| instant(text).map(|instant| instant.micros))
        }
        Type::Bool => {
            let mut values = BooleanBuilder::with_capacity(rows);
            each(cells, ty, |text| boolean(text.trim_ascii()), |value| values.append_option(value))?;
            Ok(Arc::new(values.finish()))
        }
        Type::Bytes => {
            let mut values = BinaryBuilder::new();
            each(cells, ty, bytes, |value| values.append_option(value))?;
            Ok(Arc::new(values.finish()))
        }
        Type::String | Type::Uuid | Type::Json => {
            let mut values = StringViewBuilder::with_capacity(rows);
            // A lone value then gets a block of its own size.
            if cells.size_hint().1 == Some(1) {
                values = values.with_fixed_block_size(1);
            }
            match ty {
                Type::Uuid => each(cells, ty, uuid, |value| values.append_option(value))?,
                Type::Json => each(cells, ty, json::valid, |value| values.append_option(value))?,
                _ => values.extend(cells),
            }
            Ok(Arc::new(values.finish()))
        }
        Type::Vector(_) | Type::List(_) => lists::from_text(&cells.collect::<Vec<_>>(), ty),
    }
}

fn primitives<'a, T: ArrowPrimitiveType>(
    cells: impl Iterator<Item = Option<&'a str>>,
    ty: &Type,
    read: impl Fn(&str) -> Option<T::Native>,
) -> Result<ArrayRef> {
    let mut values = PrimitiveBuilder::<T>::with_capacity(cells.size_hint().0).with_data_type(ty.arrow());
    each(cells, ty, |text| read(text.trim_ascii()), |value| values.append_option(value))?;
    Ok(Arc::new(values.finish()))
}

fn each<'a, T>(
    cells: impl Iterator<Item = Option<&'a str>>,
    ty: &Type,
    read: impl Fn(&'a str) -> Option<T>,
    mut keep: impl FnMut(Option<T>),
) -> Result<()> {
    for (row, cell) in cells.enumerate() {
        keep(cell.map(|text| read(text).ok_or_else(|| refusal(text, ty).at_row(row))).transpose()?);
    }
    Ok(())
}

#[cold]
pub(super) fn refusal(text: &str, ty: &Type) -> Error {
    let number = text.trim_ascii().trim_start_matches(['-', '+']);
    let is_whole = !number.is_empty() && number.bytes().all(|byte| byte.is_ascii_digit());
    let is_number = number.starts_with(|c: char| c.is_ascii_digit()) && number.parse::<f64>().is_ok();
    let code = match ty {
        Type::Int if is_whole => Code::OutOfRange,
        Type::Float | Type::Decimal { .. } if is_number => Code::OutOfRange,
        Type::Date | Type::Timestamp | Type::Timestamptz => Code::BadTime,
        Type::Json if json::is_too_deep(text) => {
            return error!(TooComplex, "JSON is nested more than {} levels deep", crate::limits::NESTING);
        }
        _ => Code::BadText,
    };
    let verdict = if code == Code::OutOfRange { "is out of range for type" } else { "is not a valid" };
    Error::new(code, format!("{} {verdict} {ty}", shown(text)))
}

pub fn boolean(text: &str) -> Option<bool> {
    let among = |words: [&str; 6]| words.iter().any(|word| word.eq_ignore_ascii_case(text));
    let is_true = among(["true", "t", "yes", "y", "on", "1"]);
    (is_true || among(["false", "f", "no", "n", "off", "0"])).then_some(is_true)
}

#[inline]
pub fn integer(text: &str) -> Option<i64> {
    text.parse().ok()
}

/// Infinity must be asked for by name: a number too large for a float is refused.
#[inline]
pub fn float(text: &str) -> Option<f64> {
    text.parse().ok().filter(|value: &f64| value.is_finite() || text.ends_with(char::is_alphabetic))
}

/// The number times ten to the `scale`, rounded half away from zero.
#[inline]
pub fn decimal(text: &str, scale: i8) -> Option<i128> {
    let (negative, unsigned) = match text.as_bytes() {
        [b'-', rest @ ..] => (true, rest),
        [b'+', rest @ ..] | rest => (false, rest),
    };
    let whole_end = unsigned.iter().position(|byte| !byte.is_ascii_digit()).unwrap_or(unsigned.len());
    let (whole, rest) = unsigned.split_at(whole_end);
    let (fraction, rest) = match rest {
        [b'.', rest @ ..] => rest.split_at(rest.iter().position(|byte| !byte.is_ascii_digit()).unwrap_or(rest.len())),
        rest => (&[][..], rest),
    };
    let exponent: i16 = match rest {
        _ if whole.is_empty() && fraction.is_empty() => return None,
        [] => 0,
        [b'e' | b'E', exponent @ ..] => str::from_utf8(exponent).ok()?.parse().ok()?,
        _ => return None,
    };
    let Ok(kept) = usize::try_from(whole.len() as i64 + i64::from(exponent) + i64::from(scale)) else { return Some(0) };
    let mut digits = whole.iter().chain(fraction).map(|byte| byte - b'0').chain(std::iter::repeat(0));
    let value = match kept {
        ..=18 => digits.by_ref().take(kept).fold(0, |value: i64, digit| value * 10 + i64::from(digit)).into(),
        _ => digits
            .by_ref()
            .take(kept)
            .try_fold(0i128, |value, digit| value.checked_mul(10)?.checked_add(digit.into()))?,
    };
    let value = value.checked_add((digits.next() >= Some(5)).into())?;
    Some(if negative { -value } else { value })
}

/// The narrowest decimal type for these numbers. Digits after the point give way if there are more than 38 in all.
pub fn narrowest_decimal<'a>(numbers: impl IntoIterator<Item = &'a str>) -> Type {
    let (mut before, mut after) = (0, 0);
    for number in numbers.into_iter().map(|number| number.trim().trim_start_matches(['-', '+'])) {
        let (digits, exponent) = number.split_once(['e', 'E']).unwrap_or((number, "0"));
        let ((whole, fraction), exponent) =
            (digits.split_once('.').unwrap_or((digits, "")), exponent.parse().unwrap_or(0i16));
        before = before.max(whole.trim_start_matches('0').len() as i64 + i64::from(exponent));
        after = after.max(fraction.len() as i64 - i64::from(exponent));
    }
    Type::Decimal { precision: (before + after).clamp(1, 38) as u8, scale: after.min(38 - before.min(38)) as i8 }
}

/// Days since 1970. As in PostgreSQL, a time after the date is dropped.
#[inline]
pub fn date(text: &str) -> Option<i32> {
    let (days, rest) = leading_date(text)?;
    (rest.is_empty() || instant(text).is_some()).then_some(days)
}

/// Days since 1970, if there is such a date.
#[inline]
pub fn day(year: u32, month: u32, day: u32) -> Option<i32> {
    Some(NaiveDate::from_ymd_opt(year as i32, month, day)?.to_epoch_days()).filter(|days| DAYS.contains(days))
}

#[inline]
fn leading_date(text: &str) -> Option<(i32, &str)> {
    let (year, rest) = leading_number(text, 4..5)?;
    let (month, rest) = leading_number(rest.strip_prefix('-')?, 1..3)?;
    let (day_of_month, rest) = leading_number(rest.strip_prefix('-')?, 1..3)?;
    Some((day(year, month, day_of_month)?, rest))
}

/// The number at the start of the text, if its count of digits is in the range, and what follows it.
#[inline]
pub fn leading_number(text: &str, digits: Range<usize>) -> Option<(u32, &str)> {
    let count = text.bytes().take_while(u8::is_ascii_digit).count();
    let value = || text.bytes().take(count).fold(0, |value, byte| value * 10 + u32::from(byte - b'0'));
    digits.contains(&count).then(|| (value(), &text[count..]))
}

#[derive(Debug, Clone, Copy, PartialEq, Eq)]
pub struct Instant {
    /// Since 1970, UTC.
    pub micros: i64,
    /// What the clock showed, whatever its zone.
    pub local_micros: i64,
    pub has_time: bool,
    pub has_zone: bool,
}

/// A date, then perhaps a time, then perhaps a zone. Without a zone it is UTC.
pub fn instant(text: &str) -> Option<Instant> {
    let (days, rest) = leading_date(text)?;
    instant_on(days, rest)
}

/// The instant on a day that is named by what followed the date.
pub fn instant_on(days: i32, after_date: &str) -> Option<Instant> {
    let midnight = i64::from(days) * MICROS_PER_DAY;
    if after_date.is_empty() {
        return Some(Instant { micros: midnight, local_micros: midnight, has_time: false, has_zone: false });
    }
    let after_date = after_date.strip_prefix(['T', 't', ' ', ','])?.trim_ascii_start();
    // JDBC writes a date with an offset, and no time between.
    let (time, zone) = if after_date.starts_with(['+', '-']) { (0, after_date) } else { leading_time(after_date)? };
    let local = midnight + time;
    let offset_seconds = match zone {
        "" | "Z" | "z" => 0,
        offset if offset.starts_with(['+', '-']) => seconds_east(offset)?,
        named => {
            let local = DateTime::from_timestamp_micros(local)?.naive_utc();
            let zone = named.parse::<Tz>().or_else(|_| named.to_uppercase().parse()).ok()?;
            zone.offset_from_local_datetime(&local).latest()?.fix().local_minus_utc()
        }
    };
    let micros = local - i64::from(offset_seconds) * 1_000_000;
    MICROS.contains(&micros).then_some(Instant {
        micros,
        local_micros: local,
        has_time: true,
        has_zone: !zone.is_empty(),
    })
}

/// Of an offset with its sign, such as `+2`, `-0530`, `+5:30` or `+00:53:28`.
fn seconds_east(offset: &str) -> Option<i32> {
    fn part(text: &str) -> Option<(u32, &str)> {
        text.strip_prefix(':').map_or(Some((0, text)), |digits| leading_number(digits, 1..3))
    }
    let (first, rest) = leading_number(&offset[1..], 1..5)?;
    let (hours, (minutes, rest)) =
        if rest.is_empty() && offset.len() > 3 { (first / 100, (first % 100, rest)) } else { (first, part(rest)?) };
    let (seconds, rest) = part(rest)?;
    let sign = if offset.starts_with('-') { -1 } else { 1 };
    let is_valid = rest.is_empty() && hours < 24 && minutes < 60 && seconds < 60;
    is_valid.then_some(sign * (hours * 3600 + minutes * 60 + seconds) as i32)
}

/// Microseconds since midnight, and what follows.
fn leading_time(text: &str) -> Option<(i64, &str)> {
    let (mut hour, rest) = leading_number(text, 1..3)?;
    let (minute, rest) = leading_number(rest.strip_prefix(':')?, 2..3)?;
    let (second, rest) = rest.strip_prefix(':').map_or(Some((0, rest)), |rest| leading_number(rest, 2..3))?;
    let fraction_end =
        rest.strip_prefix('.').map_or(0, |digits| 1 + digits.bytes().take_while(u8::is_ascii_digit).count());
    let micros = if fraction_end == 0 { 0 } else { decimal(&rest[..fraction_end], 6)? as i64 };
    let mut rest = rest[fraction_end..].trim_start();
    for (half, hours_before) in [("am", 0), ("pm", 12)] {
        if let Some((word, after)) = rest.split_at_checked(2)
            && word.eq_ignore_ascii_case(half)
            && !after.starts_with(char::is_alphabetic)
        {
            hour = (1..=12).contains(&hour).then_some(hour % 12 + hours_before)?;
            rest = after.trim_start();
        }
    }
    let time = i64::from(hour * 3600 + minute * 60 + second) * 1_000_000 + micros;
    (minute < 60 && second <= 60 && time <= MICROS_PER_DAY).then_some((time, rest))
}

/// A length of time, such as `30s` or `1h 30min`.
pub fn duration(text: &str) -> Option<Duration> {
    // The library panics on a sum of exactly 2^64 seconds, which so few digits cannot reach.
    let is_short = text.len() <= 64 && text.split(char::is_alphabetic).all(|number| number.trim().len() <= 11);
    is_short.then(|| humantime::parse_duration(text).ok())?
}

pub fn uuid(text: &str) -> Option<String> {
    uuid::Uuid::try_parse(text.trim_ascii()).ok().map(|uuid| uuid.to_string())
}

/// `\x` and hex digits, or else the text's own bytes.
fn bytes(text: &str) -> Option<Vec<u8>> {
    let Some(hex) = text.strip_prefix("\\x") else { return Some(text.into()) };
    let digit = |byte: &u8| char::from(*byte).to_digit(16);
    hex.as_bytes().chunks(2).map(|pair| Some((digit(&pair[0])? * 16 + digit(pair.get(1)?)?) as u8)).collect()
}

#[cfg(test)]
mod tests {
    use super::*;

    #[test]
    fn decimals_round_half_away_from_zero() {
        let cases =
            [("1.005", 101), ("-1.005", -101), ("1.004", 100), (".5", 50), ("7.", 700), ("12e-1", 120), ("1e-9", 0)];
        for (text, digits) in cases {
            assert_eq!(decimal(text, 2), Some(digits), "{text}");
        }
        for text in ["", "-", ".", "1.2.3", "1e", "1,5", "1e99", "NaN"] {
            assert_eq!(decimal(text, 2), None, "{text}");
        }
    }

    #[test]
    fn every_spelling_of_an_instant_is_the_same_instant() {
        let expected = instant("2024-03-25T13:30:00Z").unwrap().micros;
        assert_eq!(expected, 1_711_373_400_000_000);
        let spellings =
            ["13:30", "1:30 PM", "15:30:00+02", "08:00:00.000-05:30", "14:30:00 Europe/Paris", "13:30:00 UTC"];
        for time in spellings {
            assert_eq!(instant(&format!("2024-03-25 {time}")).map(|instant| instant.micros), Some(expected), "{time}");
        }
        for text in ["2023-02-29", "0000-01-01", "2024-03-25 25:00", "2024-03-25 13:30 nowhere", "9999-12-31 23:00-05"]
        {
            assert_eq!(instant(text), None, "{text}");
        }
    }
}
