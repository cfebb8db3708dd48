//! L2: the blocks that other readers hold.
//!
//! A file has two owners on the ring. Any other reader asks one of them, which reads the store if it must. An owner asks
//! only for what the other holds, and tells it of what it has read from the store. So when a reader joins or leaves, each
//! file keeps an owner that has its blocks.

use std::collections::HashMap;
use std::sync::Arc;
use std::time::Duration;

use bytes::Bytes;
use parking_lot::Mutex;
use quire_model::{Code, Error};
use quire_proto::{BlocksReply, BlocksRequest, BlocksWanted, File, Refusal};
use tokio::sync::Semaphore;
use tokio::time::{Instant, timeout};

use crate::Ring;

/// For a peer's answer, which may take it a read of the store.
const PATIENCE: Duration = Duration::from_millis(400);
const PATIENCE_A_BLOCK: Duration = Duration::from_millis(20);
/// A peer that has failed is not asked for this long.
const SHUNNED_FOR: Duration = Duration::from_secs(10);
/// Beyond this many at a time, the other owner is not told.
const MAX_TELLING: usize = 256;

#[async_trait::async_trait]
pub trait Peers: Send + Sync + 'static {
    fn own_name(&self) -> &str;
    /// The readers that serve now, each with its session.
    fn readers(&self) -> Vec<(String, u64)>;
    async fn blocks_of(&self, request: BlocksRequest) -> Result<BlocksReply, Refusal>;
}

pub(crate) struct Neighbours {
    peers: Arc<dyn Peers>,
    known: Mutex<Known>,
    telling: Arc<Semaphore>,
}

#[derive(Default)]
struct Known {
    readers: Vec<(String, u64)>,
    ring: Arc<Ring>,
    shunned_until: HashMap<String, Instant>,
}

impl Neighbours {
    pub fn new(peers: Arc<dyn Peers>) -> Self {
        Self { peers, known: Mutex::default(), telling: Semaphore::new(MAX_TELLING).into() }
    }

    pub fn ring(&self) -> Arc<Ring> {
        let (readers, mut known) = (self.peers.readers(), self.known.lock());
        if known.readers != readers {
            let ring = Ring::new(readers.iter().map(|(name, _)| name.clone()).collect()).into();
            *known = Known { readers, ring, shunned_until: HashMap::new() };
        }
        known.ring.clone()
    }

    /// Whom to ask for a file's blocks, and for what. A node that is asked by another never passes that on.
    pub fn whom(&self, file: &File, is_asked: bool) -> Option<(String, BlocksWanted)> {
        let (ring, own) = (self.ring(), self.peers.own_name());
        let (owners, known) = (ring.owners(&file.path), self.known.lock());
        let is_owner = is_asked || owners.iter().any(|owner| *owner == own);
        let may_ask = |owner: &&String| {
            *owner != own && known.shunned_until.get(*owner).is_none_or(|until| *until <= Instant::now())
        };
        let wanted = if is_owner { BlocksWanted::Held } else { BlocksWanted::All };
        owners.into_iter().find(may_ask).map(|owner| (owner.clone(), wanted))
    }

    /// The blocks that it gave, by number. They are not checked yet.
    pub async fn ask(
        &self,
        (node, wanted): (String, BlocksWanted),
        file: &File,
        numbers: Vec<u32>,
    ) -> Vec<(u32, Bytes)> {
        let patience = PATIENCE + PATIENCE_A_BLOCK * numbers.len() as u32;
        let request = BlocksRequest { node: node.clone(), file: Some(file.clone()), numbers, wanted: wanted.into() };
        match timeout(patience, self.peers.blocks_of(request)).await.map(|reply| reply.map_err(Error::from)) {
            Ok(Ok(reply)) => return reply.blocks.into_iter().collect(),
            // That is the file's fault.
            Ok(Err(cause)) if cause.code == Code::Damaged => {}
            _ => _ = self.known.lock().shunned_until.insert(node, Instant::now() + SHUNNED_FOR),
        }
        Vec::new()
    }

    /// Has the other owner fetch them too, in the background.
    pub fn tell(&self, node: String, file: &File, numbers: Vec<u32>) {
        let Ok(place) = self.telling.clone().try_acquire_owned() else { return };
        let request = BlocksRequest { node, file: Some(file.clone()), numbers, wanted: BlocksWanted::Kept.into() };
        let peers = self.peers.clone();
        tokio::spawn(async move { drop((timeout(SHUNNED_FOR, peers.blocks_of(request)).await, place)) });
    }
}
