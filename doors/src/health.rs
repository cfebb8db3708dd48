//! `/healthz`, which answers as long as the process does, and `/readyz`, which answers 200 only while it serves.

use axum::Router;
use axum::http::StatusCode;
use axum::routing::get;
use tokio_util::sync::CancellationToken;
use tonic::transport::Server;

use crate::Port;

pub async fn serve(port: Port, is_ready: impl Fn() -> bool + Clone + Send + Sync + 'static) -> quire_model::Result<()> {
    let readiness = async move || match is_ready() {
        true => (StatusCode::OK, "ready\n"),
        false => (StatusCode::SERVICE_UNAVAILABLE, "not ready\n"),
    };
    let routes = Router::new().route("/healthz", get("alive\n")).route("/readyz", get(readiness));
    port.serve(Server::builder().accept_http1(true), routes, CancellationToken::new()).await
}
