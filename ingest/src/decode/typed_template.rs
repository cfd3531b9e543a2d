//! The fastest path for JSON: one template, with a fixed type for each value.
//!
//! Most streams have one shape for thousands of messages on end. Then each leaf's column, and the
//! row's shape, are known before the message is read, and all that is left is to lex the values.

use sonde_model::{FieldId, Kind, ShapeId, is_same, key};

use super::limits::SURELY_SMALL_BYTES;
use super::row::RowWriter;
use super::scalar::{self, Scalar};
use crate::time;

pub(super) struct TypedTemplate {
    /// Each leaf's type, after the text that leads to it.
    steps: Vec<(Box<[u8]>, Kind)>,
    end: Box<[u8]>,
    shape: ShapeId,
    /// One for each leaf but the device and the time. They hold the last message's values.
    cells: Vec<(FieldId, i64)>,
    device: Vec<u8>,
}

/// `strip_prefix`, for the short literals that most are.
#[inline(always)]
pub(super) fn strip<'t>(text: &'t [u8], literal: &[u8]) -> Option<&'t [u8]> {
    let (head, rest) = text.split_at_checked(literal.len())?;
    is_same(head, literal).then_some(rest)
}

impl TypedTemplate {
    /// For messages like the last row's, given the text before each leaf and after the last.
    pub(super) fn new(mut literals: Vec<Box<[u8]>>, row: &RowWriter) -> Option<Self> {
        let batch = row.builder.batch();
        let end = literals.pop()?;
        let shape = *batch.shape.last()?;
        let fields = &batch.shapes[shape as usize];
        let kind = |id: &FieldId| batch.columns[*id as usize].field.kind;
        let is_lexed = |kind: Kind| {
            kind.is_number()
                || matches!(kind, Kind::String | Kind::Bool | Kind::Time | Kind::Device(0))
        };
        // A field beyond the leaves came from the envelope.
        (fields.len() == literals.len() && fields.iter().map(kind).all(is_lexed)).then(|| Self {
            steps: literals.into_iter().zip(fields.iter().map(kind)).collect(),
            end,
            shape,
            cells: fields.iter().filter(|id| kind(id).has_cells()).map(|&id| (id, 0)).collect(),
            device: Vec::new(),
        })
    }

    /// Adds the object that `text` starts with, if it fits and `accepts` what follows it. Returns
    /// its length.
    #[inline(always)]
    pub(super) fn decode(
        &mut self,
        text: &[u8],
        row: &mut RowWriter,
        accepts: impl FnOnce(&[u8]) -> bool,
    ) -> Option<usize> {
        let mut rest = text;
        let mut cells = self.cells.iter_mut();
        let mut time = 0;
        for (literal, kind) in &self.steps {
            rest = strip(rest, literal)?;
            let length = match kind {
                Kind::Double => {
                    let (Scalar::Double(value), length) = number(rest)? else { return None };
                    cells.next()?.1 = value.to_bits() as i64;
                    length
                }
                Kind::Time => {
                    let length;
                    (time, length) = read_time(rest, row)?;
                    length
                }
                Kind::Device(_) => read_device(rest, &mut self.device)?,
                Kind::String => {
                    let value = string(rest)?;
                    let (field, cell) = cells.next()?;
                    let known = &row.builder.batch().columns[*field as usize].dictionary;
                    if !known.has_at(*cell as u32, value) {
                        *cell = row.builder.text(*field, value);
                    }
                    value.len() + 2
                }
                _ => {
                    let length;
                    (cells.next()?.1, length) = read_integer_or_bool(rest, *kind)?;
                    length
                }
            };
            rest = rest.get(length..)?;
        }
        rest = strip(rest, &self.end)?;
        let length = text.len() - rest.len();
        if length > SURELY_SMALL_BYTES
            || row.is_unset(time)
            || row.is_expired(time)
            || !accepts(rest)
        {
            return None;
        }
        let device = row.builder.device(&self.device);
        row.builder.push(device, row.spec.precision.floor(time), self.shape, &self.cells);
        Some(length)
    }

    /// Adds whole lines for as long as they fit. Returns their length and their number.
    #[inline(never)]
    pub(super) fn decode_lines(&mut self, text: &[u8], row: &mut RowWriter) -> (usize, u64) {
        let (mut rest, mut lines) = (text, 0);
        let ends_line = |after: &[u8]| matches!(after, [b'\n', ..] | [b'\r', b'\n', ..]);
        while let Some(length) = self.decode(rest, row, ends_line) {
            (rest, lines) = (&rest[length + 1 + usize::from(rest[length] == b'\r')..], lines + 1);
        }
        (text.len() - rest.len(), lines)
    }
}

#[inline(always)]
fn number(text: &[u8]) -> Option<(Scalar<'static>, usize)> {
    scalar::short_number(text).or_else(|| scalar::exact_number(text))
}

#[inline(always)]
fn string(text: &[u8]) -> Option<&[u8]> {
    if text.first() == Some(&b'"') { scalar::plain_string(text) } else { None }
}

#[inline(always)]
fn read_integer_or_bool(text: &[u8], kind: Kind) -> Option<(i64, usize)> {
    match (kind, text) {
        (Kind::Bool, [b't', b'r', b'u', b'e', ..]) => Some((1, 4)),
        (Kind::Bool, [b'f', b'a', b'l', b's', b'e', ..]) => Some((0, 5)),
        _ => match (kind, number(text)?) {
            (Kind::Int32, (Scalar::Int32(value), length)) => Some((value.into(), length)),
            (Kind::Int64, (Scalar::Int64(value), length)) => Some((value, length)),
            _ => None,
        },
    }
}

#[inline(always)]
fn read_time(text: &[u8], row: &RowWriter) -> Option<(i64, usize)> {
    if let Some(value) = string(text) {
        return Some((row.text_time(value)?, value.len() + 2));
    }
    let (value, length) = match number(text)? {
        (Scalar::Int64(value), length) => (value, length),
        (Scalar::Int32(value), length) => (value.into(), length),
        _ => return None,
    };
    Some((time::from_integer(value, row.decoding.time_unit).ok()?, length))
}

#[inline(always)]
fn read_device(text: &[u8], device: &mut Vec<u8>) -> Option<usize> {
    device.clear();
    if let Some(name) = string(text) {
        key::append_str(name, device);
        return Some(name.len() + 2);
    }
    let (Scalar::Int32(id), length) = scalar::exact_number(text)? else { return None };
    key::append(&id.into(), device);
    Some(length)
}
