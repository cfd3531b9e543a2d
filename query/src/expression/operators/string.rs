//! Measuring, cutting and joining strings. `CP` counts code points, and `Bytes` UTF-8.

use std::borrow::Cow;

use bson::Bson;

use super::convert::text::loosely;
use super::{NULL, Operator, Syntax};
use super::{all_present, answer, int, is_null, mismatch, number, position, search_bounds, string};
use crate::error::{Error, Result};
use crate::expression::syntax::Need::{Optional, Required};
use crate::value::{Value, present};

const ONE: Syntax = Syntax::Exactly(1);
const THREE: Syntax = Syntax::Exactly(3);
const SEARCH: Syntax = Syntax::Between(2, 4);
const TRIM: Syntax =
    Syntax::named(50696, 50694, &[("input", Required(50695)), ("chars", Optional)]);

pub(super) const OPERATORS: &[Operator] = &[
    Operator::new("$concat", Syntax::Any, concatenate),
    Operator::new("$toLower", ONE, |all| answer(loosely(&all[0])?.to_ascii_lowercase())),
    Operator::new("$toUpper", ONE, |all| answer(loosely(&all[0])?.to_ascii_uppercase())),
    Operator::new("$strcasecmp", Syntax::Exactly(2), |all| {
        let upper = |at: usize| loosely(&all[at]).map(|text| text.to_ascii_uppercase());
        answer(upper(0)?.cmp(&upper(1)?) as i32)
    }),
    Operator::new("$strLenBytes", ONE, |all| {
        answer(string("$strLenBytes", 34473, &all[0])?.len() as i32)
    }),
    Operator::new("$strLenCP", ONE, |all| {
        answer(string("$strLenCP", 34471, &all[0])?.chars().count() as i32)
    }),
    Operator::new("$binarySize", ONE, binary_size),
    Operator::new("$substr", THREE, substring_of_bytes),
    Operator::new("$substrBytes", THREE, substring_of_bytes),
    Operator::new("$substrCP", THREE, substring),
    Operator::new("$indexOfBytes", SEARCH, index_of_bytes),
    Operator::new("$indexOfCP", SEARCH, index_of),
    Operator::new("$trim", TRIM, |all| trim("$trim", all, |text, drop| text.trim_matches(drop))),
    Operator::new("$ltrim", TRIM, |all| {
        trim("$ltrim", all, |text, drop| text.trim_start_matches(drop))
    }),
    Operator::new("$rtrim", TRIM, |all| {
        trim("$rtrim", all, |text, drop| text.trim_end_matches(drop))
    }),
];

fn concatenate(arguments: &[Value]) -> Result<Value> {
    let mut joined = String::new();
    for argument in arguments {
        let Some(text) = present(argument.as_ref()) else { return NULL };
        joined += string("$concat", 16702, text)?;
    }
    answer(joined)
}

fn binary_size(arguments: &[Value]) -> Result<Value> {
    match all_present(arguments) {
        None => NULL,
        Some([Bson::String(text)]) => answer(text.len() as i32),
        Some([Bson::Binary(binary)]) => answer(binary.bytes.len() as i32),
        Some([other]) => Err(mismatch("$binarySize", 51276, "a string or binary data", other)),
    }
}

fn substring_of_bytes(arguments: &[Value]) -> Result<Value> {
    const NAME: &str = "$substrBytes";
    let text: Cow<'_, str> = loosely(&arguments[0])?;
    let count = |at: usize, code| {
        let value = arguments[at].as_ref().unwrap_or(&Bson::Null);
        number(NAME, code, value).map(|count| count.truncated().unwrap_or(i64::MAX))
    };
    let (start, length) = (count(1, 16034)?, count(2, 16035)?);
    let refuse = |_| mismatch(NAME, 50752, "a start that is not negative", &arguments[1]);
    let start = usize::try_from(start).map_err(refuse)?.min(text.len());
    let end = start.saturating_add(length.try_into().unwrap_or(usize::MAX)).min(text.len());
    let code = if text.is_char_boundary(start) { 28657 } else { 28656 };
    let refuse = || Error::invalid(code, "$substrBytes would cut a character; use $substrCP");
    answer(text.get(start..end).ok_or_else(refuse)?)
}

fn substring(arguments: &[Value]) -> Result<Value> {
    const NAME: &str = "$substrCP";
    let text = loosely(&arguments[0])?;
    let count = |at: usize, code| {
        number(NAME, code, arguments[at].as_ref().unwrap_or(&Bson::Null))?;
        int(NAME, code + 1, &arguments[at])
    };
    let (start, length) = (count(1, 34450)?, count(2, 34452)?);
    let refuse =
        |at: usize, code| mismatch(NAME, code, "a count that is not negative", &arguments[at]);
    let length = usize::try_from(length).map_err(|_| refuse(2, 34454))?;
    let start = usize::try_from(start).map_err(|_| refuse(1, 34455))?;
    answer(text.chars().skip(start).take(length).collect::<String>())
}

fn index_of_bytes(arguments: &[Value]) -> Result<Value> {
    const NAME: &str = "$indexOfBytes";
    let Some([text]) = all_present(arguments) else { return NULL };
    let (text, sought) = (string(NAME, 40091, text)?, string(NAME, 40092, &arguments[1])?);
    let (start, end) = search_bounds(NAME, [40096, 40097], arguments)?;
    if start > end.min(text.len()) || sought.is_empty() {
        return position((start <= end.min(text.len())).then_some(start));
    }
    let (start, end) = (text.ceil_char_boundary(start), text.floor_char_boundary(end));
    position(text.get(start..end).and_then(|part| Some(start + part.find(sought)?)))
}

fn index_of(arguments: &[Value]) -> Result<Value> {
    const NAME: &str = "$indexOfCP";
    let Some([text]) = all_present(arguments) else { return NULL };
    let (text, sought) = (string(NAME, 40093, text)?, string(NAME, 40094, &arguments[1])?);
    let (start, end) = search_bounds(NAME, [40096, 40097], arguments)?;
    if (start, text, sought) == (0, "", "") {
        return position(Some(0));
    }
    let found = text.char_indices().nth(start).and_then(|(byte, _)| {
        let rest = &text[byte..];
        Some(start + rest[..rest.find(sought)?].chars().count())
    });
    position(found.filter(|at| *at < end))
}

fn trim(
    name: &str,
    arguments: &[Value],
    cut: for<'a> fn(&'a str, &dyn Fn(char) -> bool) -> &'a str,
) -> Result<Value> {
    let Some([text]) = all_present(arguments) else { return NULL };
    let text = string(name, 50699, text)?;
    match &arguments[1] {
        None => answer(cut(text, &is_blank)),
        null if is_null(null) => NULL,
        chars => {
            let chars = string(name, 50700, chars)?;
            answer(cut(text, &|c| chars.contains(c)))
        }
    }
}

/// MongoDB's list, which is not Unicode's.
fn is_blank(c: char) -> bool {
    matches!(c, '\0' | ' ' | '\t'..='\r' | '\u{a0}' | '\u{1680}' | '\u{2000}'..='\u{200a}')
}
