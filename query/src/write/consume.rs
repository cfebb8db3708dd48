//! Applies a consumer's messages, from a topic or from Kafka: their rows, their dead letters and the new positions are
//! one write, which is refused if the positions have moved since the messages were read.

use std::collections::BTreeMap;
use std::ops::Range;
use std::sync::Arc;

use arrow::array::RecordBatch;
use bytes::Bytes;
use parking_lot::Mutex;
use quire_model::streams::{Consumer, Content, Group, Message, Position};
use quire_model::{Epoch, Error, FieldId, Result, SystemField, Table, TableId, Type, error};
use quire_proto::Right;
use quire_proto::mapped::Target;
use quire_store::bitmaps;

use super::builder::Built;
use super::groups::{Deliveries, as_messages};
use super::landing::{self, Sieve, write_source};
use super::ledger::{self, Positions, Sender, present};
use super::shape::Input;
use super::{OfStream, Prepared};
use crate::Scope;

pub struct Batch {
    pub consumer: Arc<Consumer>,
    /// Those of one partition are in order.
    pub messages: Vec<Message>,
    pub basis: Basis,
    /// Each message's values, as text, for the consumer's [inputs](inputs_of). A tombstone has only its key's.
    pub cells: RecordBatch,
    /// By their places, the messages that are known to be bad.
    pub faults: BTreeMap<usize, Error>,
    /// What its last try would do, if that commits.
    pub report: Mutex<Report>,
}

/// What held when the messages were read.
#[derive(Clone)]
pub enum Basis {
    /// Another epoch may have given their offsets to other messages, and other rules may hide them.
    Topic { epoch: Epoch, catalog_version: u64 },
    /// By partition, where it was known to stand.
    Kafka { cluster: Bytes, next: BTreeMap<i32, i64> },
}

#[derive(Default, Clone)]
pub struct Report {
    /// How many of the first messages are done with.
    pub taken: usize,
    pub applied: u64,
    pub quarantined: u64,
    /// Why it stops at the next one.
    pub halt: Option<Error>,
    /// The latest messages that were deleted unread.
    pub loss: Option<String>,
}

impl std::fmt::Debug for Batch {
    fn fmt(&self, f: &mut std::fmt::Formatter<'_>) -> std::fmt::Result {
        write!(f, "{} messages", self.messages.len())
    }
}

fn moved() -> Error {
    error!(Conflict, "the consumer or its positions have changed since its messages were read")
}

pub(super) fn inputs(table: &Table, consumer: &Consumer) -> Result<Vec<Input>> {
    let input = |target: &Target| match target {
        Target::Undeclared(name) => Some(Input::Undeclared(name.clone())),
        Target::Field(id) => {
            let system = SystemField::with_id(FieldId(*id)).map(SystemField::field);
            system.or_else(|| table.fields_with(&[FieldId(*id)]).next().cloned()).map(Input::Field)
        }
    };
    let inputs = consumer.mapped().map(|mapped| input(mapped.target.as_ref()?)).collect::<Option<_>>();
    inputs.ok_or_else(|| error!(Damaged, "a field that the consumer fills is missing"))
}

/// The name and the type of what each of a consumer's paths fills.
pub fn inputs_of(table: &Table, consumer: &Consumer) -> Result<Vec<(String, Type)>> {
    let typed = |input| match input {
        Input::Field(field) => (field.name, field.ty),
        Input::Undeclared(name) => (name, Type::Json),
    };
    Ok(inputs(table, consumer)?.into_iter().map(typed).collect())
}

/// A topic consumer's topic and group, if the caller may read them.
fn group_of<'a>(scope: &'a Scope, consumer: &Consumer) -> Result<(&'a Arc<Table>, &'a Arc<Group>)> {
    let group = consumer.group().and_then(|group| scope.catalog.group_with(group)).ok_or_else(moved)?;
    let topic = scope.catalog.table_with(group.branch, TableId(group.stored.topic)).ok_or_else(moved)?;
    scope.notes.named(&topic.name);
    scope.require(&[Right::Select], topic.id, &topic.name).map(|()| (topic, group))
}

/// A topic consumer's next messages. Reading them changes nothing, and so uses up no delivery.
pub async fn fetch(scope: &Scope, consumer: &Consumer, count: usize, bytes: usize) -> Result<(Vec<Message>, Basis)> {
    let (topic, group) = group_of(scope, consumer)?;
    let deliveries = Deliveries::of(scope, topic, group, None).await?;
    let expired = deliveries.expired().await?;
    // A start is stored even if no message has come, so that a later loss shows.
    let mut messages = if topic.retain_micros().is_some() && !deliveries.has_begun() {
        vec![Message::bare(0, expired.max().unwrap_or(0) as i64, Content::Passed)]
    } else {
        let lost = |run: Range<u64>| Message::bare(0, run.end as i64 - 1, Content::Lost(run.start as i64));
        bitmaps::version_runs(&expired).take(count).map(lost).collect()
    };
    // In the same batch, since on a busy topic more expire during each commit.
    messages.extend(as_messages(&deliveries.next((count - messages.len()) as u64, bytes).await?));
    Ok((messages, Basis::Topic { epoch: scope.branch()?.snapshot.epoch, catalog_version: scope.catalog.version }))
}

/// Of a topic consumer's topic.
pub fn last_offset(scope: &Scope, consumer: &Consumer) -> Result<u64> {
    Ok(scope.branch()?.snapshot.table(group_of(scope, consumer)?.0.id).last_offset)
}

/// Of a topic consumer's group: the first offset that is not settled, and how many retained messages are not.
pub async fn group_progress(scope: &Scope, consumer: &Consumer) -> Result<(u64, u64)> {
    let (topic, group) = group_of(scope, consumer)?;
    let open = Deliveries::of(scope, topic, group, None).await?.open();
    let (mut first, mut count) = (scope.branch()?.snapshot.table(topic.id).last_offset + 1, 0);
    for part in scope.open(topic).await?.with_ids(&open, present(scope)?).await? {
        (first, count) = (part.id_span().await?.map_or(first, |(own, _)| own.min(first)), count + part.count());
    }
    Ok((first, count))
}

/// Positions outlast their consumer, so one that is defined again for the same table, topic and group goes on from them.
fn kafka_source(consumer: &Consumer) -> String {
    let (topic, group) = consumer.kafka().map_or(("", ""), |kafka| (&kafka.topic, &kafka.group));
    format!("kafka {} {topic} {group}", consumer.stored.table)
}

pub async fn kafka_positions(scope: &Scope, consumer: &Consumer) -> Result<BTreeMap<i32, Position>> {
    Ok(Positions::of(scope, kafka_source(consumer), None).await?.all())
}

/// Where a batch's messages are counted off.
enum Tally<'a> {
    Group(Box<Deliveries<'a>>),
    Kafka(Positions, &'a Bytes),
}

impl<'a> Tally<'a> {
    async fn unmoved(scope: &'a Scope, Batch { consumer, messages, basis, .. }: &'a Batch) -> Result<Self> {
        let (tally, is_unmoved) = match basis {
            Basis::Topic { epoch, catalog_version } => {
                let (topic, group) = group_of(scope, consumer)?;
                let deliveries = Deliveries::of(scope, topic, group, None).await?;
                let available = deliveries.available();
                let is_open = |message: &Message| match message.content {
                    Content::Passed => !deliveries.has_begun(),
                    Content::Lost(first) => available.contains(first as u64),
                    _ => available.contains(message.offset as u64),
                };
                let is_unmoved = (*epoch, *catalog_version) == (scope.branch()?.snapshot.epoch, scope.catalog.version)
                    && messages.iter().all(is_open);
                (Self::Group(deliveries.into()), is_unmoved)
            }
            Basis::Kafka { cluster, next } => {
                let mut partitions =
                    Vec::from_iter(messages.chunk_by(|a, b| a.partition == b.partition).map(|run| run[0].partition));
                partitions.sort_unstable();
                partitions.dedup();
                let stored = Positions::of(scope, kafka_source(consumer), Some(&partitions)).await?;
                let is_unmoved = partitions.iter().all(|one| stored.get(*one).map(|at| &at.next) == next.get(one));
                (Self::Kafka(stored, cluster), is_unmoved)
            }
        };
        let is_defined = scope.catalog.defined_at(consumer.branch, consumer.id) == Some(consumer.defined_at);
        (is_unmoved && is_defined).then_some(tally).ok_or_else(moved)
    }

    fn sender(&self, consumer: &'a Consumer) -> Sender<'a> {
        let (topic, group) = consumer.kafka().map_or(("", ""), |kafka| (&kafka.topic, &kafka.group));
        let sender = match self {
            Self::Group(deliveries) => deliveries.sender(),
            Self::Kafka(..) => Sender { topic, group, consumer: None, retain_micros: None },
        };
        Sender { consumer: Some(&consumer.name), ..sender }
    }

    async fn count_off(self, scope: &Scope, consumer: &Consumer, messages: &[Message]) -> Result<Vec<Built>> {
        match self {
            Self::Group(mut deliveries) => {
                for message in messages {
                    match message.content {
                        Content::Passed | Content::Lost(_) => deliveries.pass_over(message.offset as u64),
                        _ => deliveries.set(message.offset as u64, None),
                    }
                }
                deliveries.sweep().await?;
                deliveries.finish().await
            }
            Self::Kafka(stored, cluster) => {
                let lasts = messages.chunk_by(|a, b| a.partition == b.partition).filter_map(<[Message]>::last);
                let after =
                    |last: &Message| Position { next: last.offset + 1, consumer: consumer.id, detail: cluster.clone() };
                Ok(vec![stored.move_to(scope, lasts.map(|last| (last.partition, after(last))).collect()).await?])
            }
        }
    }
}

pub(super) async fn apply(scope: &Scope, table: &Arc<Table>, batch: &Batch) -> Result<Prepared> {
    let (Batch { consumer, messages, .. }, tally) = (batch, Tally::unmoved(scope, batch).await?);
    let (sender, mut sieve) = (tally.sender(consumer), Sieve::of(batch));
    let own = landing::rows(scope, table, batch, sender.topic, &mut sieve).await?;

    let (taken, mut report, mut letters) = (&messages[..sieve.end], Report::default(), Vec::new());
    for (place, message) in taken.iter().enumerate() {
        match (&message.content, sieve.faults.get(&place)) {
            (Content::Passed, _) => {}
            (Content::Lost(first), _) => {
                let Message { partition, offset, .. } = message;
                let loss = match consumer.kafka() {
                    Some(_) => format!("Kafka deleted offsets {first} to {offset} of partition {partition}"),
                    None => format!("RETAIN deleted offsets {first} to {offset}"),
                } + " before they were read";
                letters.push((message, report.loss.insert(loss).clone()));
            }
            (_, Some(fault)) => letters.push((message, fault.to_string())),
            (_, None) => report.applied += 1,
        }
    }
    report.halt = sieve.faults.remove(&sieve.end).map(|fault| {
        let mut source = String::from("message ");
        write_source(&mut source, consumer, sender.topic, &messages[sieve.end]);
        fault.within(source)
    });
    (report.taken, report.quarantined) = (taken.len(), letters.len() as u64);
    let mut tables = vec![own];
    if !letters.is_empty() {
        tables.push(ledger::dead_letters(scope, sender, &letters).await?);
    }
    tables.extend(tally.count_off(scope, consumer, taken).await?);
    let of_stream = OfStream { count: report.applied, rows: None, rests_on: vec![consumer.id] };
    *batch.report.lock() = report;
    Ok(Prepared::of_stream(tables, of_stream))
}
