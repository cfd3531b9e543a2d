//! The score that a group must reach to survive the `$sort` and `$limit` after its `$group`.
//!
//! With a limit of k, a complete group that is worse than k others need not enter the table.

use parking_lot::Mutex;

use super::{Group, Sort};

pub struct TopKThreshold {
    /// The accumulator whose result is the sort's first key.
    pub accumulator: usize,
    /// Makes the best estimate the least.
    sign: f64,
    limit: usize,
    best: Mutex<Best>,
}

struct Best {
    scores: Vec<f64>,
    /// At least `limit` groups are no worse than this.
    cutoff: f64,
}

impl TopKThreshold {
    pub fn new(group: &Group, sort: &Sort) -> Option<Self> {
        let key = &sort.keys[0];
        let limit = sort.limit.filter(|&limit| limit > 0)?;
        let accumulator = group.accumulators.iter().position(|it| it.field == key.path.as_str())?;
        let best = Mutex::new(Best { scores: Vec::new(), cutoff: f64::INFINITY });
        Some(Self { accumulator, sign: if key.descending { -1.0 } else { 1.0 }, limit, best })
    }

    /// Takes whole groups' [estimates](crate::accumulator::States::estimates), and returns the
    /// numbers of those that the sort may keep.
    pub fn admit(&self, estimates: &[f64]) -> Vec<u32> {
        let Best { scores, cutoff } = &mut *self.best.lock();
        let known = scores.len();
        let own = || estimates.iter().map(|it| it * self.sign);
        scores.extend(own().filter(|score| score <= cutoff));
        if scores.len() > known && scores.len() >= self.limit.saturating_add(self.limit / 4) {
            *cutoff = *scores.select_nth_unstable_by(self.limit - 1, f64::total_cmp).1;
            scores.truncate(self.limit);
        }
        (0..).zip(own()).filter(|(_, score)| score <= cutoff).map(|(number, _)| number).collect()
    }
}
