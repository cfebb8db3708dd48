//! Takes the calls of other processes to this one's roles. The secret is checked before a body is read.

use std::sync::Arc;

use axum::Router;
use axum::extract::Request;
use axum::http::{HeaderMap, Response};
use bytes::Bytes;
use futures::FutureExt;
use futures::future::{BoxFuture, Ready, ready};
use futures::stream::BoxStream;
use quire_model::{Result, refuse};
use quire_proto::{
    Refusal, serve_coordinator, serve_indexer, serve_node, serve_reader, serve_voter, serve_writer, unknown,
};
use quire_telemetry::Trace;
use subtle::ConstantTimeEq;
use tonic::server::{Grpc, StreamingService, UnaryService};
use tonic::transport::Server;
use tonic::{Status, Streaming};

use crate::wire::{CLUSTER, Raw, TOKEN, VERSION, WINDOW_BYTES, status};
use crate::{Peers, Wire, exchange};

impl Peers {
    /// What the peer port serves. `None` on a node that has no peers.
    pub fn door(self: &Arc<Self>) -> Option<(Server, Router)> {
        let (peers, wire) = (self.clone(), self.wire.clone()?);
        let (ping_every, within) = wire.pings();
        let server = Server::builder().http2_keepalive_interval(Some(ping_every)).http2_keepalive_timeout(Some(within));
        let answer = async move |request: Request| -> Response<tonic::body::Body> {
            let path = request.uri().path().to_owned();
            let mut server = Grpc::new(Raw).max_decoding_message_size(usize::MAX);
            match admit(&wire, &path, request.headers()) {
                Ok(()) if path == exchange::PATH => server.streaming(Calls(peers, wire), request).await,
                Ok(()) if path.starts_with("/worker.") => match peers.own.worker.get() {
                    Ok(worker) => worker(request.map(tonic::body::Body::new)).await,
                    Err(refusal) => status(refusal.into()).into_http(),
                },
                Ok(()) => server.unary(Call(peers, path), request).await,
                Err(refusal) => status(refusal.into()).into_http(),
            }
        };
        let server = server.initial_stream_window_size(WINDOW_BYTES).initial_connection_window_size(2 * WINDOW_BYTES);
        Some((server, Router::new().fallback(answer)))
    }

    async fn answer(&self, path: &str, request: Bytes, caller: Trace) -> Result<Bytes, Refusal> {
        caller.step(path.trim_start_matches('/')).over(self.pass_on(path, request)).await
    }

    async fn pass_on(&self, path: &str, request: Bytes) -> Result<Bytes, Refusal> {
        let own = &self.own;
        match service(path) {
            "Coordinator" => serve_coordinator(own.coordinator.get()?.as_ref(), path, request).await,
            "Voter" => serve_voter(own.voter.get()?.as_ref(), path, request).await,
            "Writer" => serve_writer(own.writer.get()?.as_ref(), path, request).await,
            "Indexer" => serve_indexer(own.indexer.get()?.as_ref(), path, request).await,
            "Reader" => serve_reader(own.reader.get()?.as_ref(), path, request).await,
            "Node" => serve_node(own.node.get()?.as_ref(), path, request).await,
            _ => Err(unknown(path)),
        }
    }
}

fn service(path: &str) -> &str {
    path.strip_prefix("/quire.").and_then(|rest| rest.split('/').next()).unwrap_or_default()
}

fn admit(wire: &Wire, path: &str, headers: &HeaderMap) -> Result<()> {
    if !headers.get(TOKEN).is_some_and(|token| token.as_bytes().ct_eq(wire.token.as_bytes()).into()) {
        refuse!(WrongLogin, "the peer has another --cluster-secret");
    }
    let (its, own) = (headers.get(VERSION.0).and_then(|its| its.to_str().ok()?.parse::<u32>().ok()), VERSION.1);
    if let Some(its) = its.filter(|its| *its > own) {
        refuse!(
            NotSupported,
            "the caller speaks version {its} of the peer protocol, and this node {own}; upgrade all nodes together"
        );
    }
    // A renewal has a better reason to give, and Raft has its own ids.
    let is_checked = !path.ends_with("/Renew") && service(path) != "Voter";
    if is_checked && headers.get(CLUSTER).zip(wire.cluster()).is_some_and(|(its, own)| its.as_bytes() != own.as_bytes())
    {
        refuse!(Unavailable, "the peer belongs to another cluster");
    }
    Ok(())
}

struct Call(Arc<Peers>, String);

impl UnaryService<Bytes> for Call {
    type Response = Bytes;
    type Future = BoxFuture<'static, Result<tonic::Response<Bytes>, Status>>;

    fn call(&mut self, request: tonic::Request<Bytes>) -> Self::Future {
        let (peers, path) = (self.0.clone(), std::mem::take(&mut self.1));
        async move {
            peers.answer(&path, request.into_inner(), Trace::current()).await.map(tonic::Response::new).map_err(status)
        }
        .boxed()
    }
}

struct Calls(Arc<Peers>, Arc<Wire>);

impl StreamingService<Bytes> for Calls {
    type Response = Bytes;
    type ResponseStream = BoxStream<'static, Result<Bytes, Status>>;
    type Future = Ready<Result<tonic::Response<Self::ResponseStream>, Status>>;

    fn call(&mut self, request: tonic::Request<Streaming<Bytes>>) -> Self::Future {
        let (peers, wire, headers) = (self.0.clone(), self.1.clone(), request.metadata().clone().into_headers());
        let answer = move |path: String, body, caller| {
            // This node may have joined its cluster since the stream began.
            let (peers, admitted) = (peers.clone(), admit(&wire, &path, &headers));
            async move {
                admitted?;
                peers.answer(&path, body, caller).await
            }
        };
        ready(Ok(tonic::Response::new(exchange::serve(request.into_inner(), answer))))
    }
}
