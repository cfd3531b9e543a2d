//! SQL's types and values, with PostgreSQL's spellings and calendar.
//!
//! | File | Job |
//! |---|---|
//! | `arrays` | To and from Arrow |
//! | `parse`, `text` | From and to text |
//! | `interval`, `zone` | Lengths of time, and local time |
//!
//! There is one integer type, `bigint`. A `numeric` is a double, and `analysis` makes it round and
//! divide as a `numeric` does.

mod arrays;
mod interval;
mod parse;
mod text;
mod zone;

use bson::{Bson, DateTime};
use datafusion::arrow::datatypes::{DataType, IntervalUnit, TimeUnit};

pub use interval::Interval;
pub(crate) use parse::array_items;
pub(crate) use text::write_offset;
pub use zone::Zone;
pub(crate) use zone::{civil, micros_of};

pub(crate) const MILLI: i64 = 1000;
pub(crate) const SECOND: i64 = 1000 * MILLI;
pub(crate) const MINUTE: i64 = 60 * SECOND;
pub(crate) const HOUR: i64 = 60 * MINUTE;
pub(crate) const DAY: i64 = 24 * HOUR;

#[derive(Clone, Copy, Debug, PartialEq, Eq, Hash)]
pub enum Type {
    Bool,
    Integer,
    Double,
    Text,
    Date,
    Time,
    Timestamp,
    TimestampTz,
    Interval,
}

impl Type {
    pub const ALL: [Self; 9] = [
        Self::Bool,
        Self::Integer,
        Self::Double,
        Self::Text,
        Self::Date,
        Self::Time,
        Self::Timestamp,
        Self::TimestampTz,
        Self::Interval,
    ];

    /// Its number in `pg_type`.
    pub fn oid(self) -> u32 {
        match self {
            Self::Bool => 16,
            Self::Integer => 20,
            Self::Double => 701,
            Self::Text => 25,
            Self::Date => 1082,
            Self::Time => 1083,
            Self::Timestamp => 1114,
            Self::TimestampTz => 1184,
            Self::Interval => 1186,
        }
    }

    /// `None` for a type that only DataFusion knows, such as a list, and for that of `NULL`.
    pub fn of(arrow: &DataType) -> Option<Self> {
        Some(match arrow {
            DataType::Boolean => Self::Bool,
            _ if arrow.is_integer() => Self::Integer,
            _ if arrow.is_numeric() => Self::Double,
            DataType::Utf8 | DataType::LargeUtf8 | DataType::Utf8View => Self::Text,
            DataType::Date32 | DataType::Date64 => Self::Date,
            DataType::Time32(_) | DataType::Time64(_) => Self::Time,
            DataType::Timestamp(_, None) => Self::Timestamp,
            DataType::Timestamp(_, Some(_)) => Self::TimestampTz,
            DataType::Interval(_) | DataType::Duration(_) => Self::Interval,
            _ => return None,
        })
    }

    /// A `timestamptz` is an instant, so its zone in Arrow is the same in every session.
    pub fn arrow(self) -> DataType {
        match self {
            Self::Bool => DataType::Boolean,
            Self::Integer => DataType::Int64,
            Self::Double => DataType::Float64,
            Self::Text => DataType::Utf8,
            Self::Date => DataType::Date32,
            Self::Time => DataType::Time64(TimeUnit::Microsecond),
            Self::Timestamp => DataType::Timestamp(TimeUnit::Microsecond, None),
            Self::TimestampTz => DataType::Timestamp(TimeUnit::Microsecond, Some("UTC".into())),
            Self::Interval => DataType::Interval(IntervalUnit::MonthDayNano),
        }
    }

    pub fn name(self) -> &'static str {
        match self {
            Self::Bool => "boolean",
            Self::Integer => "bigint",
            Self::Double => "double precision",
            Self::Text => "text",
            Self::Date => "date",
            Self::Time => "time without time zone",
            Self::Timestamp => "timestamp without time zone",
            Self::TimestampTz => "timestamp with time zone",
            Self::Interval => "interval",
        }
    }

    /// Its name in `pg_type`.
    pub(crate) fn short_name(self) -> &'static str {
        match self {
            Self::Bool => "bool",
            Self::Integer => "int8",
            Self::Double => "float8",
            Self::Time => "time",
            Self::Timestamp => "timestamp",
            Self::TimestampTz => "timestamptz",
            Self::Text | Self::Date | Self::Interval => self.name(),
        }
    }

    pub(crate) fn is_number(self) -> bool {
        matches!(self, Self::Integer | Self::Double)
    }

    pub(crate) fn is_datetime(self) -> bool {
        matches!(self, Self::Date | Self::Timestamp | Self::TimestampTz)
    }

    /// Whether PostgreSQL converts it to `wider` without being asked.
    pub(crate) fn widens_to(self, wider: Self) -> bool {
        matches!(
            (self, wider),
            (Self::Integer, Self::Double)
                | (Self::Date, Self::Timestamp)
                | (Self::Date | Self::Timestamp, Self::TimestampTz)
        )
    }
}

#[derive(Clone, Debug, PartialEq)]
pub enum Value {
    Null,
    Bool(bool),
    Integer(i64),
    Double(f64),
    Text(String),
    /// Days since 1970.
    Date(i32),
    /// Microseconds since midnight.
    Time(i64),
    /// Microseconds since 1970 on a local clock.
    Timestamp(i64),
    /// Microseconds since 1970 in UTC.
    TimestampTz(i64),
    Interval(Interval),
}

impl Value {
    /// As `sonde query` would give it. What BSON has no type for is text, but an interval is seconds.
    pub fn into_bson(self, zone: &Zone) -> Bson {
        match self {
            Self::Null => Bson::Null,
            Self::Bool(value) => value.into(),
            Self::Integer(value) => i32::try_from(value).map_or(value.into(), Bson::Int32),
            Self::Double(value) => value.into(),
            Self::Text(value) => value.into(),
            Self::TimestampTz(micros) => DateTime::from_millis(micros.div_euclid(MILLI)).into(),
            Self::Interval(length) => length.seconds().into(),
            Self::Date(_) | Self::Time(_) | Self::Timestamp(_) => self.to_text(zone).into(),
        }
    }
}
