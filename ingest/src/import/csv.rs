//! A table's records to rows.

use std::ops::Range;

use bson::Document;
use sonde_model::{Path, ReadingsSpec};

use super::cells::{self, Record, is_missing, unquote};
use super::columns::Columns;
use super::numbers::{self, Decimal, Notation};
use super::spelling::Spelling;
use crate::decode::scalar::{self, Scalar};
use crate::decode::{self, BYTE_ORDER_MARK, Decoder, Envelope, Rejection, Role, RowWriter, Slot};

const STRAY_QUOTE: &str =
    "a quote is not closed, or text follows it; write a quote inside a quoted cell as \"\"";
/// The rows below it would go into the wrong fields, so this rejection ends an import.
pub(super) const OTHER_HEADER: &str = "this is a header with other columns than the first";

/// Adds whole records, numbering their lines from 0. Returns how many lines they take.
pub(super) fn decode(
    columns: &Columns,
    spelling: Option<&Spelling>,
    mut text: &[u8],
    decoder: &mut Decoder,
    key: Option<&[u8]>,
) -> u64 {
    let mut table = Table::new(columns, spelling, decoder.row_writer().map(|row| &row.spec));
    let mut line = 0;
    while let Some(record) = table.cells.split(text) {
        let (bytes, rest) = text.split_at(record.len());
        let envelope = Envelope { origin: line, key, ..Envelope::default() };
        let added = match record {
            Record::Whole(_) => table.add(bytes, decoder, &envelope),
            Record::Broken(_) if table.is_header(bytes) || cells::is_comment(bytes) => Ok(()),
            Record::Broken(_) => Err(STRAY_QUOTE.into()),
        };
        if let Err(reason) = added {
            let is_last = reason == OTHER_HEADER;
            let bytes = bytes.trim_ascii_end().to_vec();
            decoder.rejections().push(Rejection { origin: line, item: 0, reason, bytes });
            if is_last {
                break;
            }
        }
        line += bytes.iter().filter(|&&byte| byte == b'\n').count() as u64;
        text = rest;
    }
    line
}

/// Shows every cell that has a value, with its column, in the records that fit the table.
pub(super) fn each_cell(columns: &Columns, mut text: &[u8], mut visit: impl FnMut(usize, &[u8])) {
    let mut cells = Cells::new(columns);
    while let Some(record) = cells.split(text) {
        let (bytes, rest) = text.split_at(record.len());
        if matches!(record, Record::Whole(_)) && cells.fit(bytes) {
            for column in 0..cells.count() {
                if let Some(cell) = cells.get(bytes, column) {
                    visit(column, cell);
                }
            }
        }
        text = rest;
    }
}

/// The cells of one record at a time.
struct Cells<'c> {
    columns: &'c Columns,
    ranges: Vec<Range<usize>>,
    unquoted: Vec<u8>,
    joined: Vec<u8>,
}

impl<'c> Cells<'c> {
    fn new(columns: &'c Columns) -> Self {
        Self { columns, ranges: Vec::new(), unquoted: Vec::new(), joined: Vec::new() }
    }

    fn split(&mut self, text: &[u8]) -> Option<Record> {
        let record = cells::split(text, self.columns.header.separator, true, &mut self.ranges);
        record.filter(|_| !text.is_empty())
    }

    fn count(&self) -> usize {
        self.ranges.len().min(self.columns.names.len())
    }

    fn are_blank(&self, record: &[u8], from: usize) -> bool {
        let mut cells = self.ranges.iter().skip(from);
        cells.all(|cell| matches!(record[cell.clone()].trim_ascii(), b"" | b"\"\""))
    }

    fn fit(&self, record: &[u8]) -> bool {
        self.ranges.len() >= self.columns.required
            && self.are_blank(record, self.columns.names.len())
    }

    /// A cell's text, unless it is missing. A time comes with its other columns.
    #[inline]
    fn get<'t>(&'t mut self, record: &'t [u8], column: usize) -> Option<&'t [u8]> {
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

/// What a cell stands for. An error continues a sentence that names the cell.
#[inline]
fn value(cell: &[u8], role: Role, notation: Notation) -> Result<Scalar<'_>, String> {
    let number = scalar::number(cell).filter(|number| number.1 == cell.len()).map(|n| n.0);
    let is_integer = || cell.iter().all(|byte| matches!(byte, b'0'..=b'9' | b'-'));
    match (number, role) {
        (Some(integer @ (Scalar::Int32(_) | Scalar::Int64(_))), _) => Ok(integer),
        // As doubles, `1.10` and `1.1` would be one device, and times and long serial numbers
        // would lose digits.
        (Some(double), Role::Value) if notation.takes_points() && !is_integer() => Ok(double),
        _ => rarer_value(cell, role, notation),
    }
}

fn rarer_value(cell: &[u8], role: Role, notation: Notation) -> Result<Scalar<'_>, String> {
    let text = str::from_utf8(cell)
        .map_err(|_| "is not UTF-8; name the file's encoding with --encoding".to_owned())?;
    let other = match text {
        _ if role != Role::Value => None,
        "true" | "True" | "TRUE" => Some(Scalar::Bool(true)),
        "false" | "False" | "FALSE" => Some(Scalar::Bool(false)),
        "inf" | "Inf" | "INF" | "Infinity" | "-inf" | "-Inf" | "-INF" | "-Infinity"
            if notation != Notation::Plain =>
        {
            text.parse().ok().map(Scalar::Double)
        }
        _ => notation.read(text.trim())?,
    };
    Ok(other.unwrap_or(Scalar::Text(cell)))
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
    cells: Cells<'c>,
}

impl<'c> Table<'c> {
    fn new(
        columns: &'c Columns,
        spelling: Option<&'c Spelling>,
        spec: Option<&ReadingsSpec>,
    ) -> Self {
        let slot = |spec: &ReadingsSpec, name: &String| {
            let is_identity = spec.device_fields.contains(name) || spec.time_field == *name;
            Slot::new(if is_identity { Path::dotted(name) } else { Path::from_joined(name) }, spec)
        };
        let names = &columns.names;
        let slots: Vec<_> = names.iter().filter_map(|name| Some(slot(spec?, name))).collect();
        let is_nested = names
            .iter()
            .zip(&slots)
            .any(|(name, slot)| slot.role != Role::Value && name.contains('.'));
        Self { columns, spelling, slots, is_nested, cells: Cells::new(columns) }
    }

    fn is_header(&self, record: &[u8]) -> bool {
        let record = record.strip_prefix(BYTE_ORDER_MARK).unwrap_or(record).trim_ascii();
        self.columns.header.lines.iter().any(|line| line == record)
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
    ) -> Result<(), String> {
        if self.cells.are_blank(record, 0) {
            return Ok(());
        }
        let fits = self.cells.fit(record);
        let row = decoder.row_writer().filter(|_| fits && !self.is_nested);
        let is_written = row.and_then(|row| self.write(record, row, envelope)).is_some();
        // Old DOS programs end a file with Ctrl-Z.
        if is_written || self.is_header(record) || record.trim_ascii() == b"\x1a" {
            return Ok(());
        }
        let (found, expected) = (self.cells.ranges.len(), self.columns.required);
        let added = match fits {
            true => self.document(record).and_then(|row| decoder.push(row, None, envelope)),
            false => Err(format!("the row has {found} cells, but the header has {expected}")),
        };
        if added.is_ok() {
            return Ok(());
        }
        // A row's first cell may start with `#` too, so only what is no row is a comment.
        let mut all = record.split(|&byte| byte == self.columns.header.separator);
        let is_row = !record.starts_with(b"# ")
            && (fits || all.any(|cell| crate::dates::is_date(cell.trim_ascii())));
        if cells::is_comment(record) && !is_row {
            return Ok(());
        }
        match self.as_header(record) {
            Some(true) => Ok(()),
            Some(false) => Err(OTHER_HEADER.into()),
            None => added,
        }
    }

    fn write(&mut self, record: &[u8], row: &mut RowWriter, envelope: &Envelope<'_>) -> Option<()> {
        row.begin();
        let slots = self.slots.iter_mut().zip(&self.columns.notations);
        for (column, (slot, &notation)) in slots.enumerate() {
            let Some(cell) = self.cells.get(record, column) else { continue };
            if slot.role == Role::Time
                && let Some(time) = respell(cell, self.spelling).ok()?
            {
                row.put(slot, Scalar::Text(time.as_bytes()))?;
            } else {
                row.put(slot, value(cell, slot.role, notation).ok()?)?;
            }
        }
        row.commit(envelope)
    }

    fn document(&mut self, record: &[u8]) -> Result<Document, String> {
        let mut document = Document::new();
        for (column, name) in self.columns.names.iter().enumerate() {
            let Some(cell) = self.cells.get(record, column) else { continue };
            let role = self.slots.get(column).map_or(Role::Value, |slot| slot.role);
            let time = if role == Role::Time { respell(cell, self.spelling)? } else { None };
            let cell = time.as_ref().map_or(cell, String::as_bytes);
            let value = value(cell, role, self.columns.notations[column]).map_err(|why| {
                format!("{:.80?} in {name:?} {why}", String::from_utf8_lossy(cell))
            })?;
            match role {
                Role::Value => drop(document.insert(name, value.to_bson())),
                _ => decode::set(&mut document, name, value.to_bson())?,
            }
        }
        Ok(document)
    }
}
