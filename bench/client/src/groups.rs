//! `READ` and `ACK` in turn, with every offset checked.

use std::time::Instant;

use serde_json::{Value, json};
use tokio_postgres::Client;

use crate::Outcome;

#[derive(clap::Args)]
pub struct Drain {
    /// The offset that comes first
    #[arg(long)]
    first: i64,
    #[arg(long)]
    messages: i64,
    /// Of one `READ`
    #[arg(long)]
    limit: i64,
}

impl Drain {
    pub async fn run(&self, quire: &Client) -> Outcome<Value> {
        let read = quire.prepare("READ FROM events GROUP 'g' LIMIT $1").await?;
        let acknowledge = quire.prepare("ACK events GROUP 'g' OFFSETS $1::bigint[]").await?;
        let (started, mut next, end) = (Instant::now(), self.first, self.first + self.messages);
        while next < end {
            let rows = quire.query(&read, &[&self.limit.min(end - next)]).await?;
            let offsets = rows.iter().map(|row| row.try_get(0)).collect::<Result<Vec<i64>, _>>()?;
            let count = quire.execute(&acknowledge, &[&offsets]).await? as i64;
            if count == 0 || !offsets.iter().copied().eq(next..next + count) {
                return Err(
                    format!("expected offset {next}; read {:?}, and acknowledged {count}", offsets.first()).into()
                );
            }
            next += count;
        }
        Ok(json!({"seconds": started.elapsed().as_secs_f64()}))
    }
}
