//! Feeds a consumer from a topic's group.

use std::time::Duration;

use quire_model::Result;
use quire_model::streams::Message;
use quire_query::write::{Basis, fetch};
use tokio::time::sleep;

use super::run::Definer;

/// An idle consumer looks for a commit after each pause, which doubles from the first to the second.
const PAUSES: [Duration; 2] = [Duration::from_millis(2), Duration::from_millis(100)];
/// It looks at its group after this many even with no commit, since a lease may have lapsed.
const PAUSES_AT_MOST: usize = 10;

#[derive(Default)]
pub(super) struct TopicFeed {
    /// Grows for as long as no message comes.
    pause: Duration,
}

impl TopicFeed {
    /// `None` if there was nothing to read, and it is time to look again.
    pub async fn next(&mut self, definer: &Definer<'_>, limit: usize) -> Result<Option<(Vec<Message>, Basis)>> {
        let scope = definer.scope().await?;
        let (messages, basis) = fetch(&scope, definer.consumer, limit, definer.batch_bytes()).await?;
        if !messages.is_empty() {
            self.pause = Duration::ZERO;
            return Ok(Some((messages, basis)));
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
}
