//! Splits and merges that keep chunks near their size. What is merged is at most half of what
//! would be split, so neither undoes the other.

use std::ops::Range;

use super::Measure;
use super::draft::{Draft, Fate};
use super::size::{FEW_WRITES, Size};

/// In one round. Each costs a look through a chunk's index, or an entry in the catalog's log.
const MOST_SPLITS: usize = 256;
const MOST_MERGES: usize = 64;
const MOST_PIECES: u64 = 64;
/// Of the cluster's writes. The halves of a chunk that had them all stay clear of it.
const HOT_SHARE: f64 = 0.6;

/// Halves each chunk that is too large, and the halves, until they are not.
pub(super) fn split_large(draft: &mut Draft) {
    let survey = draft.survey;
    for (at, chunk) in survey.chunks.iter().enumerate() {
        if chunk.bytes > survey.chunk_size as f64
            && chunk.can_cut(Measure::Bytes)
            && draft.fates[at] == Fate::Stays
            && draft.cuts.len() < MOST_SPLITS
        {
            let pieces = (chunk.bytes / survey.chunk_size as f64).ceil() as u64;
            let pieces = pieces.clamp(2, MOST_PIECES).next_power_of_two();
            let shares = (1..pieces).map(|piece| piece as f64 / pieces as f64);
            draft.split(at, Measure::Bytes, shares.collect());
        }
    }
}

/// Halves the writes of a chunk that takes most of them, where another shard could take half.
pub(super) fn split_hot(draft: &mut Draft) {
    let survey = draft.survey;
    let all: f64 = draft.shards.iter().map(|shard| shard.size.writes).sum();
    let hot = draft.sizes.iter().position(|size| size.writes > FEW_WRITES.max(HOT_SHARE * all));
    if let Some(at) = hot
        && draft.fates[at] == Fate::Stays
        && survey.chunks[at].can_cut(Measure::Writes)
        && survey.shards.len() > 1
    {
        draft.split(at, Measure::Writes, vec![0.5]);
    }
}

pub(super) fn merges(draft: &Draft) -> Vec<Range<usize>> {
    let (survey, mut merges) = (draft.survey, Vec::new());
    let all: f64 = draft.shards.iter().map(|shard| shard.size.writes).sum();
    let (full, warm) = (survey.chunk_size as f64, FEW_WRITES.max(HOT_SHARE * all) / 2.0);
    let is_free = |at: usize| draft.fates[at] == Fate::Stays && !survey.chunks[at].is_fresh;
    // Even a burst of writes counts here, since it may be the start of more.
    let size_of = |at: usize| {
        let chunk = &survey.chunks[at];
        Size { bytes: chunk.bytes, writes: chunk.writes[0].max(chunk.writes[1]) }
    };
    let mut first = 0;
    while first < survey.chunks.len() && merges.len() < MOST_MERGES {
        // A donor's chunks may have been cut to be moved, and would only be cut again.
        let is_donor = draft.shards[survey.chunks[first].shard].is_donor;
        let (mut size, mut next) = (size_of(first), first + 1);
        while is_free(first) && survey.follows_on(next) && is_free(next) {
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
