//! Why a reading cannot be stored.

use jiter::JiterError;
use sonde_cluster::memory::TooLarge;
use sonde_model::value::{InvalidBson, MAX_DEPTH};

/// A reading that cannot be stored.
#[derive(Debug, PartialEq)]
pub struct Rejection {
    /// The `origin` given with its message; in a file, its line, from 1.
    pub origin: u64,
    /// Its place among its message's readings, from 0.
    pub item: u32,
    pub kind: RejectionKind,
    pub reason: String,
    pub bytes: Vec<u8>,
}

/// The causes of a rejection that callers act on.
#[derive(Clone, Copy, Debug, PartialEq)]
pub enum RejectionKind {
    /// The message has no array to unwind.
    NoArray,
    /// An unwound item is not a document. In BSON, the rejection's bytes are a wrapper around it.
    ItemNotDocument,
    /// A table has a second header with other columns, so the rows below it cannot be read.
    OtherHeader,
    Other,
}

/// Each message names the cause and the remedy.
#[derive(Debug, thiserror::Error)]
pub enum DecodeError {
    #[error("invalid JSON: {} at byte {}", .0.error_type, .0.index)]
    JsonSyntax(JiterError),
    #[error("invalid JSON: the array is not closed, so its end may be missing")]
    UnclosedArray,
    #[error("the JSON nests more than {MAX_DEPTH} levels deep; flatten it")]
    JsonTooDeep,
    #[error(transparent)]
    Bson(#[from] InvalidBson),
    #[error(transparent)]
    OutOfMemory(#[from] TooLarge),
    #[error("the document reaches the limit of 16 MiB; divide it")]
    DocumentTooLarge,
    #[error("the message is over the limit of 48 MiB; divide it")]
    MessageTooLarge,
    #[error("the field {0:?} is not an array of readings; check --unwind")]
    NoArray(String),
    #[error("an item of {0:?} is not a document")]
    ItemNotDocument(String),
    #[error("this is a header with other columns than the first")]
    OtherHeader,
    /// Any cause that is only shown to the user.
    #[error("{0}")]
    Invalid(String),
}

impl DecodeError {
    pub fn kind(&self) -> RejectionKind {
        match self {
            Self::NoArray(_) => RejectionKind::NoArray,
            Self::ItemNotDocument(_) => RejectionKind::ItemNotDocument,
            Self::OtherHeader => RejectionKind::OtherHeader,
            _ => RejectionKind::Other,
        }
    }
}

impl From<JiterError> for DecodeError {
    fn from(error: JiterError) -> Self {
        Self::JsonSyntax(error)
    }
}

impl From<String> for DecodeError {
    fn from(reason: String) -> Self {
        Self::Invalid(reason)
    }
}

pub(super) type Result<T = (), E = DecodeError> = std::result::Result<T, E>;
