//! Splits and merges that keep chunks near their size. What is merged is at most half of what
//! would be split, so neither undoes the other.

use std::ops::Range;

use super::Measure;
use super::builder::{Decision, PlanBuilder};
use super::load::{Load, MIN_WRITES};

/// The limits of one round. Each costs a look through a chunk's index, or an entry in the catalog's
/// log.
const MAX_SPLITS: usize = 256;
const MAX_MERGES: usize = 64;
const MAX_PIECES: u64 = 64;
/// A chunk is hot with this share of the cluster's writes. Half of a chunk that had them all is
/// not.
const HOT_SHARE: f64 = 0.6;

/// Halves each chunk that is too large, and the halves, until they are not.
pub(super) fn split_large(plan: &mut PlanBuilder) {
    let cluster = plan.cluster;
    for (at, chunk) in cluster.chunks.iter().enumerate() {
        if chunk.bytes > cluster.chunk_size as f64
            && chunk.can_split(Measure::Bytes)
            && plan.decisions[at] == Decision::Open
            && plan.cuts.len() < MAX_SPLITS
        {
            let pieces = (chunk.bytes / cluster.chunk_size as f64).ceil() as u64;
            let pieces = pieces.clamp(2, MAX_PIECES).next_power_of_two();
            let shares = (1..pieces).map(|piece| piece as f64 / pieces as f64);
            plan.split(at, Measure::Bytes, shares.collect());
        }
    }
}

/// Halves the writes of a chunk that takes most of them, where another shard could take half.
pub(super) fn split_hot(plan: &mut PlanBuilder) {
    let cluster = plan.cluster;
    let all: f64 = plan.shards.iter().map(|shard| shard.size.writes).sum();
    let hot = plan.sizes.iter().position(|size| size.writes > MIN_WRITES.max(HOT_SHARE * all));
    if let Some(at) = hot
        && plan.decisions[at] == Decision::Open
        && cluster.chunks[at].can_split(Measure::Writes)
        && cluster.shards.len() > 1
    {
        plan.split(at, Measure::Writes, vec![0.5]);
    }
}

/// The runs of small, cool neighbours that the plan leaves alone.
pub(super) fn merges(plan: &PlanBuilder) -> Vec<Range<usize>> {
    let cluster = plan.cluster;
    let mut merges = Vec::new();
    let all: f64 = plan.shards.iter().map(|shard| shard.size.writes).sum();
    let full = cluster.chunk_size as f64;
    let warm = MIN_WRITES.max(HOT_SHARE * all) / 2.0;
    let is_free =
        |at: usize| plan.decisions[at] == Decision::Open && !cluster.chunks[at].is_recently_changed;
    // Even a burst of writes counts here, since it may be the start of more.
    let size_of = |at: usize| {
        let chunk = &cluster.chunks[at];
        Load { bytes: chunk.bytes, writes: chunk.writes[0].max(chunk.writes[1]) }
    };
    let mut first = 0;
    while first < cluster.chunks.len() && merges.len() < MAX_MERGES {
        // A donor's chunks may have been cut to be moved, and would only be cut again.
        let is_donor = plan.shards[cluster.chunks[first].shard].is_donor;
        let (mut size, mut next) = (size_of(first), first + 1);
        while is_free(first) && cluster.continues_previous(next) && is_free(next) {
            let joined = size + size_of(next);
            let is_small = match size.bytes.min(size_of(next).bytes) == 0.0 {
                true => joined.bytes <= full,
                false => joined.bytes <= full / 2.0 && !is_donor,
            };
            if !is_small || joined.writes > warm {
                break;
            }
            (size, next) = (joined, next + 1);
        }
        merges.extend((next > first + 1).then_some(first..next));
        first = next;
    }
    merges
}
