//! Numbers as people write them: with a decimal point or comma, and perhaps in groups of three.

use std::borrow::Cow;
use std::str::FromStr;

#[derive(Debug, Clone, Copy, PartialEq, Eq)]
pub enum DecimalMark {
    Point,
    Comma,
}

impl FromStr for DecimalMark {
    type Err = &'static str;

    fn from_str(word: &str) -> Result<Self, Self::Err> {
        match word {
            "point" | "." => Ok(Self::Point),
            "comma" | "," => Ok(Self::Comma),
            _ => Err("expected point or comma"),
        }
    }
}

fn is_digits(text: &str) -> bool {
    text.bytes().all(|byte| byte.is_ascii_digit())
}

/// The number with a point and no groups, if the text is one when read with this mark.
pub(crate) fn plain(text: &str, mark: DecimalMark) -> Option<Cow<'_, str>> {
    let (own, other) = if mark == DecimalMark::Point { ('.', ',') } else { (',', '.') };
    let unsigned = text.strip_prefix(['-', '+', '−']).unwrap_or(text);
    let (digits, exponent) = unsigned.split_at(unsigned.find(['e', 'E']).unwrap_or(unsigned.len()));
    let (whole, fraction) = digits.split_once(own).unwrap_or((digits, ""));
    let has_digits = !(whole.is_empty() && fraction.is_empty());
    if !has_digits || !is_digits(fraction) || !(exponent.is_empty() || exponent[1..].parse::<i16>().is_ok()) {
        return None;
    }
    if is_digits(whole) && !text.contains([',', '−']) {
        return Some(text.into());
    }
    let separator = whole.chars().find(|c| !c.is_ascii_digit());
    let mut groups = whole.split(separator.unwrap_or(other));
    let is_grouped = separator
        .is_some_and(|separator| [other, ' ', '\u{a0}', '\u{202f}', '\'', '’'].contains(&separator))
        && groups.next().is_some_and(|first| (1..=3).contains(&first.len()) && !first.starts_with('0'))
        && groups.all(|group| group.len() == 3 && is_digits(group));
    let sign = if text.starts_with(['-', '−']) { "-" } else { "" };
    let (whole, point): (String, _) =
        (whole.chars().filter(char::is_ascii_digit).collect(), if fraction.is_empty() { "" } else { "." });
    (separator.is_none() || is_grouped).then(|| format!("{sign}{whole}{point}{fraction}{exponent}").into())
}

/// `3.0` as `3`: programs write whole numbers that way in a column that also has gaps.
pub(crate) fn without_zero_fraction(plain: Cow<'_, str>) -> Cow<'_, str> {
    match plain.split_once('.') {
        Some((whole, fraction)) if fraction.bytes().all(|byte| byte == b'0') => whole.to_owned().into(),
        _ => plain,
    }
}

#[cfg(test)]
mod tests {
    use super::*;

    #[test]
    fn a_number_reads_by_its_mark_or_not_at_all() {
        let cases = [
            ("1,5", None, Some("1.5")),
            ("1.5", Some("1.5"), None),
            ("1,234", Some("1234"), Some("1.234")),
            ("0,234", None, Some("0.234")),
            ("−1 234,50", None, Some("-1234.50")),
            ("1,234,567.8e3", Some("1234567.8e3"), None),
            ("12,34,567", None, None),
            ("1e", None, None),
            ("-", None, None),
        ];
        for (text, point, comma) in cases {
            assert_eq!(
                (plain(text, DecimalMark::Point).as_deref(), plain(text, DecimalMark::Comma).as_deref()),
                (point, comma),
                "{text}"
            );
        }
    }
}
