//! Names, and how users' text is quoted in SQL and in messages.

use crate::{Result, limits, refuse};

/// Refuses a name that cannot be defined.
pub fn check(name: &str) -> Result<()> {
    if name.len() > limits::NAME_BYTES {
        refuse!(NameTooLong, "the name {} is longer than {} bytes", shown(name), limits::NAME_BYTES);
    }
    if name.is_empty() || name.contains(char::is_control) {
        refuse!(BadName, "the name {} is empty or holds a control character", shown(name));
    }
    Ok(())
}

/// The name as an SQL identifier.
pub fn quoted(name: &str) -> String {
    format!("\"{}\"", name.replace('"', "\"\""))
}

/// The text with its control characters spelt out, so that it stays text on a terminal or in a log.
pub fn printable(text: &str) -> String {
    let mut out = String::with_capacity(text.len());
    for c in text.chars() {
        if c.is_control() { out.extend(c.escape_default()) } else { out.push(c) }
    }
    out
}

/// A name or value for a message: in quotes, printable, and cut if it is long.
pub fn shown(text: &str) -> String {
    let kept = &text[..text.floor_char_boundary(120)];
    format!("\"{}{}\"", printable(kept), if kept.len() < text.len() { "…" } else { "" })
}

/// `; did you mean "x"?` for the nearest of `known`, or nothing if none is near.
pub fn suggestion(wanted: &str, known: impl IntoIterator<Item = impl AsRef<str>>) -> String {
    if wanted.len() > limits::NAME_BYTES {
        return String::new();
    }
    let wanted = wanted.to_lowercase();
    let tolerance = wanted.chars().count().div_ceil(3).min(wanted.chars().count().saturating_sub(1));
    let distances = known.into_iter().map(|name| (strsim::osa_distance(&wanted, &name.as_ref().to_lowercase()), name));
    match distances.filter(|(distance, _)| *distance <= tolerance).min_by_key(|(distance, _)| *distance) {
        Some((_, name)) => format!("; did you mean {}?", shown(name.as_ref())),
        None => String::new(),
    }
}

#[cfg(test)]
mod tests {
    use super::*;

    #[test]
    fn only_a_near_name_is_suggested() {
        assert_eq!(suggestion("ordres", ["order_lines", "orders"]), "; did you mean \"orders\"?");
        assert_eq!(suggestion("zebra", ["orders"]), "");
        assert_eq!(suggestion("x", ["y"]), "");
    }

    #[test]
    fn shown_text_is_short_and_has_no_control_characters() {
        assert_eq!(shown("a\u{1b}[2J\n"), r#""a\u{1b}[2J\n""#);
        assert_eq!(shown(&"é".repeat(500)), format!("\"{}…\"", "é".repeat(60)));
    }
}
