//! A table's columns: what each is called, and which of them hold the time.

use jiff::tz::TimeZone;

use super::header::Header;
use super::numbers::Notation;
use super::{cells, stated_zone};
use crate::dates::{self, Written};
use crate::names::{self, CLOCK_NAMES, DAY_NAMES};

/// The name of a date and a time of day, once they are joined.
const JOINED: &str = "timestamp";

/// The columns of a date and of its time of day.
#[derive(Clone, Copy, Debug)]
pub(super) struct Pair {
    pub day: usize,
    pub clock: usize,
}

#[derive(Clone, Debug)]
pub(super) struct Columns {
    pub header: Header,
    /// As they are stored.
    pub names: Vec<String>,
    /// A row may leave out the unnamed columns after these.
    pub required: usize,
    /// The day's column stands for both.
    pub pair: Option<Pair>,
    pub notations: Vec<Notation>,
}

impl Columns {
    pub(super) fn new(header: Header) -> Self {
        let name = |(index, name): (usize, &String)| {
            let mut made_up = format!("column{}", index + 1);
            while name.is_empty() && header.names.contains(&made_up) {
                made_up.push('_');
            }
            if name.is_empty() { made_up } else { name.clone() }
        };
        let names: Vec<_> = header.names.iter().enumerate().map(name).collect();
        let last_named = header.names.iter().rposition(|name| !name.is_empty());
        let required = last_named.map_or(names.len(), |last| last + 1);
        let notations = vec![Notation::Shown(super::Decimal::Point); names.len()];
        Self { header, names, required, pair: None, notations }
    }

    /// The names of the fields that its rows may have.
    pub(super) fn fields(&self) -> Vec<String> {
        let named = (0..self.required).filter(|&index| !self.is_clock(index));
        named.map(|index| self.names[index].clone()).collect()
    }

    #[inline]
    pub(super) fn is_clock(&self, column: usize) -> bool {
        self.pair.is_some_and(|pair| pair.clock == column)
    }

    /// Whether most of the first cells in a column pass a test.
    fn holds(&self, column: usize, test: impl Fn(&[u8]) -> bool) -> bool {
        let cells = self.header.sample.iter().filter_map(|row| Some(row.get(column)?.as_bytes()));
        let cells: Vec<_> = cells.filter(|cell| !cells::is_missing(cell)).take(32).collect();
        2 * cells.iter().filter(|cell| test(cell)).count() > cells.len()
    }

    fn is_named(&self, column: usize, usual: &[&str]) -> bool {
        names::is_among(names::undecorated(&self.names[column]), &[usual])
    }

    /// Joins a date and a time of day, unless another column has the whole time. `wanted` is the
    /// time field, if that is known. With `has_pattern`, the columns' names are enough.
    pub(super) fn join_time(&mut self, wanted: Option<&str>, has_pattern: bool) -> Option<String> {
        let all = || 0..self.names.len();
        let is_day = |cell: &[u8]| dates::is_date(&[without_midnight(cell), b" 0:00"].concat());
        let mut days: Vec<_> = all().filter(|&column| self.holds(column, is_day)).collect();
        days.retain(|&column| !self.is_named(column, CLOCK_NAMES));
        if days.len() != 1 {
            let named = all().filter(|&column| self.is_named(column, DAY_NAMES));
            days = named.filter(|column| has_pattern || days.contains(column)).collect();
        }
        let [day] = days[..] else { return None };
        let is_clock = |&column: &usize| {
            let is_named = self.is_named(column, CLOCK_NAMES);
            let is_beside = column == day + 1 && self.header.names[column].is_empty();
            let has_clocks = || self.holds(column, dates::is_clock);
            column != day && (is_named && has_pattern || (is_named || is_beside) && has_clocks())
        };
        let clock = all().find(is_clock)?;
        let is_whole = |column: usize| match wanted {
            Some(field) => names::are_alike(&self.names[column], field),
            None => names::is_among(&self.names[column], names::SURE_TIME_NAMES),
        };
        if all().any(|column| column != day && column != clock && is_whole(column)) {
            return None;
        }
        let joined = wanted.unwrap_or(JOINED);
        let note = format!(
            "The columns {:?} and {:?} are joined as {joined:?}.",
            self.names[day], self.names[clock]
        );
        (self.names[day], self.names[clock]) = (joined.into(), String::new());
        self.pair = Some(Pair { day, clock });
        Some(note)
    }

    /// Gives a field's name to the one column that has it in another spelling: `Device ID`.
    pub(super) fn adopt(&mut self, field: &str) -> Option<String> {
        let mut alike = self.names.iter_mut().filter(|name| names::are_alike(name, field));
        let (Some(name), None) = (alike.next(), alike.next()) else { return None };
        let before = std::mem::replace(name, field.into());
        (before != field).then(|| format!("The column {before:?} is stored as {field:?}."))
    }

    /// The zone that the header states for times that have none, and its name.
    pub(super) fn zone(&self, time_field: &str) -> Result<Option<(TimeZone, String)>, String> {
        let Some(time) = self.names.iter().position(|name| name == time_field) else {
            return Ok(None);
        };
        let Header { names, units, titles, .. } = &self.header;
        let clock = self.pair.filter(|pair| pair.day == time).map(|pair| pair.clock);
        let columns = clock.into_iter().chain([time]);
        let labels = columns.flat_map(|column| [&names[column], &units[column]]);
        let tells_zone = |title: &&String| {
            let title = names::plain(title);
            ["timezone", "utcoffset", "gmtoffset"].iter().any(|words| title.contains(words))
                || ["timesare", "timesin", "stampsare", "stampsin"]
                    .iter()
                    .any(|it| title.contains(it))
                    && ["utc", "gmt"].iter().any(|zone| title.contains(zone))
        };
        let titles = titles.iter().filter(tells_zone);
        let titles = titles.map(|title| stated_zone::find(title).unwrap_or(Err(title)));
        let needs_none = |cell: &[u8]| match Written::parse(cell) {
            Some(written) => written.offset.is_some(),
            None => str::from_utf8(cell).is_ok_and(|it| it.parse::<f64>().is_ok_and(|it| it > 1e8)),
        };
        match labels.filter_map(|label| stated_zone::find(label)).chain(titles).next() {
            Some(Err(_)) if clock.is_none() && self.holds(time, needs_none) => Ok(None),
            found => found.transpose().map_err(|label| {
                format!(
                    "{label:?} does not say exactly which time zone it means; give --timezone a \
                     name like America/New_York or an offset like -05:00"
                )
            }),
        }
    }
}

/// A spreadsheet may write a time of day in a column of dates.
pub(super) fn without_midnight(day: &[u8]) -> &[u8] {
    let midnights = [" 00:00:00", "T00:00:00", " 00:00", " 0:00", " 12:00:00 AM"];
    midnights.iter().find_map(|midnight| day.strip_suffix(midnight.as_bytes())).unwrap_or(day)
}
