//! What each shard of a pool should have, and the moves that bring it there.

use super::Measure;
use super::builder::{Decision, PlanBuilder};
use super::candidate::Demand;
use super::load::{Load, MIN_WRITES};

/// Levelling starts when a shard is this far from the mean. Writes vary more by themselves.
const THRESHOLD: Load = Load { bytes: 0.12, writes: 0.2 };
/// Levelling ends when all shards are within this share of the threshold.
const SLACK: f64 = 1.0 / 3.0;
/// A difference that is not worth a move, unless chunks are smaller still.
const MIN_BYTES: u64 = 64 << 10;

pub(super) struct Targets {
    pool: usize,
    /// The available shards, each with what it should have.
    targets: Vec<(usize, Load)>,
    /// The mean, or more where that is so little that the threshold would be too small to matter.
    unit: Load,
}

impl Targets {
    pub fn new(plan: &PlanBuilder, pool: usize) -> Self {
        Self::above(plan, pool, |shard| immovable_load(plan, shard, pool))
    }

    /// As even as the pool can be if each shard keeps its `least`.
    fn above(plan: &PlanBuilder, pool: usize, least: impl Fn(usize) -> Load) -> Self {
        let cluster = plan.cluster;
        let shards = cluster.pools[pool].shards.iter().copied();
        let shards: Vec<_> = shards.filter(|&shard| cluster.shards[shard].is_available).collect();
        let total = shards.iter().fold(plan.incoming[pool], |sum, &it| sum + plan.shards[it].size);
        let least: Vec<_> = shards.iter().copied().map(least).collect();
        let mean = Load::from_fn(|by| water_level(total[by], least.iter().map(|it| it[by])));
        let few_bytes = (cluster.chunk_size / 4).clamp(1, MIN_BYTES) as f64;
        let few = Load { bytes: few_bytes, writes: MIN_WRITES };
        let targets = least.iter().map(|least| Load::from_fn(|by| least[by].max(mean[by])));
        Self {
            pool,
            targets: shards.into_iter().zip(targets).collect(),
            unit: Load::from_fn(|by| mean[by].max(few[by] / THRESHOLD[by])),
        }
    }

    /// Each shard, and by how many units it is above its target.
    fn excesses(&self, plan: &PlanBuilder) -> impl Iterator<Item = (usize, Load)> {
        let targets = self.targets.iter();
        targets.map(|&(shard, target)| (shard, (plan.shards[shard].size - target).over(self.unit)))
    }

    pub fn is_uneven(&self, plan: &PlanBuilder, measure: Measure) -> bool {
        self.excesses(plan).any(|(_, excess)| excess[measure].abs() > THRESHOLD[measure])
    }

    pub fn mark_donors(&self, plan: &mut PlanBuilder) {
        for &(shard, target) in &self.targets {
            let load = &mut plan.shards[shard];
            load.is_donor |= load.size.bytes > target.bytes || load.size.writes > target.writes;
        }
    }

    /// The shard that lacks most, of those that can take another move, and what it lacks.
    fn least_loaded(&self, plan: &PlanBuilder, measure: Measure) -> Option<(usize, Load)> {
        let open = self.excesses(plan).filter(|it| plan.shards[it.0].can_move());
        let (shard, excess) = open.min_by(|a, b| a.1[measure].total_cmp(&b.1[measure]))?;
        Some((shard, excess * -1.0))
    }

    fn need(&self, to: usize, measure: Measure, wanted: Load) -> Demand {
        let pool = self.pool;
        let unit = self.unit;
        let slack = SLACK * THRESHOLD[measure];
        let wanted =
            Load::from_fn(|by| wanted[by].max(if by == measure { slack / 2.0 } else { 0.0 }));
        Demand { pool, to, measure, unit, wanted, slack, gap: None, is_urgent: true }
    }

    /// Moves load from the most loaded shard to the least, over and over. Returns whether it did.
    pub fn level(&self, plan: &mut PlanBuilder, measure: Measure) -> bool {
        let mut is_exhausted = vec![false; plan.shards.len()];
        let mut has_acted = false;
        loop {
            let donors = self.excesses(plan);
            let donors = donors.filter(|it| !is_exhausted[it.0] && plan.shards[it.0].can_move());
            let donor = donors.max_by(|a, b| a.1[measure].total_cmp(&b.1[measure]));
            let Some(((from, excess), (to, lack))) = donor.zip(self.least_loaded(plan, measure))
            else {
                return has_acted;
            };
            let wanted = Load::from_fn(|by| excess[by].min(lack[by]));
            let worst = excess[measure].max(lack[measure]);
            if wanted[measure] <= 0.0 || worst <= SLACK * THRESHOLD[measure] {
                return has_acted;
            }
            let need = Demand {
                gap: Some((plan.shards[from].size - plan.shards[to].size).over(self.unit)),
                is_urgent: worst > THRESHOLD[measure],
                ..self.need(to, measure, wanted)
            };
            let Some(candidate) = need.choose(plan, &plan.shards[from].chunks) else {
                is_exhausted[from] = true;
                continue;
            };
            plan.accept(&candidate, to, measure, reason(plan, from, to, measure));
            plan.shards[from].size -= candidate.size;
            // What takes it past the mean may be a part that is yet to be cut, and is a guess.
            (is_exhausted[to], has_acted) = (true, true);
        }
    }
}

/// Moves a pool's chunks off draining shards and those of other zones, to the least loaded.
pub(super) fn evacuate(plan: &mut PlanBuilder, pool: usize) {
    let cluster = plan.cluster;
    let misplaced = std::mem::take(&mut plan.misplaced[pool]);
    if misplaced.is_empty() {
        return;
    }
    let targets = Targets::above(plan, pool, |shard| plan.shards[shard].size);
    for (from, chunks) in misplaced {
        let id = cluster.shards[from].id;
        let reason = match &cluster.pools[pool].zone {
            _ if cluster.shards[from].is_draining => format!("shard {id} is draining"),
            Some(zone) => format!("it is pinned to the zone {zone:?}"),
            None => format!("it is pinned to no zone, and shard {id} is in one"),
        };
        while plan.shards[from].can_move()
            && let Some((to, lack)) = targets.least_loaded(plan, Measure::Bytes)
            // Otherwise it would have to move again, to a shard that is only busy now.
            && (lack.bytes > 0.0 || targets.targets.iter().all(|it| plan.shards[it.0].can_move()))
            && let Some(candidate) = targets.need(to, Measure::Bytes, lack).choose(plan, &chunks)
        {
            plan.accept(&candidate, to, Measure::Bytes, reason.clone());
            plan.incoming[pool] -= candidate.size;
        }
    }
}

/// What levelling a pool cannot take from a shard: other pools' chunks, and its largest that
/// cannot be cut, which would be as much of a burden anywhere.
fn immovable_load(plan: &PlanBuilder, shard: usize, pool: usize) -> Load {
    let (mut foreign, mut largest) = (Load::default(), Load::default());
    for &at in &plan.shards[shard].chunks {
        let chunk = &plan.cluster.chunks[at];
        let size = plan.sizes[at];
        if chunk.pool != pool {
            foreign += size;
        } else if plan.decisions[at] == Decision::Open {
            largest = Load::from_fn(|by| {
                largest[by].max(if chunk.can_split(by) { 0.0 } else { size[by] })
            });
        }
    }
    foreign + largest
}

/// The mean of the shards that can come down to it, once the others have kept their least.
fn water_level(mut total: f64, least: impl Iterator<Item = f64>) -> f64 {
    let mut least: Vec<_> = least.collect();
    least.sort_by(f64::total_cmp);
    while let [_, .., most] = least[..]
        && most > total / least.len() as f64
    {
        total -= most;
        least.pop();
    }
    total / least.len().max(1) as f64
}

fn reason(plan: &PlanBuilder, from: usize, to: usize, measure: Measure) -> String {
    let [(from, more), (to, less)] =
        [from, to].map(|it| (plan.cluster.shards[it].id, plan.shards[it].size[measure].max(0.0)));
    match measure {
        Measure::Bytes => {
            let (unit, name) = if more < 1e7 { (1e3, "kB") } else { (1e6, "MB") };
            let (more, less) = (more / unit, less / unit);
            format!("shard {from} holds {more:.0} {name}, and shard {to} only {less:.0} {name}")
        }
        Measure::Writes => {
            format!("shard {from} takes {more:.0} readings a second, and shard {to} only {less:.0}")
        }
    }
}
