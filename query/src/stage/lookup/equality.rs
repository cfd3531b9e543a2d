//! `localField` and `foreignField`: two documents match if any of their values are equal.

use std::collections::BTreeMap;

use bson::{Bson, Document, bson};
use sonde_model::key;

use crate::value::{FieldPath, Reached, elements_or_self};

/// Distinct values, by their keys.
pub(super) type Probes = BTreeMap<Vec<u8>, Bson>;

#[derive(Clone, Debug)]
pub(super) struct Equality {
    pub local: FieldPath,
    pub foreign: FieldPath,
}

impl Equality {
    /// The values that a row looks for. With none, it looks for null.
    pub fn probes(&self, row: &Document) -> Probes {
        let mut probes = Probes::new();
        self.local.any(row, &mut |reached| {
            if let Reached::Field(Some(value)) | Reached::Element(value) = reached {
                let values = elements_or_self(value);
                probes.extend(values.iter().map(|value| (key::of(value), value.clone())));
            }
            false
        });
        if probes.is_empty() {
            probes.insert(key::of(&Bson::Null), Bson::Null);
        }
        probes
    }

    /// A filter for the documents that match any of the values.
    pub fn filter<'a>(&self, values: impl Iterator<Item = &'a Bson>) -> Bson {
        // `$in` would take these for patterns and operators.
        let (literal, listed): (Vec<_>, Vec<_>) = values.cloned().partition(|value| match value {
            Bson::Document(fields) => fields.keys().any(|name| name.starts_with('$')),
            _ => matches!(value, Bson::RegularExpression(_)),
        });
        let field = self.foreign.as_str();
        let listed = bson!({ field: { "$in": listed } });
        if literal.is_empty() {
            return listed;
        }
        let literal = literal.into_iter().map(|value| bson!({ field: { "$eq": value } }));
        bson!({ "$or": literal.chain([listed]).collect::<Bson>() })
    }

    /// The keys of all the values for which [`Self::filter`] would pass the document.
    pub fn keys(&self, document: &Document) -> Vec<Vec<u8>> {
        let mut keys = Vec::new();
        self.foreign.any(document, &mut |reached| {
            match reached {
                Reached::Field(Some(value @ Bson::Array(items))) => {
                    keys.extend(items.iter().chain([value]).map(key::of));
                }
                Reached::Field(value) => keys.push(key::of(value.unwrap_or(&Bson::Null))),
                Reached::Element(element) => keys.push(key::of(element)),
                Reached::DeadEnd => {}
            }
            false
        });
        keys
    }
}
