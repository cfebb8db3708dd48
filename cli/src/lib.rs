//! The `quire` program: its configuration, the wiring of a node's roles, and its client commands.

pub mod arguments;
pub mod client;
pub mod demo;
pub mod load;
pub mod node;
mod print;
pub mod serve;
mod shell;
pub mod sql;
