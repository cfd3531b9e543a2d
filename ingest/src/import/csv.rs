//! Comma-separated values under a header row.
//!
//! Records are split here rather than by a library so that a quote left open costs one line: a
//! reader that cannot go back takes every line up to the next quote into one cell.

use std::ops::Range;

use bson::Document;
use sonde_model::{Path, ReadingsSpec};

use crate::decode::scalar::{self, Scalar};
use crate::decode::{self, Decoder, Envelope, Rejection, Role, RowWriter, Slot};

/// A quote that stays open for longer was never meant to span lines.
const MAX_QUOTED: usize = 1 << 20;

/// One record's length, with its line end.
#[derive(Clone, Copy, Debug, PartialEq)]
pub(super) enum Record {
    Whole(usize),
    /// A line with a stray quote.
    Broken(usize),
}

impl Record {
    pub(super) fn len(self) -> usize {
        let (Self::Whole(length) | Self::Broken(length)) = self;
        length
    }
}

/// Finds the cells, quotes included, of the record that `text` starts with. `None` if it needs
/// more text, which `is_all` rules out.
pub(super) fn split(text: &[u8], is_all: bool, cells: &mut Vec<Range<usize>>) -> Option<Record> {
    let end_of_text = is_all.then_some(text.len());
    let broken =
        || memchr::memchr(b'\n', text).map(|at| at + 1).or(end_of_text).map(Record::Broken);
    let blanks = |at: usize| text[at..].iter().take_while(|b| matches!(b, b' ' | b'\r')).count();
    cells.clear();
    let mut start = 0;
    loop {
        let mut end = start + blanks(start);
        if text.get(end) == Some(&b'"') {
            let limit = text.len().min(end + MAX_QUOTED);
            while text.get(end) == Some(&b'"') {
                match text.get(end + 1..limit).and_then(|rest| memchr::memchr(b'"', rest)) {
                    Some(inside) => end += inside + 2,
                    None if is_all || limit < text.len() => return broken(),
                    None => return None,
                }
            }
            end += blanks(end);
        } else {
            end += text[end..].iter().take_while(|byte| !matches!(byte, b',' | b'\n')).count();
        }
        cells.push(start..end);
        match text.get(end) {
            Some(b',') => start = end + 1,
            Some(b'\n') => return Some(Record::Whole(end + 1)),
            Some(_) => return broken(),
            None => return end_of_text.map(Record::Whole),
        }
    }
}

/// A cell's text, without its quotes or the blanks around it.
fn unquote<'t>(cell: &'t [u8], scratch: &'t mut Vec<u8>) -> &'t [u8] {
    let cell = cell.trim_ascii();
    let [b'"', inside @ .., b'"'] = cell else { return cell };
    scratch.clear();
    let mut is_escape = false;
    scratch.extend(inside.iter().filter(|&&byte| {
        is_escape = byte == b'"' && !is_escape;
        !is_escape
    }));
    scratch
}

fn is_missing(cell: &[u8]) -> bool {
    let markers = ["", "na", "n/a", "nan", "null"];
    cell.len() <= 4 && markers.iter().any(|marker| cell.eq_ignore_ascii_case(marker.as_bytes()))
}

/// What a cell stands for. `None` if it is not UTF-8.
#[inline]
fn value(cell: &[u8], role: Role) -> Option<Scalar<'_>> {
    let number = scalar::number(cell).filter(|number| number.1 == cell.len()).map(|n| n.0);
    let is_integer = || cell.iter().all(|byte| matches!(byte, b'0'..=b'9' | b'-'));
    match (number, role) {
        (Some(integer @ (Scalar::Int32(_) | Scalar::Int64(_))), _) => return Some(integer),
        // As doubles, `1.10` and `1.1` would be one device, and times and long serial numbers
        // would lose digits.
        (Some(double), Role::Value) if !is_integer() => return Some(double),
        _ => {}
    }
    let text = str::from_utf8(cell).ok()?;
    let other = match cell {
        _ if role != Role::Value => None,
        b"true" | b"True" | b"TRUE" => Some(Scalar::Bool(true)),
        b"false" | b"False" | b"FALSE" => Some(Scalar::Bool(false)),
        // Numbers that JSON would not allow: `.5`, `05.2`, `+3.1`, `+3`. `007` is a code.
        _ if text.contains('.') => text.parse().ok().map(Scalar::Double),
        [b'+', b'1'..=b'9', ..] | b"+0" => text.parse().ok().map(Scalar::Int32),
        _ => None,
    };
    Some(other.unwrap_or(Scalar::Text(cell)))
}

/// The columns' names.
#[derive(Clone, Debug)]
pub(super) struct Header(pub(super) Vec<String>);

impl Header {
    /// Reads the header that `text` starts with, and returns its length too.
    pub(super) fn parse(text: &[u8]) -> Result<(Self, usize), String> {
        let (mut cells, mut scratch) = (Vec::new(), Vec::new());
        let Some(Record::Whole(length)) = split(text, true, &mut cells) else {
            return Err(
                "its header row has a stray quote, or a separator other than a comma".into()
            );
        };
        let (mut names, mut seen) = (Vec::new(), foldhash::HashSet::default());
        for cell in cells {
            let name = match str::from_utf8(unquote(&text[cell], &mut scratch)) {
                Ok("") => format!("column{}", names.len() + 1),
                Ok(name) if !name.contains('\0') => name.to_owned(),
                _ => return Err("its first line is not UTF-8 text; save it as UTF-8 CSV".into()),
            };
            if !seen.insert(name.clone()) {
                return Err(format!(
                    "its header row has {name:?} twice; rename one of the columns"
                ));
            }
            names.push(name);
        }
        match &names[..] {
            [only] if only.contains([';', '\t']) => {
                Err("its columns are separated by semicolons or tabs; save it with commas".into())
            }
            _ => Ok((Self(names), length)),
        }
    }

    /// Adds whole records, numbering their lines from 0. Returns how many lines they take.
    pub(super) fn decode(&self, mut text: &[u8], decoder: &mut Decoder, key: Option<&[u8]>) -> u64 {
        let mut table = Table::new(self, decoder.row_writer().map(|row| &row.spec));
        let mut line = 0;
        while let Some(record) = split(text, true, &mut table.cells).filter(|_| !text.is_empty()) {
            let (bytes, rest) = text.split_at(record.len());
            let added = match record {
                Record::Whole(_) => table.add(
                    bytes,
                    decoder,
                    &Envelope { origin: line, key, ..Envelope::default() },
                ),
                Record::Broken(_) => {
                    Err("a quote is not closed, or text follows it; write a quote \
                                          inside a quoted cell as \"\""
                        .into())
                }
            };
            if let Err(reason) = added {
                let bytes = bytes.trim_ascii_end().to_vec();
                decoder.rejections().push(Rejection { origin: line, item: 0, reason, bytes });
            }
            line += bytes.iter().filter(|&&byte| byte == b'\n').count() as u64;
            text = rest;
        }
        line
    }
}

/// Turns records into rows of one batch.
struct Table<'h> {
    names: &'h [String],
    /// One for each column of a readings collection.
    slots: Vec<Slot>,
    /// Whether a device or time field is dotted, so that its column goes inside a document.
    is_nested: bool,
    cells: Vec<Range<usize>>,
    scratch: Vec<u8>,
}

impl<'h> Table<'h> {
    fn new(Header(names): &'h Header, spec: Option<&ReadingsSpec>) -> Self {
        let slot = |spec: &ReadingsSpec, name: &String| {
            let is_identity = spec.device_fields.contains(name) || spec.time_field == *name;
            Slot::new(if is_identity { Path::dotted(name) } else { Path::from_joined(name) }, spec)
        };
        let slots: Vec<_> = names.iter().filter_map(|name| Some(slot(spec?, name))).collect();
        let is_nested = names
            .iter()
            .zip(&slots)
            .any(|(name, slot)| slot.role != Role::Value && name.contains('.'));
        Self { names, slots, is_nested, cells: Vec::new(), scratch: Vec::new() }
    }

    fn add(
        &mut self,
        record: &[u8],
        decoder: &mut Decoder,
        envelope: &Envelope<'_>,
    ) -> Result<(), String> {
        let is_blank = |cell: &Range<usize>| record[cell.clone()].trim_ascii().is_empty();
        if self.cells.iter().all(is_blank) {
            return Ok(());
        }
        let (found, expected) = (self.cells.len(), self.names.len());
        if !self.cells.get(expected..).is_some_and(|extra| extra.iter().all(is_blank)) {
            return Err(format!("the row has {found} cells, but the header has {expected}"));
        }
        let row = decoder.row_writer().filter(|_| !self.is_nested);
        if row.and_then(|row| self.write(record, row, envelope)).is_some() {
            return Ok(());
        }
        decoder.push(self.document(record)?, None, envelope)
    }

    fn write(&mut self, record: &[u8], row: &mut RowWriter, envelope: &Envelope<'_>) -> Option<()> {
        row.begin();
        for (slot, cell) in self.slots.iter_mut().zip(&self.cells) {
            let cell = unquote(&record[cell.clone()], &mut self.scratch);
            if !is_missing(cell) {
                row.put(slot, value(cell, slot.role)?)?;
            }
        }
        row.commit(envelope)
    }

    fn document(&mut self, record: &[u8]) -> Result<Document, String> {
        let mut document = Document::new();
        for (index, (name, cell)) in self.names.iter().zip(&self.cells).enumerate() {
            let cell = unquote(&record[cell.clone()], &mut self.scratch);
            if is_missing(cell) {
                continue;
            }
            let role = self.slots.get(index).map_or(Role::Value, |slot| slot.role);
            let value = value(cell, role).ok_or_else(|| {
                format!("the cell in {name:?} is not UTF-8; save the file as UTF-8")
            })?;
            match role {
                Role::Value => drop(document.insert(name, value.to_bson())),
                _ => decode::set(&mut document, name, value.to_bson())?,
            }
        }
        Ok(document)
    }
}
