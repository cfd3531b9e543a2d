//! One error for every operation, holding what any protocol needs to report it.

use sonde_cluster::memory::Overloaded;
use sonde_sql::state;

pub type Result<T, E = Error> = std::result::Result<T, E>;

/// Returns an error of a [`Kind`], or of a MongoDB code, with a formatted message.
macro_rules! refuse {
    ($kind:expr, $($message:tt)+) => {
        return Err($kind.error(format!($($message)+)))
    };
}
pub(crate) use refuse;

#[derive(Clone, Debug, thiserror::Error)]
#[error("{message}")]
pub struct Error {
    pub kind: Kind,
    /// MongoDB's code for it.
    pub code: i32,
    /// The cause and the remedy.
    pub message: String,
    /// The position of the pipeline's stage that could not be parsed, from 0.
    pub stage: Option<u16>,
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

/// MongoDB's error codes, under the names that its replies give them.
#[derive(Clone, Copy, Debug, PartialEq, Eq, prost::Enumeration)]
#[repr(i32)]
pub enum Code {
    InternalError = 1,
    BadValue = 2,
    HostUnreachable = 6,
    FailedToParse = 9,
    Unauthorized = 13,
    TypeMismatch = 14,
    Overflow = 15,
    InvalidBSON = 22,
    InvalidLength = 16,
    AuthenticationFailed = 18,
    IllegalOperation = 20,
    NamespaceNotFound = 26,
    PathNotViable = 28,
    ConflictingUpdateOperators = 40,
    CursorNotFound = 43,
    NamespaceExists = 48,
    MaxTimeMSExpired = 50,
    CommandNotFound = 59,
    WriteConcernTimeout = 64,
    ImmutableField = 66,
    CannotCreateIndex = 67,
    ShardNotFound = 70,
    InvalidOptions = 72,
    InvalidNamespace = 73,
    UnknownReplWriteConcern = 79,
    UnsatisfiableWriteConcern = 100,
    ExceededMemoryLimit = 146,
    InvalidPipelineOperator = 168,
    ConversionFailure = 241,
    ExceededTimeLimit = 262,
    QueryExceededMemoryLimitNoDiskUseAllowed = 292,
    UnsupportedOpQueryCommand = 352,
    BSONObjectTooLarge = 10334,
    DuplicateKey = 11000,
    Interrupted = 11601,
    OutOfDiskSpace = 14031,
    IDLFailedToParse = 40414,
    IDLUnknownField = 40415,
}

impl Code {
    /// Refuses a driver's command with this code.
    pub fn error(self, message: impl ToString) -> Error {
        Error { code: self.into(), ..Kind::Invalid.error(message) }
    }
}

impl Error {
    /// Adds to a write's failure how many rows it had stored by then.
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
            Self::Invalid => Code::BadValue,
            Self::NotFound => Code::NamespaceNotFound,
            Self::AlreadyExists => Code::NamespaceExists,
            Self::Conflict => Code::IllegalOperation,
            Self::Unauthenticated => Code::Unauthorized,
            Self::Forbidden => Code::Unauthorized,
            Self::MemoryLimit => Code::ExceededMemoryLimit,
            Self::DiskFull => Code::OutOfDiskSpace,
            Self::Cancelled => Code::Interrupted,
            Self::Deadline => Code::MaxTimeMSExpired,
            Self::Unavailable => Code::HostUnreachable,
            Self::OutcomeUnknown => Code::WriteConcernTimeout,
            Self::Internal => Code::InternalError,
        };
        Error { kind: self, code: code.into(), message: message.to_string(), stage: None }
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
            Cluster::Conflict(_)
            | Cluster::Fenced { .. }
            | Cluster::Incompatible(_)
            | Cluster::Superseded(_) => Kind::Conflict,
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
        Self { kind, code: error.code(), message: error.to_string(), stage: error.stage() }
    }
}

/// Each kind with the SQLSTATE that stands for it. Any other SQLSTATE is of an invalid statement.
const SQL_STATES: [(Kind, &str); 10] = [
    (Kind::NotFound, state::UNDEFINED_TABLE),
    (Kind::Conflict, state::OBJECT_NOT_IN_PREREQUISITE_STATE),
    (Kind::Unauthenticated, state::INVALID_PASSWORD),
    (Kind::Forbidden, state::INSUFFICIENT_PRIVILEGE),
    (Kind::MemoryLimit, state::OUT_OF_MEMORY),
    (Kind::DiskFull, state::DISK_FULL),
    (Kind::Deadline, state::QUERY_CANCELED),
    (Kind::Unavailable, state::CANNOT_CONNECT_NOW),
    (Kind::Unavailable, state::SERIALIZATION_FAILURE),
    (Kind::Internal, state::INTERNAL_ERROR),
];

impl From<sonde_sql::Error> for Error {
    fn from(error: sonde_sql::Error) -> Self {
        let kind =
            SQL_STATES.iter().find(|it| it.1 == error.state).map_or(Kind::Invalid, |it| it.0);
        kind.error(format!("{error} (SQLSTATE {})", error.state))
    }
}

impl From<Error> for sonde_sql::Error {
    fn from(error: Error) -> Self {
        let known = SQL_STATES.iter().find(|it| it.0 == error.kind);
        Self::new(known.map_or(state::DATA_EXCEPTION, |it| it.1), error)
    }
}
