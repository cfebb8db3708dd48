//! What a consumer is doing: the readers tell their part, its positions are read, and its source is asked for its end.

use std::collections::BTreeMap;
use std::sync::Arc;
use std::time::Duration;

use futures::future::join_all;
use futures::{StreamExt, TryStreamExt, stream};
use quire_model::streams::{Consumer, ConsumerKind};
use quire_model::threads::blocking;
use quire_model::{Error, Result};
use quire_proto::{ConsumersReply, ConsumersRequest, Member, Role};
use quire_query::write::{group_progress, kafka_positions};
use quire_query::{Rows, Scope};
use serde_json::{Value, json};

use crate::Reader;

/// For a reader's answer, and for Kafka's.
const PATIENCE: Duration = Duration::from_millis(1500);
const ASKED_AT_ONCE: usize = 8;

impl Reader {
    pub(crate) async fn consumer_info(&self, scope: &Scope, kind: ConsumerKind, name: Option<&str>) -> Result<Rows> {
        scope.require_admin("INFO for a consumer")?;
        let (catalog, branch, view) = (&scope.catalog, scope.branch()?.id, self.lease.view());
        let mut consumers = match name {
            Some(name) => vec![catalog.consumer(branch, kind, name)?.clone()],
            None => catalog.consumers(branch).filter(|consumer| consumer.kind() == kind).cloned().collect(),
        };
        consumers.sort_by(|a, b| a.name.cmp(&b.name));
        let ask = |Member { name, .. }: &Member| {
            let request = ConsumersRequest { node: name.clone(), catalog_version: catalog.version };
            let (node, reply) =
                (name.clone(), tokio::time::timeout(PATIENCE, self.engine.cluster.readers.consumers(request)));
            async move { (node, reply.await.ok().and_then(Result::ok)) }
        };
        let replies = join_all(Vec::from_iter(view.roster.serving(Role::Reader).map(ask))).await;
        let each = Vec::from_iter(consumers.iter().map(|consumer| self.running(scope, consumer, &replies)));
        let running: Vec<_> = stream::iter(each).buffered(ASKED_AT_ONCE).try_collect().await?;
        quire_query::consumer_rows(scope, &Vec::from_iter(consumers.iter().zip(running)))
    }

    async fn running(
        &self,
        scope: &Scope,
        consumer: &Arc<Consumer>,
        replies: &[(String, Option<ConsumersReply>)],
    ) -> Result<Value> {
        let (positions, lag) = self.standing(scope, consumer).await?;
        let told =
            || replies.iter().filter_map(|(node, reply)| Some((node, reply.as_ref()?.consumers.get(&consumer.id)?)));
        let nodes = Vec::from_iter(told().filter(|(_, progress)| progress.is_running).map(|(node, _)| node));
        let silent =
            replies.iter().find(|(_, reply)| reply.is_none()).map(|(node, _)| format!("reader {node} does not answer"));
        // A reader on which it has halted knows the most.
        let errors = told().filter(|(_, progress)| progress.last_error.is_some());
        let last_error = errors
            .min_by_key(|(_, progress)| progress.is_running)
            .and_then(|(_, progress)| progress.last_error.clone());
        let unseen = silent.or(lag.as_ref().err().map(Error::to_string)).filter(|_| !consumer.stored.is_stopped);
        Ok(json!({
            "state": if nodes.is_empty() { "stopped" } else { "running" },
            "applied": told().map(|(_, progress)| progress.applied).sum::<u64>(),
            "quarantined": told().map(|(_, progress)| progress.quarantined).sum::<u64>(),
            "last_error": last_error.or(unseen),
            "positions": positions,
            "lag": lag.ok(),
            "nodes": nodes,
        }))
    }

    /// By partition, the next offset. Then how many are yet to be applied, or why that is not known.
    async fn standing(&self, scope: &Scope, consumer: &Consumer) -> Result<(BTreeMap<i32, i64>, Result<i64>)> {
        let Some(source) = consumer.kafka() else {
            let (next, lag) = group_progress(scope, consumer).await?;
            return Ok(([(0, next as i64)].into(), Ok(lag as i64)));
        };
        let (stored, kafka) = (kafka_positions(scope, consumer).await?, self.kafka(source));
        let positions = BTreeMap::from_iter(stored.into_iter().map(|(partition, position)| (partition, position.next)));
        let lag = blocking(move || kafka?.spans(PATIENCE)).await.map(|spans| {
            spans.into_iter().map(|(one, span)| (span.end - positions.get(&one).unwrap_or(&span.start)).max(0)).sum()
        });
        Ok((positions, lag))
    }
}
