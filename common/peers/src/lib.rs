//! How a role reaches another: directly within its process, and over tonic in any other.
//!
//! [`Peers`] has the services of all roles. It takes each request to the node that is to answer it, and follows a
//! change of that node for a bounded time. Then the request fails with `57P03` if it had no effect, or else `40003`.

mod coordinators;
mod door;
mod exchange;
mod requests;
mod roles;
mod route;
mod wire;

use std::sync::{Arc, OnceLock, Weak};
use std::time::Duration;

use axum::http::{Request, Response};
use futures::future::BoxFuture;
use parking_lot::Mutex;
use quire_model::{Result, error};
use quire_proto::{Coordinator, Indexer, Node, Reader, Remote, Voter, Writer};
use quire_store::Lease;
use tonic::body::Body;

use crate::requests::Requests;
pub use crate::wire::{Tunnel, Wire};

/// How many leases a request waits for a node that can answer it. A failover takes little more than one.
const PATIENCE_LEASES: u32 = 3;

pub struct Peers {
    pub own: Own,
    lease: Lease,
    /// Absent on a node that has no peers.
    wire: Option<Arc<Wire>>,
    /// The one that answered last comes first.
    coordinators: Mutex<Vec<String>>,
    requests: Requests,
}

/// The roles of this process, as they start.
#[derive(Default)]
pub struct Own {
    pub coordinator: Slot<dyn Coordinator>,
    pub voter: Slot<dyn Voter>,
    pub writer: Slot<dyn Writer>,
    pub indexer: Slot<dyn Indexer>,
    pub reader: Slot<dyn Reader>,
    pub node: Slot<dyn Node>,
    /// Runs parts of other readers' queries.
    pub worker: Slot<Worker>,
}

pub type Worker = dyn Fn(Request<Body>) -> BoxFuture<'static, Response<Body>> + Send + Sync;

pub struct Slot<Role: ?Sized>(OnceLock<Weak<Role>>);

impl<Role: ?Sized> Default for Slot<Role> {
    fn default() -> Self {
        Self(OnceLock::new())
    }
}

impl<Role: ?Sized> Slot<Role> {
    pub fn fill(&self, role: Arc<Role>) {
        self.0.get_or_init(|| Arc::downgrade(&role));
    }

    fn get(&self) -> Result<Arc<Role>> {
        self.0.get().and_then(Weak::upgrade).ok_or_else(|| error!(Unavailable, "the node does not run that role now"))
    }
}

impl Peers {
    pub fn new(lease: Lease, wire: Option<Wire>) -> Arc<Self> {
        let (own, coordinators, requests) = Default::default();
        Arc::new(Self { own, lease, wire: wire.map(Arc::new), coordinators, requests })
    }

    fn patience(&self) -> Duration {
        if self.wire.is_some() { PATIENCE_LEASES * self.lease.length() } else { Duration::ZERO }
    }

    /// A node's role: this process's own, or else the one at that address.
    fn reach<Role: ?Sized>(
        &self,
        node: &str,
        own: &Slot<Role>,
        far: fn(Arc<Remote>) -> Arc<Role>,
    ) -> Result<Arc<Role>> {
        match self.wire.as_ref().filter(|_| node != self.lease.node()) {
            Some(wire) => Ok(far(Arc::new(wire.to(node)))),
            None => own.get(),
        }
    }

    /// To another reader's [`Worker`].
    pub async fn tunnel(&self, node: &str) -> Result<Tunnel> {
        self.wire.as_ref().ok_or_else(|| error!(Unavailable, "the node has no peers"))?.tunnel(node).await
    }

    pub fn voter(&self, node: &str) -> Result<Arc<dyn Voter>> {
        self.reach(node, &self.own.voter, |far| far)
    }
}
