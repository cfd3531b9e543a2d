//! Deletes a region of a collection: for readers at once, and from the disk later.
//!
//! An erasure hides its region in everything older than itself, so readings that arrive there
//! afterwards count again. It waits in the head, and the flush stores it with the age of its runs.
//! The next compaction then drops the segments inside it and rewrites the two at its edges, which
//! costs time in the size of the region, not of the replica.

use std::collections::BTreeSet;

use rocksdb::WriteBatch;
use sonde_model::{CollectionId, DeviceSet, Hour, KeyRange, Point, Region, ShardKey, TimeRange};

use crate::codec::bytes::{FORMAT, Reader, put_count, put_section, put_varint};
use crate::directory::Run;
use crate::error::{Error, Result};
use crate::keys::{self, Space};
use crate::replica::Replica;
use crate::segment::Segment;
use crate::store::View;

#[derive(Clone)]
pub(crate) struct Erasure {
    /// It hides runs of a lower age.
    pub age: u64,
    pub region: Region,
}

/// What is left of `devices` in an hour.
pub(crate) fn spared<'a>(
    devices: DeviceSet,
    hour: Hour,
    erased: impl IntoIterator<Item = &'a Region>,
) -> DeviceSet {
    erased.into_iter().fold(devices, |left, region| left.without(&region.devices(hour)))
}

/// The regions that are hidden in a run.
pub(crate) fn over<'a>(
    erasures: &'a [Erasure],
    run: &Run,
) -> impl Iterator<Item = &'a Region> + use<'a> {
    let age = run.age;
    erasures.iter().filter(move |erasure| age < erasure.age).map(|erasure| &erasure.region)
}

impl Erasure {
    pub fn list(view: &View, collection: CollectionId) -> Result<Vec<Self>> {
        view.range(Space::Erasures.collection_bounds(collection))
            .map_all(|_, value| Self::decode(value))
    }

    fn key(&self, collection: CollectionId) -> Vec<u8> {
        Space::Erasures.key(collection, &self.age.to_be_bytes())
    }

    pub fn store(&self, collection: CollectionId, commit: &mut WriteBatch) {
        let mut out = vec![FORMAT];
        put_varint(&mut out, self.age);
        put_count(&mut out, self.region.key() as usize);
        put_count(&mut out, self.region.ranges().len());
        for bound in self.region.ranges().iter().flat_map(|range| [&range.min, &range.max]) {
            put_section(&mut out, |out| out.extend(bound.as_bytes()));
        }
        commit.put(self.key(collection), out);
    }

    fn decode(value: &[u8]) -> Result<Self> {
        let mut reader = Reader::tagged(value)?;
        let (age, key, count) = (reader.varint()?, reader.count()?, reader.count()?);
        let key = *ShardKey::ALL.get(key).ok_or(Error::Corrupt("an unknown shard key"))?;
        let mut point = || reader.section().map(|bytes| Point::from_bytes(bytes.rest()));
        let ranges = (0..count).map(|_| Ok(KeyRange { min: point()?, max: point()? }));
        Ok(Self { age, region: Region::new(key, ranges.collect::<Result<_>>()?) })
    }
}

impl Replica {
    /// Deletes what the stored erasures hide, and then them. Returns whether it found any.
    pub(crate) fn purge(&self, should_stop: &dyn Fn() -> bool) -> Result<bool> {
        let (view, (first, last)) = (self.store.view(), TimeRange::ALL.hours());
        let erased =
            view.range(Space::Erasures.bounds()).map_all(|key, _| keys::collection(key))?;
        for &collection in &BTreeSet::from_iter(&erased) {
            let erasures = Erasure::list(&view, *collection)?;
            for run in Run::list(&view, *collection, first, last)? {
                if should_stop() {
                    return Ok(true);
                }
                let kept = spared(DeviceSet::all(), run.key.hour, over(&erasures, &run));
                self.purge_run(&view, &run, &kept)?;
            }
            let mut done = WriteBatch::default();
            erasures.iter().for_each(|erasure| done.delete(erasure.key(*collection)));
            self.store.write(done)?;
        }
        Ok(!erased.is_empty())
    }

    fn purge_run(&self, view: &View, run: &Run, kept: &DeviceSet) -> Result<()> {
        let (mut left, mut commit) = (Run::new(run.key, run.age, run.rule), WriteBatch::default());
        left.is_remnant = run.is_remnant;
        for at in 0..run.segments() {
            let ((first, last), ordinal) = (run.devices(at), run.ordinal(at));
            if kept.covers(first, last) {
                left.keep_segment(run, at);
                continue;
            }
            let segment = kept.touches(first, last).then(|| Segment::open(view, run.key, ordinal));
            let segment = segment.transpose()?;
            let devices = segment.iter().flat_map(|segment| segment.index.devices.iter());
            let blocks: Vec<u32> =
                (0..).zip(devices).filter(|it| kept.contains(it.1)).map(|it| it.0).collect();
            match segment.filter(|_| !blocks.is_empty()) {
                None => run.delete_segment(ordinal, &mut commit),
                Some(whole) if whole.index.len() == blocks.len() => left.keep_segment(run, at),
                Some(segment) => {
                    run.delete_segment(ordinal, &mut commit);
                    match run.is_remnant {
                        true => left.put_remnant(ordinal, &segment.remnant(&blocks)?, &mut commit),
                        false => left.put_segment(ordinal, &segment.extract(&blocks)?, &mut commit),
                    }
                }
            }
        }
        if commit.is_empty() {
            return Ok(());
        }
        left.overwrites = run.overwrites;
        match left.segments() {
            0 => commit.delete(run.directory_key()),
            _ => commit.put(run.directory_key(), left.encode()),
        }
        self.replace_runs(run, commit).map(drop)
    }
}
