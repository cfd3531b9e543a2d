//! A field's numbers as a series in time: what time-weighted means and counters need of them.
//!
//! Times are milliseconds, and values are the cells of doubles. There is at least one of each.

use crate::batch::cell_to_f64;

/// A counter has been reset if it falls below this share of its last value.
const RESET_BELOW: f64 = 0.9;

/// Of a field's numbers, whatever their types, among some consecutive readings of one device.
#[derive(Clone, Copy, Debug, PartialEq)]
pub struct SeriesSummary {
    pub first_millis: i64,
    pub last_millis: i64,
    /// The longest time between two neighbours.
    pub longest_gap: i64,
    /// Each value times the milliseconds until the next.
    pub area: f64,
    pub resets: u32,
    /// What a counter has counted. `None` if that is the last value less the first.
    pub increase: Option<f64>,
}

impl SeriesSummary {
    pub fn of(millis: &[i64], cells: &[i64]) -> Self {
        let (resets, increase) = count_up(cells);
        let gaps = millis.iter().zip(&millis[1..]).map(|(time, next)| next - time);
        Self {
            first_millis: millis[0],
            last_millis: millis[millis.len() - 1],
            longest_gap: gaps.max().unwrap_or(0),
            area: area(millis, cells, i64::MAX),
            resets,
            increase,
        }
    }
}

#[inline(always)]
pub fn is_reset(before: f64, after: f64) -> bool {
    (after < before) & (after < RESET_BELOW * before)
}

/// What a counter has counted between two readings. After a reset it counts from 0.
#[inline(always)]
pub fn counted(before: f64, after: f64) -> f64 {
    if is_reset(before, after) { after } else { after - before }
}

/// As [`SeriesSummary::resets`] and [`SeriesSummary::increase`].
#[inline]
pub fn count_up(cells: &[i64]) -> (u32, Option<f64>) {
    let pairs = || cells.iter().zip(&cells[1..]).map(|(&a, &b)| (cell_to_f64(a), cell_to_f64(b)));
    let is_usual =
        |(before, after): (f64, f64)| !is_reset(before, after) & (after - before).is_finite();
    if cells.len() > 1 && pairs().fold(true, |all, pair| all & is_usual(pair)) {
        return (0, None);
    }
    let resets = pairs().filter(|&(before, after)| is_reset(before, after)).count();
    let increase = pairs().fold(0.0, |sum, (before, after)| sum + counted(before, after));
    (resets as u32, (cells.len() > 1 || !cell_to_f64(cells[0]).is_finite()).then_some(increase))
}

/// As [`SeriesSummary::area`], if a value holds for `max_gap` at most.
#[inline]
pub fn area(millis: &[i64], cells: &[i64], max_gap: i64) -> f64 {
    let term = |at: usize| match (millis[at + 1] - millis[at]).min(max_gap) {
        // A NaN that never held must leave no trace.
        0 => 0.0,
        held => cell_to_f64(cells[at]) * held as f64,
    };
    // Independent lanes let the processor overlap the additions.
    let mut lanes = [0.0; 4];
    let whole = (millis.len() - 1) / 4 * 4;
    for start in (0..whole).step_by(4) {
        (0..4).for_each(|lane| lanes[lane] += term(start + lane));
    }
    (whole..millis.len() - 1).map(term).chain(lanes).sum()
}
