//! Side files: how each is built and searched. Bytes go in and out; nothing here does I/O.

mod best;
pub mod graph;
pub mod key_index;
mod keys;
pub mod text;
pub mod value_index;
pub mod vector;

pub use best::{Best, Hit};
pub use keys::{Keys, compare_keys};
