//! Finds the table in a file: its separator, and which of the rows above its data names the
//! columns. The others are titles, comments and units.

use std::ops::Range;

use super::ImportOptions;
use super::aligned::{Alignment, Gap, Line};
use super::cells::{self, Record, Separator};
use super::format::line_ends;
use super::numbers;
use crate::{dates, names};

/// The earlier wins a tie, since commas are also found in names and numbers.
const SEPARATORS: [u8; 4] = [b'\t', b';', b'|', b','];
/// How many rows are looked at, and as many comments besides.
const SAMPLE_ROWS: usize = 400;
const MAX_UNITS_ROWS: usize = 3;

#[derive(Clone, Copy, Debug, PartialEq)]
enum Kind {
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

    fn is_data(self) -> bool {
        matches!(self, Self::Number | Self::Time)
    }
}

/// A record that is not blank. One with a stray quote has no cells.
struct Row<'t> {
    text: &'t [u8],
    /// Where it starts in the file.
    start: usize,
    ranges: Vec<Range<usize>>,
    cells: Vec<String>,
    kinds: Vec<Kind>,
}

impl Row<'_> {
    fn line(&self) -> Line<'_> {
        (self.text, &self.ranges)
    }

    fn count(&self, test: impl Fn(Kind) -> bool) -> usize {
        self.kinds.iter().filter(|&&kind| test(kind)).count()
    }

    /// How many cells it has, without the blank ones at its end.
    fn extent(&self) -> usize {
        self.cells.iter().rposition(|cell| !cell.is_empty()).map_or(0, |last| last + 1)
    }

    fn is_comment(&self) -> bool {
        cells::is_comment(self.text)
    }

    fn names_time(&self) -> bool {
        self.cells.iter().any(|cell| names::hints_at_time(cell))
    }

    fn has_epoch_time(&self) -> bool {
        let start = crate::time::LIKELY_SECONDS.start as f64;
        self.cells.iter().any(|cell| cell.parse::<f64>().is_ok_and(|number| number >= start))
    }

    /// Whether it starts with a quoted row number, as R writes.
    fn is_numbered(&self) -> bool {
        matches!(self.text, [b'"', b'1'..=b'9', ..])
            && self.cells.first().is_some_and(|cell| cell.len() < 8 && cell.parse::<u32>().is_ok())
    }
}

fn rows(head: &[u8], mut start: usize, separator: Separator) -> Vec<Row<'_>> {
    let (mut rows, mut ranges, mut scratch) = (Vec::new(), Vec::new(), Vec::new());
    let mut comments = 0;
    while start < head.len() && rows.len() < SAMPLE_ROWS + comments.min(SAMPLE_ROWS) {
        let Some(record) = cells::split(&head[start..], separator, true, &mut ranges) else {
            break;
        };
        let text = &head[start..start + record.len()];
        let is_broken = !matches!(record, Record::Whole(_));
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
        start += record.len();
    }
    rows
}

/// The shape of the data, going by rows that lie well below any title.
struct Body<'r> {
    rows: Vec<&'r Row<'r>>,
    /// For each column, what most of its cells are, if that is numbers or times.
    kinds: Vec<Option<Kind>>,
    /// A middling row's cells, with and without the blank ones at its end.
    width: usize,
    extent: usize,
}

fn median(mut values: Vec<usize>) -> usize {
    values.sort_unstable();
    values.get(values.len().saturating_sub(1) / 2).copied().unwrap_or(0)
}

impl<'r> Body<'r> {
    fn new(all: &'r [Row<'r>]) -> Self {
        let mut rows: Vec<_> = all.iter().filter(|row| !row.is_comment()).collect();
        if rows.iter().any(|row| row.count(Kind::is_data) > 0) {
            rows.retain(|row| row.count(Kind::is_data) > 0);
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
        Self { kinds: (0..width).map(kind).collect(), rows, width, extent }
    }

    /// How many of a row's cells are what their column holds, and how many are words instead.
    fn agreement(&self, row: &Row<'_>) -> (usize, usize) {
        let pairs = || self.kinds.iter().zip(&row.kinds).filter_map(|(a, b)| Some(((*a)?, *b)));
        let words = pairs().filter(|pair| pair.1 == Kind::Word).count();
        (pairs().filter(|(usual, found)| usual == found).count(), words)
    }

    /// The first row that is surely data.
    fn start(&self, all: &[Row<'_>]) -> Option<usize> {
        let usual = median(self.rows.iter().map(|row| self.agreement(row).0).collect()).max(1);
        let sure = all.iter().position(|row| {
            let (agreeing, words) = self.agreement(row);
            !row.is_comment() && row.cells.len() >= self.extent && words == 0 && agreeing >= usual
        })?;
        // Whatever else it lacks, a row with a time in its place is no header.
        let is_timed = |row: &&Row<'_>| {
            let mut pairs = self.kinds.iter().zip(&row.kinds);
            !row.is_comment() && pairs.any(|pair| pair == (&Some(Kind::Time), &Kind::Time))
        };
        Some(sure - all[..sure].iter().rev().take_while(is_timed).count())
    }

    /// How many rows are above the data, if none of them could name its columns.
    fn only_titles(&self, all: &[Row<'_>]) -> Option<usize> {
        let is_title = |row: &Row<'_>| {
            let is_narrow = row.cells.len() < self.extent || row.extent() == 1 && self.extent > 1;
            is_narrow
                && row.kinds.first() == Some(&Kind::Word)
                && !row.cells.iter().any(|cell| names::is_identity_name(cell))
        };
        self.start(all).filter(|&start| start > 0 && all[..start].iter().all(is_title))
    }

    /// The row of names, if the rows below it start with a row name, which is not a column. R
    /// leaves that cell out of the header, or writes `""`.
    fn header_of_named_rows(&self, all: &[Row<'_>]) -> Option<usize> {
        let at = self.start(all)?.checked_sub(1)?;
        let header = &all[at];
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
            && header.count(Kind::is_data) == 0
            && !header.is_comment()
            && (time.is_some() || !all[..at].iter().any(Row::names_time));
        (has_row_names && is_names).then_some(at)
    }

    /// The row that names the columns, if one does.
    fn header(&self, all: &[Row<'_>], time_field: Option<&str>) -> Option<usize> {
        let is_wide = |row: &Row<'_>| {
            row.cells.len() >= self.extent && 2 * row.count(|it| it != Kind::Missing) > self.extent
        };
        let Some(start) = self.start(all) else {
            let is_header = |row: &Row<'_>| is_wide(row) && !row.is_comment();
            return all.iter().position(is_header).or((!all.is_empty()).then_some(0));
        };
        let names_time = |row: &Row<'_>| {
            let is_time = |cell: &String| Some(&**cell) == time_field || names::hints_at_time(cell);
            is_wide(row)
                && row.count(|kind| kind == Kind::Time) == 0
                && row.cells.iter().any(is_time)
        };
        let rank = |&index: &usize| {
            let row = &all[index];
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
        let best = (0..start)
            .rev()
            .max_by_key(rank)
            .filter(|&index| !all[index].is_comment() || all[index].cells.len() >= self.extent);
        // Names may be numbers, such as years or depths, but then not all of them are.
        let first = &all[start];
        let is_data = first.kinds.contains(&Kind::Time) || !first.kinds.contains(&Kind::Word);
        best.or((!is_data).then_some(start))
    }

    /// Whether a row below the header has words where the data has numbers, and none of its values.
    fn is_units(&self, row: &Row<'_>) -> bool {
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

/// All that stands above a table's data.
#[derive(Clone, Debug)]
pub(super) struct Header {
    pub separator: Separator,
    /// Empty unless the separator is spaces.
    pub alignment: Alignment,
    /// Whether each row starts with a cell that is not a column.
    pub has_row_names: bool,
    /// Empty for a column with no name.
    pub names: Vec<String>,
    /// For each column, its cells in the units rows.
    pub units: Vec<String>,
    pub titles: Vec<String>,
    /// Its lines, which come again where files were joined.
    pub lines: Vec<Vec<u8>>,
    /// The first rows of data.
    pub sample: Vec<Vec<String>>,
    pub length: usize,
    pub notes: Vec<String>,
}

impl Header {
    /// `has_readings` tells that every row of data has a time, so a row with none may be units.
    pub(super) fn find(
        head: &[u8],
        options: &ImportOptions,
        has_readings: bool,
    ) -> Result<Self, String> {
        let (stated, mut start) = stated_separator(head).map_or((None, 0), |it| (Some(it.0), it.1));
        let hint = head[..start].trim_ascii().to_vec();
        if let Some(line @ 2..) = options.header_line {
            let end = memchr::memchr_iter(b'\n', head).nth(line as usize - 2);
            start = 1 + end.ok_or(format!("--header-line {line} is not among its first lines"))?;
        }
        let named = options.separator.or(stated);
        let (separator, all) = match named {
            Some(b' ') => best_gap(head, start),
            Some(mark) => (Separator::Mark(mark), rows(head, start, Separator::Mark(mark))),
            None => best_split(head, start),
        };
        let body = Body::new(&all);
        let titles = body.only_titles(&all).filter(|&start| {
            // Above numbers alone, a short row is more likely a header that lacks a name.
            all[start].kinds.contains(&Kind::Time)
                || all[start - 1].extent() == 1 && all[start].has_epoch_time()
                || options.header_line == Some(0)
        });
        let empty = empty_table(&all).filter(|_| has_readings && options.header_line.is_none());
        let named_rows = body.header_of_named_rows(&all);
        let at = match options.header_line {
            Some(line) => (line > 0 && !all.is_empty()).then_some(0),
            None if empty.is_some() => empty,
            None if named_rows.is_some() => named_rows,
            None if titles.is_some() => None,
            None => body.header(&all, options.time_field.as_deref()),
        };
        let line = |row: &Row<'_>| 1 + line_ends(&head[..row.start]);
        if let Some(at) = at
            && let Some(row) = earlier_table(&all[..at])
        {
            let (data, header) = (line(row), line(&all[at]));
            return Err(format!(
                "line {data} holds data, but line {header} is another header; split the file \
                 there, or give --header-line {header} to skip what is above it"
            ));
        }
        let below = at.map_or(titles.unwrap_or(0), |at| at + 1);
        let units = all[below..].iter().take(MAX_UNITS_ROWS);
        let units = units.take_while(|row| {
            empty.is_some() || has_readings && at.is_some() && body.is_units(row)
        });
        let (above, data) = all.split_at(below + units.count());

        let mut header = Self {
            separator,
            alignment: Alignment::default(),
            has_row_names: at.is_some() && at == named_rows,
            names: match at {
                Some(at) => column_names(&above[at])?,
                None => vec![String::new(); usual_width(data).max(body.width)],
            },
            units: Vec::new(),
            titles: Vec::new(),
            lines: Vec::new(),
            sample: Vec::new(),
            length: above.last().map_or(start, |row| row.start + row.text.len()),
            notes: Vec::new(),
        };
        if header.has_row_names {
            header.names.drain(..usize::from(header.names.len() == body.width));
            header.notes.push("The first cell of each row is its name, and is dropped.".into());
        }
        let units =
            |column: usize| above[below..].iter().filter_map(move |row| row.cells.get(column));
        let units = |column| units(column).map(String::as_str).collect::<Vec<&str>>().join(" ");
        header.units = (0..header.names.len()).map(units).collect();
        header.titles =
            above[..at.unwrap_or(below)].iter().map(|row| row.cells.join(" ")).collect();
        if body.kinds.iter().any(Option::is_some) {
            header.lines = above.iter().map(|row| row.text.trim_ascii().to_vec()).collect();
            header.lines.push(hint);
        }
        let mut data: Vec<_> = data.iter().filter(|row| !row.is_comment()).collect();
        let skipped = usize::from(header.has_row_names);
        if let Separator::Spaces(_) = separator {
            let is_full = |row: &&Row<'_>| row.cells.len() == skipped + header.names.len();
            if data.iter().any(is_full) {
                data.retain(is_full);
            }
            let names = at.map(|at| &above[at]).filter(is_full).map(Row::line);
            let full: Vec<_> = data.iter().copied().filter(is_full).map(Row::line).collect();
            header.alignment = Alignment::new(names, &full);
        }
        let cells = |row: &&Row<'_>| row.cells.iter().skip(skipped).cloned().collect();
        header.sample = data.iter().map(cells).collect();

        match separator {
            _ if named.is_some() || separator == Separator::COMMA => {}
            Separator::Mark(mark) => {
                header.note(format!("The separator is {:?}", char::from(mark)), "--separator");
            }
            Separator::Spaces(_) => header.note("Spaces separate the cells".into(), "--separator"),
        }
        match at {
            _ if options.header_line.is_some() => {}
            Some(0) => {}
            Some(at) => {
                let line = line(&above[at]);
                let choice = format!("Line {line} names the columns; what is above it is skipped");
                header.note(choice, "--header-line");
            }
            None => {
                let choice = "No line names the columns, so they are column1, column2 and so on";
                header.note(choice.into(), "--header-line");
            }
        }
        if let (None, Some(first)) = (at, titles) {
            let line = line(&all[first]);
            header
                .notes
                .push(format!("The data starts on line {line}; what is above it is skipped."));
        }
        let skipped = |row| {
            format!(
                "Line {} is skipped as units. If it has the names, give --header-line.",
                line(row)
            )
        };
        header.notes.extend(above[below..].iter().map(skipped));
        Ok(header)
    }

    fn note(&mut self, choice: String, flag: &str) {
        self.notes.push(format!("{choice}. Change that with {flag}."));
    }
}

/// The most cells that a quarter of the rows have. The others may be short.
fn usual_width(data: &[Row<'_>]) -> usize {
    let rows = data.iter().filter(|row| !row.is_comment());
    let mut widths: Vec<_> = rows.map(|row| row.cells.len()).collect();
    widths.sort_unstable();
    widths.get(widths.len().saturating_sub(1) * 3 / 4).copied().unwrap_or(0)
}

/// The row of names below a title, if only units follow: a logger had nothing to write.
fn empty_table(all: &[Row<'_>]) -> Option<usize> {
    let at = all.iter().position(Row::names_time).filter(|&at| at > 0)?;
    let time = all[at].cells.iter().position(|cell| names::hints_at_time(cell))?;
    let is_words = |row: &Row<'_>| {
        row.count(Kind::is_data) == 0 && row.cells.len() == all[at].cells.len() && row.extent() > 1
    };
    let is_titled = all[..at].iter().any(|row| row.cells.len() != all[at].cells.len())
        || all[0].cells.first().is_some_and(|format| format == "TOA5");
    // Without data to compare them with, only the time's own unit tells units from bad rows.
    let has_unit = |row: &Row<'_>| {
        let unit = names::plain(&row.cells[time]);
        ["ts", "s", "ms", "utc"].contains(&unit.as_str()) || unit.contains("yy")
    };
    let is_short = all.len() <= at + 1 + MAX_UNITS_ROWS && all[at..].iter().all(is_words);
    (is_titled && is_short && all.get(at + 1).is_none_or(has_unit)).then_some(at)
}

/// The first row of data under a header of its own, among what would be skipped as titles.
fn earlier_table<'r>(titles: &'r [Row<'r>]) -> Option<&'r Row<'r>> {
    let is_table = |rows: &&[Row<'_>]| {
        let (names, data) = (&rows[0], &rows[1..]);
        let is_data = |row: &Row<'_>| {
            !row.is_comment()
                && row.cells.len() == names.cells.len()
                && row.count(Kind::is_data) > 1
                && row.kinds.contains(&Kind::Number)
        };
        names.count(Kind::is_data) == 0 && names.names_time() && data.iter().all(is_data)
    };
    // One row of values under names is a usual way to describe a station.
    titles.windows(3).find(is_table).map(|rows| &rows[1])
}

/// Excel's first line, `sep=;`, and its length.
fn stated_separator(head: &[u8]) -> Option<(u8, usize)> {
    let length = memchr::memchr(b'\n', head)? + 1;
    let line = &head[..length];
    match line.strip_prefix(b"\"").unwrap_or(line) {
        [b's' | b'S', b'e' | b'E', b'p' | b'P', b'=', mark, ..] if SEPARATORS.contains(mark) => {
            Some((*mark, length))
        }
        _ => None,
    }
}

/// The right separator splits most rows, the names as well as the data, and sets the most numbers
/// and times free.
fn best_split(head: &[u8], start: usize) -> (Separator, Vec<Row<'_>>) {
    let score = |(_, all): &(Separator, Vec<Row<'_>>)| {
        let rows: Vec<_> = all.iter().filter(|row| !row.is_comment()).collect();
        let split = || rows.iter().filter(|row| row.cells.len() > 1);
        let width = median(split().map(|row| row.cells.len()).collect());
        let is_names = |row: &&Row<'_>| row.count(Kind::is_data) == 0 && row.extent() > 1;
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
fn best_gap(head: &[u8], start: usize) -> (Separator, Vec<Row<'_>>) {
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
    let [first, others @ ..] = Gap::ALL.map(split);
    others
        .into_iter()
        .fold(first, |best, next| if score(&next) > score(&best) { next } else { best })
}

/// A row of names with just as many cells as the fullest row of data.
fn full_header<'r>(all: &'r [Row<'r>]) -> Option<&'r Row<'r>> {
    let body = Body::new(all);
    let width = body.rows.iter().map(|row| row.cells.len()).max().filter(|&width| width > 1)?;
    let names = all.iter().filter(|row| row.cells.len() == width && row.count(Kind::is_data) == 0);
    names.max_by_key(|row| row.names_time())
}

fn column_names(row: &Row<'_>) -> Result<Vec<String>, String> {
    if str::from_utf8(row.text).is_err() {
        return Err("its header is not UTF-8; name its encoding with --encoding".into());
    } else if row.cells.is_empty() || row.cells.iter().any(|name| name.contains('\0')) {
        return Err(
            "its header has a stray quote or a NUL byte; correct it, or give --separator".into()
        );
    }
    let mut names = row.cells.clone();
    if row.is_comment() && names::is_identity_name(&names[0]) {
        names[0] = names[0].trim_start_matches(['#', ' ']).into();
    }
    Ok(names)
}
