//! One error for every operation, holding what any protocol needs to report it.

use sonde_cluster::memory::Overloaded;

pub type Result<T> = std::result::Result<T, Error>;

#[derive(Clone, Debug, thiserror::Error)]
#[error("{message}")]
pub struct Error {
    pub kind: Kind,
    /// MongoDB's code for it.
    pub code: i32,
    /// The cause and the remedy.
    pub message: String,
}

#[derive(Clone, Copy, Debug, PartialEq, Eq)]
pub enum Kind {
    Invalid,
    NotFound,
    AlreadyExists,
    /// The request is sound, but something else must change first.
    Conflict,
    /// The caller has not shown who they are.
    Unauthenticated,
    Forbidden,
    MemoryLimit,
    /// Part of the write may have been stored.
    DiskFull,
    Cancelled,
    Deadline,
    /// Nothing was done.
    Unavailable,
    /// The write may have been stored.
    OutcomeUnknown,
    Internal,
}

impl Error {
    /// The same failure, for a write that had stored so many rows by then.
    pub fn after(self, stored: usize) -> Self {
        if stored == 0 {
            return self;
        }
        let message = format!("{self} ({stored} rows were stored first)");
        match self.kind {
            Kind::Unavailable => Kind::OutcomeUnknown.error(message),
            _ => Self { message, ..self },
        }
    }
}

impl Kind {
    /// Whether the same request is harmless to send again, and may then succeed.
    pub fn is_retryable(self) -> bool {
        matches!(self, Self::Unavailable | Self::OutcomeUnknown | Self::Deadline | Self::DiskFull)
    }

    pub fn error(self, message: impl ToString) -> Error {
        let code = match self {
            Self::Invalid => 2,          // BadValue
            Self::NotFound => 26,        // NamespaceNotFound
            Self::AlreadyExists => 48,   // NamespaceExists
            Self::Conflict => 20,        // IllegalOperation
            Self::Unauthenticated => 13, // Unauthorized
            Self::Forbidden => 13,       // Unauthorized
            Self::MemoryLimit => 146,    // ExceededMemoryLimit
            Self::DiskFull => 14031,     // OutOfDiskSpace
            Self::Cancelled => 11601,    // Interrupted
            Self::Deadline => 50,        // MaxTimeMSExpired
            Self::Unavailable => 6,      // HostUnreachable
            Self::OutcomeUnknown => 64,  // WriteConcernTimeout
            Self::Internal => 1,         // InternalError
        };
        Error { kind: self, code, message: message.to_string() }
    }
}

impl From<sonde_model::InvalidSpec> for Error {
    fn from(error: sonde_model::InvalidSpec) -> Self {
        Kind::Invalid.error(error)
    }
}

impl From<Overloaded> for Error {
    fn from(error: Overloaded) -> Self {
        Self { code: Overloaded::CODE, ..Kind::Unavailable.error(error) }
    }
}

impl From<sonde_cluster::Error> for Error {
    fn from(error: sonde_cluster::Error) -> Self {
        use sonde_cluster::Error as Cluster;
        let kind = match error {
            Cluster::Invalid(_) => Kind::Invalid,
            Cluster::NotFound(_) => Kind::NotFound,
            Cluster::AlreadyExists(_) => Kind::AlreadyExists,
            Cluster::Conflict(_) | Cluster::Fenced { .. } => Kind::Conflict,
            Cluster::Unavailable(_) | Cluster::Stale(_) => Kind::Unavailable,
            Cluster::DiskFull(_) => Kind::DiskFull,
            Cluster::OutcomeUnknown(_) => Kind::OutcomeUnknown,
            Cluster::DataFolder(_) | Cluster::Storage(_) => Kind::Internal,
        };
        kind.error(error)
    }
}

impl From<sonde_ingest::Error> for Error {
    fn from(error: sonde_ingest::Error) -> Self {
        match error {
            sonde_ingest::Error::Cluster(error) => error.into(),
            error => Kind::Invalid.error(error),
        }
    }
}

impl From<sonde_query::Error> for Error {
    fn from(error: sonde_query::Error) -> Self {
        use sonde_query::ErrorKind as Query;
        let kind = match error.kind() {
            Query::Invalid | Query::Unsupported => Kind::Invalid,
            Query::NotFound => Kind::NotFound,
            Query::AlreadyExists => Kind::AlreadyExists,
            Query::DiskFull => Kind::DiskFull,
            Query::Conflict => Kind::Conflict,
            Query::OutcomeUnknown => Kind::OutcomeUnknown,
            Query::MemoryLimit => Kind::MemoryLimit,
            Query::Cancelled => Kind::Cancelled,
            Query::Deadline => Kind::Deadline,
            Query::Unavailable => Kind::Unavailable,
            Query::Internal => Kind::Internal,
        };
        Self { kind, code: error.code(), message: error.to_string() }
    }
}
