//! Makes an epoch's frames durable: on the node's disk and, if that is shared, in the store, where their PUTs overlap.

use std::collections::VecDeque;
use std::sync::{Arc, mpsc};
use std::time::Instant;

use bytes::Bytes;
use quire_model::{Result, error};
use quire_store::shared_wal::{self, MAX_IN_FLIGHT, Place};
use quire_store::wal::Wal;
use quire_telemetry::{Trace, metrics};
use tokio::runtime::Handle;
use tokio::sync::oneshot;
use tokio::sync::oneshot::error::TryRecvError;

use crate::Context;
use crate::log::Message;
use crate::tail::Durable;
use crate::tenure::Title;

pub struct Frames {
    pub wal: Wal,
    /// Of the commits in the next frame.
    pub traces: Vec<Trace>,
    context: Arc<Context>,
    title: Title,
    /// Oldest first: what each makes durable, and the outcome of its PUT.
    in_flight: VecDeque<(Durable, Option<oneshot::Receiver<Result<()>>>)>,
    log: mpsc::Sender<Message>,
    runtime: Handle,
}

impl Frames {
    pub fn new(wal: Wal, context: Arc<Context>, title: Title, log: mpsc::Sender<Message>) -> Self {
        Self { wal, traces: Vec::new(), context, title, in_flight: VecDeque::new(), log, runtime: Handle::current() }
    }

    pub fn is_full(&self) -> bool {
        self.in_flight.len() >= MAX_IN_FLIGHT
    }

    /// Returns once the frame is on the node's disk. `durable` is what holds when it has landed.
    pub fn send(&mut self, frame: Bytes, durable: Durable) -> Result<()> {
        self.wal.make_room(frame.len())?;
        let traces = std::mem::take(&mut self.traces);
        let steps = |name| Vec::from_iter(traces.iter().map(|trace| trace.step(name)));
        let stored = self.context.is_shared.then(|| {
            let place = Place { branch: self.title.branch, epoch: self.title.epoch, number: self.wal.next_frame() };
            let (objects, frame, log) = (self.context.files.objects.clone(), frame.clone(), self.log.clone());
            let ((done, stored), steps) = (oneshot::channel(), steps("store frame"));
            self.runtime.spawn(async move {
                let first = steps.first().cloned().unwrap_or_default();
                let _ = done.send(first.over(shared_wal::append(objects.as_ref(), place, &frame)).await);
                let _ = log.send(Message::Landed);
            });
            stored
        });
        let (began, _steps) = (Instant::now(), steps("fsync"));
        self.wal.append(&frame)?;
        metrics::fsync(began.elapsed());
        self.in_flight.push_back((Durable { next_frame: self.wal.next_frame(), ..durable }, stored));
        Ok(())
    }

    /// The oldest frame in flight, if it has landed. A PUT that has failed is `57P03`, and ends the epoch.
    pub fn landed(&mut self, waits: bool) -> Result<Option<Durable>> {
        let Some((durable, stored)) = self.in_flight.pop_front() else { return Ok(None) };
        let outcome = match stored {
            None => Some(Ok(())),
            Some(stored) if waits => stored.blocking_recv().ok(),
            Some(mut stored) => match stored.try_recv() {
                Err(TryRecvError::Empty) => {
                    self.in_flight.push_front((durable, Some(stored)));
                    return Ok(None);
                }
                outcome => outcome.ok(),
            },
        };
        let outcome = outcome.ok_or_else(|| error!(Unavailable, "the node is stopping"))?;
        outcome.map(|()| Some(durable)).map_err(|cause| error!(Unavailable, "{}", cause.message))
    }
}
