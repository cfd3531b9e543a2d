//! A cluster that is only statistics, for the balancer's tests and its benchmark. A chunk's bytes
//! and writes are spread evenly over its points, and a plan takes effect at once.

use std::time::{Duration, Instant};

use sonde_model::ShardId;

use super::{Balancer, ChunkState, ClusterState, Plan, Pool, ShardState};

pub const CHUNK_SIZE: u64 = 64 << 20;

pub struct ClusterModel {
    pub cluster: ClusterState,
    /// How many points each chunk has, between which it can be cut.
    pub points: Vec<u32>,
    zones: Vec<Option<String>>,
    balancer: Balancer,
    pub moves: usize,
    pub bytes_moved: f64,
    /// How long each round that did something took to plan.
    pub rounds: Vec<Duration>,
}

impl ClusterModel {
    /// Pool 0 is of no zone, and pool N of the zone "N".
    pub fn new(pools_of_shards: &[usize]) -> Self {
        let zone = |pool: usize| (pool > 0).then(|| pool.to_string());
        let last = pools_of_shards.iter().copied().max().unwrap_or(0);
        let shard = |id| ShardState { id: ShardId(id), is_draining: false, is_available: true };
        let cluster = ClusterState {
            is_on: true,
            is_moving: false,
            chunk_size: CHUNK_SIZE,
            shards_unchanged_for: Duration::MAX,
            owners_unchanged_for: Duration::MAX,
            shards: (0..pools_of_shards.len() as u32).map(shard).collect(),
            pools: (0..=last).map(|pool| Pool { zone: zone(pool), shards: Vec::new() }).collect(),
            chunks: Vec::new(),
        };
        Self {
            cluster,
            points: Vec::new(),
            zones: pools_of_shards.iter().copied().map(zone).collect(),
            balancer: Balancer::default(),
            moves: 0,
            bytes_moved: 0.0,
            rounds: Vec::new(),
        }
    }

    /// A cluster with every fault at once. Of its shards a tenth are new and empty, one in fifty is
    /// draining, and one in twenty takes ten times its share of writes. Two of its three zones hold
    /// a fifth of it each, and one run of chunks in a hundred has just been pinned to another zone.
    pub fn disordered(shards: usize, chunks: usize, mut random: impl FnMut() -> f64) -> Self {
        let pools: Vec<_> = (0..shards).map(|shard| [0, 1, 0, 2, 0][shard % 5]).collect();
        let mut model = Self::new(&pools);
        let old = shards - shards / 10;
        (7..old).step_by(49).for_each(|shard| model.cluster.shards[shard].is_draining = true);
        let fullness: Vec<_> = (0..old).map(|_| 0.5 + random() / 2.0).collect();
        while model.points.len() < chunks {
            let shard = (random() * old as f64) as usize;
            let pool = (pools[shard] + usize::from(random() < 0.01)) % 3;
            let heat =
                if shard.is_multiple_of(21) { 2000.0 } else { 200.0 } * f64::from(random() < 0.2);
            for _ in 0..(1 + (random() * 8.0) as usize).min(chunks - model.points.len()) {
                let bytes = CHUNK_SIZE as f64 * fullness[shard] * (0.5 + random() / 2.0);
                model.add(shard, bytes, heat * random(), 1000).pool = pool;
            }
        }
        model
    }

    pub fn add(&mut self, shard: usize, bytes: f64, writes: f64, points: u32) -> &mut ChunkState {
        self.points.push(points);
        let writes = [writes; 2];
        self.cluster.chunks.push_mut(ChunkState { shard, bytes, writes, ..ChunkState::default() })
    }

    /// Plans a round and applies it.
    pub fn round(&mut self) -> Plan {
        let ClusterState { shards, pools, .. } = &mut self.cluster;
        let open = || (0..shards.len()).filter(|&shard| !shards[shard].is_draining);
        for pool in pools {
            pool.shards = open().filter(|&shard| self.zones[shard] == pool.zone).collect();
            if pool.shards.is_empty() {
                pool.shards = open().collect();
            }
        }
        #[expect(clippy::disallowed_methods, reason = "the benchmark reports real time")]
        let began = Instant::now();
        let plan = self.balancer.plan(&self.cluster);
        self.rounds.extend((!plan.is_empty()).then(|| began.elapsed()));
        self.apply(&plan);
        plan
    }

    fn apply(&mut self, plan: &Plan) {
        self.moves += plan.moves.len();
        for transfer in &plan.moves {
            for chunk in &mut self.cluster.chunks[transfer.chunks.clone()] {
                self.bytes_moved += chunk.bytes;
                chunk.shard = transfer.to;
            }
        }
        let (chunks, points) = (&mut self.cluster.chunks, &mut self.points);
        let old: Vec<_> = chunks.drain(..).zip(points.drain(..)).collect();
        let (mut splits, mut merges) =
            (plan.splits.iter().peekable(), plan.merges.iter().peekable());
        for (at, (mut chunk, count)) in old.into_iter().enumerate() {
            merges.next_if(|merge| merge.end == at);
            if merges.peek().is_some_and(|merge| merge.start < at)
                && let (Some(joined), Some(all)) = (chunks.last_mut(), points.last_mut())
            {
                joined.bytes += chunk.bytes;
                joined.writes = [0, 1].map(|half| joined.writes[half] + chunk.writes[half]);
                (joined.is_indivisible, *all) = (false, *all + count);
                continue;
            }
            let mut ends = vec![count];
            match splits.next_if(|split| split.chunk == at) {
                Some(_) if count < 2 => chunk.is_indivisible = true,
                Some(split) => {
                    let nearest = |share: &f64| (share * f64::from(count)).round() as u32;
                    ends.extend(split.shares.iter().map(|it| nearest(it).clamp(1, count - 1)));
                    ends.sort_unstable();
                    ends.dedup();
                }
                None => {}
            }
            for (start, end) in [0].iter().chain(&ends).zip(&ends) {
                let share = f64::from(end - start) / f64::from(count);
                let (bytes, writes) = (chunk.bytes * share, chunk.writes.map(|all| all * share));
                chunks.push(ChunkState { bytes, writes, ..chunk });
                points.push(end - start);
            }
        }
    }

    /// Returns whether a round found nothing to do before `limit` had passed.
    pub fn settle(&mut self, limit: usize) -> bool {
        (0..limit).any(|_| self.round().is_empty())
    }

    /// Each shard's bytes and writes.
    pub fn totals(&self) -> [Vec<f64>; 2] {
        let [mut bytes, mut writes] = [0; 2].map(|_| vec![0.0; self.cluster.shards.len()]);
        for chunk in &self.cluster.chunks {
            bytes[chunk.shard] += chunk.bytes;
            writes[chunk.shard] += chunk.writes[0];
        }
        [bytes, writes]
    }

    fn is_in_place(&self, chunk: &ChunkState) -> bool {
        let is_open = |shard: usize| !self.cluster.shards[shard].is_draining;
        let is_in_zone = |shard: usize| self.zones[shard] == self.cluster.pools[chunk.pool].zone;
        let has_no_shard = || !(0..self.zones.len()).any(|it| is_open(it) && is_in_zone(it));
        is_open(chunk.shard) && (is_in_zone(chunk.shard) || has_no_shard())
    }

    /// How many chunks are on a draining shard, or outside their zone.
    pub fn misplaced(&self) -> usize {
        self.cluster.chunks.iter().filter(|chunk| !self.is_in_place(chunk)).count()
    }

    /// The shards that stay, for each pool.
    fn members(&self) -> impl Iterator<Item = Vec<usize>> {
        self.cluster.pools.iter().map(|pool| {
            let open = (0..self.zones.len()).filter(|&it| !self.cluster.shards[it].is_draining);
            open.filter(|&shard| self.zones[shard] == pool.zone).collect()
        })
    }

    /// How far the worst shard is from its pool's mean, as a share of it, in bytes and in writes.
    pub fn unevenness(&self) -> [f64; 2] {
        self.totals().map(|totals| {
            let worst = self.members().flat_map(|shards| {
                let mean = shards.iter().map(|&it| totals[it]).sum::<f64>() / shards.len() as f64;
                Vec::from_iter(shards.iter().map(|&it| (totals[it] / mean - 1.0).abs()))
            });
            worst.fold(0.0, f64::max)
        })
    }

    /// The least that must move to put every chunk in its zone and every shard at its pool's mean.
    pub fn necessary_bytes(&self) -> f64 {
        let mut kept = vec![0.0; self.zones.len()];
        let mut pools = vec![0.0; self.cluster.pools.len()];
        for chunk in &self.cluster.chunks {
            pools[chunk.pool] += chunk.bytes;
            kept[chunk.shard] += if self.is_in_place(chunk) { chunk.bytes } else { 0.0 };
        }
        let lacks = self.members().zip(pools).map(|(shards, all)| {
            shards.iter().map(|&it| (all / shards.len() as f64 - kept[it]).max(0.0)).sum::<f64>()
        });
        lacks.sum()
    }
}
