//! Many calls on one gRPC stream. Those that are ready together share a write, and none pays for headers.
//!
//! A caller who leaves does not stop its call, so only the two calls that every statement makes go this way.

use std::collections::HashMap;
use std::sync::Arc;

use bytes::Bytes;
use futures::stream::{self, BoxStream};
use futures::{Stream, StreamExt, TryStreamExt};
use parking_lot::Mutex;
use prost::Message;
use quire_proto::Refusal;
use quire_telemetry::Trace;
use tokio::sync::{mpsc, oneshot};
use tonic::Status;

pub(crate) const PATH: &str = "/quire.Peer/Exchange";
/// A caller waits while this many calls are yet to be sent.
const UNSENT: usize = 1024;

pub(crate) fn carries(path: &str) -> bool {
    matches!(path, "/quire.Writer/Head" | "/quire.Writer/Commit")
}

/// A call, or the answer to the call with that number.
#[derive(Message)]
struct Letter {
    #[prost(uint64, tag = 1)]
    number: u64,
    #[prost(string, tag = 2)]
    path: String,
    #[prost(bytes = "bytes", tag = 3)]
    body: Bytes,
    #[prost(message, optional, tag = 4)]
    refusal: Option<Refusal>,
    #[prost(string, tag = 5)]
    traceparent: String,
}

#[derive(Default)]
struct Waiting {
    last_number: u64,
    by_number: HashMap<u64, oneshot::Sender<Letter>>,
    has_ended: bool,
}

#[derive(Clone)]
pub(crate) struct Exchange {
    calls: mpsc::Sender<Bytes>,
    waiting: Arc<Mutex<Waiting>>,
}

/// The stream has ended.
#[derive(Debug, PartialEq)]
pub(crate) enum Broken {
    BeforeSending,
    AfterSending,
}

impl Exchange {
    /// With the calls that are to be sent. The answers go to [`Exchange::listen`].
    pub fn new() -> (Self, BoxStream<'static, Bytes>) {
        let (calls, mut unsent) = mpsc::channel(UNSENT);
        (Self { calls, waiting: Arc::default() }, stream::poll_fn(move |context| unsent.poll_recv(context)).boxed())
    }

    pub fn listen(&self, mut answers: impl Stream<Item = Result<Bytes, Status>> + Send + Unpin + 'static) {
        let waiting = self.waiting.clone();
        tokio::spawn(async move {
            while let Some(Ok(Ok(answer))) = answers.next().await.map(|answer| answer.map(Letter::decode)) {
                let caller = waiting.lock().by_number.remove(&answer.number);
                if let Some(caller) = caller {
                    drop(caller.send(answer));
                }
            }
            *waiting.lock() = Waiting { has_ended: true, ..Waiting::default() };
        });
    }

    pub async fn call(&self, path: &str, body: Bytes) -> Result<Result<Bytes, Refusal>, Broken> {
        let place = self.calls.reserve().await.map_err(|_| Broken::BeforeSending)?;
        let (caller, answer) = oneshot::channel();
        let number = {
            let mut waiting = self.waiting.lock();
            if waiting.has_ended {
                return Err(Broken::BeforeSending);
            }
            let number = waiting.last_number + 1;
            waiting.last_number = number;
            waiting.by_number.insert(number, caller);
            number
        };
        let traceparent = Trace::current().traceparent().unwrap_or_default();
        place.send(Letter { number, path: path.into(), body, refusal: None, traceparent }.encode_to_vec().into());
        let Letter { body, refusal, .. } = answer.await.map_err(|_| Broken::AfterSending)?;
        Ok(refusal.map_or(Ok(body), Err))
    }
}

/// The answers, as they become ready. The writer's queue is what bounds the calls under way: a bound here could keep
/// the holder of a turn behind those who wait for it.
pub(crate) fn serve<Answer>(
    calls: impl Stream<Item = Result<Bytes, Status>> + Send + 'static,
    answer: impl Fn(String, Bytes, Trace) -> Answer + Send + 'static,
) -> BoxStream<'static, Result<Bytes, Status>>
where
    Answer: Future<Output = Result<Bytes, Refusal>> + Send + 'static,
{
    let start = move |call: Bytes| {
        let started = Letter::decode(call)
            .map(|call| (call.number, answer(call.path, call.body, Trace::continuing(&call.traceparent))));
        async move {
            let (number, outcome) = started.map_err(|cause| Status::invalid_argument(cause.to_string()))?;
            let (body, refusal) =
                outcome.await.map_or_else(|refusal| (Bytes::new(), Some(refusal)), |body| (body, None));
            Ok(Letter { number, body, refusal, ..Letter::default() }.encode_to_vec().into())
        }
    };
    calls.map_ok(start).try_buffer_unordered(usize::MAX).boxed()
}

#[cfg(test)]
mod tests {
    use std::future::pending;

    use super::*;

    #[tokio::test]
    async fn a_call_holds_up_no_other_and_is_in_doubt_only_if_it_was_sent() {
        let (exchange, calls) = Exchange::new();
        let answers = serve(calls.map(Ok), async |path, body, _| match path.as_str() {
            "echo" => Ok(body),
            "refuse" => Err(quire_proto::unknown(&path)),
            _ => pending().await,
        });
        exchange.listen(answers.take(2));
        let (stuck, echoed, refused) = tokio::join!(
            biased;
            exchange.call("wait", Bytes::new()),
            exchange.call("echo", "body".into()),
            exchange.call("refuse", Bytes::new())
        );
        assert_eq!((echoed, refused), (Ok(Ok("body".into())), Ok(Err(quire_proto::unknown("refuse")))));
        assert_eq!(stuck, Err(Broken::AfterSending));
        assert_eq!(exchange.call("echo", Bytes::new()).await, Err(Broken::BeforeSending));
    }
}
