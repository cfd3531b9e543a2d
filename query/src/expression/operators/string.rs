//! Measuring, cutting and joining strings. `CP` counts code points, and `Bytes` UTF-8.

use super::convert::text::coerce;
use super::*;

pub(super) const OPERATORS: &[Operator] = &[
    Operator::new("$concat", Any, concatenate),
    Operator::new("$toLower", Exactly(1), |call| answer(coerce(call.arg(0))?.to_ascii_lowercase())),
    Operator::new("$toUpper", Exactly(1), |call| answer(coerce(call.arg(0))?.to_ascii_uppercase())),
    Operator::new("$strcasecmp", Exactly(2), |call| {
        let upper = |at: usize| coerce(call.arg(at)).map(|text| text.to_ascii_uppercase());
        answer(upper(0)?.cmp(&upper(1)?) as i32)
    }),
    Operator::new("$strLenBytes", Exactly(1), |call| {
        answer(call.arg(0).string(34473)?.len() as i32)
    }),
    Operator::new("$strLenCP", Exactly(1), |call| {
        answer(call.arg(0).string(34471)?.chars().count() as i32)
    }),
    Operator::strict("$binarySize", 1, binary_size),
    Operator::new("$substr", Exactly(3), substring_of_bytes),
    Operator::new("$substrBytes", Exactly(3), substring_of_bytes),
    Operator::new("$substrCP", Exactly(3), substring),
    Operator::new("$indexOfBytes", Between(2, 4), index_of_bytes).strict_in(1),
    Operator::new("$indexOfCP", Between(2, 4), index_of).strict_in(1),
    Operator::new("$trim", Named(TRIM), |call| trim(call, Ends::Both)).strict_in(1),
    Operator::new("$ltrim", Named(TRIM), |call| trim(call, Ends::Start)).strict_in(1),
    Operator::new("$rtrim", Named(TRIM), |call| trim(call, Ends::End)).strict_in(1),
];

const TRIM: Signature =
    Signature::new(50696, 50694).requires(&[("input", 50695)]).accepts(&["chars"]);

fn concatenate(call: Call<'_>) -> Result<Value> {
    let mut joined = String::new();
    for argument in call.args() {
        let Some(text) = argument.nullable_string(16702)? else { return NULL };
        joined += text;
    }
    answer(joined)
}

fn binary_size(call: Call<'_>) -> Result<Value> {
    match call.arg(0).or_null() {
        Bson::String(text) => answer(text.len() as i32),
        Bson::Binary(binary) => answer(binary.bytes.len() as i32),
        _ => Err(call.arg(0).mismatch(51276, "a string or binary data")),
    }
}

fn substring_of_bytes(call: Call<'_>) -> Result<Value> {
    let text = coerce(call.arg(0))?;
    let start = call.arg(1).number(16034)?.truncated().unwrap_or(i64::MAX);
    let length = call.arg(2).number(16035)?.truncated().unwrap_or(i64::MAX);
    let refuse = |_| call.arg(1).mismatch(50752, "a start that is not negative");
    let start = usize::try_from(start).map_err(refuse)?.min(text.len());
    let end = start.saturating_add(length.try_into().unwrap_or(usize::MAX)).min(text.len());
    let code = if text.is_char_boundary(start) { 28657 } else { 28656 };
    let refuse = || invalid!(code, "$substrBytes would cut a character; use $substrCP");
    answer(text.get(start..end).ok_or_else(refuse)?)
}

fn substring(call: Call<'_>) -> Result<Value> {
    let text = coerce(call.arg(0))?;
    let (start, length) = (index(call.arg(1), 34450)?, index(call.arg(2), 34452)?);
    let refuse = |at: usize, code| call.arg(at).mismatch(code, "a count that is not negative");
    let length = usize::try_from(length).map_err(|_| refuse(2, 34454))?;
    let start = usize::try_from(start).map_err(|_| refuse(1, 34455))?;
    answer(text.chars().skip(start).take(length).collect::<String>())
}

fn index_of_bytes(call: Call<'_>) -> Result<Value> {
    let (text, sought) = (call.arg(0).string(40091)?, call.arg(1).string(40092)?);
    let (start, end) = search_bounds(call, [40096, 40097])?;
    if start > end.min(text.len()) || sought.is_empty() {
        return position((start <= end.min(text.len())).then_some(start));
    }
    let (start, end) = (text.ceil_char_boundary(start), text.floor_char_boundary(end));
    position(text.get(start..end).and_then(|part| Some(start + part.find(sought)?)))
}

fn index_of(call: Call<'_>) -> Result<Value> {
    let (text, sought) = (call.arg(0).string(40093)?, call.arg(1).string(40094)?);
    let (start, end) = search_bounds(call, [40096, 40097])?;
    if (start, text, sought) == (0, "", "") {
        return position(Some(0));
    }
    let found = text.char_indices().nth(start).and_then(|(byte, _)| {
        let rest = &text[byte..];
        Some(start + rest[..rest.find(sought)?].chars().count())
    });
    position(found.filter(|at| *at < end))
}

enum Ends {
    Start,
    End,
    Both,
}

fn trim(call: Call<'_>, ends: Ends) -> Result<Value> {
    let text = call.arg(0).string(50699)?;
    if call.arg(1).is_null() {
        return NULL;
    }
    let chars = call.arg(1).nullable_string(50700)?;
    let is_cut = |c: char| chars.map_or(is_blank(c), |chars| chars.contains(c));
    answer(match ends {
        Ends::Start => text.trim_start_matches(is_cut),
        Ends::End => text.trim_end_matches(is_cut),
        Ends::Both => text.trim_matches(is_cut),
    })
}

/// MongoDB's list, which is not Unicode's.
fn is_blank(c: char) -> bool {
    matches!(c, '\0' | ' ' | '\t'..='\r' | '\u{a0}' | '\u{1680}' | '\u{2000}'..='\u{200a}')
}
