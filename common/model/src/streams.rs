//! Groups and consumers as they are defined, and messages on their way from a source to a table.

use std::sync::Arc;

use bytes::Bytes;
use quire_proto as proto;
use quire_proto::consumer::Source;

use crate::{BranchId, TableId};

/// A group or a consumer. No other branch has it.
#[derive(Debug, Clone)]
pub struct Defined<T> {
    pub id: u64,
    pub branch: BranchId,
    pub name: String,
    /// The catalog version that last changed it.
    pub defined_at: u64,
    pub stored: T,
}

pub type Group = Defined<proto::ConsumerGroup>;
pub type Consumer = Defined<proto::Consumer>;

impl<T: Clone> Defined<T> {
    pub(crate) fn from_entry(entry: &proto::Entry, stored: &T) -> Arc<Self> {
        let proto::Entry { id, parent, defined_at, .. } = *entry;
        Arc::new(Self { id, branch: BranchId(parent), name: entry.name.clone(), defined_at, stored: stored.clone() })
    }
}

/// Each kind has its own names.
#[derive(Debug, Clone, Copy, PartialEq, Eq)]
pub enum ConsumerKind {
    Topic,
    Kafka,
}

impl ConsumerKind {
    pub fn words(self) -> &'static str {
        match self {
            Self::Topic => "topic consumer",
            Self::Kafka => "kafka consumer",
        }
    }
}

impl Consumer {
    pub fn kafka(&self) -> Option<&proto::KafkaSource> {
        if let Some(Source::Kafka(kafka)) = &self.stored.source { Some(kafka) } else { None }
    }

    pub fn group(&self) -> Option<u64> {
        if let Some(Source::Group(group)) = self.stored.source { Some(group) } else { None }
    }

    pub fn kind(&self) -> ConsumerKind {
        if self.kafka().is_some() { ConsumerKind::Kafka } else { ConsumerKind::Topic }
    }

    pub fn table(&self) -> TableId {
        TableId(self.stored.table)
    }

    /// The key's fields come first.
    pub fn mapped(&self) -> impl Iterator<Item = &proto::Mapped> {
        self.stored.identity.iter().chain(&self.stored.map)
    }
}

/// The settings of `WITH` that are sealed in the catalog, and that nothing repeats.
pub const KAFKA_SECRETS: [&str; 4] = ["sasl.username", "sasl.password", "ssl.key.pem", "ssl.key.password"];

/// The others. None names a file, a library or a command, or changes which messages are read.
pub const KAFKA_SETTINGS: [&str; 37] = [
    "security.protocol",
    "sasl.mechanism",
    "sasl.mechanisms",
    "ssl.ca.pem",
    "ssl.certificate.pem",
    "ssl.cipher.suites",
    "ssl.curves.list",
    "ssl.sigalgs.list",
    "ssl.endpoint.identification.algorithm",
    "enable.ssl.certificate.verification",
    "client.id",
    "client.rack",
    "check.crcs",
    "broker.address.family",
    "fetch.min.bytes",
    "fetch.max.bytes",
    "fetch.message.max.bytes",
    "max.partition.fetch.bytes",
    "message.max.bytes",
    "receive.message.max.bytes",
    "queued.min.messages",
    "queued.max.messages.kbytes",
    "fetch.wait.max.ms",
    "fetch.error.backoff.ms",
    "fetch.queue.backoff.ms",
    "session.timeout.ms",
    "heartbeat.interval.ms",
    "max.poll.interval.ms",
    "socket.timeout.ms",
    "socket.connection.setup.timeout.ms",
    "socket.keepalive.enable",
    "connections.max.idle.ms",
    "reconnect.backoff.ms",
    "reconnect.backoff.max.ms",
    "retry.backoff.ms",
    "metadata.max.age.ms",
    "topic.metadata.refresh.interval.ms",
];

/// How far one partition has been applied.
#[derive(Debug, Clone, Default, PartialEq, Eq)]
pub struct Position {
    /// Every offset before this one is done with.
    pub next: i64,
    /// The consumer that moved it last.
    pub consumer: u64,
    /// For Kafka, the cluster's id. For a group, the later offsets that have been handed out.
    pub detail: Bytes,
}

#[derive(Debug, Clone)]
pub struct Message {
    /// A topic of Quire's has only partition 0.
    pub partition: i32,
    pub offset: i64,
    pub key: Option<Bytes>,
    pub content: Content,
    /// Of a topic's message: its tenant, and its classification's level.
    pub labels: Option<(Option<String>, usize)>,
}

#[derive(Debug, Clone)]
pub enum Content {
    Value(Bytes),
    /// A Kafka message with no value.
    Tombstone,
    /// A topic's message whose payload is NULL.
    Null,
    /// Stands for the offsets from this one through its own, which were deleted before they were read.
    Lost(i64),
    /// No message: there is nothing more to read through its offset.
    Passed,
}

impl Message {
    pub fn bare(partition: i32, offset: i64, content: Content) -> Self {
        Self { partition, offset, key: None, content, labels: None }
    }

    pub fn payload(&self) -> Option<&Bytes> {
        if let Content::Value(payload) = &self.content { Some(payload) } else { None }
    }

    pub fn memory_bytes(&self) -> usize {
        size_of::<Self>() + self.payload().into_iter().chain(&self.key).map(Bytes::len).sum::<usize>()
    }
}
