//! Free-form documents as rows of a grid.

use std::collections::HashMap;

use bson::{Bson, Document};

/// The dotted paths seen so far, in order of first appearance.
#[derive(Default)]
pub struct Columns {
    names: Vec<String>,
    /// A name has two columns if a document holds both `"a.b"` and `{a: {b}}`.
    places: HashMap<String, Vec<usize>>,
}

impl Columns {
    pub fn names(&self) -> impl Iterator<Item = &str> {
        self.names.iter().map(String::as_str)
    }

    /// A document's value in each column, after adding any columns that it needs.
    pub fn place<'d>(&mut self, document: &'d Document) -> Vec<Option<&'d Bson>> {
        let mut row = vec![None; self.names.len()];
        self.place_under("", document, &mut row);
        row
    }

    fn place_under<'d>(&mut self, at: &str, fields: &'d Document, row: &mut Vec<Option<&'d Bson>>) {
        for (name, value) in fields {
            let path = format!("{at}{name}");
            if let Some(inner) = value.as_document().filter(|inner| !inner.is_empty()) {
                self.place_under(&format!("{path}."), inner, row);
                continue;
            }
            let places = self.places.entry(path.clone()).or_default();
            match places.iter().find(|&&place| row[place].is_none()) {
                Some(&place) => row[place] = Some(value),
                None => {
                    places.push(row.len());
                    self.names.push(path);
                    row.push(Some(value));
                }
            }
        }
    }
}
