//! Collections' retention. The watermarks advance here first, and the shards follow.

use bson::DateTime;
use sonde_model::{CollectionId, Expiry, Retention, RetentionChange};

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
        let collection = self.collections.with_id(id)?;
        Some(collection.retention()).filter(|retention| *retention != Retention::default())
    }
}

pub(super) fn retain(
    catalog: &mut Catalog,
    id: CollectionId,
    keep: RetentionChange,
    now: DateTime,
) -> Result<()> {
    let collection = catalog.collection_with(id)?;
    if collection.spec.is_none() {
        return Err(Error::Invalid(format!(
            "{} is plain, and only readings expire; use `sonde job create --keep` for a \
             job's output",
            collection.name
        )));
    }
    let retention = collection.retention().with(keep);
    set_retention(catalog, id, retention.map_err(|why| Error::Invalid(why.to_string()))?.at(now))
}

pub(super) fn note_expired(catalog: &mut Catalog, id: CollectionId, expiry: Expiry) -> Result<()> {
    let old = catalog.collection_with(id)?.retention();
    set_retention(catalog, id, Retention { expiry: old.expiry.join(expiry), ..old })
}

fn set_retention(catalog: &mut Catalog, id: CollectionId, retention: Retention) -> Result<()> {
    super::chunks::edit(catalog, id, |collection, _| {
        collection.spec.iter_mut().for_each(|spec| spec.retention = retention);
    })
}

/// The latest that it can have been when the watermarks were last looked after. It stands in for
/// the record that a catalog of format 2 lacks.
pub(crate) fn latest_time_by_watermarks(catalog: &Catalog) -> DateTime {
    let retentions = catalog.collections.iter().map(|collection| collection.retention());
    retentions.filter_map(Retention::next_expiry).min().unwrap_or(DateTime::MAX)
}
