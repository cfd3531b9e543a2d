//! `$sum` and `$avg`, which ignore whatever is not a number.
//!
//! Both carry a sum and a count to the end, since an average of averages is not the average.

use bson::Bson;
use foldhash::HashMap;
use sonde_model::{Kind, Sum, Summary};

use super::{States, binary};
use crate::value::Number;
use crate::value::decimal::{self, Decimal};

pub(super) fn sums() -> Box<dyn States> {
    Box::<Totals>::default()
}

pub(super) fn averages() -> Box<dyn States> {
    Box::new(Totals { average: true, ..Totals::default() })
}

#[derive(Default)]
struct Totals {
    average: bool,
    totals: Vec<Total>,
    /// Apart, because few groups have any.
    decimals: HashMap<usize, Decimal>,
}

#[derive(Clone, Copy, Default)]
struct Total {
    whole: i128,
    real: f64,
    /// What rounding has taken from `real`.
    lost: f64,
    count: i64,
    has_long: bool,
    has_double: bool,
}

impl Total {
    #[inline]
    fn add_whole(&mut self, sum: i128, kind: Kind, count: i64) {
        self.whole += sum;
        self.has_long |= kind == Kind::Int64;
        self.count += count;
    }

    /// Neumaier's compensated addition.
    #[inline]
    fn add_real(&mut self, term: f64, count: i64) {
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
    fn to_double(mut self) -> f64 {
        self.add_real(self.whole as f64, 0);
        self.real + self.lost
    }
}

/// The sum and count of some numbers of any types.
#[derive(Clone, Copy, Default)]
pub struct Subtotal {
    total: Total,
    decimals: Option<Decimal>,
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
        let kind = if total.has_long { Kind::Int64 } else { Kind::Int32 };
        self.total.add_whole(total.whole, kind, total.count);
        if total.has_double {
            self.total.add_real(total.real, 0);
            self.total.lost += total.lost;
        }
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

/// Independent lanes let the processor overlap the additions.
fn sum_doubles(cells: &[i64]) -> f64 {
    let (chunks, rest) = cells.as_chunks::<4>();
    let mut lanes = [0.0; 4];
    for chunk in chunks {
        for (lane, &cell) in lanes.iter_mut().zip(chunk) {
            *lane += f64::from_bits(cell as u64);
        }
    }
    rest.iter().map(|&cell| f64::from_bits(cell as u64)).chain(lanes).sum()
}

impl Totals {
    fn add_decimal(&mut self, group: usize, term: Decimal) {
        *self.decimals.entry(group).or_insert(Decimal::ZERO) += term;
    }
}

impl States for Totals {
    fn grow_to(&mut self, groups: usize) {
        self.totals.resize(groups, Total::default());
    }

    fn add(&mut self, group: usize, value: Option<&Bson>, _: &[u8]) {
        self.add_repeated(group, value, 1);
    }

    fn add_repeated(&mut self, group: usize, value: Option<&Bson>, times: u32) {
        let (total, count) = (&mut self.totals[group], i64::from(times));
        let repeated = |number: i64| i128::from(number) * i128::from(times);
        match value.and_then(Number::of) {
            None => {}
            Some(Number::Int(n)) => total.add_whole(repeated(n.into()), Kind::Int32, count),
            Some(Number::Long(n)) => total.add_whole(repeated(n), Kind::Int64, count),
            Some(Number::Double(n)) => total.add_real(n * f64::from(times), count),
            Some(Number::Decimal(n)) => {
                total.count += count;
                self.add_decimal(group, n * Decimal::from(times));
            }
        }
    }

    fn add_cells(&mut self, group: usize, kind: Kind, cells: &[i64]) {
        let (total, count) = (&mut self.totals[group], cells.len() as i64);
        if kind == Kind::Double {
            total.add_real(sum_doubles(cells), count);
        } else if kind.is_number() {
            total.add_whole(cells.iter().map(|&cell| i128::from(cell)).sum(), kind, count);
        }
    }

    #[inline(always)]
    fn add_summary(&mut self, group: usize, kind: Kind, summary: &Summary) {
        match summary.sum {
            Sum::NotNumeric => {}
            Sum::Whole(sum) => self.totals[group].add_whole(sum, kind, summary.count.into()),
            Sum::Real(sum) => self.totals[group].add_real(sum, summary.count.into()),
        }
    }

    fn partial(&self, group: usize) -> Bson {
        let total = self.totals[group];
        Bson::Array(vec![
            total.count.into(),
            binary(&total.whole.to_le_bytes()),
            total.has_long.into(),
            total.has_double.then_some(total.real + total.lost).into(),
            self.decimals.get(&group).copied().map(decimal::to_bson).into(),
        ])
    }

    fn merge(&mut self, group: usize, partial: &Bson) -> Option<()> {
        let [count, Bson::Binary(whole), has_long, real, decimal] = &partial.as_array()?[..] else {
            return None;
        };
        let whole = i128::from_le_bytes(whole.bytes[..].try_into().ok()?);
        let kind = if has_long.as_bool()? { Kind::Int64 } else { Kind::Int32 };
        self.totals[group].add_whole(whole, kind, count.as_i64()?);
        if let Bson::Double(real) = real {
            self.totals[group].add_real(*real, 0);
        }
        if let Some(Number::Decimal(term)) = Number::of(decimal) {
            self.add_decimal(group, term);
        }
        Some(())
    }

    fn finish(&self, group: usize) -> Bson {
        let all =
            Subtotal { total: self.totals[group], decimals: self.decimals.get(&group).copied() };
        if self.average { all.average() } else { all.sum() }
    }

    #[inline(always)]
    fn estimate(&self, group: usize) -> Option<f64> {
        match self.totals[group] {
            // Converting the wide integer would take longer than all the rest.
            Total { whole: 0, real, lost, count, .. } if self.decimals.is_empty() => {
                Some(if self.average { (real + lost) / count as f64 } else { real + lost })
            }
            _ => super::estimate(&self.finish(group)),
        }
    }

    fn heap_bytes(&self) -> usize {
        size_of_val(&self.totals[..]) + self.decimals.capacity() * size_of::<(usize, Decimal)>()
    }
}
