//! Guesses the device and time fields of a file, a topic or a migration from its first rows.
//!
//! [`Fields`] holds those rows by column. `choice` picks the device by its name, and `time_choice`
//! the time by its values and then its name. `time_check` refuses a time that would be misread.
//!
//! Given rows like `{"sensor": "a", "installed": "2021-03-01", "ts": 1718452800}`, the device is
//! `sensor`. Both other fields hold times, but `installed` never changes for a device.

mod calendar;
mod choice;
mod time_check;
mod time_choice;

use bson::{Bson, Document};
use sonde_model::ORIGIN_FIELD;

pub(super) use self::choice::choose_for_line_protocol;
pub(super) use self::time_check::TimeField;
pub(super) use self::time_choice::are_historical;

/// The fields of a file's first rows, each with its values there.
#[derive(Default)]
pub(crate) struct Fields {
    found: Vec<(String, Vec<Bson>)>,
    index: foldhash::HashMap<String, usize>,
    /// For a topic, the key of each row's record.
    keys: Vec<Bson>,
}

impl Fields {
    /// `columns` are named even if these rows leave them empty.
    pub(crate) fn new(columns: &[String], rows: &[Document]) -> Self {
        let mut fields = Self::default();
        for name in columns.iter().filter(|name| *name != ORIGIN_FIELD) {
            fields.values(name);
        }
        rows.iter().for_each(|row| fields.add(row, ""));
        fields
    }

    pub(crate) fn with_keys(self, keys: Vec<Bson>) -> Self {
        Self { keys, ..self }
    }

    pub(super) fn all(&self) -> impl Iterator<Item = (&str, &[Bson])> {
        self.found.iter().map(|(path, values)| (path.as_str(), values.as_slice()))
    }

    pub(super) fn of(&self, path: &str) -> &[Bson] {
        self.index.get(path).map_or(&[], |&at| &self.found[at].1)
    }

    pub(super) fn rename(&mut self, path: &str, name: &str) {
        if let Some(at) = self.index.remove(path) {
            self.found[at].0 = name.into();
            self.index.insert(name.into(), at);
        }
    }

    fn values(&mut self, path: &str) -> &mut Vec<Bson> {
        let at = *self.index.entry(path.to_owned()).or_insert_with(|| {
            self.found.push((path.to_owned(), Vec::new()));
            self.found.len() - 1
        });
        &mut self.found[at].1
    }

    fn add(&mut self, document: &Document, prefix: &str) {
        for (name, value) in document {
            let path = format!("{prefix}{name}");
            match value {
                // An export's mark is not stored as a field.
                _ if path == ORIGIN_FIELD => {}
                Bson::Document(inner) => self.add(inner, &format!("{path}.")),
                Bson::Null => drop(self.values(&path)),
                _ => self.values(&path).push(value.clone()),
            }
        }
    }
}
