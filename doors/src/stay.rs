//! How long a socket of HTTP or gRPC may stay open. After a login it has no limit, and until then it must keep calling.
//!
//! The server has no such limit before it knows the protocol, and none for HTTP/2.

use std::sync::Arc;
use std::sync::atomic::{AtomicBool, Ordering};
use std::time::Duration;

use parking_lot::Mutex;
use tokio::time::{Instant, sleep, sleep_until, timeout};
use tokio_util::sync::CancellationToken;

use crate::port::LOGIN_TIMEOUT;

/// From the start of one call to that of the next. It is no usual period of a probe, which would race with the close.
const IDLE_TIMEOUT: Duration = Duration::from_secs(45);
/// Once the node stops, for a first call that is on its way.
const LAST_CALL_TIMEOUT: Duration = Duration::from_secs(1);

#[derive(Default)]
pub(crate) struct Stay {
    has_logged_in: AtomicBool,
    /// When all the headers of the latest call had come.
    last_call: Mutex<Option<Instant>>,
    /// Each further owner is a `Hold`.
    holds: Arc<()>,
}

/// Keeps a socket open until it is dropped.
pub(crate) struct Hold {
    _share: Arc<()>,
}

impl Stay {
    pub fn note_call(&self) {
        if !self.has_logged_in() {
            *self.last_call.lock() = Some(Instant::now());
        }
    }

    pub fn note_login(&self) {
        self.has_logged_in.store(true, Ordering::Relaxed);
    }

    pub fn has_logged_in(&self) -> bool {
        self.has_logged_in.load(Ordering::Relaxed)
    }

    pub fn hold(&self) -> Hold {
        Hold { _share: self.holds.clone() }
    }

    /// Returns when the socket is to be closed, unless it has logged in.
    pub async fn lapse(self: Arc<Self>, stop: CancellationToken) {
        let stopped = async move {
            stop.cancelled().await;
            sleep(LAST_CALL_TIMEOUT).await;
        };
        let _ = timeout(LOGIN_TIMEOUT, stopped).await;
        while let Some(later) = self.reprieve() {
            sleep_until(later).await;
        }
    }

    /// When to ask again, if the socket may stay for now.
    fn reprieve(&self) -> Option<Instant> {
        let now = Instant::now();
        let last_use = if Arc::strong_count(&self.holds) > 1 { Some(now) } else { *self.last_call.lock() };
        last_use.map(|used| used + IDLE_TIMEOUT).filter(|end| *end > now)
    }
}
