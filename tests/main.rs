//! Whole nodes in this process, on a simulated machine. `clients/` holds the tests of the built binary.

mod concurrency;
mod faults;
mod history;
mod indexer;
mod machine;
mod model;
mod node;
mod scripts;
mod transactions;
mod writer;
