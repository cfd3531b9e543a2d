//! Exact summaries of deduplicated readings.
//!
//! A summary is computed from a sorted batch and never incremented, so a resend cannot
//! count twice. It is kept for each column, that is for each path *and type*: integers sum apart from
//! doubles, and a reader sees when a field holds a type that its question cannot ignore.

use std::cmp::{Ordering, max_by, min_by};
use std::ops::Range;

use crate::batch::{Batch, Column, Field, Kind, Presence, cell_to_f64};
use crate::dictionary::Dictionary;
use crate::period::Width;
use crate::series::SeriesSummary;
use crate::spread::Spread;
use crate::time::MILLI_NANOS;
use crate::value::order::compare_doubles;

/// Enough for the name of a state, and too little for a UUID or free text.
const MAX_END_BYTES: usize = 24;

/// One *entry* for each device and bucket, hour, day or span that has readings, in order of device, then time.
#[derive(Clone, Debug, Default)]
pub struct Summaries {
    /// For each entry, the index of its device.
    pub device: Vec<u32>,
    pub readings: Vec<u32>,
    pub first_time: Vec<i64>,
    pub last_time: Vec<i64>,
    /// One for each field that has cells.
    pub columns: Vec<ColumnSummaries>,
}

/// The parts of a [`Summary`] as lists, each with a value for each of `entries`.
#[derive(Clone, Debug, Default)]
pub struct ColumnSummaries {
    pub field: Field,
    /// The entries in which some reading has the field.
    pub entries: Presence,
    pub count: Vec<u32>,
    pub before: Vec<u32>,
    pub after: Vec<u32>,
    pub first: Vec<i64>,
    pub last: Vec<i64>,
    pub min: Vec<i64>,
    pub max: Vec<i64>,
    /// The sums of an integer field. Empty for any other.
    pub whole: Vec<i128>,
    /// The sums of a double field.
    pub real: Vec<f64>,
    /// The sums of squared distances from the mean, from which deviations follow. Empty unless
    /// [`Summaries::with_squares`] made them.
    pub squares: Vec<f64>,
    /// The series of the field's numbers, in the entries whose first number is in this column. Empty
    /// unless [`Summaries::add_series`] made them.
    pub series: Vec<Option<SeriesSummary>>,
    pub dictionary: Dictionary,
}

/// One column over one entry. `first`, `last`, `min` and `max` are cells of the column's kind.
///
/// A kind with a dictionary keeps them all only when it [is constant](Self::is_constant); otherwise
/// see [`Self::ends`]. Doubles are in MongoDB's order, so `min` is NaN if any is, and `max` only if
/// all are.
#[derive(Clone, Copy, Debug, PartialEq)]
pub struct Summary {
    pub count: u32,
    /// How many of the entry's readings come before the first that has this column.
    pub before: u32,
    /// How many come after the last that has it.
    pub after: u32,
    pub first: i64,
    pub last: i64,
    pub min: i64,
    pub max: i64,
    pub sum: Sum,
}

#[derive(Clone, Copy, Debug, PartialEq)]
pub enum Sum {
    NotNumeric,
    Whole(i128),
    Real(f64),
}

impl Summary {
    /// Whether all `count` values are the same.
    #[inline]
    pub fn is_constant(&self) -> bool {
        self.min == self.max
    }

    /// The cells of the first and last value, where they are kept. Text that varies keeps only short
    /// ones, each as its code plus 1.
    pub fn ends(&self, kind: Kind) -> [Option<i64>; 2] {
        let varies = kind.has_dictionary() && !self.is_constant();
        [self.first, self.last]
            .map(|end| if varies { (end > 0).then(|| end - 1) } else { Some(end) })
    }

    /// The summary of its cells and `later`'s. Both count `before` and `after` in the same entry.
    fn followed_by(self, later: Self, kind: Kind) -> Self {
        let order = |a: &i64, b: &i64| match kind {
            Kind::Double => total_order(&cell_to_f64(*a), &cell_to_f64(*b)),
            _ => a.cmp(b),
        };
        let sum = match (self.sum, later.sum) {
            (Sum::Whole(a), Sum::Whole(b)) => Sum::Whole(a + b),
            (Sum::Real(a), Sum::Real(b)) => Sum::Real(a + b),
            _ => Sum::NotNumeric,
        };
        Self {
            count: self.count + later.count,
            before: self.before,
            after: later.after,
            first: self.first,
            last: later.last,
            min: min_by(self.min, later.min, order),
            max: max_by(self.max, later.max, order),
            sum,
        }
    }

    /// Summarises one or more cells.
    #[inline(always)]
    fn of(cells: &[i64], kind: Kind) -> Self {
        let (first, last) = (cells[0], cells[cells.len() - 1]);
        let (min, max, sum) = match kind {
            Kind::Double => double_statistics(cells),
            _ if !kind.is_number() && cells.iter().fold(0, |any, &c| any | c ^ first) == 0 => {
                (first, first, Sum::NotNumeric)
            }
            _ => {
                let (min, max) =
                    cells.iter().fold((first, first), |(a, b), &c| (a.min(c), b.max(c)));
                let total = || Sum::Whole(cells.iter().map(|&cell| i128::from(cell)).sum());
                (min, max, if kind.is_number() { total() } else { Sum::NotNumeric })
            }
        };
        Self { count: cells.len() as u32, before: 0, after: 0, first, last, min, max, sum }
    }
}

/// MongoDB's order, with -0.0 before 0.0 so that a minimum does not depend on the order of arrival.
fn total_order(a: &f64, b: &f64) -> Ordering {
    compare_doubles(*a, *b).then(a.total_cmp(b))
}

/// The cells of the least and greatest double, and the sum.
#[inline(always)]
fn double_statistics(cells: &[i64]) -> (i64, i64, Sum) {
    let values = cells.iter().copied().map(cell_to_f64);
    let join = |(min, max, sum): (f64, f64, f64), (low, high, term): (f64, f64, f64)| {
        (if low < min { low } else { min }, if high > max { high } else { max }, sum + term)
    };
    let alone = |cell: i64| (cell_to_f64(cell), cell_to_f64(cell), cell_to_f64(cell));
    // Independent lanes let the processor overlap the steps.
    let (mut mins, mut maxes, mut sums) = ([f64::INFINITY; 4], [f64::NEG_INFINITY; 4], [0.0; 4]);
    let (chunks, rest) = cells.as_chunks::<4>();
    for chunk in chunks {
        for (at, &cell) in chunk.iter().enumerate() {
            (mins[at], maxes[at], sums[at]) = join((mins[at], maxes[at], sums[at]), alone(cell));
        }
    }
    let lanes = (1..4)
        .fold((mins[0], maxes[0], sums[0]), |all, at| join(all, (mins[at], maxes[at], sums[at])));
    let (mut min, mut max, mut sum) = rest.iter().fold(lanes, |all, &cell| join(all, alone(cell)));
    // A lane may overflow where the sum in order does not.
    if !sum.is_finite() {
        sum = values.clone().sum();
    }
    // Plain comparisons pass over NaN, and do not tell -0.0 from 0.0.
    if sum.is_nan() || (min == 0.0 && max == 0.0) {
        min = values.clone().min_by(total_order).unwrap_or(min);
        max = values.max_by(total_order).unwrap_or(max);
    }
    (min.to_bits() as i64, max.to_bits() as i64, Sum::Real(sum))
}

impl Summaries {
    #[inline]
    pub fn len(&self) -> usize {
        self.device.len()
    }

    pub fn is_empty(&self) -> bool {
        self.device.is_empty()
    }

    /// Summarises a sorted batch.
    pub fn of(batch: &Batch, width: Width) -> Self {
        let entries = Self::entries(batch, width);
        let columns = batch.columns.iter().filter(|column| column.is_summarised());
        Self {
            device: entries.iter().map(|rows| batch.device[rows.start]).collect(),
            readings: entries.iter().map(|rows| rows.len() as u32).collect(),
            first_time: entries.iter().map(|rows| batch.time[rows.start]).collect(),
            last_time: entries.iter().map(|rows| batch.time[rows.end - 1]).collect(),
            columns: columns.map(|c| ColumnSummaries::of(c, &entries, batch.len())).collect(),
        }
    }

    /// As [`Self::of`], with [`ColumnSummaries::squares`] for each column of numbers.
    pub fn with_squares(batch: &Batch, width: Width) -> Self {
        let mut all = Self::of(batch, width);
        let sources = batch.columns.iter().filter(|column| column.is_summarised());
        for (column, source) in all.columns.iter_mut().zip(sources) {
            let (kind, mut rest) = (source.field.kind, &source.cells[..]);
            let entries = column.count.iter().filter_map(|&count| rest.split_off(..count as usize));
            if kind.is_number() {
                column.squares = entries.map(|cells| Spread::of(cells, kind).squares).collect();
            }
        }
        all
    }

    /// Adds [`ColumnSummaries::series`], given the batch that these are of.
    pub fn add_series(&mut self, batch: &Batch) {
        let millis = Vec::from_iter(batch.time.iter().map(|time| time.div_euclid(MILLI_NANOS)));
        let sources = batch.columns.iter().filter(|column| column.is_summarised());
        let mut numbers =
            Vec::from_iter(sources.enumerate().filter(|it| it.1.field.kind.is_number()));
        numbers.sort_by_key(|it| &it.1.field.path);
        let ends = Vec::from_iter(self.readings.iter().scan(0, |end, count| {
            *end += count;
            Some(*end)
        }));
        for same in numbers.chunk_by(|a, b| a.1.field.path == b.1.field.path) {
            for &(at, _) in same {
                self.columns[at].series = vec![None; self.columns[at].len()];
            }
            let mut put = |column: usize, entry: usize, series: SeriesSummary| {
                let column = &mut self.columns[column];
                column
                    .entries
                    .position(entry as u32)
                    .into_iter()
                    .for_each(|at| column.series[at] = Some(series));
            };
            if let [(at, only)] = same
                && only.field.kind == Kind::Double
                && only.cells.len() == batch.len()
            {
                for (entry, (&end, &count)) in ends.iter().zip(&self.readings).enumerate() {
                    let rows = (end - count) as usize..end as usize;
                    put(*at, entry, SeriesSummary::of(&millis[rows.clone()], &only.cells[rows]));
                }
                continue;
            }
            let mut all = Vec::new();
            for &(at, Column { field, rows, cells, .. }) in same {
                let double = |&cell: &i64| {
                    if field.kind == Kind::Double { cell } else { (cell as f64).to_bits() as i64 }
                };
                all.extend(
                    rows.iter().zip(cells.iter().map(double)).map(|(row, cell)| (row, cell, at)),
                );
            }
            all.sort_by_key(|it| it.0);
            let (times, cells): (Vec<_>, Vec<_>) =
                all.iter().map(|it| (millis[it.0 as usize], it.1)).unzip();
            let mut start = 0;
            while let Some(&(row, _, column)) = all.get(start) {
                let entry = ends.partition_point(|&end| end <= row);
                let end = start + all[start..].iter().take_while(|it| it.0 < ends[entry]).count();
                put(column, entry, SeriesSummary::of(&times[start..end], &cells[start..end]));
                start = end;
            }
        }
    }

    /// The entries of the ascending `devices`, which are numbered anew from 0.
    pub fn select(self, devices: &[u32]) -> Self {
        let (mut kept, mut device) = (Vec::new(), Vec::new());
        for (new, old) in (0..).zip(devices) {
            let entries = |reached: fn(&u32, &u32) -> bool| {
                self.device.partition_point(|it| reached(it, old))
            };
            kept.extend(entries(u32::lt)..entries(u32::le));
            device.resize(kept.len(), new);
        }
        let select_column = |column: ColumnSummaries| {
            let mut chosen = ColumnSummaries::new(column.field.clone());
            for (new, &old) in (0..).zip(&kept) {
                if let Some(at) = column.entries.position(old as u32) {
                    chosen.push(new, column.nth(at));
                    chosen.squares.extend(column.squares.get(at));
                    chosen.series.extend(column.series.get(at));
                }
            }
            ColumnSummaries { dictionary: column.dictionary, ..chosen }
        };
        Self {
            device,
            readings: kept.iter().map(|&entry| self.readings[entry]).collect(),
            first_time: kept.iter().map(|&entry| self.first_time[entry]).collect(),
            last_time: kept.iter().map(|&entry| self.last_time[entry]).collect(),
            columns: self.columns.into_iter().map(select_column).collect(),
        }
    }

    /// The ascending `entries`, with none of the others' text. Devices keep their numbers, and a
    /// column that only the others have stays, empty.
    pub fn take(&self, entries: &[usize]) -> Self {
        let groups = Vec::from_iter(entries.iter().map(|&entry| entry..entry + 1));
        let mut taken = self.join(&groups);
        for (column, source) in taken.columns.iter_mut().zip(&self.columns) {
            let places = entries.iter().filter_map(|&entry| source.entries.position(entry as u32));
            column.series.extend(places.filter_map(|at| source.series.get(at)));
        }
        taken
    }

    /// An entry for each device, of all its entries together.
    pub fn by_device(&self) -> Self {
        let mut end = 0;
        let groups = self.device.chunk_by(|a, b| a == b).map(|same| {
            end += same.len();
            end - same.len()..end
        });
        self.join(&groups.collect::<Vec<_>>())
    }

    /// An entry for each group of one device's consecutive entries.
    fn join(&self, groups: &[Range<usize>]) -> Self {
        let readings = |entries: Range<usize>| self.readings[entries].iter().sum::<u32>();
        let join_column = |column: &ColumnSummaries| {
            let kind = column.field.kind;
            let mut joined = ColumnSummaries::new(column.field.clone());
            for (new, group) in (0..).zip(groups) {
                let parts = group.clone().filter_map(|entry| {
                    let part = column.get(entry)?;
                    let before = part.before + readings(group.start..entry);
                    let after = part.after + readings(entry + 1..group.end);
                    let [first, last] = part.ends(kind).map(|end| end.unwrap_or(-1));
                    Some(Summary { before, after, first, last, ..part })
                });
                if let Some(whole) = parts.reduce(|earlier, later| earlier.followed_by(later, kind))
                {
                    joined.push(new, whole);
                }
            }
            if kind.has_dictionary() {
                joined.renumber(&column.dictionary);
            }
            joined
        };
        Self {
            device: groups.iter().map(|group| self.device[group.start]).collect(),
            readings: groups.iter().cloned().map(readings).collect(),
            first_time: groups.iter().map(|group| self.first_time[group.start]).collect(),
            last_time: groups.iter().map(|group| self.last_time[group.end - 1]).collect(),
            columns: self.columns.iter().map(join_column).collect(),
        }
    }

    /// The rows of each entry.
    pub fn entries(batch: &Batch, width: Width) -> Vec<Range<usize>> {
        let mut entries = Vec::new();
        for mut block in batch.blocks() {
            while !block.is_empty() {
                let end = width.start(batch.time[block.start]).saturating_add(width.nanos());
                let len = batch.time[block.clone()].partition_point(|&time| time < end);
                entries.push(block.start..block.start + len);
                block.start += len;
            }
        }
        entries
    }
}

impl ColumnSummaries {
    pub fn new(field: Field) -> Self {
        Self { field, ..Self::default() }
    }

    #[inline]
    pub fn len(&self) -> usize {
        self.count.len()
    }

    pub fn is_empty(&self) -> bool {
        self.count.is_empty()
    }

    #[inline(always)]
    pub fn get(&self, entry: usize) -> Option<Summary> {
        self.entries.position(entry as u32).map(|at| self.nth(at))
    }

    /// The summary of one of [`Self::entries`], by its place among them.
    #[inline(always)]
    pub fn nth(&self, at: usize) -> Summary {
        let whole = || self.whole.get(at).map_or(Sum::NotNumeric, |&sum| Sum::Whole(sum));
        Summary {
            count: self.count[at],
            before: self.before[at],
            after: self.after[at],
            first: self.first[at],
            last: self.last[at],
            min: self.min[at],
            max: self.max[at],
            sum: self.real.get(at).map_or_else(whole, |&sum| Sum::Real(sum)),
        }
    }

    #[inline(always)]
    fn push(&mut self, entry: u32, summary: Summary) {
        self.entries.push(entry);
        self.count.push(summary.count);
        self.before.push(summary.before);
        self.after.push(summary.after);
        self.first.push(summary.first);
        self.last.push(summary.last);
        self.min.push(summary.min);
        self.max.push(summary.max);
        match summary.sum {
            Sum::NotNumeric => {}
            Sum::Whole(sum) => self.whole.push(sum),
            Sum::Real(sum) => self.real.push(sum),
        }
    }

    fn of(column: &Column, entries: &[Range<usize>], batch_len: usize) -> Self {
        let kind = column.field.kind;
        let mut out = Self::new(column.field.clone());
        if column.cells.len() == batch_len {
            for (entry, rows) in (0..).zip(entries) {
                out.push(entry, Summary::of(&column.cells[rows.clone()], kind));
            }
        } else {
            let rows: Vec<usize> = column.rows.iter().map(|row| row as usize).collect();
            let mut at = 0;
            while at < rows.len() {
                let entry = entries.partition_point(|entry| entry.end <= rows[at]);
                let Range { start, end } = entries[entry];
                let count = rows[at..].iter().take_while(|&&row| row < end).count();
                let summary = Summary {
                    before: (rows[at] - start) as u32,
                    after: (end - 1 - rows[at + count - 1]) as u32,
                    ..Summary::of(&column.cells[at..at + count], kind)
                };
                out.push(entry as u32, summary);
                at += count;
            }
        }
        if kind.has_dictionary() {
            out.renumber(&column.dictionary);
        }
        out
    }

    /// Gives the summaries a dictionary of their own, so that free text does not weigh on them. Until
    /// then, a `first` or `last` that is not known is negative.
    fn renumber(&mut self, source: &Dictionary) {
        let mut codes = vec![None; source.len()];
        let mut keep = |old: i64| {
            let push = || self.dictionary.push(source.get(old as u32));
            i64::from(*codes[old as usize].get_or_insert_with(push))
        };
        for at in 0..self.min.len() {
            let cells = if self.min[at] == self.max[at] {
                [keep(self.min[at]); 4]
            } else {
                let [first, last] = [self.first[at], self.last[at]].map(|old| {
                    let is_short = old >= 0 && source.get(old as u32).len() <= MAX_END_BYTES;
                    if is_short { keep(old) + 1 } else { 0 }
                });
                [first, last, 0, 1]
            };
            [self.first[at], self.last[at], self.min[at], self.max[at]] = cells;
        }
    }
}

#[cfg(test)]
mod tests {
    use std::iter::repeat;

    use bson::{DateTime, doc};

    use super::*;
    use crate::{BatchBuilder, MILLI_NANOS, ReadingsSpec};

    /// Two devices' readings in the given minutes, with fields that come and go.
    fn readings(minutes: impl Iterator<Item = i64> + Clone) -> Batch {
        let (spec, mut builder) = (ReadingsSpec::default(), BatchBuilder::default());
        for (device, minute) in
            ["a", "b"].into_iter().flat_map(|it| repeat(it).zip(minutes.clone()))
        {
            let millis = minute * 60_000;
            let mut reading = doc! {
                "deviceId": device, "timestamp": DateTime::from_millis(millis), "site": device,
                "n": minute * 7 % 11, "mode": if minute < 30 { "on" } else { "off" },
            };
            if minute % 4 == 2 {
                reading.insert("t", if minute == 42 { f64::NAN } else { 5.25 - minute as f64 });
            }
            builder.push_document(&reading, millis * MILLI_NANOS, &spec).unwrap();
        }
        builder.finish(spec.shard_key)
    }

    #[test]
    fn buckets_join_into_the_hourly_summaries_of_their_own_readings() {
        let buckets = Summaries::of(&readings(0..60), Width::Bucket);
        for kept in [0..12, 0..6, 3..8, 7..12] {
            let entries = Vec::from_iter((0..24).filter(|entry| kept.contains(&(entry % 12))));
            let expected = readings(5 * kept.start as i64..5 * kept.end as i64);
            assert_eq!(
                format!("{:?}", buckets.take(&entries).by_device()),
                format!("{:?}", Summaries::of(&expected, Width::Hour))
            );
        }
    }
}
