//! A file's format: telling it, finding where its records end, and decoding a run of them.

use std::borrow::Cow;
use std::ops::Range;

use super::columns::Columns;
use super::header::Header;
use super::{ImportOptions, InputFormat, cells};
use crate::decode::{Decoder, Envelope, MessageReader, bson_length, json, line_protocol};

#[derive(Clone, Debug)]
pub(super) enum Format {
    /// A message on each line.
    JsonLines,
    /// Objects that line ends do not delimit: in an array, or indented over several lines.
    JsonValues,
    Csv(Box<Columns>),
    LineProtocol,
    /// Documents end to end.
    Bson,
    /// Its library finds the records.
    Avro,
}

impl Format {
    /// Tells the format of a text from its start.
    pub(super) fn detect(
        head: &[u8],
        name: &str,
        options: &ImportOptions,
        has_readings: bool,
    ) -> Result<Self, String> {
        let text = head.trim_ascii_start();
        // In UTF-16 every other byte is a NUL.
        if text.iter().take(8).filter(|&&byte| byte == 0).count() == 4
            && !text.windows(2).take(7).any(|it| it == [0, 0])
        {
            return Err(
                "line 1 is not UTF-8; name the file's encoding, as in --encoding utf-16le".into()
            );
        }
        let is_array = text
            .strip_prefix(b"[")
            .is_some_and(|rest| matches!(rest.trim_ascii_start(), [] | [b'{' | b']', ..]));
        let is_named_json = [".json", ".jsonl", ".ndjson"].iter().any(|end| name.ends_with(end));
        // The first line may be the damaged one.
        let second = text.split(|&byte| byte == b'\n').nth(1).unwrap_or_default();
        let is_json =
            is_array || is_named_json || text.starts_with(b"{") || second.starts_with(b"{\"");
        let is_table = options.separator.is_some() || options.header_line.is_some();
        let format = match options.input_format {
            _ if text.is_empty() => InputFormat::Json,
            Some(named) => named,
            None if is_table => InputFormat::Csv,
            None if is_json => InputFormat::Json,
            None if line_protocol::looks_like(text) => InputFormat::LineProtocol,
            None => InputFormat::Csv,
        };
        Ok(match format {
            InputFormat::Json if is_array || is_indented(text) => Self::JsonValues,
            InputFormat::Json => Self::JsonLines,
            InputFormat::LineProtocol => Self::LineProtocol,
            InputFormat::Bson => Self::Bson,
            InputFormat::Avro => Self::Avro,
            InputFormat::Csv if options.unwind.is_some() => {
                return Err("it is a table, which has no arrays; leave out --unwind".into());
            }
            InputFormat::Csv => {
                Self::Csv(Columns::new(Header::find(head, options, has_readings)?).into())
            }
        })
    }

    pub(super) fn columns(&self) -> Option<&Columns> {
        if let Self::Csv(columns) = self { Some(columns) } else { None }
    }

    /// The length of the whole records that `text` starts with, when more text may follow.
    pub(super) fn whole_records(&self, text: &[u8]) -> usize {
        let mut end = 0;
        match self {
            Self::JsonValues => loop {
                let start = end + separators(&text[end..]);
                match json::extent(&text[start..]) {
                    Some(length) => end = start + length,
                    None => return end,
                }
            },
            Self::Bson => {
                while let Some(length) = bson_length(&text[end..]) {
                    end += length;
                }
                end
            }
            Self::Csv(columns) if memchr::memchr(b'"', text).is_some() => {
                let (separator, mut ranges) = (columns.header.separator, Vec::new());
                while let Some(record) = cells::split(&text[end..], separator, false, &mut ranges) {
                    end += record.len();
                }
                end
            }
            _ => memchr::memrchr(b'\n', text).map_or(0, |at| at + 1),
        }
    }

    /// Cuts a window from the middle of a file down to where its records probably are.
    pub(super) fn align<'t>(&self, window: &'t [u8]) -> &'t [u8] {
        let start = match self {
            Self::JsonValues => memchr::memchr(b'{', window),
            _ => memchr::memchr(b'\n', window).map(|at| at + 1),
        };
        let text = &window[start.unwrap_or(window.len())..];
        &text[..self.whole_records(text)]
    }

    /// Shows each record of JSON with its line, from 0.
    pub(super) fn each_object(&self, text: &[u8], mut visit: impl FnMut(u64, &[u8])) {
        let (mut rest, mut line) = (text, 0);
        loop {
            let gap = match self {
                Self::JsonValues => separators(rest),
                _ => rest.len() - rest.trim_ascii_start().len(),
            };
            line += line_ends(&rest[..gap]);
            rest = &rest[gap..];
            let length = match self {
                _ if rest.is_empty() => return,
                Self::JsonValues => json::extent(rest),
                _ => memchr::memchr(b'\n', rest),
            };
            let (object, after) = rest.split_at(length.unwrap_or(rest.len()));
            between_nuls(object).for_each(|object| visit(line, object));
            (rest, line) = (after, line + line_ends(object));
        }
    }

    /// Adds whole records that say all there is to know of them, numbering their lines from 0.
    /// Returns how many line ends they hold. Each BSON document counts as a line.
    pub(super) fn decode(
        &self,
        text: &[u8],
        decoder: &mut Decoder,
        mut envelope: Envelope<'_>,
    ) -> u64 {
        let mut start = 0;
        match self {
            Self::Csv(_) | Self::Avro => {}
            Self::Bson => {
                while start < text.len() {
                    let end = bson_length(&text[start..]).map_or(text.len(), |it| start + it);
                    decoder.read(&text[start..end], &envelope, MessageReader::bson);
                    (start, envelope.origin) = (end, envelope.origin + 1);
                }
            }
            Self::LineProtocol => {
                while start < text.len() {
                    let line = &text[start..start + line_length(&text[start..])];
                    between_nuls(line).for_each(|line| {
                        decoder.read(line, &envelope, MessageReader::line_protocol)
                    });
                    (start, envelope.origin) =
                        (start + line.len(), envelope.origin + line_ends(line));
                }
            }
            Self::JsonLines => {
                loop {
                    let (length, lines) = decoder.typed_lines(&text[start..]);
                    (start, envelope.origin) = (start + length, envelope.origin + lines);
                    let Some(length) = memchr::memchr(b'\n', &text[start..]) else { break };
                    let end = start + length;
                    let line = text[start..end].trim_ascii_end();
                    between_nuls(line)
                        .for_each(|line| decoder.read(line, &envelope, MessageReader::json));
                    (start, envelope.origin) = (end + 1, envelope.origin + 1);
                }
                between_nuls(&text[start..])
                    .for_each(|line| decoder.read(line, &envelope, MessageReader::json));
            }
            Self::JsonValues => {
                let mut counted = 0;
                loop {
                    start += separators(&text[start..]);
                    envelope.origin += line_ends(&text[counted..start]);
                    counted = start;
                    if start == text.len() {
                        break;
                    }
                    start += decoder.element(&text[start..], &envelope);
                }
            }
        }
        envelope.origin
    }
}

/// A line without the runs of NUL bytes that a power cut leaves, after which a logger starts anew.
fn between_nuls(mut line: &[u8]) -> impl Iterator<Item = &[u8]> {
    std::iter::from_fn(move || {
        line = &line[line.iter().position(|&byte| byte != 0)?..];
        let piece;
        (piece, line) = line.split_at(memchr::memchr(0, line).unwrap_or(line.len()));
        Some(piece)
    })
}

pub(super) fn line_ends(text: &[u8]) -> u64 {
    memchr::memchr_iter(b'\n', text).count() as u64
}

/// The length of a line of line protocol, whose strings may hold line ends.
fn line_length(text: &[u8]) -> usize {
    let first = memchr::memchr(b'\n', text).map_or(text.len(), |at| at + 1);
    if !text[..first].contains(&b'"') {
        return first;
    }
    let window = &text[..text.len().min(first + line_protocol::MAX_QUOTED)];
    let (mut is_quoted, mut is_escaped, mut last) = (false, false, b' ');
    let end = window.iter().position(|&byte| {
        is_quoted ^= byte == b'"' && !is_escaped && (is_quoted || last == b'=');
        (is_escaped, last) = (byte == b'\\' && !is_escaped, byte);
        byte == b'\n' && !is_quoted
    });
    end.map_or(first, |at| at + 1)
}

/// Where a JSON object has its time, and that time's text or digits.
pub(super) fn time_in<'t>(object: &'t [u8], field: &str) -> Option<(Range<usize>, Cow<'t, [u8]>)> {
    let value = json::text_at(object, field)?;
    let start = value.as_ptr().addr() - object.as_ptr().addr();
    let time = match value {
        [b'"', ..] => json::parser(value).next_str().ok()?.as_bytes().to_vec().into(),
        _ => value.into(),
    };
    Some((start..start + value.len(), time))
}

/// Whether the start of a slow pipe is enough to go by. A table needs a row of data, a line of
/// JSON shows it, and so does the start of an array, which may have no line end.
pub(super) fn is_enough_to_detect(head: &[u8]) -> bool {
    let text = head.trim_ascii_start();
    let Some(end) = memchr::memrchr(b'\n', text) else { return text.starts_with(b"[{") };
    let last = memchr::memrchr(b'\n', &text[..end]).map(|start| &text[start + 1..end]);
    matches!(text, [b'{' | b'[', ..])
        || last.is_some_and(|line| line.iter().any(u8::is_ascii_digit) && !cells::is_comment(line))
        || line_protocol::looks_like(&text[..end])
}

/// Whether the last stretch of an array stops between two items. One that stops inside an item
/// is rejected as that item.
pub(super) fn is_cut_between_items(text: &[u8]) -> bool {
    let tail = &text[Format::JsonValues.whole_records(text)..];
    separators(tail) == tail.len() && !tail.trim_ascii_end().ends_with(b"]")
}

/// The length of what lies between the objects of [`Format::JsonValues`].
fn separators(text: &[u8]) -> usize {
    text.iter().take_while(|byte| byte.is_ascii_whitespace() || b"[],".contains(byte)).count()
}

/// Whether the first object goes on past its line, or the next follows on the same one.
fn is_indented(text: &[u8]) -> bool {
    match json::first_value(text, 0) {
        _ if !text.starts_with(b"{") => false,
        Ok((_, length)) => {
            text[..length].contains(&b'\n') || matches!(text.get(length), Some(b'{' | b','))
        }
        Err(_) => text.starts_with(b"{\n") || text.starts_with(b"{\r\n"),
    }
}
