//! Loops over cells, compiled for the widest vector instructions that the processor turns out to have.

use multiversion::multiversion;
use sonde_model::{Kind, MILLI_NANOS, cell_to_f64};

#[multiversion(targets("x86_64+avx2+fma+bmi1+bmi2+popcnt"))]
pub fn map<T, F: Fn(i64) -> T>(cells: &[i64], function: F) -> Vec<T>
where
    T: Copy + Default,
{
    let mut results = vec![T::default(); cells.len()];
    for (result, &cell) in results.iter_mut().zip(cells) {
        *result = function(cell);
    }
    results
}

#[multiversion(targets("x86_64+avx2+fma+bmi1+bmi2+popcnt"))]
pub fn zip<F: Fn(i64, i64) -> i64>(left: &[i64], right: &[i64], function: F) -> Vec<i64> {
    let mut results = vec![0; left.len()];
    for ((result, &a), &b) in results.iter_mut().zip(left).zip(right) {
        *result = function(a, b);
    }
    results
}

/// The least and the greatest key of one or more cells.
#[multiversion(targets("x86_64+avx2+fma+bmi1+bmi2+popcnt"))]
pub fn range<F: Fn(i64) -> i64>(cells: &[i64], key: F) -> (i64, i64) {
    let (mut least, mut greatest) = (i64::MAX, i64::MIN);
    for &cell in cells {
        (least, greatest) = (least.min(key(cell)), greatest.max(key(cell)));
    }
    (least, greatest)
}

#[multiversion(targets("x86_64+avx2+fma+bmi1+bmi2+popcnt"))]
pub fn all<F: Fn(i64) -> bool>(cells: &[i64], test: F) -> bool {
    let mut failures = 0;
    for &cell in cells {
        failures |= i64::from(!test(cell));
    }
    failures == 0
}

/// How many cells differ from the one before.
#[multiversion(targets("x86_64+avx2+fma+bmi1+bmi2+popcnt"))]
pub fn count_changes(cells: &[i64]) -> usize {
    let mut changes = 0;
    for (cell, next) in cells.iter().zip(cells.get(1..).unwrap_or_default()) {
        changes += usize::from(cell != next);
    }
    changes
}

/// Where each run of equal cells ends.
#[multiversion(targets("x86_64+avx2+fma+bmi1+bmi2+popcnt"))]
pub fn run_ends(cells: &[i64]) -> Vec<u32> {
    const STRIDE: usize = 32;
    let mut ends = Vec::new();
    let mut start = 0;
    while let Some(some) = cells[start..].first_chunk::<{ STRIDE + 1 }>() {
        let mut changes = 0u64;
        for at in 0..STRIDE {
            changes |= u64::from(some[at] != some[at + 1]) << at;
        }
        while changes != 0 {
            ends.push(start as u32 + changes.trailing_zeros() + 1);
            changes &= changes - 1;
        }
        start += STRIDE;
    }
    let is_end = |&end: &usize| cells.get(end) != Some(&cells[end - 1]);
    ends.extend((start + 1..=cells.len()).filter(is_end).map(|end| end as u32));
    ends
}

/// The cells of the ascending `rows`.
pub fn gather(cells: &[i64], rows: &[u32]) -> Vec<i64> {
    let mut gathered = Vec::with_capacity(rows.len());
    for some in rows.chunks(128) {
        let (first, last) = (some[0] as usize, some[some.len() - 1] as usize);
        match last - first < some.len() {
            true => gathered.extend_from_slice(&cells[first..=last]),
            false => gathered.extend(some.iter().map(|&row| cells[row as usize])),
        }
    }
    gathered
}

/// How many ascending cells are at most `last`. It is quickest if those are few.
#[inline]
pub fn count_up_to(cells: &[i64], last: i64) -> usize {
    const NEAR: usize = 8;
    let mut count = cells.iter().take(NEAR).take_while(|&&it| it <= last).count();
    if count == NEAR {
        let mut reach = 4 * NEAR;
        while cells.get(reach).is_some_and(|&it| it <= last) {
            (count, reach) = (reach, 4 * reach);
        }
        count += cells[count..reach.min(cells.len())].partition_point(|&it| it <= last);
    }
    count
}

/// Floors nanoseconds to milliseconds.
#[multiversion(targets("x86_64+avx2+fma+bmi1+bmi2+popcnt"))]
pub fn to_millis(nanos: &[i64]) -> Vec<i64> {
    /// A millisecond is 2^6 times an odd number, and this is that number's inverse modulo 2^64. No
    /// vector instruction divides, but a product with it is the quotient wherever that is whole.
    const INVERSE: i64 = {
        let (odd, mut inverse, mut step) = (MILLI_NANOS >> 6, 1_i64, 0);
        while step < 6 {
            inverse = inverse.wrapping_mul(2_i64.wrapping_sub(odd.wrapping_mul(inverse)));
            step += 1;
        }
        inverse
    };
    let (mut millis, mut inexact) = (vec![0; nanos.len()], 0);
    for (quotient, &time) in millis.iter_mut().zip(nanos) {
        *quotient = ((time as u64 >> 6) as i64).wrapping_mul(INVERSE);
        // Any other product is huge, and so is that of a time before 1970.
        inexact |= (*quotient as u64 >> 44) | (time as u64 & 63) | (time as u64 >> 63);
    }
    if inexact == 0 {
        millis
    } else {
        nanos.iter().map(|time| time.div_euclid(MILLI_NANOS)).collect()
    }
}

/// Joins each cell with the `width - 1` that follow it, for as many as have those.
#[multiversion(targets("x86_64+avx2+fma+bmi1+bmi2+popcnt"))]
pub fn join_neighbours<F: Fn(i64, i64) -> i64>(cells: &[i64], width: usize, join: F) -> Vec<i64> {
    let mut results = cells[..cells.len() + 1 - width].to_vec();
    for offset in 1..width {
        for (result, &cell) in results.iter_mut().zip(&cells[offset..]) {
            *result = join(*result, cell);
        }
    }
    results
}

pub fn scatter(cells: &[i64], places: &[u32]) -> Vec<i64> {
    let mut moved = vec![0; cells.len()];
    cells.iter().zip(places).for_each(|(&cell, &place)| moved[place as usize] = cell);
    moved
}

/// The entry of `table` for each code.
pub fn look_up<T: Copy + Default>(table: &[T], codes: &[i64]) -> Vec<T> {
    match *table {
        [only] => vec![only; codes.len()],
        [first, second] => map(codes, |code| if code == 0 { first } else { second }),
        _ => codes.iter().map(|&code| table[code as usize]).collect(),
    }
}

/// The rows whose flags are set. Within a stride it does not branch, since no pattern in them can
/// be foreseen.
pub fn rows(flags: &[bool]) -> Vec<u32> {
    const STRIDE: usize = 32;
    let (mut rows, mut count) = (vec![0; flags.len()], 0);
    for (start, flags) in (0..).step_by(STRIDE).zip(flags.chunks(STRIDE)) {
        if flags.iter().fold(false, |any, flag| any | flag) {
            for (row, &flag) in (start..).zip(flags) {
                rows[count] = row;
                count += usize::from(flag);
            }
        }
    }
    rows.truncate(count);
    rows
}

/// An integer that orders doubles as MongoDB does: NaN is least, and -0.0 is 0.0.
#[inline(always)]
pub fn double_order(cell: i64) -> i64 {
    let number = cell_to_f64(cell) + 0.0;
    let bits = number.to_bits() as i64;
    if number.is_nan() { i64::MIN } else { bits ^ ((bits >> 63) & i64::MAX) }
}

/// For each cell, a key that is least for the cell that sorts first.
pub fn sort_keys(cells: &[i64], kind: Kind, descending: bool) -> Vec<i64> {
    let flip = -i64::from(descending);
    match kind {
        Kind::Double => map(cells, |cell| double_order(cell) ^ flip),
        _ => map(cells, |cell| cell ^ flip),
    }
}

/// The greatest of the `count` least keys. There must be some, and `count` must not be 0.
pub fn cutoff(keys: &[i64], count: usize) -> i64 {
    match count {
        1 => range(keys, |key| key).0,
        _ if count >= keys.len() => i64::MAX,
        _ => *keys.to_vec().select_nth_unstable(count - 1).1,
    }
}
