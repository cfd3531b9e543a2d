//! `$stdDevPop` and `$stdDevSamp`, which ignore whatever is not a number.

use bson::Bson;
use sonde_model::{ColumnSummaries, Kind, Spread, Sum};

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

    fn add_cells(&mut self, group: usize, kind: Kind, cells: &[i64]) {
        if kind.is_number() && !cells.is_empty() {
            let Spread { first, offset, squares } = Spread::of(cells, kind);
            let count = cells.len() as f64;
            self.join(
                group,
                Moments { count, origins: [first; 2], means: [offset; 2], products: squares },
            );
        }
    }

    /// [`can_use_squares`] must hold for each.
    fn add_summaries(&mut self, groups: &[u32], column: &ColumnSummaries, chosen: &[u32]) {
        for (&group, &at) in groups.iter().zip(chosen) {
            self.join(group as usize, moments_of(column, at as usize));
        }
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

fn moments_of(column: &ColumnSummaries, at: usize) -> Moments {
    let summary = column.nth(at);
    let sum = match summary.sum {
        Sum::Whole(sum) => sum as f64,
        Sum::Real(sum) => sum,
        Sum::NotNumeric => f64::NAN,
    };
    let count = f64::from(summary.count);
    Moments { count, origins: [sum / count; 2], means: [0.0; 2], products: column.squares[at] }
}

/// Whether a summary gives a deviation as exactly as its readings would. Its mean comes from its sum,
/// which has too few digits if the mean is very large beside the spread.
pub fn can_use_squares(column: &ColumnSummaries, at: usize) -> bool {
    at < column.squares.len() && {
        let Moments { count, origins: [mean, _], products, .. } = moments_of(column, at);
        products.is_finite() && mean.abs() <= 1e4 * (products / count).sqrt()
    }
}
