//! Why a query failed, with the code that MongoDB gives for the same cause.

pub(crate) type Result<T, E = Error> = std::result::Result<T, E>;

/// MongoDB's named codes. The rest are only numbers there too, and stand beside their messages.
pub(crate) mod code {
    pub const INTERNAL: i32 = 1;
    pub const BAD_VALUE: i32 = 2;
    pub const HOST_UNREACHABLE: i32 = 6;
    pub const FAILED_TO_PARSE: i32 = 9;
    pub const TYPE_MISMATCH: i32 = 14;
    pub const OVERFLOW: i32 = 15;
    pub const CONVERSION_FAILURE: i32 = 241;
    pub const MEMORY_LIMIT: i32 = 292;
    pub const INTERRUPTED: i32 = 11601;
}

#[derive(Clone, Copy, Debug, PartialEq, Eq)]
pub enum ErrorKind {
    /// The pipeline is malformed, or cannot be applied to a value that it met.
    Invalid,
    /// The pipeline names something that Sonde does not have.
    Unsupported,
    NotFound,
    AlreadyExists,
    /// The request is sound, but something else must change first.
    Conflict,
    MemoryLimit,
    Cancelled,
    Deadline,
    /// A shard could not be read. It is safe to retry.
    Unavailable,
    /// Output may have been stored.
    OutcomeUnknown,
    Internal,
}

#[derive(Clone, Debug, thiserror::Error)]
#[error("{message}")]
pub struct Error {
    kind: ErrorKind,
    code: i32,
    message: String,
}

impl Error {
    /// MongoDB's error code.
    pub fn code(&self) -> i32 {
        self.code
    }

    pub fn kind(&self) -> ErrorKind {
        self.kind
    }

    pub(crate) fn new(kind: ErrorKind, code: i32, message: impl Into<String>) -> Self {
        Self { kind, code, message: message.into() }
    }

    pub(crate) fn invalid(code: i32, message: impl Into<String>) -> Self {
        Self::new(ErrorKind::Invalid, code, message)
    }

    /// Names what is not supported, and what of its sort is.
    pub(crate) fn unsupported<'a>(
        code: i32,
        sort: &str,
        name: &str,
        known: impl IntoIterator<Item = &'a str>,
    ) -> Self {
        let known = known.into_iter().collect::<Vec<_>>().join(", ");
        let message = format!("the {sort} {name} is unknown or not supported; use one of {known}");
        Self::new(ErrorKind::Unsupported, code, message)
    }

    pub(crate) fn internal(message: impl Into<String>) -> Self {
        Self::new(ErrorKind::Internal, code::INTERNAL, message)
    }
}

impl From<sonde_engine::Error> for Error {
    fn from(error: sonde_engine::Error) -> Self {
        Self::internal(error.to_string())
    }
}

impl From<sonde_cluster::Error> for Error {
    fn from(error: sonde_cluster::Error) -> Self {
        use sonde_cluster::Error as Cluster;
        let (kind, code) = match error {
            Cluster::Invalid(_) => (ErrorKind::Invalid, code::BAD_VALUE),
            Cluster::NotFound(_) => (ErrorKind::NotFound, 26),
            Cluster::AlreadyExists(_) => (ErrorKind::AlreadyExists, 48),
            Cluster::Conflict(_) | Cluster::Fenced { .. } => (ErrorKind::Conflict, 20),
            Cluster::Unavailable(_) | Cluster::Stale(_) => {
                (ErrorKind::Unavailable, code::HOST_UNREACHABLE)
            }
            Cluster::OutcomeUnknown(_) => (ErrorKind::OutcomeUnknown, 64),
            Cluster::DataFolder(_) | Cluster::Storage(_) => (ErrorKind::Internal, code::INTERNAL),
        };
        Self::new(kind, code, error.to_string())
    }
}
