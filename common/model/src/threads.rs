//! Work that would hold up the threads which serve calls.

use std::sync::LazyLock;

use crate::Result;

/// Of those that this process may use.
pub static CORES: LazyLock<usize> = LazyLock::new(|| std::thread::available_parallelism().map_or(1, usize::from));

/// Runs it on a thread that may block. It runs to its end, even if the caller leaves.
pub async fn blocking<T: Send + 'static>(work: impl FnOnce() -> Result<T> + Send + 'static) -> Result<T> {
    tokio::task::spawn_blocking(work).await.map_err(std::io::Error::from)?
}
