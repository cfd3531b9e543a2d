//! A time that is spread over several columns: finding them, and putting their cells together.

use foldhash::HashMap;
use sonde_model::ReadingsSpec;

use super::cells::is_missing;
use super::columns::Columns;
use super::stated_zone;
use crate::dates::{self, Written};
use crate::names::{self, CLOCK_NAMES, DAY_NAMES, HOUR_NAMES};

/// What spreadsheets, and programs that read them, put before a time of day that has no date.
const DAY_ZERO: [&str; 11] = [
    "1899-12-30",
    "1899-12-31",
    "1899/12/30",
    "1900-01-01",
    "1970-01-01",
    "12/30/1899",
    "12/31/1899",
    "30/12/1899",
    "31/12/1899",
    "30.12.1899",
    "31.12.1899",
];

/// `ms` and the plural are left out, since they are as often a duration that was measured.
const MILLISECOND_NAMES: &[&str] = &["millisecond", "millisekunde"];

/// What a column adds to the time.
#[derive(Clone, Copy, Debug, PartialEq)]
enum Piece {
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

/// What the user or the collection says about the time.
#[derive(Clone, Copy)]
pub(super) struct Wanted<'a> {
    /// The field that it is stored in.
    pub field: Option<&'a str>,
    /// The columns of its date and its time of day.
    pub columns: Option<&'a [String; 2]>,
    /// Whether the user named the time zone.
    pub has_zone: bool,
    /// With a `strptime` pattern, the names of columns are enough to go by.
    pub pattern: Option<&'a str>,
}

/// The columns of a time, in the order that it is written. The first stands for all.
#[derive(Clone, Debug, Default)]
pub(super) struct Joined(Vec<(usize, Piece)>);

impl Joined {
    pub(super) fn find(table: &Columns, wanted: Wanted<'_>) -> Result<Self, String> {
        let search = Search { table, wanted: wanted.field, pattern: wanted.pattern };
        let mut joined = Self(match wanted.columns {
            Some(names) => search.named(names)?,
            None => search.date_and_clock().or_else(|| search.whole()).unwrap_or_default(),
        });
        joined.0.extend(search.millisecond(&joined).map(|column| (column, Piece::Thousandths)));
        joined.0.extend(search.half(&joined).map(|column| (column, Piece::Word)));
        let zone = search.zone(&joined).filter(|_| !wanted.has_zone);
        joined.0.extend(zone.map(|column| (column, Piece::Zone)));
        Ok(if joined.0.len() > 1 { joined } else { Self::default() })
    }

    /// Columns 0 and 1 as a date and a time of day, in the order that their first cells show.
    pub(super) fn of_pair(mut cells: [Vec<&[u8]>; 2], has_pattern: bool) -> Self {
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
        Self(vec![(day, Piece::Date), (clock, piece)])
    }

    pub(super) fn columns(&self) -> impl Iterator<Item = usize> {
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
    pub(super) fn append(&self, place: usize, cell: &[u8], time: &mut Vec<u8>) -> Option<()> {
        let cell = Some(cell).filter(|cell| !is_missing(cell))?;
        let number = without_zero_fraction(cell);
        let zero = if whole_part(number).len() == 1 { "0" } else { "" };
        let (before, pad, text, after) = match self.0.get(place)?.1 {
            Piece::Date => ("", "", without_midnight(cell), ""),
            Piece::Start => ("", "", number, ""),
            Piece::Year => (century(number), "", number, ""),
            Piece::MonthOrDay => ("-", zero, number, ""),
            Piece::Clock => (" ", "", without_day_zero(cell), ""),
            Piece::PackedClock(digits) => {
                let padded = [b"000000".get(..digits.checked_sub(number.len())?)?, number].concat();
                time.push(b' ');
                time.extend(padded.chunks(2).collect::<Vec<_>>().join(&b':'));
                return Some(());
            }
            Piece::WholeHour => (" ", zero, number, ":00"),
            Piece::Sixtieths => (":", zero, number, ""),
            Piece::Thousandths => {
                let (end, pad) = (end_of_seconds(time)?, "00".get(number.len().checked_sub(1)?..)?);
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

    /// The column after the time, if it seems to carry it on under a name that does not say so for
    /// sure: it is all that tells apart rows that would otherwise overwrite each other.
    pub(super) fn sequel(&self, table: &Columns, spec: &ReadingsSpec) -> Option<usize> {
        let named = |field: &String| table.names.iter().position(|name| name == field);
        let next = 1 + self.columns().last().or_else(|| named(&spec.time_field))?;
        let is_coarse = matches!(self.0.last(), Some((_, Piece::WholeHour | Piece::Sixtieths)));
        let limit = match table.names.get(next).map(|name| names::plain(name))?.as_str() {
            "ms" | "msec" | "millis" | "milliseconds" => 1000,
            name if MILLISECOND_NAMES.contains(&name) => 1000,
            _ => is_coarse.then_some(60)?,
        };
        let identity: Vec<_> = spec.identity().filter_map(named).chain(self.columns()).collect();
        let (rows, mut latest, mut repeats) = (&table.header.sample, HashMap::default(), 0);
        for row in rows {
            let cell = row.get(next).map(|cell| without_zero_fraction(cell.as_bytes()));
            let count = cell.and_then(|cell| str::from_utf8(cell).ok()?.parse::<u16>().ok());
            let Some(count) = count.filter(|&count| count < limit) else { continue };
            let key: Vec<_> = identity.iter().map(|&column| row.get(column)).collect();
            repeats += usize::from(latest.insert(key, count).is_some_and(|it| it != count));
        }
        // One repeat may be the hour when clocks go back.
        (repeats > 1 && 3 * repeats >= rows.len()).then_some(next)
    }

    fn of(&self, row: &[String]) -> Option<Vec<u8>> {
        let mut time = Vec::new();
        for (place, column) in self.columns().enumerate() {
            self.append(place, row.get(column)?.as_bytes(), &mut time)?;
        }
        Some(time)
    }
}

struct Search<'t> {
    table: &'t Columns,
    wanted: Option<&'t str>,
    pattern: Option<&'t str>,
}

impl Search<'_> {
    fn all(&self) -> std::ops::Range<usize> {
        0..self.table.names.len()
    }

    /// Whether the pattern, if there is one, has a place for one of these directives.
    fn allows(&self, directives: &[char]) -> bool {
        self.pattern.is_none_or(|pattern| pattern.contains(directives))
    }

    /// The column with one of these names whose cells are whole numbers up to `most`.
    fn counter(&self, usual: &[&str], most: u32) -> Option<usize> {
        self.all().find(|&column| self.counts(column, usual, most, without_zero_fraction))
    }

    /// The same for a name that is sure only just after the `previous` column.
    fn counter_after(&self, previous: usize, usual: &[&str], most: u32) -> Option<usize> {
        Some(previous + 1).filter(|&it| self.counts(it, usual, most, without_zero_fraction))
    }

    /// The column of seconds, if it comes just after the minutes.
    fn second(&self, minute: usize) -> Option<usize> {
        let usual = ["second", "seconds", "sec", "secs", "ss", "sekunde"];
        Some(minute + 1)
            .filter(|&it| self.counts(it, &usual, 59, whole_part) && self.allows(&['S']))
    }

    fn counts(&self, column: usize, usual: &[&str], most: u32, whole: fn(&[u8]) -> &[u8]) -> bool {
        let fits = |cell: &[u8]| {
            let digits = str::from_utf8(whole(cell));
            digits.is_ok_and(|digits| digits.parse().is_ok_and(|number: u32| number <= most))
        };
        self.all().contains(&column) && self.table.is_named(column, usual) && {
            let (fitting, all) = self.table.tally(column, usize::MAX, fits);
            // A few may be damaged.
            4 * fitting >= 3 * all.max(1)
        }
    }

    fn is_whole(&self, column: usize) -> bool {
        let name = &self.table.names[column];
        match self.wanted {
            Some(field) => names::are_alike(name, field),
            None => names::is_among(name, names::SURE_TIME_NAMES),
        }
    }

    /// The columns that the user named, in either order.
    fn named(&self, wanted: &[String; 2]) -> Result<Vec<(usize, Piece)>, String> {
        let (table, all) = (self.table, &self.table.names);
        let find = |name: &String| {
            let alike = || all.iter().position(|other| names::are_alike(other, name));
            let found = all.iter().position(|other| other == name).or_else(alike);
            found.ok_or_else(|| format!("it has no column {name:?} for --time-field, but {all:?}"))
        };
        let columns = [find(&wanted[0])?, find(&wanted[1])?];
        if columns[0] == columns[1] {
            return Err(format!("--time-field names {:?} twice; give it once", all[columns[0]]));
        }
        let cells = columns.map(|column| {
            let rows = table.header.sample.iter();
            rows.filter_map(|row| Some(row.get(column)?.as_bytes())).collect()
        });
        let pair = Joined::of_pair(cells, self.pattern.is_some());
        Ok(pair.0.into_iter().map(|(index, piece)| (columns[index], piece)).collect())
    }

    /// Unless another column has the whole time.
    fn date_and_clock(&self) -> Option<Vec<(usize, Piece)>> {
        let mut pieces = self.date().map(|day| vec![(day, Piece::Date)]).or_else(|| self.ymd())?;
        let day = pieces.last()?.0;
        pieces.extend(
            self.clock(day)
                .or_else(|| self.hms())
                .or_else(|| self.only_clock(day))
                .unwrap_or_default(),
        );
        let mut others = self.all().filter(|column| pieces.iter().all(|it| it.0 != *column));
        (!others.any(|column| self.is_whole(column))).then_some(pieces)
    }

    fn date(&self) -> Option<usize> {
        let table = self.table;
        let mut days: Vec<_> = self.all().filter(|&column| table.holds(column, is_day)).collect();
        days.retain(|&column| !table.is_named(column, CLOCK_NAMES));
        if days.len() != 1 {
            let named = self.all().filter(|&column| table.is_named(column, DAY_NAMES));
            days = named.filter(|column| self.pattern.is_some() || days.contains(column)).collect();
        }
        days.pop().filter(|_| days.is_empty())
    }

    fn ymd(&self) -> Option<Vec<(usize, Piece)>> {
        let year = self.counter(&["year", "yr", "yyyy", "yy", "jahr"], 9999)?;
        let day = self.counter(&["day", "dy", "dd", "tag"], 31)?;
        // `mm` is the month only between the year and the day, or in `MM,DD,YY`.
        let is_month = |column: usize| self.counts(column, &["mm"], 12, without_zero_fraction);
        let month = self
            .counter(&["month", "mo", "mon", "monat"], 12)
            .or_else(|| self.counter_after(year.min(day), &["mm"], 12))
            .or_else(|| day.checked_sub(1).filter(|&it| year == day + 1 && is_month(it)))?;
        let has_dates = self.all().any(|column| self.table.holds(column, dates::is_date));
        let pieces = [(year, Piece::Year), (month, Piece::MonthOrDay), (day, Piece::MonthOrDay)];
        (!has_dates && self.pattern.is_none()).then(|| pieces.into())
    }

    fn clock(&self, day: usize) -> Option<Vec<(usize, Piece)>> {
        let table = self.table;
        let is_clock = |&column: &usize| {
            let is_named = table.is_named(column, CLOCK_NAMES);
            let is_beside = column == day + 1 && table.header.names[column].is_empty();
            let has_clocks = || table.holds(column, |cell| dates::is_clock(without_day_zero(cell)));
            let fits_pattern = || self.pattern.is_some() && self.hms().is_none();
            column != day && (is_named && fits_pattern() || (is_named || is_beside) && has_clocks())
        };
        let clock = self.all().find(is_clock)?;
        let ends_at_minutes = |cell: &[u8]| matches!(cell, [_, b':', _, _] | [_, _, b':', _, _]);
        let lacks_seconds = self.pattern.is_none() && table.holds(clock, ends_at_minutes);
        let second = self.second(clock).filter(|_| lacks_seconds);
        Some(
            [(clock, Piece::Clock)]
                .into_iter()
                .chain(second.map(|it| (it, Piece::Sixtieths)))
                .collect(),
        )
    }

    /// The only column of times of day, if its name or its cells show that it goes with the date.
    /// It might also hold sunrises or durations, but those come once a day.
    fn only_clock(&self, day: usize) -> Option<Vec<(usize, Piece)>> {
        let table = self.table;
        let mut clocks = self.all().filter(|&column| table.holds(column, dates::starts_with_clock));
        let (Some(clock), None) = (clocks.next(), clocks.next()) else { return None };
        let name = &table.names[clock];
        let is_named = stated_zone::find(name).is_some()
            || names::is_time_name(name)
            || clock.abs_diff(day) == 1 && names::mentions_time(name);
        let pairs =
            table.header.sample.windows(2).filter(|pair| pair[0].get(day) == pair[1].get(day));
        let since_midnight = |row: &[String]| dates::clock(row.get(clock)?.as_bytes());
        let steps: Vec<_> = pairs
            .map(|pair| since_midnight(&pair[0]).cmp(&since_midnight(&pair[1])))
            .filter(|step| step.is_ne())
            .collect();
        let runs_one_way = steps.len() > 1 && steps.iter().all(|step| *step == steps[0]);
        let is_wanted = self.allows(&['H', 'I', 'k', 'l', 'R', 'T']);
        (is_wanted && (is_named || runs_one_way)).then(|| vec![(clock, Piece::Clock)])
    }

    fn hms(&self) -> Option<Vec<(usize, Piece)>> {
        let hour = self.counter(HOUR_NAMES, 24).filter(|_| self.allows(&['H', 'I', 'k', 'l']))?;
        // Elsewhere, or beside another statistic, `min` is a minimum.
        let statistics = ["max", "maximum", "avg", "average", "mean", "median"];
        let is_minimum = self.all().any(|column| self.table.is_named(column, &statistics));
        // `mm` is also rain, so it counts only after `hh`.
        let short = ["mm", "min", "mins", "mn", "mi", "minutes"];
        let short = if self.table.is_named(hour, &["hh"]) { &short[..] } else { &short[1..] };
        let minute = self
            .counter(&["minute", "minuto"], 59)
            .or_else(|| self.counter_after(hour, short, 59).filter(|_| !is_minimum))
            .filter(|_| self.allows(&['M']));
        let second = minute.and_then(|minute| self.second(minute));
        let (first, rest) = match (self.pattern, minute) {
            (Some(_), _) => (Piece::Word, Piece::Word),
            (None, Some(_)) => (Piece::Word, Piece::Sixtieths),
            (None, None) => (Piece::WholeHour, Piece::Sixtieths),
        };
        let smaller = minute.into_iter().chain(second).map(|column| (column, rest));
        Some([(hour, first)].into_iter().chain(smaller).collect())
    }

    /// The one column with both a date and a time of day.
    fn whole(&self) -> Option<Vec<(usize, Piece)>> {
        let mut found: Vec<_> = self.all().filter(|&column| self.is_whole(column)).collect();
        if found.is_empty() && self.wanted.is_none() {
            found.extend(self.all().filter(|&column| self.table.holds(column, dates::is_date)));
        }
        let [column] = found[..] else { return None };
        Some(vec![(column, Piece::Start)])
    }

    /// The column of milliseconds, if it comes just after a time that ends at whole seconds.
    fn millisecond(&self, time: &Joined) -> Option<usize> {
        let column = self.counter_after(time.columns().last()?, MILLISECOND_NAMES, 999)?;
        let times: Vec<_> =
            self.table.header.sample.iter().filter_map(|row| time.of(row)).collect();
        let fitting = times.iter().filter_map(|time| end_of_seconds(time)).count();
        (self.pattern.is_none() && 2 * fitting > times.len()).then_some(column)
    }

    /// The column of zones just after a time that has none, as in the USGS's `tz_cd`.
    fn zone(&self, time: &Joined) -> Option<usize> {
        let column = time.columns().max()? + 1;
        let is_zone = |cell: &[u8]| {
            cell.iter().all(u8::is_ascii_uppercase)
                && str::from_utf8(cell).is_ok_and(|word| stated_zone::find(word).is_some())
        };
        let first = self.table.header.sample.iter().find_map(|row| time.of(row))?;
        let is_local =
            Written::parse(&first).is_some_and(|it| it.clock.is_some() && it.offset.is_none());
        (is_local && self.pattern.is_none() && self.table.holds(column, is_zone)).then_some(column)
    }

    /// The column of AM and PM, if the time so far is on a twelve-hour clock.
    fn half(&self, time: &Joined) -> Option<usize> {
        let mut halves = self.all().filter(|&column| self.table.holds(column, dates::is_half));
        let times: Vec<_> =
            self.table.header.sample.iter().filter_map(|row| time.of(row)).collect();
        let has_clock = |time: &Vec<u8>| Written::parse(time).is_some_and(|it| it.clock.is_some());
        let is_needed = match self.pattern {
            Some(_) => self.allows(&['p', 'P']) && !times.iter().any(|it| dates::has_half(it)),
            None => {
                times.iter().any(has_clock) && dates::lack_half(times.iter().map(Vec::as_slice))
            }
        };
        halves.next().filter(|_| is_needed && !time.0.is_empty() && halves.next().is_none())
    }
}

/// A date with no time of day, or with a spreadsheet's midnight.
fn is_day(cell: &[u8]) -> bool {
    dates::is_date(&[without_midnight(cell), b" 0:00"].concat())
}

/// Where a time's whole seconds end, unless a fraction follows. It may count them from 1970.
fn end_of_seconds(time: &[u8]) -> Option<usize> {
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

pub(super) fn without_day_zero(clock: &[u8]) -> &[u8] {
    match DAY_ZERO.iter().find_map(|day| clock.strip_prefix(day.as_bytes())) {
        Some([]) => b"0:00",
        Some([b' ' | b'T', rest @ ..]) => rest,
        _ => clock,
    }
}

/// Data frames write `7.0` in a column of integers that has gaps.
fn without_zero_fraction(cell: &[u8]) -> &[u8] {
    let whole = cell.strip_suffix(b".0").or_else(|| cell.strip_suffix(b",0"));
    whole.filter(|whole| whole.iter().all(u8::is_ascii_digit)).unwrap_or(cell)
}

fn whole_part(number: &[u8]) -> &[u8] {
    number.split(|byte| matches!(byte, b'.' | b',')).next().unwrap_or(number)
}
