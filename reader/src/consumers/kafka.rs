//! Feeds a consumer from its members of a Kafka group.
//!
//! Each message here follows, with no gap, either another here or a stored position. So one whose partition has gone to
//! another member can still be applied, and the only thing ever to do about a position that has moved is to drop the
//! messages before it.

use std::collections::{BTreeMap, BTreeSet, VecDeque};
use std::sync::Arc;
use std::time::Duration;

use bytes::Bytes;
use parking_lot::Mutex;
use quire_connectors::kafka::{Assignment, Event, Health, Kafka, Member, Span};
use quire_connectors::{Mapped, Mapping};
use quire_model::streams::{Content, Message, Position};
use quire_model::threads::blocking;
use quire_model::{Error, Result, refuse};
use quire_proto::KafkaSource;
use quire_query::syntax::{Definition, Feed, NewConsumer, Streaming};
use quire_query::write::{Basis, kafka_positions};
use tokio::sync::mpsc;

use super::run::Definer;
use crate::Reader;

/// Together they hold about one batch.
const QUEUED_EVENTS: usize = 32;
const IDLE_AFTER: Duration = Duration::from_secs(1);
const FROM_THE_START: &str = "to read the topic from its start, define the consumer with another GROUP";

pub(super) struct KafkaFeed {
    events: mpsc::Receiver<Event>,
    /// An assignment waits here while the positions cannot be read.
    unanswered: Option<Assignment>,
    mapping: Arc<Mapping>,
    /// In pieces, none of them empty, each with the bytes that it takes.
    pending: VecDeque<(Arc<Mapped>, usize)>,
    /// By partition, the offset after the last message that has been pending.
    seen: BTreeMap<i32, i64>,
    /// By partition, its stored position as last known. The members commit these to Kafka.
    stored: Arc<Mutex<BTreeMap<i32, i64>>>,
    is_in_doubt: bool,
    cluster: Bytes,
    /// It takes effect when nothing is pending.
    halt: Option<Error>,
}

/// Refuses a Kafka consumer whose settings librdkafka would refuse.
pub(crate) async fn check_settings(definition: &Definition) -> Result<()> {
    let Definition::Stream(Streaming::Consumer(new)) = definition else { return Ok(()) };
    let NewConsumer { feed: Feed::Kafka { brokers, settings }, topic, group, .. } = new.as_ref().clone() else {
        return Ok(());
    };
    blocking(move || Kafka { brokers, topic, group, settings }.check()).await
}

impl Reader {
    pub(super) fn kafka(&self, source: &KafkaSource) -> Result<Kafka> {
        let KafkaSource { brokers, topic, group, mut settings, secrets } = source.clone();
        for (name, sealed) in secrets {
            settings.insert(name, self.engine.governance.sealer.open(&sealed)?);
        }
        Ok(Kafka { brokers, topic, group, settings })
    }
}

impl KafkaFeed {
    /// Starts a member for each place in which one can tell its health. They end when the feed is dropped.
    pub fn start(
        definer: &Definer,
        mapping: Arc<Mapping>,
        source: &KafkaSource,
        members: &[Arc<Health>],
    ) -> Result<Self> {
        let (kafka, (sender, events)) = (Arc::new(definer.reader.kafka(source)?), mpsc::channel(QUEUED_EVENTS));
        let (unanswered, pending, seen, stored, is_in_doubt, cluster, halt) = Default::default();
        let feed = Self { events, unanswered, mapping, pending, seen, stored, is_in_doubt, cluster, halt };
        for health in members {
            let member = Member {
                kafka: kafka.clone(),
                mapping: feed.mapping.clone(),
                events: sender.clone(),
                event_bytes: definer.batch_bytes() / QUEUED_EVENTS,
                durable: feed.stored.clone(),
                health: health.clone(),
            };
            let waited_for = definer.reader.consumers.tasks.token();
            std::thread::Builder::new().name("kafka".into()).spawn(move || (member.run(), waited_for))?;
        }
        Ok(feed)
    }

    /// After a batch that was refused, or whose outcome is unknown.
    pub fn doubt_positions(&mut self) {
        self.is_in_doubt = true;
    }

    /// The first pending messages, which stay so until they are applied. `None` if none has come for a while.
    pub async fn next(&mut self, definer: &Definer<'_>, limit: usize) -> Result<Option<(Vec<Arc<Mapped>>, Basis)>> {
        if self.is_in_doubt || self.unanswered.is_some() {
            self.look_at_positions(definer).await?;
        }
        let mut bytes: usize = self.pending.iter().map(|(_, bytes)| bytes).sum();
        while self.halt.is_none() && bytes < definer.batch_bytes() {
            let event = match self.pending.is_empty() {
                true => match tokio::time::timeout(IDLE_AFTER, self.events.recv()).await {
                    Ok(None) => {
                        refuse!(Internal, "the consumer's members have ended; the server's log has the details")
                    }
                    waited => waited.ok().flatten(),
                },
                false => self.events.try_recv().ok(),
            };
            match event {
                None => break,
                Some(Event::Messages(piece)) => bytes += self.push(piece)?,
                Some(Event::Halt(cause)) => self.halt = Some(cause),
                Some(Event::Assigned(assignment)) => {
                    self.unanswered = Some(assignment);
                    self.look_at_positions(definer).await?;
                }
            }
        }
        if self.pending.is_empty() {
            return self.halt.take().map_or(Ok(None), Err);
        }
        let basis = Basis::Kafka { cluster: self.cluster.clone(), next: self.stored.lock().clone() };
        self.cut_first(limit)?;
        let mut count = 0;
        let fits = |piece: &&Arc<Mapped>| {
            count += piece.messages.len();
            count <= limit
        };
        Ok(Some((self.pending.iter().map(|(piece, _)| piece).take_while(fits).cloned().collect(), basis)))
    }

    fn weighed(&self, piece: Mapped) -> (Arc<Mapped>, usize) {
        let bytes = piece.messages.iter().map(|message| self.mapping.bytes_of(message)).sum();
        (piece.into(), bytes)
    }

    /// Sees to it that the first piece has at most so many messages.
    fn cut_first(&mut self, count: usize) -> Result<()> {
        if let Some((long, _)) = self.pending.pop_front_if(|(piece, _)| piece.messages.len() > count) {
            for messages in [&long.messages[count..], &long.messages[..count]] {
                self.pending.push_front(self.weighed(self.mapping.read(messages.to_vec())?));
            }
        }
        Ok(())
    }

    /// Adds the messages that have not been pending before, and returns the bytes that they take.
    fn push(&mut self, mut piece: Mapped) -> Result<usize> {
        piece.messages.retain(|message| {
            let seen = self.seen.entry(message.partition).or_insert(-1);
            let is_new = message.offset >= *seen;
            *seen = (message.offset + 1).max(*seen);
            is_new
        });
        if piece.messages.is_empty() {
            return Ok(0);
        }
        if piece.messages.len() < piece.cells.num_rows() {
            piece = self.mapping.read(piece.messages)?;
        }
        let (piece, bytes) = self.weighed(piece);
        self.pending.push_back((piece, bytes));
        Ok(bytes)
    }

    /// That many of the first messages are in a durable commit.
    pub fn applied(&mut self, mut count: usize) -> Result<()> {
        while count > 0 {
            self.cut_first(count)?;
            let Some((piece, _)) = self.pending.pop_front() else { break };
            let lasts = piece.messages.chunk_by(|a, b| a.partition == b.partition).filter_map(<[Message]>::last);
            self.stored.lock().extend(lasts.map(|last| (last.partition, last.offset + 1)));
            count -= piece.messages.len();
        }
        Ok(())
    }

    /// Drops the messages that are applied already, and tells a member that waits where to start.
    async fn look_at_positions(&mut self, definer: &Definer<'_>) -> Result<()> {
        let positions = kafka_positions(&definer.scope().await?, definer.consumer).await?;
        let next = BTreeMap::from_iter(positions.iter().map(|(partition, position)| (*partition, position.next)));
        let is_due = |message: &&Message| next.get(&message.partition).is_none_or(|next| message.offset >= *next);
        for (piece, bytes) in std::mem::take(&mut self.pending) {
            match piece.messages.iter().filter(is_due) {
                due if due.clone().count() == piece.messages.len() => self.pending.push_back((piece, bytes)),
                due if due.clone().count() == 0 => {}
                due => self.pending.push_back(self.weighed(self.mapping.read(due.cloned().collect())?)),
            }
        }
        for (partition, next) in &next {
            self.seen.entry(*partition).and_modify(|seen| *seen = *next.max(seen)).or_insert(*next);
        }
        (*self.stored.lock(), self.is_in_doubt) = (next, false);
        let told = self.unanswered.as_ref().map(|assignment| Bytes::from(assignment.cluster.clone()));
        let ids = positions.values().map(|position| &position.detail).chain([&self.cluster]).chain(&told);
        let ids = BTreeSet::from_iter(ids.filter(|id| !id.is_empty()).cloned());
        if ids.len() > 1 {
            refuse!(NotYetSet, "the positions are those of another Kafka cluster; {FROM_THE_START}");
        }
        self.cluster = ids.into_iter().next().unwrap_or_default();
        let Some(Assignment { spans, was_out_of_range, starts, .. }) = self.unanswered.take() else { return Ok(()) };
        let is_inherited = |position: &&Position| position.consumer != definer.consumer.id;
        let start = |(partition, span): (i32, Span)| {
            let inherited = positions.get(&partition).filter(is_inherited).map(|position| position.next);
            self.start_of(partition, span, inherited, was_out_of_range).map(|start| (partition, start))
        };
        match spans.into_iter().map(start).collect() {
            Ok(found) => drop(starts.send(found)),
            Err(halt) => self.halt = Some(halt),
        }
        Ok(())
    }

    /// `inherited` is a position that an earlier consumer has left.
    fn start_of(&mut self, partition: i32, span: Span, inherited: Option<i64>, was_out_of_range: bool) -> Result<i64> {
        let last = span.start - 1;
        let content = match self.seen.get(&partition).copied() {
            // It is stored even if the partition is empty, so that a later loss shows.
            None => Content::Passed,
            Some(next) if next <= last && inherited == Some(next) => Content::Lost(next),
            Some(next) if next <= last => refuse!(
                NotYetSet,
                "Kafka has deleted offsets {next} to {last} of partition {partition} before they were read; to go on \
                 without them, drop the consumer and define it again"
            ),
            Some(next) if next > span.end && was_out_of_range => refuse!(
                NotYetSet,
                "partition {partition} ends at offset {}, before the position {next}: Kafka has lost messages, or the \
                 topic is a new one; {FROM_THE_START}",
                span.end
            ),
            Some(next) => return Ok(next),
        };
        self.push(self.mapping.read(vec![Message::bare(partition, last, content)])?)?;
        Ok(span.start)
    }
}
