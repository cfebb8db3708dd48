//! What every role agrees on: names, types, definitions, settings and errors. Nothing here does I/O.

pub mod access;
pub mod catalog;
pub mod convert;
pub mod derived;
pub mod envelope;
mod error;
mod ids;
pub mod internal;
pub mod ipc;
pub mod limits;
pub mod memory;
pub mod names;
pub mod password;
pub mod principals;
pub mod rules;
pub mod sealing;
pub mod settings;
pub mod streams;
mod system_field;
mod table;
pub mod threads;
mod time;
mod types;
pub mod wire_type;

pub use error::{Code, Error, Result};
pub use ids::{BranchId, CommitId, Epoch, FieldId, TableId, VersionId};
pub use system_field::SystemField;
pub use table::{Field, Table};
pub use time::{Clock, Moment, Period, SystemClock, Timestamp, Window};
pub use types::Type;

/// Hears how far a pass over some files has come, in their stored bytes.
pub trait Progress: Send + Sync {
    fn start(&self, pass: &'static str, bytes: u64);
    fn advance(&self, bytes: u64);
}
