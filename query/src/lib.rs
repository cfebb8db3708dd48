//! Quire's language: its statements, and their plans on DataFusion.
//!
//! Nothing here commits or defines. A query becomes a stream, a write becomes a write set, and a definition becomes
//! a change of the catalog; the reader sends them on.

pub mod define;
mod engine;
mod errors;
mod govern;
mod info;
mod notes;
mod output;
mod plan;
mod reads;
mod scan;
mod scope;
mod search;
pub mod syntax;
mod system;
mod when;
pub mod write;

pub use datafusion::execution::memory_pool::MemoryReservation as Reservation;
pub use engine::{Engine, Governance};
pub use info::{KIND_KEY, Listed, info, listing};
pub use notes::Notes;
pub use output::Rows;
pub use plan::{describe, explain, query};
pub use reads::{Reads, merge_footprint};
pub use scope::{Branch, Scope};
pub use when::settled;
