//! One member of a Kafka group, on a thread of its own. It hands each partition's messages on in order and with no gap,
//! from wherever it is told to start. It maps them first, so that this goes on while the last batch is being written.

use std::collections::BTreeMap;
use std::sync::Arc;
use std::sync::atomic::{AtomicU64, Ordering};
use std::time::{Duration, Instant};

use bytes::BytesMut;
use parking_lot::Mutex;
use quire_model::streams::{Content, Message};
use quire_model::{Code, Error, Result, error};
use rdkafka::config::RDKafkaLogLevel;
use rdkafka::consumer::{BaseConsumer, CommitMode, Consumer, ConsumerContext, Rebalance};
use rdkafka::error::{KafkaError, KafkaResult, RDKafkaErrorCode};
use rdkafka::message::BorrowedMessage;
use rdkafka::{ClientContext, Message as _, Offset, TopicPartitionList};
use tokio::sync::{mpsc, oneshot};

use super::{Kafka, Listener, Span};
use crate::{Mapped, Mapping};

const POLL: Duration = Duration::from_millis(100);
/// How often Kafka is told of the positions.
const TICK: Duration = Duration::from_millis(500);
/// For one question to the brokers.
const PATIENCE: Duration = Duration::from_secs(10);
/// A rebalance that waits for a dead member is shorter, with the default session.
const ASSIGNED_WITHIN: Duration = Duration::from_secs(20);
/// A connection that has lasted this long has got over whatever ended the last one.
const SOUND_AFTER: Duration = Duration::from_secs(120);
const PAUSES: [Duration; 2] = [Duration::from_millis(200), Duration::from_secs(10)];

/// librdkafka gets over these by itself, and passes no message over meanwhile. After any other error it may have, so the
/// member connects anew.
const PASSING: [RDKafkaErrorCode; 8] = [
    RDKafkaErrorCode::BrokerTransportFailure,
    RDKafkaErrorCode::AllBrokersDown,
    RDKafkaErrorCode::Resolve,
    RDKafkaErrorCode::Authentication,
    RDKafkaErrorCode::SSL,
    RDKafkaErrorCode::OperationTimedOut,
    RDKafkaErrorCode::UnknownTopicOrPartition,
    RDKafkaErrorCode::PollExceeded,
];

/// What a batch gives that is damaged, too large, or packed in an unknown way. So many in a row are no accident.
const UNREADABLE: [RDKafkaErrorCode; 4] = [
    RDKafkaErrorCode::BadMessage,
    RDKafkaErrorCode::BadCompression,
    RDKafkaErrorCode::NotImplemented,
    RDKafkaErrorCode::MessageSizeTooLarge,
];
const MAX_UNREADABLE: usize = 3;

pub enum Event {
    Messages(Mapped),
    Assigned(Assignment),
    /// Connecting anew would not help, or would pass messages over.
    Halt(Error),
}

/// The group has given the member these partitions. It reads none until it has its answer.
pub struct Assignment {
    pub cluster: String,
    pub spans: BTreeMap<i32, Span>,
    /// Whether Kafka has refused an offset since the last assignment.
    pub was_out_of_range: bool,
    /// Takes each partition's first offset.
    pub starts: oneshot::Sender<BTreeMap<i32, i64>>,
}

pub struct Member {
    pub kafka: Arc<Kafka>,
    pub mapping: Arc<Mapping>,
    /// The member waits while this is full, and leaves its group when this closes.
    pub events: mpsc::Sender<Event>,
    /// About the most that one event holds.
    pub event_bytes: usize,
    /// By partition, the next offset as Quire has stored it.
    pub durable: Arc<Mutex<BTreeMap<i32, i64>>>,
    pub health: Arc<Health>,
}

#[derive(Default)]
pub struct Health {
    /// What keeps the member from reading, for as long as something does.
    pub trouble: Mutex<Option<Error>>,
    /// How many messages of its partitions are yet to be applied.
    pub lag: AtomicU64,
}

/// One connection's state, which librdkafka's callbacks share with the loop that polls it.
struct Session {
    member: Arc<Member>,
    listener: Listener,
    state: Mutex<State>,
    past: Arc<Mutex<Past>>,
}

/// What earlier connections have met.
#[derive(Default)]
struct Past {
    was_out_of_range: bool,
    unreadable: usize,
}

#[derive(Default)]
struct State {
    /// `None` during a rebalance.
    assigned: Option<Vec<i32>>,
    /// Why the last assignment has no starts.
    failure: Option<Error>,
    /// The positions that Kafka has been sent, and those of its own that have been handed on.
    committed: BTreeMap<i32, i64>,
    passed: BTreeMap<i32, i64>,
}

impl ClientContext for Session {
    fn log(&self, level: RDKafkaLogLevel, facility: &str, text: &str) {
        self.listener.log(level, facility, text);
        tracing::debug!(facility, text = self.member.kafka.without_secrets(text), "librdkafka");
    }

    fn error(&self, error: KafkaError, reason: &str) {
        self.listener.error(error, reason);
    }

    fn stats(&self, statistics: rdkafka::Statistics) {
        let (assigned, durable) = (self.state.lock().assigned.clone().unwrap_or_default(), self.member.durable.lock());
        let partitions = statistics.topics.values().flat_map(|topic| topic.partitions.values());
        let lags = partitions.filter(|its| assigned.contains(&its.partition)).map(|its| {
            (its.hi_offset - durable.get(&its.partition).copied().unwrap_or(its.lo_offset).max(0)).max(0) as u64
        });
        self.member.health.lag.store(lags.sum(), Ordering::Relaxed);
    }
}

impl ConsumerContext for Session {
    fn pre_rebalance(&self, client: &BaseConsumer<Self>, rebalance: &Rebalance<'_>) {
        *self.state.lock() = State::default();
        let Rebalance::Assign(list) = rebalance else { return };
        let partitions = Vec::from_iter(list.elements().iter().map(|one| one.partition()));
        // The list is assigned as this leaves it. Without an offset, a partition would start at Kafka's own.
        let started = self.starts(client, &partitions).and_then(|starts| {
            let start = |partition| starts.get(&partition).map_or(Offset::End, |start| Offset::Offset(*start));
            let set = list.elements().into_iter().try_for_each(|mut one| one.set_offset(start(one.partition())));
            set.map_err(|cause| self.member.kafka.trouble(cause))
        });
        if started.is_ok() && !partitions.is_empty() {
            *self.member.health.trouble.lock() = None;
        }
        let mut state = self.state.lock();
        (state.assigned, state.failure) = (started.is_ok().then_some(partitions), started.err());
    }

    fn commit_callback(&self, outcome: KafkaResult<()>, offsets: &TopicPartitionList) {
        if outcome.is_err() || offsets.elements().iter().any(|one| one.error().is_err()) {
            self.state.lock().committed.clear();
        }
    }
}

impl Member {
    /// Returns once its events are closed, and it has left the group.
    pub fn run(self) {
        let (member, mut pause, past) = (Arc::new(self), PAUSES[0], Arc::<Mutex<Past>>::default());
        while !member.events.is_closed() {
            let began = Instant::now();
            if let Err(cause) = member.clone().connect(past.clone()) {
                member.note(cause);
            }
            pause = (2 * pause).min(PAUSES[1]);
            if began.elapsed() > SOUND_AFTER {
                (pause, past.lock().unreadable) = (PAUSES[0], 0);
            }
            let until = Instant::now() + pause;
            while Instant::now() < until && !member.events.is_closed() {
                std::thread::sleep(POLL);
            }
        }
    }

    fn note(&self, cause: Error) {
        if !self.events.is_closed() && self.health.trouble.lock().replace(cause.clone()).is_none() {
            tracing::warn!(topic = self.kafka.topic, %cause, "a consumer is held up");
        }
    }

    fn connect(self: Arc<Self>, past: Arc<Mutex<Past>>) -> Result<()> {
        let kafka = self.kafka.clone();
        let mut config = kafka.config();
        config.set("bootstrap.servers", kafka.brokers.join(",")).set("group.id", &kafka.group);
        config.set("statistics.interval.ms", "2000");
        let session = Session { member: self.clone(), listener: Listener::default(), state: Mutex::default(), past };
        let client: BaseConsumer<Session> =
            config.create_with_context(session).map_err(|cause| kafka.trouble(cause))?;
        client.subscribe(&[&kafka.topic]).map_err(|cause| kafka.trouble(cause))?;
        // Before the client is dropped, which can take as long as a session.
        if let Err(cause) = client.context().read(&client) {
            self.note(cause);
        }
        client.context().commit(&client);
        Ok(())
    }
}

impl Session {
    fn send(&self, event: Event) -> Result<()> {
        self.member.events.blocking_send(event).map_err(|_| error!(Cancelled, "the consumer has stopped"))
    }

    fn hand_on(&self, messages: Vec<Message>) -> Result<()> {
        if messages.is_empty() { Ok(()) } else { self.send(Event::Messages(self.member.mapping.read(messages)?)) }
    }

    fn starts(&self, client: &BaseConsumer<Self>, partitions: &[i32]) -> Result<BTreeMap<i32, i64>> {
        if self.member.events.is_closed() {
            return Ok(BTreeMap::new());
        }
        let (kafka, (starts, answer)) = (&self.member.kafka, oneshot::channel());
        let spans = kafka.spans_of(client, partitions, PATIENCE).map_err(|cause| kafka.trouble(cause))?;
        let cluster = client.client().fetch_cluster_id(PATIENCE).unwrap_or_default();
        let was_out_of_range = std::mem::take(&mut self.past.lock().was_out_of_range);
        self.send(Event::Assigned(Assignment { cluster, spans, was_out_of_range, starts }))?;
        answer.blocking_recv().map_err(|_| error!(Unavailable, "the stored positions cannot be read now"))
    }

    fn read(&self, client: &BaseConsumer<Self>) -> Result<()> {
        let (mut next_tick, mut last_assigned, mut buffer) = (Instant::now(), Instant::now(), BytesMut::new());
        while !self.member.events.is_closed() {
            let (mut messages, mut bytes, mut wait, mut fault) = (Vec::new(), 0, POLL, None);
            // A rebalance ends this loop too, so that no message is read after one that has failed.
            while bytes < self.member.event_bytes
                && let Some(polled) = client.poll(std::mem::take(&mut wait))
            {
                let Ok(message) =
                    polled.map(|message| copy(&message, &mut buffer)).map_err(|cause| fault = Some(cause))
                else {
                    break;
                };
                bytes += self.member.mapping.bytes_of(&message);
                messages.push(message);
            }
            self.hand_on(messages)?;
            self.state.lock().failure.take().map_or(Ok(()), Err)?;
            fault.map_or(Ok(()), |fault| self.judge(fault))?;
            if Instant::now() >= next_tick {
                self.tick(client)?;
                next_tick = Instant::now() + TICK;
                if self.state.lock().assigned.is_some() {
                    last_assigned = Instant::now();
                } else if last_assigned.elapsed() > ASSIGNED_WITHIN && self.member.health.trouble.lock().is_none() {
                    self.member.note(self.member.kafka.trouble("the group's rebalance does not end"));
                }
            }
        }
        Ok(())
    }

    /// An error if the connection cannot go on.
    fn judge(&self, fault: KafkaError) -> Result<()> {
        let code = fault.rdkafka_error_code();
        let cause = self.member.kafka.trouble(self.listener.0.lock().clone().unwrap_or_else(|| fault.to_string()));
        let mut past = self.past.lock();
        past.was_out_of_range |= code == Some(RDKafkaErrorCode::AutoOffsetReset);
        past.unreadable += usize::from(code.is_some_and(|code| UNREADABLE.contains(&code)));
        // A leader has cut off messages that were read, and may have given their offsets to others since.
        let is_truncated = cause.message.to_lowercase().contains("truncation detected");
        if is_truncated || past.unreadable >= MAX_UNREADABLE {
            self.send(Event::Halt(Error { code: Code::NotYetSet, ..cause.clone() }))?;
        }
        match fault {
            KafkaError::MessageConsumption(code) if PASSING.contains(&code) => self.member.note(cause),
            _ => return Err(cause),
        }
        Ok(())
    }

    fn tick(&self, client: &BaseConsumer<Self>) -> Result<()> {
        let Some(assigned) = self.state.lock().assigned.clone() else { return Ok(()) };
        self.commit(client);
        // librdkafka's own position also steps over the markers of transactions, and what they abort.
        let own = client.position().map_err(|cause| self.member.kafka.trouble(cause))?;
        let newly_passed = |one: &rdkafka::topic_partition_list::TopicPartitionListElem| {
            let Offset::Offset(next) = one.offset() else { return None };
            let is_new = self.state.lock().passed.insert(one.partition(), next) != Some(next);
            is_new.then(|| Message::bare(one.partition(), next - 1, Content::Passed))
        };
        self.hand_on(own.elements().iter().filter_map(newly_passed).collect())?;
        // librdkafka tells of no recovery, so each leader is asked something.
        if self.member.health.trouble.lock().is_some() && self.member.kafka.spans_of(client, &assigned, TICK).is_ok() {
            *self.member.health.trouble.lock() = None;
        }
        Ok(())
    }

    /// If this fails, a later tick does it again.
    fn commit(&self, client: &BaseConsumer<Self>) {
        let (durable, mut state) = (self.member.durable.lock().clone(), self.state.lock());
        let own = state.assigned.iter().flatten().filter_map(|one| Some((*one, *durable.get(one)?)));
        let moved = Vec::from_iter(own.filter(|(one, next)| state.committed.get(one) != Some(next)));
        let offsets = self.member.kafka.list(moved.iter().map(|(one, next)| (*one, Offset::Offset(*next))));
        if !moved.is_empty() && offsets.and_then(|offsets| client.commit(&offsets, CommitMode::Async)).is_ok() {
            state.committed.extend(moved);
        }
    }
}

/// Many messages share one allocation.
fn copy(message: &BorrowedMessage, buffer: &mut BytesMut) -> Message {
    let mut keep = |bytes: &[u8]| {
        if buffer.capacity() < bytes.len() {
            *buffer = BytesMut::with_capacity(bytes.len().max(64 << 10));
        }
        buffer.extend_from_slice(bytes);
        buffer.split().freeze()
    };
    let (key, content) = (message.key().map(&mut keep), message.payload().map(&mut keep));
    let content = content.map_or(Content::Tombstone, Content::Value);
    Message { key, ..Message::bare(message.partition(), message.offset(), content) }
}
