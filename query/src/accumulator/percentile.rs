//! `$median` and `$percentile`, which ignore NaN and whatever is not a number.
//!
//! A group counts each distinct number, so its answer is exact until it has [`MAX_BINS`] of them.
//! Then numbers that differ only in their last bits share a bin, which the least of them stands
//! for. How many bits depends only on the numbers, so unlike a t-digest's, the answer is the same
//! however they are ordered or divided among shards.

use bson::Bson;

use super::{States, binary};
use crate::value::Percentiles;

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
    /// A number's ordered bits and its count. Those after the first `sorted` are in order of arrival.
    bins: Vec<[u64; 2]>,
    sorted: u32,
    ignored_bits: u32,
}

impl Histogram {
    /// Sorts the bins and joins equal ones, ignoring more low bits until few enough remain.
    fn compact(&mut self) {
        self.bins.sort_unstable_by_key(|bin| bin[0]);
        loop {
            self.bins.dedup_by(|next, kept| {
                let shared = (next[0] ^ kept[0]) >> self.ignored_bits == 0;
                kept[1] += if shared { next[1] } else { 0 };
                shared
            });
            if self.bins.len() <= MAX_BINS {
                break;
            }
            self.ignored_bits += 1;
        }
        self.sorted = self.bins.len() as u32;
    }

    fn compacted(&self) -> Self {
        let mut copy = self.clone();
        copy.compact();
        copy
    }
}

pub(super) struct Histograms {
    wanted: Percentiles,
    histograms: Vec<Histogram>,
    /// In bins, over all groups.
    capacity: usize,
}

impl Histograms {
    pub fn new(wanted: Percentiles) -> Self {
        Self { wanted, histograms: Vec::new(), capacity: 0 }
    }

    fn insert(&mut self, group: usize, bin: [u64; 2]) {
        let histogram = &mut self.histograms[group];
        self.capacity -= histogram.bins.capacity();
        histogram.bins.push(bin);
        self.capacity += histogram.bins.capacity();
        if histogram.bins.len() >= (2 * histogram.sorted as usize).max(64) {
            histogram.compact();
        }
    }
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
            self.insert(group, [to_ordered(number), times.into()]);
        }
    }

    fn partial(&self, group: usize) -> Bson {
        let Histogram { bins, ignored_bits, .. } = self.histograms[group].compacted();
        let bytes: Vec<u8> = bins.as_flattened().iter().flat_map(|n| n.to_le_bytes()).collect();
        Bson::Array(vec![Bson::Int32(ignored_bits as i32), binary(&bytes)])
    }

    fn merge(&mut self, group: usize, partial: &Bson) -> Option<()> {
        let [Bson::Int32(ignored @ 0..64), Bson::Binary(bins)] = &partial.as_array()?[..] else {
            return None;
        };
        let histogram = &mut self.histograms[group];
        histogram.ignored_bits = histogram.ignored_bits.max(*ignored as u32);
        for bin in bins.bytes.as_chunks().0.as_chunks().0 {
            self.insert(group, bin.map(u64::from_le_bytes));
        }
        Some(())
    }

    fn finish(&self, group: usize) -> Bson {
        let mut bins = self.histograms[group].compacted().bins;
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
        size_of_val(&self.histograms[..]) + self.capacity * size_of::<[u64; 2]>()
    }
}
