//! Tables whose cells are set apart by spaces, and often aligned with them.

use std::ops::Range;

use crate::dates;

/// Which spaces end a cell.
#[derive(Clone, Copy, Debug, PartialEq)]
pub(super) enum Gap {
    /// Two or more, so that names and text may hold single ones.
    Wide,
    /// Any, except those between a date and its time of day.
    OutsideTimes,
    Any,
}

impl Gap {
    /// The earlier keeps more together, and wins a tie.
    pub(super) const ALL: [Self; 3] = [Self::Wide, Self::OutsideTimes, Self::Any];

    /// Finds the cells of one line, from `start` on.
    pub(super) fn split(self, line: &[u8], mut start: usize, cells: &mut Vec<Range<usize>>) {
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
                _ => super::cells::push(cells, start..end),
            }
            start = end;
        }
    }

    fn joins(self, line: &[u8], cell: &Range<usize>, word: Range<usize>) -> bool {
        let is_near = line[cell.end..word.start] == *b" ";
        let text = &line[word.clone()];
        match self {
            Self::Wide => is_near && line[cell.start] != b'"' && text[0] != b'"',
            Self::OutsideTimes => {
                let is_clock_part = text.contains(&b':') || text[0].is_ascii_alphabetic();
                is_near && is_clock_part && dates::is_date(&line[cell.start..word.end])
            }
            Self::Any => dates::is_half(text) && line[cell.clone()].contains(&b':'),
        }
    }
}

fn word_length(text: &[u8]) -> usize {
    let quoted = text.strip_prefix(b"\"").and_then(|rest| memchr::memchr(b'"', rest));
    let quoted = quoted.map_or(0, |inside| inside + 2);
    quoted + text[quoted..].iter().take_while(|byte| !byte.is_ascii_whitespace()).count()
}

/// Where each column stands in a line, in characters. It tells which cell a short row left blank.
#[derive(Clone, Debug, Default)]
pub(super) struct Alignment(Vec<Range<usize>>);

impl Alignment {
    /// Widens the columns to hold a line that has a cell for each.
    pub(super) fn add(&mut self, line: &[u8], cells: &[Range<usize>]) {
        for (column, cell) in cells.iter().enumerate() {
            let cell = in_characters(line, cell);
            match self.0.get_mut(column) {
                Some(span) => *span = span.start.min(cell.start)..span.end.max(cell.end),
                None => self.0.push(cell),
            }
        }
    }

    /// Puts empty cells into a short row where it has blanks. `None` if that is in doubt.
    pub(super) fn fill(&self, line: &[u8], cells: &mut Vec<Range<usize>>) -> Option<()> {
        let is_padded = line.trim_ascii_end().windows(2).any(|pair| pair == b"  ");
        if cells.len() >= self.0.len() || !is_padded {
            return Some(());
        }
        let mut placed = Vec::with_capacity(self.0.len());
        for cell in cells.iter() {
            let span = in_characters(line, cell);
            let overlaps = |&at: &usize| self.0[at].start < span.end && span.start < self.0[at].end;
            let mut columns = (placed.len()..self.0.len()).filter(overlaps);
            let (Some(column), None) = (columns.next(), columns.next()) else { return None };
            placed.resize(column, 0..0);
            placed.push(cell.clone());
        }
        *cells = placed;
        Some(())
    }
}

fn in_characters(line: &[u8], cell: &Range<usize>) -> Range<usize> {
    let count = |end: usize| String::from_utf8_lossy(&line[..end]).chars().count();
    count(cell.start)..count(cell.end)
}
