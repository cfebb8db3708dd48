//! The node's certificate, and the authority whose clients it knows.

use std::path::Path;
use std::sync::Arc;

use quire_model::{Error, Result, error};
use tokio_rustls::TlsAcceptor;
use tokio_rustls::rustls::pki_types::pem::PemObject;
use tokio_rustls::rustls::pki_types::{CertificateDer, PrivateKeyDer};
use tokio_rustls::rustls::server::WebPkiClientVerifier;
use tokio_rustls::rustls::{RootCertStore, ServerConfig, crypto};

#[derive(Clone)]
pub struct Tls(pub(crate) TlsAcceptor);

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
        config.alpn_protocols = vec![b"h2".into(), b"http/1.1".into(), b"postgresql".into()];
        Ok(Self(Arc::new(config).into()))
    }
}
