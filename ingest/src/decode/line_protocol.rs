//! InfluxDB's line protocol. A device is a *series*: the measurement with all its tags.
//!
//! ```text
//! cpu,rack=7,host=a idle=97.5 1718452800000000000
//!
//! {deviceId: "cpu,host=a,rack=7", timestamp: .., measurement: "cpu",
//!  tags: {host: "a", rack: "7"}, idle: 97.5}
//! ```

use std::borrow::Cow;

use bson::{Bson, DateTime, Document};
use influxdb_line_protocol::{EscapedStr, FieldValue, ParsedLine, parse_lines, split_lines};
use sonde_cluster::memory::charge_value;
use sonde_model::value::parsed_bytes;
use sonde_model::{MILLI_NANOS, OnConflict, ReadingsSpec};

use super::documents::{get, set};
use super::error::Result;
use super::limits::MAX_READING_BYTES;
use super::scalar::{self, Scalar};
use super::{BYTE_ORDER_MARK, Decoder};
use crate::time;

pub(super) const SERIES: &str = "deviceId";
pub(super) const TIME: &str = "timestamp";
pub(super) const MEASUREMENT: &str = "measurement";
pub(super) const TAGS: &str = "tags";
/// How many lines, and how much of a text, tell its format.
const SAMPLE_LINES: usize = 20;
const SAMPLE_BYTES: usize = 1 << 20;
/// InfluxDB's limit for a string. A quote that stays open for longer was not meant to span lines.
pub(crate) const MAX_QUOTED: usize = 64 << 10;

/// The fields that a new collection of line protocol takes.
pub fn spec() -> ReadingsSpec {
    let device_fields = vec![SERIES.into()];
    let on_conflict = on_conflict(&device_fields);
    ReadingsSpec { device_fields, time_field: TIME.into(), on_conflict, ..ReadingsSpec::default() }
}

/// The default rule for a collection with these device fields. InfluxDB merges the points of one
/// series, so a device that may hold several series keeps all of its readings.
pub fn on_conflict(device_fields: &[String]) -> OnConflict {
    let has = |name: &str| device_fields.iter().any(|field| field == name);
    if has(SERIES) || has(MEASUREMENT) && has(TAGS) { OnConflict::Merge } else { OnConflict::Keep }
}

/// Whether at least half of a file's first lines are line protocol. One alone could be a title.
pub fn looks_like(head: &[u8]) -> bool {
    let (good, all) = first_lines(head)
        .fold((0, 0), |(good, all), line| (good + usize::from(is_line(line)), all + 1));
    good > 0 && 2 * good >= all
}

/// Whether a message is meant as line protocol, however damaged.
pub(super) fn is_meant(message: &[u8]) -> bool {
    let is_shaped = |line: &[u8]| {
        let fields = memchr::memchr(b' ', line).map_or(&[][..], |at| &line[at..]);
        line[0].is_ascii_alphabetic() && fields.contains(&b'=') && !line.contains(&b'{')
    };
    first_lines(message).next().is_some_and(is_shaped) || first_lines(message).any(is_line)
}

fn first_lines(text: &[u8]) -> impl Iterator<Item = &[u8]> {
    let text = text.strip_prefix(BYTE_ORDER_MARK).unwrap_or(text);
    let lines = text[..text.len().min(SAMPLE_BYTES)].split(|&byte| byte == b'\n');
    lines.map(<[u8]>::trim_ascii).filter(|line| !is_blank(line)).take(SAMPLE_LINES)
}

fn is_blank(line: &[u8]) -> bool {
    matches!(line, [] | [b'#', ..])
}

fn is_line(line: &[u8]) -> bool {
    !matches!(line, [b'{' | b'[' | b'"', ..]) && parse(&with_plain_floats(line)).is_ok()
}

/// The measurement of the line that `text` starts with. The error says why the line has none.
pub(super) fn measurement(text: &[u8]) -> Result<Cow<'_, str>, String> {
    let end = memchr::memchr3(b',', b' ', b'\n', text).unwrap_or(text.len());
    if !text[..end].contains(&b'\\')
        && let Ok(name) = str::from_utf8(&text[..end])
    {
        return Ok(name.into());
    }
    Ok(parse(&with_plain_floats(with_quoted_line_ends(text)))?
        .series
        .measurement
        .to_string()
        .into())
}

/// Reads the lines of one message.
#[derive(Default)]
pub(super) struct LineReader {
    /// How much text was left after the last failed search for a closing quote. No search starts
    /// before that point again, which would take quadratic time.
    unsearched: Option<usize>,
}

impl LineReader {
    /// Reads the line that `text` starts with, and returns its length too. `None` for a comment.
    pub(super) fn read_first(
        &mut self,
        text: &[u8],
        decoder: &Decoder,
    ) -> (Option<Result<Document>>, usize) {
        let length = memchr::memchr(b'\n', text).unwrap_or(text.len());
        if is_blank(text) {
            return (None, length);
        }
        let parsed = read_line(&text[..length], decoder);
        if parsed.is_err() && self.unsearched.is_none_or(|left| text.len() <= left) {
            let spanning = with_quoted_line_ends(text);
            match read_line(spanning, decoder) {
                Ok(whole) => return (Some(whole), spanning.len()),
                Err(_) => self.unsearched = Some(text.len() - spanning.len()),
            }
        }
        (Some(parsed.unwrap_or_else(|syntax| Err(syntax.into()))), length)
    }
}

/// The outer error is one of syntax, which more of the text may mend.
fn read_line(line: &[u8], decoder: &Decoder) -> Result<Result<Document>, String> {
    if line.len() > MAX_QUOTED {
        // Each field or tag is held by the parser, and then by the document.
        let fields = memchr::memchr_iter(b'=', line).count();
        if let Err(why) = charge_value(fields * 2 * (parsed_bytes::FIELD + parsed_bytes::VALUE)) {
            return Ok(Err(why.into()));
        }
    }
    parse(&with_plain_floats(line)).map(|parsed| to_document(parsed, decoder))
}

fn to_document(line: ParsedLine<'_>, decoder: &Decoder) -> Result<Document> {
    let is_transformed = decoder.decoding.transform.is_some();
    let spec = match &decoder.row {
        Some(row) if !is_transformed => &row.spec,
        _ => &spec(),
    };
    let (series, tags) = series(&line)?;
    let mut document = Document::new();
    let is_own = |path: &&String| *path == MEASUREMENT || root(path) == TAGS;
    for path in spec.device_fields.iter().filter(|path| !is_own(path)) {
        let named = tags.get(path).cloned().or_else(|| line.field_value(path).map(value));
        let device = named.filter(|_| path != SERIES).unwrap_or_else(|| series.as_str().into());
        set(&mut document, path, device)?;
    }
    // A plain collection does not convert its times later, so they become dates here.
    let to_date = |number: i64| match time::from_integer(number, decoder.decoding.time_unit) {
        Ok(time) if decoder.row.is_none() && !is_transformed => {
            DateTime::from_millis(time.div_euclid(MILLI_NANOS)).into()
        }
        _ => Bson::Int64(number),
    };
    let stated = line.timestamp.map(|it| it.saturating_mul(decoder.decoding.line_time_step));
    let time = stated.map(to_date).or_else(|| line.field_value(&spec.time_field).map(value));
    if let Some(time) = time {
        set(&mut document, &spec.time_field, time)?;
    }
    document.insert(MEASUREMENT, line.series.measurement.as_str());
    if !tags.is_empty() {
        document.insert(TAGS, tags);
    }
    for (name, field) in &line.field_set {
        let mut name = name.to_string();
        let field = value(field);
        if spec.identity().any(|path| *path == name) && get(&document, &name) == Some(&field) {
            continue;
        }
        if [MEASUREMENT, TAGS].contains(&&*name) || spec.identity().any(|path| root(path) == name) {
            name.push('_');
            while line.field_value(&name).is_some() {
                name.push('_');
            }
        }
        document.insert(name, field);
    }
    Ok(document)
}

fn root(path: &str) -> &str {
    path.split_once('.').map_or(path, |(root, _)| root)
}

/// The line that `text` starts with, if a string in it goes on over line ends.
pub(super) fn with_quoted_line_ends(text: &[u8]) -> &[u8] {
    let first = memchr::memchr(b'\n', text).unwrap_or(text.len());
    if !text[..first].contains(&b'"') {
        return &text[..first];
    }
    let window = &text[..text.len().min(first + MAX_QUOTED)];
    let valid = window.utf8_chunks().next().map_or("", |chunk| chunk.valid());
    let length = split_lines(valid).next().map_or(0, str::len);
    let is_whole = text.get(length).is_none_or(|&next| next == b'\n');
    &text[..if is_whole { length } else { first }]
}

/// Puts a zero on the bare side of a field value's point, as in `1.`, `.5` and `1.e+78`. InfluxDB
/// reads those, and the library does not.
fn with_plain_floats(line: &[u8]) -> Cow<'_, [u8]> {
    let is_digit = |at: usize| line.get(at).is_some_and(u8::is_ascii_digit);
    let is_bare = |point: usize| is_digit(point.wrapping_sub(1)) != is_digit(point + 1);
    if !memchr::memchr_iter(b'.', line).any(is_bare) {
        return line.into();
    }
    #[derive(Clone, Copy, PartialEq)]
    enum Part {
        Series,
        FieldName,
        FieldValue,
        Quoted,
    }
    let (mut part, mut is_escaped) = (Part::Series, false);
    let mut plain = Vec::new();
    for (at, &byte) in line.iter().enumerate() {
        part = match (part, byte) {
            _ if is_escaped => part,
            (Part::Series, b' ') | (Part::FieldValue, b',' | b' ') => Part::FieldName,
            (Part::FieldName, b'=') | (Part::Quoted, b'"') => Part::FieldValue,
            (Part::FieldValue, b'"') => Part::Quoted,
            _ => part,
        };
        is_escaped = byte == b'\\' && !is_escaped;
        match byte {
            b'.' if part == Part::FieldValue && is_bare(at) => {
                plain.extend(if is_digit(at + 1) { b"0." } else { b".0" });
            }
            _ => plain.push(byte),
        }
    }
    plain.into()
}

fn parse(line: &[u8]) -> Result<ParsedLine<'_>, String> {
    let invalid = |why: String| {
        format!(
            "invalid line protocol: {why:.200}; write it like \
             cpu,host=a idle=97.5,cores=4i,state=\"on\" 1718452800000000000"
        )
    };
    if line.len() > MAX_READING_BYTES {
        return Err("the line is over the limit of 16 MiB; divide it".into());
    }
    let text = str::from_utf8(line.trim_ascii()).map_err(|_| invalid("it is not UTF-8".into()))?;
    let mut lines = parse_lines(text);
    let (Some(parsed), None) = (lines.next(), lines.next()) else {
        return Err(invalid("it is not one line".into()));
    };
    let parsed = parsed.map_err(|error| match error {
        influxdb_line_protocol::Error::FieldSetMissing
        | influxdb_line_protocol::Error::GenericParsingError { .. } => {
            invalid("its first field is missing, or has no number, boolean or quoted text".into())
        }
        other => invalid(other.to_string()),
    })?;
    // The library reads `a,b=1`, where `a` has lost its value, as one name.
    let tags = parsed.series.tag_set.iter().flatten().map(|(name, _)| name);
    let mut names = tags.chain(parsed.field_set.iter().map(|(name, _)| name));
    let is_joined = |name: &&EscapedStr<'_>| match name {
        EscapedStr::SingleSlice(name) => name.len() > 1 && name.contains(','),
        _ => false,
    };
    if let Some(name) = names.find(is_joined) {
        return Err(invalid(format!("a name in {:?} has no value", name.as_str())));
    }
    Ok(parsed)
}

/// The series, spelled one way whatever the order of its tags, and those tags in that order.
fn series(line: &ParsedLine<'_>) -> Result<(String, Document), String> {
    let mut sorted: Vec<_> = line.series.tag_set.iter().flatten().collect();
    sorted.sort();
    let (mut series, mut tags) = (String::new(), Document::new());
    append_escaped(&line.series.measurement, &mut series);
    for (name, value) in sorted {
        if tags.insert(name.as_str(), value.as_str()).is_some() {
            return Err(format!("the tag \"{:.80}\" comes twice; send it once", name.as_str()));
        }
        for (separator, text) in [(',', name), ('=', value)] {
            series.push(separator);
            append_escaped(text, &mut series);
        }
    }
    Ok((series, tags))
}

/// Unescaped, the tag `a` of `1,b=2` would be the same series as the tags `a` and `b`.
fn append_escaped(text: &str, out: &mut String) {
    for character in text.chars() {
        if matches!(character, ',' | '=' | ' ' | '\\') {
            out.push('\\');
        }
        out.push(character);
    }
}

/// Integers are typed as in JSON.
fn value(field: &FieldValue<'_>) -> Bson {
    match field {
        FieldValue::I64(number) => Scalar::integer(*number).to_bson(),
        FieldValue::U64(number) => scalar::unsigned(*number),
        FieldValue::F64(number) => Bson::Double(*number),
        FieldValue::String(text) => text.as_str().into(),
        FieldValue::Boolean(flag) => Bson::Boolean(*flag),
    }
}
