//! Takes one consumer's messages to their table, a batch at a time. Each batch is a statement of the consumer's definer.

use std::collections::BTreeMap;
use std::panic::AssertUnwindSafe;
use std::sync::Arc;
use std::sync::atomic::Ordering;
use std::time::Duration;

use arrow::compute::concat_batches;
use futures::FutureExt;
use quire_connectors::{Mapped, Mapping};
use quire_model::names::quoted;
use quire_model::settings::{Durability, Settings};
use quire_model::streams::Consumer;
use quire_model::{Code, Error, Result, error};
use quire_query::Scope;
use quire_query::syntax::{Action, Parsed, Statement, Write};
use quire_query::write::{Basis, Batch, Report, inputs_of};

use super::kafka::KafkaFeed;
use super::topic::TopicFeed;
use super::{DOOR, Run};
use crate::login::Identity;
use crate::{Connection, Reader, Request, unless_unpinned};

const MAX_MESSAGES: usize = 1 << 17;
const PAUSES: [Duration; 2] = [Duration::from_millis(10), Duration::from_secs(2)];

/// The consumer's definer, logged in.
pub(super) struct Definer<'a> {
    pub reader: &'a Reader,
    pub consumer: &'a Arc<Consumer>,
    connection: Connection,
}

impl<'a> Definer<'a> {
    fn of(reader: &'a Reader, consumer: &'a Arc<Consumer>) -> Result<Self> {
        let (catalog, stored) = (reader.catalog(), &consumer.stored);
        let user = catalog.principals.with_id(stored.definer).map(|user| Identity::of_user(&catalog, &user.name, None));
        let settings = Settings {
            location: catalog
                .location_of(consumer.branch)
                .ok_or_else(|| error!(UnknownDatabase, "the branch has been dropped"))?,
            durability: Durability::Sync,
            source: DOOR.into(),
            collector: format!("{} {}", consumer.kind().words(), consumer.name),
            confidence: stored.confidence,
            classification: stored.classification.clone(),
            purpose: stored.purpose.clone(),
            ..Settings::default()
        };
        let identity = user.unwrap_or_else(|| Err(error!(WrongLogin, "the user has been dropped")))?;
        Ok(Self { reader, consumer, connection: Connection::new(identity, DOOR, settings) })
    }

    pub async fn scope(&self) -> Result<Scope> {
        // A wait for the lease would otherwise be recorded as a refused statement.
        self.reader.lease.held().await?;
        self.reader.catalog_scope(&self.connection, &[]).await
    }

    /// About the most that one batch holds.
    pub fn batch_bytes(&self) -> usize {
        self.reader.engine.sizes.group_bytes
    }
}

enum Feed {
    Topic(TopicFeed),
    Kafka(Box<KafkaFeed>),
}

struct Applier<'a> {
    run: &'a Run,
    definer: Definer<'a>,
    feed: Feed,
    mapping: Arc<Mapping>,
    /// How many messages the next batch may have.
    limit: usize,
    /// A message that was refused as a batch of its own, by its partition and offset.
    refused: Option<((i32, i64), Error)>,
}

/// Whether trying again can help, with no change by anyone.
fn is_passing(error: &Error) -> bool {
    use Code::{Conflict, DiskFull, Io, OutOfMemory, OutcomeUnknown, QueueFull, Unavailable};
    [Conflict, DiskFull, Io, OutOfMemory, OutcomeUnknown, QueueFull, Unavailable].contains(&error.code)
}

impl Run {
    pub(super) async fn consume(self: Arc<Self>, reader: Arc<Reader>) {
        let work = AssertUnwindSafe(async { Applier::new(&self, &reader)?.apply_all().await }).catch_unwind();
        let mut halt = work.await.unwrap_or_else(|_| Err(crate::interrupt::crashed())).err();
        if let Some(cause) = halt.take_if(|_| !self.stop.is_cancelled()) {
            let cause = match cause.code {
                Code::WrongLogin => error!(WrongLogin, "the consumer's definer has been dropped or disabled"),
                _ => cause,
            };
            // The reason may quote a message, which is not for the log.
            tracing::warn!(consumer = self.consumer.name, sqlstate = cause.code.sqlstate(), "a consumer has stopped");
            *self.error.lock() = Some(cause);
        }
        self.stop.cancel();
    }
}

impl<'a> Applier<'a> {
    fn new(run: &'a Run, reader: &'a Reader) -> Result<Self> {
        let (definer, consumer, catalog) = (Definer::of(reader, &run.consumer)?, &run.consumer, reader.catalog());
        let table = catalog.table_with(consumer.branch, consumer.table());
        let inputs =
            inputs_of(table.ok_or_else(|| error!(UnknownTable, "the consumer's table has been dropped"))?, consumer)?;
        let paths = consumer.mapped().zip(inputs).map(|(mapped, (_, ty))| (&mapped.path[..], ty));
        let mapping = Arc::new(Mapping::new(paths, consumer.stored.identity.len()));
        let feed = match consumer.kafka() {
            Some(source) => Feed::Kafka(KafkaFeed::start(&definer, mapping.clone(), source, &run.members)?.into()),
            None => Feed::Topic(TopicFeed::new(mapping.clone(), run.members[0].clone())),
        };
        Ok(Self { run, definer, feed, mapping, limit: MAX_MESSAGES, refused: None })
    }

    /// An error is a reason to halt.
    async fn apply_all(mut self) -> Result<()> {
        let (stop, mut pause) = (&self.run.stop, PAUSES[0]);
        while !stop.is_cancelled() {
            match self.apply_next().await {
                Ok(()) => (pause, *self.run.error.lock()) = (PAUSES[0], None),
                Err(cause) if is_passing(&cause) => {
                    if let Feed::Kafka(feed) = &mut self.feed {
                        feed.doubt_positions();
                    }
                    // To lose a race with another reader is no fault, unless it goes on.
                    *self.run.error.lock() =
                        Some(cause).filter(|cause| cause.code != Code::Conflict || pause == PAUSES[1]);
                    stop.run_until_cancelled(tokio::time::sleep(pause)).await;
                    pause = (2 * pause).min(PAUSES[1]);
                }
                Err(cause) => return Err(cause),
            }
        }
        Ok(())
    }

    /// Also succeeds if no message has come for a while, or if the batch is to be tried again in halves.
    async fn apply_next(&mut self) -> Result<()> {
        let (lease, limit) = (
            &self.definer.reader.lease,
            self.limit.min(self.definer.batch_bytes() / self.mapping.least_bytes()).max(1),
        );
        let next = async {
            let session = lease.view().session;
            let next = match &mut self.feed {
                Feed::Topic(feed) => feed.next(&self.definer, limit).await,
                Feed::Kafka(feed) => feed.next(&self.definer, limit).await,
            };
            next.map_err(|cause| unless_unpinned(lease, session, cause))
        };
        let Some((pieces, basis)) = self.run.stop.run_until_cancelled(next).await.transpose()?.flatten() else {
            return Ok(());
        };
        let count: usize = pieces.iter().map(|piece| piece.messages.len()).sum();
        let first = (pieces[0].messages[0].partition, pieces[0].messages[0].offset);
        let refused = self.refused.take().filter(|(place, _)| *place == first).map(|(_, fault)| fault);
        let (was_refused, _applying) = (refused.is_some(), self.run.applying.lock().await);
        match self.apply(&pieces, basis, refused).await {
            Ok(Report { taken, applied, quarantined, halt, loss }) => {
                if let Feed::Kafka(feed) = &mut self.feed {
                    feed.applied(taken)?;
                }
                self.run
                    .counts
                    .iter()
                    .zip([applied, quarantined])
                    .for_each(|(count, more)| _ = count.fetch_add(more, Ordering::Relaxed));
                loss.into_iter().for_each(|loss| *self.run.loss.lock() = Some(loss));
                self.limit = (2 * self.limit).min(MAX_MESSAGES);
                return halt.map_or(Ok(()), Err);
            }
            // Some refusals, such as a repeated unique value, come only when all the rows are together.
            Err(fault) if fault.is_of_rows() && count > 1 => self.limit = count / 2,
            Err(fault) if fault.is_of_rows() && !was_refused => self.refused = Some((first, fault)),
            Err(cause) => {
                self.limit = if cause.code == Code::OutOfMemory { count.div_ceil(2) } else { self.limit };
                return Err(cause);
            }
        }
        Ok(())
    }

    /// `refused` is the fault of the first message.
    async fn apply(&self, pieces: &[Arc<Mapped>], basis: Basis, refused: Option<Error>) -> Result<Report> {
        let Definer { reader, consumer, connection } = &self.definer;
        let cells = concat_batches(pieces[0].cells.schema_ref(), pieces.iter().map(|piece| &piece.cells))?;
        let (mut messages, mut faults) = (Vec::with_capacity(cells.num_rows()), BTreeMap::new());
        for piece in pieces {
            faults.extend(piece.faults.iter().map(|(place, fault)| (messages.len() + place, fault.clone())));
            messages.extend_from_slice(&piece.messages);
        }
        faults.extend(refused.map(|fault| (0, fault)));
        let batch = Batch { consumer: (*consumer).clone(), messages, basis, cells, faults, report: Default::default() };
        let (batch, catalog) = (Arc::new(batch), reader.catalog());
        let table = catalog.table_with(consumer.branch, consumer.table()).map_or("", |table| &table.name);
        let text =
            format!("{} {} INTO {}", consumer.kind().words().to_uppercase(), quoted(&consumer.name), quoted(table));
        let statement = Parsed::of(text, Statement::Write(Write::of(table.into(), Action::Consume(batch.clone()))));
        let outcome = reader
            .execute(connection, Request { cancel: self.run.stop.clone(), ..Request::new(statement.into()) })
            .await;
        match outcome {
            // The table has just been renamed.
            Err(cause) if cause.code == Code::UnknownTable => Err(Error { code: Code::Conflict, ..cause }),
            outcome => outcome.map(|_| batch.report.lock().clone()),
        }
    }
}
