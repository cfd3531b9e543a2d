//! Walks sorted rows, and keeps for each partition only the next step that it is owed.

use std::collections::BTreeMap;
use std::iter::Peekable;

use bson::{Bson, Document};
use sonde_model::key;
use sonde_model::order::compare;

use super::{Bounds, Densify};
use crate::error::{Error, Result};
use crate::memory::Reservation;
use crate::stage::{Rows, place};
use crate::value::{document_footprint, present};

/// MongoDB's limit.
const MAX_GENERATED: usize = 500_000;

/// One partition's progress.
struct Series {
    /// The partition's fields, with which each new document starts.
    fields: Document,
    owed: Bson,
}

pub(super) struct Walk<'a> {
    stage: &'a Densify,
    rows: Peekable<Rows<'a>>,
    series: BTreeMap<Vec<u8>, Series>,
    /// The first value and the latest. With full bounds, those are the least and the greatest.
    seen: Option<[Bson; 2]>,
    generated: usize,
    bytes: usize,
    reservation: Reservation,
}

impl<'a> Walk<'a> {
    pub fn new(stage: &'a Densify, rows: Peekable<Rows<'a>>, reservation: Reservation) -> Self {
        let mut series = BTreeMap::new();
        if let (Bounds::Given(ends), []) = (&stage.bounds, &stage.partition[..]) {
            // The one partition is filled even if it has no rows.
            let only = Series { fields: Document::new(), owed: ends[0].clone() };
            series.insert(key::of(&Document::new().into()), only);
        }
        Self { stage, rows, series, seen: None, generated: 0, bytes: 0, reservation }
    }

    pub fn next(&mut self) -> Result<Option<Document>> {
        let made = match self.rows.peek() {
            Some(Ok(_)) => self.before_row()?,
            Some(Err(_)) => None,
            None => self.after_rows()?,
        };
        if made.is_none() {
            return self.rows.next().map(|row| Ok(row?.document)).transpose();
        }
        self.generated += 1;
        if self.generated > MAX_GENERATED {
            let message = format!(
                "$densify would add more than {MAX_GENERATED} documents; use a larger step or \
                 narrower bounds"
            );
            return Err(Error::invalid(5897900, message));
        }
        Ok(made)
    }

    /// A document that is owed before the next row, if there is one.
    fn before_row(&mut self) -> Result<Option<Document>> {
        let (stage, Some(Ok(row))) = (self.stage, self.rows.peek()) else { return Ok(None) };
        let value = stage.field.value(&row.document);
        let Some(value) = present(value.as_ref()) else { return Ok(None) };
        stage.step.check(value)?;
        let [least, latest] = self.seen.get_or_insert_with(|| [value.clone(), Bson::Null]);
        *latest = value.clone();
        let mut fields = Document::new();
        for path in &stage.partition {
            if let Some(value) = path.value(&row.document) {
                place::put(&mut fields, path.as_str(), value);
            }
        }
        let series = self.series.entry(key::of(&fields.clone().into())).or_insert_with_key(|key| {
            self.bytes += 2 * size_of::<Series>() + key.len() + document_footprint(&fields);
            let start = match &stage.bounds {
                Bounds::Full => &*least,
                Bounds::Partition => value,
                Bounds::Given(ends) => &ends[0],
            };
            Series { fields, owed: start.clone() }
        });
        self.reservation.grow_to(self.bytes)?;
        let is_past =
            matches!(&stage.bounds, Bounds::Given(ends) if compare(&series.owed, &ends[1]).is_ge());
        match compare(&series.owed, value) {
            order if is_past || order.is_gt() => {}
            order if order.is_eq() => series.owed = stage.step.after(value)?,
            _ => return series.generate(stage).map(Some),
        }
        Ok(None)
    }

    /// A document that a partition is owed after its last row, while there are any.
    fn after_rows(&mut self) -> Result<Option<Document>> {
        while let Some(mut first) = self.series.first_entry() {
            let is_owed = match (&self.stage.bounds, &self.seen) {
                (Bounds::Full, Some([_, greatest])) => compare(&first.get().owed, greatest).is_le(),
                (Bounds::Given(ends), _) => compare(&first.get().owed, &ends[1]).is_lt(),
                _ => false,
            };
            if is_owed {
                return first.get_mut().generate(self.stage).map(Some);
            }
            first.remove();
        }
        Ok(None)
    }
}

impl Series {
    fn generate(&mut self, stage: &Densify) -> Result<Document> {
        let (mut document, next) = (self.fields.clone(), stage.step.after(&self.owed)?);
        place::put(&mut document, stage.field.as_str(), std::mem::replace(&mut self.owed, next));
        Ok(document)
    }
}
