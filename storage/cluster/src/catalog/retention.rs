//! Collections' retention. The watermarks advance here first, and the shards follow.

use bson::DateTime;
use sonde_model::{CollectionId, Expiry, Keep, Retention};

use super::{Catalog, Collection};
use crate::error::{Error, Result};

impl Collection {
    /// A plain collection keeps everything.
    pub fn retention(&self) -> Retention {
        self.spec.as_ref().map(|spec| spec.retention).unwrap_or_default()
    }
}

impl Catalog {
    /// `None` if the collection is missing, or has never had any.
    pub(crate) fn retention(&self, id: CollectionId) -> Option<Retention> {
        let collection = self.collections.iter().find(|collection| collection.id == id)?;
        Some(collection.retention()).filter(|retention| *retention != Retention::default())
    }

    /// The latest that it can have been when the watermarks were last looked after. It stands in for
    /// the record that a catalog of format 2 lacks.
    pub(crate) fn latest_time_by_watermarks(&self) -> DateTime {
        let retentions = self.collections.iter().map(|collection| collection.retention());
        retentions.filter_map(Retention::next_expiry).min().unwrap_or(DateTime::MAX)
    }

    pub(super) fn retain(&mut self, id: CollectionId, keep: Keep, now: DateTime) -> Result<()> {
        let collection = self.collection_with(id)?;
        if collection.spec.is_none() {
            return Err(Error::Invalid(format!(
                "{} is plain, and only readings expire; use `sonde job create --keep` for a \
                 job's output",
                collection.name
            )));
        }
        let retention = collection.retention().with(keep);
        self.set_retention(id, retention.map_err(|why| Error::Invalid(why.to_string()))?.at(now))
    }

    pub(super) fn note_expired(&mut self, id: CollectionId, expiry: Expiry) -> Result<()> {
        let old = self.collection_with(id)?.retention();
        self.set_retention(id, Retention { expiry: old.expiry.join(expiry), ..old })
    }

    fn set_retention(&mut self, id: CollectionId, retention: Retention) -> Result<()> {
        self.edit(id, |collection, _| {
            collection.spec.iter_mut().for_each(|spec| spec.retention = retention);
        })
    }
}
