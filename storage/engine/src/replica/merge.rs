//! Rewrites some runs as others: a scan of them, written back in bounded memory.

use std::collections::BTreeMap;
use std::collections::btree_map::Entry;

use fail::fail_point;
use rocksdb::WriteBatch;
use sonde_model::{Batch, BatchBuilder, DeviceSet, Hour, Period, Projection, TimeRange, Width};

use super::compaction::Compaction;
use crate::codec::bytes::MAX_VALUES;
use crate::directory::{RangeTombstone, Run, RunWriter, Visibility};
use crate::error::{Result, ensure};
use crate::read::{Scan, Source};
use crate::segment::{SegmentSplitter, max_segment_rows, row_bytes};
use crate::store::{Store, View};

/// When the rows that wait for their segments take this much, they make smaller ones.
const MAX_PENDING_BYTES: usize = 16 << 20;

/// What a merge writes.
#[derive(Clone, Copy, PartialEq, Eq)]
pub(super) enum Output {
    /// A run for each period of this width that has readings.
    Raw(Width),
    /// A run of summary segments for each hour.
    Expired,
}

impl Compaction<'_> {
    /// Replaces raw runs that are consecutive in sequence. Returns whether it got that far.
    pub fn merge(&self, view: &View, inputs: &[Run], output: Output) -> Result<bool> {
        let Some(newest) = inputs.last() else { return Ok(false) };
        let collection = newest.key.collection;
        let is_hourly = |run: &Run| run.period.width() == Width::Hour;
        ensure(
            output != Output::Expired || inputs.iter().all(is_hourly),
            "a wide run is expiring",
        )?;
        let id = self.store.take_run_id()?;
        let mut outputs = Outputs { store: self.store, newest, id, output, runs: BTreeMap::new() };

        let tombstones = RangeTombstone::list(view, collection)?;
        let source = |run: &Run| {
            let hidden = RangeTombstone::hiding(&tombstones, run);
            Source::stored(view, Visibility::new(run.period.hours(), None, hidden), run.clone())
        };
        let all = DeviceSet::all();
        let sources = inputs.iter().map(source).collect();
        let mut scan = Scan::new(sources, &all, TimeRange::ALL, Projection::All)?;
        while let Some(window) = scan.next_merged()? {
            if (self.should_stop)() || !(output == Output::Expired || fits_a_segment(&window)) {
                let mut keys = outputs.runs.values().map(|it| it.writer.run.key);
                return keys
                    .try_for_each(|key| RunWriter::discard(self.store, key))
                    .map(|()| false);
            }
            self.readings_merged.set(self.readings_merged.get() + window.len() as u64);
            outputs.add(window)?;
        }

        let mut commit = WriteBatch::default();
        inputs.iter().for_each(|input| input.delete(&mut commit));
        let mut overwrites = scan.overwrites + inputs.iter().map(|run| run.overwrites).sum::<u64>();
        let mut keys = Vec::new();
        let changed =
            Period::containing(newest.period.first(), outputs.width().max(newest.period.width()));
        for mut run in outputs.runs.into_values() {
            run.write_segments(0)?;
            run.writer.run.overwrites = std::mem::take(&mut overwrites);
            keys.push(run.writer.run.key);
            run.writer.finish(&mut commit)?;
        }
        fail_point!("compaction-before-commit");
        if !self.commit(newest, changed, commit)? {
            return keys
                .into_iter()
                .try_for_each(|key| RunWriter::discard(self.store, key))
                .map(|()| false);
        } else if changed.width() > Width::Hour {
            self.note_emptied(view, inputs)?;
        }
        Ok(true)
    }

    /// Has the space of merged runs freed, unless far more lies among their keys. RocksDB would
    /// rewrite all of that, such as a whole span for the sake of a few late readings.
    fn note_emptied(&self, view: &View, inputs: &[Run]) -> Result<()> {
        let starts = || inputs.iter().map(|run| run.period.first());
        let Some(hours) = starts().min().zip(starts().max()) else { return Ok(()) };
        let collection = inputs[0].key.collection;
        let mut neighbours = Run::list(view, collection, hours)?;
        neighbours.retain(|run| run.period.first() >= hours.0);
        let bytes = |runs: &[Run]| runs.iter().map(Run::bytes).sum::<u64>();
        if 8 * bytes(inputs) >= bytes(&neighbours) {
            self.emptied.borrow_mut().push((collection, hours));
        }
        Ok(())
    }
}

/// The runs that a merge is writing. They share an id, since their periods tell their keys apart.
struct Outputs<'a> {
    store: &'a Store,
    newest: &'a Run,
    id: u64,
    output: Output,
    runs: BTreeMap<Period, PendingRun<'a>>,
}

struct PendingRun<'a> {
    writer: RunWriter<'a>,
    /// Sorted rows that are in no segment yet.
    rows: BatchBuilder,
}

impl Outputs<'_> {
    fn width(&self) -> Width {
        if let Output::Raw(width) = self.output { width } else { Width::Hour }
    }

    /// Adds sorted rows that follow all earlier ones.
    fn add(&mut self, window: Batch) -> Result<()> {
        let width = self.width();
        if window.is_empty() {
            return Ok(());
        } else if width >= self.newest.period.width() {
            return self.add_to(Period::containing(self.newest.period.first(), width), &window);
        }
        let mut parts = BTreeMap::<Period, Vec<u32>>::new();
        for (row, &time) in (0..).zip(&window.time) {
            parts.entry(Period::containing(Hour::of(time), width)).or_default().push(row);
        }
        for (period, rows) in parts {
            self.add_to(period, &window.take(&rows, &Projection::All))?;
        }
        if self.runs.values().map(|it| it.rows.batch().heap_bytes()).sum::<usize>()
            > MAX_PENDING_BYTES
        {
            self.runs.values_mut().try_for_each(|run| run.write_segments(0))?;
        }
        Ok(())
    }

    fn add_to(&mut self, period: Period, rows: &Batch) -> Result<()> {
        let pending = match self.runs.entry(period) {
            Entry::Occupied(known) => known.into_mut(),
            Entry::Vacant(place) => {
                let mut run =
                    Run::new(self.newest.key.collection, period, self.id, self.newest.rule);
                run.sequence = self.newest.sequence;
                run.is_expired = self.output == Output::Expired;
                let writer = RunWriter::new(self.store, run);
                place.insert(PendingRun { writer, rows: BatchBuilder::default() })
            }
        };
        pending.rows.append(rows);
        let held = pending.rows.batch();
        if held.len() > max_segment_rows(row_bytes(held)) {
            pending.write_segments(1)
        } else {
            Ok(())
        }
    }
}

impl PendingRun<'_> {
    /// Writes its rows as segments, but for the last `keep` segments' worth.
    fn write_segments(&mut self, keep: usize) -> Result<()> {
        let batch = std::mem::take(&mut self.rows).into_batch();
        let mut splitter = SegmentSplitter::new(&batch, &batch.all_rows(), row_bytes(&batch));
        while let Some(rows) = splitter.advance() {
            let segment = batch.take(rows, &Projection::All);
            if splitter.remaining() < keep {
                self.rows.append(&segment);
            } else {
                self.writer.add(&segment)?;
            }
        }
        Ok(())
    }
}

/// Whether segments can be made of a window. Readings that share a device and time are never
/// divided, so a device whose clock is stuck could otherwise make one that is too large to decode.
fn fits_a_segment(window: &Batch) -> bool {
    let words = window.heap_bytes() / 8;
    let has_large_tie = || {
        let most = window.len() * (MAX_VALUES / 2) / words;
        (0..window.len()).step_by(most / 2 + 1).any(|row| window.tie(row).len() > most / 2)
    };
    words <= MAX_VALUES / 2 || !has_large_tie()
}
