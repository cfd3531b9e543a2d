//! `$median` and `$percentile`, which ignore NaN and whatever is not a number.
//!
//! A group counts each distinct number, so its answer is exact until it has [`MAX_BINS`] of them.
//! Then numbers that differ only in their last bits share a bin, which the least of them stands
//! for. How many bits depends only on the numbers, so unlike a t-digest's, the answer is the same
//! however they are ordered or divided among shards.
//!
//! `$percentileCont` and `$percentileDisc` never let numbers share a bin, so they take more memory.

use bson::Bson;
use foldhash::HashMap;
use sonde_model::{Kind, cell_to_f64};

use super::{States, binary, downcast};
use crate::value::Percentiles;
use crate::vector::loops;

/// 1 MiB of bins.
const MAX_BINS: usize = 1 << 16;
const SIGN: u64 = 1 << 63;

/// Bits that are ordered as the numbers are.
fn to_ordered(number: f64) -> u64 {
    if number.is_sign_negative() { !number.to_bits() } else { number.to_bits() | SIGN }
}

fn from_ordered(bits: u64) -> f64 {
    f64::from_bits(if bits & SIGN == 0 { !bits } else { bits ^ SIGN })
}

#[derive(Clone, Default)]
struct Histogram {
    /// A number's ordered bits and its count, ascending.
    bins: Vec<[u64; 2]>,
    ignored_bits: u32,
    /// The ordered bits of numbers that are in no bin yet. A small group never needs bins.
    unsorted: Vec<u64>,
}

impl Histogram {
    /// Puts the unsorted numbers and `more` in bins, ignoring low bits until few enough remain.
    fn compact(&mut self, more: impl Iterator<Item = [u64; 2]>, max_bins: usize) {
        let mut counts = HashMap::<u64, u64>::default();
        self.unsorted.drain(..).for_each(|bits| *counts.entry(bits).or_default() += 1);
        self.bins.extend(counts.into_iter().map(<[u64; 2]>::from).chain(more));
        self.bins.sort_unstable_by_key(|bin| bin[0]);
        loop {
            self.bins.dedup_by(|next, kept| {
                let shared = (next[0] ^ kept[0]) >> self.ignored_bits == 0;
                kept[1] += if shared { next[1] } else { 0 };
                shared
            });
            if self.bins.len() <= max_bins {
                break;
            }
            self.ignored_bits += 1;
        }
    }

    fn heap_bytes(&self) -> usize {
        16 * self.bins.capacity() + 8 * self.unsorted.capacity()
    }
}

pub(super) struct Histograms {
    wanted: Percentiles,
    histograms: Vec<Histogram>,
    /// Of all groups.
    heap_bytes: usize,
}

impl Histograms {
    pub fn new(wanted: Percentiles) -> Self {
        Self { wanted, histograms: Vec::new(), heap_bytes: 0 }
    }

    fn max_bins(&self) -> usize {
        if matches!(self.wanted, Percentiles::Exact { .. }) { usize::MAX } else { MAX_BINS }
    }

    fn insert(&mut self, group: usize, numbers: impl Iterator<Item = u64>, bins: &[[u64; 2]]) {
        let max_bins = self.max_bins();
        let histogram = &mut self.histograms[group];
        self.heap_bytes -= histogram.heap_bytes();
        histogram.unsorted.extend(numbers);
        if !bins.is_empty() || histogram.unsorted.len() > MAX_BINS.max(histogram.bins.len()) {
            histogram.compact(bins.iter().copied(), max_bins);
        }
        self.heap_bytes += histogram.heap_bytes();
    }

    fn merge_histogram(
        &mut self,
        group: usize,
        Histogram { bins, ignored_bits, unsorted }: Histogram,
    ) {
        let own = &mut self.histograms[group].ignored_bits;
        *own = ignored_bits.max(*own);
        self.insert(group, unsorted.into_iter(), &bins);
    }
}

fn to_binary(words: &[u64]) -> Bson {
    binary(&Vec::from_iter(words.iter().flat_map(|word| word.to_le_bytes())))
}

fn from_binary(words: &Bson) -> Option<Vec<u64>> {
    let Bson::Binary(words) = words else { return None };
    Some(words.bytes.as_chunks().0.iter().copied().map(u64::from_le_bytes).collect())
}

impl States for Histograms {
    fn grow_to(&mut self, groups: usize) {
        self.histograms.resize_with(groups, Histogram::default);
    }

    fn add(&mut self, group: usize, value: Option<&Bson>, _: &[u8]) {
        self.add_repeated(group, value, 1);
    }

    fn add_repeated(&mut self, group: usize, value: Option<&Bson>, times: u32) {
        if let Some(number) = Percentiles::number(value) {
            self.insert(group, std::iter::repeat_n(to_ordered(number), times as usize), &[]);
        }
    }

    fn add_cells(&mut self, group: usize, kind: Kind, cells: &[i64]) {
        let doubles = cells.iter().copied().map(cell_to_f64);
        match kind {
            Kind::Double if loops::all(cells, |cell| !cell_to_f64(cell).is_nan()) => {
                self.insert(group, doubles.map(to_ordered), &[]);
            }
            Kind::Double => {
                self.insert(group, doubles.filter(|it| !it.is_nan()).map(to_ordered), &[])
            }
            Kind::Int32 | Kind::Int64 => {
                self.insert(group, cells.iter().map(|&cell| to_ordered(cell as f64)), &[]);
            }
            _ => {}
        }
    }

    fn partial(&self, group: usize) -> Bson {
        let mut histogram = self.histograms[group].clone();
        histogram.compact(std::iter::empty(), self.max_bins());
        let Histogram { bins, ignored_bits, .. } = histogram;
        Bson::Array(vec![Bson::Int32(ignored_bits as i32), to_binary(bins.as_flattened())])
    }

    fn merge(&mut self, group: usize, partial: &Bson) -> Option<()> {
        let [Bson::Int32(ignored @ 0..64), bins] = &partial.as_array()?[..] else { return None };
        let bins = from_binary(bins)?.as_chunks().0.to_vec();
        self.merge_histogram(
            group,
            Histogram { bins, ignored_bits: *ignored as u32, unsorted: Vec::new() },
        );
        Some(())
    }

    fn merge_all(&mut self, other: Box<dyn States>, groups: &[u32]) -> Option<()> {
        let pairs = groups.iter().zip(downcast::<Self>(other)?.histograms);
        pairs.for_each(|(&into, histogram)| self.merge_histogram(into as usize, histogram));
        Some(())
    }

    fn finish(&self, group: usize) -> Bson {
        let mut histogram = self.histograms[group].clone();
        if histogram.bins.is_empty() {
            let numbers = &mut histogram.unsorted;
            return self.wanted.result(numbers.len() as u64, |place| {
                Some(from_ordered(*numbers.select_nth_unstable(place as usize).1))
            });
        }
        histogram.compact(std::iter::empty(), self.max_bins());
        let mut bins = histogram.bins;
        let mut count = 0;
        for bin in &mut bins {
            count += bin[1];
            bin[1] = count;
        }
        self.wanted.result(count, |place| {
            bins.get(bins.partition_point(|bin| bin[1] <= place)).map(|bin| from_ordered(bin[0]))
        })
    }

    fn heap_bytes(&self) -> usize {
        size_of_val(&self.histograms[..]) + self.heap_bytes
    }
}
