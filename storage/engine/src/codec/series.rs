//! Integers in blocks, one block to a device, stored as what a prediction misses.
//!
//! Each block's starting point is kept apart, so the jump from one device to the next widens no
//! frame, and any block decodes alone.

use std::ops::Range;

use super::bytes::Reader;
use super::integers::{self, Frames};
use crate::error::{Error, Result};

#[derive(Clone, Copy)]
enum Predictor {
    /// None: for noise and codes.
    Plain = 0,
    /// The previous value: for measurements that drift.
    Delta = 1,
    /// A base and a fixed step: for clocks, whose jitter then costs its bits only once.
    Linear = 2,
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

    /// All of `count` values as one block, or no block if there are none.
    pub fn undivided(count: usize) -> Self {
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

    pub fn every_block(&self) -> Vec<u32> {
        (0..self.len() as u32).collect()
    }

    /// The values of ascending `blocks`, with neighbours joined.
    pub fn stretches<'s>(&'s self, blocks: &'s [u32]) -> impl Iterator<Item = Range<usize>> + 's {
        let bounds = |run: &[u32]| (run[0] as usize, run[run.len() - 1] as usize);
        let is_whole = blocks.len() == self.len() && !blocks.is_empty();
        let (whole, some) = if is_whole { (Some(blocks), &[][..]) } else { (None, blocks) };
        let runs = whole.into_iter().chain(some.chunk_by(|a, b| a + 1 == *b)).map(bounds);
        runs.map(|(first, last)| self.get(first).start..self.get(last).end)
    }
}

pub(crate) fn encode(values: &[i64], extents: &Extents, out: &mut Vec<u8>) {
    let predictor = if values.iter().all(|&value| value == values[0]) {
        Predictor::Plain
    } else {
        choose(values, extents)
    };
    encode_with(predictor, values, extents, out);
}

/// Tries each predictor on about a thousand values from across the blocks.
fn choose(values: &[i64], extents: &Extents) -> Predictor {
    const SAMPLE: usize = 1024;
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
    let candidates = [Predictor::Plain, Predictor::Delta, Predictor::Linear];
    candidates.into_iter().min_by_key(size).unwrap_or(Predictor::Plain)
}

fn encode_with(predictor: Predictor, values: &[i64], extents: &Extents, out: &mut Vec<u8>) {
    out.push(predictor as u8);
    let blocks = extents.iter().map(|block| &values[block]);
    let mut misses = Vec::new();
    // One block is read whole. So a log entry has no signposts, and nodes of format 1 can apply it.
    let encode_all =
        if extents.len() > 1 { integers::encode_with_signposts } else { integers::encode };
    match predictor {
        Predictor::Plain => return encode_all(values, out),
        Predictor::Delta => {
            misses.reserve(values.len());
            integers::encode_all(extents.iter().map(|block| values[block.start]), out);
            for block in blocks {
                misses.extend(block.windows(2).map(|pair| pair[1].wrapping_sub(pair[0])));
            }
        }
        Predictor::Linear => {
            misses.reserve(values.len());
            let (bases, steps): (Vec<_>, Vec<_>) = blocks.map(|b| fit_line(b, &mut misses)).unzip();
            integers::encode(&bases, out);
            integers::encode(&steps, out);
        }
    }
    encode_all(&misses, out);
}

/// Appends a block's distances above the returned base and step.
fn fit_line(block: &[i64], misses: &mut Vec<i64>) -> (i64, i64) {
    let rise = block[block.len() - 1].wrapping_sub(block[0]);
    let step = (rise as f64 / (block.len() - 1).max(1) as f64).round() as i64;
    let start = misses.len();
    misses.extend((0i64..).zip(block).map(|(at, value)| value.wrapping_sub(at.wrapping_mul(step))));
    let base = misses[start..].iter().copied().min().unwrap_or(0);
    misses[start..].iter_mut().for_each(|miss| *miss = miss.wrapping_sub(base));
    (base, step)
}

/// The values of the ascending `blocks`, end to end.
pub(crate) fn decode(reader: &mut Reader, extents: &Extents, blocks: &[u32]) -> Result<Vec<i64>> {
    let mut out = Vec::with_capacity(extents.stretches(blocks).map(|rows| rows.len()).sum());
    let tag = reader.byte()?;
    if tag == Predictor::Delta as u8 {
        let firsts = integers::decode(reader, extents.len())?;
        let mut misses = Frames::new(reader, extents.total() - extents.len())?;
        for block in blocks.iter().map(|&block| block as usize) {
            let (rows, start) = (extents.get(block), out.len());
            let mut value = firsts[block];
            out.push(value);
            // The stream lacks one value for this block and for each before it.
            misses.read(rows.start - block..rows.end - block - 1, &mut out)?;
            for slot in &mut out[start + 1..] {
                value = value.wrapping_add(*slot);
                *slot = value;
            }
        }
        return Ok(out);
    }
    let lines = match tag {
        _ if tag == Predictor::Plain as u8 => None,
        _ if tag == Predictor::Linear as u8 => Some((
            integers::decode(reader, extents.len())?,
            integers::decode(reader, extents.len())?,
        )),
        _ => return Err(Error::Corrupt("an unknown predictor")),
    };
    let mut misses = Frames::new(reader, extents.total())?;
    extents.stretches(blocks).try_for_each(|rows| misses.read(rows, &mut out))?;
    if let Some((bases, steps)) = lines {
        let mut start = 0;
        for block in blocks.iter().map(|&block| block as usize) {
            let (mut predicted, step, len) = (bases[block], steps[block], extents.get(block).len());
            for slot in &mut out[start..start + len] {
                *slot = slot.wrapping_add(predicted);
                predicted = predicted.wrapping_add(step);
            }
            start += len;
        }
    }
    Ok(out)
}
