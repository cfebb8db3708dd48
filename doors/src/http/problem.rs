//! Errors as RFC 7807 problems, each with the status that says what the caller can do about it.

use axum::http::header::{CONTENT_TYPE, RETRY_AFTER, WWW_AUTHENTICATE};
use axum::http::{HeaderValue, StatusCode};
use axum::response::{IntoResponse, Response};
use quire_model::{Code, Error, error};
use utoipa::openapi::{Content, Ref, RefOr, ResponseBuilder};

const MEDIA_TYPE: &str = "application/problem+json";

#[derive(serde::Serialize, utoipa::ToSchema)]
pub(super) struct Problem {
    r#type: &'static str,
    title: &'static str,
    status: u16,
    /// Starts with the SQLSTATE in brackets.
    detail: String,
    #[schema(example = "23505")]
    sqlstate: &'static str,
    #[serde(skip)]
    pub cause: Error,
}

impl Problem {
    pub fn with(status: StatusCode, refusal: Error) -> Self {
        let (title, sqlstate) = (status.canonical_reason().unwrap_or_default(), refusal.code.sqlstate());
        Self {
            r#type: "about:blank",
            title,
            status: status.as_u16(),
            detail: refusal.to_string(),
            sqlstate,
            cause: refusal,
        }
    }

    pub fn unsupported(why: &str) -> Self {
        Self::with(StatusCode::UNSUPPORTED_MEDIA_TYPE, error!(NotSupported, "{why}"))
    }
}

impl From<Error> for Problem {
    fn from(refusal: Error) -> Self {
        let status = match refusal.code {
            Code::WrongLogin => StatusCode::UNAUTHORIZED,
            Code::Denied | Code::ReadOnly => StatusCode::FORBIDDEN,
            Code::DuplicateKey | Code::Conflict | Code::Exists | Code::InUse | Code::DependedOn => StatusCode::CONFLICT,
            Code::Limit => StatusCode::PAYLOAD_TOO_LARGE,
            Code::QueueFull | Code::TooManyConnections => StatusCode::TOO_MANY_REQUESTS,
            Code::Unavailable | Code::OutOfMemory | Code::DiskFull => StatusCode::SERVICE_UNAVAILABLE,
            Code::Cancelled => StatusCode::GATEWAY_TIMEOUT,
            Code::OutcomeUnknown | Code::ConnectionLost | Code::Io | Code::Internal | Code::Damaged => {
                StatusCode::INTERNAL_SERVER_ERROR
            }
            _ => StatusCode::BAD_REQUEST,
        };
        Self::with(status, refusal)
    }
}

impl IntoResponse for Problem {
    fn into_response(self) -> Response {
        let status = StatusCode::from_u16(self.status).unwrap_or(StatusCode::INTERNAL_SERVER_ERROR);
        let mut response = (status, [(CONTENT_TYPE, MEDIA_TYPE)], axum::Json(self)).into_response();
        let advice = match status {
            StatusCode::UNAUTHORIZED => Some((WWW_AUTHENTICATE, "Basic realm=\"Quire\", charset=\"UTF-8\"")),
            StatusCode::TOO_MANY_REQUESTS | StatusCode::SERVICE_UNAVAILABLE => Some((RETRY_AFTER, "1")),
            _ => None,
        };
        response.headers_mut().extend(advice.map(|(name, value)| (name, HeaderValue::from_static(value))));
        response
    }
}

impl utoipa::IntoResponses for Problem {
    fn responses() -> std::collections::BTreeMap<String, RefOr<utoipa::openapi::Response>> {
        let causes = [
            (400, "The statement, a value or the file is refused"),
            (401, "The login is missing or wrong"),
            (403, "The caller lacks a right"),
            (404, "The path names no table"),
            (406, "Accept names no format of results"),
            (409, "A key or a name is taken, or another write has won"),
            (413, "The request is past a limit"),
            (415, "The body's Content-Type or Content-Encoding is not taken"),
            (429, "A queue is full; try again"),
            (500, "The node has a fault, or the write's outcome is unknown"),
            (503, "The node cannot serve, or has no memory or disk for it"),
            (504, "The statement ran past its statement_timeout"),
        ];
        let response = |(status, cause): (u16, &str)| {
            let content = Content::new(Some(Ref::from_schema_name("Problem")));
            (status.to_string(), ResponseBuilder::new().description(cause).content(MEDIA_TYPE, content).into())
        };
        causes.into_iter().map(response).collect()
    }
}
