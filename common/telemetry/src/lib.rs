//! Traces and metrics. Neither takes text that a caller has chosen, so they hold no value and no secret.

mod export;
pub mod metrics;
mod trace;

pub use export::Export;
pub use trace::{TRACEPARENT, Trace};
