//! What is stored and how it is read: the WAL, segments, closures and manifests, and snapshots over them.
//!
//! Outside this crate, rows can be reached only through [`Allowed`].

mod allowed;
pub mod audit;
mod bitmaps;
mod branches;
mod catalog_copy;
mod changes;
mod closing;
mod closure_file;
mod closures;
mod commit_log;
mod compaction;
pub mod disk;
mod draft;
mod files;
mod flush;
mod fragments;
mod interleave;
mod key_cursor;
pub mod layout;
pub mod manifest;
pub mod objects;
mod overlap;
mod part;
mod part_rows;
mod permit;
mod pins;
mod rows;
mod segment;
mod segment_writer;
mod shared_keys;
mod snapshot;
mod timeline;
mod values;
mod versions;
pub mod wal;

pub use allowed::{Allowed, TableReader};
pub use branches::Branches;
pub use catalog_copy::CatalogCopy;
pub use closing::Closing;
pub use closures::give_ids;
pub use compaction::{Compaction, Standing};
pub use draft::{Draft, Written};
pub use files::{Files, Staging};
pub use flush::flush;
pub use overlap::{OnOverlap, Unique, check_unique, key_text};
pub use part::{Part, check_rows};
pub use permit::{Condition, Judge, Permit};
pub use pins::Pins;
pub use rows::{Batches, period_columns, periods_of, stored_batch};
pub use segment::{Footer, GroupStatistics};
pub use segment_writer::Sizes;
pub use snapshot::{Snapshot, TableSnapshot};
