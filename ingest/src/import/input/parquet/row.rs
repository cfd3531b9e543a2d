//! Converts a row of an Arrow batch to a document.

use arrow::array::{Array, ArrayRef, AsArray, RecordBatch};
use arrow::datatypes::{self as types, ArrowPrimitiveType, DataType, TimeUnit};
use bson::spec::BinarySubtype;
use bson::{Binary, Bson, DateTime, Document, doc};
use jiff::tz::Offset;
use jiff::{SignedDuration, Timestamp, civil};
use sonde_cluster::memory::charge_value;
use sonde_model::MILLI_NANOS;
use sonde_model::value::parsed_bytes;

use super::column::Column;
use super::shape;
use crate::decode::{DecodeError, json, scalar};
use crate::time::{DAY_SECONDS, SECOND_NANOS};

const DAY_NANOS: i128 = (DAY_SECONDS * SECOND_NANOS) as i128;
/// 1970-01-01 as the Julian day that an INT96 counts in.
const JULIAN_EPOCH: i128 = 2_440_588;
/// A row's memory is reserved in steps of this size, so an ordinary row reserves none.
const RESERVE_STEP_BYTES: usize = 1 << 20;
/// No document that can be stored takes more once it is parsed, unless it is nearly all nulls.
const MAX_ROW_BYTES: usize = 256 << 20;

/// The times that are given as text. Unlike a date, text keeps nanoseconds and the lack of a zone.
pub(super) struct TextTimes {
    /// The dotted paths of a reading's own time.
    pub paths: Vec<String>,
    /// Whether every bare day is text too, so that the choice of a time field sees it as one.
    pub has_all_days: bool,
}

pub(super) struct RowReader<'a> {
    columns: &'a [(String, Column)],
    text_times: &'a TextTimes,
    /// Of the value at hand, with a dot before each name.
    path: String,
    /// About the memory that the row takes so far.
    bytes: usize,
}

impl<'a> RowReader<'a> {
    pub(super) fn new(columns: &'a [(String, Column)], text_times: &'a TextTimes) -> Self {
        Self { columns, text_times, path: String::new(), bytes: 0 }
    }

    /// An error is the reason to reject the row.
    pub(super) fn document(&mut self, batch: &RecordBatch, row: usize) -> Result<Document, String> {
        self.path.clear();
        self.bytes = 0;
        self.fields(self.columns, batch.columns(), row).map(shape::restore)
    }

    fn fields(
        &mut self,
        columns: &[(String, Column)],
        arrays: &[ArrayRef],
        row: usize,
    ) -> Result<Document, String> {
        let mut document = Document::new();
        for ((name, column), array) in columns.iter().zip(arrays) {
            self.add(&mut document, name, column, array, row)?;
        }
        Ok(document)
    }

    /// Adds a field, unless its cell is null.
    fn add(
        &mut self,
        document: &mut Document,
        name: &str,
        column: &Column,
        array: &ArrayRef,
        row: usize,
    ) -> Result<(), String> {
        if !is_null(array, row) {
            let above = self.path.len();
            self.path.extend([".", name]);
            self.reserve(parsed_bytes::FIELD + name.len())?;
            document.insert(name, self.value(column, array, row)?);
            self.path.truncate(above);
        }
        Ok(())
    }

    fn value(&mut self, column: &Column, array: &ArrayRef, row: usize) -> Result<Bson, String> {
        self.reserve(parsed_bytes::VALUE)?;
        let range = |offsets: &[i32]| offsets[row] as usize..offsets[row + 1] as usize;
        Ok(match column {
            _ if is_null(array, row) => Bson::Null,
            Column::Struct(fields) => self.fields(fields, array.as_struct().columns(), row)?.into(),
            Column::List(item) => {
                let list = array.as_list::<i32>();
                let items = range(list.offsets()).map(|at| self.value(item, list.values(), at));
                Bson::Array(items.collect::<Result<_, _>>()?)
            }
            Column::Map(pair) => {
                let map = array.as_map();
                let mut document = Document::new();
                for at in range(map.offsets()) {
                    let name = key_name(self.value(&pair[0], map.keys(), at)?);
                    self.add(&mut document, &name, &pair[1], map.values(), at)?;
                }
                document.into()
            }
            _ => match bytes(array, row) {
                Some(bytes) => self.spelled(column, array.data_type(), bytes)?,
                None => self.primitive(array, row)?,
            },
        })
    }

    /// A leaf that is stored as bytes.
    fn spelled(&mut self, column: &Column, of: &DataType, bytes: &[u8]) -> Result<Bson, String> {
        self.reserve(bytes.len())?;
        let text = || String::from_utf8_lossy(bytes).into_owned();
        Ok(match (column, bytes.as_chunks::<4>()) {
            (Column::Json, _) => match json::first_value(bytes, 0) {
                Ok((value, length)) if bytes[length..].trim_ascii().is_empty() => value,
                Ok(_) => return Err(format!("\"{:.80}\" has text after its JSON", self.field())),
                Err(why) => return Err(format!("in \"{:.80}\", {why}", self.field())),
            },
            // Spark, Hive and Impala write these in UTC, with no mark of that.
            (Column::Int96, (&[low, high, day], [])) => {
                let nanos = u64::from(u32::from_le_bytes(high)) << 32;
                let nanos = (nanos | u64::from(u32::from_le_bytes(low))) as i64;
                let days = i128::from(i32::from_le_bytes(day)) - JULIAN_EPOCH;
                self.time(days * DAY_NANOS + i128::from(nanos), false)?
            }
            (Column::Interval, (&[months, days, millis], [])) => {
                let count = |bytes| i64::from(u32::from_le_bytes(bytes));
                doc! { "months": count(months), "days": count(days), "milliseconds": count(millis) }
                    .into()
            }
            (Column::Uuid, _) if let Ok(id) = bytes.try_into() => {
                bson::Uuid::from_bytes(id).to_string().into()
            }
            (Column::Enum, _) => text().into(),
            _ if *of == DataType::Utf8View => text().into(),
            _ => Binary { subtype: BinarySubtype::Generic, bytes: bytes.into() }.into(),
        })
    }

    fn primitive(&self, array: &ArrayRef, row: usize) -> Result<Bson, String> {
        fn at<T: ArrowPrimitiveType>(array: &ArrayRef, row: usize) -> T::Native {
            array.as_primitive::<T>().value(row)
        }
        Ok(match array.data_type() {
            DataType::Boolean => array.as_boolean().value(row).into(),
            DataType::Int8 => Bson::Int32(at::<types::Int8Type>(array, row).into()),
            DataType::Int16 => Bson::Int32(at::<types::Int16Type>(array, row).into()),
            DataType::Int32 => Bson::Int32(at::<types::Int32Type>(array, row)),
            DataType::Int64 => Bson::Int64(at::<types::Int64Type>(array, row)),
            DataType::UInt8 => Bson::Int32(at::<types::UInt8Type>(array, row).into()),
            DataType::UInt16 => Bson::Int32(at::<types::UInt16Type>(array, row).into()),
            DataType::UInt32 => scalar::unsigned(at::<types::UInt32Type>(array, row).into()),
            DataType::UInt64 => scalar::unsigned(at::<types::UInt64Type>(array, row)),
            // Widened exactly, as pandas, Spark and DuckDB do, so that aggregates agree with theirs.
            DataType::Float16 => Bson::Double(at::<types::Float16Type>(array, row).to_f64()),
            DataType::Float32 => Bson::Double(at::<types::Float32Type>(array, row).into()),
            DataType::Float64 => Bson::Double(at::<types::Float64Type>(array, row)),
            DataType::Decimal128(_, scale) => {
                self.decimal(at::<types::Decimal128Type>(array, row), *scale)?
            }
            DataType::Decimal256(_, scale) => {
                self.decimal(at::<types::Decimal256Type>(array, row), *scale)?
            }
            DataType::Date32 => {
                self.time(i128::from(at::<types::Date32Type>(array, row)) * DAY_NANOS, true)?
            }
            DataType::Timestamp(unit, zone) => {
                let (count, unit_nanos) = match unit {
                    TimeUnit::Second => {
                        (at::<types::TimestampSecondType>(array, row), 1_000_000_000)
                    }
                    TimeUnit::Millisecond => {
                        (at::<types::TimestampMillisecondType>(array, row), 1_000_000)
                    }
                    TimeUnit::Microsecond => {
                        (at::<types::TimestampMicrosecondType>(array, row), 1_000)
                    }
                    TimeUnit::Nanosecond => (at::<types::TimestampNanosecondType>(array, row), 1),
                };
                self.time(i128::from(count) * unit_nanos, zone.is_none())?
            }
            DataType::Time32(TimeUnit::Millisecond) => {
                let millis = at::<types::Time32MillisecondType>(array, row);
                self.time_of_day(SignedDuration::from_millis(millis.into()))?
            }
            DataType::Time64(TimeUnit::Microsecond) => {
                let micros = at::<types::Time64MicrosecondType>(array, row);
                self.time_of_day(SignedDuration::from_micros(micros))?
            }
            DataType::Time64(TimeUnit::Nanosecond) => {
                let nanos = at::<types::Time64NanosecondType>(array, row);
                self.time_of_day(SignedDuration::from_nanos(nanos))?
            }
            other => {
                let field = self.field();
                return Err(format!("\"{field:.80}\" has the type {other}; write it as another"));
            }
        })
    }

    /// `is_local` tells that the time has no zone.
    fn time(&self, nanos: i128, is_local: bool) -> Result<Bson, String> {
        let is_own = self.text_times.paths.iter().any(|path| path == self.field());
        let is_day = is_local && nanos % DAY_NANOS == 0;
        let has_more_than_a_date = is_local || nanos % i128::from(MILLI_NANOS) != 0;
        let is_text = is_own && has_more_than_a_date || is_day && self.text_times.has_all_days;
        let exact = i64::try_from(nanos).ok().filter(|_| is_text);
        Ok(match exact.and_then(|nanos| Timestamp::from_nanosecond(nanos.into()).ok()) {
            Some(time) if is_day => Offset::UTC.to_datetime(time).date().to_string().into(),
            Some(time) if is_local => Offset::UTC.to_datetime(time).to_string().into(),
            Some(time) => time.to_string().into(),
            None => match i64::try_from(nanos.div_euclid(MILLI_NANOS.into())) {
                Ok(millis) => DateTime::from_millis(millis).into(),
                Err(_) => {
                    return Err(format!("the time in \"{:.80}\" is in no year", self.field()));
                }
            },
        })
    }

    fn time_of_day(&self, since_midnight: SignedDuration) -> Result<Bson, String> {
        match civil::Time::MIN.checked_add(since_midnight) {
            Ok(time) => Ok(time.to_string().into()),
            Err(_) if since_midnight == SignedDuration::from_hours(24) => Ok("24:00:00".into()),
            Err(_) => {
                Err(format!("the time of day in \"{:.80}\" is outside its day", self.field()))
            }
        }
    }

    /// A Decimal128, or a double if it has too many digits for one.
    fn decimal(&self, digits: impl std::fmt::Display, scale: i8) -> Result<Bson, String> {
        let text = format!("{digits}E{}", -i32::from(scale));
        let number = text.parse().map(Bson::Decimal128).or_else(|_| text.parse().map(Bson::Double));
        number.map_err(|_| format!("the decimal in \"{:.80}\" is too long; round it", self.field()))
    }

    fn field(&self) -> &str {
        self.path.strip_prefix('.').unwrap_or_default()
    }

    /// Counts memory before it is taken. A few stored bytes can stand for a row of any size.
    fn reserve(&mut self, bytes: usize) -> Result<(), String> {
        let steps_before = self.bytes / RESERVE_STEP_BYTES;
        self.bytes += bytes;
        if self.bytes > MAX_ROW_BYTES {
            return Err(DecodeError::DocumentTooLarge.to_string());
        } else if self.bytes / RESERVE_STEP_BYTES > steps_before {
            charge_value(self.bytes).map_err(|why| why.to_string())?;
        }
        Ok(())
    }
}

fn is_null(array: &ArrayRef, row: usize) -> bool {
    array.is_null(row) || array.data_type().is_null()
}

fn bytes(array: &ArrayRef, row: usize) -> Option<&[u8]> {
    match array.data_type() {
        DataType::Utf8View => Some(array.as_string_view().value(row).as_bytes()),
        DataType::BinaryView => Some(array.as_binary_view().value(row)),
        DataType::FixedSizeBinary(_) => Some(array.as_fixed_size_binary().value(row)),
        _ => None,
    }
}

/// A map's key as the name of a field.
fn key_name(key: Bson) -> String {
    match key {
        Bson::String(text) => text,
        Bson::Decimal128(number) => number.to_string(),
        Bson::DateTime(time) if let Ok(text) = time.try_to_rfc3339_string() => text,
        other => other.into_relaxed_extjson().to_string(),
    }
}
