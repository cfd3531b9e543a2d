//! Where on its line a collection's bytes lie, from the segments' indexes alone.

use sonde_model::{CollectionId, DeviceSet, Point, ShardKey, TimeRange};

use crate::directory::Run;
use crate::erasure::Erasure;
use crate::error::Result;
use crate::segment::Segment;
use crate::snapshot::Snapshot;

/// A profile of this many points places a cut within a fraction of a percent.
const POINTS: usize = 8192;
/// Typical readings take about this many times more room in the head than in a segment.
const COMPRESSION: f64 = 16.0;

impl Snapshot<'_> {
    /// Sorted points, each weighted by the size of what lies from it to the next.
    pub fn profile(mut self, collection: CollectionId, key: ShardKey) -> Result<Vec<(Point, u64)>> {
        let (mut points, (first, last)) = (Vec::new(), TimeRange::ALL.hours());
        let mut add = |point, bytes: f64| {
            // A block may take less than a byte.
            points.push((point, (bytes * 256.0).ceil() as u64));
            if points.len() >= 4 * POINTS {
                condense(&mut points);
            }
        };
        let erasures = Erasure::list(&self.view, collection)?;
        let runs = Run::list(&self.view, collection, first, last)?;
        let density = self.head_density(collection, &runs);
        for hour in self.hours(collection, TimeRange::ALL)? {
            for (_, arrivals, visible) in self.arrivals(collection, hour) {
                arrivals.visit_devices(hour, &visible, |device, rows| {
                    add(key.point(device, hour), f64::from(rows) * density);
                });
            }
        }
        self.release_arrivals();
        for run in &runs {
            let visit = |device: &[u8], bytes| add(key.point(device, run.key.hour), bytes);
            self.visit_blocks(run, &self.visible_in(run, &erasures), visit)?;
        }
        condense(&mut points);
        Ok(points)
    }

    /// Gives each block's device, and its share of its segment's bytes by readings.
    fn visit_blocks(
        &self,
        run: &Run,
        devices: &DeviceSet,
        mut visit: impl FnMut(&[u8], f64),
    ) -> Result<()> {
        for at in 0..run.segments() {
            let (first, last) = run.devices(at);
            if devices.touches(first, last) {
                let index = Segment::open(&self.view, run.key, run.ordinal(at))?.index;
                let density = run.size(at) as f64 / index.extents.total() as f64;
                for (block, device) in index.devices.iter().enumerate() {
                    let readings = index.extents.get(block).len() as u32;
                    if devices.contains(device) {
                        visit(device, f64::from(readings) * density);
                    }
                }
            }
        }
        Ok(())
    }

    /// The bytes that a reading in the head will probably take once it is stored.
    pub(crate) fn head_density(&self, collection: CollectionId, runs: &[Run]) -> f64 {
        let heads = || self.heads.iter().filter_map(|head| head.readings.get(&collection));
        let in_head: u64 = heads().map(|arrivals| arrivals.len as u64).sum();
        let stored: u64 = runs.iter().map(|run| run.readings).sum();
        match stored > (in_head / 4).min(1000) {
            true => runs.iter().map(Run::bytes).sum::<u64>() as f64 / stored as f64,
            false => {
                let memory: usize = heads().map(|arrivals| arrivals.bytes).sum();
                memory as f64 / COMPRESSION / in_head.max(1) as f64
            }
        }
    }
}

/// Sorts the points, and joins neighbours that are equal or light.
fn condense(points: &mut Vec<(Point, u64)>) {
    points.sort_by(|a, b| a.0.cmp(&b.0));
    let light = points.iter().map(|point| point.1).sum::<u64>() / POINTS as u64;
    points.dedup_by(|next, kept| {
        let joins = next.0 == kept.0 || kept.1 + next.1 <= light;
        kept.1 += if joins { next.1 } else { 0 };
        joins
    });
}
