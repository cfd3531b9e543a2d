//! `$stdDevPop` and `$stdDevSamp`, which ignore whatever is not a number.

use bson::Bson;
use sonde_model::Kind;

use super::States;
use crate::value::{Moments, Number};

pub(super) struct Deviations {
    pub sample: bool,
    pub moments: Vec<Moments>,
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

    /// Makes two passes, which avoids a division for each cell.
    fn add_cells(&mut self, group: usize, kind: Kind, cells: &[i64]) {
        let Some(&first) = cells.first().filter(|_| kind.is_number()) else { return };
        let number = |cell: i64| {
            if kind == Kind::Double { f64::from_bits(cell as u64) } else { cell as f64 }
        };
        let origin = number(first);
        let count = cells.len() as f64;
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
