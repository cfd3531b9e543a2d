//! Splits a table's text into records and cells.
//!
//! This is done here rather than by a library so that a quote left open costs one line: a reader
//! that cannot go back takes every line up to the next quote into one cell.

use std::ops::Range;

use crate::dates;

/// A quote that stays open for longer was never meant to span lines.
const MAX_QUOTED: usize = 1 << 20;

/// What stands between cells.
#[derive(Clone, Copy, Debug, PartialEq)]
pub(super) enum Separator {
    Mark(u8),
    Spaces(Gap),
}

impl Separator {
    pub(super) const COMMA: Self = Self::Mark(b',');
}

/// Which spaces end a cell.
#[derive(Clone, Copy, Debug, PartialEq)]
pub(super) enum Gap {
    /// Two or more, so that names and text may hold single ones.
    Wide,
    /// The same, and the single one between a date and its time of day.
    WideOrAfterDate,
    /// Any, except those between a date and its time of day.
    OutsideTimes,
    Any,
}

impl Gap {
    /// The earlier keeps more together, and wins a tie.
    pub(super) const ALL: [Self; 4] =
        [Self::Wide, Self::WideOrAfterDate, Self::OutsideTimes, Self::Any];

    /// Finds the cells of one line, from `start` on.
    fn split(self, line: &[u8], mut start: usize, cells: &mut Vec<Range<usize>>) {
        // The mark before a commented header is not a column.
        start += usize::from(line[start..].starts_with(b"# "));
        loop {
            start = line.len() - line[start..].trim_ascii_start().len();
            if start == line.len() {
                return;
            }
            let end = start + word_length(&line[start..]);
            match cells.last_mut() {
                Some(last) if self.joins(line, last, start..end) => last.end = end,
                _ => push(cells, start..end),
            }
            start = end;
        }
    }

    fn joins(self, line: &[u8], cell: &Range<usize>, word: Range<usize>) -> bool {
        let is_near = line[cell.end..word.start] == *b" ";
        let text = &line[word.clone()];
        match self {
            Self::Wide => is_near && line[cell.start] != b'"' && text[0] != b'"',
            Self::WideOrAfterDate => {
                let ends_time =
                    dates::starts_with_clock(text) && dates::is_date(&line[cell.start..word.end]);
                !ends_time && Self::Wide.joins(line, cell, word)
            }
            Self::OutsideTimes => {
                let is_clock_part = text.contains(&b':') || text[0].is_ascii_alphabetic();
                is_near && is_clock_part && dates::is_date(&line[cell.start..word.end])
            }
            Self::Any => dates::is_am_pm(text) && line[cell.clone()].contains(&b':'),
        }
    }
}

fn word_length(text: &[u8]) -> usize {
    let quoted = text.strip_prefix(b"\"").and_then(|rest| memchr::memchr(b'"', rest));
    let quoted = quoted.map_or(0, |inside| inside + 2);
    quoted + text[quoted..].iter().take_while(|byte| !byte.is_ascii_whitespace()).count()
}

/// The state of a record.
#[derive(Clone, Copy, Debug, PartialEq)]
pub(super) enum Record {
    Whole,
    /// A line with a stray quote.
    Broken,
    /// The start of a line, up to the end of the NUL bytes that a power cut left in it.
    Interrupted,
}

/// Finds the cells, quotes included, of the record that `text` starts with. Returns its state and
/// its length with its line end, or `None` if it needs more text, which `is_all` rules out.
pub(super) fn split(
    text: &[u8],
    separator: Separator,
    is_all: bool,
    cells: &mut Vec<Range<usize>>,
) -> Option<(Record, usize)> {
    let end_of_text = is_all.then_some(text.len());
    let line = || memchr::memchr(b'\n', text).map(|at| at + 1).or(end_of_text);
    let broken = || Some((Record::Broken, line()?));
    let blanks = |at: usize| text[at..].iter().take_while(|b| matches!(b, b' ' | b'\r')).count();
    let nuls = |at: usize| text[at..].iter().take_while(|byte| **byte == 0).count();
    cells.clear();
    let mut start = nuls(0);
    let separator = match separator {
        Separator::Mark(mark) => mark,
        Separator::Spaces(gap) => {
            let length = line()?;
            if let Some(at) = memchr::memchr(0, &text[start..length]) {
                return Some((Record::Interrupted, start + at + nuls(start + at)));
            }
            gap.split(&text[..length], start, cells);
            return Some((Record::Whole, length));
        }
    };
    loop {
        let mut end = start + blanks(start);
        if text.get(end) == Some(&b'"') {
            let limit = text.len().min(end + MAX_QUOTED);
            while text.get(end) == Some(&b'"') {
                match text.get(end + 1..limit).and_then(|rest| memchr::memchr(b'"', rest)) {
                    Some(inside) => end += inside + 2,
                    None if is_all || limit < text.len() => return broken(),
                    None => return None,
                }
            }
            end += blanks(end);
        } else {
            let is_text = |byte: &&u8| **byte != separator && !matches!(byte, b'\n' | 0);
            end += text[end..].iter().take_while(is_text).count();
        }
        push(cells, start..end);
        if text.get(end) == Some(&0) {
            // NUL bytes that end a cell only pad it.
            end += nuls(end);
            match text.get(end) {
                None => return Some((Record::Interrupted, end_of_text?)),
                Some(b'\r') => end += 1,
                Some(&next) if next == separator || next == b'\n' => {}
                Some(_) => return Some((Record::Interrupted, end)),
            }
        }
        match text.get(end) {
            Some(&byte) if byte == separator => start = end + 1,
            Some(b'\n') => return Some((Record::Whole, end + 1)),
            Some(_) => return broken(),
            None => return Some((Record::Whole, end_of_text?)),
        }
    }
}

/// Beyond far more cells than a reading may have, the last takes the rest of the record.
#[inline]
fn push(cells: &mut Vec<Range<usize>>, cell: Range<usize>) {
    const MAX_CELLS: usize = 10 * sonde_model::MAX_FIELDS;
    match cells.get_mut(MAX_CELLS - 1) {
        Some(last) => last.end = cell.end,
        None => cells.push(cell),
    }
}

/// A cell's text, without its quotes or the blanks around it.
#[inline]
pub(super) fn unquote<'t>(cell: &'t [u8], scratch: &'t mut Vec<u8>) -> &'t [u8] {
    let cell = cell.trim_ascii();
    let [b'"', inside @ .., b'"'] = cell else { return cell };
    scratch.clear();
    let mut is_escape = false;
    scratch.extend(inside.iter().filter(|&&byte| {
        is_escape = byte == b'"' && !is_escape;
        !is_escape
    }));
    scratch
}

#[inline]
pub(super) fn is_missing(cell: &[u8]) -> bool {
    let markers = ["", "na", "n/a", "#n/a", "nan", "-nan", "null"];
    cell.len() <= 4 && markers.iter().any(|marker| cell.eq_ignore_ascii_case(marker.as_bytes()))
}

/// `# Exported on Monday`, but not `#,Date,Value`, whose first column numbers the rows.
pub(crate) fn is_comment(record: &[u8]) -> bool {
    match record {
        [b'#', b' ', next, ..] => !b",;|\t".contains(next),
        [b'#', next, ..] => next.is_ascii_alphabetic() || b"#\r\n".contains(next),
        _ => false,
    }
}
