//! Topics, groups and consumers, and what they keep others from dropping.

use std::collections::BTreeMap;
use std::sync::Arc;

use quire_model::access::Access;
use quire_model::catalog;
use quire_model::names::{self, shown};
use quire_model::streams::{Consumer, Defined, KAFKA_SECRETS};
use quire_model::{Code, Field, FieldId, Result, SystemField, Table, TableId, error, limits, refuse};
use quire_proto::consumer::Source;
use quire_proto::entry::Kind;
use quire_proto::mapped::Target;
use quire_proto::{ConsumerGroup, Entry, KafkaSource, Mapped, Right, Topic};

use super::{Proposal, exists, free_name, new_table, unless};
use crate::Scope;
use crate::syntax::{Feed, NewConsumer, Streaming};
use crate::write::Input;

const LEASE_MICROS: i64 = 30_000_000;
const DELIVERIES: u32 = 5;
/// Of a cluster. Each may have threads, connections and a queue on a reader.
const MAX_CONSUMERS: usize = 1_000;
const MAX_BROKERS: usize = 100;
const MAX_SETTING_BYTES: usize = 256 << 10;

pub(super) fn change(scope: &Scope, change: &Streaming) -> Result<Proposal> {
    let (catalog, branch) = (&scope.catalog, scope.branch()?.id);
    match change {
        Streaming::Topic { name, retain_micros, if_not_exists } => match free_name(scope, name) {
            Err(taken) if taken.code == Code::Exists => unless(*if_not_exists, taken),
            free => {
                free.and(new_table(scope, &Table::new_topic(name, Topic { retain_micros: *retain_micros })?, false))
            }
        },
        Streaming::Group { name, topic, lease_micros, deliveries, if_not_exists } => {
            let topic = catalog.topic(branch, topic)?;
            if catalog.group(branch, topic, name).is_ok() {
                return unless(*if_not_exists, exists("consumer group", name));
            }
            Ok(Proposal::of(Vec::new(), vec![group(scope, topic, name, *lease_micros, *deliveries)?]))
        }
        Streaming::DropGroup { name, topic, if_exists } => {
            let group = match catalog.topic(branch, topic).and_then(|topic| catalog.group(branch, topic, name)) {
                Err(unknown) => return unless(*if_exists && unknown.code != Code::WrongKind, unknown),
                Ok(group) => group,
            };
            if let Some(consumer) = catalog.consumers(branch).find(|consumer| consumer.group() == Some(group.id)) {
                refuse!(DependedOn, "{} reads that group; drop it first", named(consumer));
            }
            Ok(Proposal::of(vec![entry_of(group)], Vec::new()))
        }
        Streaming::Consumer(new) if catalog.consumer(branch, new.feed.kind(), &new.name).is_ok() => {
            unless(new.if_not_exists, exists(new.feed.kind().words(), &new.name))
        }
        Streaming::Consumer(new) => consumer(scope, new),
        // `START` is a change even if the consumer was not stopped: it makes one that has halted try again.
        Streaming::Switch { kind, name, stops, if_exists } => match catalog.consumer(branch, *kind, name) {
            Err(unknown) => unless(*if_exists, unknown),
            Ok(consumer) => {
                let stored = Kind::Consumer(quire_proto::Consumer { is_stopped: *stops, ..consumer.stored.clone() });
                Ok(Proposal::of(Vec::new(), vec![catalog::entry(branch.0, consumer.id, name, stored)]))
            }
        },
        Streaming::DropConsumer { kind, name, if_exists } => match catalog.consumer(branch, *kind, name) {
            Err(unknown) => unless(*if_exists, unknown),
            Ok(consumer) => Ok(Proposal::of(vec![entry_of(consumer)], Vec::new())),
        },
    }
}

fn entry_of<T>(defined: &Defined<T>) -> Entry {
    Entry { parent: defined.branch.0, id: defined.id, ..Entry::default() }
}

fn named(consumer: &Consumer) -> String {
    format!("{} {}", consumer.kind().words(), shown(&consumer.name))
}

/// It gets the catalog's next id.
fn group(scope: &Scope, topic: &Table, name: &str, lease: Option<i64>, deliveries: Option<u32>) -> Result<Entry> {
    let (lease_micros, deliveries) = (lease.unwrap_or(LEASE_MICROS), deliveries.unwrap_or(DELIVERIES));
    let stored = Kind::Group(ConsumerGroup { topic: topic.id.0, lease_micros, deliveries });
    names::check(name)?;
    scope.notes.named(&topic.name);
    Ok(catalog::entry(scope.branch()?.id.0, scope.catalog.next_id, name, stored))
}

fn consumer(scope: &Scope, new: &NewConsumer) -> Result<Proposal> {
    let (catalog, branch, table) = (&scope.catalog, scope.branch()?.id, scope.table(&new.table)?);
    names::check(&new.name)?;
    if table.topic.is_some() {
        refuse!(WrongKind, "{} is a topic, which has no key for a consumer to upsert by", shown(&table.name));
    }
    crate::write::check_own_rows(table)?;
    if catalog.all_consumers().count() >= MAX_CONSUMERS {
        refuse!(Limit, "a cluster has at most {MAX_CONSUMERS} consumers");
    }
    // A token's roles last only as long as the token.
    let definer = catalog.principals.user(&scope.access.user.name).filter(|user| {
        let access = Access::new(&catalog.principals, (*user).clone(), &[]);
        access.has(Right::Admin, scope.database)
    });
    let definer = definer.ok_or_else(|| {
        error!(Denied, "a consumer runs as its definer, who must be a defined user, and an admin by grants alone")
    })?;
    let (mut identity, mut put) = (mapping(table, new)?, Vec::new());
    let source = match &new.feed {
        Feed::Kafka { brokers, settings } => Source::Kafka(kafka(scope, new, brokers, settings)?),
        Feed::Topic => {
            let topic = catalog.topic(branch, &new.topic)?;
            let known = catalog.group(branch, topic, &new.group).map(|group| group.id);
            let is_rival = |other: &&Arc<Consumer>| other.group() == known.clone().ok() && other.table() != table.id;
            if let Some(other) = catalog.consumers(branch).find(is_rival).filter(|_| known.is_ok()) {
                refuse!(InUse, "{} takes that group's messages to another table; give another GROUP", named(other));
            }
            put.extend(known.is_err().then(|| group(scope, topic, &new.group, None, None)).transpose()?);
            Source::Group(known.unwrap_or(catalog.next_id))
        }
    };
    let stored = quire_proto::Consumer {
        source: Some(source),
        table: table.id.0,
        map: identity.split_off(table.key.len()),
        identity,
        quarantines: new.quarantines,
        parallelism: new.parallelism,
        is_stopped: false,
        definer: definer.id,
        purpose: scope.settings.purpose.clone(),
        classification: scope.settings.classification.clone(),
        confidence: scope.settings.confidence,
    };
    put.push(catalog::entry(branch.0, catalog.next_id + put.len() as u64, &new.name, Kind::Consumer(stored)));
    Ok(Proposal::of(Vec::new(), put))
}

/// The key's fields, and then those of `MAP`.
fn mapping(table: &Table, new: &NewConsumer) -> Result<Vec<Mapped>> {
    let key = Vec::from_iter(table.fields_with(&table.key).map(|field| &field.name));
    if key.len() != new.identity.len() {
        let key = Vec::from_iter(key.iter().map(|name| shown(name))).join(", ");
        refuse!(
            BadReference,
            "IDENTITY names one member for each field of the key of table {}: {key}",
            shown(&table.name)
        );
    }
    if new.map.len() > limits::FIELDS {
        refuse!(TooManyFields, "MAP names at most {} fields", limits::FIELDS);
    }
    let mut pairs = Vec::from_iter(new.identity.iter().zip(key));
    // `MAP` may repeat what `IDENTITY` says, which is all that it can say of a table with no other field.
    let others = new.map.iter().map(|(path, field)| (path, field)).filter(|pair| !pairs.contains(pair));
    pairs.extend(Vec::from_iter(others));
    let inputs = Input::listed(table, pairs.iter().map(|(_, field)| field.as_str()))?;
    if inputs.iter().any(|input| input.is(SystemField::Source.id())) {
        refuse!(Generated, "a consumer sets _source itself, to the message's topic and offset");
    }
    let is_needed = |field: &&Field| field.not_null && field.default.is_none() && !field.serial;
    if let Some(field) =
        table.fields.iter().filter(is_needed).find(|field| !inputs.iter().any(|input| input.is(field.id)))
    {
        refuse!(BadDefinition, "field {} is NOT NULL and has no default, so MAP must name it", shown(&field.name));
    }
    let mapped = pairs.into_iter().zip(inputs).map(|((path, _), input)| {
        let target = match input {
            Input::Field(field) => Target::Field(field.id.0),
            Input::Undeclared(name) => Target::Undeclared(name),
        };
        Mapped { path: path.clone(), target: Some(target) }
    });
    Ok(mapped.collect())
}

fn kafka(
    scope: &Scope,
    new: &NewConsumer,
    brokers: &[String],
    settings: &BTreeMap<String, String>,
) -> Result<KafkaSource> {
    let (topic, group) = (new.topic.clone(), new.group.clone());
    let is_plain = |text: &str, marks: &str| text.chars().all(|c| c.is_ascii_alphanumeric() || marks.contains(c));
    if !(1..250).contains(&topic.len()) || !is_plain(&topic, "._-") {
        refuse!(BadName, "{} is no Kafka topic: its name has up to 249 letters, digits, dots, _ and -", shown(&topic));
    }
    names::check(&group)?;
    let brokers = Vec::from_iter(brokers.iter().flat_map(|list| list.split(',')).map(|one| one.trim().to_owned()));
    let is_address = |broker: &String| {
        let (host, port) = broker.rsplit_once(':').unwrap_or_default();
        (1..256).contains(&host.len()) && is_plain(host, ".-_:[]") && port.parse::<u16>().is_ok_and(|port| port > 0)
    };
    if let Some(place) = brokers.iter().position(|broker| !is_address(broker)) {
        refuse!(BadParameter, "broker {} is not written 'host:port'", place + 1);
    }
    if brokers.len() > MAX_BROKERS || settings.values().any(|value| value.len() > MAX_SETTING_BYTES) {
        refuse!(
            Limit,
            "a consumer has at most {MAX_BROKERS} brokers, and {} KiB in a setting",
            MAX_SETTING_BYTES >> 10
        );
    }
    // Two in one group would each get some partitions, and two of one table would share their positions.
    let (place, catalog) = ((scope.branch()?.id, scope.table(&new.table)?.id), &scope.catalog);
    let is_rival = |other: &Consumer, its: &KafkaSource| {
        let is_near = catalog.children(scope.database).any(|(_, branch)| branch == other.branch.0);
        (&its.topic, &its.group) == (&topic, &group)
            && ((other.branch, other.table()) == place
                || (is_near && its.brokers.iter().any(|one| brokers.contains(one))))
    };
    if let Some(other) = catalog.all_consumers().find(|other| other.kafka().is_some_and(|its| is_rival(other, its))) {
        refuse!(InUse, "{}, on this branch or another, has that topic and group; give another GROUP", named(other));
    }
    let (secrets, settings): (BTreeMap<_, _>, _) =
        settings.clone().into_iter().partition(|(name, _)| KAFKA_SECRETS.contains(&name.as_str()));
    let seal = |(name, value): (String, String)| Ok((name, scope.engine.governance.sealer.seal(&value)?.into()));
    Ok(KafkaSource { brokers, topic, group, settings, secrets: secrets.into_iter().map(seal).collect::<Result<_>>()? })
}

/// The groups and consumers that go with these tables.
pub(super) fn resting_on(scope: &Scope, dropped: &[TableId], cascade: bool) -> Result<Vec<Entry>> {
    let (catalog, branch) = (&scope.catalog, scope.branch()?.id);
    let groups = Vec::from_iter(dropped.iter().flat_map(|topic| catalog.groups(branch, *topic)));
    let consumers = Vec::from_iter(catalog.consumers(branch).filter(|consumer| {
        dropped.contains(&consumer.table()) || groups.iter().any(|group| consumer.group() == Some(group.id))
    }));
    if let (Some(consumer), false) = (consumers.first(), cascade) {
        refuse!(DependedOn, "{} uses what would be dropped; drop it first, or add CASCADE", named(consumer));
    }
    Ok(groups.into_iter().map(|group| entry_of(group)).chain(consumers.into_iter().map(|one| entry_of(one))).collect())
}

/// Refuses a change that takes away a field that a consumer fills, or declares one that it fills in `doc`.
pub(super) fn check_uses(scope: &Scope, proposal: &Proposal) -> Result<()> {
    for entry in &proposal.put {
        let Some(Kind::Table(after)) = &entry.kind else { continue };
        let is_lost = |mapped: &Mapped| match &mapped.target {
            Some(Target::Field(id)) => {
                SystemField::with_id(FieldId(*id)).is_none() && !after.fields.iter().any(|field| field.id == *id)
            }
            Some(Target::Undeclared(name)) => after.fields.iter().any(|field| field.name == *name),
            None => false,
        };
        let mut filling =
            scope.catalog.all_consumers().filter(|one| (one.branch.0, one.stored.table) == (entry.parent, entry.id));
        if let Some(consumer) = filling.find(|consumer| consumer.mapped().any(is_lost)) {
            refuse!(DependedOn, "{} fills that field; drop it first", named(consumer));
        }
    }
    Ok(())
}
