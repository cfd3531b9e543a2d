//! What each shard of a pool should have, and the moves that bring it there.

use super::Measure;
use super::draft::{Draft, Fate};
use super::offer::Need;
use super::size::{FEW_WRITES, Size};

/// Levelling starts when a shard is this far from the mean. Writes vary more by themselves.
const BAND: Size = Size { bytes: 0.12, writes: 0.2 };
/// It ends when all are within this much of the band.
const SLACK: f64 = 1.0 / 3.0;
/// A difference that is not worth a move, unless chunks are smaller still.
const FEW_BYTES: u64 = 64 << 10;

pub(super) struct Levels {
    pool: usize,
    /// The available shards, each with what it should have.
    targets: Vec<(usize, Size)>,
    /// The mean, or more where that is so little that the band would be too narrow to matter.
    unit: Size,
}

impl Levels {
    pub fn new(draft: &Draft, pool: usize) -> Self {
        Self::above(draft, pool, |shard| least_of(draft, shard, pool))
    }

    /// As even as the pool can be if each shard keeps its `least`.
    fn above(draft: &Draft, pool: usize, least: impl Fn(usize) -> Size) -> Self {
        let survey = draft.survey;
        let shards = survey.pools[pool].shards.iter().copied();
        let shards: Vec<_> = shards.filter(|&shard| survey.shards[shard].is_available).collect();
        let total = shards.iter().fold(draft.awaited[pool], |sum, &it| sum + draft.shards[it].size);
        let least: Vec<_> = shards.iter().copied().map(least).collect();
        let mean = Size::from_fn(|by| water_level(total[by], least.iter().map(|it| it[by])));
        let few_bytes = (survey.chunk_size / 4).clamp(1, FEW_BYTES) as f64;
        let few = Size { bytes: few_bytes, writes: FEW_WRITES };
        let targets = least.iter().map(|least| Size::from_fn(|by| least[by].max(mean[by])));
        Self {
            pool,
            targets: shards.into_iter().zip(targets).collect(),
            unit: Size::from_fn(|by| mean[by].max(few[by] / BAND[by])),
        }
    }

    /// Each shard, and by how many units it is above its target.
    fn excesses(&self, draft: &Draft) -> impl Iterator<Item = (usize, Size)> {
        let targets = self.targets.iter();
        targets.map(|&(shard, target)| (shard, (draft.shards[shard].size - target).over(self.unit)))
    }

    pub fn is_uneven(&self, draft: &Draft, measure: Measure) -> bool {
        self.excesses(draft).any(|(_, excess)| excess[measure].abs() > BAND[measure])
    }

    pub fn mark_donors(&self, draft: &mut Draft) {
        for &(shard, target) in &self.targets {
            let account = &mut draft.shards[shard];
            account.is_donor |=
                account.size.bytes > target.bytes || account.size.writes > target.writes;
        }
    }

    /// The shard that lacks most, of those that can take another move, and what it lacks.
    fn neediest(&self, draft: &Draft, measure: Measure) -> Option<(usize, Size)> {
        let open = self.excesses(draft).filter(|it| draft.shards[it.0].can_move());
        let (shard, excess) = open.min_by(|a, b| a.1[measure].total_cmp(&b.1[measure]))?;
        Some((shard, excess * -1.0))
    }

    fn need(&self, to: usize, measure: Measure, wanted: Size) -> Need {
        let (pool, unit, slack) = (self.pool, self.unit, SLACK * BAND[measure]);
        let wanted =
            Size::from_fn(|by| wanted[by].max(if by == measure { slack / 2.0 } else { 0.0 }));
        Need { pool, to, measure, unit, wanted, slack, gap: None, is_pressing: true }
    }

    /// Returns whether it found anything to do.
    pub fn level(&self, draft: &mut Draft, measure: Measure) -> bool {
        let (mut is_spent, mut has_acted) = (vec![false; draft.shards.len()], false);
        loop {
            let donors = self.excesses(draft);
            let donors = donors.filter(|it| !is_spent[it.0] && draft.shards[it.0].can_move());
            let donor = donors.max_by(|a, b| a.1[measure].total_cmp(&b.1[measure]));
            let Some(((from, excess), (to, lack))) = donor.zip(self.neediest(draft, measure))
            else {
                return has_acted;
            };
            let wanted = Size::from_fn(|by| excess[by].min(lack[by]));
            let worst = excess[measure].max(lack[measure]);
            if wanted[measure] <= 0.0 || worst <= SLACK * BAND[measure] {
                return has_acted;
            }
            let need = Need {
                gap: Some((draft.shards[from].size - draft.shards[to].size).over(self.unit)),
                is_pressing: worst > BAND[measure],
                ..self.need(to, measure, wanted)
            };
            let Some(offer) = need.choose(draft, &draft.shards[from].chunks) else {
                is_spent[from] = true;
                continue;
            };
            draft.accept(&offer, to, measure, reason(draft, from, to, measure));
            draft.shards[from].size -= offer.size;
            // What takes it past the mean may be a part that is yet to be cut, and is a guess.
            (is_spent[to], has_acted) = (true, true);
        }
    }
}

/// Moves a pool's chunks off draining shards and those of other zones, to whoever lacks most.
pub(super) fn send_home(draft: &mut Draft, pool: usize) {
    let (survey, strays) = (draft.survey, std::mem::take(&mut draft.strays[pool]));
    if strays.is_empty() {
        return;
    }
    let levels = Levels::above(draft, pool, |shard| draft.shards[shard].size);
    for (from, chunks) in strays {
        let id = survey.shards[from].id;
        let reason = match &survey.pools[pool].zone {
            _ if survey.shards[from].is_draining => format!("shard {id} is draining"),
            Some(zone) => format!("it is pinned to the zone {zone:?}"),
            None => format!("it is pinned to no zone, and shard {id} is in one"),
        };
        while draft.shards[from].can_move()
            && let Some((to, lack)) = levels.neediest(draft, Measure::Bytes)
            // Otherwise it would have to move again, to a shard that is only busy now.
            && (lack.bytes > 0.0 || levels.targets.iter().all(|it| draft.shards[it.0].can_move()))
            && let Some(offer) = levels.need(to, Measure::Bytes, lack).choose(draft, &chunks)
        {
            draft.accept(&offer, to, Measure::Bytes, reason.clone());
            draft.awaited[pool] -= offer.size;
        }
    }
}

/// What levelling a pool cannot take from a shard: other pools' chunks, and its largest that
/// cannot be cut, which would be as much of a burden anywhere.
fn least_of(draft: &Draft, shard: usize, pool: usize) -> Size {
    let (mut foreign, mut largest) = (Size::default(), Size::default());
    for &at in &draft.shards[shard].chunks {
        let (chunk, size) = (&draft.survey.chunks[at], draft.sizes[at]);
        if chunk.pool != pool {
            foreign += size;
        } else if draft.fates[at] == Fate::Stays {
            largest =
                Size::from_fn(|by| largest[by].max(if chunk.can_cut(by) { 0.0 } else { size[by] }));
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

fn reason(draft: &Draft, from: usize, to: usize, measure: Measure) -> String {
    let [(from, more), (to, less)] =
        [from, to].map(|it| (draft.survey.shards[it].id, draft.shards[it].size[measure].max(0.0)));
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
