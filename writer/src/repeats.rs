//! Gives a request that is sent again the outcome of its first arrival, in this epoch or an earlier one.

use std::collections::{BTreeMap, HashMap};

use futures::FutureExt;
use futures::future::{BoxFuture, Shared, ready};
use parking_lot::Mutex;
use quire_model::{Code, Result, error, refuse};
use quire_proto::{Answers, CommitReply, RequestId, Roster};

type Outcome = Shared<BoxFuture<'static, Result<CommitReply>>>;

/// By session.
pub struct Repeats(Mutex<HashMap<u64, Session>>);

#[derive(Default)]
struct Session {
    least: u64,
    by_number: BTreeMap<u64, Outcome>,
}

impl Repeats {
    pub fn new(recovered: BTreeMap<u64, Answers>) -> Self {
        let session = |Answers { least, replies }| {
            let known = |(number, reply)| (number, ready(Ok(reply)).boxed().shared());
            Session { least, by_number: replies.into_iter().map(known).collect() }
        };
        Self(Mutex::new(recovered.into_iter().map(|(id, answers)| (id, session(answers))).collect()))
    }

    /// `first` runs on a task of its own, so that it has an outcome even if its caller leaves.
    pub fn outcome(
        &self,
        id: RequestId,
        roster: impl Fn() -> std::sync::Arc<Roster>,
        first: impl Future<Output = Result<CommitReply>> + Send + 'static,
    ) -> Result<Outcome> {
        let (mut sessions, roster) = (self.0.lock(), roster());
        if roster.has_ended(id.session) {
            refuse!(Unavailable, "the reader has lost its lease");
        }
        if !sessions.contains_key(&id.session) {
            sessions.retain(|session, _| !roster.has_ended(*session));
        }
        let session = sessions.entry(id.session).or_default();
        session.least = session.least.max(id.least);
        while session.by_number.first_key_value().is_some_and(|(number, _)| *number < session.least) {
            session.by_number.pop_first();
        }
        if id.number < session.least {
            refuse!(Unavailable, "the request has been given up");
        }
        let unknown = |_| Err(error!(OutcomeUnknown, "the writer stopped during the commit"));
        let run = || tokio::spawn(first).map(move |outcome| outcome.unwrap_or_else(unknown)).boxed().shared();
        // That refusal says nothing of the request, which is sent again for another outcome.
        let was_put_off =
            |outcome: &Outcome| matches!(outcome.peek(), Some(Err(refusal)) if refusal.code == Code::Unavailable);
        let known = session.by_number.remove(&id.number).filter(|outcome| !was_put_off(outcome));
        Ok(session.by_number.entry(id.number).or_insert(known.unwrap_or_else(run)).clone())
    }
}
