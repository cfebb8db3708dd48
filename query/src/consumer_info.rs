//! `INFO FOR … CONSUMER`: what the catalog says of a consumer, beside what the readers say.

use std::sync::Arc;

use arrow::array::{ArrayRef, RecordBatch, StringViewArray};
use arrow::datatypes::{Schema, SchemaRef};
use futures::{StreamExt, stream};
use quire_model::streams::Consumer;
use quire_model::{Result, TableId, Type, error};
use serde_json::{Value, json};

use crate::output::client_schema;
use crate::write::inputs_of;
use crate::{Rows, Scope};

fn columns() -> Schema {
    let json = ["declared", "running", "guarantees"].map(|name| Type::Json.arrow_field(name, true));
    Schema::new([&[Type::String.arrow_field("name", true)][..], &json].concat())
}

pub fn consumer_columns() -> SchemaRef {
    client_schema(columns().fields())
}

/// Each consumer comes with its `running`.
pub fn consumer_rows(scope: &Scope, consumers: &[(&Arc<Consumer>, Value)]) -> Result<Rows> {
    let row = |(consumer, running): &(&Arc<Consumer>, Value)| {
        let [declared, guarantees] = [declared(scope, consumer)?, guarantees(consumer)];
        Ok([consumer.name.clone(), declared.to_string(), running.to_string(), guarantees.to_string()])
    };
    let rows = consumers.iter().map(row).collect::<Result<Vec<_>>>()?;
    let column =
        |place: usize| Arc::new(StringViewArray::from_iter_values(rows.iter().map(|row| &row[place]))) as ArrayRef;
    let batch = RecordBatch::try_new(columns().into(), (0..4).map(column).collect())?;
    Ok(Rows::for_clients(&columns(), stream::iter([Ok(batch)]).boxed()))
}

fn declared(scope: &Scope, consumer: &Consumer) -> Result<Value> {
    let (catalog, stored) = (&scope.catalog, &consumer.stored);
    let table =
        |id| catalog.table_with(consumer.branch, id).ok_or_else(|| error!(Damaged, "a consumer's table is missing"));
    let mut declared = match (consumer.kafka(), consumer.group().and_then(|group| catalog.group_with(group))) {
        (Some(kafka), _) => {
            let mut with = kafka.settings.clone();
            with.extend(kafka.secrets.keys().map(|name| (name.clone(), "***".into())));
            json!({"brokers": kafka.brokers, "topic": kafka.topic, "group": kafka.group, "format": "json", "with": with})
        }
        (_, Some(group)) => json!({"topic": table(TableId(group.stored.topic))?.name, "group": group.name}),
        _ => json!({}),
    };
    let (into, paths) = (table(consumer.table())?, consumer.mapped().map(|mapped| mapped.path.join(".")));
    let mut pairs = inputs_of(into, consumer)?.into_iter().map(|(field, _)| field).zip(paths);
    declared["into"] = into.name.clone().into();
    declared["identity"] = pairs.by_ref().take(stored.identity.len()).map(|(_, path)| path).collect();
    declared["map"] = pairs.collect();
    declared["on_failure"] = if stored.quarantines { "quarantine" } else { "stop" }.into();
    declared["parallelism"] = stored.parallelism.into();
    declared["state"] = if stored.is_stopped { "stopped" } else { "started" }.into();
    declared["definer"] = catalog.principals.with_id(stored.definer).map(|user| user.name.clone()).into();
    Ok(declared)
}

fn guarantees(consumer: &Consumer) -> Value {
    let (order, positions) = match consumer.kafka() {
        Some(_) => ("within a partition", "stored with the rows, and committed to Kafka once they are durable"),
        None => ("within the topic", "stored with the rows"),
    };
    let bad_message = match consumer.stored.quarantines {
        true => "set aside once in system.dead_letters, in the same commit",
        false => "stops the consumer, after the messages before it",
    };
    json!({
        "delivery": "exactly once",
        "order": order,
        "positions": positions,
        "durability": "sync",
        "bad_message": bad_message,
    })
}
