//! The `quire` program: its configuration, the wiring of a node's roles, and its client commands.

pub mod arguments;
pub mod client;
mod clock;
pub mod cluster;
pub mod demo;
pub mod load;
pub mod mcp;
pub mod node;
pub mod parts;
mod print;
pub mod serve;
mod shell;
pub mod sql;
