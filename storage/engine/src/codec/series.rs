//! Integers in blocks, one block to a device, stored as residuals from a prediction.
//!
//! Each block's starting point is kept apart, so the jump from one device to the next widens no
//! frame, and any block decodes alone.

use std::ops::Range;

use multiversion::multiversion;

use super::bytes::{Reader, put_signed};
use super::integers::{self, Frames};
use crate::error::{Error, Result, ensure};

#[derive(Clone, Copy)]
enum Predictor {
    /// None: for noise and codes.
    Plain = 0,
    /// The previous value: for measurements that drift.
    Delta = 1,
    /// A base and a fixed step: for clocks, whose jitter then costs its bits only once.
    Linear = 2,
    /// The previous value, in multiples of one step: for clocks that now and then miss a beat.
    Multiples = 3,
}

/// Where each block's values lie in a stream. No block is empty.
#[derive(Clone, Debug, Default)]
pub(crate) struct Extents {
    ends: Vec<usize>,
}

impl Extents {
    pub fn new(counts: impl IntoIterator<Item = usize>) -> Self {
        let mut end = 0;
        let running = counts.into_iter().map(|count| {
            end += count;
            end
        });
        Self { ends: running.collect() }
    }

    /// Reads the length of each of `blocks`. Each must be below `limit`, and none may be 0.
    pub fn decode(reader: &mut Reader, blocks: usize, limit: usize) -> Result<Self> {
        let counts = integers::decode_below(reader, blocks, limit)?;
        ensure(!counts.contains(&0), "an empty block")?;
        Ok(Self::new(counts.into_iter().map(|count| count as usize)))
    }

    pub fn encode(&self, out: &mut Vec<u8>) {
        integers::encode_all(self.iter().map(|block| block.len() as i64), out);
    }

    /// All of `count` values as one block, or no block if there are none.
    pub fn single_block(count: usize) -> Self {
        Self::new((count > 0).then_some(count))
    }

    #[inline]
    pub fn len(&self) -> usize {
        self.ends.len()
    }

    pub fn total(&self) -> usize {
        self.ends.last().copied().unwrap_or(0)
    }

    #[inline]
    pub fn get(&self, block: usize) -> Range<usize> {
        (if block == 0 { 0 } else { self.ends[block - 1] })..self.ends[block]
    }

    pub fn block_of(&self, position: usize) -> usize {
        self.ends.partition_point(|&end| end <= position)
    }

    #[inline]
    pub fn iter(&self) -> impl Iterator<Item = Range<usize>> + '_ {
        (0..self.len()).map(|block| self.get(block))
    }

    pub fn all_blocks(&self) -> Vec<u32> {
        (0..self.len() as u32).collect()
    }

    /// The values of ascending `blocks`, with neighbours joined.
    pub fn ranges_of<'s>(&'s self, blocks: &'s [u32]) -> impl Iterator<Item = Range<usize>> + 's {
        let bounds = |run: &[u32]| (run[0] as usize, run[run.len() - 1] as usize);
        let is_whole = blocks.len() == self.len() && !blocks.is_empty();
        let (whole, some) = if is_whole { (Some(blocks), &[][..]) } else { (None, blocks) };
        let runs = whole.into_iter().chain(some.chunk_by(|a, b| a + 1 == *b)).map(bounds);
        runs.map(|(first, last)| self.get(first).start..self.get(last).end)
    }
}

pub(crate) fn encode(values: &[i64], extents: &Extents, out: &mut Vec<u8>) {
    encode_with(choose(values, extents), values, extents, out);
}

/// Tries each predictor on about a thousand values from across the blocks.
fn choose(values: &[i64], extents: &Extents) -> Predictor {
    const SAMPLE: usize = 1024;
    if values.iter().all(|&value| value == values[0]) {
        return Predictor::Plain;
    }
    let per_block = (values.len() / extents.len()).min(SAMPLE / 4);
    let stride = (extents.len() * per_block / SAMPLE).max(1);
    let starts =
        || extents.iter().step_by(stride).map(|b| &values[b.start..b.end.min(b.start + 256)]);
    let sample: Vec<i64> = starts().flatten().copied().collect();
    let sampled = Extents::new(starts().map(<[i64]>::len));
    let mut scratch = Vec::new();
    let size = |&predictor: &Predictor| {
        scratch.clear();
        encode_with(predictor, &sample, &sampled, &mut scratch);
        scratch.len()
    };
    let candidates = [Predictor::Plain, Predictor::Delta, Predictor::Linear, Predictor::Multiples];
    candidates.into_iter().min_by_key(size).unwrap_or(Predictor::Plain)
}

fn encode_with(predictor: Predictor, values: &[i64], extents: &Extents, out: &mut Vec<u8>) {
    out.push(predictor as u8);
    let blocks = extents.iter().map(|block| &values[block]);
    let mut residuals = Vec::new();
    // A single block, as in a log entry, is always read whole, so it needs no skip pointers.
    let encode_all =
        if extents.len() > 1 { integers::encode_with_skip_pointers } else { integers::encode };
    match predictor {
        Predictor::Plain => return encode_all(values, out),
        Predictor::Delta | Predictor::Multiples => {
            residuals.reserve(values.len());
            integers::encode_all(extents.iter().map(|block| values[block.start]), out);
            for block in blocks {
                residuals.extend(block.windows(2).map(|pair| pair[1].wrapping_sub(pair[0])));
            }
            if matches!(predictor, Predictor::Multiples) {
                put_signed(out, divide_by_common_step(&mut residuals));
            }
        }

        Predictor::Linear => {
            residuals.reserve(values.len());
            let (bases, steps): (Vec<_>, Vec<_>) =
                blocks.map(|b| fit_line(b, &mut residuals)).unzip();
            integers::encode(&bases, out);
            integers::encode(&steps, out);
        }
    }
    encode_all(&residuals, out);
}

/// Appends a block's distances above the returned base and step.
fn fit_line(block: &[i64], residuals: &mut Vec<i64>) -> (i64, i64) {
    let rise = block[block.len() - 1].wrapping_sub(block[0]);
    let step = (rise as f64 / (block.len() - 1).max(1) as f64).round() as i64;
    let start = residuals.len();
    residuals
        .extend((0i64..).zip(block).map(|(at, value)| value.wrapping_sub(at.wrapping_mul(step))));
    let base = residuals[start..].iter().copied().min().unwrap_or(0);
    residuals[start..].iter_mut().for_each(|residual| *residual = residual.wrapping_sub(base));
    (base, step)
}

/// Divides the deltas by their greatest common divisor, and returns that.
fn divide_by_common_step(deltas: &mut [i64]) -> i64 {
    let mut step = 0;
    for mut other in deltas.iter().map(|delta| delta.unsigned_abs()) {
        // Most deltas are the step itself, and need no division.
        while other != 0 && other != step {
            (step, other) = (other, step % other);
        }
        if step == 1 {
            break;
        }
    }
    let step = i64::try_from(step).unwrap_or(1).max(1);
    if step > 1 {
        deltas.iter_mut().for_each(|delta| *delta = if *delta == step { 1 } else { *delta / step });
    }
    step
}

impl Predictor {
    fn decode(reader: &mut Reader) -> Result<Self> {
        let all = [Self::Plain, Self::Delta, Self::Linear, Self::Multiples];
        all.get(usize::from(reader.byte()?)).copied().ok_or(Error::Corrupt("an unknown predictor"))
    }
}

pub(crate) fn skip(reader: &mut Reader) -> Result<()> {
    match Predictor::decode(reader)? {
        Predictor::Plain => {}
        Predictor::Delta => drop(reader.bytes()?),
        Predictor::Linear => drop((reader.bytes()?, reader.bytes()?)),
        Predictor::Multiples => drop((reader.bytes()?, reader.signed()?)),
    }
    reader.bytes().map(drop)
}

/// The values of the ascending `blocks`, end to end.
pub(crate) fn decode(reader: &mut Reader, extents: &Extents, blocks: &[u32]) -> Result<Vec<i64>> {
    decode_in_units(reader, extents, blocks, 1, &[])
}

/// The same, with each value multiplied by `unit` and added to its block's origin, if it has one.
#[multiversion(targets("x86_64+avx2+bmi1+bmi2+lzcnt"))]
pub(crate) fn decode_in_units(
    reader: &mut Reader,
    extents: &Extents,
    blocks: &[u32],
    unit: i64,
    origins: &[i64],
) -> Result<Vec<i64>> {
    let mut out = vec![0; extents.ranges_of(blocks).map(|rows| rows.len()).sum()];
    let mut start = 0;
    let origin = |block: usize| origins.get(block).copied().unwrap_or(0);
    let predictor = Predictor::decode(reader)?;
    if matches!(predictor, Predictor::Delta | Predictor::Multiples) {
        let firsts = integers::decode(reader, extents.len())?;
        let has_step = matches!(predictor, Predictor::Multiples);
        let step = if has_step { reader.signed()?.wrapping_mul(unit) } else { unit };
        let mut residuals = Frames::new(reader, extents.total() - extents.len())?;
        for block in blocks.iter().map(|&block| block as usize) {
            let rows = extents.get(block);
            let mut value = firsts[block].wrapping_mul(unit).wrapping_add(origin(block));
            out[start] = value;
            // The stream lacks one value for this block and for each before it.
            let (first, rest) = (rows.start - block, &mut out[start + 1..start + rows.len()]);
            let mut add = |delta: i64| {
                value = value.wrapping_add(delta);
                value
            };
            match step {
                1 => residuals.read_with(first, rest, add)?,
                _ => residuals.read_with(first, rest, |delta| add(delta.wrapping_mul(step)))?,
            }
            start += rows.len();
        }
        return Ok(out);
    }
    let (bases, steps) = match predictor {
        Predictor::Linear => {
            (integers::decode(reader, extents.len())?, integers::decode(reader, extents.len())?)
        }
        _ => (Vec::new(), Vec::new()),
    };
    let mut residuals = Frames::new(reader, extents.total())?;
    for rows in extents.ranges_of(blocks) {
        residuals.read(rows.start, &mut out[start..start + rows.len()])?;
        start += rows.len();
    }
    if bases.is_empty() && origins.is_empty() && unit == 1 {
        return Ok(out);
    }
    let mut start = 0;
    for block in blocks.iter().map(|&block| block as usize) {
        let in_units = |all: &[i64]| all.get(block).map_or(0, |it| it.wrapping_mul(unit));
        let (mut predicted, step) =
            (in_units(&bases).wrapping_add(origin(block)), in_units(&steps));
        let len = extents.get(block).len();
        for slot in &mut out[start..start + len] {
            *slot = slot.wrapping_mul(unit).wrapping_add(predicted);
            predicted = predicted.wrapping_add(step);
        }
        start += len;
    }
    Ok(out)
}
