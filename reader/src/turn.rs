//! Holds a turn on some tables: renews it while the statement runs, and ends it when dropped.

use std::sync::Arc;
use std::time::Duration;

use quire_model::Result;
use quire_proto::{TakeTurnRequest, Turn, Writer};
use tokio::task::AbortHandle;
use tokio_util::sync::{CancellationToken, DropGuard};

pub(crate) struct HeldTurn {
    pub turn: Turn,
    keeping: AbortHandle,
    ends: DropGuard,
}

impl HeldTurn {
    pub async fn take(writer: &Arc<dyn Writer>, request: TakeTurnRequest) -> Result<Self> {
        let (turn, writer, ended) = (writer.take_turn(request).await?, writer.clone(), CancellationToken::new());
        let ends = ended.clone().drop_guard();
        let keeping = tokio::spawn(async move {
            let wait = || ended.run_until_cancelled(tokio::time::sleep(Duration::from_millis(turn.lease_ms / 4)));
            while wait().await.is_some() {
                if writer.renew_turn(turn).await.is_err() {
                    return;
                }
            }
            // If this is lost, the turn lapses.
            let _ = writer.end_turn(turn).await;
        });
        Ok(Self { turn, keeping: keeping.abort_handle(), ends })
    }

    pub fn let_lapse(self) {
        self.ends.disarm();
        self.keeping.abort();
    }
}
