//! Spreads a long scan's blocks over threads.
//!
//! A scan starts on one thread. Once it has proved long, helpers join it, each with a [`Sink`] of
//! its own, and all take blocks from one queue. The caller merges the helpers' sinks into its own.

use parking_lot::Mutex;
use sonde_engine::Blocks;

use super::Scan;
use crate::error::Result;
use crate::stage::Task;

/// A scan is long after this cost, which is counted in readings decoded.
const LONG_SCAN_COST: usize = 100_000;
/// The cost of reading one summary.
pub(super) const SUMMARY_COST: usize = 100;
/// How much a thread takes at once. Waiting for the queue takes longer than a few summaries do.
const BLOCKS_AT_ONCE: usize = 400;
const SEGMENTS_AT_ONCE: usize = 4;

/// What one thread gathers from the blocks that it is given.
pub(super) trait Sink: Send {
    /// Returns the cost of the blocks.
    fn add(&mut self, blocks: &Blocks<'_>) -> Result<usize>;

    fn is_cheap_to_merge(&self) -> bool;
}

/// `None` once a thread has failed, which stops the others.
struct BlockQueue<I>(Mutex<Option<I>>);

impl<'b, I: Iterator<Item = Result<Blocks<'b>>>> BlockQueue<I> {
    fn take(&self, max_segments: usize) -> Result<Vec<Blocks<'b>>> {
        let mut source = self.0.lock();
        let (mut taken, mut count) = (Vec::new(), 0);
        while count < BLOCKS_AT_ONCE && taken.len() < max_segments {
            let Some(blocks) = source.as_mut().and_then(Iterator::next).transpose()? else { break };
            // Blocks from a head or a merge are decoded already, and take memory.
            count += if blocks.are_stored() { blocks.len() } else { BLOCKS_AT_ONCE };
            taken.push(blocks);
        }
        Ok(taken)
    }

    /// Feeds `sink` until the queue is empty, which gives false, or `stop` accepts the cost so far.
    fn feed<S: Sink>(
        &self,
        sink: &mut S,
        at_once: usize,
        stop: fn(&S, usize) -> bool,
    ) -> Result<bool> {
        let abort = |_: &_| *self.0.lock() = None;
        let mut cost = 0;
        while !stop(sink, cost) {
            let taken = self.take(at_once).inspect_err(abort)?;
            if taken.is_empty() {
                return Ok(false);
            }
            for blocks in &taken {
                cost += sink.add(blocks).inspect_err(abort)?;
            }
        }
        Ok(true)
    }
}

impl Scan<'_> {
    /// Gives all `blocks` to `own`, or some of them to new sinks, which it returns.
    pub(super) fn in_parallel<'b, S: Sink>(
        &self,
        blocks: impl Iterator<Item = Result<Blocks<'b>>> + Send,
        own: &mut S,
        new_sink: impl Fn() -> S,
    ) -> Result<Vec<S>> {
        let queue = &BlockQueue(Mutex::new(Some(blocks)));
        if !queue.feed(own, 1, |own, cost| cost >= LONG_SCAN_COST && own.is_cheap_to_merge())? {
            return Ok(Vec::new());
        }
        let feed = |sink: &mut S, stop| queue.feed(sink, SEGMENTS_AT_ONCE, stop).map(drop);
        let mut helpers: Vec<S> = (1..self.threads).map(|_| new_sink()).collect();
        let tasks = helpers.iter_mut().map(|sink| -> Task<'_> {
            Box::new(move || feed(sink, |sink, _| !sink.is_cheap_to_merge()))
        });
        self.host.fork_join(tasks.collect(), &mut || feed(own, |_, _| false))?;
        Ok(helpers)
    }
}
