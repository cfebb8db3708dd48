//! The wire protocols. A door only translates: it finds the caller, calls the reader, and encodes what comes back.

pub mod flight;
pub mod health;
mod port;

pub use port::{Port, Tls};
