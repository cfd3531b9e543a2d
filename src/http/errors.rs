//! Errors as HTTP responses.

use axum::Json;
use axum::http::{StatusCode, header};
use axum::response::{IntoResponse, Response};
use serde_json::json;

use crate::error::{Error, Kind};

impl IntoResponse for Error {
    fn into_response(self) -> Response {
        let status = match self.kind {
            Kind::Invalid => StatusCode::BAD_REQUEST,
            Kind::NotFound => StatusCode::NOT_FOUND,
            Kind::AlreadyExists | Kind::Conflict => StatusCode::CONFLICT,
            Kind::Unauthenticated => {
                // This header makes a browser ask for a user and a password.
                let ask = [(header::WWW_AUTHENTICATE, r#"Basic realm="Sonde", charset="UTF-8""#)];
                return (ask, with_status(StatusCode::UNAUTHORIZED, &self)).into_response();
            }
            Kind::Forbidden => StatusCode::FORBIDDEN,
            Kind::MemoryLimit => StatusCode::UNPROCESSABLE_ENTITY,
            Kind::DiskFull => StatusCode::INSUFFICIENT_STORAGE,
            Kind::Cancelled | Kind::Unavailable => StatusCode::SERVICE_UNAVAILABLE,
            Kind::Deadline | Kind::OutcomeUnknown => StatusCode::GATEWAY_TIMEOUT,
            Kind::Internal => {
                tracing::error!("{self}");
                StatusCode::INTERNAL_SERVER_ERROR
            }
        };
        with_status(status, &self)
    }
}

pub fn with_status(status: StatusCode, error: &Error) -> Response {
    let Error { kind, code, message, stage } = error;
    let mut body = json!({ "error": message, "code": code, "retryable": kind.is_retryable() });
    if let Some(stage) = stage {
        body["stage"] = json!(stage);
    }
    (status, Json(body)).into_response()
}
