//! The stored formats apart from a replica, for tests that damage them below RocksDB's checksums.

use std::path::Path;

use rocksdb::WriteBatch;
use sonde_model::{
    Batch, CollectionId, DeviceSet, Hour, OnConflict, Period, Point, Projection, Width,
};

use crate::directory::{DeviceIndex, Run};
use crate::error::Result;
use crate::head::ReadingBuffer;
use crate::segment::Segment;
use crate::store::keys::{self, RunKey, Table};
use crate::store::{Resources, Store};

const RUN: RunKey = RunKey { collection: CollectionId(0), hour: Hour(0), number: 0 };
/// A few bytes may rightly stand for millions of readings, which would only slow a test down.
const MAX_READINGS: usize = 1 << 14;

/// A store that holds one segment. Its *values* are a directory entry, a page of the device index, and the
/// segment's value in each of its tables.
pub struct SegmentHarness(Store);

impl SegmentHarness {
    pub fn open(path: &Path) -> Result<Self> {
        Store::open(path, &Resources::new(1 << 20)).map(Self)
    }

    /// The sorted batches that a flush would make segments of.
    pub fn deduplicate(batch: &Batch, rule: OnConflict) -> Vec<Batch> {
        let mut buffer = ReadingBuffer::new(rule);
        buffer.append(batch);
        let periods = buffer.periods(Hour::ALL).into_iter();
        periods.flat_map(|period| buffer.whole_run(period)).map(|it| it.batch).collect()
    }

    /// The values for a sorted batch. One that it does not need is empty.
    pub fn encode(&self, sorted: &Batch) -> Result<Vec<Vec<u8>>> {
        self.put(&[])?;
        let mut writes = WriteBatch::default();
        let mut run = Run::new(RUN.collection, RUN.hour.into(), RUN.number, OnConflict::Keep);
        run.put_segment(0, sorted, &mut writes);
        run.store(&mut writes);
        let index =
            DeviceIndex::from_iter(sorted.devices.iter().map(|it| (it, RUN.hour, RUN.hour)));
        index.store(&self.0.view(), RUN.collection, &mut writes)?;
        self.0.write(writes)?;
        let view = self.0.view();
        let value = |key: &Vec<u8>| Ok(view.get(key)?.map_or_else(Vec::new, |it| it.to_vec()));
        keys().iter().map(value).collect()
    }

    /// Decodes values in each way that a scan does, and gives the readings.
    pub fn decode(&self, values: &[&[u8]]) -> Result<Batch> {
        self.put(values)?;
        let view = self.0.view();
        DeviceIndex::read(&view, RUN.collection, &DeviceSet::all())?;
        Run::list(&view, RUN.collection, Hour::ALL)?;
        let segment = Segment::open(&view, RUN, 0)?;
        let ends = segment.index.extents.iter().map(|rows| rows.end);
        let all = Vec::from_iter(0..ends.take_while(|&end| end <= MAX_READINGS).count() as u32);
        let some = Vec::from_iter(all.iter().copied().skip(1).step_by(2));
        for blocks in [&all, &some].into_iter().filter(|blocks| !blocks.is_empty()) {
            for projection in [Projection::All, Projection::NONE] {
                segment.read(blocks, &projection)?;
                let pages = segment.index.all_pages(blocks);
                segment.times(&pages)?;
                segment.columns(&pages, &projection)?;
                for width in [Width::Bucket, Width::Hour, Width::Day, Width::Span] {
                    segment.summaries(blocks, width, &projection, crate::Series::Computed)?;
                }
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
    let page = Table::DeviceIndex.key(RUN.collection, Point::max().as_bytes());
    let segment = Table::SEGMENT.map(|table| RUN.segment(table, 0));
    [keys::directory(RUN, Period::from(RUN.hour), RUN.number), page]
        .into_iter()
        .chain(segment)
        .collect()
}
