//! A table's columns: what each is called, and which of them hold the time.

use jiff::tz::TimeZone;
use sonde_model::ReadingsSpec;

use super::column_type::ColumnRule;
use super::header::Header;
use super::joining::{Joined, Wanted};
use super::numbers::Notation;
use super::{cells, stated_zone};
use crate::dates::{DateOrder, Written};
use crate::names;

/// The name of a date and a time of day, once they are joined.
pub(super) const JOINED: &str = "timestamp";

#[derive(Clone, Debug)]
pub(super) struct Columns {
    pub header: Header,
    /// As they are stored.
    pub names: Vec<String>,
    /// How many columns there are, up to the last that has a name.
    pub named: usize,
    /// The fewest cells in any of the first rows, and at most `named`.
    pub shortest_row: usize,
    pub joined: Joined,
    pub rules: Vec<ColumnRule>,
    /// The columns that tell series apart.
    pub series_columns: Vec<usize>,
    pub has_numbers: Vec<bool>,
    pub notations: Vec<Notation>,
}

impl Columns {
    pub(super) fn new(mut header: Header) -> Self {
        let mut taken: foldhash::HashSet<_> = header.names.iter().cloned().collect();
        let mut seen = foldhash::HashSet::default();
        let mut names = Vec::new();
        for (index, name) in header.names.iter().enumerate() {
            if !name.is_empty() && seen.insert(name) {
                names.push(name.clone());
                continue;
            }
            let free = match name.as_str() {
                "" => unused(format!("column{}", index + 1), |name| taken.contains(name)),
                _ => numbered(name, |name| taken.contains(name)),
            };
            if !name.is_empty() {
                header.notes.push(format!("Another column {name:?} is stored as {free:?}."));
            }
            taken.insert(free.clone());
            names.push(free);
        }
        let last_named = header.names.iter().rposition(|name| !name.is_empty());
        let named = last_named.map_or(names.len(), |last| last + 1);
        // The last of them may be the one that is cut off.
        let rows = header.sample.iter().rev().skip(usize::from(header.sample.len() > 1));
        let lengths = rows.map(Vec::len).filter(|&length| length > 0);
        Self {
            shortest_row: lengths.fold(named, usize::min),
            rules: vec![ColumnRule::default(); names.len()],
            series_columns: Vec::new(),
            notations: vec![Notation::Shown(super::Decimal::Point); names.len()],
            has_numbers: vec![false; names.len()],
            joined: Joined::default(),
            header,
            names,
            named,
        }
    }

    /// The field for the text in a column of numbers.
    pub(super) fn text_field(&self, column: usize) -> String {
        unused(format!("{}_text", self.names[column]), |name| {
            self.names.iter().any(|it| it == name)
        })
    }

    /// The names of the fields that its rows may have.
    pub(super) fn fields(&self) -> Vec<String> {
        let named = (0..self.named)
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

    /// Makes one field of a time that has several columns, and says so.
    pub(super) fn join_time(&mut self, wanted: Wanted<'_>) -> Result<Vec<String>, String> {
        self.joined = Joined::find(self, wanted)?;
        let Some(first) = self.joined.columns().next() else { return Ok(Vec::new()) };
        let usual = if self.joined.keeps_name() { &self.names[first] } else { JOINED };
        let name = wanted.field.unwrap_or(usual).to_owned();
        let taken = self.joined.columns().map(|column| std::mem::take(&mut self.names[column]));
        let mut taken: Vec<_> = taken.map(|name| format!("{name:?}")).collect();
        let last = taken.pop().unwrap_or_default();
        let mut notes =
            vec![format!("The columns {} and {last} are joined as {name:?}.", taken.join(", "))];
        if let Some(other) = self.names.iter().position(|other| *other == name) {
            self.names[other] = numbered(&name, |name| self.names.iter().any(|it| it == name));
            notes.push(format!("The column {name:?} is stored as {:?}.", self.names[other]));
        }
        self.names[first] = name;
        Ok(notes)
    }

    /// The order that the header states for dates: `Date (MM/DD/YYYY)`.
    pub(super) fn date_order(&self, time_field: &str) -> Option<DateOrder> {
        let time = self.names.iter().position(|name| name == time_field)?;
        let label = names::plain(&[&*self.header.names[time], &self.header.units[time]].concat());
        let mut patterns = ["ddmmyy", "mmddyy", "yymmdd"].into_iter().zip(DateOrder::ALL);
        patterns.find(|(pattern, _)| label.contains(pattern)).map(|(_, order)| order)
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

    /// Puts underscores for the dots in a column's name, and returns the new name.
    pub(super) fn flatten(&mut self, name: &str) -> Option<String> {
        let column = self.names.iter().position(|it| it == name && it.contains('.'))?;
        let flat = unused(name.replace('.', "_"), |name| self.names.iter().any(|it| it == name));
        self.names[column].clone_from(&flat);
        Some(flat)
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

/// `name`, with as many `_` after it as set it apart.
fn unused(mut name: String, is_taken: impl Fn(&str) -> bool) -> String {
    while is_taken(&name) {
        name.push('_');
    }
    name
}

/// The first free one of `name_2`, `name_3` and so on.
fn numbered(name: &str, is_taken: impl Fn(&str) -> bool) -> String {
    let mut names = (2..).map(|count| format!("{name}_{count}"));
    names.find(|name| !is_taken(name)).unwrap_or_default()
}
