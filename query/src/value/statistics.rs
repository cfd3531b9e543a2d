//! Sums, variances and percentiles, which expressions, `$group` and windows all compute alike.

use bson::Bson;
use sonde_model::Kind;

use super::Number;
use super::decimal::{self, Decimal};

/// The sum and count of ints, longs and doubles. Integers add exactly.
#[derive(Clone, Copy, Default)]
pub struct Total {
    pub whole: i128,
    pub real: f64,
    /// What rounding has taken from `real`.
    pub lost: f64,
    pub count: i64,
    pub has_long: bool,
    pub has_double: bool,
}

impl Total {
    #[inline]
    pub fn add_whole(&mut self, sum: i128, kind: Kind, count: i64) {
        self.whole += sum;
        self.has_long |= kind == Kind::Int64;
        self.count += count;
    }

    /// Neumaier's compensated addition.
    #[inline]
    pub fn add_real(&mut self, term: f64, count: i64) {
        let sum = self.real + term;
        if sum.is_finite() {
            let (big, small) =
                if self.real.abs() >= term.abs() { (self.real, term) } else { (term, self.real) };
            self.lost += (big - sum) + small;
        }
        self.real = sum;
        self.has_double = true;
        self.count += count;
    }

    #[inline]
    pub fn add(&mut self, other: Self) {
        self.add_whole(
            other.whole,
            if other.has_long { Kind::Int64 } else { Kind::Int32 },
            other.count,
        );
        if other.has_double {
            self.add_real(other.real, 0);
            self.lost += other.lost;
        }
    }

    #[inline]
    fn to_double(mut self) -> f64 {
        self.add_real(self.whole as f64, 0);
        self.real + self.lost
    }
}

/// The sum and count of some numbers of any types.
#[derive(Clone, Copy, Default)]
pub struct Subtotal {
    pub total: Total,
    pub decimals: Option<Decimal>,
}

impl Subtotal {
    pub fn of(number: Option<Number>) -> Self {
        let (mut total, mut decimals) = (Total::default(), None);
        match number {
            None => {}
            Some(Number::Int(n)) => total.add_whole(n.into(), Kind::Int32, 1),
            Some(Number::Long(n)) => total.add_whole(n.into(), Kind::Int64, 1),
            Some(Number::Double(n)) => total.add_real(n, 1),
            Some(Number::Decimal(n)) => (total.count, decimals) = (1, Some(n)),
        }
        Self { total, decimals }
    }

    pub fn join(mut self, Self { total, decimals }: Self) -> Self {
        self.total.add(total);

        self.decimals = self.decimals.into_iter().chain(decimals).reduce(|a, b| a + b);
        self
    }

    /// The whole sum, if any of it is decimal.
    fn to_decimal(self) -> Option<Decimal> {
        let Total { whole, real, lost, .. } = self.total;
        Some(self.decimals? + decimal::from_text(whole) + decimal::from_double_exactly(real + lost))
    }

    pub fn sum(self) -> Bson {
        match self.to_decimal() {
            Some(sum) => decimal::to_bson(sum),
            None if self.total.has_double => Bson::Double(self.total.to_double()),
            None => Number::integer(self.total.whole, self.total.has_long).into(),
        }
    }

    pub fn average(self) -> Bson {
        match (self.to_decimal(), self.total.count) {
            (_, 0) => Bson::Null,
            (Some(sum), count) => decimal::to_bson(sum / Decimal::from(count)),
            (None, count) => Bson::Double(self.total.to_double() / count as f64),
        }
    }
}

/// The count, means and co-moment of pairs of numbers. A variance pairs each number with itself.
///
/// They combine by Chan's formula, and means are kept relative to one of the numbers. So a small
/// spread about a large mean, as in a meter's total or a time, loses no digits.
#[derive(Clone, Copy, Default)]
pub struct Moments {
    pub count: f64,
    pub origins: [f64; 2],
    pub means: [f64; 2],
    /// The sum of the products of each pair's distances from the means.
    pub products: f64,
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

/// What `$median` or `$percentile` asks for.
#[derive(Clone, Debug)]
pub enum Percentiles {
    Median,
    At(Vec<f64>),
    /// SQL's `percentile_cont` if it interpolates, and otherwise its `percentile_disc`.
    Exact {
        fraction: f64,
        interpolates: bool,
    },
}

impl Percentiles {
    /// The number that a value counts as.
    pub fn number(value: Option<&Bson>) -> Option<f64> {
        Some(Number::of(value?)?.to_double()).filter(|number| !number.is_nan())
    }

    /// The result for `count` numbers, where `nth` gives the one that has so many before it.
    pub fn result(&self, count: u64, mut nth: impl FnMut(u64) -> Option<f64>) -> Bson {
        let mut at = |fraction: f64| {
            let place = ((count as f64 * fraction).ceil() as u64).saturating_sub(1);
            Bson::from((count > 0).then(|| nth(place.min(count - 1))).flatten())
        };
        match self {
            Self::Median => at(0.5),
            &Self::Exact { fraction, interpolates } if !interpolates || count == 0 => at(fraction),
            &Self::Exact { fraction, .. } => {
                let place = (count - 1) as f64 * fraction;
                let ends = nth(place.floor() as u64).zip(nth(place.ceil() as u64));
                let between = |(low, high): (f64, f64)| match low == high {
                    true => low,
                    false => low + (high - low) * place.fract(),
                };
                ends.map(between).into()
            }
            Self::At(fractions) => fractions.iter().copied().map(at).collect(),
        }
    }
}
