//! PostgreSQL's own settings, which its clients read and set. Each states a fact, or tunes something that Quire lacks.

use crate::names::shown;
use crate::{Result, refuse};

pub const SERVER_VERSION: &str = concat!("17.0 (Quire ", env!("CARGO_PKG_VERSION"), ")");

#[derive(Clone, Copy)]
enum Takes {
    Nothing,
    /// Lists of these words, which all mean what it is already.
    Only(&'static [&'static str]),
    /// The value is kept, and changes nothing.
    Anything,
}

pub struct Setting {
    pub name: &'static str,
    pub default: &'static str,
    takes: Takes,
}

const fn setting(name: &'static str, default: &'static str, takes: Takes) -> Setting {
    Setting { name, default, takes }
}

use Takes::{Anything, Nothing, Only};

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
    setting("application_name", "", Anything),
    setting("client_min_messages", "notice", Anything),
    setting("default_table_access_method", "heap", Anything),
    setting("default_transaction_deferrable", "off", Anything),
    setting("extra_float_digits", "1", Anything),
    setting("jit", "off", Anything),
    setting("lock_timeout", "0", Anything),
    setting("work_mem", "4MB", Anything),
    setting("maintenance_work_mem", "64MB", Anything),
    setting("max_parallel_maintenance_workers", "2", Anything),
    setting("max_parallel_workers_per_gather", "2", Anything),
    setting("enable_seqscan", "on", Anything),
    setting("enable_indexscan", "on", Anything),
    setting("hnsw.iterative_scan", "strict_order", Anything),
    setting("hnsw.max_scan_tuples", "20000", Anything),
    setting("hnsw.scan_mem_multiplier", "1", Anything),
    setting("ivfflat.probes", "1", Anything),
    setting("ivfflat.iterative_scan", "off", Anything),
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
            Anything => Ok(true),
        }
    }
}
