//! Every message that Quire stores or sends between roles, and the services at which the roles meet.
//!
//! Field numbers are part of the stored formats: add new ones, and never reuse an old one.

#![allow(clippy::large_enum_variant)]

include!(concat!(env!("OUT_DIR"), "/quire.rs"));
