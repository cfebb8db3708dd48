//! `quire serve`.

use std::sync::Arc;
use std::sync::atomic::{AtomicBool, Ordering};
use std::time::Duration;

use clap::ValueEnum;
use quire_doors::flight::Flight;
use quire_doors::{Port, Tls, health};
use quire_model::{Error, Result, refuse};
use quire_reader::Issuer;
use tokio::net::TcpListener;
use tokio::signal::unix::{SignalKind, signal};
use tokio_util::sync::CancellationToken;

use crate::arguments::{Role, Serve};
use crate::node::{Node, Parts};

/// How long calls that are under way may go on after SIGTERM.
const DRAIN: Duration = Duration::from_secs(10);

async fn listen(flag: &str, address: &str, tls: Option<Tls>) -> Result<Port> {
    let listener = TcpListener::bind(address).await;
    let listener =
        listener.map_err(|cause| Error::from(cause).within(format_args!("cannot listen on --{flag} {address}")))?;
    Ok(Port { listener, tls })
}

pub async fn run(arguments: Serve) -> Result<()> {
    if !Role::value_variants().iter().all(|role| arguments.roles.contains(role)) {
        refuse!(NotSupported, "--roles must name all four; roles in separate processes are not supported yet");
    }
    let (mut terminated, mut interrupted) = (signal(SignalKind::terminate())?, signal(SignalKind::interrupt())?);
    let tls = arguments
        .tls
        .identity()
        .map(|(certificate, key)| Tls::open(certificate, key, arguments.tls.tls_ca.as_deref()))
        .transpose()?;
    let roles_claim = arguments.oidc_roles_claim.as_deref().unwrap_or("roles");
    let issuer = arguments.oidc_issuer.as_ref().zip(arguments.oidc_audience.as_ref());
    let issuer = issuer.map(|(url, audience)| Issuer::new(url, audience, roles_claim)).transpose()?;
    let mut parts = Parts::in_folder(
        &arguments.data,
        arguments.advertise_addr.as_ref().unwrap_or(&arguments.peer_addr),
        &arguments.budget,
    )?;
    parts.issuer = issuer;
    parts.defaults.set("durability", &arguments.durability)?;
    let (flight, http) = (
        listen("flight-addr", &arguments.flight_addr, tls.clone()).await?,
        listen("http-addr", &arguments.http_addr, tls).await?,
    );
    let (flight_addr, http_addr, ready) =
        (flight.listener.local_addr()?, http.listener.local_addr()?, Arc::new(AtomicBool::new(false)));
    tokio::spawn(health::serve(http, ready.clone()));

    let (node, stop) = (Node::start(parts).await?, CancellationToken::new());
    let mut door = tokio::spawn(Flight::new(node.reader.clone()).serve(flight, stop.clone()));
    ready.store(true, Ordering::Relaxed);
    tracing::info!(flight = %flight_addr, http = %http_addr, data = %arguments.data.display(), "ready");
    let outcome = tokio::select! {
        _ = terminated.recv() => Ok(()),
        _ = interrupted.recv() => Ok(()),
        cause = node.failed() => Err(cause),
        ended = &mut door => ended.map_err(std::io::Error::from)?,
    };
    ready.store(false, Ordering::Relaxed);
    stop.cancel();
    if !door.is_finished() && tokio::time::timeout(DRAIN, door).await.is_err() {
        tracing::warn!("stopping with calls still under way");
    }
    node.stop(outcome.is_ok()).await;
    outcome
}
