//! A file's format: telling it, finding where its records end, and decoding a run of them.

use super::csv::{self, Header};
use crate::decode::{Decoder, Envelope};
use crate::json;

#[derive(Clone, Debug)]
pub(super) enum Format {
    /// A message on each line.
    JsonLines,
    /// Objects that line ends do not delimit: in an array, or indented over several lines.
    JsonValues,
    Csv(Header),
}

impl Format {
    /// Tells the format from the start of a file, and how many bytes its header takes.
    pub(super) fn detect(head: &[u8], name: &str) -> Result<(Self, usize), String> {
        let text = head.trim_ascii_start();
        let mut lines = text.split(|&byte| byte == b'\n');
        let is_named_json = [".json", ".jsonl", ".ndjson"].iter().any(|end| name.ends_with(end));
        let format = match text {
            [0x1f, 0x8b, ..] => return Err("it is compressed; pipe it through `gzip -dc`".into()),
            [0x28, 0xb5, 0x2f, 0xfd, ..] => {
                return Err("it is compressed; pipe it through `zstd -dc`".into());
            }
            [0xff, 0xfe, ..] | [0xfe, 0xff, ..] => {
                return Err("it is UTF-16; save it as UTF-8".into());
            }
            [b'[', rest @ ..] if matches!(rest.trim_ascii_start(), [] | [b'{' | b']', ..]) => {
                Self::JsonValues
            }
            [b'{', ..] if is_indented(text) => Self::JsonValues,
            [] | [b'{', ..] => Self::JsonLines,
            // The first line may be the damaged one.
            _ if is_named_json || lines.nth(1).is_some_and(|line| line.starts_with(b"{\"")) => {
                Self::JsonLines
            }
            _ if has_bare_returns(text) => {
                return Err("its lines end in a carriage return alone; save it with LF or CRLF \
                            line ends, or pipe it through `tr '\\r' '\\n'`"
                    .into());
            }
            _ => {
                let (header, length) = Header::parse(text)?;
                return Ok((Self::Csv(header), head.len() - text.len() + length));
            }
        };
        Ok((format, 0))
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
            Self::Csv(_) if memchr::memchr(b'"', text).is_some() => {
                let mut cells = Vec::new();
                while let Some(record) = csv::split(&text[end..], false, &mut cells) {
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

    /// Adds whole records, numbering their lines from 0. Returns how many line ends they hold.
    pub(super) fn decode(&self, text: &[u8], decoder: &mut Decoder, key: Option<&[u8]>) -> u64 {
        let mut envelope = Envelope { origin: 0, key, ..Envelope::default() };
        let mut start = 0;
        match self {
            Self::Csv(header) => return header.decode(text, decoder, key),
            Self::JsonLines => {
                for end in memchr::memchr_iter(b'\n', text) {
                    decoder.json_in(text[start..end].trim_ascii_end(), &envelope);
                    (start, envelope.origin) = (end + 1, envelope.origin + 1);
                }
                decoder.json_in(&text[start..], &envelope);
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

pub(super) fn line_ends(text: &[u8]) -> u64 {
    memchr::memchr_iter(b'\n', text).count() as u64
}

/// Whether a CSV header ends in a carriage return alone. One in a quoted cell is part of a name.
fn has_bare_returns(text: &[u8]) -> bool {
    let (mut is_quoted, mut last) = (false, b',');
    let end = text.iter().position(|&byte| {
        is_quoted ^= byte == b'"' && (is_quoted || matches!(last, b',' | b'"'));
        last = byte;
        !is_quoted && matches!(byte, b'\r' | b'\n')
    });
    let rest = &text[end.unwrap_or(text.len())..];
    rest.iter().take_while(|&&byte| byte != b'\n').any(|byte| !byte.is_ascii_whitespace())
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
        Ok((_, length)) => {
            text[..length].contains(&b'\n') || matches!(text.get(length), Some(b'{' | b','))
        }
        Err(_) => text.starts_with(b"{\n") || text.starts_with(b"{\r\n"),
    }
}
