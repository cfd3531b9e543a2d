//! A table's columns, and the names that they are stored under.

use super::cells;
use super::header::Header;
use super::joined_time::JoinedTime;
use crate::names;

pub(crate) struct Columns {
    pub header: Header,
    /// As they are stored.
    pub names: Vec<String>,
    /// How many columns there are, up to the last that has a name.
    pub named: usize,
    /// The fewest cells in any of the first rows, and at most `named`.
    pub shortest_row: usize,
    pub(super) joined: JoinedTime,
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
            joined: JoinedTime::default(),
            header,
            names,
            named,
        }
    }

    pub(super) fn position(&self, name: &str) -> Option<usize> {
        self.names.iter().position(|other| other == name)
    }

    /// The field for the text in a column of numbers.
    pub(super) fn text_field(&self, column: usize) -> String {
        unused(format!("{}_text", self.names[column]), |name| self.position(name).is_some())
    }

    /// The names of the fields that its rows may have.
    pub(crate) fn fields(&self) -> Vec<String> {
        let named = (0..self.named)
            .filter(|&index| self.joined.place(index).is_none_or(|place| place == 0));
        named.map(|index| self.names[index].clone()).collect()
    }

    /// A column's cells in the first rows, without the missing ones.
    pub(super) fn sample(&self, column: usize) -> impl Iterator<Item = &[u8]> {
        let cells = self.header.sample.iter().filter_map(move |row| row.get(column));
        cells.map(String::as_bytes).filter(|cell| !cells::is_missing(cell))
    }

    /// Whether most of the first cells in a column pass a test.
    pub(super) fn holds(&self, column: usize, test: impl Fn(&[u8]) -> bool) -> bool {
        let first = || self.sample(column).take(32);
        2 * first().filter(|cell| test(cell)).count() > first().count()
    }

    pub(super) fn is_named(&self, column: usize, usual: &[&str]) -> bool {
        names::is_among(names::undecorated(&self.names[column]), &[usual])
    }

    /// Gives a field's name to the one column that has it in another spelling: `Device ID`.
    pub(crate) fn adopt(&mut self, field: &str) -> Option<String> {
        let mut alike = self.names.iter_mut().filter(|name| names::are_alike(name, field));
        let (Some(name), None) = (alike.next(), alike.next()) else { return None };
        let before = std::mem::replace(name, field.into());
        (before != field).then(|| format!("The column {before:?} is stored as {field:?}."))
    }

    /// Puts underscores for the dots in a column's name, and returns the new name.
    pub(crate) fn flatten(&mut self, name: &str) -> Option<String> {
        let column = self.position(name).filter(|_| name.contains('.'))?;
        let flat = unused(name.replace('.', "_"), |name| self.position(name).is_some());
        self.names[column].clone_from(&flat);
        Some(flat)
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
pub(super) fn numbered(name: &str, is_taken: impl Fn(&str) -> bool) -> String {
    let mut names = (2..).map(|count| format!("{name}_{count}"));
    names.find(|name| !is_taken(name)).unwrap_or_default()
}
