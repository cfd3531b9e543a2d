//! Shares a long scan's blocks among threads.

use std::thread;

use parking_lot::Mutex;
use sonde_engine::Blocks;

use crate::error::{Error, Result};
use crate::memory::STACK_BYTES;
use crate::run::CORES;

/// A scan that has done as much as decoding this many readings is worth more threads.
const LONG_SCAN: usize = 100_000;
/// Reading a summary is about as much work as decoding so many readings.
pub(super) const SUMMARY_WORK: usize = 100;
/// Blocks that a thread takes at once. Waiting for its turn takes longer than a few summaries do.
const BLOCKS_AT_ONCE: usize = 400;
const SEGMENTS_AT_ONCE: usize = 4;

/// One thread's part in a scan.
pub(super) trait Share: Send {
    /// Returns the work that it took, counted in readings decoded.
    fn add(&mut self, blocks: &Blocks<'_>) -> Result<usize>;

    /// Whether what it has gathered is quick to join to another share.
    fn is_light(&self) -> bool;
}

/// Gives all `blocks` to `own`, or some to new shares, which it returns. `shards` is how many
/// shards the query is running on at once.
pub(super) fn share_out<'b, S: Share>(
    blocks: impl Iterator<Item = Result<Blocks<'b>>> + Send,
    shards: usize,
    own: &mut S,
    new: impl Fn() -> S + Sync,
) -> Result<Vec<S>> {
    let source = Mutex::new(Some(blocks));
    let take = |most_segments| {
        let (mut source, mut taken, mut count) = (source.lock(), Vec::new(), 0);
        while count < BLOCKS_AT_ONCE && taken.len() < most_segments {
            let Some(blocks) = source.as_mut().and_then(Iterator::next).transpose()? else { break };
            // Those from a head or a merge are decoded already, and take memory.
            count += if blocks.are_stored() { blocks.len() } else { BLOCKS_AT_ONCE };
            taken.push(blocks);
        }
        Result::<_>::Ok(taken)
    };
    // Adds blocks until they run out, or it is `enough`. Returns whether any may be left.
    let work = |share: &mut S, at_once, enough: fn(&S, usize) -> bool| {
        let mut run = || {
            let mut done = 0;
            while !enough(share, done) {
                let taken = take(at_once)?;
                if taken.is_empty() {
                    return Ok(false);
                }
                done += taken.iter().map(|blocks| share.add(blocks)).sum::<Result<usize>>()?;
            }
            Result::<_>::Ok(true)
        };
        run().inspect_err(|_| *source.lock() = None)
    };
    if !work(own, 1, |own, done| done >= LONG_SCAN && own.is_light())? {
        return Ok(Vec::new());
    }
    thread::scope(|scope| {
        let help = || {
            let mut share = new();
            work(&mut share, SEGMENTS_AT_ONCE, |share, _| !share.is_light()).map(|_| share)
        };
        // A thread that cannot start leaves its share to the others.
        let spawn =
            |_| thread::Builder::new().stack_size(STACK_BYTES).spawn_scoped(scope, help).ok();
        let helpers: Vec<_> = (1..*CORES / shards).filter_map(spawn).collect();
        work(own, SEGMENTS_AT_ONCE, |_, _| false)?;
        let failed = |_| Error::internal("a scan thread failed");
        helpers.into_iter().map(|helper| helper.join().map_err(failed)?).collect()
    })
}
