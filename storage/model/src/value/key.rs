//! Values as bytes that sort in MongoDB's order.
//!
//! Equal values have equal keys, so `512` and `512.0` share one. No key is a prefix of another,
//! so keys concatenate into tuples, and inverting a key's bytes reverses its order.
//!
//! A key is the value's [`type_rank`], then a body. A number's body is the nearest double, then a
//! byte that says whether the number is below, at or above that double; only in the two inexact
//! cases do its decimal digits follow.

use std::cmp::Ordering;

use bson::{Binary, Bson, DateTime, Document, Timestamp, oid::ObjectId};

use super::number::{Decimal, compare_long_with_double};
use super::raw::Value;
use super::{MAX_DEPTH, to_bytes};

const END: u8 = 0;
const BELOW: u8 = 0;
const EXACT: u8 = 1;
const ABOVE: u8 = 2;
const NUMBER: u8 = 30;
const STRING: u8 = 40;
const DOCUMENT: u8 = 50;
const ARRAY: u8 = 60;
const BINARY: u8 = 70;
const OBJECT_ID: u8 = 80;
/// Starts the hash that leads a device's key under a hashed shard key.
const HASH: u8 = 1;
pub(crate) const HASH_LEN: usize = 5;
/// Sorts after the first byte of every key, so `key + AFTER` bounds the tuples that start with it.
pub(crate) const AFTER: u8 = 0xff;

/// A value's place among the types. Numbers share one, as do strings and symbols.
#[inline]
pub fn type_rank(value: &Bson) -> u8 {
    match value {
        Bson::MinKey => 10,
        Bson::Undefined => 15,
        Bson::Null => 20,
        Bson::Int32(_) | Bson::Int64(_) | Bson::Double(_) | Bson::Decimal128(_) => NUMBER,
        Bson::String(_) | Bson::Symbol(_) => STRING,
        Bson::Document(_) => DOCUMENT,
        Bson::Array(_) => ARRAY,
        Bson::Binary(_) => BINARY,
        Bson::ObjectId(_) => OBJECT_ID,
        Bson::Boolean(_) => 90,
        Bson::DateTime(_) => 100,
        Bson::Timestamp(_) => 110,
        Bson::RegularExpression(_) => 120,
        Bson::DbPointer(_) => 130,
        Bson::JavaScriptCode(_) => 140,
        Bson::JavaScriptCodeWithScope(_) => 150,
        Bson::MaxKey => 240,
    }
}

pub fn of(value: &Bson) -> Vec<u8> {
    let mut out = Vec::new();
    append(value, &mut out);
    out
}

pub fn append(value: &Bson, out: &mut Vec<u8>) {
    out.push(type_rank(value));
    append_body(value, out);
}

/// The same as [`append`] for a string, from its UTF-8 bytes.
#[inline(always)]
pub fn append_str(text: &[u8], out: &mut Vec<u8>) {
    out.push(STRING);
    append_escaped(text, out);
}

/// The same as [`append`] for a value that has not been parsed. With a `name`, it is a field of a
/// document. A document is only begun: append its fields, then call [`end_document`].
///
/// Returns `None`, and leaves part of a key, for an opaque value or an array that is not flat.
#[inline(always)]
pub fn append_raw(name: Option<&[u8]>, value: Value<'_>, out: &mut Vec<u8>) -> Option<()> {
    let Value::String(text) = value else { return append_raw_non_string(name, value, out) };
    begin_value(STRING, name, out);
    append_escaped(text, out);
    Some(())
}

fn append_raw_non_string(name: Option<&[u8]>, value: Value<'_>, out: &mut Vec<u8>) -> Option<()> {
    let mut scalar = |value: Bson| {
        begin_value(type_rank(&value), name, out);
        append_body(&value, out);
    };
    match value {
        Value::Double(number) => scalar(number.into()),
        Value::Int32(number) => scalar(number.into()),
        Value::Int64(number) => scalar(number.into()),
        Value::Bool(flag) => scalar(flag.into()),
        Value::Date(millis) => scalar(DateTime::from_millis(millis).into()),
        Value::Null => scalar(Bson::Null),
        Value::ObjectId(bytes) => scalar(ObjectId::from_bytes(bytes.try_into().ok()?).into()),
        Value::Binary { subtype, bytes } => {
            begin_value(BINARY, name, out);
            append_binary(subtype, bytes, out);
        }
        Value::Document(_) => begin_value(DOCUMENT, name, out),
        Value::Array(mut items) => {
            begin_value(ARRAY, name, out);
            while !items.is_empty() {
                match items.take()?.1.value()? {
                    Value::Document(_) | Value::Array(_) => return None,
                    item => append_raw(None, item, out)?,
                }
            }
            out.push(END);
        }
        Value::String(_) | Value::Opaque => return None,
    }
    Some(())
}

/// Ends a document that [`append_raw`] began.
#[inline]
pub fn end_document(out: &mut Vec<u8>) {
    out.push(END);
}

#[inline(always)]
fn begin_value(rank: u8, name: Option<&[u8]>, out: &mut Vec<u8>) {
    out.push(rank);
    if let Some(name) = name {
        append_escaped(name, out);
    }
}

fn append_binary(subtype: u8, bytes: &[u8], out: &mut Vec<u8>) {
    out.extend((bytes.len() as u32).to_be_bytes());
    out.push(subtype);
    out.extend(bytes);
}

fn append_body(value: &Bson, out: &mut Vec<u8>) {
    match value {
        Bson::MinKey | Bson::Undefined | Bson::Null | Bson::MaxKey => {}
        Bson::Int32(number) => append_double(f64::from(*number), out),
        Bson::Int64(number) => append_long(*number, out),
        Bson::Double(number) => append_double(*number, out),
        Bson::Decimal128(number) => match Decimal::unpack(number) {
            Ok(finite) => append_decimal(finite, out),
            Err(special) => append_double(special, out),
        },
        Bson::String(text) | Bson::Symbol(text) | Bson::JavaScriptCode(text) => {
            append_escaped(text.as_bytes(), out);
        }
        Bson::Document(document) => append_fields(document, out),
        Bson::Array(items) => {
            items.iter().for_each(|item| append(item, out));
            out.push(END);
        }
        Bson::Binary(binary) => append_binary(binary.subtype.into(), &binary.bytes, out),
        Bson::ObjectId(id) => out.extend(id.bytes()),
        Bson::Boolean(flag) => out.push(u8::from(*flag)),
        Bson::DateTime(date) => out.extend((date.timestamp_millis() ^ i64::MIN).to_be_bytes()),
        Bson::Timestamp(stamp) => {
            out.extend(stamp.time.to_be_bytes());
            out.extend(stamp.increment.to_be_bytes());
        }
        Bson::RegularExpression(regex) => {
            append_escaped(regex.pattern.as_str().as_bytes(), out);
            append_escaped(regex.options.as_str().as_bytes(), out);
        }
        Bson::DbPointer(_) => append_escaped(&to_bytes(value).unwrap_or_default(), out),
        Bson::JavaScriptCodeWithScope(code) => {
            append_escaped(code.code.as_bytes(), out);
            append_fields(&code.scope, out);
        }
    }
}

fn append_fields(document: &Document, out: &mut Vec<u8>) {
    document.iter().for_each(|(name, value)| append_field(name, value, out));
    out.push(END);
}

/// One field's part of a document's key.
pub fn append_field(name: &str, value: &Bson, out: &mut Vec<u8>) {
    begin_value(type_rank(value), Some(name.as_bytes()), out);
    append_body(value, out);
}

/// The same as [`append`] for a document, from what [`append_field`] made of each of its fields.
pub fn append_document<'a>(fields: impl Iterator<Item = &'a [u8]>, out: &mut Vec<u8>) {
    out.push(DOCUMENT);
    fields.for_each(|field| out.extend_from_slice(field));
    out.push(END);
}

/// Bytes 0 and 1 become `1 1` and `1 2`, which frees 0 to end the text.
#[inline(always)]
fn append_escaped(text: &[u8], out: &mut Vec<u8>) {
    // Tests eight bytes at once for any that is below 2.
    const ONES: u64 = u64::from_le_bytes([1; 8]);
    let is_plain = |word: &[u8; 8]| {
        let word = u64::from_le_bytes(*word);
        word.wrapping_sub(2 * ONES) & !word & (ONES << 7) == 0
    };
    let is_plain = match text.last_chunk() {
        Some(last) => is_plain(last) && text.as_chunks().0.iter().all(is_plain),
        None => text.iter().all(|&byte| byte > 1),
    };
    if is_plain {
        out.extend_from_slice(text);
    } else {
        for &byte in text {
            match byte {
                0 | 1 => out.extend([1, byte + 1]),
                _ => out.push(byte),
            }
        }
    }
    out.push(END);
}

fn sortable(number: f64) -> [u8; 8] {
    // Adding zero turns -0.0 into 0.0.
    let bits = (number + 0.0).to_bits();
    let flipped = if number < 0.0 { !bits } else { bits | 1 << 63 };
    if number.is_nan() { [0; 8] } else { flipped.to_be_bytes() }
}

fn append_double(number: f64, out: &mut Vec<u8>) {
    out.extend(sortable(number));
    out.push(EXACT);
}

fn append_long(number: i64, out: &mut Vec<u8>) {
    let near = number as f64;
    append_near(near, compare_long_with_double(number, near), Decimal::from_i64(number), out);
}

fn append_decimal(number: Decimal, out: &mut Vec<u8>) {
    let near = number.to_f64().clamp(f64::MIN, f64::MAX);
    let side = number.magnitude().cmp(&Decimal::from_f64(near).magnitude());
    append_near(near, if number.negative { side.reverse() } else { side }, number, out);
}

fn append_near(near: f64, side: Ordering, number: Decimal, out: &mut Vec<u8>) {
    if side.is_eq() {
        return append_double(near, out);
    }
    out.extend(sortable(near));
    out.push(if side.is_lt() { BELOW } else { ABOVE });
    let (exponent, coefficient) = number.magnitude();
    let mask = if number.negative { 0xff } else { 0 };
    let digits = (exponent ^ i32::MIN).to_be_bytes().into_iter().chain(coefficient.to_be_bytes());
    out.extend(digits.map(|byte| byte ^ mask));
}

/// The prefix that spreads a key evenly: a tag, and four bytes of its MD5.
pub(crate) fn hash_prefix(key: &[u8]) -> [u8; HASH_LEN] {
    let digest = md5::compute(key);
    [HASH, digest[0], digest[1], digest[2], digest[3]]
}

/// The prefix of the hash with that value.
pub(crate) fn hash_at(position: u32) -> [u8; HASH_LEN] {
    let [a, b, c, d] = position.to_be_bytes();
    [HASH, a, b, c, d]
}

/// The value of the hash that bytes begin with, and the bytes after it.
pub(crate) fn split_hash(bytes: &[u8]) -> Option<(u32, &[u8])> {
    let (hash, rest) = bytes.strip_prefix(&[HASH])?.split_first_chunk()?;
    Some((u32::from_be_bytes(*hash), rest))
}

/// The values in a tuple of keys, skipping any hash prefix.
///
/// Each is in its canonical form: a whole number is an int32 if it fits, else an int64. `None`
/// for damaged bytes, and for regular expressions, code and pointers, which identify nothing.
pub fn values(mut tuple: &[u8]) -> Option<Vec<Bson>> {
    let mut values = Vec::with_capacity(1);
    while !tuple.is_empty() {
        values.push(take_value(&mut tuple)?);
    }
    Some(values)
}

/// Whether the first of [`values`] is a string.
pub fn starts_with_text(tuple: &[u8]) -> bool {
    tuple.get(if tuple.first() == Some(&HASH) { HASH_LEN } else { 0 }) == Some(&STRING)
}

/// Value `index` of [`values`].
pub fn value_at(mut tuple: &[u8], index: usize) -> Option<Bson> {
    for _ in 0..index {
        take_value(&mut tuple)?;
    }
    take_value(&mut tuple)
}

/// The length of the first key in a tuple.
pub(crate) fn first_len(tuple: &[u8]) -> Option<usize> {
    let mut rest = tuple;
    take_value(&mut rest)?;
    Some(tuple.len() - rest.len())
}

/// Whether a tuple is exactly one string's key with nothing escaped: the usual device.
pub(crate) fn is_plain_string(tuple: &[u8]) -> bool {
    matches!(tuple, [STRING, text @ .., END] if text.iter().all(|byte| (2..128).contains(byte)))
}

fn take_value(bytes: &mut &[u8]) -> Option<Bson> {
    if bytes.first() == Some(&HASH) {
        take::<HASH_LEN>(bytes)?;
    }
    let [rank] = take(bytes)?;
    take_body(rank, bytes, MAX_DEPTH)
}

fn take<const N: usize>(bytes: &mut &[u8]) -> Option<[u8; N]> {
    bytes.split_off(..N)?.try_into().ok()
}

fn take_body(rank: u8, bytes: &mut &[u8], levels: usize) -> Option<Bson> {
    Some(match rank {
        10 => Bson::MinKey,
        15 => Bson::Undefined,
        20 => Bson::Null,
        NUMBER => take_number(bytes)?,
        STRING => Bson::String(take_text(bytes)?),
        DOCUMENT => {
            let mut document = Document::new();
            while let [rank @ 1..=u8::MAX] = take(bytes)? {
                document.insert(take_text(bytes)?, take_body(rank, bytes, levels.checked_sub(1)?)?);
            }
            Bson::Document(document)
        }
        ARRAY => {
            let mut items = Vec::new();
            while let [rank @ 1..=u8::MAX] = take(bytes)? {
                items.push(take_body(rank, bytes, levels.checked_sub(1)?)?);
            }
            Bson::Array(items)
        }
        BINARY => {
            let len = u32::from_be_bytes(take(bytes)?) as usize;
            let [subtype] = take(bytes)?;
            Bson::Binary(Binary { subtype: subtype.into(), bytes: bytes.split_off(..len)?.into() })
        }
        OBJECT_ID => Bson::ObjectId(ObjectId::from_bytes(take(bytes)?)),
        90 => Bson::Boolean(take(bytes)? == [1]),
        100 => Bson::DateTime(DateTime::from_millis(i64::from_be_bytes(take(bytes)?) ^ i64::MIN)),
        110 => Bson::Timestamp(Timestamp {
            time: u32::from_be_bytes(take(bytes)?),
            increment: u32::from_be_bytes(take(bytes)?),
        }),
        240 => Bson::MaxKey,
        _ => return None,
    })
}

fn take_text(bytes: &mut &[u8]) -> Option<String> {
    let len = bytes.iter().position(|&byte| byte == END)?;
    let escaped = &bytes.split_off(..=len)?[..len];
    if !escaped.contains(&1) {
        return str::from_utf8(escaped).ok().map(String::from);
    }
    let mut escaped = escaped.iter();
    let mut text = Vec::with_capacity(len);
    while let Some(&byte) = escaped.next() {
        text.push(if byte == 1 { escaped.next()? - 1 } else { byte });
    }
    String::from_utf8(text).ok()
}

fn take_number(bytes: &mut &[u8]) -> Option<Bson> {
    let near = match u64::from_be_bytes(take(bytes)?) {
        0 => f64::NAN,
        bits if bits >> 63 == 1 => f64::from_bits(bits ^ 1 << 63),
        bits => f64::from_bits(!bits),
    };
    let whole = |number: i64| i32::try_from(number).map_or(Bson::Int64(number), Bson::Int32);
    let [side] = take(bytes)?;
    if side == EXACT {
        let is_whole = compare_long_with_double(near as i64, near).is_eq();
        return Some(if is_whole { whole(near as i64) } else { Bson::Double(near) });
    }
    let negative = near < 0.0 || (near == 0.0 && side == BELOW);
    let mask = |byte: u8| if negative { !byte } else { byte };
    let exponent = i32::from_be_bytes(take(bytes)?.map(mask)) ^ i32::MIN;
    let coefficient = u128::from_be_bytes(take(bytes)?.map(mask));
    if exponent.unsigned_abs() > 7000 || coefficient >= 10u128.pow(34) {
        return None;
    }
    let number = Decimal { negative, coefficient, exponent }.reduced();
    number.to_i64().map(whole).or_else(|| number.to_string().parse().ok().map(Bson::Decimal128))
}
