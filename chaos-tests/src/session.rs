//! A client's connection, which is made again when it is lost, and which waits for no answer without a bound.

use std::time::Duration;

use futures::TryStreamExt;
use quire_cli::client::Client;
use quire_model::convert::value_text;
use quire_model::{Code, Error, Result, error};
use tokio::time::{Instant, sleep, timeout};

/// An answer that takes longer than this many leases is a hang.
const PATIENCE_LEASES: u32 = 15;
/// A compaction makes a hundred calls to the store and more, one after another, and a slow store delays each.
pub const UPKEEP_PATIENCES: u32 = 6;
const TRY_EVERY: Duration = Duration::from_millis(100);

#[derive(Clone)]
pub struct Door {
    pub url: String,
    /// Every user's.
    pub password: String,
    pub lease: Duration,
}

impl Door {
    pub fn patience(&self) -> Duration {
        PATIENCE_LEASES * self.lease
    }
}

pub struct Session {
    pub door: Door,
    pub patience: Duration,
    user: &'static str,
    branch: &'static str,
    client: Option<Client>,
}

/// Tries until it succeeds, or else returns the last error.
pub async fn eventually<T>(within: Duration, mut attempt: impl AsyncFnMut() -> Result<T>) -> Result<T> {
    let (deadline, mut last) = (Instant::now() + within, error!(Cancelled, "no answer"));
    while let Ok(outcome) = tokio::time::timeout_at(deadline, attempt()).await {
        match outcome {
            Ok(outcome) => return Ok(outcome),
            Err(cause) => last = cause,
        }
        sleep(TRY_EVERY).await;
        if Instant::now() >= deadline {
            break;
        }
    }
    Err(last.within(format!("still after {within:?}")))
}

impl Session {
    pub fn new(door: Door, user: &'static str, branch: &'static str) -> Self {
        Self { patience: door.patience(), door, user, branch, client: None }
    }

    pub fn close(&mut self) {
        self.client = None;
    }

    pub async fn with<T>(&mut self, work: impl AsyncFnOnce(&mut Client) -> Result<T>) -> Result<T> {
        let (patience, Self { door, user, branch, client: kept, .. }) = (self.patience, self);
        let attempt = async {
            let mut client = match kept.take() {
                Some(client) => client,
                None => {
                    let mut client = Client::log_in(&door.url, &Default::default(), user, &door.password).await?;
                    client.set("branch", branch).await.map_err(of_lost_login).map(|()| client)?
                }
            };
            let outcome = work(&mut client).await.map_err(of_lost_login);
            *kept = Some(client).filter(|_| !matches!(outcome, Err(Error { code: Code::ConnectionLost, .. })));
            outcome
        };
        timeout(patience, attempt).await.unwrap_or_else(|_| Err(error!(Cancelled, "no answer within {patience:?}")))
    }

    /// The result's values, row after row.
    pub async fn values(&mut self, statement: &str) -> Result<Vec<String>> {
        let run = async |client: &mut Client| client.run(statement).await?.rows.batches.try_collect::<Vec<_>>().await;
        let mut values = Vec::new();
        for batch in self.with(run).await? {
            for row in 0..batch.num_rows() {
                values.extend(batch.columns().iter().map(|column| value_text(column, row)));
            }
        }
        Ok(values)
    }

    pub async fn numbers(&mut self, statement: &str) -> Result<Vec<i64>> {
        numbers(&self.values(statement).await?)
    }
}

pub fn numbers(values: &[String]) -> Result<Vec<i64>> {
    values.iter().map(|value| value.parse().map_err(|_| error!(Internal, "{value:?} is no number"))).collect()
}

/// A reader that has restarted knows no earlier login, and may have done so between a statement and its result.
fn of_lost_login(cause: Error) -> Error {
    if cause.code == Code::WrongLogin { Error { code: Code::ConnectionLost, ..cause } } else { cause }
}
