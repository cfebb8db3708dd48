//! Side files: how each is built and searched. Bytes go in and out; nothing here does I/O.

pub mod key_index;
mod keys;
pub mod value_index;

pub use keys::Keys;
