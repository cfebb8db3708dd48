//! Turns: a statement that keeps losing conflicts gets its tables to itself, under a short lease.
//!
//! Turns and commits queue fairly on one lock a table, always taken in the order of the tables' ids.

use std::collections::HashMap;
use std::sync::Arc;
use std::time::Duration;

use parking_lot::Mutex;
use quire_model::{Epoch, Result, error};
use tokio::sync::{OwnedRwLockReadGuard, RwLock, mpsc};

pub struct Turns {
    lease: Duration,
    state: Arc<Mutex<State>>,
}

#[derive(Default)]
struct State {
    tables: HashMap<u64, Arc<RwLock<()>>>,
    /// The turn lasts for as long as something is sent on its channel within each lease.
    held: HashMap<u64, (Vec<u64>, mpsc::Sender<()>)>,
    last_id: u64,
}

/// Held by a commit until it is visible.
pub type Pass = Vec<OwnedRwLockReadGuard<()>>;

impl Turns {
    /// No two epochs give the same id.
    pub fn new(lease: Duration, epoch: Epoch) -> Self {
        Self { lease, state: Arc::new(State { last_id: epoch.0 << 36, ..State::default() }.into()) }
    }

    fn locks(&self, mut tables: Vec<u64>) -> Vec<Arc<RwLock<()>>> {
        tables.sort_unstable();
        tables.dedup();
        let mut state = self.state.lock();
        tables.into_iter().map(|table| state.tables.entry(table).or_default().clone()).collect()
    }

    /// Waits until nobody else has a turn on the tables.
    pub async fn pass(&self, tables: Vec<u64>, turn: Option<u64>) -> Result<Pass> {
        let mut pass = Vec::new();
        if let Some(turn) = turn {
            let covers = self
                .state
                .lock()
                .held
                .get(&turn)
                .is_some_and(|(held, _)| tables.iter().all(|table| held.contains(table)));
            return covers.then_some(pass).ok_or_else(|| error!(Conflict, "the statement's turn has lapsed"));
        }
        for lock in self.locks(tables) {
            pass.push(lock.read_owned().await);
        }
        Ok(pass)
    }

    /// `on_lapse` runs before anyone else has the tables.
    pub async fn take(&self, tables: Vec<u64>, on_lapse: impl FnOnce() + Send + 'static) -> u64 {
        let mut guards = Vec::new();
        for lock in self.locks(tables.clone()) {
            guards.push(lock.write_owned().await);
        }
        let (renewal, mut renewals) = mpsc::channel(1);
        let mut state = self.state.lock();
        state.last_id += 1;
        let (id, lease, shared) = (state.last_id, self.lease, self.state.clone());
        state.held.insert(id, (tables, renewal));
        tokio::spawn(async move {
            while let Ok(Some(())) = tokio::time::timeout(lease, renewals.recv()).await {}
            if shared.lock().held.remove(&id).is_some() {
                on_lapse();
            }
            drop(guards);
        });
        id
    }

    pub fn renew(&self, turn: u64) -> Result<()> {
        let renewed = self.state.lock().held.get(&turn).map(|(_, renewal)| renewal.try_send(()));
        renewed.map(drop).ok_or_else(|| error!(Conflict, "the statement's turn has lapsed"))
    }

    pub fn end(&self, turn: u64) {
        self.state.lock().held.remove(&turn);
    }
}

#[cfg(test)]
mod tests {
    use super::*;

    #[tokio::test]
    async fn a_turn_holds_back_only_its_own_table_and_lapses_when_abandoned() {
        let turns = Turns::new(Duration::from_millis(20), Epoch(1));
        let ended = turns.take(vec![1], || unreachable!()).await;
        turns.end(ended);
        let (lapse, mut lapsed) = tokio::sync::oneshot::channel();
        let turn = turns.take(vec![1], || lapse.send(()).unwrap()).await;
        turns.pass(vec![2], None).await.unwrap();
        turns.pass(vec![1], Some(turn)).await.unwrap();
        turns.pass(vec![1], None).await.unwrap();
        lapsed.try_recv().unwrap();
        assert!(turns.renew(turn).is_err() && turns.pass(vec![1], Some(turn)).await.is_err());
    }
}
