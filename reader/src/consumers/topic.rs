//! Feeds a consumer from a topic's group.

use std::sync::Arc;
use std::sync::atomic::Ordering;
use std::time::Duration;

use futures::future::try_join_all;
use quire_connectors::kafka::Health;
use quire_connectors::{Mapped, Mapping};
use quire_model::Result;
use quire_model::streams::Message;
use quire_model::threads::{CORES, blocking};
use quire_query::write::{Basis, fetch, last_offset};
use tokio::time::sleep;

use super::run::Definer;

/// An idle consumer looks for a commit after each pause, which doubles from the first to the second.
const PAUSES: [Duration; 2] = [Duration::from_millis(2), Duration::from_millis(100)];
/// It looks at its group after this many even with no commit, since a lease may have lapsed.
const PAUSES_AT_MOST: usize = 10;
/// A batch of fewer bytes is mapped where it is, which is quicker than waking a thread.
const SHARED_FROM_BYTES: usize = 128 << 10;

pub(super) struct TopicFeed {
    mapping: Arc<Mapping>,
    /// Grows for as long as no message comes.
    pause: Duration,
    health: Arc<Health>,
}

impl TopicFeed {
    pub fn new(mapping: Arc<Mapping>, health: Arc<Health>) -> Self {
        Self { mapping, pause: Duration::ZERO, health }
    }

    /// `None` if there was nothing to read, and it is time to look again.
    pub async fn next(&mut self, definer: &Definer<'_>, limit: usize) -> Result<Option<(Vec<Arc<Mapped>>, Basis)>> {
        let scope = definer.scope().await?;
        let (messages, basis) = fetch(&scope, definer.consumer, limit, definer.batch_bytes()).await?;
        let end = last_offset(&scope, definer.consumer)? + 1;
        self.health
            .lag
            .store(messages.first().map_or(0, |first| end.saturating_sub(first.offset as u64)), Ordering::Relaxed);
        if !messages.is_empty() {
            self.pause = Duration::ZERO;
            return Ok(Some((self.map(messages, definer.consumer.stored.parallelism).await?, basis)));
        }
        let (branch, head) = scope.branch().map(|branch| (branch.id, branch.snapshot.head))?;
        drop(scope);
        for _ in 0..PAUSES_AT_MOST {
            self.pause = (2 * self.pause).clamp(PAUSES[0], PAUSES[1]);
            sleep(self.pause).await;
            if definer.reader.branches.snapshot(branch).await?.head != head {
                break;
            }
        }
        Ok(None)
    }

    /// In pieces, side by side.
    async fn map(&self, messages: Vec<Message>, parallelism: u32) -> Result<Vec<Arc<Mapped>>> {
        if messages.iter().map(Message::memory_bytes).sum::<usize>() < SHARED_FROM_BYTES {
            return Ok(vec![self.mapping.read(messages)?.into()]);
        }
        let piece = |messages: &[Message]| {
            let (mapping, messages) = (self.mapping.clone(), messages.to_vec());
            blocking(move || mapping.read(messages).map(Arc::new))
        };
        try_join_all(messages.chunks(messages.len().div_ceil(CORES.min(parallelism as usize))).map(piece)).await
    }
}
