//! How a collection's bytes are spread over its shard key, from the segments' indexes and times.

use sonde_model::{CollectionId, Hour, Point, ShardKey, Width};

use super::{count_heads, guess_bytes_per_reading, measure_bytes_per_reading};
use crate::directory::{RangeTombstone, Run};
use crate::error::Result;
use crate::read::Snapshot;

/// A histogram of this many points places a split within a fraction of a percent.
const POINTS: usize = 8192;

impl Snapshot<'_> {
    /// Sorted points, each weighted by the size of what lies from it to the next.
    pub fn size_histogram(mut self, id: CollectionId, key: ShardKey) -> Result<Vec<(Point, u64)>> {
        let mut points = Vec::new();
        let mut add = |device: &[u8], hour, readings: u32, bytes_each: f64| {
            // Weights are in 256ths of a byte, since a block may take less than one.
            let weight = (f64::from(readings) * bytes_each * 256.0).ceil() as u64;
            points.push((key.point(device, hour), weight));
            if points.len() >= 4 * POINTS {
                condense(&mut points);
            }
        };
        let runs = Run::list(&self.view, id, Hour::ALL)?;
        let stored = runs.iter().map(Run::readings).sum();
        let buffered = self.writes(id).flat_map(|it| &it.readings).map(|it| it.len as u64).sum();
        let bytes_each =
            measure_bytes_per_reading(stored, runs.iter().map(Run::bytes).sum(), buffered)
                .unwrap_or_else(|| guess_bytes_per_reading(&self, id));
        for hour in self.head_hours(id, Hour::ALL) {
            count_heads(&self, id, hour, |device, readings| {
                add(device, hour, readings, bytes_each)
            });
        }
        self.release_buffers();
        let tombstones = RangeTombstone::list(&self.view, id)?;
        for run in &runs {
            let visible = self.visibility(run, run.period, &tombstones);
            for (at, entry) in run.segments.iter().enumerate() {
                if !visible.touches(run.devices(at), entry.time) {
                    continue;
                }
                let mut segment = run.open_segment(&self.view, at)?;
                if segment.period().width() > Width::Hour {
                    segment.pin_readings()?;
                }
                let bytes_each = entry.bytes as f64 / segment.index.extents.total() as f64;
                for (block, device) in (0..).zip(segment.index.devices.iter()) {
                    for (hour, readings) in segment.hours_of(block)? {
                        if visible.contains(device, hour.start()) {
                            add(device, hour, readings, bytes_each);
                        }
                    }
                }
            }
        }

        condense(&mut points);
        Ok(points)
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
