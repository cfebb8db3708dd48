//! Every message that Quire stores or sends between roles, and the services at which the roles meet.
//!
//! Field numbers are part of the stored formats: add new ones, and never reuse an old one.

#![allow(clippy::large_enum_variant)]

mod remote;
mod roster;

use bytes::Bytes;
pub use remote::{Remote, Transport, unknown};
use remote::{decoded, encoded};

include!(concat!(env!("OUT_DIR"), "/quire.rs"));

/// The gRPC door's service.
pub mod v1 {
    include!(concat!(env!("OUT_DIR"), "/quire.v1.rs"));

    pub const DESCRIPTORS: &[u8] = include_bytes!(concat!(env!("OUT_DIR"), "/quire.v1.bin"));
}
