//! Finds identifiers and known names in text. Each answer depends on the text alone.

mod identifiers;
mod names;

pub use identifiers::Kind;
pub use names::Names;
