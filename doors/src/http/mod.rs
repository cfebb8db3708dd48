//! The HTTP port: health and metrics on every node, and on a reader the API, its OpenAPI document and MCP.

mod problem;
mod rows;
mod sql;

use std::io;
use std::path::PathBuf;
use std::pin::Pin;
use std::sync::{Arc, OnceLock};
use std::time::Duration;

use async_compression::tokio::bufread::GzipDecoder;
use axum::body::Body;
use axum::extract::{Request, State};
use axum::http::header::{AUTHORIZATION, CONTENT_ENCODING, CONTENT_LENGTH, CONTENT_TYPE, X_CONTENT_TYPE_OPTIONS};
use axum::http::request::Parts;
use axum::http::{HeaderValue, StatusCode};
use axum::middleware::{Next, from_fn, from_fn_with_state, map_response};
use axum::response::{IntoResponse, Response};
use axum::routing::get;
use axum::{Json, Router};
use futures::{StreamExt, stream};
use parking_lot::Mutex;
use quire_model::{Error, Result, error};
use quire_reader::Reader;
use quire_telemetry::metrics::Readings;
use tokio::io::{AsyncBufReadExt, AsyncRead, AsyncReadExt, AsyncWrite};
use tokio::sync::Semaphore;
use tokio_util::io::StreamReader;
use tokio_util::sync::CancellationToken;
use tonic::transport::Server;
use utoipa::openapi::security::{Http, HttpAuthScheme, SecurityScheme};
use utoipa_axum::router::OpenApiRouter;
use utoipa_axum::routes;

use self::problem::Problem;
use crate::callers::{Visitor, header};
use crate::port::Peer;
use crate::{Port, mcp};

const DOOR: &str = "http";
/// How long a body may go without a byte.
const BODY_PATIENCE: Duration = Duration::from_secs(60);

pub type Gauges = Box<dyn Fn(&Readings) + Send + Sync>;

pub struct Door {
    /// Set once a node with that role has started.
    pub reader: OnceLock<Arc<Reader>>,
    is_ready: Box<dyn Fn() -> bool + Send + Sync>,
    gauges: Mutex<Vec<Gauges>>,
    /// Where an upload is kept until it has been loaded.
    spool_folder: PathBuf,
    uploads: Semaphore,
}

#[derive(utoipa::OpenApi)]
#[openapi(
    components(schemas(Problem)),
    info(
        title = "Quire",
        description = "Each request logs in by itself. A header `x-quire-NAME` gives a setting for it, such as `x-quire-database`."
    )
)]
struct Api;

impl Door {
    pub fn new(spool_folder: PathBuf, is_ready: impl Fn() -> bool + Send + Sync + 'static) -> Arc<Self> {
        let uploads = Semaphore::new(rows::MAX_UPLOADS);
        Arc::new(Self {
            reader: OnceLock::new(),
            gauges: Mutex::default(),
            is_ready: Box::new(is_ready),
            spool_folder,
            uploads,
        })
    }

    /// Adds to what `/metrics` shows, as a part of the node starts.
    pub fn show(&self, gauges: Gauges) {
        self.gauges.lock().push(gauges);
    }

    /// Serves until `stop`, and then until the calls under way have ended.
    pub async fn serve(self: Arc<Self>, port: Port, stop: CancellationToken) -> Result<()> {
        let api = OpenApiRouter::with_openapi(<Api as utoipa::OpenApi>::openapi())
            .routes(routes!(sql::sql))
            .route_layer(from_fn(without_query))
            .routes(routes!(rows::rows));
        let api = api.route_layer(from_fn_with_state((self.clone(), DOOR), admit));
        let (api, mut document) =
            api.routes(routes!(healthz)).routes(routes!(readyz)).routes(routes!(metrics)).split_for_parts();
        for (name, scheme) in [("basic", HttpAuthScheme::Basic), ("bearer", HttpAuthScheme::Bearer)] {
            document
                .components
                .get_or_insert_default()
                .add_security_scheme(name, SecurityScheme::Http(Http::new(scheme)));
        }
        let mcp = Router::new()
            .route_service("/mcp", mcp::service())
            .route_layer(from_fn(without_query))
            .route_layer(from_fn_with_state((self.clone(), mcp::DOOR), admit));
        let refusing = |status, text: &'static str| {
            async move || Problem::with(status, error!(Protocol, "{text}; see /openapi.json"))
        };
        let routes = api
            .route("/openapi.json", get(Json(document)))
            .method_not_allowed_fallback(refusing(StatusCode::METHOD_NOT_ALLOWED, "the path does not take this method"))
            .merge(mcp)
            .fallback(refusing(StatusCode::NOT_FOUND, "there is no such path"))
            .layer(map_response(without_sniffing));
        port.serve(Server::builder().accept_http1(true), routes.with_state(self), stop).await
    }
}

/// Answers for as long as the process does.
#[utoipa::path(get, path = "/healthz", responses((status = 200, description = "The process is alive", body = String)))]
async fn healthz() -> &'static str {
    "alive\n"
}

/// Says whether the node's roles can serve.
#[utoipa::path(get, path = "/readyz", responses(
    (status = 200, description = "They can", body = String),
    (status = 503, description = "The node is starting, stopping, or without a lease", body = String),
))]
async fn readyz(State(door): State<Arc<Door>>) -> (StatusCode, &'static str) {
    if (door.is_ready)() { (StatusCode::OK, "ready\n") } else { (StatusCode::SERVICE_UNAVAILABLE, "not ready\n") }
}

/// The node's metrics, for Prometheus.
#[utoipa::path(get, path = "/metrics", responses((status = 200, description = "In the text format", body = String)))]
async fn metrics(State(door): State<Arc<Door>>) -> impl IntoResponse {
    let readings = Readings::default();
    readings.gauge("ready", "Whether /readyz answers 200.", (door.is_ready)().into());
    door.gauges.lock().iter().for_each(|read| read(&readings));
    ([(CONTENT_TYPE, quire_telemetry::metrics::CONTENT_TYPE)], readings.text())
}

/// So that no browser takes a user's text for a page.
async fn without_sniffing(mut response: Response) -> Response {
    response.headers_mut().insert(X_CONTENT_TYPE_OPTIONS, HeaderValue::from_static("nosniff"));
    response
}

/// Whoever writes `?database=x` must not be served from another database.
async fn without_query(request: Request, next: Next) -> Result<Response, Problem> {
    if request.uri().query().is_some_and(|query| !query.is_empty()) {
        return Err(error!(BadParameter, "this path takes no query string; a setting is an x-quire-… header").into());
    }
    Ok(next.run(request).await)
}

/// Finds the caller before any of the request's body is read.
async fn admit(
    State((door, name)): State<(Arc<Door>, &'static str)>,
    request: Request,
    next: Next,
) -> Result<Response, Problem> {
    let (mut head, body) = request.into_parts();
    let reader =
        door.reader.get().ok_or_else(|| error!(Unavailable, "this node is no reader, or is still starting"))?;
    // Many clients send credentials only once they are asked to, and that is no failed login.
    if !head.headers.contains_key(AUTHORIZATION) && Peer::of(&head.extensions).certificate_of("").is_none() {
        return Err(error!(WrongLogin, "log in with Basic, a bearer token or a client certificate").into());
    }
    let visitor = Visitor::admit(reader.clone(), &head, name).await?;
    head.extensions.insert(visitor);
    Ok(next.run(Request::from_parts(head, body)).await)
}

/// In lower case, and without its parameters.
fn media_type(head: &Parts) -> String {
    header(head, CONTENT_TYPE).unwrap_or_default().split(';').next().unwrap_or_default().trim().to_lowercase()
}

/// Copies the body, unpacked if it is gzipped. It is refused as soon as it is known to be larger than `limit`.
async fn receive(head: &Parts, body: Body, limit: u64, to: &mut (impl AsyncWrite + Unpin)) -> Result<(), Problem> {
    let too_large = || error!(Limit, "this body is at most {} MiB, unpacked", limit >> 20).into();
    if header(head, CONTENT_LENGTH).and_then(|length| length.parse().ok()).is_some_and(|length: u64| length > limit) {
        return Err(too_large());
    }
    let encoding = header(head, CONTENT_ENCODING).unwrap_or_default().to_lowercase();
    if !["", "identity", "gzip", "x-gzip"].contains(&encoding.as_str()) {
        return Err(Problem::unsupported("the only Content-Encoding is gzip"));
    }
    let next = async |mut chunks: axum::body::BodyDataStream| {
        let chunk = tokio::time::timeout(BODY_PATIENCE, chunks.next()).await.ok();
        let chunk = chunk.and_then(|chunk| chunk.transpose().ok());
        let chunk = chunk.ok_or_else(|| io::Error::other(error!(Protocol, "the body was broken off")))?;
        io::Result::Ok(chunk.map(|chunk| (chunk, chunks)))
    };
    let mut raw = StreamReader::new(Box::pin(stream::try_unfold(body.into_data_stream(), next)));
    let is_packed = raw.fill_buf().await.map_err(Error::from)?.starts_with(&quire_connectors::GZIP_MAGIC)
        || encoding.ends_with("gzip");
    let plain: Pin<Box<dyn AsyncRead + Send>> = if is_packed {
        let mut unpacked = GzipDecoder::new(raw.take(limit));
        unpacked.multiple_members(true);
        Box::pin(unpacked)
    } else {
        Box::pin(raw)
    };
    match tokio::io::copy_buf(&mut tokio::io::BufReader::with_capacity(256 << 10, plain.take(limit + 1)), to).await {
        Ok(bytes) => {
            if bytes > limit {
                Err(too_large())
            } else {
                Ok(())
            }
        }
        Err(cause) if is_packed && cause.raw_os_error().is_none() => {
            Err(error!(BadFile, "the body is not whole gzip: {cause}").into())
        }
        Err(cause) => Err(Error::from(cause).into()),
    }
}
