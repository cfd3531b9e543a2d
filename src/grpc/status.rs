//! Errors as gRPC statuses.

use tonic::metadata::MetadataValue;
use tonic::{Code, Status};

use crate::error::{Error, Kind};

/// Holds MongoDB's code for the error.
pub const CODE_KEY: &str = "sonde-code";
/// Holds `true` if the same request is harmless to send again, and may then succeed.
pub const RETRYABLE_KEY: &str = "sonde-retryable";

/// A message travels percent-encoded in a header, and many clients allow only 8 KiB of those.
const MAX_MESSAGE_BYTES: usize = 2_000;

impl From<Error> for Status {
    fn from(mut error: Error) -> Self {
        let code = match error.kind {
            Kind::Invalid => Code::InvalidArgument,
            Kind::NotFound => Code::NotFound,
            Kind::AlreadyExists => Code::AlreadyExists,
            Kind::Conflict => Code::FailedPrecondition,
            Kind::MemoryLimit | Kind::DiskFull => Code::ResourceExhausted,
            Kind::Unauthenticated => Code::Unauthenticated,
            Kind::Forbidden => Code::PermissionDenied,
            Kind::Cancelled => Code::Cancelled,
            Kind::Deadline | Kind::OutcomeUnknown => Code::DeadlineExceeded,
            Kind::Unavailable => Code::Unavailable,
            Kind::Internal => {
                tracing::error!("{error}");
                Code::Internal
            }
        };
        shorten(&mut error.message, MAX_MESSAGE_BYTES);
        let mut status = Status::new(code, error.message);
        let retryable = if error.kind.is_retryable() { "true" } else { "false" };
        status.metadata_mut().insert(CODE_KEY, error.code.into());
        status.metadata_mut().insert(RETRYABLE_KEY, MetadataValue::from_static(retryable));
        status
    }
}

/// Cuts out the middle, where a message quotes its input, and keeps the cause and the remedy.
pub fn shorten(message: &mut String, bytes: usize) {
    if message.len() > bytes {
        let start = message.floor_char_boundary(bytes / 2);
        let end = message.ceil_char_boundary(message.len() - bytes / 2);
        message.replace_range(start..end, "...");
    }
}
