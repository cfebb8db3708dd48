//! Runs each script in `sql/` twice: with its rows in the tail, and with them staged and compacted after every statement.
//!
//! Besides SQL, a script may say `restart`, which cuts the power; `login NAME`; and `names` before a query, to get its
//! column names.

use std::sync::Arc;

use async_trait::async_trait;
use quire_model::Error;
use quire_writer::Limits;
use sqllogictest::{AsyncDB, DBOutput, DefaultColumnType, Runner};
use tokio::sync::Mutex;

use crate::machine::Machine;
use crate::node::{Client, Running, run, tiny_limits, usual_limits};

struct Database {
    node: Arc<Mutex<Option<Running>>>,
    client: Client,
    flushes: bool,
}

#[async_trait]
impl AsyncDB for Database {
    type Error = Error;
    type ColumnType = DefaultColumnType;

    async fn run(&mut self, statement: &str) -> Result<DBOutput<DefaultColumnType>, Error> {
        let rows = if statement == "restart" {
            let mut node = self.node.lock().await;
            let restarted = node.take().unwrap().crash().await;
            self.client = node.insert(restarted).connect();
            Vec::new()
        } else if let Some(user) = statement.strip_prefix("login ") {
            self.client = self.node.lock().await.as_ref().unwrap().connect_as(user);
            Vec::new()
        } else if let Some(query) = statement.strip_prefix("names ") {
            vec![self.client.table(query).await?.0]
        } else {
            self.client.table(statement).await?.1
        };
        if self.flushes {
            let root = self.node.lock().await.as_ref().unwrap().connect();
            let may_write = async || self.client.attempt("SHOW transaction_read_only").await != Ok(vec!["on".into()]);
            let client = if self.client.user == "root" && may_write().await { &self.client } else { &root };
            if let Err(refusal) = client.attempt("COMPACT").await {
                assert!(["3D000", "25P02"].contains(&refusal.code.sqlstate()), "{refusal}");
            }
        }
        Ok(DBOutput::Rows { types: Vec::new(), rows })
    }

    async fn shutdown(&mut self) {}
}

fn run_scripts(limits: Limits, flushes: bool) {
    run(async move {
        let folder = std::fs::read_dir(concat!(env!("CARGO_MANIFEST_DIR"), "/../tests/sql")).unwrap();
        let (scripts, mut failures): (Vec<_>, _) = (folder.map(|entry| entry.unwrap().path()).collect(), Vec::new());
        for script in &scripts {
            let node = Arc::new(Mutex::new(Some(Running::start(&Machine::new(), limits).await.unwrap())));
            let mut runner = Runner::new(|| {
                let node = node.clone();
                async move {
                    let client = node.lock().await.as_ref().unwrap().connect();
                    Ok(Database { node, client, flushes })
                }
            });
            for record in sqllogictest::parse_file(script).unwrap() {
                failures.extend(runner.run_async(record).await.err().map(|failure| failure.display(false).to_string()));
            }
            node.lock().await.take().unwrap().cut_power().await;
        }
        assert!(!scripts.is_empty() && failures.is_empty(), "{}", failures.join("\n"));
    });
}

#[test]
fn every_script_holds_in_the_tail() {
    run_scripts(usual_limits(), false);
}

#[test]
fn every_script_holds_in_segments() {
    run_scripts(tiny_limits(), true);
}
