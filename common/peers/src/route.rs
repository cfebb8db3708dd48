//! The one loop that repeats a request, and that knows whether it may have had an effect.

use std::time::Duration;

use quire_model::{Code, Error, Result, error};
use quire_proto::Refusal;
use quire_store::View;
use tokio::time::{Instant, sleep};

use crate::Peers;

const LONGEST_PAUSE: Duration = Duration::from_millis(50);

/// What a request does, if it arrives.
#[derive(Clone, Copy, PartialEq, Eq)]
pub(crate) enum Effect {
    /// Nothing that its caller needs to know of after a failure.
    Harmless,
    /// The same however often it is sent.
    Once,
    /// It must not be sent again once it may have arrived.
    EachTime,
}

pub(crate) fn is_passing(refusal: &Error) -> bool {
    matches!(refusal.code, Code::Unavailable | Code::OutcomeUnknown)
}

/// Only a conflict is judged with an earlier arrival in mind. No other refusal says what became of that one.
pub(crate) fn after_doubt(refusal: Error) -> Error {
    if refusal.code == Code::Conflict { refusal } else { Error { code: Code::OutcomeUnknown, ..refusal } }
}

impl Peers {
    pub(crate) async fn insist<T, Attempt>(&self, effect: Effect, attempt: impl Fn() -> Attempt) -> Result<T, Refusal>
    where
        Attempt: Future<Output = Result<T>>,
    {
        let (mut deadline, mut doubt) = (None, None);
        loop {
            let refusal = match attempt().await {
                Err(refusal) if is_passing(&refusal) => refusal,
                Err(refusal) if doubt.is_some() => return Err(after_doubt(refusal).into()),
                outcome => return Ok(outcome?),
            };
            if refusal.code == Code::OutcomeUnknown && effect != Effect::Harmless {
                doubt = Some(refusal.clone());
            }
            let is_late = Instant::now() >= *deadline.get_or_insert_with(|| Instant::now() + self.patience());
            if is_late || self.lease.has_ended() || (doubt.is_some() && effect == Effect::EachTime) {
                return Err(doubt.unwrap_or(Error { code: Code::Unavailable, ..refusal }).into());
            }
            sleep((self.lease.length() / 100).min(LONGEST_PAUSE)).await;
        }
    }

    /// Gives up waiting for a node once the view says that it is no longer the one.
    pub(crate) async fn unless_replaced<T>(
        &self,
        node: &str,
        is_replaced: impl Fn(&View) -> bool,
        call: impl Future<Output = Result<T, Refusal>>,
    ) -> Result<T> {
        if node == self.lease.node() {
            return Ok(call.await?);
        }
        let replaced = async {
            self.lease.when(is_replaced).await?;
            // One that has left in good order may still answer.
            sleep(self.lease.length() / 50).await;
            Result::<()>::Ok(())
        };
        tokio::select! {
            biased;
            outcome = call => Ok(outcome?),
            _ = replaced => Err(error!(OutcomeUnknown, "node {node} was replaced before it answered")),
        }
    }
}
