//! Gathers what the balancer is told: the catalog, the shards' weights, and what went before.

use std::collections::{BTreeMap, HashMap, VecDeque};
use std::ops::Range;
use std::sync::Arc;
use std::time::Duration;

use sonde_model::{Chunk, CollectionId, KeyRange, ShardId, ShardKey};

use crate::catalog::{Catalog, Collection, ShardRecord};
use crate::clock::Instant;
use crate::control::balancer::{self, ChunkState, ClusterState, Pool, ShardState, Split};
use crate::error::Result;
use crate::ids::GroupId;
use crate::router::Router;
use crate::router::stats::ChunkStats;
use crate::router::stats::FetchChunkStats;
use crate::shard::{LOAD_WINDOW, Measure};

/// A chunk is not merged for this long, so that one split by hand can be moved by hand.
const MIN_MERGE_AGE: Duration = Duration::from_secs(30);
const STATS_TIMEOUT: Duration = Duration::from_secs(30);
/// A chunk that could not be split is tried again once it has grown by this factor, or this late.
const RETRY_GROWTH: f64 = 1.125;
const RETRY_BYTES: Duration = Duration::from_secs(3600);
const RETRY_WRITES: Duration = Duration::from_secs(60);

pub(super) struct Observation {
    pub catalog: Arc<Catalog>,
    pub survey: ClusterState,
    pub is_written: bool,
    /// Where each of the catalog's collections begins among the survey's chunks.
    starts: Vec<usize>,
}

impl Observation {
    pub fn chunk(&self, at: usize) -> (&Collection, &Chunk) {
        let place = self.survey.chunks[at].collection as usize;
        let collection = &self.catalog.collections[place];
        (collection, &chunks_of(collection)[at - self.starts[place]])
    }

    pub fn range(&self, chunks: &Range<usize>) -> (&Collection, KeyRange) {
        let ((collection, first), (_, last)) =
            (self.chunk(chunks.start), self.chunk(chunks.end - 1));
        (collection, KeyRange { min: first.range.min.clone(), max: last.range.max.clone() })
    }

    /// The survey's chunks that overlap a range.
    fn find(&self, collection: CollectionId, range: &KeyRange) -> Range<usize> {
        let place = self.catalog.collections.iter().position(|it| it.id == collection);
        place.map_or(0..0, |place| {
            let (chunks, start) = (chunks_of(&self.catalog.collections[place]), self.starts[place]);
            start + chunks.partition_point(|chunk| chunk.range.max <= range.min)
                ..start + chunks.partition_point(|chunk| chunk.range.min < range.max)
        })
    }
}

fn chunks_of(collection: &Collection) -> &[Chunk] {
    collection.chunks.as_ref().map_or(&[], |map| map.chunks())
}

pub(super) struct LoadMonitor {
    /// How long the slowest shard took to answer, the last time.
    pub cost: Duration,
    /// When each generation was first seen, back to the last that is old enough for merges.
    generations: VecDeque<(u32, Instant)>,
    shards: (Vec<ShardRecord>, Vec<bool>),
    shards_changed: Instant,
    moves: u64,
    owners_changed: Instant,
    /// Chunks that could not be split: their bytes then, and until when to believe it.
    unsplittable: HashMap<(CollectionId, KeyRange, Measure), (f64, Instant)>,
    /// The writes of chunks that have moved, until their recipients have seen a window of them.
    carried: HashMap<(CollectionId, KeyRange), ([f64; 2], Instant)>,
}

impl LoadMonitor {
    pub fn new() -> Self {
        Self {
            cost: Duration::ZERO,
            generations: VecDeque::new(),
            shards: Default::default(),
            shards_changed: Instant::now(),
            moves: 0,
            owners_changed: Instant::now(),
            unsplittable: HashMap::new(),
            carried: HashMap::new(),
        }
    }

    /// Notes the time of what has changed.
    pub fn observe(&mut self, catalog: &Catalog) {
        let now = Instant::now();
        if self.generations.back().is_none_or(|last| last.0 != catalog.generation) {
            self.generations.push_back((catalog.generation, now));
        }
        while self.generations.get(1).is_some_and(|next| now - next.1 >= MIN_MERGE_AGE) {
            self.generations.pop_front();
        }
        if self.shards.0 != catalog.shards {
            self.shards = (catalog.shards.clone(), vec![true; catalog.shards.len()]);
            self.shards_changed = now;
        }
        if self.moves != catalog.balancing.moves {
            (self.moves, self.owners_changed) = (catalog.balancing.moves, now);
        }
    }

    pub fn unchanged_for(&self) -> Duration {
        self.generations.back().map_or(Duration::ZERO, |last| last.1.elapsed())
    }

    pub fn note_unsplittable(&mut self, observation: &Observation, split: &Split) {
        let (collection, chunk) = observation.chunk(split.chunk);
        let wait = if split.measure == Measure::Bytes { RETRY_BYTES } else { RETRY_WRITES };
        let note = (observation.survey.chunks[split.chunk].bytes, Instant::now() + wait);
        self.unsplittable.insert((collection.id, chunk.range.clone(), split.measure), note);
    }

    pub fn carry_write_rates(&mut self, observation: &Observation, chunks: Range<usize>) {
        for at in chunks {
            let (collection, chunk) = observation.chunk(at);
            let note = (observation.survey.chunks[at].writes, Instant::now() + LOAD_WINDOW);
            self.carried.insert((collection.id, chunk.range.clone()), note);
        }
    }

    /// `None` if the chunks changed meanwhile.
    pub async fn survey(&mut self, router: &Router) -> Option<Observation> {
        let catalog = router.catalog();
        self.observe(&catalog);
        let weighing =
            catalog.shards.iter().map(|shard| weigh(router, shard.id, catalog.generation));
        let answers = futures::future::join_all(weighing).await;
        self.cost = answers.iter().flatten().map(|answer| answer.1).max().unwrap_or_default();
        let mut weights: BTreeMap<_, _> = (catalog.shards.iter().zip(answers))
            .filter_map(|(shard, answer)| Some((shard.id, answer.ok()?.0.into_iter())))
            .collect();
        let mut is_moving = false;
        for migration in &catalog.balancing.migrations {
            let ends = [migration.from, migration.to];
            // One that is stuck must not hold up the other shards.
            match ends.iter().all(|shard| weights.contains_key(shard)) {
                true => is_moving = true,
                false => weights.retain(|shard, _| !ends.contains(shard)),
            }
        }
        let available =
            Vec::from_iter(catalog.shards.iter().map(|it| weights.contains_key(&it.id)));
        if self.shards.1 != available {
            // A replica that has just started has missed writes, and counts its replay as new ones.
            let mut shards = catalog.shards.iter().zip(&self.shards.1);
            if shards.any(|(it, was)| !was && weights.get(&it.id).is_some_and(|it| it.len() > 0)) {
                self.owners_changed = Instant::now();
            }
            (self.shards.1, self.shards_changed) = (available, Instant::now());
        }
        let shard = |(record, &is_available): (&ShardRecord, _)| ShardState {
            id: record.id,
            is_draining: record.is_draining,
            is_available,
        };
        let survey = ClusterState {
            is_on: !catalog.balancing.is_off,
            is_moving,
            chunk_size: catalog.balancing.chunk_size,
            shards_unchanged_for: self.shards_changed.elapsed(),
            owners_unchanged_for: self.owners_changed.elapsed(),
            shards: catalog.shards.iter().zip(&self.shards.1).map(shard).collect(),
            pools: Vec::new(),
            chunks: Vec::new(),
        };
        let mut observation =
            Observation { catalog, survey, is_written: false, starts: Vec::new() };
        self.add_chunks(&mut observation, &mut weights)?;
        self.add_notes(&mut observation);
        // A move that ended during the weighing was counted at both its ends, or at neither.
        (router.catalog().balancing.moves == self.moves).then_some(observation)
    }

    fn add_chunks(
        &self,
        Observation { catalog, survey, is_written, starts }: &mut Observation,
        weights: &mut BTreeMap<ShardId, impl Iterator<Item = ChunkStats>>,
    ) -> Option<()> {
        let places: HashMap<_, _> = catalog.shards.iter().map(|shard| shard.id).zip(0..).collect();
        let settled =
            self.generations.front().filter(|it| it.1.elapsed() >= MIN_MERGE_AGE).map(|it| it.0);
        for (place, collection) in catalog.collections.iter().enumerate() {
            let (start, mut weighed) = (survey.chunks.len(), Vec::new());
            // Its writes always go to its last chunk, so moving that chunk would not spread them.
            let is_by_time =
                collection.spec.as_ref().is_some_and(|it| it.shard_key == ShardKey::Time);
            for chunk in chunks_of(collection) {
                let is_it =
                    |it: &ChunkStats| it.collection == collection.id && it.range == chunk.range;
                let weight = match weights.get_mut(&chunk.shard) {
                    Some(answer) => answer.next().filter(is_it)?.weight,
                    None => Default::default(),
                };
                let zone = collection.zone_of(&chunk.range);
                let known = survey.pools.iter().position(|pool| pool.zone.as_deref() == zone);
                if known.is_none() {
                    let shards = catalog.shards_for(zone).iter().map(|id| places[id]).collect();
                    survey.pools.push(Pool { zone: zone.map(String::from), shards });
                }
                *is_written |= weight.writes != [0.0; 2];
                weighed.push(weight);
                survey.chunks.push(ChunkState {
                    collection: place as u32,
                    shard: *places.get(&chunk.shard)?,
                    pool: known.unwrap_or(survey.pools.len() - 1),
                    writes: if is_by_time { [0.0; 2] } else { weight.writes },
                    is_recently_changed: Some(chunk.stamp) > settled,
                    is_indivisible: collection.spec.is_none(),
                    ..ChunkState::default()
                });
            }
            let sizes = survey.chunks[start..].iter_mut().zip(balancer::steady_bytes(&weighed));
            sizes.for_each(|(chunk, bytes)| chunk.bytes = bytes);
            starts.push(start);
        }
        weights.values_mut().all(|answer| answer.next().is_none()).then_some(())
    }

    fn add_notes(&mut self, observation: &mut Observation) {
        let now = Instant::now();
        self.unsplittable.retain(|(collection, range, measure), &mut (bytes, until)| {
            let Some(at) = observation.find(*collection, range).next() else { return false };
            let is_same = observation.chunk(at).1.range == *range && now < until;
            let chunk = &mut observation.survey.chunks[at];
            let (flag, holds) = match measure {
                Measure::Bytes => (&mut chunk.is_indivisible, chunk.bytes <= bytes * RETRY_GROWTH),
                Measure::Writes => (&mut chunk.has_writes_at_one_point, true),
            };
            *flag |= is_same && holds;
            is_same && holds
        });
        self.carried.retain(|_, note| now < note.1);
        let mut carried = Vec::from_iter(&self.carried);
        carried.sort_by_key(|(_, note)| note.1);
        for ((collection, range), (writes, _)) in carried {
            let pieces = observation.find(*collection, range);
            let pieces = &mut observation.survey.chunks[pieces];
            let bytes = pieces.iter().map(|piece| piece.bytes).sum::<f64>().max(1.0);
            pieces.iter_mut().for_each(|it| it.writes = writes.map(|all| all * it.bytes / bytes));
        }
    }
}

/// A shard's chunks, and how long it took to weigh them.
async fn weigh(
    router: &Router,
    shard: ShardId,
    generation: u32,
) -> Result<(Vec<ChunkStats>, Duration)> {
    let (primary, began) = (router.primary(GroupId::Shard(shard))?, Instant::now());
    let (router, call) = (
        router.until(Some(began + STATS_TIMEOUT)),
        FetchChunkStats { shard, generation, is_exact: false },
    );
    Ok((router.call(primary, call).await?, began.elapsed()))
}
