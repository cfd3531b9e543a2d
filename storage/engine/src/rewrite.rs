//! Changes and deletes readings by writing their device-hours anew.

use sonde_model::{Batch, CollectionId, OnConflict, Region};

use crate::head::Arrivals;
use crate::replica::Replica;
use crate::segment::Remnant;

impl Replica {
    /// Erases a region and puts `readings` and `remnants` in its place, in one step for every
    /// reader. They meet nothing older, so none counts as an overwrite.
    pub fn rewrite(
        &self,
        collection: CollectionId,
        rule: OnConflict,
        region: Region,
        readings: Vec<Batch>,
        remnants: Vec<Remnant>,
    ) {
        let mut arrivals = Arrivals::new(rule);
        readings.into_iter().filter(|it| !it.is_empty()).for_each(|batch| arrivals.append(&batch));
        let mut heads = self.heads.write();
        heads.rotate();
        heads.active.erased.insert(collection, region);
        heads.active.readings.extend((arrivals.len > 0).then_some((collection, arrivals)));
        heads.active.add_remnants(collection, remnants);
        heads.active.is_urgent = true;
    }
}
