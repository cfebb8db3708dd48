//! Kafka, through librdkafka. Quire's stored positions say where to read; Kafka's own offsets are only kept up for others.

mod member;

use std::collections::BTreeMap;
use std::time::{Duration, Instant};

pub use member::{Assignment, Event, Health, Member};
use parking_lot::Mutex;
use quire_model::names::{printable, shown};
use quire_model::streams::KAFKA_SECRETS;
use quire_model::{Error, Result, error, refuse};
use rdkafka::config::RDKafkaLogLevel;
use rdkafka::consumer::{BaseConsumer, Consumer, ConsumerContext};
use rdkafka::error::{KafkaError, RDKafkaErrorCode};
use rdkafka::{ClientConfig, ClientContext, Offset, TopicPartitionList};

/// What `WITH` may change.
const DEFAULTS: [(&str, &str); 7] = [
    ("client.id", "quire"),
    // A dead reader's partitions move after this long.
    ("session.timeout.ms", "10000"),
    // A new partition is found after this long.
    ("topic.metadata.refresh.interval.ms", "5000"),
    ("fetch.wait.max.ms", "100"),
    ("fetch.queue.backoff.ms", "10"),
    ("queued.max.messages.kbytes", "16384"),
    ("reconnect.backoff.max.ms", "5000"),
];

/// What it may not.
const FIXED: [(&str, &str); 6] = [
    ("enable.auto.commit", "false"),
    ("enable.auto.offset.store", "false"),
    ("auto.offset.reset", "error"),
    ("isolation.level", "read_committed"),
    ("enable.metrics.push", "false"),
    ("log.thread.name", "false"),
];

/// Others need a file, a command or another service.
const MECHANISMS: [&str; 3] = ["PLAIN", "SCRAM-SHA-256", "SCRAM-SHA-512"];

/// A topic, and how to reach it. The settings hold secrets.
#[derive(Clone)]
pub struct Kafka {
    pub brokers: Vec<String>,
    pub topic: String,
    pub group: String,
    pub settings: BTreeMap<String, String>,
}

/// The first offset of a partition that Kafka still has, and the one after its last committed message.
pub type Span = std::ops::Range<i64>;

/// Keeps librdkafka's words for its last error, which say more than the code does.
#[derive(Default)]
struct Listener(Mutex<Option<String>>);

impl ClientContext for Listener {
    fn log(&self, _: RDKafkaLogLevel, facility: &str, text: &str) {
        // A broker that hangs up is not reported as an error.
        if facility == "FAIL" {
            *self.0.lock() = Some(text.into());
        }
    }

    fn error(&self, error: KafkaError, reason: &str) {
        // It only sums up the errors before it.
        if error.rdkafka_error_code() != Some(RDKafkaErrorCode::AllBrokersDown) {
            *self.0.lock() = Some(reason.into());
        }
    }
}

impl ConsumerContext for Listener {}

/// A short secret stays where it is only a part of a word, since the spoilt word would give it away.
fn starred(text: &str, secret: &str) -> String {
    let (mut pieces, is_word) = (text.split(secret), |c: char| c.is_alphanumeric());
    let first = pieces.next().unwrap_or_default().to_owned();
    pieces.fold(first, |done, next| {
        let is_inside = secret.len() < 8 && (done.ends_with(is_word) || next.starts_with(is_word));
        done + if is_inside { secret } else { "***" } + next
    })
}

impl Kafka {
    /// It names neither brokers nor a group.
    fn config(&self) -> ClientConfig {
        let mut config = ClientConfig::new();
        config.set_log_level(RDKafkaLogLevel::Info);
        // The bundled OpenSSL does not know where this system keeps its roots.
        let roots = (!self.settings.contains_key("ssl.ca.pem")).then_some(("ssl.ca.location", "probe"));
        let given = self.settings.iter().map(|(name, value)| (name.as_str(), value.as_str()));
        for (name, value) in DEFAULTS.into_iter().chain(given).chain(FIXED).chain(roots) {
            config.set(name, value);
        }
        config
    }

    fn without_secrets(&self, text: impl ToString) -> String {
        let secrets =
            KAFKA_SECRETS.iter().filter_map(|name| self.settings.get(*name)).filter(|secret| !secret.is_empty());
        let mut secrets = Vec::from_iter(secrets);
        secrets.sort_by_key(|secret| std::cmp::Reverse(secret.len()));
        printable(&secrets.into_iter().fold(text.to_string(), |text, secret| starred(&text, secret)))
    }

    fn trouble(&self, cause: impl ToString) -> Error {
        error!(Unavailable, "Kafka: {}", self.without_secrets(cause))
    }

    /// Refuses settings that librdkafka would. It connects to nothing.
    pub fn check(&self) -> Result<()> {
        let setting = |name: &str| self.settings.get(name).map(String::as_str);
        let mechanisms = Vec::from_iter(["sasl.mechanism", "sasl.mechanisms"].into_iter().filter_map(setting));
        let uses_sasl = setting("security.protocol").is_some_and(|name| name.to_lowercase().starts_with("sasl"));
        if (uses_sasl && mechanisms.is_empty()) || !mechanisms.iter().all(|name| MECHANISMS.contains(name)) {
            refuse!(BadParameter, "WITH needs 'sasl.mechanism' to be one of {}", MECHANISMS.join(", "));
        }
        let made = self.config().set("group.id", &self.group).create_with_context(Listener::default());
        made.map(|_: BaseConsumer<Listener>| ()).map_err(|cause| match cause {
            KafkaError::ClientConfig(_, why, name, _) => {
                error!(BadParameter, "WITH {}: {}", shown(&name), self.without_secrets(why))
            }
            other => error!(BadParameter, "WITH: {}", self.without_secrets(other)),
        })
    }

    /// Asks the brokers for each partition's span, without joining the group.
    pub fn spans(&self, within: Duration) -> Result<BTreeMap<i32, Span>> {
        let (deadline, mut config) = (Instant::now() + within, self.config());
        let client = config.set("bootstrap.servers", self.brokers.join(",")).create_with_context(Listener::default());
        let client: BaseConsumer<Listener> = client.map_err(|cause| self.trouble(cause))?;
        let ask = || {
            let metadata = client.fetch_metadata(Some(&self.topic), within)?;
            if let Some(code) = metadata.topics().iter().find_map(|topic| topic.error()) {
                return Err(KafkaError::MetadataFetch(code.into()));
            }
            let partitions = metadata.topics().iter().flat_map(|topic| topic.partitions()).map(|one| one.id());
            self.spans_of(&client, &Vec::from_iter(partitions), deadline.saturating_duration_since(Instant::now()))
        };
        ask().map_err(|cause| {
            client.poll(Duration::ZERO);
            self.trouble(client.context().0.lock().take().unwrap_or_else(|| cause.to_string()))
        })
    }

    fn spans_of<C: ConsumerContext>(
        &self,
        client: &BaseConsumer<C>,
        partitions: &[i32],
        within: Duration,
    ) -> Result<BTreeMap<i32, Span>, KafkaError> {
        if partitions.is_empty() {
            return Ok(BTreeMap::new());
        }
        // As times, these two stand for a partition's ends, and one request to each leader asks for all of its partitions.
        let [firsts, ends] = [Offset::Beginning, Offset::End].map(|end| {
            client.offsets_for_times(self.list(partitions.iter().map(|partition| (*partition, end)))?, within)
        });
        let (firsts, ends) = (firsts?, ends?);
        let offset = |list: &TopicPartitionList, partition: i32| match list.find_partition(&self.topic, partition) {
            Some(found) if let Offset::Offset(offset) = found.offset() => found.error().map(|()| offset),
            found => found
                .map_or(Ok(()), |found| found.error())
                .and(Err(KafkaError::OffsetFetch(RDKafkaErrorCode::NoOffset))),
        };
        partitions.iter().map(|one| Ok((*one, offset(&firsts, *one)?..offset(&ends, *one)?))).collect()
    }

    fn list(&self, offsets: impl Iterator<Item = (i32, Offset)>) -> Result<TopicPartitionList, KafkaError> {
        TopicPartitionList::from_topic_map(&offsets.map(|(one, offset)| ((self.topic.clone(), one), offset)).collect())
    }
}

#[cfg(test)]
mod tests {
    #[test]
    fn a_secret_is_starred_and_words_that_only_hold_it_are_kept() {
        assert_eq!(super::starred("a: sasl failed for 'a'", "a"), "***: sasl failed for '***'");
    }
}
