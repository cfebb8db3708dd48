//! Messages of 200 bytes from librdkafka's mock cluster into a keyed table: by Quire's consumer, or by one that upserts
//! batches into PostgreSQL and stores its offsets with them.

use std::collections::BTreeMap;
use std::time::{Duration, Instant, SystemTime};

use futures::{StreamExt, TryStreamExt};
use rdkafka::consumer::{BaseConsumer, Consumer};
use rdkafka::mocking::MockCluster;
use rdkafka::producer::{BaseRecord, DefaultProducerContext, Producer, ThreadedProducer};
use rdkafka::{ClientConfig, Message};
use serde_json::{Value, json};
use tokio::sync::mpsc;
use tokio::time::{sleep, sleep_until};
use tokio_postgres::Client;

use crate::{Outcome, percentile};

const TOPIC: &str = "sales";
/// The mock keeps 5 MB of each.
const PARTITIONS: i32 = 64;
const MESSAGE_BYTES: usize = 200;
/// Of the consumer that writes to PostgreSQL.
const BATCH_MESSAGES: usize = 10_000;
const PATIENCE: Duration = Duration::from_secs(300);
/// For a latency, one message in so many is watched for.
const WATCHED_EVERY: i64 = 10;

#[derive(Clone, Copy, clap::ValueEnum)]
enum Way {
    /// Quire catches up on a full topic
    Quire,
    /// So does a consumer that writes to PostgreSQL
    Peer,
    /// Quire follows 1,000 messages a second
    Latency,
}

#[derive(clap::Args)]
pub struct Flow {
    way: Way,
    #[arg(long)]
    messages: i64,
}

#[derive(serde::Deserialize)]
struct Sale {
    id: i64,
    price: i64,
    buyer: Buyer,
    note: String,
}

#[derive(serde::Deserialize)]
struct Buyer {
    city: String,
}

/// Keys are distinct, and come in no order.
fn key(number: i64) -> i64 {
    number.wrapping_mul(0x9E37_79B9_7F4A_7C15_u64 as i64) & i64::MAX
}

fn send(producer: &ThreadedProducer<DefaultProducerContext>, number: i64) -> Outcome<()> {
    let (id, city) = (key(number), number % 1000);
    let mut value = format!(r#"{{"id": {id}, "price": {number}, "buyer": {{"city": "city {city}"}}, "note": ""#);
    (0..8).for_each(|word| value += &format!("{:016x} ", key(id + word)));
    value.truncate(MESSAGE_BYTES - 2);
    Ok(producer
        .send(BaseRecord::to(TOPIC).key(&id.to_string()).payload(&(value + "\"}")))
        .map_err(|(cause, _)| cause)?)
}

async fn define(quire: &Client, brokers: &str, fetch_wait_ms: u32) -> Outcome<()> {
    let definition = format!(
        "DEFINE KAFKA CONSUMER feed FROM '{brokers}' TOPIC '{TOPIC}' GROUP 'g' FORMAT json INTO sales IDENTITY id
        MAP price AS total, buyer.city AS city, note AS note ON FAILURE stop WITH ('fetch.wait.max.ms' = {fetch_wait_ms})"
    );
    Ok(quire.batch_execute(&definition).await?)
}

/// Waits until a query gives a row, and returns that.
async fn first_row(server: &Client, query: &str, pause: Duration) -> Outcome<tokio_postgres::Row> {
    let (query, deadline) = (server.prepare(query).await?, Instant::now() + PATIENCE);
    while Instant::now() < deadline {
        match server.query_opt(&query, &[]).await? {
            Some(row) => return Ok(row),
            None => sleep(pause).await,
        }
    }
    Err("the consumer does not finish".into())
}

impl Flow {
    pub async fn run(&self, server: &Client) -> Outcome<Value> {
        let kafka = MockCluster::new(1)?;
        kafka.create_topic(TOPIC, PARTITIONS, 1)?;
        let (brokers, mut config) = (kafka.bootstrap_servers(), ClientConfig::new());
        config.set("bootstrap.servers", &brokers).set("queue.buffering.max.messages", "0");
        let linger_ms = if let Way::Latency = self.way { "0" } else { "50" };
        let producer: ThreadedProducer<_> = config.set("linger.ms", linger_ms).create()?;
        server.batch_execute("CREATE TABLE sales (id bigint PRIMARY KEY, total bigint, city text, note text)").await?;
        let fill = || {
            (0..self.messages)
                .try_for_each(|number| send(&producer, number))
                .and_then(|()| Ok(producer.flush(PATIENCE)?))
        };
        let measured = match self.way {
            Way::Quire => fill().map(|()| self.by_quire(server, &brokers))?.await?,
            Way::Peer => fill().map(|()| self.by_peer(server, &brokers))?.await?,
            Way::Latency => self.latencies(server, &brokers, &producer).await?,
        };
        let held =
            server.query_one("SELECT count(*), sum(total)::bigint, count(DISTINCT city) FROM sales", &[]).await?;
        let expected = [self.messages, self.messages * (self.messages - 1) / 2, self.messages.min(1000)];
        if [0, 1, 2].map(|column| held.get::<_, i64>(column)) != expected {
            return Err(format!("the table does not hold the {} messages", self.messages).into());
        }
        let drop = if let Way::Peer = self.way { "DROP TABLE sales, offsets" } else { "DROP TABLE sales CASCADE" };
        Ok(server.batch_execute(drop).await.map(|()| measured)?)
    }

    /// The clock starts when the consumer has its partitions, which its first commit, of no rows, records. It ends with
    /// the last commit, so that asking for that need not take the cores from the consumer.
    async fn by_quire(&self, quire: &Client, brokers: &str) -> Outcome<Value> {
        let before: i64 = quire.query_one("SELECT coalesce(max(commit_id), 0) FROM system.commits", &[]).await?.get(0);
        define(quire, brokers, 100).await?;
        let commits = format!("FROM system.commits WHERE commit_id > {before}");
        let last =
            format!("SELECT max(committed_at) {commits} AND row_count > 0 HAVING sum(row_count) = {}", self.messages);
        let ended: SystemTime = first_row(quire, &last, Duration::from_millis(500)).await?.get(0);
        let first = quire
            .query_one(&format!("SELECT committed_at, row_count {commits} ORDER BY commit_id LIMIT 1"), &[])
            .await?;
        if first.get::<_, i64>(1) > 0 {
            return Err("the first commit has rows, so the start is not known".into());
        }
        Ok(json!({"seconds": ended.duration_since(first.get(0))?.as_secs_f64()}))
    }

    /// One thread polls and parses while the last batch is written. The clock starts with its first message.
    async fn by_peer(&self, postgres: &Client, brokers: &str) -> Outcome<Value> {
        let (mut config, (batches, mut ready)) = (ClientConfig::new(), mpsc::channel(2));
        config.set("bootstrap.servers", brokers).set("group.id", "g").set("auto.offset.reset", "earliest");
        config.set("enable.auto.commit", "false").set("fetch.queue.backoff.ms", "10").set("fetch.wait.max.ms", "100");
        let (consumer, messages): (BaseConsumer, _) = (config.create()?, self.messages as usize);
        consumer.subscribe(&[TOPIC])?;
        let polling = std::thread::spawn(move || {
            let (mut started, mut sales, mut offsets) = (None, Vec::<Sale>::new(), BTreeMap::new());
            for (count, message) in (1..=messages).zip(consumer.iter()) {
                let (message, _) = (message?, started.get_or_insert_with(Instant::now));
                sales.push(serde_json::from_slice(message.payload().unwrap_or_default())?);
                offsets.insert(message.partition(), message.offset() + 1);
                if sales.len() == BATCH_MESSAGES || count == messages {
                    batches.blocking_send((std::mem::take(&mut sales), std::mem::take(&mut offsets)))?;
                }
            }
            Outcome::Ok((started.ok_or("no message came")?, consumer))
        });
        postgres.batch_execute("CREATE TABLE offsets (part int PRIMARY KEY, next bigint)").await?;
        let upsert = "WITH moved AS (INSERT INTO offsets SELECT * FROM unnest($5::int[], $6::bigint[])
                ON CONFLICT (part) DO UPDATE SET next = excluded.next)
            INSERT INTO sales SELECT * FROM unnest($1::bigint[], $2::bigint[], $3::text[], $4::text[])
            ON CONFLICT (id) DO UPDATE SET total = excluded.total, city = excluded.city, note = excluded.note";
        let upsert = postgres.prepare(upsert).await?;
        while let Some((sales, offsets)) = ready.recv().await {
            let (ids, prices): (Vec<_>, Vec<_>) = sales.iter().map(|sale| (sale.id, sale.price)).unzip();
            let (cities, notes): (Vec<_>, Vec<_>) = sales.iter().map(|sale| (&sale.buyer.city, &sale.note)).unzip();
            let (partitions, nexts): (Vec<i32>, Vec<i64>) = offsets.into_iter().unzip();
            postgres.execute(&upsert, &[&ids, &prices, &cities, &notes, &partitions, &nexts]).await?;
        }
        let (started, _consumer) = polling.join().map_err(|_| "the consumer has panicked")??;
        Ok(json!({"seconds": started.elapsed().as_secs_f64()}))
    }

    /// From the call that produces a message until a read by key finds its row.
    async fn latencies(
        &self,
        quire: &Client,
        brokers: &str,
        producer: &ThreadedProducer<DefaultProducerContext>,
    ) -> Outcome<Value> {
        // The mock holds an empty fetch for this long even if a message comes, which a real broker does not.
        define(quire, brokers, 1).await?;
        let seen = |number| format!("SELECT 1 FROM sales WHERE id = {}", key(number));
        send(producer, 0)?;
        first_row(quire, &seen(0), Duration::from_millis(25)).await?;
        let (read, started) =
            (quire.prepare("SELECT total FROM sales WHERE id = $1").await?, tokio::time::Instant::now());
        let (due, (watch, mut watched)) =
            (|number| started + Duration::from_millis(number as u64), mpsc::unbounded_channel());
        let produce = async move {
            for number in 1..self.messages {
                sleep_until(due(number)).await;
                if number % WATCHED_EVERY == 0 {
                    watch.send((number, Instant::now()))?;
                }
                send(producer, number)?;
            }
            Outcome::Ok(())
        };
        let until_visible = async |(number, sent): (i64, Instant)| {
            while quire.query_opt(&read, &[&key(number)]).await?.is_none() && sent.elapsed() < PATIENCE {
                sleep(Duration::from_micros(500)).await;
            }
            Outcome::Ok(sent.elapsed())
        };
        let each =
            futures::stream::poll_fn(|context| watched.poll_recv(context)).map(until_visible).buffer_unordered(100);
        let ((), mut latencies) = futures::try_join!(produce, each.try_collect::<Vec<_>>())?;
        first_row(
            quire,
            &format!("SELECT 1 FROM sales HAVING count(*) = {}", self.messages),
            Duration::from_millis(25),
        )
        .await?;
        latencies.sort_unstable();
        Ok(json!({"p50": percentile(&latencies, 50), "p99": percentile(&latencies, 99)}))
    }
}
