//! The Postgres wire protocol, version 3.0.
//!
//! `pgwire` encodes and decodes the messages. The conversation is Quire's own, since it bounds what a connection
//! holds, logs in against a stored verifier, and sees a client leave while its statement runs.

mod copy_in;
mod copy_out;
mod copy_rows;
mod decode;
mod encode;
mod link;
mod login;
mod portals;
mod prepared;
mod results;
mod session;

use std::collections::HashMap;
use std::sync::Arc;

use futures::StreamExt;
use parking_lot::Mutex;
use quire_model::{Result, refuse};
use quire_reader::Reader;
use tokio_util::sync::CancellationToken;
use tokio_util::task::TaskTracker;

use crate::port::sockets;
use crate::{Port, Tls};

const DOOR: &str = "postgres";
/// Of those that have logged in.
const MAX_CONNECTIONS: usize = 2000;

/// A process number and a secret. With them, another connection cancels this one's statement.
type Key = (i32, i32);
/// What cancels the statement that a connection is running.
type Running = Arc<Mutex<Option<CancellationToken>>>;

struct Postgres {
    reader: Arc<Reader>,
    tls: Option<Tls>,
    connections: Mutex<HashMap<Key, Running>>,
    stop: CancellationToken,
}

/// A connection's place among them.
struct Listed<'a> {
    door: &'a Postgres,
    key: Key,
    running: Running,
}

/// Serves until `stop`, and then until the statements under way have ended.
pub async fn serve(reader: Arc<Reader>, Port { listener, tls }: Port, stop: CancellationToken) -> Result<()> {
    let (door, tasks) = (Arc::new(Postgres { reader, tls, connections: Mutex::default(), stop }), TaskTracker::new());
    let converse = |socket| {
        let door = door.clone();
        tasks.spawn(async move { login::converse(&door, socket).await });
        std::future::ready(())
    };
    sockets(listener).take_until(door.stop.cancelled()).for_each(converse).await;
    tasks.close();
    tasks.wait().await;
    Ok(())
}

impl Postgres {
    fn list(&self) -> Result<Listed<'_>> {
        let (mut connections, running) = (self.connections.lock(), Running::default());
        if connections.len() >= MAX_CONNECTIONS {
            refuse!(TooManyConnections, "a reader has at most {MAX_CONNECTIONS} Postgres connections");
        }
        let key = (rand::random_range(1..i32::MAX), rand::random());
        connections.insert(key, running.clone());
        Ok(Listed { door: self, key, running })
    }

    fn cancel(&self, key: Key) {
        let running = self.connections.lock().get(&key).and_then(|running| running.lock().clone());
        running.iter().for_each(CancellationToken::cancel);
    }
}

impl Drop for Listed<'_> {
    fn drop(&mut self) {
        self.door.connections.lock().remove(&self.key);
    }
}
