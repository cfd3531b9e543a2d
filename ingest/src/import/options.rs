//! What a user may say about a file.

use std::sync::Arc;

use encoding_rs::Encoding;
use sonde_model::{OnConflict, Precision};
use sonde_query::Transform;

use crate::dates::DateOrder;
use crate::decode::parse_pipeline;
use crate::{Error, Result};

#[derive(Clone, Copy, Debug, PartialEq)]
pub enum InputFormat {
    Json,
    Bson,
    Csv,
    LineProtocol,
    Avro,
    Parquet,
}

/// The mark before a number's fraction.
#[derive(Clone, Copy, Debug, PartialEq)]
pub enum Decimal {
    Point,
    Comma,
}

/// What is left out is found in the file.
#[derive(Clone, Debug, Default)]
pub struct ImportOptions {
    pub device_fields: Vec<String>,
    /// The device of rows that name none.
    pub device: Option<String>,
    /// Of a request's body. Like a file's own name, it is the device if no field looks like one.
    pub file_name: Option<String>,
    pub time_field: Option<String>,
    /// In place of `time_field`: a table's column of dates, and its column of times of day.
    pub time_columns: Option<[String; 2]>,
    /// An IANA name or an offset, for times that have no zone. The default is UTC.
    pub timezone: Option<String>,
    pub plain: bool,
    /// For a new collection. The default is the format's.
    pub on_conflict: Option<OnConflict>,
    /// Whether the readings replace the stored ones that have their devices and times.
    pub replace: bool,
    /// An array whose items are the readings.
    pub unwind: Option<String>,
    pub transform: Option<Arc<Transform>>,
    pub input_format: Option<InputFormat>,
    pub encoding: Option<&'static Encoding>,
    /// A space stands for any number of them.
    pub separator: Option<u8>,
    /// The line that names the columns, from 1; 0 if none does.
    pub header_line: Option<u64>,
    pub decimal: Option<Decimal>,
    pub date_order: Option<DateOrder>,
    /// A `strptime` pattern, or `excel`.
    pub time_format: Option<String>,
    pub time_unit: Option<Precision>,
}

const FLAGS: &str = "device-field, device, time-field, timezone, plain, on-conflict, replace, \
                     unwind, pipeline, input-format, \
                     encoding, separator, header-line, decimal, date-order, time-format or \
                     time-unit";

impl ImportOptions {
    pub(super) fn names_time(&self) -> bool {
        self.time_field.is_some() || self.time_columns.is_some()
    }

    /// Takes a flag of `sonde import` by its name, such as `date-order`. `device-field` adds one,
    /// and a second `time-field` makes a pair of columns.
    pub fn set(&mut self, flag: &str, value: &str) -> Result<()> {
        let refuse =
            |wanted: &str| Error::Invalid(format!("--{flag} cannot be {value:?}; use {wanted}"));
        let text = |wanted| if value.is_empty() { Err(refuse(wanted)) } else { Ok(value.into()) };
        let word = value.to_ascii_lowercase();
        let switch = || match &*word {
            "" | "true" | "1" => Ok(true),
            "false" | "0" => Ok(false),
            _ => Err(refuse("true or false")),
        };
        match flag {
            "device-field" => self.device_fields.push(text("a field's name")?),
            "device" => self.device = Some(text("a device's id")?),
            "file-name" => self.file_name = Some(text("a file's name")?),
            "time-field" if self.time_columns.is_some() => {
                return Err(refuse("it at most twice, for a date and a time of day"));
            }
            "time-field" => match (self.time_field.take(), text("a field's name")?) {
                (Some(date), clock) => self.time_columns = Some([date, clock]),
                (None, field) => self.time_field = Some(field),
            },
            "timezone" => self.timezone = Some(text("a name like Europe/Brussels")?),
            "unwind" => self.unwind = Some(text("an array's name")?),
            "pipeline" => self.transform = parse_pipeline(value)?,
            "plain" => self.plain = switch()?,
            "replace" => self.replace = switch()?,
            "on-conflict" => {
                self.on_conflict = Some(word.parse().map_err(|_| refuse("keep or merge"))?);
            }
            "input-format" => {
                self.input_format = Some(match &*word {
                    "json" | "jsonl" | "ndjson" => InputFormat::Json,
                    "bson" => InputFormat::Bson,
                    "csv" | "tsv" => InputFormat::Csv,
                    "line-protocol" | "lp" | "influx" => InputFormat::LineProtocol,
                    "avro" => InputFormat::Avro,
                    "parquet" => InputFormat::Parquet,
                    _ => {
                        return Err(refuse("json, bson, csv, tsv, line-protocol, avro or parquet"));
                    }
                });
                self.separator = self.separator.or((word == "tsv").then_some(b'\t'));
            }
            "encoding" => {
                let encoding = Encoding::for_label_no_replacement(value.as_bytes());
                let wanted = "a name like utf-8, utf-16le, windows-1250 or shift_jis";
                self.encoding = Some(encoding.ok_or_else(|| refuse(wanted))?);
            }
            "separator" => {
                self.separator = Some(match word.as_bytes() {
                    b"tab" | b"\\t" | b"\t" => b'\t',
                    b"space" | b" " => b' ',
                    b"comma" => b',',
                    b"semicolon" => b';',
                    &[mark] if mark.is_ascii_punctuation() && mark != b'"' => mark,
                    _ => return Err(refuse("tab, space, or one mark such as ';' or '|'")),
                });
            }
            "header-line" => {
                let line = value.parse().map_err(|_| refuse("a line's number, or 0 for none"))?;
                self.header_line = Some(line);
            }
            "decimal" => {
                self.decimal = Some(match &*word {
                    "point" | "dot" | "." => Decimal::Point,
                    "comma" | "," => Decimal::Comma,
                    _ => return Err(refuse("point or comma")),
                });
            }
            "date-order" => {
                let order = DateOrder::ALL.into_iter().find(|order| order.name() == word);
                self.date_order = Some(order.ok_or_else(|| refuse("dmy, mdy or ymd"))?);
            }
            "time-format" if word == "excel" => self.time_format = Some(word),
            "time-format" if value.contains('%') => self.time_format = Some(value.into()),
            "time-format" => return Err(refuse("a pattern like '%Y%m%d %H%M', or excel")),
            "time-unit" => {
                self.time_unit = Some(word.parse().map_err(|_| refuse("s, ms, us or ns"))?);
            }
            _ => return Err(Error::Invalid(format!("{flag:?} is not an option; use {FLAGS}"))),
        }
        Ok(())
    }
}
