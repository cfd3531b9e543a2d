//! Finds which of the rows above a table's data names the columns. The others are titles, comments
//! and units.

use super::aligned::Alignment;
use super::cells::Separator;
use super::sample::{Body, Kind, Row, SEPARATORS, best_gap, best_split, rows};
use crate::import::ImportOptions;
use crate::import::input::line_ends;
use crate::names;

const MAX_UNITS_ROWS: usize = 3;

/// All that stands above a table's data.
pub(crate) struct Header {
    pub(super) separator: Separator,
    /// Empty unless the separator is spaces.
    pub(super) alignment: Alignment,
    /// Whether each row starts with a cell that is not a column.
    pub has_row_names: bool,
    /// Empty for a column with no name.
    pub names: Vec<String>,
    /// For each column, its cells in the units rows.
    pub units: Vec<String>,
    pub titles: Vec<String>,
    /// The header's lines, which come again where files were joined.
    pub lines: Vec<Vec<u8>>,
    /// The first rows of data.
    pub sample: Vec<Vec<String>>,
    /// Its size, in bytes and in lines.
    pub length: usize,
    pub line_count: u64,
    pub notes: Vec<String>,
}

impl Header {
    /// `has_readings` tells that every row of data has a time, so a row with none may be units.
    pub(crate) fn find(
        head: &[u8],
        options: &ImportOptions,
        has_readings: bool,
    ) -> Result<Self, String> {
        let (stated, mut start) = stated_separator(head).map_or((None, 0), |it| (Some(it.0), it.1));
        let separator_line = head[..start].trim_ascii().to_vec();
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
        let Outline { titles, names_row, units, data, has_row_names } =
            Outline::find(&body, options, has_readings);
        let above = &all[..all.len() - data.len()];
        let line = |row: &Row<'_>| 1 + line_ends(&head[..row.start]);
        if let Some((row, names_row)) = earlier_table(titles).zip(names_row) {
            let (data, header) = (line(row), line(names_row));
            return Err(format!(
                "line {data} holds data, but line {header} is another header; split the file \
                 there, or give --header-line {header} to skip what is above it"
            ));
        }

        let mut notes = Vec::new();
        let no_names = || Ok(vec![String::new(); usual_width(data).max(body.width)]);
        let mut names = names_row.map_or_else(no_names, column_names)?;
        if has_row_names {
            names.drain(..usize::from(names.len() == body.width));
            notes.push("The first cell of each row is its name, and is dropped.".into());
        }
        let mut note =
            |choice: &str, flag| notes.push(format!("{choice}. Change that with {flag}."));
        match separator {
            _ if named.is_some() || separator == Separator::COMMA => {}
            Separator::Mark(mark) => {
                note(&format!("The separator is {:?}", char::from(mark)), "--separator")
            }
            Separator::Spaces(_) => note("Spaces separate the cells", "--separator"),
        }
        match names_row.map(line) {
            _ if options.header_line.is_some() => {}
            Some(_) if titles.is_empty() => {}
            Some(line) => note(
                &format!("Line {line} names the columns; what is above it is skipped"),
                "--header-line",
            ),
            None => note(
                "No line names the columns, so they are column1, column2 and so on",
                "--header-line",
            ),
        }
        if let (None, [_, ..], Some(line)) = (names_row, titles, data.first().map(line)) {
            notes.push(format!("The data starts on line {line}; what is above it is skipped."));
        }
        notes.extend(units.iter().map(line).map(|line| {
            format!("Line {line} is skipped as units. If it has the names, give --header-line.")
        }));

        let skipped = usize::from(has_row_names);
        let mut sample: Vec<_> = data.iter().filter(|row| !row.is_comment()).collect();
        let mut alignment = Alignment::default();
        if let Separator::Spaces(_) = separator {
            let is_full = |row: &&Row<'_>| row.cells.len() == skipped + names.len();
            if sample.iter().any(is_full) {
                sample.retain(is_full);
            }
            let full: Vec<_> = sample.iter().copied().filter(is_full).map(Row::line).collect();
            alignment = Alignment::new(names_row.filter(is_full).map(Row::line), &full);
        }
        let units_of = |column: usize| {
            let cells = units.iter().filter_map(|row| row.cells.get(column));
            cells.map(String::as_str).collect::<Vec<_>>().join(" ")
        };
        // In a table of words alone, a row that equals the header may be data.
        let lines = above.iter().map(|row| row.text.trim_ascii().to_vec()).chain([separator_line]);
        let length = above.last().map_or(start, |row| row.start + row.text.len());
        Ok(Self {
            separator,
            alignment,
            has_row_names,
            units: (0..names.len()).map(units_of).collect(),
            names,
            titles: titles.iter().map(|row| row.cells.join(" ")).collect(),
            lines: lines.filter(|_| body.kinds.iter().any(Option::is_some)).collect(),
            sample: sample
                .iter()
                .map(|row| row.cells.iter().skip(skipped).cloned().collect())
                .collect(),
            length,
            line_count: line_ends(&head[..length]),
            notes,
        })
    }
}

/// A file's first rows, from the top, by what they are.
struct Outline<'r> {
    titles: &'r [Row<'r>],
    names_row: Option<&'r Row<'r>>,
    units: &'r [Row<'r>],
    data: &'r [Row<'r>],
    has_row_names: bool,
}

impl<'r> Outline<'r> {
    fn find(body: &Body<'r>, options: &ImportOptions, has_readings: bool) -> Self {
        let all = body.all;
        let titles = body.only_titles().filter(|&start| {
            // Above numbers alone, a short row is more likely a header that lacks a name.
            all[start].kinds.contains(&Kind::Time)
                || all[start - 1].extent() == 1 && all[start].has_epoch_time()
                || options.header_line == Some(0)
        });
        let empty = empty_table(all).filter(|_| has_readings && options.header_line.is_none());
        let named_rows = body.header_of_named_rows();
        let at = match options.header_line {
            Some(line) => (line > 0 && !all.is_empty()).then_some(0),
            None if titles.is_some() => empty.or(named_rows),
            None => empty.or(named_rows).or_else(|| body.header(options.time_field.as_deref())),
        };
        let (titles, rest) = all.split_at(at.or(titles).unwrap_or(0));
        let (names, rest) = rest.split_at(usize::from(at.is_some()));
        let is_units =
            |row: &&Row<'_>| empty.is_some() || has_readings && at.is_some() && body.is_units(row);
        let (units, data) =
            rest.split_at(rest.iter().take(MAX_UNITS_ROWS).take_while(is_units).count());
        let has_row_names = at.is_some() && at == named_rows;
        Self { titles, names_row: names.first(), units, data, has_row_names }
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
        row.has_no_data() && row.cells.len() == all[at].cells.len() && row.extent() > 1
    };
    let is_titled = all[..at].iter().any(|row| row.cells.len() != all[at].cells.len())
        || all[0].cells.first().is_some_and(|format| format == "TOA5");
    // Without data to compare them with, only the time's own unit tells units from bad rows.
    let has_unit = |row: &Row<'_>| {
        let unit = names::normalize(&row.cells[time]);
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
        names.has_no_data() && names.names_time() && data.iter().all(is_data)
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
