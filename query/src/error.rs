//! Why a query failed, with the code that MongoDB gives for the same cause.

use std::fmt::Display;
use std::sync::LazyLock;

use regex::{Captures, Regex};
use serde::{Deserialize, Serialize};
use sonde_cluster::Catalog;
use sonde_cluster::Error as Cluster;
use sonde_cluster::memory::Overloaded;
use sonde_engine::Damage;
use sonde_model::ShardId;

pub(crate) type Result<T, E = Error> = std::result::Result<T, E>;

/// MongoDB's names for the commoner codes. The rest stand beside their messages.
pub(crate) mod code {
    pub const INTERNAL: i32 = 1;
    pub const BAD_VALUE: i32 = 2;
    pub const HOST_UNREACHABLE: i32 = 6;
    pub const FAILED_TO_PARSE: i32 = 9;
    pub const TYPE_MISMATCH: i32 = 14;
    pub const OVERFLOW: i32 = 15;
    pub const ILLEGAL_OPERATION: i32 = 20;
    pub const DOLLAR_PREFIXED_NAME: i32 = 52;
    pub const IMMUTABLE_FIELD: i32 = 66;
    /// SnapshotTooOld, which is the nearest.
    pub const EXPIRED: i32 = 239;
    pub const CONVERSION_FAILURE: i32 = 241;
    pub const MEMORY_LIMIT: i32 = 292;
    pub const INTERRUPTED: i32 = 11601;
}

#[derive(Clone, Copy, Debug, PartialEq, Eq, Serialize, Deserialize)]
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
    /// Part of a write may have been stored.
    DiskFull,
    Cancelled,
    Deadline,
    /// A shard could not be read, or the node is too busy. It is safe to retry.
    Unavailable,
    /// Output may have been stored.
    OutcomeUnknown,
    Internal,
}

/// Something that a node's queries compete for.
#[derive(Clone, Copy, Debug, PartialEq, Eq, Serialize, Deserialize)]
pub(crate) enum Resource {
    LongSlot,
    StreamingSlot,
    Memory,
}

/// Why another attempt at a query may succeed.
#[derive(Clone, Copy, Debug, PartialEq, Eq, Serialize, Deserialize)]
pub(crate) enum RetryReason {
    Unreachable,
    /// The query was planned from a catalog that has since changed.
    StaleCatalog,
    /// Other queries hold what it needs.
    Busy(Resource),
    /// The replica is damaged, so another will take over.
    ReplicaFault,
}

#[derive(Clone, Debug, Serialize, Deserialize, thiserror::Error)]
#[error("{message}")]
pub struct Error {
    kind: ErrorKind,
    code: i32,
    message: String,
    pub(crate) retry: Option<RetryReason>,
    /// The readings that a replica could not read, until [`Self::on_shard`] has named them.
    #[serde(skip)]
    damage: Option<Box<Damage>>,
    #[serde(skip)]
    stage: Option<u16>,
}

impl Error {
    /// MongoDB's error code.
    pub fn code(&self) -> i32 {
        self.code
    }

    pub fn kind(&self) -> ErrorKind {
        self.kind
    }

    /// Whether it needs readings that have expired.
    pub fn is_expired(&self) -> bool {
        self.code == code::EXPIRED
    }

    pub(crate) fn new(kind: ErrorKind, code: i32, message: impl Into<String>) -> Self {
        let message = with_plain_dates(message.into());
        Self { kind, code, message, retry: None, damage: None, stage: None }
    }

    /// The position of the pipeline's stage that could not be parsed, from 0.
    pub fn stage(&self) -> Option<u16> {
        self.stage
    }

    pub(crate) fn in_stage(self, position: usize) -> Self {
        Self { stage: position.try_into().ok(), ..self }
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

    pub(crate) fn expired(why: impl Display) -> Self {
        Self::invalid(code::EXPIRED, format!("the range has expired: {why}"))
    }

    pub(crate) fn retryable(reason: RetryReason, message: impl Into<String>) -> Self {
        let error = Self::new(ErrorKind::Unavailable, code::HOST_UNREACHABLE, message);
        Self { retry: Some(reason), ..error }
    }

    pub(crate) fn busy(resource: Resource) -> Self {
        let message = "the query needs memory that other queries hold; try again after a pause, \
                       or give the server more --memory";
        Self { code: Overloaded::CODE, ..Self::retryable(RetryReason::Busy(resource), message) }
    }

    pub(crate) fn unreachable(shards: &[ShardId], why: impl Display) -> Self {
        let names = shard_names(shards);
        let verb = if shards.len() == 1 { "is" } else { "are" };
        let message = format!("{names} {verb} not available ({why}); see `sonde status`");
        Self::retryable(RetryReason::Unreachable, message)
    }

    /// Converts the failure of one attempt to open a shard, which is worth another.
    pub(crate) fn of_read(error: Cluster) -> Self {
        match error {
            Cluster::Unavailable(why) | Cluster::OutcomeUnknown(why) => {
                Self::retryable(RetryReason::Unreachable, why)
            }
            Cluster::Stale(why) => Self::retryable(RetryReason::StaleCatalog, why),
            other => other.into(),
        }
    }

    /// Names the shard, if its replica is at fault. Another try helps only if it has other replicas.
    pub(crate) fn on_shard(self, shard: ShardId, catalog: &Catalog) -> Self {
        match (self.retry, &self.damage) {
            (_, Some(damage)) => {
                let message =
                    format!("shard {shard} cannot read {}", catalog.describe_damage(damage));
                let retry = catalog.is_replicated(shard).then_some(RetryReason::Unreachable);
                Self { retry, ..Self::new(ErrorKind::Conflict, code::ILLEGAL_OPERATION, message) }
            }
            (Some(RetryReason::ReplicaFault), _) => Self::unreachable(&[shard], self),
            _ => self,
        }
    }

    /// The same error once no attempt is left, so that an outer query does not retry it either.
    pub(crate) fn without_retry(self) -> Self {
        Self { retry: None, ..self }
    }
}

pub(crate) fn bad(message: impl Into<String>) -> Error {
    Error::invalid(code::BAD_VALUE, message)
}

pub(crate) fn malformed(message: impl Into<String>) -> Error {
    Error::invalid(code::FAILED_TO_PARSE, message)
}

pub(crate) fn shard_names(shards: &[ShardId]) -> String {
    Vec::from_iter(shards.iter().map(|shard| format!("shard {shard}"))).join(", ")
}

/// Messages quote values as the bson crate prints them, and this respells its dates as users do.
fn with_plain_dates(message: String) -> String {
    static DATE: LazyLock<Option<Regex>> = LazyLock::new(|| {
        Regex::new(r#"DateTime\("(\S+) (\d+):(\d+:\d+)(?:\.0|(\.\d+)) \+00:00:00"\)"#).ok()
    });
    let plain = |date: &Captures<'_>| {
        let fraction = date.get(4).map_or("", |fraction| fraction.as_str());
        format!(r#"{{"$date": "{}T{:0>2}:{}{fraction}Z"}}"#, &date[1], &date[2], &date[3])
    };
    match message.contains("DateTime(").then(|| DATE.as_ref()).flatten() {
        Some(date) => date.replace_all(&message, plain).into_owned(),
        None => message,
    }
}

impl From<sonde_engine::Error> for Error {
    fn from(error: sonde_engine::Error) -> Self {
        let fault = Self::retryable(RetryReason::ReplicaFault, error.to_string());
        match error {
            sonde_engine::Error::Damaged(damage, _) => Self { damage: Some(damage), ..fault },
            _ => fault,
        }
    }
}

impl From<Overloaded> for Error {
    fn from(error: Overloaded) -> Self {
        Self::new(ErrorKind::Unavailable, Overloaded::CODE, error.to_string())
    }
}

impl From<Cluster> for Error {
    fn from(error: Cluster) -> Self {
        let (kind, code) = match error {
            Cluster::Invalid(_) => (ErrorKind::Invalid, code::BAD_VALUE),
            Cluster::NotFound(_) => (ErrorKind::NotFound, 26),
            Cluster::AlreadyExists(_) => (ErrorKind::AlreadyExists, 48),
            Cluster::Conflict(_)
            | Cluster::Fenced { .. }
            | Cluster::Incompatible(_)
            | Cluster::Superseded(_) => (ErrorKind::Conflict, code::ILLEGAL_OPERATION),
            Cluster::Unavailable(_) | Cluster::Stale(_) => {
                (ErrorKind::Unavailable, code::HOST_UNREACHABLE)
            }
            Cluster::DiskFull(_) => (ErrorKind::DiskFull, 14031),
            Cluster::OutcomeUnknown(_) => (ErrorKind::OutcomeUnknown, 64),
            Cluster::DataFolder(_) | Cluster::Storage(_) => (ErrorKind::Internal, code::INTERNAL),
        };
        Self::new(kind, code, error.to_string())
    }
}
