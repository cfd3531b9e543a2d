//! Leaf values, and lexers for their usual spellings.

use bson::{Bson, DateTime};

#[derive(Clone, Copy, Debug, PartialEq)]
pub(crate) enum Scalar<'a> {
    Double(f64),
    Int32(i32),
    Int64(i64),
    Bool(bool),
    /// Milliseconds since the epoch.
    Date(i64),
    Null,
    /// UTF-8.
    Text(&'a [u8]),
}

impl<'a> Scalar<'a> {
    pub(super) fn of(value: &'a Bson) -> Option<Self> {
        Some(match value {
            Bson::Double(number) => Self::Double(*number),
            Bson::Int32(number) => Self::Int32(*number),
            Bson::Int64(number) => Self::Int64(*number),
            Bson::Boolean(flag) => Self::Bool(*flag),
            Bson::DateTime(date) => Self::Date(date.timestamp_millis()),
            Bson::Null => Self::Null,
            Bson::String(text) => Self::Text(text.as_bytes()),
            _ => return None,
        })
    }

    pub(crate) fn to_bson(self) -> Bson {
        match self {
            Self::Double(number) => number.into(),
            Self::Int32(number) => number.into(),
            Self::Int64(number) => number.into(),
            Self::Bool(flag) => flag.into(),
            Self::Date(millis) => DateTime::from_millis(millis).into(),
            Self::Null => Bson::Null,
            Self::Text(text) => String::from_utf8_lossy(text).into_owned().into(),
        }
    }

    #[inline]
    pub(crate) fn integer(long: i64) -> Self {
        i32::try_from(long).map_or(Self::Int64(long), Self::Int32)
    }
}

/// Up to this many digits, and these powers of ten, are exact as doubles, so one division gives
/// the correctly rounded value.
const EXACT_DIGITS: usize = 15;
const POWERS: [f64; EXACT_DIGITS + 1] =
    [1e0, 1e1, 1e2, 1e3, 1e4, 1e5, 1e6, 1e7, 1e8, 1e9, 1e10, 1e11, 1e12, 1e13, 1e14, 1e15];

/// Adds the digits at `at` to `sum`, which may wrap, and returns where they end.
#[inline(always)]
fn digits(text: &[u8], mut at: usize, sum: &mut u64) -> usize {
    while let Some(digit @ 0..=9) = text.get(at).map(|byte| byte.wrapping_sub(b'0')) {
        *sum = sum.wrapping_mul(10).wrapping_add(digit.into());
        at += 1;
    }
    at
}

const ONES: u64 = u64::from_le_bytes([1; 8]);

/// Eight bytes as digits, with the top bit set in each byte that is not one.
#[inline(always)]
fn digit_word(bytes: &[u8; 8]) -> (u64, u64) {
    let word = u64::from_le_bytes(*bytes) ^ (ONES * u64::from(b'0'));
    (word, (((word & (ONES * 0x7f)) + ONES * (0x80 - 10)) | word) & (ONES << 7))
}

/// The number that the first `count` (1 to 8) digits of a word make: pairs, then fours, then all.
#[inline(always)]
fn word_value(word: u64, count: usize) -> u64 {
    let word = word << (64 - 8 * count);
    let pairs = (word.wrapping_mul(10 << 8 | 1) >> 8) & 0x00ff_00ff_00ff_00ff;
    let fours = (pairs.wrapping_mul(100 << 16 | 1) >> 16) & 0x0000_ffff_0000_ffff;
    fours.wrapping_mul(10_000 << 32 | 1) >> 32
}

/// What most readings are made of, lexed with no loop: an unsigned decimal of up to 7 bytes, or
/// an unsigned integer of up to 15 digits. [`number`] takes the rest.
#[inline(always)]
pub(super) fn short_number(text: &[u8]) -> Option<(Scalar<'static>, usize)> {
    let bytes = text.first_chunk()?;
    let (word, stops) = digit_word(bytes);
    let point = stops.trailing_zeros() as usize / 8;
    if point == 0 || (bytes[0] == b'0' && point > 1) {
        return None;
    }
    let is_end = |at: usize| !matches!(text.get(at), Some(b'.' | b'e' | b'E'));
    if point == 8 {
        let (low, stops) = digit_word(text[8..].first_chunk()?);
        let count = stops.trailing_zeros() as usize / 8;
        if !(1..8).contains(&count) || !is_end(8 + count) {
            return None;
        }
        let whole = word_value(word, 8) * 10u64.pow(count as u32) + word_value(low, count);
        return Some((Scalar::integer(whole as i64), 8 + count));
    }
    if bytes[point] != b'.' {
        return is_end(point).then_some((Scalar::Int32(word_value(word, point) as i32), point));
    }
    let end = (stops & (stops - 1)).trailing_zeros() as usize / 8;
    if end == 8 || end == point + 1 || !is_end(end) {
        return None;
    }
    let before_point = (1 << (8 * point)) - 1;
    let digits = word_value(word & before_point | (word >> 8) & !before_point, end - 1);
    Some((Scalar::Double(digits as i64 as f64 / POWERS[end - point - 1]), end))
}

/// The JSON number that `text` starts with, and its length.
#[inline]
pub(crate) fn number(text: &[u8]) -> Option<(Scalar<'static>, usize)> {
    let negative = *text.first()? == b'-';
    let (start, mut sum) = (usize::from(negative), 0);
    let point = digits(text, start, &mut sum);
    if point == start || (text[start] == b'0' && point > start + 1) {
        return None;
    }
    match text.get(point) {
        Some(b'.') => {
            let end = digits(text, point + 1, &mut sum);
            if end == point + 1 {
                return None;
            }
            if end - start > EXACT_DIGITS + 1 || matches!(text.get(end), Some(b'e' | b'E')) {
                return long_number(text, end);
            }
            let magnitude = sum as i64 as f64 / POWERS[end - point - 1];
            Some((Scalar::Double(if negative { -magnitude } else { magnitude }), end))
        }
        Some(b'e' | b'E') => long_number(text, point),
        _ if point - start > 18 => long_number(text, point),
        _ => Some((Scalar::integer(if negative { -(sum as i64) } else { sum as i64 }), point)),
    }
}

/// The JSON number that is all of `text`.
#[inline]
pub(crate) fn whole_number(text: &[u8]) -> Option<Scalar<'static>> {
    number(text).filter(|&(_, length)| length == text.len()).map(|(number, _)| number)
}

/// A message that is one number or one boolean, as JSON. Firmware pads and signs numbers as C prints
/// them, like ` +021.50`, and may send the string's terminator too.
pub(crate) fn bare_value(message: &[u8]) -> Option<Vec<u8>> {
    let text = message.strip_suffix(&[0]).unwrap_or(message).trim_ascii();
    if !matches!(text.first()?, b'0'..=b'9' | b'+' | b'-' | b'.' | b'A'..=b'Z' | b'a'..=b'z') {
        return None;
    } else if whole_number(text).is_some() {
        return Some(text.into());
    }
    let text = str::from_utf8(text).ok()?;
    let json = match (text.parse::<i64>(), text.parse::<f64>()) {
        (Ok(integer), _) => integer.to_string(),
        (_, Ok(number)) if number.is_finite() => format!("{number:?}"),
        (_, Ok(number)) => number.to_string(),
        _ => text.to_ascii_lowercase().parse::<bool>().ok()?.to_string(),
    };
    Some(json.into())
}

/// The integer that is all of `text`: `7` or `-7`, but not `007`.
#[inline]
pub(crate) fn whole_integer(text: &[u8]) -> Option<Scalar<'static>> {
    whole_number(text).filter(|number| !matches!(number, Scalar::Double(_)))
}

/// As [`number`], but declines an integer that needs 64 unsigned bits, which a double would round.
#[inline(never)]
pub(super) fn exact_number(text: &[u8]) -> Option<(Scalar<'static>, usize)> {
    number(text).filter(|&(number, length)| match number {
        Scalar::Double(number) if number >= i64::MAX as f64 => {
            !str::from_utf8(&text[..length]).is_ok_and(|digits| digits.parse::<u64>().is_ok())
        }
        _ => true,
    })
}

/// An unsigned integer, typed as in JSON. Beyond int64 only a decimal keeps all its digits.
pub(crate) fn unsigned(number: u64) -> Bson {
    match i64::try_from(number) {
        Ok(long) => Scalar::integer(long).to_bson(),
        Err(_) => number.to_string().parse().map_or(Bson::Double(number as f64), Bson::Decimal128),
    }
}

/// The double with a float's digits. Widened as bits, 21.3 would become 21.299999237060547.
pub(super) fn widen(number: f32) -> f64 {
    number.to_string().parse().unwrap_or(number.into())
}

/// A number of many digits, which end at `end`, or with an exponent there.
fn long_number(text: &[u8], mut end: usize) -> Option<(Scalar<'static>, usize)> {
    if matches!(text.get(end), Some(b'e' | b'E')) {
        let sign = usize::from(matches!(text.get(end + 1), Some(b'+' | b'-')));
        end = digits(text, end + 1 + sign, &mut 0);
    }
    let text = str::from_utf8(&text[..end]).ok()?;
    let number = text.parse().map(Scalar::integer).or_else(|_| text.parse().map(Scalar::Double));
    Some((number.ok()?, end))
}

/// The contents of the JSON string that `text` starts with, if they are ASCII with no escapes.
#[inline(always)]
pub(super) fn plain_string(text: &[u8]) -> Option<&[u8]> {
    let below = |word: u64, limit: u64| word.wrapping_sub(ONES * limit) & !word;
    let equal = |word: u64, byte: u8| below(word ^ (ONES * u64::from(byte)), 1);
    let body = text.get(1..)?;
    let mut at = 0;
    // Eight bytes at a time. The lowest bit set marks the first byte that is not plain.
    while let Some(bytes) = body[at..].first_chunk() {
        let word = u64::from_le_bytes(*bytes);
        let stops =
            (equal(word, b'"') | equal(word, b'\\') | below(word, 0x20) | word) & (ONES << 7);
        if stops != 0 {
            at += stops.trailing_zeros() as usize / 8;
            return (body[at] == b'"').then(|| &body[..at]);
        }
        at += 8;
    }
    at += body[at..].iter().position(|byte| matches!(byte, b'"' | b'\\' | ..0x20 | 0x80..))?;
    (body[at] == b'"').then(|| &body[..at])
}
