//! Parses JSON into BSON values for the general route, and finds values in JSON text.

use bson::{Bson, DateTime, Document};
use jiter::{Jiter, Peek};
use sonde_cluster::memory::charge_value;
use sonde_model::value::{MAX_DEPTH, parsed_bytes};

use super::Decoding;
use super::error::{DecodeError, Result};
use super::limits::MAX_READING_BYTES;
use super::scalar::Scalar;
use crate::time::{self, BadTime};

/// The keys that make an object a value of Extended JSON. `$regex` and `$type` are not among
/// them, since they are query operators too.
const WRAPPERS: [&str; 16] = [
    "$binary",
    "$code",
    "$date",
    "$dbPointer",
    "$maxKey",
    "$minKey",
    "$numberDecimal",
    "$numberDouble",
    "$numberInt",
    "$numberLong",
    "$oid",
    "$regularExpression",
    "$symbol",
    "$timestamp",
    "$undefined",
    "$uuid",
];

/// A value that takes more than this once parsed is measured first, and reserved for.
const SMALL_VALUE_BYTES: usize = 256 << 10;

/// Parses Extended JSON, with bounded depth and keys in order. Query operators are left alone.
pub fn parse_json(text: &str) -> crate::Result<Bson> {
    // A pipeline's numbers are typed as in MongoDB's shell.
    let mut cursor = Cursor { long_integers: LongIntegers::Double, ..Cursor::new(text.as_bytes()) };
    let parsed =
        cursor.reserved_value(0).and_then(|value| Ok(cursor.jiter.finish().map(|()| value)?));
    parsed.map_err(|error| {
        crate::Error::Invalid(match cursor.locate(error) {
            DecodeError::JsonSyntax(error) => {
                let position = parser(text.as_bytes()).error_position(error.index);
                format!("invalid JSON: {} at {position}", error.error_type)
            }
            other => other.to_string(),
        })
    })
}

/// Reads a line of an export. A reading's time, in `time_field`, becomes an int64 of nanoseconds.
pub fn parse_exported(line: &str, time_field: Option<&str>) -> crate::Result<Document> {
    let Bson::Document(mut document) = parse_json(line)? else {
        return Err(crate::Error::Invalid("a line of an export is not an object".into()));
    };
    if let Some(field) = time_field
        && let Some(value) = sonde_model::value::at_mut(&mut document, field)
        && let Some(text) = text_at(line.as_bytes(), field)
    {
        let nanos = exact_time(value, text, &Decoding::default());
        *value = nanos.map_err(|why| crate::Error::Invalid(format!("{value} {why}")))?.into();
    }
    Ok(document)
}

/// Python writes `NaN` and `Infinity` bare, so they are accepted.
pub(crate) fn parser(text: &[u8]) -> Jiter<'_> {
    Jiter::new(text).with_allow_inf_nan()
}

pub(super) fn is_wrapper(key: &str) -> bool {
    key.starts_with('$') && WRAPPERS.contains(&key)
}

/// The value that `text` starts with, and its length. It lies `depth` levels down.
pub(crate) fn first_value(text: &[u8], depth: usize) -> Result<(Bson, usize)> {
    Cursor::new(text).first_value(depth)
}

/// The same for a value whose text will not be at hand later, so that no long id may be rounded.
pub(super) fn first_exact_value(text: &[u8]) -> Result<(Bson, usize)> {
    Cursor { long_integers: LongIntegers::Decimal, ..Cursor::new(text) }.first_value(0)
}

/// The length of the well-formed value that `text` starts with.
pub(super) fn value_length(text: &[u8]) -> Result<usize> {
    let mut jiter = parser(text);
    match jiter.next_skip() {
        Ok(()) => Ok(jiter.current_index()),
        // It may hold a spelling of NaN that the library does not know.
        Err(_) => first_value(text, 0).map(|(_, length)| length),
    }
}

pub(super) fn is_bracketed(bytes: &[u8]) -> bool {
    matches!(bytes.trim_ascii(), [b'{' | b'[', .., b'}' | b']'])
}

/// Whether `bytes` are one object or array. Avro may start and end with brackets too, but will not
/// be well-formed between them.
pub(super) fn is_whole(bytes: &[u8]) -> bool {
    is_bracketed(bytes) && value_length(bytes).is_ok_and(|it| it == bytes.trim_ascii_end().len())
}

/// The fields of the object that `text` starts with: each one's name, and its value's text.
pub(super) fn members(text: &[u8]) -> Result<Vec<(String, &[u8])>> {
    let mut cursor = Cursor::new(text);
    let mut members = Vec::new();
    let mut next = cursor.jiter.next_object()?.map(String::from);
    while let Some(name) = next {
        members.push((name, cursor.skip()?));
        if members.len() * parsed_bytes::FIELD > SMALL_VALUE_BYTES {
            charge_value(members.len().next_power_of_two() * parsed_bytes::FIELD)?;
        }
        next = cursor.jiter.next_key()?.map(String::from);
    }
    Ok(members)
}

/// The texts of the items of the array that `text` starts with, up to `most` of them.
pub(super) fn items(text: &[u8], most: usize) -> Result<Vec<&[u8]>> {
    let mut cursor = Cursor::new(text);
    let mut items = Vec::new();
    let mut next = cursor.jiter.next_array()?;
    while next.is_some() && items.len() < most {
        items.push(cursor.skip()?);
        next = cursor.jiter.array_step()?;
    }
    Ok(items)
}

/// The size of the value that is being parsed, so far.
#[derive(Default)]
struct Size {
    /// A lower bound of its bytes as BSON.
    bson: usize,
    /// About the memory that it takes once parsed.
    parsed: usize,
    /// Once `parsed` passes this, the value's parts are only measured, and not kept.
    most_kept: usize,
}

impl Size {
    fn is_kept(&self) -> bool {
        self.parsed <= self.most_kept
    }
}

/// A parser that also steps over `nan` and `inf`, which firmware prints for a failed sensor. The
/// library cannot seek, so it is started afresh on the text after each.
struct Cursor<'t> {
    text: &'t [u8],
    /// Where `jiter`'s part of the text starts.
    start: usize,
    jiter: Jiter<'t>,
    long_integers: LongIntegers,
}

/// The type of an integer beyond int64.
#[derive(Clone, Copy, PartialEq)]
enum LongIntegers {
    Double,
    DecimalIfUnsigned,
    Decimal,
}

impl<'t> Cursor<'t> {
    fn new(text: &'t [u8]) -> Self {
        Self { text, start: 0, jiter: parser(text), long_integers: LongIntegers::DecimalIfUnsigned }
    }

    fn first_value(mut self, depth: usize) -> Result<(Bson, usize)> {
        let value = self.reserved_value(depth).map_err(|error| self.locate(error))?;
        Ok((value, self.position()))
    }

    fn position(&self) -> usize {
        self.start + self.jiter.current_index()
    }

    fn advance(&mut self, length: usize) {
        self.start = self.position() + length;
        self.jiter = parser(&self.text[self.start..]);
    }

    /// Makes an error's place count from the start of the whole text.
    fn locate(&self, mut error: DecodeError) -> DecodeError {
        if let DecodeError::JsonSyntax(error) = &mut error {
            error.index += self.start;
        }
        error
    }

    /// Steps over the next value, and returns its text.
    fn skip(&mut self) -> Result<&'t [u8]> {
        self.jiter.peek()?;
        let rest = &self.text[self.position()..];
        let length = value_length(rest)?;
        self.advance(length);
        Ok(&rest[..length])
    }

    /// The value that the text starts with. A parsed value takes many times the room of its text, so
    /// a large one is only measured at first, and is parsed once there is memory for it.
    fn reserved_value(&mut self, depth: usize) -> Result<Bson> {
        let mut size = Size { most_kept: SMALL_VALUE_BYTES, ..Size::default() };
        let value = self.value(depth, &mut size)?;
        if size.is_kept() {
            return Ok(value);
        }
        charge_value(size.parsed)?;
        (self.start, self.jiter) = (0, parser(self.text));
        self.value(depth, &mut Size { most_kept: usize::MAX, ..Size::default() })
    }

    fn value(&mut self, depth: usize, size: &mut Size) -> Result<Bson> {
        if size.bson > MAX_READING_BYTES {
            return Err(DecodeError::DocumentTooLarge);
        }
        size.parsed += parsed_bytes::VALUE;
        let peek = self.jiter.peek()?;
        if let Some((number, length)) = non_finite(&self.text[self.position()..]) {
            self.advance(length);
            return Ok(number.into());
        }
        Ok(match peek {
            Peek::Null => self.jiter.known_null().map(|()| Bson::Null)?,
            Peek::True | Peek::False => self.jiter.known_bool(peek)?.into(),
            Peek::String => match self.jiter.known_str()? {
                text if text.len() > 2 * MAX_READING_BYTES => {
                    return Err(DecodeError::DocumentTooLarge);
                }
                text => text.into(),
            },
            Peek::Array | Peek::Object if depth >= MAX_DEPTH => {
                return Err(DecodeError::JsonTooDeep);
            }
            Peek::Array => {
                let (mut items, mut next) = (Vec::new(), self.jiter.known_array()?);
                let mut index = 0usize;
                while next.is_some() {
                    size.bson += 3 + index.checked_ilog10().unwrap_or(0) as usize;
                    index += 1;
                    let item = self.value(depth + 1, size)?;
                    items.extend(size.is_kept().then_some(item));
                    next = self.jiter.array_step()?;
                }
                Bson::Array(items)
            }
            Peek::Object => {
                size.parsed += parsed_bytes::DOCUMENT;
                let mut document = Document::new();
                let mut next = self.jiter.known_object()?.map(String::from);
                while let Some(name) = next {
                    if name.contains('\0') {
                        return Err(format!("the field name {name:?} has a NUL; rename it").into());
                    }
                    size.bson += if is_wrapper(&name) { 0 } else { 2 + name.len() };
                    size.parsed += parsed_bytes::FIELD;
                    let value = self.value(depth + 1, size)?;
                    document.extend(size.is_kept().then_some((name, value)));
                    next = self.jiter.next_key()?.map(String::from);
                }
                if size.is_kept() { unwrap_extended(document)? } else { Bson::Null }
            }
            _ => {
                let text = String::from_utf8_lossy(self.jiter.known_number_bytes(peek)?);
                number(&text, self.long_integers)
            }
        })
    }
}

/// The NaN or infinity that `text` starts with, as C, Go, Java or Python print it, and its length.
fn non_finite(text: &[u8]) -> Option<(f64, usize)> {
    let sign = usize::from(matches!(text.first()?, b'+' | b'-'));
    text.get(sign).filter(|first| b"nNiI".contains(first))?;
    let letters = text[sign..].iter().take(9).take_while(|byte| byte.is_ascii_alphabetic()).count();
    let (word, rest) = text.split_at(sign + letters);
    let number: f64 = str::from_utf8(word).ok()?.parse().ok()?;
    // Microsoft's C library says which NaN it is.
    let detail = ["(ind)", "(snan)"].into_iter().find(|detail| rest.starts_with(detail.as_bytes()));
    let number = if number.is_nan() { f64::NAN } else { number };
    Some((number, word.len() + detail.map_or(0, str::len)))
}

/// The narrowest of int32 and int64 for an integer that fits one, and otherwise a double or a decimal.
fn number(text: &str, long_integers: LongIntegers) -> Bson {
    let is_decimal = || match long_integers {
        LongIntegers::Double => false,
        LongIntegers::DecimalIfUnsigned => text.parse::<u64>().is_ok(),
        LongIntegers::Decimal => text.parse::<i128>().is_ok(),
    };
    match text.parse::<i64>() {
        Ok(long) => Scalar::integer(long).to_bson(),
        Err(_)
            if is_decimal()
                && let Ok(number) = text.parse() =>
        {
            Bson::Decimal128(number)
        }
        Err(_) => Bson::Double(text.parse().unwrap_or(f64::NAN)),
    }
}

fn unwrap_extended(document: Document) -> Result<Bson> {
    let Some((key, inner)) = document.iter().find(|(key, _)| is_wrapper(key)) else {
        return Ok(document.into());
    };
    let key = key.clone();
    let date = |millis| Bson::from(DateTime::from_millis(millis));
    let value = match (key.as_str(), inner, document.len()) {
        ("$date", &Bson::Int32(millis), 1) => Ok(date(millis.into())),
        ("$date", &Bson::Int64(millis), 1) => Ok(date(millis)),
        ("$date", Bson::String(text), 1) => time::date_millis(text.as_bytes())
            .map(date)
            .ok_or_else(|| format!("{text:?} is not a date; write it like 2024-06-15T12:00:00Z")),
        _ => Bson::try_from(Bson::from(document).into_relaxed_extjson()).map_err(|e| e.to_string()),
    };
    value.map_err(|why| format!("invalid Extended JSON in {key}: {why}").into())
}

/// The text of the value at a dotted path of an object. Of repeated keys, the last counts.
pub(crate) fn text_at<'t>(mut text: &'t [u8], path: &str) -> Option<&'t [u8]> {
    for name in path.split('.') {
        let mut cursor = Cursor::new(text);
        let mut found = None;
        let mut next = cursor.jiter.next_object().ok()?.map(|key| key == name);
        while let Some(is_wanted) = next {
            let value = cursor.skip().ok()?;
            if is_wanted {
                found = Some(value);
            }
            next = cursor.jiter.next_key().ok()?.map(|key| key == name);
        }
        text = found?;
    }
    Some(text)
}

/// As [`time::from_bson`], with the digits that `value` lost when it was parsed from `text`.
pub(super) fn exact_time(value: &Bson, text: &[u8], decoding: &Decoding) -> Result<i64, BadTime> {
    let exact = match value {
        Bson::Double(_) => time::from_decimal(text, decoding.time_unit),
        Bson::DateTime(_) => text_at(text, "$date")
            .and_then(|date| Some(time::from_date(parser(date).next_str().ok()?.as_bytes()))),
        _ => None,
    };
    exact.unwrap_or_else(|| time::from_bson(value, &decoding.zone, decoding.time_unit))
}

/// The length of the value that `text` starts with, going by brackets and quotes alone, so that
/// a malformed one can be stepped over. It is at least 1, and `None` if the text ends first.
pub(crate) fn extent(text: &[u8]) -> Option<usize> {
    let (mut depth, mut at) = (0usize, 0);
    loop {
        match *text.get(at)? {
            b'"' => loop {
                at += 1 + memchr::memchr3(b'"', b'\\', b'\n', text.get(at + 1..)?)?;
                if text[at] != b'\\' {
                    break;
                }
                at += 1;
            },
            b',' | b'\n' | b'{' | b'}' | b']' if depth == 0 && at > 0 => return Some(at),
            b'{' | b'[' => depth += 1,
            b'}' | b']' if depth <= 1 => return Some(at + 1),
            b'}' | b']' => depth -= 1,
            _ => {}
        }
        at += 1;
    }
}
