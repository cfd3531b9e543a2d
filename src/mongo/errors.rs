//! MongoDB's error codes, and errors as replies.

use bson::{Document, RawDocumentBuf, doc, rawdoc};

use crate::operations::{Error, Kind};

pub const BAD_VALUE: i32 = 2;
pub const FAILED_TO_PARSE: i32 = 9;
pub const UNAUTHORIZED: i32 = 13;
pub const TYPE_MISMATCH: i32 = 14;
pub const OVERFLOW: i32 = 15;
pub const INVALID_LENGTH: i32 = 16;
pub const AUTHENTICATION_FAILED: i32 = 18;
pub const ILLEGAL_OPERATION: i32 = 20;
pub const CURSOR_NOT_FOUND: i32 = 43;
pub const COMMAND_NOT_FOUND: i32 = 59;
pub const CANNOT_CREATE_INDEX: i32 = 67;
pub const SHARD_NOT_FOUND: i32 = 70;
pub const INVALID_OPTIONS: i32 = 72;
pub const INVALID_NAMESPACE: i32 = 73;
pub const UNKNOWN_WRITE_CONCERN: i32 = 79;
pub const UNSUPPORTED_OP_QUERY: i32 = 352;
pub const TOO_LARGE: i32 = 10334;
pub const MISSING_FIELD: i32 = 40414;
pub const UNKNOWN_FIELD: i32 = 40415;

/// A reply must fit in a document, and a message may quote one.
const MAX_MESSAGE_CHARS: usize = 2_000;
/// Later failures have only their codes, so that any number of them fits a reply.
const EXPLAINED_FAILURES: usize = 1_000;

pub fn error(code: i32, message: impl ToString) -> Error {
    Error { code, ..Kind::Invalid.error(message) }
}

pub fn brief(error: &Error) -> String {
    error.message.chars().take(MAX_MESSAGE_CHARS).collect()
}

pub fn reply(error: &Error) -> RawDocumentBuf {
    let name = name(error.code).map_or_else(|| format!("Location{}", error.code), String::from);
    rawdoc! { "ok": 0.0, "errmsg": brief(error), "code": error.code, "codeName": name }
}

/// Adds the failures of a batch, each after its place in it.
pub fn with_write_errors(mut reply: Document, failures: &[(usize, Error)]) -> Document {
    let describe = |(nth, (index, why)): (usize, &(usize, Error))| {
        let message = if nth < EXPLAINED_FAILURES { brief(why) } else { String::new() };
        doc! { "index": *index as i32, "code": why.code, "errmsg": message }
    };
    if !failures.is_empty() {
        reply.insert("writeErrors", Vec::from_iter(failures.iter().enumerate().map(describe)));
    }
    reply
}

/// Says that a write is, or may be, stored without the copies that were asked for. An earlier such
/// error stays.
pub fn with_concern_error(mut reply: Document, why: Option<&Error>) -> Document {
    if let Some(why) = why.filter(|_| !reply.contains_key("writeConcernError")) {
        let error = doc! {
            "code": why.code,
            "codeName": name(why.code),
            "errmsg": brief(why),
            "errInfo": { "wtimeout": true },
        };
        reply.insert("writeConcernError", error);
    }
    reply
}

fn name(code: i32) -> Option<&'static str> {
    Some(match code {
        1 => "InternalError",
        BAD_VALUE => "BadValue",
        6 => "HostUnreachable",
        FAILED_TO_PARSE => "FailedToParse",
        UNAUTHORIZED => "Unauthorized",
        TYPE_MISMATCH => "TypeMismatch",
        OVERFLOW => "Overflow",
        INVALID_LENGTH => "InvalidLength",
        AUTHENTICATION_FAILED => "AuthenticationFailed",
        ILLEGAL_OPERATION => "IllegalOperation",
        26 => "NamespaceNotFound",
        28 => "PathNotViable",
        40 => "ConflictingUpdateOperators",
        CURSOR_NOT_FOUND => "CursorNotFound",
        48 => "NamespaceExists",
        50 => "MaxTimeMSExpired",
        COMMAND_NOT_FOUND => "CommandNotFound",
        64 => "WriteConcernTimeout",
        66 => "ImmutableField",
        CANNOT_CREATE_INDEX => "CannotCreateIndex",
        SHARD_NOT_FOUND => "ShardNotFound",
        INVALID_OPTIONS => "InvalidOptions",
        INVALID_NAMESPACE => "InvalidNamespace",
        UNKNOWN_WRITE_CONCERN => "UnknownReplWriteConcern",
        100 => "UnsatisfiableWriteConcern",
        146 => "ExceededMemoryLimit",
        168 => "InvalidPipelineOperator",
        241 => "ConversionFailure",
        262 => "ExceededTimeLimit",
        292 => "QueryExceededMemoryLimitNoDiskUseAllowed",
        UNSUPPORTED_OP_QUERY => "UnsupportedOpQueryCommand",
        TOO_LARGE => "BSONObjectTooLarge",
        11000 => "DuplicateKey",
        11601 => "Interrupted",
        14031 => "OutOfDiskSpace",
        MISSING_FIELD => "IDLFailedToParse",
        UNKNOWN_FIELD => "IDLUnknownField",
        _ => return None,
    })
}
