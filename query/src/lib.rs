//! Quire's language: its statements, and their plans on DataFusion.
//!
//! Nothing here commits or defines. A query becomes a stream, a write becomes a write set, and a definition becomes
//! a change of the catalog; the reader sends them on.

pub mod define;
mod engine;
mod errors;
mod info;
mod output;
mod plan;
mod reads;
mod scan;
mod scope;
pub mod syntax;
mod system;
mod when;
pub mod write;

pub use datafusion::execution::memory_pool::MemoryReservation as Reservation;
pub use engine::Engine;
pub use info::{KIND_KEY, info, table_schema};
pub use output::Rows;
pub use plan::{describe, explain, query};
pub use reads::{Reads, merge_footprint};
pub use scope::{Branch, Scope};
pub use system::SYSTEM_TABLES;
pub use when::settled;
