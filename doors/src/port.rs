//! A listening port, with TLS or without, and who is at the other end of a connection.

use std::io::{self, IoSlice};
use std::net::{IpAddr, Ipv4Addr};
use std::pin::Pin;
use std::sync::{Arc, LazyLock};
use std::task::{Context, Poll};
use std::time::Duration;

use axum::Router;
use axum::extract::Request;
use axum::http::Extensions;
use axum::middleware::{Next, from_fn, map_request};
use axum::response::Response;
use futures::future::maybe_done;
use futures::{Stream, StreamExt, stream};
use quire_model::{Result, error};
use quire_reader::Proof;
use quire_telemetry::{TRACEPARENT, Trace};
use tokio::io::{AsyncRead, AsyncWrite, Interest, ReadBuf, Ready};
use tokio::net::{TcpListener, TcpStream};
use tokio::sync::{OwnedSemaphorePermit, Semaphore};
use tokio_rustls::server::TlsStream;
use tokio_util::either::Either;
use tokio_util::sync::CancellationToken;
use tonic::transport::Server;
use tonic::transport::server::{Connected, TcpIncoming};

use crate::Tls;
use crate::stay::Stay;

const HANDSHAKE_TIMEOUT: Duration = Duration::from_secs(10);
/// For a login on the Postgres wire, and for the headers of the first call on any other port. It is longer than a login
/// waits after failed ones.
pub(crate) const LOGIN_TIMEOUT: Duration = Duration::from_secs(30);
/// Of one port. A further one is closed at once.
const MAX_CONNECTIONS: usize = 4096;
/// After the system has refused to accept, as it does when it is out of file handles.
const ACCEPT_PAUSE: Duration = Duration::from_millis(50);
/// A silent peer is probed by TCP, which its system answers however busy the client is.
const PROBE_AFTER: Duration = Duration::from_secs(60);
const PROBE_EVERY: Duration = Duration::from_secs(10);
const PROBES: u32 = 12;

pub struct Port {
    pub listener: TcpListener,
    pub tls: Option<Tls>,
}

#[derive(Clone)]
pub(crate) struct Peer {
    pub address: IpAddr,
    /// The one common name of a certificate that the handshake has verified, and when that expires.
    certified: Option<(String, u64)>,
    pub stay: Arc<Stay>,
}

pub(crate) struct Socket {
    pub stream: Either<TcpStream, Box<TlsStream<TcpStream>>>,
    pub peer: Peer,
    /// It is ready from then on, and is dropped after a login.
    deadline: Option<Pin<Box<dyn Future<Output = ()> + Send + Sync>>>,
    _place: OwnedSemaphorePermit,
}

/// The connections as they come, before any TLS.
pub(crate) fn sockets(listener: TcpListener) -> impl Stream<Item = Socket> + Send {
    let incoming = TcpIncoming::from(listener)
        .with_nodelay(Some(true))
        .with_keepalive(Some(PROBE_AFTER))
        .with_keepalive_interval(Some(PROBE_EVERY))
        .with_keepalive_retries(Some(PROBES));
    let next = async |(mut incoming, places): (TcpIncoming, Arc<Semaphore>)| loop {
        let Some(Ok(stream)) = incoming.next().await else {
            tokio::time::sleep(ACCEPT_PAUSE).await;
            continue;
        };
        if let (Ok(_place), Ok(address)) = (places.clone().try_acquire_owned(), stream.peer_addr()) {
            let peer = Peer { address: address.ip(), certified: None, stay: Arc::default() };
            return Some((Socket { stream: Either::Left(stream), peer, deadline: None, _place }, (incoming, places)));
        }
    };
    stream::unfold((incoming, Arc::new(Semaphore::new(MAX_CONNECTIONS))), next)
}

impl Port {
    /// Serves until `stop`, and then until the calls under way have ended.
    pub async fn serve(self, mut server: Server, routes: Router, stop: CancellationToken) -> Result<()> {
        let secured = move |socket: Socket| {
            let tls = self.tls.clone();
            async move { if let Some(tls) = tls { socket.secured(&tls).await.ok() } else { Some(socket) } }
        };
        let incoming = sockets(self.listener).map(secured).buffer_unordered(MAX_CONNECTIONS);
        let stopping = stop.clone();
        let incoming = incoming.filter_map(std::future::ready);
        let incoming = incoming.map(move |socket: Socket| io::Result::Ok(socket.awaiting_a_login(stopping.clone())));
        let routes = routes.layer(map_request(note_call));
        let routes = if Trace::is_on() { routes.layer(from_fn(in_callers_trace)) } else { routes };
        let served = server.add_routes(routes.into()).serve_with_incoming_shutdown(incoming, stop.cancelled_owned());
        served.await.map_err(|cause| error!(Io, "a door has failed: {cause}"))
    }

    /// As `serve`, for routes that refuse a stranger at once. Any other answer counts as a login.
    pub async fn serve_peers(self, server: Server, routes: Router, stop: CancellationToken) -> Result<()> {
        self.serve(server, routes.layer(from_fn(note_answer)), stop).await
    }
}

async fn note_call(request: Request) -> Request {
    Peer::of(request.extensions()).stay.note_call();
    request
}

async fn note_answer(request: Request, next: Next) -> Response {
    let stay = Peer::of(request.extensions()).stay.clone();
    let _hold = stay.hold();
    let response = next.run(request).await;
    // Only a refusal has its status among the headers.
    if !response.headers().contains_key("grpc-status") {
        stay.note_login();
    }
    response
}

async fn in_callers_trace(request: Request, next: Next) -> Response {
    let traceparent = request.headers().get(TRACEPARENT).and_then(|value| value.to_str().ok());
    Trace::continuing(traceparent.unwrap_or_default()).over(next.run(request)).await
}

impl Socket {
    /// Its reads and writes fail once its stay has lapsed.
    fn awaiting_a_login(mut self, stop: CancellationToken) -> Self {
        self.deadline = Some(Box::pin(maybe_done(self.peer.stay.clone().lapse(stop))));
        self
    }

    fn check_deadline(&mut self, context: &mut Context) -> io::Result<()> {
        let Some(deadline) = &mut self.deadline else { return Ok(()) };
        if self.peer.stay.has_logged_in() {
            self.deadline = None;
        } else if deadline.as_mut().poll(context).is_ready() {
            return Err(io::ErrorKind::TimedOut.into());
        }
        Ok(())
    }

    /// Whether the other end has closed, even if not all that it sent has been read. It waits while there is no input.
    pub async fn has_closed(&mut self) -> bool {
        let plain = match &self.stream {
            Either::Left(plain) => plain,
            Either::Right(secured) => secured.get_ref().0,
        };
        plain.ready(Interest::READABLE).await.map_or(true, Ready::is_read_closed)
    }

    pub async fn secured(self, tls: &Tls) -> io::Result<Self> {
        let Either::Left(plain) = self.stream else { return Ok(self) };
        let stream = tokio::time::timeout(HANDSHAKE_TIMEOUT, tls.0.accept(plain)).await??;
        let certified = stream.get_ref().1.peer_certificates().and_then(|chain| certified(chain.first()?));
        let peer = Peer { certified, ..self.peer };
        Ok(Self { stream: Either::Right(stream.into()), peer, deadline: self.deadline, _place: self._place })
    }
}

fn certified(certificate: &[u8]) -> Option<(String, u64)> {
    let (_, certificate) = x509_parser::parse_x509_certificate(certificate).ok()?;
    let [name] = certificate.subject().iter_common_name().collect::<Vec<_>>()[..] else { return None };
    Some((name.as_str().ok()?.into(), certificate.validity().not_after.timestamp().try_into().ok()?))
}

impl Peer {
    pub fn of(call: &Extensions) -> &Self {
        static UNKNOWN: LazyLock<Peer> = LazyLock::new(|| Peer {
            address: IpAddr::V4(Ipv4Addr::UNSPECIFIED),
            certified: None,
            stay: Arc::default(),
        });
        call.get::<Self>().unwrap_or_else(|| LazyLock::force(&UNKNOWN))
    }

    /// Its certificate, if that is of the user who is named, or none is.
    pub fn certificate_of(&self, named: &str) -> Option<Proof> {
        let (user, expires) = self.certified.clone().filter(|(user, _)| named.is_empty() || user == named)?;
        Some(Proof::Certificate { user, expires })
    }
}

impl Connected for Socket {
    type ConnectInfo = Peer;

    fn connect_info(&self) -> Peer {
        self.peer.clone()
    }
}

impl AsyncRead for Socket {
    fn poll_read(mut self: Pin<&mut Self>, context: &mut Context, buffer: &mut ReadBuf) -> Poll<io::Result<()>> {
        self.check_deadline(context)?;
        Pin::new(&mut self.stream).poll_read(context, buffer)
    }
}

impl AsyncWrite for Socket {
    fn poll_write(mut self: Pin<&mut Self>, context: &mut Context, bytes: &[u8]) -> Poll<io::Result<usize>> {
        self.check_deadline(context)?;
        Pin::new(&mut self.stream).poll_write(context, bytes)
    }

    fn poll_write_vectored(
        mut self: Pin<&mut Self>,
        context: &mut Context,
        slices: &[IoSlice],
    ) -> Poll<io::Result<usize>> {
        // A plain write goes to the socket without passing the kernel's layer for files.
        if let [only] = slices {
            return self.poll_write(context, only);
        }
        self.check_deadline(context)?;
        Pin::new(&mut self.stream).poll_write_vectored(context, slices)
    }

    fn is_write_vectored(&self) -> bool {
        self.stream.is_write_vectored()
    }

    fn poll_flush(mut self: Pin<&mut Self>, context: &mut Context) -> Poll<io::Result<()>> {
        Pin::new(&mut self.stream).poll_flush(context)
    }

    fn poll_shutdown(mut self: Pin<&mut Self>, context: &mut Context) -> Poll<io::Result<()>> {
        Pin::new(&mut self.stream).poll_shutdown(context)
    }
}
