//! JSON text to BSON values. This is the general route, which defines what JSON means here.

use bson::{Bson, Document};
use jiter::{Jiter, JiterError, Peek};
use sonde_model::value::MAX_DEPTH;

use crate::decode::MAX_READING_BYTES;
use crate::{Error, Result};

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

#[derive(Debug, thiserror::Error)]
pub(crate) enum JsonError {
    #[error("invalid JSON: {} at byte {}", .0.error_type, .0.index)]
    Syntax(JiterError),
    #[error("the JSON nests more than {MAX_DEPTH} levels deep; flatten it")]
    TooDeep,
    #[error("the document reaches the limit of 16 MiB; divide it")]
    TooLarge,
    #[error("the field name {0:?} has a NUL; rename it")]
    Nul(String),
    #[error("invalid Extended JSON in {0}: {1}")]
    Extended(String, String),
}

impl From<JiterError> for JsonError {
    fn from(error: JiterError) -> Self {
        Self::Syntax(error)
    }
}

/// Parses Extended JSON, with bounded depth and keys in order. Query operators are left alone.
pub fn parse_json(text: &str) -> Result<Bson> {
    let mut jiter = parser(text.as_bytes());
    let parsed =
        next_value(&mut jiter, 0, &mut 0).and_then(|value| Ok(jiter.finish().map(|()| value)?));
    parsed.map_err(|error| {
        Error::Invalid(match error {
            JsonError::Syntax(error) => {
                format!(
                    "invalid JSON: {} at {}",
                    error.error_type,
                    jiter.error_position(error.index)
                )
            }
            other => other.to_string(),
        })
    })
}

/// Python writes `NaN` and `Infinity` bare, so they are accepted.
pub(crate) fn parser(text: &[u8]) -> Jiter<'_> {
    Jiter::new(text).with_allow_inf_nan()
}

pub(crate) fn is_wrapper(key: &str) -> bool {
    key.starts_with('$') && WRAPPERS.contains(&key)
}

/// The value that `text` starts with, and its length. It lies `depth` levels down.
pub(crate) fn first_value(text: &[u8], depth: usize) -> Result<(Bson, usize), JsonError> {
    let mut jiter = parser(text);
    Ok((next_value(&mut jiter, depth, &mut 0)?, jiter.current_index()))
}

/// `size` gathers a lower bound of the bytes as BSON. A value takes many times the room of its text,
/// so one that cannot be stored is given up early.
fn next_value(jiter: &mut Jiter<'_>, depth: usize, size: &mut usize) -> Result<Bson, JsonError> {
    if *size > MAX_READING_BYTES {
        return Err(JsonError::TooLarge);
    }
    Ok(match jiter.peek()? {
        Peek::Null => jiter.known_null().map(|()| Bson::Null)?,
        peek @ (Peek::True | Peek::False) => jiter.known_bool(peek)?.into(),
        Peek::String => jiter.known_str()?.into(),
        Peek::Array | Peek::Object if depth >= MAX_DEPTH => return Err(JsonError::TooDeep),
        Peek::Array => {
            let (mut items, mut next) = (Vec::new(), jiter.known_array()?);
            while next.is_some() {
                *size += 3 + items.len().checked_ilog10().unwrap_or(0) as usize;
                items.push(next_value(jiter, depth + 1, size)?);
                next = jiter.array_step()?;
            }
            Bson::Array(items)
        }
        Peek::Object => {
            let (mut document, mut next) =
                (Document::new(), jiter.known_object()?.map(String::from));
            while let Some(name) = next {
                if name.contains('\0') {
                    return Err(JsonError::Nul(name));
                }
                *size += if is_wrapper(&name) { 0 } else { 2 + name.len() };
                document.insert(name, next_value(jiter, depth + 1, size)?);
                next = jiter.next_key()?.map(String::from);
            }
            unwrap_extended(document)?
        }
        peek => number(&String::from_utf8_lossy(jiter.known_number_bytes(peek)?)),
    })
}

/// The narrowest of int32 and int64 for an integer that fits one, and otherwise a double.
fn number(text: &str) -> Bson {
    match text.parse::<i64>() {
        Ok(long) => i32::try_from(long).map_or(Bson::Int64(long), Bson::Int32),
        Err(_) => Bson::Double(text.parse().unwrap_or(f64::NAN)),
    }
}

fn unwrap_extended(document: Document) -> Result<Bson, JsonError> {
    let Some((key, inner)) = document.iter().find(|(key, _)| is_wrapper(key)) else {
        return Ok(document.into());
    };
    let key = key.clone();
    let value = match (key.as_str(), inner, document.len()) {
        ("$date", Bson::Int32(millis), 1) => {
            Ok(bson::DateTime::from_millis((*millis).into()).into())
        }
        ("$date", Bson::Int64(millis), 1) => Ok(bson::DateTime::from_millis(*millis).into()),
        ("$date", Bson::String(text), 1) => crate::time::date_millis(text.as_bytes())
            .map(|millis| bson::DateTime::from_millis(millis).into())
            .ok_or_else(|| format!("{text:?} is not a date; write it like 2024-06-15T12:00:00Z")),
        _ => Bson::try_from(Bson::from(document).into_relaxed_extjson()).map_err(|e| e.to_string()),
    };
    value.map_err(|why| JsonError::Extended(key, why))
}

/// The text of the value at a dotted path of an object. Of repeated keys, the last counts.
pub(crate) fn text_at<'t>(mut text: &'t [u8], path: &str) -> Option<&'t [u8]> {
    for name in path.split('.') {
        let (mut jiter, mut found) = (parser(text), None);
        let mut next = jiter.next_object().ok()?.map(|key| key == name);
        while let Some(is_wanted) = next {
            let (peek, start) = (jiter.peek().ok()?, jiter.current_index());
            jiter.known_skip(peek).ok()?;
            if is_wanted {
                found = Some(jiter.slice_to_current(start));
            }
            next = jiter.next_key().ok()?.map(|key| key == name);
        }
        text = found?;
    }
    Some(text)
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
