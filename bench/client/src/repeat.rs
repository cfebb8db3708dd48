//! Repeats one prepared statement on Quire or PostgreSQL, and adds up its answers so that they can be checked.

use std::collections::BTreeMap;
use std::sync::Arc;
use std::time::{Duration, Instant};

use arrow::array::{ArrayRef, AsArray, Int64Array, RecordBatch, RecordBatchOptions, StringArray};
use arrow::datatypes::{Float32Type, Int64Type, Schema};
use bytes::BytesMut;
use futures::TryStreamExt;
use futures::future::try_join_all;
use quire_cli::client::{Client, Prepared, UpdateHandle};
use serde_json::{Value, json};
use tokio::time::sleep_until;
use tokio_postgres::types::{IsNull, ToSql, Type, to_sql_checked};

use crate::{Outcome, on_wire, percentile};

/// A prime, so stepping by it visits every key, in a scattered order.
const STRIDE: i64 = 2_654_435_761;

#[derive(clap::Args)]
#[group(skip)]
pub struct Repeat {
    /// `$1` is a key, and `$2` a text of 100 bytes. A query's first column is a bigint
    #[arg(long)]
    statement: String,
    #[arg(long)]
    clients: i64,
    #[arg(long)]
    seconds: f64,
    /// Goes on for longer, if need be, to make this many calls
    #[arg(long, default_value_t = 0)]
    calls: i64,
    /// Calls a second; otherwise each follows the last at once
    #[arg(long)]
    rate: Option<f64>,
    /// Scatters the keys below this number; otherwise each is new
    #[arg(long)]
    keys: Option<i64>,
    /// Takes the keys from this list
    #[arg(long, value_delimiter = ',', conflicts_with = "keys")]
    among: Vec<i64>,
    /// An Arrow stream of one batch. A key then picks the row of parameters, and each key's answer is printed
    #[arg(long, value_parser = parameters)]
    parameters: Option<RecordBatch>,
}

fn parameters(path: &str) -> Outcome<RecordBatch> {
    Ok(quire_model::ipc::decode(std::fs::read(path)?.into())?.1.pop().ok_or("the stream has no batch")?)
}

/// One row of a column of integers, texts or vectors, in PostgreSQL's and pgvector's binary form.
#[derive(Debug)]
struct Cell<'a>(&'a ArrayRef, usize);

impl ToSql for Cell<'_> {
    fn to_sql(&self, ty: &Type, out: &mut BytesMut) -> Outcome<IsNull> {
        if let Some(numbers) = self.0.as_primitive_opt::<Int64Type>() {
            return numbers.value(self.1).to_sql(ty, out);
        }
        let Some(vectors) = self.0.as_fixed_size_list_opt() else {
            return self.0.as_string::<i32>().value(self.1).to_sql(ty, out);
        };
        out.extend_from_slice(&(vectors.value_length() << 16).to_be_bytes());
        let vector = vectors.value(self.1);
        vector
            .as_primitive::<Float32Type>()
            .values()
            .iter()
            .for_each(|part| out.extend_from_slice(&part.to_be_bytes()));
        Ok(IsNull::No)
    }

    fn accepts(_: &Type) -> bool {
        true
    }

    to_sql_checked!();
}

enum Prepare {
    QuireQuery(Box<Client>, Box<Prepared>),
    QuireWrite(Box<Client>, UpdateHandle),
    Postgres(tokio_postgres::Client, tokio_postgres::Statement),
}

#[derive(Default)]
struct Tally {
    /// Rows changed or returned.
    count: u64,
    key_sum: i64,
    value_sum: i64,
    latencies: Vec<Duration>,
    answers: BTreeMap<i64, Vec<i64>>,
}

impl Repeat {
    pub fn new(statement: &str, clients: i64, seconds: f64, keys: Option<i64>) -> Self {
        let statement = statement.into();
        Self { statement, clients, seconds, calls: 0, rate: None, keys, among: Vec::new(), parameters: None }
    }

    fn is_query(&self) -> bool {
        self.statement.starts_with("SELECT")
    }

    fn key(&self, step: i64) -> i64 {
        match self.among.len() as i64 {
            0 => self.keys.map_or(step, |keys| step * STRIDE % keys),
            listed => self.among[(step * STRIDE % listed) as usize],
        }
    }

    /// Waits until a call is due, and says when its latency starts. One that a slow call held up counts that wait.
    async fn turn(&self, started: Instant, step: i64) -> Instant {
        let Some(rate) = self.rate else { return Instant::now() };
        let due = started + Duration::from_secs_f64(step as f64 / rate);
        if due <= Instant::now() {
            return due;
        }
        sleep_until(due.into()).await;
        Instant::now()
    }

    async fn prepare(&self, url: &str, user: &str, password: &str) -> Outcome<Prepare> {
        if !url.starts_with("grpc") {
            let client = on_wire(url, user, password).await?;
            let statement = client.prepare(&self.statement).await?;
            return Ok(Prepare::Postgres(client, statement));
        }
        let mut client = Box::new(Client::log_in(url, &Default::default(), user, password).await?);
        client.set("durability", "sync").await?;
        client.set("result_cache", "off").await?;
        Ok(if self.is_query() {
            let prepared = client.prepare(&self.statement).await?;
            Prepare::QuireQuery(client, prepared.into())
        } else {
            let handle = client.prepare_update(&self.statement).await?;
            Prepare::QuireWrite(client, handle)
        })
    }

    async fn once(&self, prepared: &mut Prepare, key: i64, tally: &mut Tally) -> Outcome<()> {
        let body = format!("event {key:094}");
        let width = ["$1", "$2"].iter().filter(|name| self.statement.contains(**name)).count();
        let batch = || {
            let columns: [(_, ArrayRef); 2] =
                [("0", Arc::new(Int64Array::from(vec![key]))), ("1", Arc::new(StringArray::from(vec![body.as_str()])))];
            let one_row = RecordBatchOptions::new().with_row_count(Some(1));
            match width {
                _ if let Some(rows) = &self.parameters => Ok(rows.slice(key as usize, 1)),
                0 => RecordBatch::try_new_with_options(Arc::new(Schema::empty()), Vec::new(), &one_row),
                _ => RecordBatch::try_from_iter(columns.into_iter().take(width)),
            }
        };
        let values: &[&(dyn ToSql + Sync); 2] = &[&key, &body];
        match prepared {
            Prepare::QuireWrite(client, handle) => tally.count += client.update(handle, batch()?).await?,
            Prepare::QuireQuery(client, query) => {
                let mut rows = client.run_prepared(query, (width > 0).then(batch).transpose()?).await?.rows.batches;
                let mut answer = Vec::new();
                while let Some(rows) = rows.try_next().await? {
                    tally.count += rows.num_rows() as u64;
                    answer.extend(rows.column(0).as_primitive::<Int64Type>().iter().flatten());
                }
                tally.value_sum += answer.iter().sum::<i64>();
                tally.answers.extend(self.parameters.as_ref().map(|_| (key, answer)));
            }
            Prepare::Postgres(client, query) if self.is_query() => {
                let given = self.parameters.iter().flat_map(RecordBatch::columns).map(|all| Cell(all, key as usize));
                let rows = match self.parameters {
                    Some(_) => client.query_raw(&*query, given.collect::<Vec<_>>()).await?.try_collect().await?,
                    None => client.query(&*query, &values[..width]).await?,
                };
                let answer = rows.iter().map(|row| row.try_get(0)).collect::<Result<Vec<i64>, _>>()?;
                tally.count += answer.len() as u64;
                tally.value_sum += answer.iter().sum::<i64>();
                tally.answers.extend(self.parameters.as_ref().map(|_| (key, answer)));
            }
            Prepare::Postgres(client, write) => tally.count += client.execute(&*write, &values[..width]).await?,
        }
        tally.key_sum += key;
        Ok(())
    }

    /// Any error of any connection ends the run.
    pub async fn run(&self, url: &str, user: &str, password: &str) -> Outcome<Value> {
        let connections = try_join_all((0..self.clients).map(|_| self.prepare(url, user, password))).await?;
        let (started, length) = (Instant::now(), Duration::from_secs_f64(self.seconds));
        let runs = connections.into_iter().zip(0..).map(async |(mut prepared, first)| {
            let mut tally = Tally::default();
            for step in (first..).step_by(self.clients as usize) {
                let sent = self.turn(started, step).await;
                self.once(&mut prepared, self.key(step), &mut tally).await?;
                tally.latencies.push(sent.elapsed());
                if started.elapsed() >= length && step + self.clients >= self.calls {
                    break;
                }
            }
            Outcome::Ok(tally)
        });
        let (tallies, seconds) = (try_join_all(runs).await?, started.elapsed().as_secs_f64());
        let mut latencies: Vec<_> = tallies.iter().flat_map(|tally| &tally.latencies).copied().collect();
        latencies.sort_unstable();
        Ok(json!({
            "calls": latencies.len(),
            "count": tallies.iter().map(|tally| tally.count).sum::<u64>(),
            "key_sum": tallies.iter().map(|tally| tally.key_sum).sum::<i64>(),
            "value_sum": tallies.iter().map(|tally| tally.value_sum).sum::<i64>(),
            "answers": Vec::from_iter(tallies.iter().flat_map(|tally| &tally.answers)),
            "seconds": seconds,
            "p50": percentile(&latencies, 50),
            "p99": percentile(&latencies, 99),
        }))
    }
}
