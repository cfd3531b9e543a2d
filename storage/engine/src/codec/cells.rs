//! Doubles and times as the small integers that they usually are.
//!
//! `21.37` is stored as 2137 at exponent 2, because dividing gives back exactly the same bits. The
//! few values for which it does not are stored apart, and a column with too many keeps its bits.

use multiversion::multiversion;
use sonde_model::cell_to_f64;

use super::bytes::{Reader, put_count};
use super::integers;
use super::series::{self, Extents};
use crate::error::{Error, Result, ensure};

/// In place of an exponent: the doubles' own bits.
const BITS: u8 = 0xff;

/// Maps doubles to integers by one power of ten.
#[derive(Clone, Copy, Debug)]
pub(crate) struct DecimalScale {
    exponent: u8,
    power: f64,
}

impl DecimalScale {
    const MAX_EXPONENT: u8 = 15;
    /// Adding this leaves a small double, rounded, in the low bits: a conversion that vectorises.
    const SHIFTER: f64 = (3u64 << 51) as f64;

    pub fn new(exponent: u8) -> Result<Self> {
        ensure(exponent <= Self::MAX_EXPONENT, "an unknown exponent")?;
        Ok(Self { exponent, power: 10u64.pow(exponent.into()) as f64 })
    }

    pub fn exponent(self) -> u8 {
        self.exponent
    }

    /// The scaled double, rounded. It must be within 2^51 of zero.
    #[inline(always)]
    pub fn to_integer(self, cell: i64) -> i64 {
        let shifted = cell_to_f64(cell) * self.power + Self::SHIFTER;
        shifted.to_bits().wrapping_sub(Self::SHIFTER.to_bits()) as i64
    }

    #[inline(always)]
    pub fn to_cell(self, scaled: i64) -> i64 {
        (Self::to_double(scaled) / self.power).to_bits() as i64
    }

    /// For an integer within 2^51 of zero.
    #[inline(always)]
    fn to_double(integer: i64) -> f64 {
        f64::from_bits(Self::SHIFTER.to_bits().wrapping_add(integer as u64)) - Self::SHIFTER
    }

    /// Whether [`Self::to_integer`] rounds this double properly.
    #[inline(always)]
    pub fn is_in_range(self, value: f64) -> bool {
        (value * self.power).abs() < (1u64 << 50) as f64
    }

    #[inline(always)]
    fn is_lossless(self, cell: i64) -> bool {
        self.is_in_range(cell_to_f64(cell)) & (self.to_cell(self.to_integer(cell)) == cell)
    }

    /// The scale that stores a sample in the fewest bits. `None` if the doubles' own are fewer.
    fn choose(cells: &[i64]) -> Option<Self> {
        const BITS_PER_DIGIT: f64 = 3.33;
        const BITS_PER_EXCEPTION: f64 = 80.0;
        const BITS_UNSCALED: f64 = 52.0;
        let sample = || cells.iter().step_by((cells.len() / 128) | 1);
        let (mut best, mut fewest) = (None, BITS_UNSCALED);
        for scale in (0..=Self::MAX_EXPONENT).filter_map(|exponent| Self::new(exponent).ok()) {
            let digits = BITS_PER_DIGIT * f64::from(scale.exponent);
            if digits >= fewest {
                break;
            }
            let misses = sample().filter(|&&cell| !scale.is_lossless(cell)).count();
            let bits = digits + BITS_PER_EXCEPTION * misses as f64 / sample().len().max(1) as f64;
            if bits < fewest {
                (best, fewest) = (Some(scale), bits);
            }
        }
        best
    }
}

/// Does what [`DecimalScale::to_cell`] does for each.
#[multiversion(targets("x86_64+avx2+fma"))]
pub(crate) fn to_doubles(scaled: &mut [i64], scale: DecimalScale) {
    if !multiversion::target::target_cfg_f!(target_feature = "fma") {
        return scaled.iter_mut().for_each(|cell| *cell = scale.to_cell(*cell));
    }
    // A product and one fused correction give the correctly rounded quotient, several times as fast
    // as a division (Brisebarre, Muller and Raina, 2004).
    let reciprocal = scale.power.recip();
    for cell in scaled {
        let integer = DecimalScale::to_double(*cell);
        let near = integer * reciprocal;
        *cell = near.mul_add(-scale.power, integer).mul_add(reciprocal, near).to_bits() as i64;
    }
}

/// Also returns whether the scale is lossless for all of them.
#[multiversion(targets("x86_64+avx2+bmi1+bmi2+lzcnt"))]
fn to_integers(cells: &[i64], scale: DecimalScale) -> (Vec<i64>, bool) {
    let (mut scaled, mut misses) = (vec![0; cells.len()], 0);
    for (integer, &cell) in scaled.iter_mut().zip(cells) {
        *integer = scale.to_integer(cell);
        misses |= i64::from(!scale.is_lossless(cell));
    }
    (scaled, misses == 0)
}

/// Returns the scale, if it is lossless for every value.
pub(crate) fn encode_doubles(
    cells: &[i64],
    extents: &Extents,
    out: &mut Vec<u8>,
) -> Option<DecimalScale> {
    let Some(scale) = DecimalScale::choose(cells) else {
        out.push(BITS);
        series::encode(cells, extents, out);
        return None;
    };
    let (mut scaled, is_lossless) = to_integers(cells, scale);
    let mut exceptions = Vec::new();
    if !is_lossless {
        exceptions.extend((0..cells.len()).filter(|&at| !scale.is_lossless(cells[at])));
        // Repeating the previous value disturbs the prediction least.
        exceptions.iter().for_each(|&at| scaled[at] = if at == 0 { 0 } else { scaled[at - 1] });
    }
    out.push(scale.exponent);
    series::encode(&scaled, extents, out);
    put_count(out, exceptions.len());
    if exceptions.is_empty() {
        return Some(scale);
    }
    integers::encode_all(exceptions.iter().map(|&at| at as i64), out);
    integers::encode_all(exceptions.iter().map(|&at| cells[at]), out);
    None
}

pub(crate) fn decode_doubles(
    reader: &mut Reader,
    extents: &Extents,
    blocks: &[u32],
) -> Result<Vec<i64>> {
    let exponent = reader.byte()?;
    let mut cells = series::decode(reader, extents, blocks)?;
    if exponent == BITS {
        return Ok(cells);
    }
    let scale = DecimalScale::new(exponent)?;
    to_doubles(&mut cells, scale);
    let count = reader.count()?;
    if count == 0 {
        return Ok(cells);
    }
    ensure(count <= extents.total(), "too many exceptions")?;
    let positions = integers::decode_below(reader, count, extents.total())?;
    ensure(positions.is_sorted(), "exceptions out of order")?;
    let exceptions = integers::decode(reader, count)?;
    let mut start = 0;
    for rows in extents.ranges_of(blocks) {
        let below = |row: usize| positions.partition_point(|&at| (at as usize) < row);
        for at in below(rows.start)..below(rows.end) {
            cells[start + positions[at] as usize - rows.start] = exceptions[at];
        }
        start += rows.len();
    }
    Ok(cells)
}

/// Stores nanoseconds in the coarsest of s, ms, µs and ns that loses nothing.
pub(crate) fn encode_times(mut nanos: Vec<i64>, extents: &Extents, out: &mut Vec<u8>) {
    fn divide<const UNIT: i64>(nanos: &mut [i64]) -> bool {
        for at in 0..nanos.len() {
            if nanos[at] % UNIT != 0 {
                nanos[..at].iter_mut().for_each(|time| *time *= UNIT);
                return false;
            }
            nanos[at] /= UNIT;
        }
        true
    }
    out.push(match () {
        () if divide::<1_000_000_000>(&mut nanos) => 9,
        () if divide::<1_000_000>(&mut nanos) => 6,
        () if divide::<1_000>(&mut nanos) => 3,
        () => 0,
    });
    series::encode(&nanos, extents, out);
}

/// Each block's times count from its entry in `origins`, or from 0 if there is none.
pub(crate) fn decode_times(
    reader: &mut Reader,
    extents: &Extents,
    blocks: &[u32],
    origins: &[i64],
) -> Result<Vec<i64>> {
    let unit = 10i64.checked_pow(reader.byte()?.into()).ok_or(Error::Corrupt("an unknown unit"))?;
    series::decode_in_units(reader, extents, blocks, unit, origins)
}

pub(crate) fn skip_times(reader: &mut Reader) -> Result<()> {
    reader.byte()?;
    series::skip(reader)
}

/// [`encode_times`] for a list with no blocks.
pub(crate) fn encode_time_list(nanos: Vec<i64>, out: &mut Vec<u8>) {
    let extents = Extents::single_block(nanos.len());
    encode_times(nanos, &extents, out);
}

pub(crate) fn decode_time_list(reader: &mut Reader, count: usize) -> Result<Vec<i64>> {
    let extents = Extents::single_block(count);
    decode_times(reader, &extents, &extents.all_blocks(), &[])
}

#[cfg(test)]
mod tests {
    use rand::prelude::*;

    use super::*;

    #[test]
    fn the_quick_conversion_gives_the_bits_of_a_division() {
        let mut rng = StdRng::seed_from_u64(1);
        for scale in (0..=DecimalScale::MAX_EXPONENT).map(|it| DecimalScale::new(it).unwrap()) {
            let random = (0..50_000).map(|nth| rng.random::<i64>() >> (13 + nth % 45));
            let mut cells = Vec::from_iter((-20_000..20_000).chain(random));
            let divided = Vec::from_iter(cells.iter().map(|&cell| scale.to_cell(cell)));
            to_doubles(&mut cells, scale);
            assert!(cells == divided, "{scale:?}");
        }
    }
}
