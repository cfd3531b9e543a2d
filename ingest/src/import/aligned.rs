//! Tables whose cells are set apart by spaces, and often aligned with them.

use std::ops::Range;

use crate::dates;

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
            Self::WideOrAfterDate => {
                let ends_time =
                    dates::starts_with_clock(text) && dates::is_date(&line[cell.start..word.end]);
                !ends_time && Self::Wide.joins(line, cell, word)
            }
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
pub(super) struct Alignment {
    columns: Vec<Range<usize>>,
    /// Where the names stand, if most rows have each cell under its name.
    names: Vec<Range<usize>>,
}

/// A line, and where its cells are in it.
pub(super) type Line<'t> = (&'t [u8], &'t [Range<usize>]);

impl Alignment {
    /// From the header and the rows that have a cell for each column.
    pub(super) fn new(header: Option<Line<'_>>, rows: &[Line<'_>]) -> Self {
        let mut alignment = Self::default();
        if let Some((line, cells)) = header {
            alignment.add(line, cells);
            let is_under_names = |(line, cells): &&Line<'_>| {
                let mut pairs = cells.iter().zip(&alignment.columns);
                pairs.all(|(cell, name)| overlap(&in_characters(line, cell), name))
            };
            if 2 * rows.iter().filter(is_under_names).count() >= rows.len() {
                alignment.names = alignment.columns.clone();
            }
        }
        for (line, cells) in rows {
            if !alignment.hides_blank(line, cells) {
                alignment.add(line, cells);
            }
        }
        alignment
    }

    /// Whether a row has enough cells only because text such as `LOW BAT` was split, while the
    /// place under a name is blank.
    fn hides_blank(&self, line: &[u8], cells: &[Range<usize>]) -> bool {
        let may_be_split = |pair: &[Range<usize>]| {
            pair[0].end + 1 == pair[1].start
                && pair.iter().any(|cell| line[cell.start].is_ascii_alphabetic())
        };
        if cells.len() != self.names.len() || !cells.windows(2).any(may_be_split) {
            return false;
        }
        let spans: Vec<_> = cells.iter().map(|cell| in_characters(line, cell)).collect();
        let astray = spans.iter().zip(&self.names).position(|(span, name)| !overlap(span, name));
        astray.is_some_and(|at| {
            !spans.iter().any(|span| overlap(span, &self.names[at]))
                && self.names.iter().any(|name| overlap(&spans[at], name))
        })
    }

    /// Widens the columns to hold a line that has a cell for each.
    fn add(&mut self, line: &[u8], cells: &[Range<usize>]) {
        for (column, cell) in cells.iter().enumerate() {
            let cell = in_characters(line, cell);
            match self.columns.get_mut(column) {
                Some(span) => *span = span.start.min(cell.start)..span.end.max(cell.end),
                None => self.columns.push(cell),
            }
        }
    }

    /// Puts empty cells into a short row where it has blanks. `None` if that is in doubt.
    pub(super) fn fill(&self, line: &[u8], cells: &mut Vec<Range<usize>>) -> Option<()> {
        let is_padded = line.trim_ascii_end().windows(2).any(|pair| pair == b"  ");
        if cells.len() >= self.columns.len() || !is_padded {
            return (!self.hides_blank(line, cells)).then_some(());
        }
        let mut placed = Vec::with_capacity(self.columns.len());
        for cell in cells.iter() {
            let span = in_characters(line, cell);
            let overlaps = |&at: &usize| overlap(&self.columns[at], &span);
            let mut columns = (placed.len()..self.columns.len()).filter(overlaps);
            let (Some(column), None) = (columns.next(), columns.next()) else { return None };
            placed.resize(column, 0..0);
            placed.push(cell.clone());
        }
        *cells = placed;
        Some(())
    }
}

fn overlap(one: &Range<usize>, other: &Range<usize>) -> bool {
    one.start < other.end && other.start < one.end
}

fn in_characters(line: &[u8], cell: &Range<usize>) -> Range<usize> {
    let count = |end: usize| String::from_utf8_lossy(&line[..end]).chars().count();
    count(cell.start)..count(cell.end)
}
