//! Decodes a table's records into rows: straight into columns, or else by way of a document.

use std::ops::Range;

use bson::Document;
use sonde_model::{Path, ReadingsSpec};

use super::cells::{self, Record, is_comment, is_missing, unquote};
use super::column_type::{self, ColumnType, SeriesType};
use super::columns::Columns;
use super::numbers::{self, Notation};
use super::{Table, Typing};
use crate::decode::scalar::{self, Scalar};
use crate::decode::{
    self, BYTE_ORDER_MARK, DecodeError, Decoder, Envelope, MessageReader, Role, RowWriter, Slot,
};
use crate::import::Decimal;
use crate::import::time_format::TimeFormat;

impl Table {
    /// Adds whole records, numbering their lines from 0. Returns how many lines they take.
    pub(crate) fn decode(
        &self,
        text: &[u8],
        time_format: Option<&TimeFormat>,
        decoder: &mut Decoder,
        mut envelope: Envelope<'_>,
    ) -> u64 {
        let mut reader = RowReader::new(self, text, time_format, decoder);
        while let Some(record) = reader.cells.advance() {
            let bytes = reader.cells.record;
            let added = match record {
                Record::Whole => reader.add(decoder, &envelope),
                Record::Broken if reader.cells.is_header() || is_comment(bytes) => Ok(()),
                Record::Broken => Err(BadRow::StrayQuote.to_string().into()),
                Record::Interrupted => Err(BadRow::Interrupted.to_string().into()),
            };
            if let Err(error) = added {
                // The rows below another header would go into the wrong fields.
                let is_last = matches!(error, DecodeError::OtherHeader);
                decoder.reject(envelope.origin, 0, error, &[]);
                if is_last {
                    break;
                }
            }
            envelope.origin += bytes.iter().filter(|&&byte| byte == b'\n').count() as u64;
        }
        envelope.origin
    }
}

/// The slot of a column. Only a device or time field's dots nest it in a document.
pub(super) fn slot(name: &str, spec: &ReadingsSpec) -> Slot {
    let is_identity = spec.identity().any(|field| field == name);
    Slot::new(if is_identity { Path::dotted(name) } else { Path::from_joined(name) }, spec)
}

/// Why a record's cells cannot be given to the columns.
#[derive(Clone, Copy, Debug, thiserror::Error)]
enum BadRow {
    #[error(
        "a quote is not closed, or text follows it; write a quote inside a quoted cell as \"\""
    )]
    StrayQuote,
    #[error(
        "the row is cut off by NUL bytes, as a power cut leaves them; correct it, or delete it"
    )]
    Interrupted,
    #[error("the row has {found} cells, but the header has {named}")]
    TooLong { found: usize, named: usize },
    #[error("the file ends inside this row, which has {found} of its {named} cells")]
    CutOff { found: usize, named: usize },
    #[error("the row lacks a cell, and its spaces do not show which; write NA in its place")]
    Unaligned,
    #[error("the row has too few cells")]
    Comment,
}

/// A cursor over a table's records, with the cells of the current one.
pub(super) struct Cells<'t> {
    columns: &'t Columns,
    record: &'t [u8],
    rest: &'t [u8],
    ranges: Vec<Range<usize>>,
    /// Whether each cell is known to be in its column.
    are_placed: bool,
    unquoted: Vec<u8>,
    joined: Vec<u8>,
}

impl<'t> Cells<'t> {
    pub(super) fn new(columns: &'t Columns, text: &'t [u8]) -> Self {
        let (ranges, unquoted, joined) = Default::default();
        Self { columns, record: &[], rest: text, ranges, are_placed: true, unquoted, joined }
    }

    /// Moves to the next record. `None` at the end.
    pub(super) fn advance(&mut self) -> Option<Record> {
        let header = &self.columns.header;
        let text = Some(self.rest).filter(|text| !text.is_empty())?;
        let (record, length) = cells::split(text, header.separator, true, &mut self.ranges)?;
        (self.record, self.rest) = text.split_at(length);
        self.are_placed = header.alignment.fill(self.record, &mut self.ranges).is_some();
        if header.has_row_names && !self.ranges.is_empty() {
            self.ranges.remove(0);
        }
        Some(record)
    }

    /// Whether a whole record is a row of data.
    pub(super) fn is_row(&self) -> bool {
        self.flaw().is_none() && !self.are_blank(0) && !is_comment(self.record) && !self.is_header()
    }

    /// Whether the record repeats a line of the header, as where files were joined.
    fn is_header(&self) -> bool {
        let record = self.record.strip_prefix(BYTE_ORDER_MARK).unwrap_or(self.record).trim_ascii();
        self.columns.header.lines.iter().any(|line| line == record)
    }

    fn are_blank(&self, from: usize) -> bool {
        let mut cells = self.ranges.iter().skip(from);
        cells.all(|cell| matches!(self.record[cell.clone()].trim_ascii(), b"" | b"\"\""))
    }

    /// Why the record is no row, if it is not. A short row is one: its last fields are missing.
    fn flaw(&self) -> Option<BadRow> {
        let found = self.ranges.len();
        let named = self.columns.named;
        if !self.are_placed {
            Some(BadRow::Unaligned)
        } else if found >= named {
            let is_too_long = !self.are_blank(self.columns.names.len());
            is_too_long.then_some(BadRow::TooLong { found, named })
        } else if is_comment(self.record) && !has_date(self.record) {
            Some(BadRow::Comment)
        } else {
            let is_cut_off = found < self.columns.shortest_row && !self.record.ends_with(b"\n");
            is_cut_off.then_some(BadRow::CutOff { found, named })
        }
    }

    /// The hash of a record's series, which `columns` name.
    pub(super) fn series(&mut self, columns: &[usize]) -> u64 {
        columns.iter().fold(0, |hash, &it| column_type::series_hash(hash, self.get(it)))
    }

    /// A cell's text, unless it is missing. A time comes with its other columns.
    #[inline]
    pub(super) fn get(&mut self, column: usize) -> Option<&[u8]> {
        let raw = |column: usize| self.ranges.get(column).map(|range| &self.record[range.clone()]);
        let time = &self.columns.joined;
        match time.place(column) {
            Some(0) => {
                self.joined.clear();
                for (place, column) in time.columns().enumerate() {
                    let cell = unquote(raw(column)?, &mut self.unquoted);
                    time.append(place, cell, &mut self.joined)?;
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
fn value<'t>(cell: &'t [u8], typing: &Typing, series: u64) -> Result<Value<'t>, String> {
    let column_type = typing.rule.column_type;
    let is_integer = || cell.iter().all(|byte| matches!(byte, b'0'..=b'9' | b'-'));
    let is_code = || column_type::is_hex_like_float(cell);
    // As doubles, `1.10` and `1.1` would be one device, and times and long serial numbers would
    // lose digits.
    let takes_doubles = typing.role == Role::Value
        || column_type == ColumnType::Numbers && (cell.ends_with(b".0") || !cell.ends_with(b"0"));
    match scalar::whole_number(cell).filter(|_| column_type != ColumnType::Text) {
        Some(integer @ (Scalar::Int32(_) | Scalar::Int64(_))) => Ok(Value::Scalar(integer)),
        Some(double)
            if takes_doubles && typing.notation.takes_points() && !is_integer() && !is_code() =>
        {
            Ok(Value::Scalar(double))
        }
        _ => rarer_value(cell, typing, series),
    }
}

fn rarer_value<'t>(cell: &'t [u8], typing: &Typing, series: u64) -> Result<Value<'t>, String> {
    let &Typing { role, ref rule, notation, .. } = typing;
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
fn rewrite_time(cell: &[u8], format: Option<&TimeFormat>) -> Result<Option<String>, String> {
    if let Some(format) = format {
        return format.to_iso(cell);
    }
    let text =
        Some(cell).filter(|cell| cell.contains(&b',')).and_then(|it| str::from_utf8(it).ok());
    // Seconds since 1970, with a decimal comma. Their digits are kept, since a double drops some.
    let text = text.filter(|text| numbers::read(text, Decimal::Comma).is_some());
    Ok(text.map(|text| text.replace('.', "").replace(',', ".")))
}

/// Turns records into rows of one batch.
struct RowReader<'t> {
    table: &'t Table,
    time_format: Option<&'t TimeFormat>,
    /// One for each column of a readings collection, and none for a plain one.
    slots: Vec<Slot>,
    /// Whether a device or time field is dotted, so that its column goes inside a document.
    is_nested: bool,
    /// The columns that name a row's series, or none if no column's rule depends on it.
    series_columns: &'t [usize],
    cells: Cells<'t>,
}

impl<'t> RowReader<'t> {
    fn new(
        table: &'t Table,
        text: &'t [u8],
        time_format: Option<&'t TimeFormat>,
        decoder: &mut Decoder,
    ) -> Self {
        let Table { columns, typings, .. } = table;
        let spec = decoder.row_writer().map(|row| &row.spec);
        let slots = columns.names.iter().filter_map(|name| Some(slot(name, spec?))).collect();
        let mut all = columns.names.iter().zip(typings);
        let is_nested = all.any(|(name, it)| it.role != Role::Value && name.contains('.'));
        let is_mixed = typings.iter().any(|it| it.rule.column_type == ColumnType::Mixed);
        let series_columns = if is_mixed { &table.series_columns[..] } else { &[] };
        let cells = Cells::new(columns, text);
        Self { table, time_format, slots, is_nested, series_columns, cells }
    }

    /// If the record has the time column's name for a cell, whether it has all the names in order.
    fn as_header(&mut self) -> Option<bool> {
        let names = &self.table.columns.header.names;
        let time = names.get(self.slots.iter().position(|slot| slot.role == Role::Time)?)?;
        let Cells { record, ranges, unquoted, .. } = &mut self.cells;
        let cells = ranges.iter().map(|cell| unquote(&record[cell.clone()], unquoted).to_vec());
        let cells: Vec<_> = cells.filter(|cell| !cell.is_empty()).collect();
        let names = names.iter().filter(|name| !name.is_empty()).map(String::as_bytes);
        let has_time = cells.len() > 1 && cells.iter().any(|cell| cell == time.as_bytes());
        has_time.then(|| cells.iter().map(Vec::as_slice).eq(names))
    }

    /// Adds the current record, unless it is blank, a comment or the header again.
    fn add(&mut self, decoder: &mut Decoder, envelope: &Envelope<'_>) -> Result<(), DecodeError> {
        if self.cells.are_blank(0) {
            return Ok(());
        }
        let record = self.cells.record;
        let flaw = self.cells.flaw();
        let row = decoder.row_writer().filter(|_| flaw.is_none() && !self.is_nested);
        let is_written = row.and_then(|row| self.write(row, envelope)).is_some();
        // Old DOS programs end a file with Ctrl-Z.
        if is_written || self.cells.is_header() || record.trim_ascii() == b"\x1a" {
            return Ok(());
        }
        let document = flaw.map_or_else(|| self.document(), |flaw| Err(flaw.to_string()));
        let added = document
            .map_err(DecodeError::from)
            .and_then(|row| MessageReader::new(decoder, envelope, 0).push(row, None));
        let Err(error) = added else { return Ok(()) };
        // A row's first cell may start with `#` too, so only what is no row is a comment.
        let is_row = flaw.is_none() && !record.starts_with(b"# ") || has_date(record);
        match self.as_header() {
            _ if is_comment(record) && !is_row => Ok(()),
            Some(true) => Ok(()),
            Some(false) => Err(DecodeError::OtherHeader),
            None => Err(error),
        }
    }

    /// The fast path. `None` leaves the record to [`Self::document`].
    fn write(&mut self, row: &mut RowWriter, envelope: &Envelope<'_>) -> Option<()> {
        row.begin();
        let series = self.cells.series(self.series_columns);
        for (column, (slot, typing)) in self.slots.iter_mut().zip(&self.table.typings).enumerate() {
            let Some(cell) = self.cells.get(column) else { continue };
            if slot.role == Role::Time
                && let Some(time) = rewrite_time(cell, self.time_format).ok()?
            {
                row.put(slot, Scalar::Text(time.as_bytes()))?;
            } else {
                match value(cell, typing, series).ok()? {
                    Value::Scalar(scalar) => row.put(slot, scalar)?,
                    Value::Missing => {}
                    Value::Stray(_) => return None,
                }
            }
        }
        row.commit(envelope)
    }

    fn document(&mut self) -> Result<Document, String> {
        let Table { columns, typings, .. } = self.table;
        let mut document = Document::new();
        let series = self.cells.series(self.series_columns);
        for (column, (name, typing)) in columns.names.iter().zip(typings).enumerate() {
            let Some(cell) = self.cells.get(column) else { continue };
            let is_time = typing.role == Role::Time;
            let time = if is_time { rewrite_time(cell, self.time_format)? } else { None };
            let cell = time.as_ref().map_or(cell, String::as_bytes);
            let refuse = |why| format!("{:.80?} in {name:?} {why}", String::from_utf8_lossy(cell));
            match (value(cell, typing, series).map_err(refuse)?, typing.role) {
                (Value::Scalar(it), Role::Value) => _ = document.insert(name, it.to_bson()),
                (Value::Scalar(it), _) => decode::set(&mut document, name, it.to_bson())?,
                (Value::Stray(text), _) => _ = document.insert(columns.text_field(column), text),
                (Value::Missing, _) => {}
            }
        }
        Ok(document)
    }
}
