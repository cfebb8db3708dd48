//! Errors as the statuses of gRPC, which Flight SQL has too.

use arrow_flight::error::FlightError;
use quire_model::{Code, Error, error};
use tonic::Status;

/// On an error, the row of the upload that caused it, from 0.
const ROW_HEADER: &str = "x-quire-row";
/// Clients limit a trailer to 8 KiB, and each byte of a message may take three there.
const MAX_MESSAGE_BYTES: usize = 2000;

pub(crate) fn status(refusal: Error) -> Status {
    use tonic::Code as Grpc;
    let code = match refusal.code {
        Code::WrongLogin => Grpc::Unauthenticated,
        Code::Denied => Grpc::PermissionDenied,
        Code::UnknownTable | Code::UnknownDatabase | Code::UnknownHandle => Grpc::NotFound,
        Code::Exists => Grpc::AlreadyExists,
        Code::Conflict => Grpc::Aborted,
        Code::QueueFull | Code::TooManyConnections | Code::DiskFull | Code::OutOfMemory => Grpc::ResourceExhausted,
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
