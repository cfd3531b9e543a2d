//! A replica at one instant.

use std::collections::{BTreeMap, BTreeSet};
use std::sync::atomic::{AtomicUsize, Ordering};

use sonde_model::{CollectionId, DeviceSet, Hour, KeyRange, Projection, TimeRange};

use crate::directory::Run;
use crate::documents::Documents;
use crate::error::Result;
use crate::head::Head;
use crate::keys::{self, RunKey, Space};
use crate::roster::Roster;
use crate::scan::{Scan, Source};
use crate::store::View;

pub struct Snapshot<'a> {
    pub(crate) view: View<'a>,
    /// Oldest first.
    pub(crate) heads: Vec<Head>,
    pub(crate) head_rows_scanned: &'a AtomicUsize,
}

impl Snapshot<'_> {
    /// The hours within `time` that hold readings, ascending.
    pub fn hours(&self, collection: CollectionId, time: TimeRange) -> Result<Vec<Hour>> {
        if time.is_empty() {
            return Ok(Vec::new());
        }
        let (first, last) = time.hours();
        let stored = self.view.range(keys::hours(collection, first, last));
        let mut hours =
            BTreeSet::from_iter(stored.map_all(|key, _| Ok(RunKey::decode(key)?.hour))?);
        for arrivals in self.heads.iter().filter_map(|head| head.readings.get(&collection)) {
            hours.extend(arrivals.hours(first, last).into_iter().map(|(hour, _)| hour));
        }
        Ok(hours.into_iter().collect())
    }

    /// Those of `devices` that have readings.
    pub fn roster(&self, collection: CollectionId, devices: &DeviceSet) -> Result<Roster> {
        let mut roster = Roster::read(&self.view, collection, devices)?;
        let mut heads =
            self.heads.iter().filter_map(|head| head.readings.get(&collection)).peekable();
        if heads.peek().is_none() {
            return Ok(roster);
        }
        heads.for_each(|arrivals| arrivals.enrol(devices, &mut roster));
        Ok(roster.iter().collect())
    }

    /// The blocks of `devices` in an hour that touch `time`. They come whole, and their readings
    /// outside `time` may be out of date. `projection` bounds what may be asked of them.
    pub fn scan<'s>(
        &'s self,
        collection: CollectionId,
        hour: Hour,
        devices: &'s DeviceSet,
        time: TimeRange,
        projection: &Projection,
    ) -> Result<Scan<'s>> {
        let projection = projection.roots();
        let runs = Run::list(&self.view, collection, hour, hour)?;
        let mut sources: Vec<_> =
            runs.into_iter().map(|run| Source::stored(&self.view, run)).collect();
        for arrivals in self.heads.iter().filter_map(|head| head.readings.get(&collection)) {
            let run = arrivals.run(hour, devices, &projection);
            self.head_rows_scanned.fetch_add(run.rows_examined, Ordering::Relaxed);
            sources.push(Source::Head(run));
        }
        Scan::new(sources, devices, time, projection)
    }

    /// A plain collection's documents as BSON, in order of `_id`, for a range of their keys.
    pub fn documents<'s>(
        &'s self,
        collection: CollectionId,
        ids: &KeyRange,
    ) -> impl Iterator<Item = Result<Vec<u8>>> + use<'s> {
        let mut unflushed = BTreeMap::new();
        for overlay in self.heads.iter().filter_map(|head| head.documents.get(&collection)) {
            unflushed.extend(overlay.range(ids));
        }
        let key = |id: &[u8]| Space::Documents.key(collection, id);
        let stored = self.view.range((key(ids.min.as_bytes()), key(ids.max.as_bytes())));
        Documents { stored, unflushed: unflushed.into_iter().peekable() }
    }
}
