//! Calls to other processes. A peer that has gone silent is found by HTTP/2's pings, so a call may take any time.

use std::collections::HashMap;
use std::sync::Arc;
use std::time::Duration;

use async_trait::async_trait;
use axum::http::uri::PathAndQuery;
use axum::http::{self, HeaderMap};
use bytes::{Buf, BufMut, Bytes};
use futures::FutureExt;
use futures::future::{BoxFuture, Shared};
use hmac::{Hmac, KeyInit, Mac};
use parking_lot::Mutex;
use prost::Message;
use quire_model::{Code, Error, Result, error};
use quire_proto::{Refusal, Remote, Transport};
use quire_store::Lease;
use quire_telemetry::{TRACEPARENT, Trace};
use tokio::sync::OnceCell;
use tonic::body::Body;
use tonic::client::Grpc;
use tonic::codec::{Codec, DecodeBuf, Decoder, EncodeBuf, Encoder};
use tonic::metadata::AsciiMetadataValue;
use tonic::transport::{Channel, ClientTlsConfig, Endpoint};
use tonic::{Request, Status};
use tower::ServiceExt;
use tower::util::BoxCloneSyncService;

use crate::exchange::{self, Broken, Exchange};

pub(crate) const TOKEN: &str = "x-quire-peer";
pub(crate) const CLUSTER: &str = "x-quire-cluster";
/// It rises when a node of the version before could no longer work with this one.
pub(crate) const VERSION: (&str, u32) = ("x-quire-peer-version", 1);
pub(crate) const WINDOW_BYTES: u32 = 8 << 20;

/// All who wait for a connection share its one attempt.
type Connecting = Shared<BoxFuture<'static, Result<Connection>>>;

#[derive(Clone)]
struct Connection {
    channel: Channel,
    /// Opened by the first call that it carries.
    exchange: Arc<OnceCell<Exchange>>,
}

/// Rows and blocks have a connection of their own, so that they hold up no lease and no commit.
#[derive(Clone, Copy, PartialEq, Eq, Hash)]
enum Traffic {
    Control,
    Bulk,
}

/// Takes HTTP/2 requests to a peer, with the cluster's secret.
pub type Tunnel = BoxCloneSyncService<http::Request<Body>, http::Response<Body>, tonic::transport::Error>;

pub struct Wire {
    /// Stands for the secret, which itself is never sent.
    pub(crate) token: AsciiMetadataValue,
    tls: Option<ClientTlsConfig>,
    lease: Lease,
    channels: Mutex<HashMap<(String, Traffic), Connecting>>,
}

impl Wire {
    pub fn new(secret: &str, tls: Option<ClientTlsConfig>, lease: Lease) -> Result<Self> {
        let keyed =
            Hmac::<sha2::Sha256>::new_from_slice(secret.as_bytes()).map_err(|cause| error!(Internal, "{cause}"))?;
        let token = hex::encode(keyed.chain_update(TOKEN).finalize().into_bytes());
        let token = token.parse().map_err(|cause| error!(Internal, "{cause}"))?;
        Ok(Self { token, tls, lease, channels: Mutex::default() })
    }

    pub(crate) fn to(self: &Arc<Self>, node: &str) -> Remote {
        Remote(Box::new(Line { wire: self.clone(), node: node.into() }))
    }

    /// The cluster and its generation, once this node has joined.
    pub(crate) fn cluster(&self) -> Option<AsciiMetadataValue> {
        let view = self.lease.view();
        view.roster.cluster.as_ref().and_then(|cluster| format!("{}/{}", cluster.id, cluster.generation).parse().ok())
    }

    /// How often a connection is pinged, and how long the answer may take.
    pub(crate) fn pings(&self) -> (Duration, Duration) {
        (self.lease.length() / 4, self.lease.length() / 2)
    }

    fn credentials(&self) -> HeaderMap {
        let mut credentials = tonic::metadata::MetadataMap::new();
        credentials.insert(TOKEN, self.token.clone());
        self.cluster().map(|cluster| credentials.insert(CLUSTER, cluster));
        credentials.insert(VERSION.0, VERSION.1.into());
        let traceparent = Trace::current().traceparent().and_then(|text| text.parse().ok());
        traceparent.map(|traceparent| credentials.insert(TRACEPARENT, traceparent));
        credentials.into_headers()
    }

    pub(crate) async fn tunnel(&self, node: &str) -> Result<Tunnel> {
        let (connecting, credentials) = (self.channel(node, Traffic::Bulk), self.credentials());
        let connection = connecting.clone().await.inspect_err(|_| self.forget(node, Traffic::Bulk, &connecting))?;
        Ok(Tunnel::new(connection.channel.map_request(move |mut request: http::Request<Body>| {
            request.headers_mut().extend(credentials.clone());
            request
        })))
    }

    fn channel(&self, node: &str, traffic: Traffic) -> Connecting {
        let (key, mut channels) = ((node.to_owned(), traffic), self.channels.lock());
        if let Some(known) = channels.get(&key) {
            return known.clone();
        }
        let (name, tls, (ping_every, within)) = (node.to_owned(), self.tls.clone(), self.pings());
        let endpoint = match tls {
            Some(tls) => Endpoint::from_shared(format!("https://{node}")).and_then(|endpoint| endpoint.tls_config(tls)),
            None => Endpoint::from_shared(format!("http://{node}")),
        };
        // A query stops reading its streams while its client does, and those must not use up the others' window.
        let (stream_bytes, all_bytes) = if traffic == Traffic::Bulk {
            (WINDOW_BYTES / 2, i32::MAX as u32)
        } else {
            (WINDOW_BYTES, 2 * WINDOW_BYTES)
        };
        let connect = async move {
            let endpoint = endpoint?.connect_timeout(within).keep_alive_while_idle(true);
            let endpoint = endpoint.http2_keep_alive_interval(ping_every).keep_alive_timeout(within);
            endpoint
                .initial_stream_window_size(stream_bytes)
                .initial_connection_window_size(all_bytes)
                .connect()
                .await
                .map(|channel| Connection { channel, exchange: Arc::default() })
        };
        let connecting = connect.map(move |channel| channel.map_err(|cause| unreached(&name, &cause))).boxed().shared();
        // It goes on if its first caller leaves.
        tokio::spawn(connecting.clone());
        channels.entry(key).or_insert(connecting).clone()
    }

    fn forget(&self, node: &str, traffic: Traffic, failed: &Connecting) {
        let (key, mut channels) = ((node.to_owned(), traffic), self.channels.lock());
        if channels.get(&key).is_some_and(|known| known.ptr_eq(failed)) {
            channels.remove(&key);
        }
    }
}

fn causes<'a>(
    error: &'a (dyn std::error::Error + 'static),
) -> impl Iterator<Item = &'a (dyn std::error::Error + 'static)> {
    std::iter::successors(Some(error), |error| error.source())
}

fn unreached(node: &str, cause: &(dyn std::error::Error + 'static)) -> Error {
    error!(Unavailable, "node {node} cannot be reached: {}", causes(cause).last().unwrap_or(cause))
}

struct Line {
    wire: Arc<Wire>,
    node: String,
}

impl Line {
    fn request<T>(&self, body: T) -> Request<T> {
        Request::from_parts(
            tonic::metadata::MetadataMap::from_headers(self.wire.credentials()),
            Default::default(),
            body,
        )
    }

    async fn client(&self, channel: &Channel) -> Result<Grpc<Channel>> {
        let mut client = Grpc::new(channel.clone()).max_decoding_message_size(usize::MAX);
        client.ready().await.map_err(|cause| unreached(&self.node, &cause)).map(|()| client)
    }

    /// The outer error is the connection's.
    async fn call_alone(&self, channel: &Channel, path: &'static str, body: Bytes) -> Result<Result<Bytes, Refusal>> {
        match self.client(channel).await?.unary(self.request(body), PathAndQuery::from_static(path), Raw).await {
            Ok(reply) => Ok(Ok(reply.into_inner())),
            Err(status) if let Some(refusal) = refusal(&status) => Ok(Err(refusal)),
            Err(status) if causes(&status).any(|cause| cause.is::<tonic::ConnectError>()) => {
                Err(unreached(&self.node, &status))
            }
            Err(status) => Err(Error { code: Code::OutcomeUnknown, ..unreached(&self.node, &status) }),
        }
    }

    async fn open_exchange(&self, channel: &Channel) -> Result<Exchange> {
        let ((exchange, calls), path) = (Exchange::new(), PathAndQuery::from_static(exchange::PATH));
        let answers = self.client(channel).await?.streaming(self.request(calls), path, Raw).await;
        let failed = |status| refusal(&status).map_or_else(|| unreached(&self.node, &status), Error::from);
        exchange.listen(answers.map_err(failed)?.into_inner());
        Ok(exchange)
    }
}

#[async_trait]
impl Transport for Line {
    async fn call(&self, path: &'static str, body: Bytes) -> Result<Bytes, Refusal> {
        let Self { wire, node } = self;
        let traffic =
            if path.ends_with("/Blocks") || path.ends_with("/Search") { Traffic::Bulk } else { Traffic::Control };
        let connecting = wire.channel(node, traffic);
        let called = async {
            let Connection { channel, exchange } = connecting.clone().await?;
            if !exchange::carries(path) {
                return self.call_alone(&channel, path, body).boxed().await;
            }
            let exchange = exchange.get_or_try_init(|| self.open_exchange(&channel).boxed()).await?;
            exchange.call(path, body).await.map_err(|broken| {
                let code = if broken == Broken::AfterSending { Code::OutcomeUnknown } else { Code::Unavailable };
                Error::new(code, format!("node {node} cannot be reached: the connection has ended"))
            })
        };
        called.await.inspect_err(|_| wire.forget(node, traffic, &connecting))?
    }
}

fn refusal(status: &Status) -> Option<Refusal> {
    (!status.details().is_empty()).then(|| Refusal::decode(status.details()).unwrap_or_default())
}

pub(crate) fn status(refusal: Refusal) -> Status {
    Status::with_details(tonic::Code::Aborted, "refused", refusal.encode_to_vec().into())
}

/// Messages stay bytes here: `proto` encodes them.
#[derive(Clone, Copy)]
pub(crate) struct Raw;

impl Codec for Raw {
    type Encode = Bytes;
    type Decode = Bytes;
    type Encoder = Self;
    type Decoder = Self;

    fn encoder(&mut self) -> Self {
        Self
    }

    fn decoder(&mut self) -> Self {
        Self
    }
}

impl Encoder for Raw {
    type Item = Bytes;
    type Error = Status;

    fn encode(&mut self, message: Bytes, into: &mut EncodeBuf<'_>) -> Result<(), Status> {
        into.put(message);
        Ok(())
    }
}

impl Decoder for Raw {
    type Item = Bytes;
    type Error = Status;

    fn decode(&mut self, from: &mut DecodeBuf<'_>) -> Result<Option<Bytes>, Status> {
        Ok(Some(from.copy_to_bytes(from.remaining())))
    }
}
