//! A table's records to rows.

use std::ops::Range;

use bson::Document;
use sonde_model::{Path, ReadingsSpec};

use super::cells::{self, Record, is_missing, unquote};
use super::column_type::{self, ColumnRule, ColumnType, SeriesType};
use super::columns::Columns;
use super::numbers::{self, Decimal, Notation};
use super::spelling::Spelling;
use crate::decode::scalar::{self, Scalar};
use crate::decode::{
    self, BYTE_ORDER_MARK, DecodeError, Decoder, Envelope, MessageReader, Role, RowWriter, Slot,
};

const STRAY_QUOTE: &str =
    "a quote is not closed, or text follows it; write a quote inside a quoted cell as \"\"";
const INTERRUPTED: &str =
    "the row is cut off by NUL bytes, as a power cut leaves them; correct it, or delete it";

/// Adds whole records, numbering their lines from 0. Returns how many lines they take.
pub(super) fn decode(
    columns: &Columns,
    spelling: Option<&Spelling>,
    mut text: &[u8],
    decoder: &mut Decoder,
    mut envelope: Envelope<'_>,
) -> u64 {
    let mut table = Table::new(columns, spelling, decoder.row_writer().map(|row| &row.spec));
    let mut line = 0;
    while let Some(record) = table.cells.split(text) {
        let (bytes, rest) = text.split_at(record.len());
        envelope.origin = line;
        let added = match record {
            Record::Whole(_) => table.add(bytes, decoder, &envelope),
            Record::Broken(_) if table.cells.is_header(bytes) || cells::is_comment(bytes) => Ok(()),
            Record::Broken(_) => Err(STRAY_QUOTE.to_owned().into()),
            Record::Interrupted(_) => Err(INTERRUPTED.to_owned().into()),
        };
        if let Err(reason) = added {
            let is_last = matches!(reason, DecodeError::OtherHeader);
            decoder.reject(line, 0, reason, &[]);
            if is_last {
                break;
            }
        }
        line += bytes.iter().filter(|&&byte| byte == b'\n').count() as u64;
        text = rest;
    }
    line
}

/// Shows each record that is a row of the table, with its cells.
pub(super) fn each_row(
    columns: &Columns,
    mut text: &[u8],
    mut visit: impl FnMut(&mut Cells<'_>, &[u8]),
) {
    let mut cells = Cells::new(columns);
    while let Some(record) = cells.split(text) {
        let (bytes, rest) = text.split_at(record.len());
        if matches!(record, Record::Whole(_))
            && cells.misfit(bytes).is_none()
            && !cells.are_blank(bytes, 0)
            && !cells::is_comment(bytes)
            && !cells.is_header(bytes)
        {
            visit(&mut cells, bytes);
        }
        text = rest;
    }
}

/// One for each column of a readings collection, and none for a plain one.
fn slots(columns: &Columns, spec: Option<&ReadingsSpec>) -> Vec<Slot> {
    let slot = |spec: &ReadingsSpec, name: &String| {
        let is_identity = spec.device_fields.contains(name) || spec.time_field == *name;
        Slot::new(if is_identity { Path::dotted(name) } else { Path::from_joined(name) }, spec)
    };
    columns.names.iter().filter_map(|name| Some(slot(spec?, name))).collect()
}

pub(super) fn roles(columns: &Columns, spec: Option<&ReadingsSpec>) -> Vec<Role> {
    slots(columns, spec).iter().map(|slot| slot.role).collect()
}

/// Why a record's cells cannot be given to the columns.
#[derive(Clone, Copy, Debug, thiserror::Error)]
enum Misfit {
    #[error("the row has {found} cells, but the header has {named}")]
    TooLong { found: usize, named: usize },
    #[error("the file ends inside this row, which has {found} of its {named} cells")]
    CutOff { found: usize, named: usize },
    #[error("the row lacks a cell, and its spaces do not show which; write NA in its place")]
    Unaligned,
    #[error("the row has too few cells")]
    Comment,
}

/// The cells of one record at a time.
pub(super) struct Cells<'c> {
    columns: &'c Columns,
    ranges: Vec<Range<usize>>,
    /// Whether each of them is known to be in its column.
    are_placed: bool,
    unquoted: Vec<u8>,
    joined: Vec<u8>,
}

impl<'c> Cells<'c> {
    fn new(columns: &'c Columns) -> Self {
        let (ranges, unquoted, joined) = Default::default();
        Self { columns, ranges, are_placed: true, unquoted, joined }
    }

    fn split(&mut self, text: &[u8]) -> Option<Record> {
        let header = &self.columns.header;
        let record = cells::split(text, header.separator, true, &mut self.ranges)?;
        self.are_placed = header.alignment.fill(&text[..record.len()], &mut self.ranges).is_some();
        if header.has_row_names && !self.ranges.is_empty() {
            self.ranges.remove(0);
        }
        (!text.is_empty()).then_some(record)
    }

    fn is_header(&self, record: &[u8]) -> bool {
        let record = record.strip_prefix(BYTE_ORDER_MARK).unwrap_or(record).trim_ascii();
        self.columns.header.lines.iter().any(|line| line == record)
    }

    fn are_blank(&self, record: &[u8], from: usize) -> bool {
        let mut cells = self.ranges.iter().skip(from);
        cells.all(|cell| matches!(record[cell.clone()].trim_ascii(), b"" | b"\"\""))
    }

    /// A short row fits: its last fields are missing.
    fn misfit(&self, record: &[u8]) -> Option<Misfit> {
        let (found, named) = (self.ranges.len(), self.columns.named);
        if !self.are_placed {
            Some(Misfit::Unaligned)
        } else if found >= named {
            let is_too_long = !self.are_blank(record, self.columns.names.len());
            is_too_long.then_some(Misfit::TooLong { found, named })
        } else if cells::is_comment(record) && !has_date(record) {
            Some(Misfit::Comment)
        } else {
            let is_cut_off = found < self.columns.shortest_row && !record.ends_with(b"\n");
            is_cut_off.then_some(Misfit::CutOff { found, named })
        }
    }

    /// The hash of a record's series, which `columns` name.
    pub(super) fn series(&mut self, record: &[u8], columns: &[usize]) -> u64 {
        columns.iter().fold(0, |hash, &it| column_type::series_hash(hash, self.get(record, it)))
    }

    /// A cell's text, unless it is missing. A time comes with its other columns.
    #[inline]
    pub(super) fn get<'t>(&'t mut self, record: &'t [u8], column: usize) -> Option<&'t [u8]> {
        let raw = |column: usize| self.ranges.get(column).map(|range| &record[range.clone()]);
        let time = &self.columns.joined;
        match time.place(column) {
            Some(0) => {
                self.joined.clear();
                for (place, column) in time.columns().enumerate() {
                    time.append(
                        place,
                        unquote(raw(column)?, &mut self.unquoted),
                        &mut self.joined,
                    )?;
                }
                Some(&self.joined)
            }
            Some(_) => None,
            None => {
                Some(unquote(raw(column)?, &mut self.unquoted)).filter(|cell| !is_missing(cell))
            }
        }
    }
}

/// Whether a record has a date between two of the usual separators.
fn has_date(record: &[u8]) -> bool {
    let mut cells = record.split(|byte| b",;|\t".contains(byte));
    !record.starts_with(b"# ") && cells.any(|cell| crate::dates::is_date(cell.trim_ascii()))
}

/// What a cell stands for.
enum Value<'t> {
    Scalar(Scalar<'t>),
    Missing,
    /// Text in a column of numbers, which goes into a field of its own.
    Stray(&'t str),
}

/// An error continues a sentence that names the cell.
#[inline]
fn value<'t>(
    cell: &'t [u8],
    role: Role,
    rule: &ColumnRule,
    notation: Notation,
    series: u64,
) -> Result<Value<'t>, String> {
    let column_type = rule.column_type;
    let number = scalar::number(cell).filter(|number| number.1 == cell.len()).map(|n| n.0);
    let is_integer = || cell.iter().all(|byte| matches!(byte, b'0'..=b'9' | b'-'));
    let is_code = || column_type::is_hex_like_float(cell);
    // As doubles, `1.10` and `1.1` would be one device, and times and long serial numbers would
    // lose digits.
    let takes_doubles = role == Role::Value
        || column_type == ColumnType::Numbers && (cell.ends_with(b".0") || !cell.ends_with(b"0"));
    match number.filter(|_| column_type != ColumnType::Text) {
        Some(integer @ (Scalar::Int32(_) | Scalar::Int64(_))) => Ok(Value::Scalar(integer)),
        Some(double) if takes_doubles && notation.takes_points() && !is_integer() && !is_code() => {
            Ok(Value::Scalar(double))
        }
        _ => rarer_value(cell, role, rule, notation, series),
    }
}

fn rarer_value<'t>(
    cell: &'t [u8],
    role: Role,
    rule: &ColumnRule,
    notation: Notation,
    series: u64,
) -> Result<Value<'t>, String> {
    let text = str::from_utf8(cell)
        .map_err(|_| "is not UTF-8; name the file's encoding with --encoding".to_owned())?;
    if role != Role::Value || rule.column_type == ColumnType::Text {
        return Ok(Value::Scalar(Scalar::Text(cell)));
    }
    let scalar = match column_type::boolean(cell) {
        Some(flag) => Some(Scalar::Bool(flag)),
        None if column_type::is_infinity(cell) && notation != Notation::Plain => {
            text.parse().ok().map(Scalar::Double)
        }
        None if column_type::is_hex_like_float(cell) => None,
        None => match column_type::padded_integer(cell).filter(|_| rule.reads_padded) {
            Some(integer) => Some(Scalar::integer(integer)),
            None => notation.read(text.trim())?,
        },
    };
    Ok(match (scalar, rule.series_type(series)) {
        (Some(scalar), _) => Value::Scalar(scalar),
        (None, SeriesType::Numbers) if column_type::is_placeholder(cell) => Value::Missing,
        (None, SeriesType::Numbers | SeriesType::Unknown) => Value::Stray(text),
        (None, SeriesType::Text) => Value::Scalar(Scalar::Text(cell)),
    })
}

/// A time as the decoder takes it, if it is written another way.
#[inline]
fn respell(cell: &[u8], spelling: Option<&Spelling>) -> Result<Option<String>, String> {
    if let Some(spelling) = spelling {
        return spelling.to_iso(cell);
    }
    let text =
        Some(cell).filter(|cell| cell.contains(&b',')).and_then(|it| str::from_utf8(it).ok());
    // Seconds since 1970, with a decimal comma. Their digits are kept, since a double drops some.
    let text = text.filter(|text| numbers::read(text, Decimal::Comma).is_some());
    Ok(text.map(|text| text.replace('.', "").replace(',', ".")))
}

/// Turns records into rows of one batch.
struct Table<'c> {
    columns: &'c Columns,
    spelling: Option<&'c Spelling>,
    /// One for each column of a readings collection.
    slots: Vec<Slot>,
    /// Whether a device or time field is dotted, so that its column goes inside a document.
    is_nested: bool,
    /// The columns that name a row's series, or none if no column's rule depends on it.
    series_columns: &'c [usize],
    cells: Cells<'c>,
}

impl<'c> Table<'c> {
    fn new(
        columns: &'c Columns,
        spelling: Option<&'c Spelling>,
        spec: Option<&ReadingsSpec>,
    ) -> Self {
        let slots = slots(columns, spec);
        let is_nested = columns
            .names
            .iter()
            .zip(&slots)
            .any(|(name, slot)| slot.role != Role::Value && name.contains('.'));
        let is_mixed = columns.rules.iter().any(|rule| rule.column_type == ColumnType::Mixed);
        let series_columns = if is_mixed { &columns.series_columns[..] } else { &[] };
        Self { columns, spelling, slots, is_nested, series_columns, cells: Cells::new(columns) }
    }

    /// If a record has the time column's name for a cell, whether it has all the names in order.
    fn as_header(&mut self, record: &[u8]) -> Option<bool> {
        let names = &self.columns.header.names;
        let time = names.get(self.slots.iter().position(|slot| slot.role == Role::Time)?)?;
        let Cells { ranges, unquoted, .. } = &mut self.cells;
        let cells = ranges.iter().map(|cell| unquote(&record[cell.clone()], unquoted).to_vec());
        let cells: Vec<_> = cells.filter(|cell| !cell.is_empty()).collect();
        let names = names.iter().filter(|name| !name.is_empty()).map(String::as_bytes);
        let has_time = cells.len() > 1 && cells.iter().any(|cell| cell == time.as_bytes());
        has_time.then(|| cells.iter().map(Vec::as_slice).eq(names))
    }

    fn add(
        &mut self,
        record: &[u8],
        decoder: &mut Decoder,
        envelope: &Envelope<'_>,
    ) -> Result<(), DecodeError> {
        if self.cells.are_blank(record, 0) {
            return Ok(());
        }
        let misfit = self.cells.misfit(record);
        let row = decoder.row_writer().filter(|_| misfit.is_none() && !self.is_nested);
        let is_written = row.and_then(|row| self.write(record, row, envelope)).is_some();
        // Old DOS programs end a file with Ctrl-Z.
        if is_written || self.cells.is_header(record) || record.trim_ascii() == b"\x1a" {
            return Ok(());
        }
        let added = match misfit {
            None => self
                .document(record)
                .and_then(|row| MessageReader::new(decoder, envelope, 0).push(row, None)),
            Some(misfit) => Err(misfit.to_string().into()),
        };
        if added.is_ok() {
            return Ok(());
        }
        // A row's first cell may start with `#` too, so only what is no row is a comment.
        let is_row = misfit.is_none() && !record.starts_with(b"# ") || has_date(record);
        if cells::is_comment(record) && !is_row {
            return Ok(());
        }
        match self.as_header(record) {
            Some(true) => Ok(()),
            Some(false) => Err(DecodeError::OtherHeader),
            None => added,
        }
    }

    fn write(&mut self, record: &[u8], row: &mut RowWriter, envelope: &Envelope<'_>) -> Option<()> {
        row.begin();
        let series = self.cells.series(record, self.series_columns);
        let slots = self.slots.iter_mut().zip(&self.columns.notations);
        for (column, (slot, &notation)) in slots.enumerate() {
            let Some(cell) = self.cells.get(record, column) else { continue };
            if slot.role == Role::Time
                && let Some(time) = respell(cell, self.spelling).ok()?
            {
                row.put(slot, Scalar::Text(time.as_bytes()))?;
            } else {
                match value(cell, slot.role, &self.columns.rules[column], notation, series).ok()? {
                    Value::Scalar(scalar) => row.put(slot, scalar)?,
                    Value::Missing => {}
                    Value::Stray(_) => return None,
                }
            }
        }
        row.commit(envelope)
    }

    fn document(&mut self, record: &[u8]) -> Result<Document, DecodeError> {
        let mut document = Document::new();
        let series = self.cells.series(record, self.series_columns);
        for (column, name) in self.columns.names.iter().enumerate() {
            let Some(cell) = self.cells.get(record, column) else { continue };
            let role = self.slots.get(column).map_or(Role::Value, |slot| slot.role);
            let time = if role == Role::Time { respell(cell, self.spelling)? } else { None };
            let cell = time.as_ref().map_or(cell, String::as_bytes);
            let value = value(
                cell,
                role,
                &self.columns.rules[column],
                self.columns.notations[column],
                series,
            )
            .map_err(|why| format!("{:.80?} in {name:?} {why}", String::from_utf8_lossy(cell)))?;
            match (value, role) {
                (Value::Scalar(it), Role::Value) => drop(document.insert(name, it.to_bson())),
                (Value::Scalar(it), _) => decode::set(&mut document, name, it.to_bson())?,
                (Value::Stray(text), _) => {
                    drop(document.insert(self.columns.text_field(column), text))
                }
                (Value::Missing, _) => {}
            }
        }
        Ok(document)
    }
}
