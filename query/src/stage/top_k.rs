//! The best results so far of a `$group` that a `$sort` with a limit follows.
//!
//! A whole group that is worse than so many others need never be ranked, nor even enter the table.

use parking_lot::Mutex;

use super::{Group, Sort};

pub struct TopKThreshold {
    /// The one whose result the sort looks at first.
    pub accumulator: usize,
    /// Makes the best estimate the least.
    sign: f64,
    limit: usize,
    best: Mutex<Best>,
}

struct Best {
    places: Vec<f64>,
    /// At least `limit` groups are no worse than this.
    cutoff: f64,
}

impl TopKThreshold {
    pub fn new(group: &Group, sort: &Sort) -> Option<Self> {
        let (key, limit) = (&sort.keys[0], sort.limit.filter(|&limit| limit > 0)?);
        let accumulator = group.accumulators.iter().position(|it| it.field == key.path.as_str())?;
        let best = Mutex::new(Best { places: Vec::new(), cutoff: f64::INFINITY });
        Some(Self { accumulator, sign: if key.descending { -1.0 } else { 1.0 }, limit, best })
    }

    /// Takes whole groups' [estimates](crate::accumulator::States::estimates), and returns the
    /// numbers of those that the sort may keep.
    pub fn admit(&self, estimates: &[f64]) -> Vec<u32> {
        let Best { places, cutoff } = &mut *self.best.lock();
        let (known, own) = (places.len(), || estimates.iter().map(|it| it * self.sign));
        places.extend(own().filter(|place| place <= cutoff));
        if places.len() > known && places.len() >= self.limit.saturating_add(self.limit / 4) {
            *cutoff = *places.select_nth_unstable_by(self.limit - 1, f64::total_cmp).1;
            places.truncate(self.limit);
        }
        (0..).zip(own()).filter(|(_, place)| place <= cutoff).map(|(number, _)| number).collect()
    }
}
