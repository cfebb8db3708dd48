//! A listening port, with TLS or without, and who is at the other end of a call.

use std::net::{IpAddr, Ipv4Addr};
use std::path::Path;
use std::sync::Arc;
use std::time::Duration;

use axum::Router;
use axum::http::Extensions;
use futures::{StreamExt, TryStreamExt};
use quire_model::{Error, Result, error};
use quire_reader::Proof;
use tokio::net::TcpListener;
use tokio_rustls::TlsAcceptor;
use tokio_rustls::rustls::pki_types::pem::PemObject;
use tokio_rustls::rustls::pki_types::{CertificateDer, PrivateKeyDer};
use tokio_rustls::rustls::server::WebPkiClientVerifier;
use tokio_rustls::rustls::{RootCertStore, ServerConfig, crypto};
use tokio_util::sync::CancellationToken;
use tonic::transport::Server;
use tonic::transport::server::{TcpConnectInfo, TcpIncoming, TlsConnectInfo};

const HANDSHAKE_TIMEOUT: Duration = Duration::from_secs(10);
const MAX_HANDSHAKES: usize = 1024;

#[derive(Clone)]
pub struct Tls(TlsAcceptor);

fn unusable<E: std::fmt::Display>(path: &Path) -> impl Fn(E) -> Error {
    move |cause| error!(BadParameter, "{} cannot be used for TLS: {cause}", path.display())
}

fn certificates(path: &Path) -> Result<Vec<CertificateDer<'static>>> {
    let all: Vec<_> = CertificateDer::pem_file_iter(path).and_then(Iterator::collect).map_err(unusable(path))?;
    if all.is_empty() { Err(unusable(path)("it holds no PEM certificate")) } else { Ok(all) }
}

impl Tls {
    /// From PEM files. With a CA, a client may show a certificate, which must then be one of that CA's.
    pub fn open(certificate: &Path, key: &Path, ca: Option<&Path>) -> Result<Self> {
        #[expect(
            deprecated,
            reason = "it lacks post-quantum key exchange, and is the provider that the clients here use"
        )]
        let provider = Arc::new(crypto::ring::default_provider());
        let clients = match ca {
            None => WebPkiClientVerifier::no_client_auth(),
            Some(ca) => {
                let mut roots = RootCertStore::empty();
                certificates(ca)?.into_iter().try_for_each(|root| roots.add(root)).map_err(unusable(ca))?;
                let clients = WebPkiClientVerifier::builder_with_provider(roots.into(), provider.clone());
                clients.allow_unauthenticated().build().map_err(unusable(ca))?
            }
        };
        // The library's error may quote a line of the file.
        let secret = PrivateKeyDer::from_pem_slice(&std::fs::read(key).map_err(unusable(key))?);
        let secret = secret.map_err(|_| unusable(key)("it holds no unencrypted PEM private key"))?;
        let config = ServerConfig::builder_with_provider(provider).with_safe_default_protocol_versions();
        let config = config.map_err(unusable(certificate))?.with_client_cert_verifier(clients);
        let mut config = config.with_single_cert(certificates(certificate)?, secret).map_err(unusable(key))?;
        config.alpn_protocols = vec![b"h2".into(), b"http/1.1".into()];
        Ok(Self(Arc::new(config).into()))
    }
}

pub struct Port {
    pub listener: TcpListener,
    pub tls: Option<Tls>,
}

impl Port {
    /// Serves until `stop`, and then until the calls under way have ended.
    pub async fn serve(self, mut server: Server, routes: Router, stop: CancellationToken) -> Result<()> {
        let (server, stop) = (server.add_routes(routes.into()), stop.cancelled_owned());
        let incoming = TcpIncoming::from(self.listener).with_nodelay(Some(true));
        let served = match self.tls {
            None => server.serve_with_incoming_shutdown(incoming, stop).await,
            Some(Tls(acceptor)) => {
                let shaken = incoming.map_ok(move |socket| {
                    let handshake = tokio::time::timeout(HANDSHAKE_TIMEOUT, acceptor.accept(socket));
                    async { Ok(handshake.await.ok().and_then(Result::ok)) }
                });
                let secured = shaken.try_buffer_unordered(MAX_HANDSHAKES).filter_map(async |socket| socket.transpose());
                server.serve_with_incoming_shutdown(secured, stop).await
            }
        };
        served.map_err(|cause| error!(Io, "a door has failed: {cause}"))
    }
}

pub(crate) fn peer_address(call: &Extensions) -> IpAddr {
    let socket = call
        .get::<TcpConnectInfo>()
        .or_else(|| call.get::<TlsConnectInfo<TcpConnectInfo>>().map(TlsConnectInfo::get_ref));
    socket.and_then(TcpConnectInfo::remote_addr).map_or(Ipv4Addr::UNSPECIFIED.into(), |address| address.ip())
}

/// The client's certificate, which the handshake has verified, if it has exactly one common name.
pub(crate) fn peer_certificate(call: &Extensions) -> Option<Proof> {
    let chain = call.get::<TlsConnectInfo<TcpConnectInfo>>()?.peer_certs()?;
    let (_, certificate) = x509_parser::parse_x509_certificate(chain.first()?).ok()?;
    let [name] = certificate.subject().iter_common_name().collect::<Vec<_>>()[..] else { return None };
    let expires = certificate.validity().not_after.timestamp().try_into().ok()?;
    Some(Proof::Certificate { user: name.as_str().ok()?.into(), expires })
}
