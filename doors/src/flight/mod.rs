//! Arrow Flight SQL.

mod catalog;
mod service;
mod sessions;
mod statements;
mod transactions;
mod uploads;

use std::sync::Arc;

use arrow_flight::error::FlightError;
use arrow_flight::flight_service_server::FlightServiceServer;
use axum::body::Body;
use axum::extract::{Request, State};
use axum::middleware::{Next, from_fn_with_state};
use axum::response::Response;
use futures::TryStreamExt;
use quire_model::{Code, Error, error, limits};
use quire_reader::Reader;
use tokio_util::sync::CancellationToken;
use tonic::Status;
use tonic::service::Routes;
use tonic::transport::Server;

use self::sessions::Sessions;
use crate::Port;

/// Ingest options: the key of a table that is created, as a JSON list of names, and `true` to upsert.
pub const KEY_OPTION: &str = "quire.key";
pub const UPSERT_OPTION: &str = "quire.upsert";
/// As a message's `app_metadata`, gives up an upload. Merely ending the stream would commit it.
pub const ABORT: &[u8] = b"quire.abort";
/// On an error, the row of the upload that caused it, from 0.
pub const ROW_HEADER: &str = "x-quire-row";
/// Enough for a bulk load to keep a fast link full.
pub const WINDOW_BYTES: u32 = 8 << 20;
/// Clients limit a trailer to 8 KiB, and each byte of a message may take three there.
const MAX_MESSAGE_BYTES: usize = 2000;

#[derive(Clone)]
pub struct Flight {
    reader: Arc<Reader>,
    sessions: Arc<Sessions>,
}

impl Flight {
    pub fn new(reader: Arc<Reader>) -> Self {
        Self { reader, sessions: Arc::default() }
    }

    /// A bearer token with no login, for the process that owns the data folder.
    pub fn trusted_token(&self, user: &str, client: &str) -> quire_model::Result<String> {
        Ok(self.sessions.open(self.reader.trust(user, sessions::DOOR, client)?))
    }

    /// Serves until `stop`, and then until the calls under way have ended.
    pub async fn serve(self, port: Port, stop: CancellationToken) -> quire_model::Result<()> {
        let service = FlightServiceServer::new(self.clone()).max_decoding_message_size(limits::MESSAGE_BYTES);
        let routes = Routes::new(service).into_axum_router().layer(from_fn_with_state(self, admit));
        let server = Server::builder()
            .initial_stream_window_size(WINDOW_BYTES)
            .initial_connection_window_size(2 * WINDOW_BYTES)
            .max_frame_size(1 << 20);
        port.serve(server, routes, stop).await
    }
}

/// Finds the caller before any of the request's body is read.
async fn admit(State(door): State<Flight>, request: Request, next: Next) -> Response {
    let (mut head, body) = request.into_parts();
    match door.sessions.caller(&door.reader, &head).await {
        Ok(caller) => drop(head.extensions.insert(caller)),
        Err(refusal) => return status(refusal).into_http(),
    }
    // tonic takes a cancelled upload for a finished one, which would commit half of a load.
    let body = body.into_data_stream().map_err(|_| status(error!(Conflict, "the upload was broken off")));
    next.run(Request::from_parts(head, Body::from_stream(body))).await
}

fn status(refusal: Error) -> Status {
    use tonic::Code as Grpc;
    let code = match refusal.code {
        Code::WrongLogin => Grpc::Unauthenticated,
        Code::Denied => Grpc::PermissionDenied,
        Code::UnknownTable | Code::UnknownDatabase | Code::UnknownHandle => Grpc::NotFound,
        Code::Exists => Grpc::AlreadyExists,
        Code::Conflict => Grpc::Aborted,
        Code::QueueFull | Code::DiskFull | Code::OutOfMemory => Grpc::ResourceExhausted,
        Code::Cancelled => Grpc::Cancelled,
        Code::Unavailable | Code::ConnectionLost => Grpc::Unavailable,
        Code::OutcomeUnknown => Grpc::Unknown,
        Code::Damaged => Grpc::DataLoss,
        Code::Io | Code::Internal => Grpc::Internal,
        // Not `Unimplemented`, even for 0A000: ADBC takes that as leave to send the statement again, unprepared.
        _ => Grpc::InvalidArgument,
    };
    let text = refusal.to_string();
    let mut status = Status::new(code, &text[..text.floor_char_boundary(MAX_MESSAGE_BYTES)]);
    if let Some(row) = refusal.row {
        status.metadata_mut().insert(ROW_HEADER, row.into());
    }
    status
}

/// The error that a status stands for, on either side of the wire.
pub fn refusal(cause: impl Into<FlightError>) -> Error {
    match cause.into() {
        FlightError::Tonic(status) => {
            let row = status.metadata().get(ROW_HEADER).and_then(|row| row.to_str().ok()?.parse().ok());
            let foreign = || match status.code() {
                tonic::Code::OutOfRange => error!(Limit, "{}", status.message()),
                _ => error!(ConnectionLost, "the connection failed: {}", status.message()),
            };
            Error { row, ..Error::from_text(status.message()).unwrap_or_else(foreign) }
        }
        other => Error::cause_of(&other).unwrap_or_else(|| error!(Protocol, "a malformed message: {other}")),
    }
}
