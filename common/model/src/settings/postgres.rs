//! PostgreSQL's own settings, which its clients read and set. Each states a fact, or tunes something that Quire lacks.

use crate::convert::text;
use crate::names::shown;
use crate::{Result, refuse};

pub const SERVER_VERSION: &str = concat!("17.0 (Quire ", env!("CARGO_PKG_VERSION"), ")");

#[derive(Clone, Copy)]
enum Takes {
    Nothing,
    /// Lists of these words, which all mean what it is already.
    Only(&'static [&'static str]),
    /// A value of this description, which passes this test. It is kept, and changes nothing.
    Kept(&'static str, fn(&str) -> bool),
}

pub struct Setting {
    pub name: &'static str,
    pub default: &'static str,
    takes: Takes,
}

const fn setting(name: &'static str, default: &'static str, takes: Takes) -> Setting {
    Setting { name, default, takes }
}

use Takes::{Kept, Nothing, Only};

const TEXT: Takes = Kept("a text", |_| true);
const SWITCH: Takes = Kept("on or off", |value| text::boolean(value).is_some());
const NUMBER: Takes = Kept("a number", |value| is_amount(value.strip_prefix('-').unwrap_or(value), &[]));
const SIZE: Takes = Kept("a size such as '64MB'", |value| is_amount(value, &["B", "kB", "MB", "GB", "TB"]));
const DURATION: Takes = Kept("a duration such as '30s'", |value| {
    is_amount(value, &["us", "ms", "s", "min", "h", "d"]) || text::duration(value).is_some()
});
const SCAN_ORDER: Takes =
    Kept("off, strict_order or relaxed_order", |value| is_among(value, &["off", "strict_order", "relaxed_order"]));
const MESSAGE_LEVEL: Takes = Kept("a level such as notice", |value| {
    is_among(value, &["debug", "debug1", "debug2", "debug3", "debug4", "debug5"])
        || is_among(value, &["log", "info", "notice", "warning", "error", "fatal", "panic"])
});

fn is_among(value: &str, words: &[&str]) -> bool {
    words.iter().any(|word| word.eq_ignore_ascii_case(value))
}

/// A number with no sign, and perhaps one of the units.
fn is_amount(value: &str, units: &[&str]) -> bool {
    let value = value.trim();
    let (number, unit) = value.split_at(value.find(|c: char| !c.is_ascii_digit() && c != '.').unwrap_or(value.len()));
    number.parse::<f64>().is_ok() && (unit.is_empty() || is_among(unit.trim_start(), units))
}

pub const SETTINGS: [Setting; 33] = [
    setting("server_version", SERVER_VERSION, Nothing),
    setting("server_version_num", "170000", Nothing),
    setting("server_encoding", "UTF8", Nothing),
    setting("integer_datetimes", "on", Nothing),
    setting("in_hot_standby", "off", Nothing),
    setting("max_identifier_length", "255", Nothing),
    setting("max_index_keys", "32", Nothing),
    setting("client_encoding", "UTF8", Only(&["utf8", "unicode", "sqlascii"])),
    setting("DateStyle", "ISO, MDY", Only(&["iso", "mdy", "dmy", "ymd"])),
    setting("IntervalStyle", "postgres", Only(&["postgres"])),
    setting("TimeZone", "UTC", Only(&["utc", "etcutc", "gmt", "etcgmt", "z", "0", "0000"])),
    setting("standard_conforming_strings", "on", Only(&["on", "true"])),
    setting("bytea_output", "hex", Only(&["hex"])),
    setting("search_path", "public", Only(&["public", "pgcatalog", "user", ""])),
    setting("row_security", "on", Only(&["on", "true"])),
    setting("application_name", "", TEXT),
    setting("client_min_messages", "notice", MESSAGE_LEVEL),
    setting("default_table_access_method", "heap", TEXT),
    setting("default_transaction_deferrable", "off", SWITCH),
    setting("extra_float_digits", "1", NUMBER),
    setting("jit", "off", SWITCH),
    setting("lock_timeout", "0", DURATION),
    setting("work_mem", "4MB", SIZE),
    setting("maintenance_work_mem", "64MB", SIZE),
    setting("max_parallel_maintenance_workers", "2", NUMBER),
    setting("max_parallel_workers_per_gather", "2", NUMBER),
    setting("enable_seqscan", "on", SWITCH),
    setting("enable_indexscan", "on", SWITCH),
    setting("hnsw.iterative_scan", "strict_order", SCAN_ORDER),
    setting("hnsw.max_scan_tuples", "20000", NUMBER),
    setting("hnsw.scan_mem_multiplier", "1", NUMBER),
    setting("ivfflat.probes", "1", NUMBER),
    setting("ivfflat.iterative_scan", "off", SCAN_ORDER),
];

impl Setting {
    pub fn named(name: &str) -> Option<&'static Self> {
        SETTINGS.iter().find(|setting| setting.name.eq_ignore_ascii_case(name))
    }

    /// Refuses a value that Quire would not honour. Returns whether the value is one to keep.
    pub(super) fn keeps(&self, value: &str) -> Result<bool> {
        let bare = |word: &str| word.replace(|c: char| !c.is_ascii_alphanumeric(), "").to_lowercase();
        match self.takes {
            Nothing => refuse!(FixedSetting, "setting {} cannot be changed", self.name),
            Only(words) if value.split(',').all(|word| words.contains(&bare(word).as_str())) => Ok(false),
            Only(_) => refuse!(NotSupported, "{} is always {}, not {}", self.name, self.default, shown(value)),
            Kept(_, fits) if fits(value) => Ok(true),
            Kept(wanted, _) => refuse!(BadParameter, "{} is {wanted}, not {}", self.name, shown(value)),
        }
    }
}
