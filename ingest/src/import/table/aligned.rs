//! Places the cells of a short row in their columns, in a table that is aligned with spaces.

use std::ops::Range;

/// Where each column stands in a line, in characters. It tells which cell a short row left blank.
#[derive(Default)]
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
