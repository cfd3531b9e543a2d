//! A file's format: telling it, finding where its records end, and decoding a run of them.

use bytes::Buf;

use super::input::{Text, check_encoding, line_ends, uncompressed};
use super::table::{self, Header, Table};
use super::{ImportOptions, InputFormat};
use crate::decode::{Decoder, Envelope, MessageReader, bson_length, json, line_protocol};

/// Why a file cannot be imported, before its name is added: an `io::Error`, or a message.
pub(super) type Refusal = Box<dyn std::error::Error>;

#[derive(Default)]
pub(super) enum Format {
    /// A message on each line.
    #[default]
    JsonLines,
    /// Objects that line ends do not delimit: in an array, or indented over several lines.
    JsonValues,
    Csv(Box<Table>),
    LineProtocol,
    /// Documents end to end.
    Bson,
    /// Its library finds the records.
    Avro,
    /// Its library finds the rows.
    Parquet,
}

impl Format {
    /// Tells the format of a text from its start, and reads past any header.
    pub(super) fn detect(
        input: &mut Text,
        name: &str,
        options: &ImportOptions,
        has_readings: bool,
    ) -> Result<Self, Refusal> {
        let encoding = input.encoding;
        let head = input.read_head(is_enough_to_detect)?;
        // The head may end inside a character.
        check_encoding(encoding, &head[..whole_lines(head)], 1)?;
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
        let name = uncompressed(name);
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
            InputFormat::Parquet => Self::Parquet,
            InputFormat::Csv if options.unwind.is_some() => {
                return Err("it is a table, which has no arrays; leave out --unwind".into());
            }
            InputFormat::Csv => {
                let table = Table::new(Header::find(head, options, has_readings)?, options.decimal);
                input.unread.advance(table.columns.header.length);
                Self::Csv(table.into())
            }
        })
    }

    pub(super) fn table(&self) -> Option<&Table> {
        if let Self::Csv(table) = self { Some(table) } else { None }
    }

    /// Whether its times are text, which an import can rewrite before it is decoded.
    pub(super) fn has_text_times(&self) -> bool {
        matches!(self, Self::Csv(_) | Self::JsonLines | Self::JsonValues)
    }

    /// The length of the whole records that `text` starts with, when more text may follow.
    pub(super) fn whole_records(&self, text: &[u8]) -> usize {
        let mut ranges = Vec::new();
        let mut first_record = |text: &[u8]| match self {
            Self::Bson => bson_length(text),
            Self::Csv(table) => table.record_length(text, &mut ranges),
            _ => {
                let gap = separators(text);
                json::extent(&text[gap..]).map(|length| gap + length)
            }
        };
        match self {
            Self::JsonValues | Self::Bson => {}
            Self::Csv(_) if memchr::memchr(b'"', text).is_some() => {}
            _ => return whole_lines(text),
        }
        let mut end = 0;
        while let Some(length) = first_record(&text[end..]) {
            end += length;
        }
        end
    }

    /// The line of the first record, below any header.
    pub(super) fn first_line(&self) -> u64 {
        1 + self.table().map_or(0, |table| table.columns.header.line_count)
    }

    /// Cuts a window from the middle of a file down to where its records probably are.
    pub(super) fn align<'t>(&self, window: &'t [u8]) -> &'t [u8] {
        let text = match self {
            Self::JsonValues => &window[memchr::memchr(b'{', window).unwrap_or(window.len())..],
            _ => &window[line_length(window)..],
        };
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

    /// Adds whole records of JSON, BSON or line protocol, numbering their lines from 0. Returns
    /// how many line ends they hold. Each BSON document counts as a line.
    pub(super) fn decode(
        &self,
        mut text: &[u8],
        decoder: &mut Decoder,
        mut envelope: Envelope<'_>,
    ) -> u64 {
        while !text.is_empty() {
            if let Self::JsonLines = self {
                let (length, lines) = decoder.typed_lines(text);
                text = &text[length..];
                envelope.origin += lines;
            }
            let length = self.decode_first(text, decoder, &envelope);
            envelope.origin += if let Self::Bson = self { 1 } else { line_ends(&text[..length]) };
            text = &text[length..];
        }
        envelope.origin
    }

    /// Adds the record that `text` starts with, and returns its length.
    #[inline]
    fn decode_first(&self, text: &[u8], decoder: &mut Decoder, envelope: &Envelope<'_>) -> usize {
        match self {
            Self::Bson => {
                let length = bson_length(text).unwrap_or(text.len());
                decoder.read(&text[..length], envelope, MessageReader::bson);
                length
            }
            Self::JsonValues => {
                let length =
                    if separators(text) == 0 { decoder.element(text, envelope) } else { 0 };
                length + separators(&text[length..])
            }
            Self::LineProtocol => {
                let line = &text[..line_protocol_length(text)];
                between_nuls(line)
                    .for_each(|it| decoder.read(it, envelope, MessageReader::line_protocol));
                line.len()
            }
            _ => {
                let line = &text[..line_length(text)];
                between_nuls(line.trim_ascii_end())
                    .for_each(|it| decoder.read(it, envelope, MessageReader::json));
                line.len()
            }
        }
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

fn whole_lines(text: &[u8]) -> usize {
    memchr::memrchr(b'\n', text).map_or(0, |at| at + 1)
}

/// The length of the first line, with its end.
fn line_length(text: &[u8]) -> usize {
    memchr::memchr(b'\n', text).map_or(text.len(), |at| at + 1)
}

/// The same for line protocol, whose strings may hold line ends.
fn line_protocol_length(text: &[u8]) -> usize {
    let first = line_length(text);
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

/// Whether the start of a slow pipe is enough to go by. A table needs a row of data, a line of
/// JSON shows it, and so does the start of an array, which may have no line end.
pub(super) fn is_enough_to_detect(head: &[u8]) -> bool {
    let text = head.trim_ascii_start();
    let Some(end) = memchr::memrchr(b'\n', text) else { return text.starts_with(b"[{") };
    let last = memchr::memrchr(b'\n', &text[..end]).map(|start| &text[start + 1..end]);
    matches!(text, [b'{' | b'[', ..])
        || last.is_some_and(|line| line.iter().any(u8::is_ascii_digit) && !table::is_comment(line))
        || line_protocol::looks_like(&text[..end])
}

/// Whether the last part of an array stops between two items. One that stops inside an item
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
