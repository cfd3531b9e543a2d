//! Feeds a scan's readings to a [`Sink`], on several threads if the scan is long.
//!
//! A scan starts on one thread. Once it has proved long, helpers join it, each with a sink of its
//! own, and all take work from one queue. The caller merges the helpers' sinks into its own.

use std::ops::Range;
use std::rc::Rc;

use itertools::Itertools;
use parking_lot::Mutex;
use sonde_engine::Blocks;
use sonde_model::{DeviceSet, Period};

use super::Scan;
use super::partitions::Partitions;

use super::resample::Resampler;
use super::summary_view::BlockSlice;
use super::table::Table;
use crate::error::{Error, Result};
use crate::stage::{Row, Task};

/// A scan is long after this cost, which is counted in readings decoded.
const LONG_SCAN_COST: usize = 60_000;
/// The cost of reading one block's summaries.
const BLOCK_COST: usize = 100;
/// The cost of opening a segment.
const SEGMENT_COST: usize = 3_000;

/// What one thread gathers from the readings that it is given.
pub(super) trait Sink: Send {
    /// Takes what it can from the summaries of some blocks, and returns the slices to decode. It is
    /// asked only if no stage comes between the scan and it.
    fn add_summaries(&mut self, blocks: &Blocks<'_>) -> Result<Vec<BlockSlice>>;

    /// The table is not empty.
    fn add_table(&mut self, table: &Rc<Table<'_>>) -> Result<()>;

    /// Takes a row that the merger is to finish. Only a scan whose rows all go there has any.
    fn add_unfinished(&mut self, _: Row) -> Result<()> {
        Err(Error::internal("an unfinished row cannot go on to another stage"))
    }

    fn is_cheap_to_merge(&self) -> bool;
}

enum Work<'a> {
    Blocks(Box<Blocks<'a>>),
    /// All readings of some devices, for a window.
    Devices(&'a Partitions<'a>, DeviceSet),
    /// The same for a `$resample`, by their places in its index.
    Resample(&'a Resampler<'a>, Range<usize>),
}

/// `None` once a thread has failed, which stops the others.
struct WorkQueue<'a>(Mutex<Option<Box<dyn Iterator<Item = Result<Work<'a>>> + Send + 'a>>>);

impl WorkQueue<'_> {
    /// Feeds `sink` until the queue is empty, which gives false, or `stop` accepts the cost so far.
    fn feed<S: Sink>(
        &self,
        scan: &Scan<'_>,
        sink: &mut S,
        stop: fn(&S, usize) -> bool,
    ) -> Result<bool> {
        let abort = |_: &_| *self.0.lock() = None;
        let mut cost = 0;
        while !stop(sink, cost) {
            let next = self.0.lock().as_mut().and_then(Iterator::next);
            let Some(work) = next else { return Ok(false) };
            cost += work.and_then(|work| scan.carry_out(work, sink)).inspect_err(abort)?;
        }
        Ok(true)
    }
}

impl Scan<'_> {
    /// Gives all readings of `periods` to `own`, or some of them to new sinks, which it returns.
    pub(super) fn feed<S: Sink>(
        &self,
        periods: Vec<Period>,
        own: &mut S,
        new_sink: impl Fn() -> S,
    ) -> Result<Vec<S>> {
        let resampler = self
            .stages
            .resample()
            .map(|it| Resampler::new(self, it, periods.clone()))
            .transpose()?;
        let has_window = self.stages.window_order.is_some() && resampler.is_none();
        let partitions = has_window.then(|| Partitions::new(self, periods.clone())).transpose()?;
        let work: Box<dyn Iterator<Item = _> + Send> = match (&resampler, &partitions) {
            (Some(resampler), _) => {
                Box::new(resampler.ranges().map(move |it| Ok(Work::Resample(resampler, it))))
            }
            (_, Some(partitions)) => {
                Box::new(partitions.ranges().map(move |it| Ok(Work::Devices(partitions, it))))
            }
            _ => Box::new(
                self.blocks(periods, &self.devices).map_ok(|it| Work::Blocks(Box::new(it))),
            ),
        };
        let queue = &WorkQueue(Mutex::new(Some(work)));
        if !queue.feed(self, own, |own, cost| cost >= LONG_SCAN_COST && own.is_cheap_to_merge())? {
            return Ok(Vec::new());
        }
        let feed = |sink: &mut S, stop| queue.feed(self, sink, stop).map(drop);
        let mut helpers: Vec<S> = (1..self.threads).map(|_| new_sink()).collect();
        let tasks = helpers.iter_mut().map(|sink| -> Task<'_> {
            Box::new(move || feed(sink, |sink, _| !sink.is_cheap_to_merge()))
        });
        self.host.fork_join(tasks.collect(), &mut || feed(own, |_, _| false))?;
        Ok(helpers)
    }

    /// Returns the cost of the work.
    fn carry_out(&self, work: Work<'_>, sink: &mut impl Sink) -> Result<usize> {
        let blocks = match work {
            Work::Blocks(blocks) => *blocks,
            Work::Devices(partitions, devices) => {
                return partitions
                    .read(&devices, &mut |table| pass_on(partitions.scan, table, sink));
            }
            Work::Resample(resampler, devices) => return resampler.run(devices, sink),
        };
        let slices = if self.stages.is_empty() {
            sink.add_summaries(&blocks)?
        } else {
            self.matching_slices(&blocks)?
        };
        let decoded =
            slices.chunk_by(|a, b| a.block == b.block).map(|it| self.rows_to_decode(&blocks, it));
        let cost = SEGMENT_COST + BLOCK_COST * blocks.len() + decoded.sum::<usize>();
        self.tables(blocks, slices)?.try_for_each(|table| pass_on(self, table?, sink))?;
        Ok(cost)
    }
}

/// Runs the scan's stages on a table, and gives a sink what is left.
pub(super) fn pass_on<'a>(
    scan: &'a Scan<'a>,
    table: Rc<Table<'a>>,
    sink: &mut impl Sink,
) -> Result<()> {
    let table = scan.stages.apply(table)?;
    if table.len() == 0 { Ok(()) } else { sink.add_table(&table) }
}
