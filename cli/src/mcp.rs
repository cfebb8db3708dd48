//! `quire mcp`.

use std::sync::Arc;

use async_trait::async_trait;
use quire_doors::mcp::{self, Database, READ_ONLY, check_stands_alone};
use quire_doors::parameters;
use quire_model::{Code, Result};
use quire_reader::{Rows, syntax};
use tokio::sync::Mutex;

use crate::arguments::Connect;
use crate::client::Client;

struct Connected {
    to: Connect,
    /// `None` after a login has ended and the next has failed.
    client: Mutex<Option<Client>>,
}

pub async fn run(to: Connect) -> Result<()> {
    let database = Arc::new(Connected { client: Some(Client::connect(&to).await?).into(), to });
    let outcome = mcp::serve_here(database.clone()).await;
    if let Some(client) = database.client.lock().await.take() {
        client.close().await;
    }
    outcome
}

impl Connected {
    async fn attempt(&self, client: &mut Option<Client>, sql: &str, parameters: &str, may_write: bool) -> Result<Rows> {
        let client = match client {
            Some(client) => client,
            None => client.insert(Client::connect(&self.to).await?),
        };
        client.set_header("source", "mcp");
        client.set_header(READ_ONLY, if may_write { "off" } else { "on" });
        Ok(client.run_with(sql, |names| parameters::from_json(names, parameters)).await?.rows)
    }
}

#[async_trait]
impl Database for Connected {
    async fn run(&self, sql: &str, parameters: &str, may_write: bool) -> Result<Rows> {
        // One that does not parse is sent all the same, for the server to refuse and record.
        syntax::parse(sql).map_or(Ok(()), |parsed| check_stands_alone(&parsed.statement))?;
        let client = &mut *self.client.lock().await;
        match self.attempt(client, sql, parameters, may_write).await {
            // An assistant can be idle for longer than a login lasts. Nothing has run, so it may be sent again.
            Err(refusal)
                if refusal.code == Code::WrongLogin
                    && let Some(ended) = client.take() =>
            {
                ended.close().await;
                self.attempt(client, sql, parameters, may_write).await
            }
            outcome => outcome,
        }
    }
}
