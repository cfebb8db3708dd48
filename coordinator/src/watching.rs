//! Each coordinator watches the store: for a later claim, which ends it, and to know whether it is fit to lead.

use std::sync::atomic::{AtomicBool, Ordering};

use futures::future::join_all;
use quire_model::Result;
use quire_store::claims;
use tokio::time::{Instant, sleep, timeout};

use crate::{Coordinator, passing};

#[derive(Default)]
pub struct Sight {
    reaches_store: AtomicBool,
    stands_aside: AtomicBool,
}

impl Sight {
    pub fn reaches_store(&self) -> bool {
        self.reaches_store.load(Ordering::Relaxed)
    }

    pub fn stands_aside(&self) -> bool {
        self.stands_aside.load(Ordering::Relaxed)
    }
}

impl Coordinator {
    /// It returns only for a fault that will not pass.
    pub(crate) async fn watch_store(&self) -> Result<()> {
        let (context, mut reached) = (&self.context, Instant::now());
        if !context.is_shared {
            return Ok(());
        }
        loop {
            if let Some(cluster) = self.machine.read(|state| state.cluster().cloned()) {
                let checked = timeout(context.lease, claims::check_unfenced(context.objects.as_ref(), &cluster)).await;
                let answers = match checked {
                    Ok(checked) => checked.err().map(passing).transpose()?.is_none(),
                    Err(_) => false,
                };
                self.sight.reaches_store.store(answers, Ordering::Relaxed);
                if answers {
                    reached = Instant::now();
                }
                self.stand_aside(reached.elapsed() > 2 * context.lease && self.another_reaches_store().await);
            }
            sleep(context.lease / 2).await;
        }
    }

    async fn another_reaches_store(&self) -> bool {
        let voters = self.group().voters;
        let greetings = join_all(voters.keys().map(|name| self.greet_at(name))).await;
        greetings.iter().flatten().any(|greeting| greeting.reaches_store)
    }

    /// Without heartbeats, the others elect a leader. It still stands itself, since it may have the only whole log.
    fn stand_aside(&self, stands_aside: bool) {
        if !self.sight.stands_aside.swap(stands_aside, Ordering::Relaxed) && stands_aside {
            tracing::warn!("another coordinator reaches the object store and this one does not, so it will not lead");
        }
        self.raft.runtime_config().heartbeat(!stands_aside);
    }
}
