//! Tracks which catalog version each node has applied.

use std::collections::HashMap;
use std::time::Duration;

use tokio::sync::watch;
use tokio::time::{Instant, timeout};

/// A node that has been silent for this long is not waited for.
const LEASE: Duration = Duration::from_secs(5);

#[derive(Default)]
pub struct Followers(watch::Sender<HashMap<String, (u64, Instant)>>);

impl Followers {
    pub fn heard(&self, node: String, applied: u64) {
        self.0.send_modify(|nodes| nodes.extend([(node, (applied, Instant::now()))]));
    }

    /// Waits until every live node has applied the version, or for one lease.
    pub async fn reach(&self, version: u64) {
        let mut nodes = self.0.subscribe();
        let reached = nodes
            .wait_for(|nodes| nodes.values().all(|(applied, heard)| *applied >= version || heard.elapsed() > LEASE));
        if timeout(LEASE, reached).await.is_err() {
            tracing::warn!(version, "a node has not applied a definition");
        }
    }
}
