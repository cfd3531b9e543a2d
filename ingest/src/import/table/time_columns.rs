//! Finds the columns that hold a table's time, and what the header says about them.

use foldhash::HashMap;
use jiff::tz::TimeZone;
use sonde_model::ReadingsSpec;

use super::columns::{Columns, numbered};
use super::header::Header;
use super::joined_time::{
    JoinedTime, Piece, end_of_seconds, is_day, whole_part, without_zero_fraction,
};
use crate::dates::{self, DateOrder, WrittenTime, without_day_zero};
use crate::import::{ImportOptions, stated_zone};
use crate::names::{self, CLOCK_NAMES, DAY_NAMES, HOUR_NAMES};

/// The name of a date and a time of day, once they are joined.
pub(crate) const JOINED_NAME: &str = "timestamp";
/// `ms` and the plural are left out, since they are as often a duration that was measured.
const MILLISECOND_NAMES: &[&str] = &["millisecond", "millisekunde"];

/// What the user or the collection says about the time.
#[derive(Clone, Copy)]
pub(crate) struct TimeHints<'a> {
    /// The field that it is stored in.
    field: Option<&'a str>,
    /// The columns of its date and its time of day.
    columns: Option<&'a [String; 2]>,
    /// Whether the user named the time zone.
    has_zone: bool,
    /// With a `strptime` pattern, the names of columns are enough to go by.
    pub pattern: Option<&'a str>,
}

impl<'a> TimeHints<'a> {
    pub(crate) fn new(field: Option<&'a String>, options: &'a ImportOptions) -> Self {
        Self {
            field: field.map(String::as_str),
            columns: options.time_columns.as_ref(),
            has_zone: options.timezone.is_some(),
            pattern: options.time_format.as_deref().filter(|format| format.contains('%')),
        }
    }
}

impl Columns {
    /// Makes one field of a time that has several columns, and says so.
    pub(crate) fn join_time(&mut self, hints: TimeHints<'_>) -> Result<Vec<String>, String> {
        self.joined =
            Search { table: self, wanted: hints.field, pattern: hints.pattern }.run(hints)?;
        let Some(first) = self.joined.columns().next() else { return Ok(Vec::new()) };
        let usual = if self.joined.keeps_name() { &self.names[first] } else { JOINED_NAME };
        let name = hints.field.unwrap_or(usual).to_owned();
        let taken = self.joined.columns().map(|column| std::mem::take(&mut self.names[column]));
        let mut taken: Vec<_> = taken.map(|name| format!("{name:?}")).collect();
        let last = taken.pop().unwrap_or_default();
        let mut notes =
            vec![format!("The columns {} and {last} are joined as {name:?}.", taken.join(", "))];
        if let Some(other) = self.position(&name) {
            self.names[other] = numbered(&name, |name| self.position(name).is_some());
            notes.push(format!("The column {name:?} is stored as {:?}.", self.names[other]));
        }
        self.names[first] = name;
        Ok(notes)
    }

    /// The order that the header states for dates: `Date (MM/DD/YYYY)`.
    pub(crate) fn date_order(&self, time_field: &str) -> Option<DateOrder> {
        let time = self.position(time_field)?;
        let label =
            names::normalize(&[&*self.header.names[time], &self.header.units[time]].concat());
        let mut patterns = ["ddmmyy", "mmddyy", "yymmdd"].into_iter().zip(DateOrder::ALL);
        patterns.find(|(pattern, _)| label.contains(pattern)).map(|(_, order)| order)
    }

    /// Refuses a time that seems to go on in another column.
    pub(crate) fn check_time_is_whole(&self, spec: &ReadingsSpec) -> Result<(), String> {
        let Some(column) = self.rest_of_time(spec) else { return Ok(()) };
        Err(format!(
            "its rows share their device and time, and differ in {:?}; if that is the rest of the \
             time, rename it minute, second or millisecond; if it tells devices apart, add it with \
             --device-field; or if later rows correct earlier ones, say so with --time-field {:?}",
            self.names[column], spec.time_field
        ))
    }

    /// The column after the time, if it seems to carry it on under a name that does not say so for
    /// sure: it is all that tells apart rows that would otherwise overwrite each other.
    fn rest_of_time(&self, spec: &ReadingsSpec) -> Option<usize> {
        let named = |field: &String| self.position(field);
        let next = 1 + self.joined.columns().last().or_else(|| named(&spec.time_field))?;
        let is_coarse =
            matches!(self.joined.0.last(), Some((_, Piece::WholeHour | Piece::Sixtieths)));
        let limit = match self.names.get(next).map(|name| names::normalize(name))?.as_str() {
            "ms" | "msec" | "millis" | "milliseconds" => 1000,
            name if MILLISECOND_NAMES.contains(&name) => 1000,
            _ => is_coarse.then_some(60)?,
        };
        let identity: Vec<_> =
            spec.identity().filter_map(named).chain(self.joined.columns()).collect();
        let rows = &self.header.sample;
        let mut latest = HashMap::default();
        let mut repeats = 0;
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

    /// The zone that the header states for times that have none, and its name.
    pub(crate) fn zone(&self, time_field: &str) -> Result<Option<(TimeZone, String)>, String> {
        let Some(time) = self.position(time_field) else {
            return Ok(None);
        };
        let Header { names, units, titles, .. } = &self.header;
        let is_joined = self.joined.place(time).is_some();
        let columns = self.joined.columns().skip(1).filter(|_| is_joined).chain([time]);
        let labels = columns.flat_map(|column| [&names[column], &units[column]]);
        let tells_zone = |title: &&String| {
            let title = names::normalize(title);
            let has = |words: &[&str]| words.iter().any(|word| title.contains(word));
            has(&["timezone", "utcoffset", "gmtoffset"])
                || has(&["timesare", "timesin", "stampsare", "stampsin"]) && has(&["utc", "gmt"])
        };
        let titles = titles.iter().filter(tells_zone);
        let titles = titles.map(|title| stated_zone::find(title).unwrap_or(Err(title)));
        let needs_none = |cell: &[u8]| match WrittenTime::parse(cell) {
            Some(written) => written.offset.is_some(),
            None => str::from_utf8(cell).is_ok_and(|it| it.parse::<f64>().is_ok_and(|it| it > 1e8)),
        };
        match labels.filter_map(|label| stated_zone::find(label)).chain(titles).next() {
            Some(Err(_)) if !is_joined && self.holds(time, needs_none) => Ok(None),
            found => found.transpose().map_err(|label| {
                format!(
                    "{label:?} does not say exactly which time zone it means; give --timezone a \
                     name like America/New_York or an offset like -05:00"
                )
            }),
        }
    }
}

/// Some columns of a time, in the order that it is written.
type Pieces = Vec<(usize, Piece)>;

/// The search for a time's columns, by their names and their first cells.
struct Search<'t> {
    table: &'t Columns,
    wanted: Option<&'t str>,
    pattern: Option<&'t str>,
}

impl Search<'_> {
    /// Finds nothing if one column holds the whole time.
    fn run(&self, hints: TimeHints<'_>) -> Result<JoinedTime, String> {
        let mut joined = JoinedTime(match hints.columns {
            Some(names) => self.named(names)?,
            None => self.date_and_clock().or_else(|| self.whole()).unwrap_or_default(),
        });
        joined.0.extend(self.millisecond(&joined).map(|column| (column, Piece::Thousandths)));
        joined.0.extend(self.am_pm(&joined).map(|column| (column, Piece::Word)));
        let zone = self.zone(&joined).filter(|_| !hints.has_zone);
        joined.0.extend(zone.map(|column| (column, Piece::Zone)));
        Ok(if joined.0.len() > 1 { joined } else { JoinedTime::default() })
    }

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
        let cells = || self.table.sample(column);
        self.all().contains(&column)
            && self.table.is_named(column, usual)
            // A few may be damaged.
            && 4 * cells().filter(|cell| fits(cell)).count() >= 3 * cells().count().max(1)
    }

    fn is_whole(&self, column: usize) -> bool {
        let name = &self.table.names[column];
        match self.wanted {
            Some(field) => names::are_alike(name, field),
            None => names::is_among(name, names::SURE_TIME_NAMES),
        }
    }

    /// The columns that the user named, in either order.
    fn named(&self, wanted: &[String; 2]) -> Result<Pieces, String> {
        let table = self.table;
        let all = &table.names;
        let find = |name: &String| {
            let alike = || all.iter().position(|other| names::are_alike(other, name));
            let found = table.position(name).or_else(alike);
            found.ok_or_else(|| format!("it has no column {name:?} for --time-field, but {all:?}"))
        };
        let columns = [find(&wanted[0])?, find(&wanted[1])?];
        if columns[0] == columns[1] {
            return Err(format!("--time-field names {:?} twice; give it once", all[columns[0]]));
        }
        let cells = columns.map(|column| table.sample(column).collect());
        Ok(JoinedTime::of_pair(columns, cells, self.pattern.is_some()).0)
    }

    /// A date and its time of day, unless another column has the whole time.
    fn date_and_clock(&self) -> Option<Pieces> {
        let mut pieces = self.date().map(|day| vec![(day, Piece::Date)]).or_else(|| self.ymd())?;
        let day = pieces.last()?.0;
        let clock = self.clock(day).or_else(|| self.hms()).or_else(|| self.only_clock(day));
        pieces.extend(clock.unwrap_or_default());
        let mut others = self.all().filter(|column| pieces.iter().all(|it| it.0 != *column));
        (!others.any(|column| self.is_whole(column))).then_some(pieces)
    }

    /// The one column of dates.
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

    /// The columns of a year, a month and a day.
    fn ymd(&self) -> Option<Pieces> {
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

    /// The column that is named like a time of day, and any column of its seconds.
    fn clock(&self, day: usize) -> Option<Pieces> {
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
        let second = second.map(|column| (column, Piece::Sixtieths));
        Some([(clock, Piece::Clock)].into_iter().chain(second).collect())
    }

    /// The only column of times of day, if its name or its cells show that it goes with the date.
    /// It might also hold sunrises or durations, but those come once a day.
    fn only_clock(&self, day: usize) -> Option<Pieces> {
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

    /// The columns of an hour, and of any minute and second.
    fn hms(&self) -> Option<Pieces> {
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
    fn whole(&self) -> Option<Pieces> {
        let mut found: Vec<_> = self.all().filter(|&column| self.is_whole(column)).collect();
        if found.is_empty() && self.wanted.is_none() {
            found.extend(self.all().filter(|&column| self.table.holds(column, dates::is_date)));
        }
        let [column] = found[..] else { return None };
        Some(vec![(column, Piece::Start)])
    }

    /// The times that the first rows have in these columns.
    fn times(&self, time: &JoinedTime) -> Vec<Vec<u8>> {
        self.table.header.sample.iter().filter_map(|row| time.of(row)).collect()
    }

    /// The column of milliseconds, if it comes just after a time that ends at whole seconds.
    fn millisecond(&self, time: &JoinedTime) -> Option<usize> {
        let column = self.counter_after(time.columns().last()?, MILLISECOND_NAMES, 999)?;
        let times = self.times(time);
        let fitting = times.iter().filter_map(|time| end_of_seconds(time)).count();
        (self.pattern.is_none() && 2 * fitting > times.len()).then_some(column)
    }

    /// The column of zones just after a time that has none, as in the USGS's `tz_cd`.
    fn zone(&self, time: &JoinedTime) -> Option<usize> {
        let column = time.columns().max()? + 1;
        let is_zone = |cell: &[u8]| {
            cell.iter().all(u8::is_ascii_uppercase)
                && str::from_utf8(cell).is_ok_and(|word| stated_zone::find(word).is_some())
        };
        let first = self.times(time).into_iter().next()?;
        let is_local =
            WrittenTime::parse(&first).is_some_and(|it| it.clock.is_some() && it.offset.is_none());
        (is_local && self.pattern.is_none() && self.table.holds(column, is_zone)).then_some(column)
    }

    /// The column of AM and PM, if the time so far is on a twelve-hour clock.
    fn am_pm(&self, time: &JoinedTime) -> Option<usize> {
        let mut halves = self.all().filter(|&column| self.table.holds(column, dates::is_am_pm));
        let times = self.times(time);
        let has_clock =
            |time: &Vec<u8>| WrittenTime::parse(time).is_some_and(|it| it.clock.is_some());
        let is_needed = match self.pattern {
            Some(_) => self.allows(&['p', 'P']) && !times.iter().any(|it| dates::has_am_pm(it)),
            None => {
                times.iter().any(has_clock) && dates::lack_am_pm(times.iter().map(Vec::as_slice))
            }
        };
        halves.next().filter(|_| is_needed && !time.0.is_empty() && halves.next().is_none())
    }
}
