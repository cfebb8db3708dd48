//! The proxy between the nodes, and before the store.
//!
//! A cut holds bytes back and closes nothing, as a broken link does. So what was sent during it may still arrive.

use std::collections::HashMap;
use std::net::SocketAddr;
use std::sync::Arc;
use std::time::Duration;

use parking_lot::Mutex;
use quire_model::{Error, Result};
use tokio::io::{AsyncReadExt, AsyncWriteExt};
use tokio::net::tcp::{ReadHalf, WriteHalf};
use tokio::net::{TcpListener, TcpStream};
use tokio::sync::{mpsc, watch};
use tokio::task::JoinSet;
use tokio::time::{Instant, sleep_until};

/// A node's number, or the store.
pub type Party = usize;
pub const STORE: Party = usize::MAX;

const CHUNK_BYTES: usize = 16 << 10;
const CHUNKS_UNDER_WAY: usize = 256;
const REFUSAL: &[u8] = b"HTTP/1.1 503 Service Unavailable\r\ncontent-length: 0\r\nconnection: close\r\n\r\n";

#[derive(Default, Clone)]
pub struct Conditions {
    /// Nothing passes from the first of a pair to the second.
    pub cuts: Vec<(Party, Party)>,
    /// Added to each call to the store.
    pub delay: Duration,
    /// The share of calls that the store never gets, and that fail with 503.
    pub failing: f64,
    /// The share of the store's replies that are lost with their connection.
    pub losing: f64,
}

#[derive(Default)]
pub struct Network {
    pub conditions: watch::Sender<Conditions>,
    pub(crate) processes: Mutex<HashMap<Party, u32>>,
}

enum End {
    Closed,
    Refused,
}

impl Network {
    /// Carries connections from one address to another, until the future is dropped. All nodes reach a peer at one
    /// address, so without `from` the caller is looked up.
    pub async fn open(
        self: &Arc<Self>,
        from: Option<Party>,
        (entry, to, exit): (SocketAddr, Party, SocketAddr),
    ) -> Result<impl Future<Output = ()> + use<>> {
        let listener = TcpListener::bind(entry).await.map_err(|cause| Error::from(cause).within(entry))?;
        let network = self.clone();
        Ok(async move {
            let mut connections = JoinSet::new();
            while let Ok((near, caller)) = listener.accept().await {
                while connections.try_join_next().is_some() {}
                let network = network.clone();
                connections.spawn(async move {
                    let from = from.or_else(|| network.owner(caller, entry))?;
                    network.carry(near, from, to, exit).await.ok()
                });
            }
        })
    }

    /// The node that has this end of a connection.
    fn owner(&self, local: SocketAddr, remote: SocketAddr) -> Option<Party> {
        let spelled = |address: SocketAddr| match address {
            SocketAddr::V4(at) => format!("{:08X}:{:04X}", u32::from_ne_bytes(at.ip().octets()), at.port()),
            SocketAddr::V6(_) => String::new(),
        };
        let (ends, table) =
            (format!("{} {}", spelled(local), spelled(remote)), std::fs::read_to_string("/proc/net/tcp"));
        let inode = table.as_ref().ok()?.lines().find(|line| line.contains(&ends))?.split_whitespace().nth(9)?;
        let socket = std::path::PathBuf::from(format!("socket:[{inode}]"));
        let holds = |process: u32| {
            let mut files = std::fs::read_dir(format!("/proc/{process}/fd")).into_iter().flatten().flatten();
            files.any(|file| file.path().read_link().is_ok_and(|target| target == socket))
        };
        self.processes.lock().iter().find(|(_, process)| holds(**process)).map(|(node, _)| *node)
    }

    async fn carry(&self, mut near: TcpStream, from: Party, to: Party, exit: SocketAddr) -> Result<()> {
        let mut far = TcpStream::connect(exit).await?;
        near.set_nodelay(true).and_then(|()| far.set_nodelay(true))?;
        let ((near_in, near_out), (far_in, far_out)) = (near.split(), far.split());
        let end = tokio::select! {
            end = self.pump(near_in, far_out, from, to) => end,
            end = self.pump(far_in, near_out, to, from) => end,
        };
        if let End::Refused = end? {
            near.write_all(REFUSAL).await?;
        }
        Ok(())
    }

    async fn pump(&self, mut source: ReadHalf<'_>, mut sink: WriteHalf<'_>, from: Party, to: Party) -> Result<End> {
        let (sender, mut under_way) = mpsc::channel(CHUNKS_UNDER_WAY);
        let read = async move {
            loop {
                let mut chunk = Vec::with_capacity(CHUNK_BYTES);
                let has_ended = source.read_buf(&mut chunk).await.unwrap_or(0) == 0;
                if sender.send((Instant::now(), chunk)).await.is_err() || has_ended {
                    return std::future::pending().await;
                }
            }
        };
        let write = async {
            let mut conditions = self.conditions.subscribe();
            while let Some((arrived, chunk)) = under_way.recv().await {
                let open = conditions.wait_for(|now| !now.cuts.contains(&(from, to))).await.map(|now| now.clone());
                let Conditions { delay, failing, losing, .. } = open.unwrap_or_default();
                let is_call = to == STORE && chunk.windows(10).take(2000).any(|word| word == b" HTTP/1.1\r");
                if is_call && rand::random_bool(failing) {
                    return Ok(End::Refused);
                }
                let is_reply = from == STORE && chunk.starts_with(b"HTTP/1.1 ");
                if chunk.is_empty() || (is_reply && rand::random_bool(losing)) {
                    break;
                }
                if to == STORE && !delay.is_zero() {
                    sleep_until(arrived + delay).await;
                }
                sink.write_all(&chunk).await?;
            }
            Ok(End::Closed)
        };
        tokio::select! { end = read => end, end = write => end }
    }
}
