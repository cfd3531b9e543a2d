//! The stored formats apart from a replica, for tests that damage them below RocksDB's checksums.

use std::path::Path;

use rocksdb::WriteBatch;
use sonde_model::{
    Batch, CollectionId, DeviceSet, Hour, OnConflict, Point, Projection, Span, TimeRange,
};

use crate::directory::Run;
use crate::error::Result;
use crate::head::Arrivals;
use crate::keys::{RunKey, Space};
use crate::roster::Roster;
use crate::segment::Segment;
use crate::store::{Resources, Store};

const RUN: RunKey = RunKey { collection: CollectionId(0), hour: Hour(0), number: 0 };
/// A few bytes may rightly stand for millions of readings, which would only slow a test down.
const MAX_READINGS: usize = 1 << 14;

/// A store that holds one segment. Its *values* are a directory entry, a roster page, and the
/// segment's index, buckets and readings.
pub struct Probe(Store);

impl Probe {
    pub fn open(path: &Path) -> Result<Self> {
        Store::open(path, &Resources::new(1 << 20)).map(Self)
    }

    /// What a flush would make segments of.
    pub fn settle(batch: &Batch, rule: OnConflict) -> Vec<Batch> {
        let (mut arrivals, (first, last)) = (Arrivals::new(rule), TimeRange::ALL.hours());
        arrivals.append(batch);
        let hours = arrivals.hours(first, last).into_iter();
        let settled = hours.flat_map(|(hour, _)| arrivals.run(hour, &[], &Projection::All));
        settled.map(|settled| settled.batch).collect()
    }

    /// The values for a settled batch. One that it does not need is empty.
    pub fn encode(&self, settled: &Batch) -> Result<Vec<Vec<u8>>> {
        self.put(&[])?;
        let (mut run, mut writes) =
            (Run::new(RUN, RUN.number, OnConflict::Keep), WriteBatch::default());
        run.put_segment(0, settled, &mut writes);
        writes.put(run.directory_key(), run.encode());
        let roster: Roster = settled.devices.iter().map(|key| (key, RUN.hour, RUN.hour)).collect();
        roster.store(&self.0.view(), RUN.collection, &mut writes)?;
        self.0.write(writes)?;
        let view = self.0.view();
        let value = |key: &Vec<u8>| Ok(view.get(key)?.map_or_else(Vec::new, |it| it.to_vec()));
        keys().iter().map(value).collect()
    }

    /// Decodes values in each way that a scan does, and gives the readings.
    pub fn decode(&self, values: &[&[u8]]) -> Result<Batch> {
        self.put(values)?;
        let view = self.0.view();
        Roster::read(&view, RUN.collection, &DeviceSet::all())?;
        Run::list(&view, RUN.collection, RUN.hour, RUN.hour)?;
        let segment = Segment::open(&view, RUN, 0)?;
        let ends = segment.index.extents.iter().map(|rows| rows.end);
        let all = Vec::from_iter(0..ends.take_while(|&end| end <= MAX_READINGS).count() as u32);
        let some = Vec::from_iter(all.iter().copied().skip(1).step_by(2));
        for blocks in [&all, &some].into_iter().filter(|blocks| !blocks.is_empty()) {
            for projection in [Projection::All, Projection::NONE] {
                segment.read(blocks, &projection)?;
                segment.summaries(blocks, Span::Hour, &projection)?;
                segment.summaries(blocks, Span::Bucket, &projection)?;
            }
        }
        segment.extract(&all)
    }

    fn put(&self, values: &[&[u8]]) -> Result<()> {
        let mut writes = WriteBatch::default();
        for (at, key) in keys().into_iter().enumerate() {
            match values.get(at).filter(|value| !value.is_empty()) {
                Some(value) => writes.put(key, value),
                None => writes.delete(key),
            }
        }
        self.0.write(writes)
    }
}

fn keys() -> Vec<Vec<u8>> {
    let roster = Space::Roster.key(RUN.collection, Point::max().as_bytes());
    let segment = Space::SEGMENT.map(|space| RUN.segment(space, 0));
    [RUN.encode(Space::Directory), roster].into_iter().chain(segment).collect()
}
