//! The first rows of a file, and the separator that splits them best.

use std::ops::Range;

use super::aligned::Line;
use super::cells::{self, Gap, Record, Separator};
use super::numbers;
use crate::{dates, names};

/// The earlier wins a tie, since commas are also found in names and numbers.
pub(super) const SEPARATORS: [u8; 4] = [b'\t', b';', b'|', b','];
/// How many rows are looked at, and as many comments besides.
const SAMPLE_ROWS: usize = 400;

/// What a cell looks like.
#[derive(Clone, Copy, Debug, PartialEq)]
pub(super) enum Kind {
    Missing,
    Number,
    /// A date or a time of day.
    Time,
    Word,
}

impl Kind {
    fn of(cell: &str) -> Self {
        match cell.as_bytes() {
            bytes if cells::is_missing(bytes) => Self::Missing,
            _ if !cell.contains(char::is_numeric) => Self::Word,
            _ if numbers::is_number(cell) => Self::Number,
            bytes if dates::is_date(bytes) || dates::is_clock(bytes) => Self::Time,
            _ => Self::Word,
        }
    }

    pub(super) fn is_data(self) -> bool {
        matches!(self, Self::Number | Self::Time)
    }
}

/// A record that is not blank. One with a stray quote has no cells.
pub(super) struct Row<'t> {
    pub text: &'t [u8],
    /// Where it starts in the file.
    pub start: usize,
    ranges: Vec<Range<usize>>,
    pub cells: Vec<String>,
    pub kinds: Vec<Kind>,
}

impl Row<'_> {
    pub(super) fn line(&self) -> Line<'_> {
        (self.text, &self.ranges)
    }

    pub(super) fn count(&self, test: impl Fn(Kind) -> bool) -> usize {
        self.kinds.iter().filter(|&&kind| test(kind)).count()
    }

    /// How many cells it has, without the blank ones at its end.
    pub(super) fn extent(&self) -> usize {
        self.cells.iter().rposition(|cell| !cell.is_empty()).map_or(0, |last| last + 1)
    }

    /// Whether it has no number and no time.
    pub(super) fn has_no_data(&self) -> bool {
        self.count(Kind::is_data) == 0
    }

    pub(super) fn is_comment(&self) -> bool {
        cells::is_comment(self.text)
    }

    pub(super) fn names_time(&self) -> bool {
        self.cells.iter().any(|cell| names::hints_at_time(cell))
    }

    pub(super) fn has_epoch_time(&self) -> bool {
        let start = crate::time::LIKELY_SECONDS.start as f64;
        self.cells.iter().any(|cell| cell.parse::<f64>().is_ok_and(|number| number >= start))
    }

    /// Whether it starts with a quoted row number, as R writes.
    fn is_numbered(&self) -> bool {
        matches!(self.text, [b'"', b'1'..=b'9', ..])
            && self.cells.first().is_some_and(|cell| cell.len() < 8 && cell.parse::<u32>().is_ok())
    }
}

/// Splits the records from `start` on.
pub(super) fn rows(head: &[u8], mut start: usize, separator: Separator) -> Vec<Row<'_>> {
    let mut rows = Vec::new();
    let (mut ranges, mut scratch) = (Vec::new(), Vec::new());
    let mut comments = 0;
    while start < head.len()
        && rows.len() < SAMPLE_ROWS + comments.min(SAMPLE_ROWS)
        && let Some((record, length)) = cells::split(&head[start..], separator, true, &mut ranges)
    {
        let text = &head[start..start + length];
        let is_broken = record != Record::Whole;
        let cells = ranges.iter().filter(|_| !is_broken).cloned().map(|cell| {
            String::from_utf8_lossy(cells::unquote(&text[cell], &mut scratch)).trim().to_owned()
        });
        let cells: Vec<_> = cells.collect();
        let kinds = cells.iter().map(|it| Kind::of(it)).collect();
        let row = Row { text, start, ranges: ranges.clone(), cells, kinds };
        comments += usize::from(row.is_comment());
        if is_broken || row.extent() > 0 {
            rows.push(row);
        }
        start += length;
    }
    rows
}

/// The shape of the data, going by rows that lie well below any title.
pub(super) struct Body<'r> {
    pub all: &'r [Row<'r>],
    /// The later half of the rows that hold data.
    rows: Vec<&'r Row<'r>>,
    /// For each column, what most of its cells are, if that is numbers or times.
    pub kinds: Vec<Option<Kind>>,
    /// A middling row's cells, with and without the blank ones at its end.
    pub width: usize,
    extent: usize,
}

fn median(mut values: Vec<usize>) -> usize {
    values.sort_unstable();
    values.get(values.len().saturating_sub(1) / 2).copied().unwrap_or(0)
}

impl<'r> Body<'r> {
    pub(super) fn new(all: &'r [Row<'r>]) -> Self {
        let mut rows: Vec<_> = all.iter().filter(|row| !row.is_comment()).collect();
        if rows.iter().any(|row| !row.has_no_data()) {
            rows.retain(|row| !row.has_no_data());
        }
        rows.drain(..rows.len() / 2);
        let width = median(rows.iter().map(|row| row.cells.len()).collect());
        let extent = median(rows.iter().map(|row| row.extent()).collect());
        let kind = |column: usize| {
            let count =
                |kind| rows.iter().filter(|row| row.kinds.get(column) == Some(&kind)).count();
            let (numbers, times) = (count(Kind::Number), count(Kind::Time));
            let kind = if times >= numbers { Kind::Time } else { Kind::Number };
            (numbers + times >= count(Kind::Word).max(1)).then_some(kind)
        };
        Self { all, kinds: (0..width).map(kind).collect(), rows, width, extent }
    }

    /// How many of a row's cells are what their column holds, and how many are words instead.
    fn agreement(&self, row: &Row<'_>) -> (usize, usize) {
        let pairs = || self.kinds.iter().zip(&row.kinds).filter_map(|(a, b)| Some(((*a)?, *b)));
        let words = pairs().filter(|pair| pair.1 == Kind::Word).count();
        (pairs().filter(|(usual, found)| usual == found).count(), words)
    }

    /// The first row that is surely data.
    fn start(&self) -> Option<usize> {
        let usual = median(self.rows.iter().map(|row| self.agreement(row).0).collect()).max(1);
        let sure = self.all.iter().position(|row| {
            let (agreeing, words) = self.agreement(row);
            !row.is_comment() && row.cells.len() >= self.extent && words == 0 && agreeing >= usual
        })?;
        // Whatever else it lacks, a row with a time in its place is no header.
        let is_timed = |row: &&Row<'_>| {
            let mut pairs = self.kinds.iter().zip(&row.kinds);
            !row.is_comment() && pairs.any(|pair| pair == (&Some(Kind::Time), &Kind::Time))
        };
        Some(sure - self.all[..sure].iter().rev().take_while(is_timed).count())
    }

    /// How many rows are above the data, if none of them could name its columns.
    pub(super) fn only_titles(&self) -> Option<usize> {
        let is_title = |row: &Row<'_>| {
            let is_narrow = row.cells.len() < self.extent || row.extent() == 1 && self.extent > 1;
            is_narrow
                && row.kinds.first() == Some(&Kind::Word)
                && !row.cells.iter().any(|cell| names::is_identity_name(cell))
        };
        self.start().filter(|&start| start > 0 && self.all[..start].iter().all(is_title))
    }

    /// The row of names, if the rows below it start with a row name, which is not a column. R
    /// leaves that cell out of the header, or writes `""`.
    pub(super) fn header_of_named_rows(&self) -> Option<usize> {
        let at = self.start()?.checked_sub(1)?;
        let header = &self.all[at];
        let are_numbered = self.rows.iter().all(|row| row.is_numbered());
        let is_time = |column: usize| self.kinds.get(column) == Some(&Some(Kind::Time));
        let time = header.cells.iter().position(|cell| names::hints_at_time(cell));
        let is_shifted = time.is_some_and(|column| !is_time(column) && is_time(column + 1));
        let has_row_names = match self.width.checked_sub(header.cells.len())? {
            0 => header.text.starts_with(b"\"\"") && header.cells[0].is_empty() && are_numbered,
            1 => is_shifted || are_numbered && self.extent == self.width,
            _ => false,
        };
        let is_names = header.kinds.iter().skip(1).all(|&kind| kind == Kind::Word)
            && header.has_no_data()
            && !header.is_comment()
            && (time.is_some() || !self.all[..at].iter().any(Row::names_time));
        (has_row_names && is_names).then_some(at)
    }

    /// The row that names the columns, if one does.
    pub(super) fn header(&self, time_field: Option<&str>) -> Option<usize> {
        let is_wide = |row: &Row<'_>| {
            row.cells.len() >= self.extent && 2 * row.count(|it| it != Kind::Missing) > self.extent
        };
        let Some(start) = self.start() else {
            let is_header = |row: &Row<'_>| is_wide(row) && !row.is_comment();
            return self.all.iter().position(is_header).or((!self.all.is_empty()).then_some(0));
        };
        let names_time = |row: &Row<'_>| {
            let is_time = |cell: &String| Some(&**cell) == time_field || names::hints_at_time(cell);
            is_wide(row)
                && row.count(|kind| kind == Kind::Time) == 0
                && row.cells.iter().any(is_time)
        };
        let rank = |&index: &usize| {
            let row = &self.all[index];
            let fits = row.cells.len() >= self.extent && row.extent() <= self.width;
            let is_data = self.agreement(row).0 > 0 && row.count(|kind| kind == Kind::Time) > 0;
            (
                names_time(row),
                fits,
                !is_data,
                row.count(|kind| kind == Kind::Word),
                !row.is_comment(),
            )
        };
        // Of equals the first wins, as units come below names.
        let best = (0..start).rev().max_by_key(rank).filter(|&index| {
            !self.all[index].is_comment() || self.all[index].cells.len() >= self.extent
        });
        // Names may be numbers, such as years or depths, but then not all of them are.
        let first = &self.all[start];
        let is_data = first.kinds.contains(&Kind::Time) || !first.kinds.contains(&Kind::Word);
        best.or((!is_data).then_some(start))
    }

    /// Whether a row below the header has words where the data has numbers, and none of its values.
    pub(super) fn is_units(&self, row: &Row<'_>) -> bool {
        let recurs = |(column, cell): (usize, &String)| {
            row.kinds[column] == Kind::Word
                && self.rows.iter().any(|other| other.cells.get(column) == Some(cell))
        };
        let (agreeing, words) = self.agreement(row);
        let time_is_blank = self
            .kinds
            .iter()
            .zip(&row.kinds)
            .any(|(usual, found)| *usual == Some(Kind::Time) && *found == Kind::Missing);
        // A unit may be `1`.
        (agreeing == 0 || (time_is_blank && words > agreeing))
            && words > 0
            && !row.kinds.contains(&Kind::Time)
            && (words > 2 || !row.cells.iter().enumerate().any(recurs))
    }
}

/// The right separator splits most rows, the names as well as the data, and sets the most numbers
/// and times free.
pub(super) fn best_split(head: &[u8], start: usize) -> (Separator, Vec<Row<'_>>) {
    let score = |(_, all): &(Separator, Vec<Row<'_>>)| {
        let rows: Vec<_> = all.iter().filter(|row| !row.is_comment()).collect();
        let split = || rows.iter().filter(|row| row.cells.len() > 1);
        let width = median(split().map(|row| row.cells.len()).collect());
        let is_names = |row: &&Row<'_>| row.has_no_data() && row.extent() > 1;
        let fits = |row: &Row<'_>| {
            row.cells.len().abs_diff(width) <= 1 || row.cells.len() > width && row.names_time()
        };
        let has_names = rows.iter().any(|row| is_names(row) && fits(row));
        let data: usize = split().map(|row| row.count(Kind::is_data)).sum();
        let splits_end = rows.iter().rev().take(3).any(|row| row.cells.len() > 1);
        (splits_end && data > 0 && has_names, data, split().count())
    };
    let present = SEPARATORS.into_iter().filter(|&mark| memchr::memchr(mark, head).is_some());
    let present = present.rev().map(Separator::Mark);
    let marked = present.map(|mark| (mark, rows(head, start, mark))).max_by_key(score);
    let marked = marked.filter(|(_, rows)| rows.iter().any(|row| row.cells.len() > 1));
    let marked = marked.unwrap_or_else(|| (Separator::COMMA, rows(head, start, Separator::COMMA)));
    let has_names = score(&marked).0;
    let is_split = |row: &Row<'_>| row.cells.len() > 1;
    let names_time = marked.1.iter().any(|row| is_split(row) && row.names_time())
        && marked.1.iter().rev().take(3).any(is_split);
    // Spaces are in most files, so below any titles they must set more values free than the mark.
    let below = marked.1.get(marked.1.len() / 2).map_or(start, |row| row.start);
    let count = |separator| -> usize {
        let all = rows(head, below, separator);
        all.iter().filter(|row| is_split(row)).map(|row| row.count(Kind::is_data)).sum()
    };
    let spaced = [Gap::Wide, Gap::OutsideTimes].map(Separator::Spaces);
    if names_time || spaced.into_iter().all(|spaces| count(spaces) <= count(marked.0)) {
        return marked;
    }
    let spaced = best_gap(head, start);
    if !has_names || full_header(&spaced.1).is_some_and(Row::names_time) { spaced } else { marked }
}

/// The right gap gives the data as many cells as there are names, and no cell of several values.
pub(super) fn best_gap(head: &[u8], start: usize) -> (Separator, Vec<Row<'_>>) {
    let is_several = |(cell, kind): (&String, &Kind)| {
        let is_value = |word: &str| Kind::of(word).is_data() || word.parse::<u32>().is_ok();
        *kind == Kind::Word && cell.split_once(' ').is_some_and(|(first, _)| is_value(first))
    };
    let split = |gap| (Separator::Spaces(gap), rows(head, start, Separator::Spaces(gap)));
    let score = |(_, all): &(Separator, Vec<Row<'_>>)| {
        let mut cells =
            all[all.len() / 2..].iter().flat_map(|row| row.cells.iter().zip(&row.kinds));
        (full_header(all).is_some(), !cells.any(is_several))
    };
    Gap::ALL.into_iter().rev().map(split).max_by_key(score).expect("there are gaps")
}

/// A row of names with just as many cells as the fullest row of data.
fn full_header<'r>(all: &'r [Row<'r>]) -> Option<&'r Row<'r>> {
    let body = Body::new(all);
    let width = body.rows.iter().map(|row| row.cells.len()).max().filter(|&width| width > 1)?;
    let names = all.iter().filter(|row| row.cells.len() == width && row.has_no_data());
    names.max_by_key(|row| row.names_time())
}
