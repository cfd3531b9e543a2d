//! `$stdDevPop` and `$stdDevSamp`, which ignore whatever is not a number.

use bson::Bson;
use sonde_model::Kind;

use super::States;
use crate::value::Number;

/// The count, means and co-moment of pairs of numbers. A variance pairs each number with itself.
///
/// They combine by Chan's formula, and means are kept relative to one of the numbers. So a small
/// spread about a large mean, as in a meter's total or a time, loses no digits.
#[derive(Clone, Copy, Default)]
pub struct Moments {
    count: f64,
    origins: [f64; 2],
    means: [f64; 2],
    /// The sum of the products of each pair's distances from the means.
    products: f64,
}

impl Moments {
    pub fn of(x: f64, y: f64) -> Self {
        let products = if x.is_finite() && y.is_finite() { 0.0 } else { f64::NAN };
        Self { count: 1.0, origins: [x, y], means: [0.0; 2], products }
    }

    pub fn join(self, other: Self) -> Self {
        if self.count == 0.0 || other.count == 0.0 {
            return if self.count == 0.0 { other } else { self };
        }
        let count = self.count + other.count;
        let share = other.count / count;
        let gaps =
            [0, 1].map(|i| (other.origins[i] - self.origins[i]) + (other.means[i] - self.means[i]));
        Self {
            count,
            origins: self.origins,
            means: [0, 1].map(|i| self.means[i] + gaps[i] * share),
            products: self.products + other.products + gaps[0] * gaps[1] * self.count * share,
        }
    }

    /// `None` for too few pairs.
    pub fn covariance(self, sample: bool) -> Option<f64> {
        let freedom = self.count - f64::from(sample);
        (freedom > 0.0).then(|| self.products / freedom)
    }
}

pub(super) fn deviations(sample: bool) -> Box<dyn States> {
    Box::new(Deviations { sample, moments: Vec::new() })
}

struct Deviations {
    sample: bool,
    moments: Vec<Moments>,
}

impl Deviations {
    fn join(&mut self, group: usize, more: Moments) {
        self.moments[group] = self.moments[group].join(more);
    }
}

impl States for Deviations {
    fn grow_to(&mut self, groups: usize) {
        self.moments.resize(groups, Moments::default());
    }

    fn add(&mut self, group: usize, value: Option<&Bson>, _: &[u8]) {
        self.add_repeated(group, value, 1);
    }

    fn add_repeated(&mut self, group: usize, value: Option<&Bson>, times: u32) {
        if let Some(number) = value.and_then(Number::of).map(Number::to_double) {
            self.join(group, Moments { count: times.into(), ..Moments::of(number, number) });
        }
    }

    /// Two passes, which need no division for each cell.
    fn add_cells(&mut self, group: usize, kind: Kind, cells: &[i64]) {
        let Some(&first) = cells.first().filter(|_| kind.is_number()) else { return };
        let number = |cell: i64| {
            if kind == Kind::Double { f64::from_bits(cell as u64) } else { cell as f64 }
        };
        let (origin, count) = (number(first), cells.len() as f64);
        let offsets = || cells.iter().map(|&cell| number(cell) - origin);
        let mean = offsets().sum::<f64>() / count;
        let products = offsets().map(|offset| (offset - mean) * (offset - mean)).sum();
        self.join(group, Moments { count, origins: [origin; 2], means: [mean; 2], products });
    }

    fn partial(&self, group: usize) -> Bson {
        let Moments { count, origins, means, products } = self.moments[group];
        [count, origins[0], means[0], products].into_iter().collect()
    }

    fn merge(&mut self, group: usize, partial: &Bson) -> Option<()> {
        use Bson::Double;
        let [Double(count), Double(origin), Double(mean), Double(products)] =
            partial.as_array()?[..]
        else {
            return None;
        };
        self.join(group, Moments { count, origins: [origin; 2], means: [mean; 2], products });
        Some(())
    }

    fn finish(&self, group: usize) -> Bson {
        self.moments[group].covariance(self.sample).map(f64::sqrt).into()
    }

    fn heap_bytes(&self) -> usize {
        size_of_val(&self.moments[..])
    }
}
