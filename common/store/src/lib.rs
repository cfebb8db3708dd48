//! What is stored and how it is read: the WAL, segments, closures and manifests, and snapshots over them.
//!
//! Outside this crate, rows can be reached only through [`Allowed`].

mod allowed;
mod bitmaps;
mod branch_copy;
mod catalog_copy;
mod closing;
mod closures;
pub mod disk;
mod draft;
mod files;
mod flush;
mod key_cursor;
pub mod layout;
pub mod objects;
mod overlap;
mod part;
mod rows;
mod segment;
mod segment_writer;
mod shared_keys;
mod snapshot;
pub mod wal;

pub use allowed::{Allowed, TableReader};
pub use branch_copy::BranchCopy;
pub use catalog_copy::CatalogCopy;
pub use closing::Closing;
pub use closures::give_own_rows_ids;
pub use draft::{Draft, Written};
pub use files::{Files, Staging};
pub use flush::{flush, read_manifest};
pub use overlap::{OnOverlap, Unique, check_unique, key_text};
pub use part::{Part, check_rows};
pub use rows::{Batches, period_columns, periods_of, stored_batch};
pub use segment::{Footer, GroupStatistics};
pub use segment_writer::Sizes;
pub use snapshot::{Snapshot, TableSnapshot};
