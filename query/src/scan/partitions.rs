//! Gathers all of each device's readings in one table, as a window by device needs.
//!
//! Storage is in order of period and then device, so a few neighbouring devices at a time are read
//! from every period, and their blocks are joined:
//!
//! ```text
//! January    a b c d
//! February   a b   d     ->    a a b b    and then    c d d
//! ```

use std::rc::Rc;
use std::sync::atomic::{AtomicUsize, Ordering::Relaxed};

use sonde_engine::{Blocks, DeviceIndex};
use sonde_model::{DeviceSet, KeyRange, Period, Point};

use super::Scan;
use super::summaries::TABLE_ROWS;
use super::summary_view::BlockSlice;
use super::table::Table;
use crate::error::Result;

/// How many readings a range of devices should have. Each range opens every period once.
const RANGE_ROWS: usize = 1 << 17;
/// A range keeps this many segments open. It decodes its share of any others at once, since their
/// other devices would take far more memory.
const MAX_OPEN_SEGMENTS: usize = 64;
/// The memory of one value of a partition: decoded, joined, and as a window's result.
const VALUE_BYTES: usize = 24;

pub(super) struct Partitions<'a> {
    pub scan: &'a Scan<'a>,
    periods: Vec<Period>,
    index: DeviceIndex,
    /// How many devices the next range gets, going by the readings of those so far.
    devices_at_once: AtomicUsize,
}

/// Some blocks, and the slices of them that have yet to be joined.
struct Part<'a> {
    blocks: Rc<Blocks<'a>>,
    slices: Vec<BlockSlice>,
}

impl<'a> Partitions<'a> {
    pub fn new(scan: &'a Scan<'a>, periods: Vec<Period>) -> Result<Self> {
        let index = scan.snapshot.device_index(scan.collection, &scan.devices)?;
        Ok(Self { scan, periods, index, devices_at_once: 1.into() })
    }

    /// Ranges of devices that together have all of the scan's.
    pub fn ranges(&self) -> impl Iterator<Item = DeviceSet> + Send + '_ {
        let mut devices = self.index.iter().map(|entry| entry.0);
        let mut start = devices.next().map(|_| Point::min());
        std::iter::from_fn(move || {
            let min = start.take()?;
            start = devices.nth(self.devices_at_once.load(Relaxed) - 1).map(Point::from_bytes);
            let range = KeyRange { min, max: start.clone().unwrap_or_else(Point::max) };
            Some(DeviceSet::new(vec![range]).intersection(&self.scan.devices))
        })
    }

    /// Calls `each` with tables of whole devices. Returns how many readings it went through.
    pub fn read(
        &self,
        devices: &DeviceSet,
        each: &mut dyn FnMut(Rc<Table<'_>>) -> Result<()>,
    ) -> Result<usize> {
        let scan = self.scan;
        let mut reservation = scan.host.budget().reserve("a partition of $setWindowFields");
        let row_bytes =
            VALUE_BYTES * (1 + scan.readings.fields.paths().len() + scan.stages.fields_made());
        let (mut parts, mut decoded_rows) = (Vec::new(), 0);
        for blocks in scan.blocks(self.periods.clone(), devices) {
            let mut blocks = blocks?;
            let mut slices = scan.matching_slices(&blocks)?;
            scan.check_raw(&slices)?;
            if slices.is_empty() {
                continue;
            } else if parts.len() >= MAX_OPEN_SEGMENTS {
                let Some(decoded) =
                    blocks.into_decoded_within(scan.readings.time, &scan.context.projection)?
                else {
                    continue;
                };
                blocks = decoded;
                slices = scan.slices(&blocks);
                decoded_rows +=
                    (0..blocks.len()).map(|at| blocks.readings(at) as usize).sum::<usize>();
                reservation.grow_to(row_bytes * decoded_rows / 2)?;
            }
            blocks.pin_readings()?;
            parts.push(Part { blocks: Rc::new(blocks), slices });
        }

        let sizes = readings_by_device(scan, &parts);
        let total: usize = sizes.iter().map(|it| it.1).sum();
        let suited = RANGE_ROWS * sizes.len().max(1) / total.max(1);
        self.devices_at_once
            .store(suited.clamp(1, 16 * self.devices_at_once.load(Relaxed).min(1 << 16)), Relaxed);

        let mut done = vec![0; parts.len()];
        let mut rows = 0;
        for (nth, &(last_device, readings)) in sizes.iter().enumerate() {
            rows += readings;
            if rows < TABLE_ROWS && nth + 1 < sizes.len() {
                continue;
            }
            reservation.grow_to(row_bytes * (decoded_rows / 2 + std::mem::take(&mut rows)))?;
            let mut tables = Vec::new();
            for (Part { blocks, slices }, done) in parts.iter().zip(&mut done) {
                let count = slices[*done..]
                    .partition_point(|it| blocks.device(it.block as usize) <= last_device);
                if count > 0 {
                    tables.push(scan.table(blocks, &slices[*done..*done + count])?);
                    *done += count;
                }
            }
            tables.retain(|table| table.len() > 0);
            each(Table::join(&scan.context, tables)?)?;
        }
        Ok(total)
    }
}

/// Each device that has a slice, ascending, with how many of its readings are to be decoded.
fn readings_by_device<'p>(scan: &Scan<'_>, parts: &'p [Part<'_>]) -> Vec<(&'p [u8], usize)> {
    let mut sizes = Vec::new();
    for Part { blocks, slices } in parts {
        let size = |same: &[BlockSlice]| {
            (blocks.device(same[0].block as usize), scan.rows_to_decode(blocks, same))
        };
        sizes.extend(slices.chunk_by(|a, b| a.block == b.block).map(size));
    }

    sizes.sort_by_key(|it| it.0);
    sizes.dedup_by(|next, kept| {
        kept.1 += if next.0 == kept.0 { next.1 } else { 0 };
        next.0 == kept.0
    });
    sizes
}
