//! Which of a collection's ranges are being written to now. It is a sample, and is not replicated.

use crate::clock::{self, Instant};
use std::collections::VecDeque;
use std::time::Duration;

use rand::Rng;
use sonde_model::{Batch, Hour, KeyRange, Point, ShardKey};

/// How far back write load is measured.
pub(crate) const LOAD_WINDOW: Duration = Duration::from_secs(20);
const SLOT: Duration = Duration::from_secs(1);
/// For each slot. With a window's 5,000, a quarter of the load is measured to within 3% of itself.
const SAMPLES: usize = 256;

#[derive(Default)]
pub(super) struct WriteLoad(VecDeque<Slot>);

struct Slot {
    began: Instant,
    rows: u64,
    samples: Vec<Point>,
}

impl WriteLoad {
    pub fn record(&mut self, key: ShardKey, batch: &Batch, now: Instant) {
        self.0.retain(|slot| now - slot.began < LOAD_WINDOW);
        if self.0.back().is_none_or(|slot| now - slot.began >= SLOT) {
            self.0.push_back(Slot { began: now, rows: 0, samples: Vec::new() });
        }
        let (Some(slot), mut random) = (self.0.back_mut(), clock::rng()) else { return };
        let point = |row| key.point(batch.identity(row).0, Hour::of(batch.time[row]));
        slot.rows += batch.len() as u64;
        if slot.rows <= SAMPLES as u64 {
            return slot.samples.extend((0..batch.len()).map(point));
        }
        // The batch gets its share of the slot's samples, in place of earlier ones.
        let share = SAMPLES as f64 * batch.len() as f64 / slot.rows as f64;
        let count = ((share + random.random::<f64>()) as usize).min(SAMPLES);
        while slot.samples.len() + count > SAMPLES {
            slot.samples.swap_remove(random.random_range(0..slot.samples.len()));
        }
        slot.samples.extend((0..count).map(|_| point(random.random_range(0..batch.len()))));
    }

    /// Each sample, how long ago it was, and how many readings it stands for.
    fn samples(&self, now: Instant) -> impl Iterator<Item = (&Point, Duration, f64)> {
        self.0.iter().filter(move |slot| now - slot.began < LOAD_WINDOW).flat_map(move |slot| {
            let weight = slot.rows as f64 / slot.samples.len() as f64;
            slot.samples.iter().map(move |point| (point, now - slot.began, weight))
        })
    }

    /// Readings a second in each of sorted, disjoint ranges: in the window's later half, and its earlier.
    pub fn rates(&self, ranges: &[KeyRange], now: Instant) -> Vec<[f64; 2]> {
        let mut rates = vec![[0.0; 2]; ranges.len()];
        for (point, age, weight) in self.samples(now) {
            let at = ranges.partition_point(|range| range.max <= *point);
            if ranges.get(at).is_some_and(|range| range.contains(point)) {
                rates[at][usize::from(age >= LOAD_WINDOW / 2)] +=
                    weight / (LOAD_WINDOW / 2).as_secs_f64();
            }
        }
        rates
    }

    pub fn profile(&self, range: &KeyRange, now: Instant) -> Vec<(Point, u64)> {
        let within = self.samples(now).filter(|sample| range.contains(sample.0));
        let mut points: Vec<_> = within.map(|it| (it.0.clone(), (it.2 * 256.0) as u64)).collect();
        points.sort();
        points
    }
}
