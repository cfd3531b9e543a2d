//! `$count`, and `$sum` and `$avg`, which ignore whatever is not a number.
//!
//! `$avg` carries a sum and a count to the end, since an average of averages is not the average.

use bson::Bson;
use foldhash::HashMap;
use sonde_model::{Dictionary, Kind, Sum, Summary, cell_to_f64, sum_of};

use super::{States, binary, downcast};
use crate::value::decimal::{self, Decimal};
use crate::value::{Number, Subtotal, Total};

/// `$count`, which `{$sum: 1}` also means.
#[derive(Default)]
pub(super) struct Counts(Vec<i64>);

impl States for Counts {
    fn grow_to(&mut self, groups: usize) {
        self.0.resize(groups, 0);
    }

    fn add(&mut self, group: usize, _: Option<&Bson>, _: &[u8]) {
        self.0[group] += 1;
    }

    fn add_repeated(&mut self, group: usize, _: Option<&Bson>, times: u32) {
        self.0[group] += i64::from(times);
    }

    fn partial(&self, group: usize) -> Bson {
        Bson::Int64(self.0[group])
    }

    fn merge(&mut self, group: usize, partial: &Bson) -> Option<()> {
        self.0[group] += partial.as_i64()?;
        Some(())
    }

    fn merge_all(&mut self, other: Box<dyn States>, groups: &[u32]) -> Option<()> {
        groups
            .iter()
            .zip(downcast::<Self>(other)?.0)
            .for_each(|(&into, count)| self.0[into as usize] += count);
        Some(())
    }

    fn finish(&self, group: usize) -> Bson {
        Number::integer(self.0[group].into(), false).into()
    }

    fn heap_bytes(&self) -> usize {
        size_of_val(&self.0[..])
    }
}

/// [`super::Function::CountValues`].
#[derive(Default)]
pub(super) struct ValueCounts(Counts);

/// Whether `{$gt: [value, null]}` holds.
pub fn is_counted(value: Option<&Bson>) -> bool {
    !matches!(value, None | Some(Bson::Null | Bson::Undefined | Bson::MinKey))
}

impl States for ValueCounts {
    fn grow_to(&mut self, groups: usize) {
        self.0.grow_to(groups);
    }

    fn add(&mut self, group: usize, value: Option<&Bson>, _: &[u8]) {
        self.add_repeated(group, value, 1);
    }

    fn add_repeated(&mut self, group: usize, value: Option<&Bson>, times: u32) {
        self.0.add_repeated(group, value, times * u32::from(is_counted(value)));
    }

    fn add_cells(&mut self, group: usize, kind: Kind, cells: &[i64]) {
        self.add_repeated(
            group,
            kind.value(0, &Dictionary::default()).as_ref(),
            cells.len() as u32,
        );
    }

    #[inline(always)]
    fn add_summary(&mut self, group: usize, kind: Kind, summary: &Summary) {
        if !matches!(kind, Kind::Null | Kind::Missing) {
            self.0.add_repeated(group, None, summary.count);
        }
    }

    fn partial(&self, group: usize) -> Bson {
        self.0.partial(group)
    }

    fn merge(&mut self, group: usize, partial: &Bson) -> Option<()> {
        self.0.merge(group, partial)
    }

    fn finish(&self, group: usize) -> Bson {
        self.0.finish(group)
    }

    fn heap_bytes(&self) -> usize {
        self.0.heap_bytes()
    }
}

#[derive(Default)]
pub(super) struct Totals {
    average: bool,
    totals: Vec<Total>,
    /// By group. They are kept apart because few groups have any.
    decimals: HashMap<usize, Decimal>,
}

impl Totals {
    pub fn averages() -> Self {
        Self { average: true, ..Self::default() }
    }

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
        let total = &mut self.totals[group];
        let count = i64::from(times);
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

    #[inline]
    fn add_cells(&mut self, group: usize, kind: Kind, cells: &[i64]) {
        let total = &mut self.totals[group];
        let count = cells.len() as i64;
        if kind == Kind::Double {
            total.add_real(sum_of(cells, cell_to_f64), count);
        } else if kind == Kind::Int32 {
            total.add_whole(cells.iter().sum::<i64>().into(), kind, count);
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

    fn merge_all(&mut self, other: Box<dyn States>, groups: &[u32]) -> Option<()> {
        let Self { totals, decimals, .. } = *downcast(other)?;
        groups.iter().zip(totals).for_each(|(&into, total)| self.totals[into as usize].add(total));
        decimals.into_iter().for_each(|(from, term)| self.add_decimal(groups[from] as usize, term));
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
