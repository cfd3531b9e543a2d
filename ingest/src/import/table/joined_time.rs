//! Puts together a time that is spread over several cells: `2024`, `6`, `15` and `930`.

use super::cells::is_missing;
use crate::dates;
use crate::import::stated_zone;

/// What a column adds to the time.
#[derive(Clone, Copy, Debug, PartialEq)]
pub(super) enum Piece {
    /// A date, without the midnight that a spreadsheet may give it.
    Date,
    /// All but the AM or PM, as it is written.
    Start,
    Year,
    MonthOrDay,
    Clock,
    /// A time of day in this many digits, whose first zeros may be left out: `930`.
    PackedClock(usize),
    /// An hour with no column of minutes.
    WholeHour,
    /// Minutes or seconds.
    Sixtieths,
    Thousandths,
    /// An abbreviation such as `EDT`.
    Zone,
    /// After a space, as it is written.
    Word,
}

/// The columns of a time, in the order that it is written. The first stands for all.
#[derive(Clone, Debug, Default)]
pub(crate) struct JoinedTime(pub(super) Vec<(usize, Piece)>);

impl JoinedTime {
    /// Two columns as a date and a time of day, in the order that their first `cells` show.
    pub(crate) fn of_pair(
        columns: [usize; 2],
        mut cells: [Vec<&[u8]>; 2],
        has_pattern: bool,
    ) -> Self {
        cells.iter_mut().for_each(|column| column.retain(|cell| !is_missing(cell)));
        let holds = |column: usize, test: fn(&[u8]) -> bool| {
            2 * cells[column].iter().filter(|cell| test(cell)).count() > cells[column].len()
        };
        let is_reversed =
            holds(0, dates::starts_with_clock) || !holds(0, is_day) && holds(1, is_day);
        let (day, clock) = if is_reversed { (1, 0) } else { (0, 1) };
        let has_digits = |most: usize| {
            let mut numbers = cells[clock].iter().map(|cell| without_zero_fraction(cell));
            numbers.all(|digits| digits.len() <= most && digits.iter().all(u8::is_ascii_digit))
        };
        let piece = match [2, 4, 6].into_iter().find(|&most| has_digits(most)) {
            Some(_) if has_pattern => Piece::Word,
            Some(2) => Piece::WholeHour,
            Some(digits) => Piece::PackedClock(digits),
            None => Piece::Clock,
        };
        Self(vec![(columns[day], Piece::Date), (columns[clock], piece)])
    }

    pub(crate) fn columns(&self) -> impl Iterator<Item = usize> {
        self.0.iter().map(|&(column, _)| column)
    }

    /// Where a column comes in the time, if it is a part of it.
    #[inline]
    pub(super) fn place(&self, column: usize) -> Option<usize> {
        self.columns().position(|other| other == column)
    }

    /// Whether the first column lacks only its AM or PM or its zone, so that its name fits the whole.
    pub(super) fn keeps_name(&self) -> bool {
        matches!(self.0[..], [(_, Piece::Start), (_, Piece::Word | Piece::Zone)])
    }

    /// Adds the cell at a place to `time`. `None` if it is missing.
    pub(crate) fn append(&self, place: usize, cell: &[u8], time: &mut Vec<u8>) -> Option<()> {
        let cell = Some(cell).filter(|cell| !is_missing(cell))?;
        let number = without_zero_fraction(cell);
        let zero = if whole_part(number).len() == 1 { "0" } else { "" };
        let (before, pad, text, after) = match self.0.get(place)?.1 {
            Piece::Date => ("", "", without_midnight(cell), ""),
            Piece::Start => ("", "", number, ""),
            Piece::Year => (century(number), "", number, ""),
            Piece::MonthOrDay => ("-", zero, number, ""),
            Piece::Clock => (" ", "", dates::without_day_zero(cell), ""),
            Piece::PackedClock(digits) => {
                let padded = [b"000000".get(..digits.checked_sub(number.len())?)?, number].concat();
                time.push(b' ');
                time.extend(padded.chunks(2).collect::<Vec<_>>().join(&b':'));
                return Some(());
            }
            Piece::WholeHour => (" ", zero, number, ":00"),
            Piece::Sixtieths => (":", zero, number, ""),
            Piece::Thousandths => {
                let end = end_of_seconds(time)?;
                let pad = "00".get(number.len().checked_sub(1)?..)?;
                time.splice(end..end, [b".", pad.as_bytes(), number].concat());
                return Some(());
            }
            Piece::Zone => match stated_zone::abbreviated(str::from_utf8(cell).ok()?) {
                Some(offset) => {
                    time.extend(format!(" {offset}").bytes());
                    return Some(());
                }
                None => (" ", "", cell, ""),
            },
            Piece::Word => (" ", "", number, ""),
        };
        for part in [before.as_bytes(), pad.as_bytes(), text, after.as_bytes()] {
            time.extend_from_slice(part);
        }
        Some(())
    }

    /// The time in a row of the sample.
    pub(super) fn of(&self, row: &[String]) -> Option<Vec<u8>> {
        let mut time = Vec::new();
        for (place, column) in self.columns().enumerate() {
            self.append(place, row.get(column)?.as_bytes(), &mut time)?;
        }
        Some(time)
    }
}

/// A date with no time of day, or with a spreadsheet's midnight.
pub(super) fn is_day(cell: &[u8]) -> bool {
    dates::is_date(&[without_midnight(cell), b" 0:00"].concat())
}

/// Where a time's whole seconds end, unless a fraction follows. It may count them from 1970.
pub(super) fn end_of_seconds(time: &[u8]) -> Option<usize> {
    if time.len() == 10 && time.iter().all(u8::is_ascii_digit) {
        return Some(time.len());
    }
    let end = 6 + time.windows(6).position(|it| matches!(it, [b':', _, _, b':', _, _]))?;
    (!matches!(time.get(end), Some(b'.' | b','))).then_some(end)
}

/// What a short year lacks. A spreadsheet saves `05` as `5`.
fn century(year: &[u8]) -> &'static str {
    match (year.len(), str::from_utf8(year).ok().and_then(|it| it.parse::<i32>().ok())) {
        (1, Some(_)) => "200",
        (2, Some(dates::PIVOT_YEAR..)) => "19",
        (2, Some(_)) => "20",
        _ => "",
    }
}

fn without_midnight(day: &[u8]) -> &[u8] {
    let midnights = [" 00:00:00", "T00:00:00", " 00:00", " 0:00", " 12:00:00 AM"];
    midnights.iter().find_map(|midnight| day.strip_suffix(midnight.as_bytes())).unwrap_or(day)
}

/// Data frames write `7.0` in a column of integers that has gaps.
pub(super) fn without_zero_fraction(cell: &[u8]) -> &[u8] {
    let whole = cell.strip_suffix(b".0").or_else(|| cell.strip_suffix(b",0"));
    whole.filter(|whole| whole.iter().all(u8::is_ascii_digit)).unwrap_or(cell)
}

pub(super) fn whole_part(number: &[u8]) -> &[u8] {
    number.split(|byte| matches!(byte, b'.' | b',')).next().unwrap_or(number)
}
