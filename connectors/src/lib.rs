//! Reads files as people save them, and Kafka's messages, and gives Arrow batches for the table that they go into.
//!
//! Nothing is guessed silently: a value that could be read two ways is refused, with its line and the flag that
//! settles it.

mod cells;
mod columns;
mod csv;
mod dates;
mod feed;
mod header;
mod json;
pub mod kafka;
mod load;
mod mapping;
mod numbers;
mod source;
mod survey;

use std::sync::Arc;

pub use columns::Target;
pub use dates::DateFormat;
pub use encoding_rs::Encoding;
pub use load::Load;
pub use mapping::{Mapped, Mapping};
pub use numbers::DecimalMark;
use quire_model::Progress;
pub use source::GZIP_MAGIC;

/// What the user has said about the files. Whatever is `None` is worked out from them.
#[derive(Clone, Default)]
pub struct Options {
    /// Text that means NULL, as an empty cell does.
    pub null: Option<String>,
    pub delimiter: Option<u8>,
    pub encoding: Option<&'static Encoding>,
    pub date_format: Option<DateFormat>,
    pub decimal_mark: Option<DecimalMark>,
    pub progress: Option<Arc<dyn Progress>>,
}

pub fn delimiter_named(text: &str) -> Result<u8, &'static str> {
    match text.as_bytes() {
        b"tab" | b"\\t" => Ok(b'\t'),
        [one] if !b"\"\r\n".contains(one) => Ok(*one),
        _ => Err("expected one ASCII character other than a quote, or `tab`"),
    }
}

pub fn encoding_named(name: &str) -> Result<&'static Encoding, &'static str> {
    let known = |name: &str| Encoding::for_label_no_replacement(name.as_bytes());
    known(name)
        .or_else(|| known(&name.replace(['-', '_'], "")))
        .ok_or("expected a name such as windows-1252, latin1 or utf-16le")
}
