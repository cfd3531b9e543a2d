//! Why a statement failed, with the SQLSTATE that PostgreSQL gives for the same cause.

use datafusion::arrow::error::ArrowError;
use datafusion::common::{DataFusionError, SchemaError};
use datafusion::sql::sqlparser::parser::ParserError;
use sonde_query::ErrorKind;

pub(crate) type Result<T, E = Error> = std::result::Result<T, E>;

/// SQLSTATEs, under the names in appendix A of PostgreSQL's manual.
pub mod state {
    pub const PROTOCOL_VIOLATION: &str = "08P01";
    pub const FEATURE_NOT_SUPPORTED: &str = "0A000";
    pub const CARDINALITY_VIOLATION: &str = "21000";
    pub const DATA_EXCEPTION: &str = "22000";
    pub const NUMERIC_VALUE_OUT_OF_RANGE: &str = "22003";
    pub const INVALID_DATETIME_FORMAT: &str = "22007";
    pub const DATETIME_FIELD_OVERFLOW: &str = "22008";
    pub const DIVISION_BY_ZERO: &str = "22012";
    pub const INVALID_ARGUMENT_FOR_LOGARITHM: &str = "2201E";
    pub const INVALID_ARGUMENT_FOR_POWER_FUNCTION: &str = "2201F";
    pub const INVALID_PARAMETER_VALUE: &str = "22023";
    pub const INVALID_TEXT_REPRESENTATION: &str = "22P02";
    pub const INVALID_BINARY_REPRESENTATION: &str = "22P03";
    pub const READ_ONLY_SQL_TRANSACTION: &str = "25006";
    pub const NO_ACTIVE_SQL_TRANSACTION: &str = "25P01";
    pub const IN_FAILED_SQL_TRANSACTION: &str = "25P02";
    pub const INVALID_SQL_STATEMENT_NAME: &str = "26000";
    pub const INVALID_AUTHORIZATION_SPECIFICATION: &str = "28000";
    pub const INVALID_PASSWORD: &str = "28P01";
    pub const INVALID_CURSOR_NAME: &str = "34000";
    pub const SERIALIZATION_FAILURE: &str = "40001";
    pub const SYNTAX_ERROR_OR_ACCESS_RULE_VIOLATION: &str = "42000";
    pub const INSUFFICIENT_PRIVILEGE: &str = "42501";
    pub const SYNTAX_ERROR: &str = "42601";
    pub const AMBIGUOUS_COLUMN: &str = "42702";
    pub const UNDEFINED_COLUMN: &str = "42703";
    pub const UNDEFINED_OBJECT: &str = "42704";
    pub const GROUPING_ERROR: &str = "42803";
    pub const CANNOT_COERCE: &str = "42846";
    pub const UNDEFINED_FUNCTION: &str = "42883";
    pub const UNDEFINED_TABLE: &str = "42P01";
    pub const UNDEFINED_PARAMETER: &str = "42P02";
    pub const DUPLICATE_CURSOR: &str = "42P03";
    pub const DUPLICATE_PREPARED_STATEMENT: &str = "42P05";
    pub const DISK_FULL: &str = "53100";
    pub const OUT_OF_MEMORY: &str = "53200";
    pub const PROGRAM_LIMIT_EXCEEDED: &str = "54000";
    pub const OBJECT_NOT_IN_PREREQUISITE_STATE: &str = "55000";
    pub const QUERY_CANCELED: &str = "57014";
    pub const ADMIN_SHUTDOWN: &str = "57P01";
    pub const CANNOT_CONNECT_NOW: &str = "57P03";
    pub const SNAPSHOT_TOO_OLD: &str = "72000";
    pub const INTERNAL_ERROR: &str = "XX000";
}

/// Returns an error of a SQLSTATE, with a formatted message.
macro_rules! refuse {
    ($state:ident, $($message:tt)+) => {
        return Err($crate::Error::new($crate::state::$state, format!($($message)+)).into())
    };
}
pub(crate) use refuse;

#[derive(Clone, Debug, thiserror::Error)]
#[error("{message}")]
pub struct Error {
    pub state: &'static str,
    /// The cause and the remedy.
    pub message: String,
}

impl Error {
    pub fn new(state: &'static str, message: impl ToString) -> Self {
        Self { state, message: message.to_string() }
    }

    pub(crate) fn out_of_range(type_name: &str) -> Self {
        Self::new(state::NUMERIC_VALUE_OUT_OF_RANGE, format!("{type_name} out of range"))
    }

    pub(crate) fn division_by_zero() -> Self {
        Self::new(state::DIVISION_BY_ZERO, "division by zero; divide by nullif(x, 0) to get NULL")
    }

    fn of_subquery() -> Self {
        let message = "a subquery is not supported in this form; write it as a join, or as \
                       LEFT JOIN LATERAL (... LIMIT n) ON true";
        Self::new(state::FEATURE_NOT_SUPPORTED, message)
    }

    fn of_plan(message: &str) -> Self {
        let causes = [
            ("No function matches", state::UNDEFINED_FUNCTION),
            ("Cannot infer common", state::UNDEFINED_FUNCTION),
            ("must appear in the GROUP BY", state::GROUPING_ERROR),
            ("must be in GROUP BY", state::GROUPING_ERROR),
            ("cannot be nested", state::GROUPING_ERROR),
            ("more than one row", state::CARDINALITY_VIOLATION),
        ];
        // DataFusion prints the error of a function's own check inside a message of its own.
        if let Some((_, own)) = message.split_once(NO_SUCH_FUNCTION) {
            let own = own.split_once(NO_SUCH_FUNCTION).map_or(own, |(own, _)| own);
            return Self::new(state::UNDEFINED_FUNCTION, own);
        }
        // The functions that it suggests are only spelled alike.
        if let Some(name) =
            message.strip_prefix("Invalid function '").and_then(|it| it.split('\'').next())
        {
            let why =
                format!("function {name} does not exist here; docs/sql.md lists those that do");
            return Self::new(state::UNDEFINED_FUNCTION, why);
        } else if message.contains("Correlated scalar subquery") {
            return Self::of_subquery();
        }
        let known = causes.iter().find(|(words, _)| message.contains(words));
        Self::new(known.map_or(state::SYNTAX_ERROR_OR_ACCESS_RULE_VIOLATION, |it| it.1), message)
    }

    fn of_schema(error: &SchemaError) -> Self {
        match error {
            SchemaError::FieldNotFound { field, valid_fields } => {
                let mut names = Vec::from_iter(valid_fields.iter().map(|it| it.name.as_str()));
                names.retain(|name| !name.contains('('));
                names.dedup();
                let more = if names.len() > 20 { ", …" } else { "" };
                names.truncate(20);
                let known = match names.join(", ") {
                    none if none.is_empty() => none,
                    some => format!("; there are {some}{more}"),
                };
                let message = format!("column {:?} does not exist{known}", field.flat_name());
                Self::new(state::UNDEFINED_COLUMN, message)
            }
            other => Self::new(state::AMBIGUOUS_COLUMN, other),
        }
    }
}

/// Encloses the message of a call that fits none of a function's forms.
pub(crate) const NO_SUCH_FUNCTION: &str = "‖";

impl From<Error> for DataFusionError {
    fn from(error: Error) -> Self {
        Self::External(Box::new(error))
    }
}

impl From<DataFusionError> for Error {
    fn from(error: DataFusionError) -> Self {
        use DataFusionError as Cause;
        match error.find_root() {
            Cause::External(inner) => match inner.downcast_ref::<Self>() {
                Some(own) => own.clone(),
                None => Self::new(state::DATA_EXCEPTION, inner),
            },
            Cause::SQL(error, _) => (**error).clone().into(),
            Cause::SchemaError(error, _) => Self::of_schema(error),
            Cause::Plan(message) => Self::of_plan(message),
            Cause::Execution(message) if message.contains("more than one row") => {
                Self::new(state::CARDINALITY_VIOLATION, message)
            }
            Cause::Execution(message) => Self::new(state::DATA_EXCEPTION, message),
            Cause::ArrowError(error, _) => Self::new(state::DATA_EXCEPTION, error),
            Cause::ResourcesExhausted(_) => Self::new(
                state::OUT_OF_MEMORY,
                "the statement needs more of the memory that running queries share than is free, \
                 and cannot spill this to disk; narrow the WHERE, aggregate before joining, or \
                 give the server more --memory",
            ),
            Cause::IoError(error) => Self::new(state::DISK_FULL, format!("cannot spill: {error}")),
            Cause::NotImplemented(what) if what.starts_with("Physical plan does not support") => {
                Self::of_subquery()
            }
            Cause::NotImplemented(what) | Cause::Internal(what) => {
                // These can print a whole plan.
                let what = &what[..what.floor_char_boundary(300)];
                Self::new(state::FEATURE_NOT_SUPPORTED, format!("not supported: {what}"))
            }
            other => Self::new(state::INTERNAL_ERROR, other),
        }
    }
}

impl From<ArrowError> for Error {
    fn from(error: ArrowError) -> Self {
        Self::new(state::DATA_EXCEPTION, error)
    }
}

impl From<ParserError> for Error {
    fn from(error: ParserError) -> Self {
        match error {
            ParserError::RecursionLimitExceeded => {
                let message = "the statement is nested too deeply; use WITH for some of its parts";
                Self::new(state::PROGRAM_LIMIT_EXCEEDED, message)
            }
            ParserError::ParserError(why) | ParserError::TokenizerError(why) => {
                Self::new(state::SYNTAX_ERROR, format!("syntax error: {why}"))
            }
        }
    }
}

impl From<jiff::Error> for Error {
    fn from(error: jiff::Error) -> Self {
        Self::new(state::DATETIME_FIELD_OVERFLOW, format!("date or time out of range: {error}"))
    }
}

impl From<sonde_query::Error> for Error {
    fn from(error: sonde_query::Error) -> Self {
        let message = error.to_string();
        let state = match error.kind() {
            _ if error.is_expired() => {
                let cause = message.split_once("; start the range").map_or(&*message, |it| it.0);
                let remedy = "start the range there or later, on a multiple of five minutes; or \
                              answer from the raw readings that remain, with --ignore-expired or \
                              SET sonde.ignore_expired = on";
                return Self::new(state::SNAPSHOT_TOO_OLD, format!("{cause}; {remedy}"));
            }
            ErrorKind::Invalid if message.contains("by zero") => return Self::division_by_zero(),
            ErrorKind::Invalid if message.contains("$convert") => state::NUMERIC_VALUE_OUT_OF_RANGE,
            ErrorKind::Invalid if message.starts_with("$sqrt") => {
                state::INVALID_ARGUMENT_FOR_POWER_FUNCTION
            }
            ErrorKind::Invalid if message.starts_with("$l") && message.contains("above 0") => {
                let why = "cannot take the logarithm of zero or a negative number";
                return Self::new(state::INVALID_ARGUMENT_FOR_LOGARITHM, why);
            }
            ErrorKind::Invalid => state::DATA_EXCEPTION,
            ErrorKind::Unsupported => state::FEATURE_NOT_SUPPORTED,
            ErrorKind::NotFound => state::UNDEFINED_TABLE,
            ErrorKind::AlreadyExists | ErrorKind::Conflict => {
                state::OBJECT_NOT_IN_PREREQUISITE_STATE
            }
            ErrorKind::MemoryLimit => state::OUT_OF_MEMORY,
            ErrorKind::DiskFull => state::DISK_FULL,
            ErrorKind::Cancelled | ErrorKind::Deadline => state::QUERY_CANCELED,
            ErrorKind::Unavailable => state::CANNOT_CONNECT_NOW,
            ErrorKind::OutcomeUnknown | ErrorKind::Internal => state::INTERNAL_ERROR,
        };
        Self::new(state, message)
    }
}

impl From<sonde_cluster::Error> for Error {
    fn from(error: sonde_cluster::Error) -> Self {
        sonde_query::Error::from(error).into()
    }
}
