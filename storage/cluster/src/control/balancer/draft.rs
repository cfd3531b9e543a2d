//! A plan being made, and the cluster as it would be afterwards.

use std::collections::BTreeMap;
use std::ops::Range;

use super::offer::Offer;
use super::size::{self, Size};
use super::{Measure, Plan, Split, Survey, Transfer};

/// A shard's moves come one after another, and more would be made on stale weights.
const MOVES_PER_SHARD: usize = 16;

#[derive(Clone, Copy, PartialEq, Eq)]
pub(super) enum Fate {
    Stays,
    /// Part of it is spoken for, and the rest may still be.
    Cut(Measure),
    Decided,
}

#[derive(Clone, Default)]
pub(super) struct Account {
    /// Without the chunks that must leave.
    pub size: Size,
    /// Those that may stay, ascending.
    pub chunks: Vec<usize>,
    pub moves: usize,
    /// It is above the mean of an uneven pool.
    pub is_donor: bool,
}

impl Account {
    pub fn can_move(&self) -> bool {
        self.moves < MOVES_PER_SHARD
    }
}

pub(super) struct Draft<'a> {
    pub survey: &'a Survey,
    /// Of each chunk, less any part that is spoken for.
    pub sizes: Vec<Size>,
    pub fates: Vec<Fate>,
    pub shards: Vec<Account>,
    /// For each pool, its chunks on each shard that they must leave.
    pub strays: Vec<BTreeMap<usize, Vec<usize>>>,
    /// For each pool, the size of the strays that have no move yet.
    pub awaited: Vec<Size>,
    pub cuts: BTreeMap<usize, (Measure, Vec<f64>)>,
    pub moves: Vec<Transfer>,
}

impl<'a> Draft<'a> {
    pub fn new(survey: &'a Survey) -> Self {
        let mut draft = Self {
            survey,
            sizes: size::sustained(survey),
            fates: vec![Fate::Stays; survey.chunks.len()],
            shards: vec![Account::default(); survey.shards.len()],
            strays: vec![BTreeMap::new(); survey.pools.len()],
            awaited: vec![Size::default(); survey.pools.len()],
            cuts: BTreeMap::new(),
            moves: Vec::new(),
        };
        for (at, chunk) in survey.chunks.iter().enumerate() {
            let shard = &survey.shards[chunk.shard];
            let is_home = || survey.pools[chunk.pool].shards.binary_search(&chunk.shard).is_ok();
            if !shard.is_available {
                draft.fates[at] = Fate::Decided;
            } else if shard.is_draining || (survey.is_on && !is_home()) {
                draft.strays[chunk.pool].entry(chunk.shard).or_default().push(at);
                draft.awaited[chunk.pool] += draft.sizes[at];
            } else {
                draft.shards[chunk.shard].chunks.push(at);
                draft.shards[chunk.shard].size += draft.sizes[at];
            }
        }
        draft
    }

    /// Credits the recipient, and leaves it to the caller to debit whoever had the chunks. Part of
    /// a chunk is only cut off for now.
    pub fn accept(&mut self, offer: &Offer, to: usize, measure: Measure, reason: String) {
        let first = offer.chunks.start;
        self.shards[self.survey.chunks[first].shard].moves += 1;
        self.shards[to].moves += 1;
        self.shards[to].size += offer.size;
        if offer.is_part {
            // Cuts at the first and last writes leave the cold ends of a chunk where they are.
            let ends = if measure == Measure::Writes { vec![1.0, 0.0] } else { Vec::new() };
            let shares = &mut self.cuts.entry(first).or_insert((measure, ends)).1;
            let before = shares.last().copied().unwrap_or(0.0);
            shares.push(before + (1.0 - before) * offer.size[measure] / self.sizes[first][measure]);
            self.sizes[first] -= offer.size;
            self.fates[first] = Fate::Cut(measure);
            return;
        } else if self.fates[first] == Fate::Stays {
            self.moves.push(Transfer { chunks: offer.chunks.clone(), to, reason });
        }
        self.fates[offer.chunks.clone()].fill(Fate::Decided);
    }

    pub fn split(&mut self, chunk: usize, measure: Measure, shares: Vec<f64>) {
        self.cuts.insert(chunk, (measure, shares));
        self.fates[chunk] = Fate::Decided;
    }

    pub fn finish(self, merges: Vec<Range<usize>>) -> Plan {
        let split = |(chunk, (measure, shares))| Split { chunk, measure, shares };
        Plan { splits: self.cuts.into_iter().map(split).collect(), merges, moves: self.moves }
    }
}
