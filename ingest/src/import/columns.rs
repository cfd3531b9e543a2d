//! A table's columns: what each is called, and which of them hold the time.

use jiff::tz::TimeZone;
use sonde_model::ReadingsSpec;

use super::header::Header;
use super::joining::Joined;
use super::numbers::Notation;
use super::{cells, stated_zone};
use crate::dates::Written;
use crate::names;

/// The name of a date and a time of day, once they are joined.
const JOINED: &str = "timestamp";

#[derive(Clone, Debug)]
pub(super) struct Columns {
    pub header: Header,
    /// As they are stored.
    pub names: Vec<String>,
    /// A row may leave out the unnamed columns after these.
    pub required: usize,
    pub joined: Joined,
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
        Self { header, names, required, joined: Joined::default(), notations }
    }

    /// The names of the fields that its rows may have.
    pub(super) fn fields(&self) -> Vec<String> {
        let named = (0..self.required)
            .filter(|&index| self.joined.place(index).is_none_or(|place| place == 0));
        named.map(|index| self.names[index].clone()).collect()
    }

    /// How many of a column's first cells, up to `most`, pass a test, and how many there are.
    pub(super) fn tally(
        &self,
        column: usize,
        most: usize,
        test: impl Fn(&[u8]) -> bool,
    ) -> (usize, usize) {
        let cells = self.header.sample.iter().filter_map(|row| Some(row.get(column)?.as_bytes()));
        let cells = cells.filter(|cell| !cells::is_missing(cell)).take(most);
        cells.fold((0, 0), |(passed, all), cell| (passed + usize::from(test(cell)), all + 1))
    }

    /// Whether most of the first cells in a column pass a test.
    pub(super) fn holds(&self, column: usize, test: impl Fn(&[u8]) -> bool) -> bool {
        let (passed, all) = self.tally(column, 32, test);
        2 * passed > all
    }

    pub(super) fn is_named(&self, column: usize, usual: &[&str]) -> bool {
        names::is_among(names::undecorated(&self.names[column]), &[usual])
    }

    /// Makes one field of a time that has several columns. `wanted` is the time field, if that is
    /// known, and `pattern` the user's for it.
    pub(super) fn join_time(
        &mut self,
        wanted: Option<&str>,
        pattern: Option<&str>,
    ) -> Option<String> {
        self.joined = Joined::find(self, wanted, pattern);
        let first = self.joined.columns().next()?;
        let usual = if self.joined.keeps_name() { &self.names[first] } else { JOINED };
        let name = wanted.unwrap_or(usual).to_owned();
        let taken = self.joined.columns().map(|column| std::mem::take(&mut self.names[column]));
        let mut taken: Vec<_> = taken.map(|name| format!("{name:?}")).collect();
        let last = taken.pop()?;
        let note = format!("The columns {} and {last} are joined as {name:?}.", taken.join(", "));
        self.names[first] = name;
        Some(note)
    }

    /// Refuses a time that seems to go on in another column.
    pub(super) fn check_whole(&self, spec: &ReadingsSpec) -> Result<(), String> {
        let Some(column) = self.joined.sequel(self, spec) else { return Ok(()) };
        Err(format!(
            "its rows share their device and time, and differ in {:?}; if that is the rest of the \
             time, rename it minute, second or millisecond; if it tells devices apart, add it with \
             --device-field; or if later rows correct earlier ones, say so with --time-field {:?}",
            self.names[column], spec.time_field
        ))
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
        let is_joined = self.joined.place(time).is_some();
        let columns = self.joined.columns().skip(1).filter(|_| is_joined).chain([time]);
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
