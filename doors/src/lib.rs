//! The wire protocols. A door only translates: it finds the caller, calls the reader, and encodes what comes back.

mod callers;
pub mod flight;
pub mod formats;
mod grpc;
pub mod http;
pub mod mcp;
pub mod parameters;
mod port;
pub mod postgres;
mod status;
mod stay;
mod tls;

pub use port::Port;
pub use tls::Tls;
