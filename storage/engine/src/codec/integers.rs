//! Integers in frames of 128, each bit-packed above the frame's least value.

use std::ops::Range;

use bitpacking::{BitPacker, BitPacker4x};
use multiversion::multiversion;

use super::bytes::{Reader, put_count, put_section, put_signed};
use crate::error::{Result, ensure};

const FRAME: usize = BitPacker4x::BLOCK_LEN;
/// In place of a width: several frames of one repeated value.
const REPEAT: u8 = 65;
/// In place of a frame: the length in bytes of the next [`SKIP_INTERVAL`] values, for a reader to step over.
const SKIP_POINTER: u8 = 66;
const SKIP_INTERVAL: usize = 32 * FRAME;

pub(crate) fn encode(values: &[i64], out: &mut Vec<u8>) {
    put_section(out, |out| encode_frames(values, out));
}

/// The same for a stream of which a reader may want only a part.
pub(crate) fn encode_with_skip_pointers(values: &[i64], out: &mut Vec<u8>) {
    put_section(out, |out| {
        let (intervals, rest) = values.as_chunks::<SKIP_INTERVAL>();
        let is_constant = |values: &[i64]| values.iter().all(|&value| value == values[0]);
        if intervals.is_empty() || is_constant(values) {
            return encode_frames(values, out);
        }
        for interval in intervals {
            out.push(SKIP_POINTER);
            put_section(out, |out| encode_frames(interval, out));
        }
        encode_frames(rest, out);
    });
}

#[multiversion(targets("x86_64+avx2+bmi1+bmi2+lzcnt"))]
fn encode_frames(values: &[i64], out: &mut Vec<u8>) {
    let packer = BitPacker4x::new();
    let mut lanes = [0; FRAME];
    let mut frames = values.chunks(FRAME).peekable();
    while let Some(frame) = frames.next() {
        let (mut min, mut max) = (frame[0], frame[0]);
        for &value in frame {
            (min, max) = (min.min(value), max.max(value));
        }
        let width = (64 - max.wrapping_sub(min).leading_zeros()) as u8;
        let is_repeat = |next: &&[i64]| next.iter().fold(0, |any, &value| any | value ^ min) == 0;
        let mut repeats = 0;
        while width == 0 && frames.next_if(is_repeat).is_some() {
            repeats += 1;
        }
        out.push(if repeats > 0 { REPEAT } else { width });
        put_signed(out, min);
        if repeats > 0 {
            put_count(out, repeats + 1);
        } else if is_vectorised(frame.len(), width) {
            for (lane, value) in lanes.iter_mut().zip(frame) {
                *lane = value.wrapping_sub(min) as u32;
            }
            let start = out.len();
            out.resize(start + packed_len(FRAME, width), 0);
            packer.compress(&lanes, &mut out[start..], width);
        } else {
            pack(frame, min, width, out);
        }
    }
}

pub(crate) fn encode_all<T: Into<i64>>(values: impl IntoIterator<Item = T>, out: &mut Vec<u8>) {
    encode(&values.into_iter().map(Into::into).collect::<Vec<_>>(), out);
}

#[multiversion(targets("x86_64+avx2+bmi1+bmi2+lzcnt"))]
pub(crate) fn decode(reader: &mut Reader, count: usize) -> Result<Vec<i64>> {
    let mut values = vec![0; count];
    Frames::new(reader, count)?.read(0, &mut values)?;
    Ok(values)
}

/// Decodes values that must lie below `limit`.
pub(crate) fn decode_below(reader: &mut Reader, count: usize, limit: usize) -> Result<Vec<u32>> {
    narrow(decode(reader, count)?, limit)
}

pub(crate) fn narrow(values: Vec<i64>, limit: usize) -> Result<Vec<u32>> {
    ensure_below(&values, limit)?;
    Ok(values.iter().map(|&value| value as u32).collect())
}

#[multiversion(targets("x86_64+avx2+bmi1+bmi2+lzcnt"))]
pub(crate) fn ensure_below(values: &[i64], limit: usize) -> Result<()> {
    // A value is within the limit if neither it nor its distance from there is negative.
    let last = limit as i64 - 1;
    let mut signs = 0;
    for &value in values {
        signs |= value | last.wrapping_sub(value);
    }
    ensure(signs >= 0, "an index is out of range")
}

/// The SIMD packer takes only whole frames of 32-bit values.
#[inline(always)]
fn is_vectorised(len: usize, width: u8) -> bool {
    len == FRAME && (1..=32).contains(&width)
}

#[inline(always)]
fn packed_len(len: usize, width: u8) -> usize {
    (len * usize::from(width)).div_ceil(8)
}

fn pack(frame: &[i64], min: i64, width: u8, out: &mut Vec<u8>) {
    let (mut pending, mut bits) = (0u128, 0);
    for &value in frame {
        pending |= u128::from(value.wrapping_sub(min) as u64) << bits;
        bits += usize::from(width);
        if bits >= 64 {
            out.extend((pending as u64).to_le_bytes());
            (pending, bits) = (pending >> 64, bits - 64);
        }
    }
    out.extend(&pending.to_le_bytes()[..bits.div_ceil(8)]);
}

/// Reads ascending ranges of a stream, unpacking only the frames that they touch.
pub(crate) struct Frames<'a> {
    reader: Reader<'a>,
    count: usize,
    /// The positions that the current frame, or repeated frames, hold.
    span: Range<usize>,
    min: i64,
    width: u8,
    packed: &'a [u8],
    /// Whether `lanes` has the current frame, which is in the SIMD layout.
    is_unpacked: bool,
    lanes: [u32; FRAME],
}

impl<'a> Frames<'a> {
    #[inline(always)]
    pub fn new(reader: &mut Reader<'a>, count: usize) -> Result<Self> {
        let (reader, is_unpacked, lanes) = (reader.section()?, false, [0; FRAME]);
        Ok(Self { reader, count, span: 0..0, min: 0, width: 0, packed: &[], is_unpacked, lanes })
    }

    #[inline(always)]
    pub fn read(&mut self, start: usize, out: &mut [i64]) -> Result<()> {
        self.read_with(start, out, |value| value)
    }

    /// Fills `out` with what `map` makes of each value from `start` on, in their order.
    #[inline(always)]
    pub fn read_with(
        &mut self,
        mut start: usize,
        mut out: &mut [i64],
        mut map: impl FnMut(i64) -> i64,
    ) -> Result<()> {
        ensure(
            self.span.start <= start && start + out.len() <= self.count,
            "a stream is too short",
        )?;
        while !out.is_empty() {
            while self.span.end <= start {
                self.advance(start)?;
            }
            let part;
            (part, out) = out.split_at_mut(out.len().min(self.span.end - start));
            self.unpack(start - self.span.start, part, &mut map);
            start += part.len();
        }
        Ok(())
    }

    /// Moves on by a frame, or by more if that does not pass the value at `wanted`.
    #[inline(always)]
    fn advance(&mut self, wanted: usize) -> Result<()> {
        let header = self.reader.byte()?;
        if header == SKIP_POINTER {
            let (bytes, end) = (self.reader.count()?, self.span.end + SKIP_INTERVAL);
            if end <= wanted {
                self.span = end..end;
                self.reader.take(bytes)?;
            } else if wanted > self.span.end {
                // Prefetches the interval. Each frame's header locates the next, so the cache
                // misses would otherwise come one after another.
                let lines = self.reader.rest().iter().take(bytes).step_by(64);
                std::hint::black_box(lines.fold(0, |all, byte| all | byte));
            }
            return Ok(());
        }
        ensure(header <= REPEAT, "a frame is too wide")?;
        self.min = self.reader.signed()?;
        let (width, frames) =
            if header == REPEAT { (0, self.reader.count()?) } else { (header, 1) };
        self.span = self.span.end..self.count.min(self.span.end + frames * FRAME);
        self.packed = self.reader.take(packed_len(self.span.len(), width))?;
        (self.width, self.is_unpacked) = (width, false);
        Ok(())
    }

    #[inline(always)]
    fn unpack(&mut self, first: usize, out: &mut [i64], map: &mut impl FnMut(i64) -> i64) {
        let Self { min, width, packed, .. } = *self;
        if width == 0 {
            for slot in out {
                *slot = map(min);
            }
        } else if is_vectorised(self.span.len(), width) {
            if !std::mem::replace(&mut self.is_unpacked, true) {
                BitPacker4x::new().decompress(packed, &mut self.lanes, width);
            }
            let lanes = &self.lanes[first..first + out.len()];
            for at in 0..lanes.len() {
                out[at] = map(min.wrapping_add(lanes[at].into()));
            }
        } else if width <= 56 && packed.len() >= 8 {
            // Such a value lies within eight bytes, which for the last few are the frame's last.
            let (mask, last) = (u64::MAX >> (64 - width), packed.len() - 8);
            for (at, slot) in (first..).zip(out) {
                let bit = at * usize::from(width);
                let byte = last.min(bit / 8);
                let word = packed[byte..].first_chunk().map_or(0, |b| u64::from_le_bytes(*b));
                *slot = map(min.wrapping_add((word >> (bit - 8 * byte) & mask) as i64));
            }
        } else {
            // Padding lets every value be read with one load.
            let mut padded = [0; FRAME * 8 + 16];
            padded[..packed.len()].copy_from_slice(packed);
            let mask = u64::MAX >> (64 - width);
            for (at, slot) in (first..).zip(out) {
                let bit = at * usize::from(width);
                let word = padded[bit / 8..].first_chunk().map_or(0, |b| u128::from_le_bytes(*b));
                *slot = map(min.wrapping_add(((word >> (bit % 8)) as u64 & mask) as i64));
            }
        }
    }
}
