//! The four ways to find boundaries, and the evening out that they share.

use super::{KeyIndex, MAX_SLICES, Planner, SAMPLES_PER_SLICE, Slice, SliceSizes};
use crate::migrate::error::{MAX_ATTEMPTS, Result};
use crate::migrate::range::{Range, Start, steps};

/// Behind a `$match`, `$sample` sorts what it keeps in the server's memory.
pub(super) const MAX_MATCHED_SAMPLE: u64 = 3000;
/// Each level first narrows a range to the keys that it has, so few are ever needed.
const MAX_DEPTH: u32 = 6;

impl<S: KeyIndex> Planner<'_, S> {
    pub(super) async fn by_sample(
        &mut self,
        all: Slice,
        sizes: SliceSizes,
        is_whole: bool,
    ) -> Result<Vec<Slice>> {
        let wanted = sizes.pieces * SAMPLES_PER_SLICE;
        let size = if is_whole { wanted } else { wanted.min(MAX_MATCHED_SAMPLE) };
        for _ in 0..MAX_ATTEMPTS {
            let Ok(mut keys) = self.index.sample(&all.range, size, is_whole).await else {
                continue;
            };
            keys.dedup();
            let pieces = keys.len().min(sizes.pieces as usize);
            let quantiles = (1..pieces).map(|piece| keys[piece * keys.len() / pieces].clone());
            let slices = evenly_estimated(all.range.cut(quantiles), all.estimate);
            return Ok(merge_small(self.split_oversized(slices, sizes).await?, sizes));
        }
        self.note(format!("Sampling failed {MAX_ATTEMPTS} times, so pagination takes over."));
        self.paginate(all, sizes.target).await
    }

    pub(super) async fn by_time(&mut self, all: Slice, sizes: SliceSizes) -> Result<Vec<Slice>> {
        let slices = self.step(&all, sizes.pieces).await?;
        if self.options.is_preview {
            self.note("These steps are not counted. A copy first splits any oversized.".into());
            return Ok(slices);
        }
        self.split_oversized(slices, sizes).await
    }

    pub(super) async fn by_adjusted_time(
        &mut self,
        all: Slice,
        sizes: SliceSizes,
    ) -> Result<Vec<Slice>> {
        // Ranges this fine always merge into slices between the target and the cap.
        let grain = (sizes.target / 2).max(1);
        let mut ranges = Vec::new();
        let mut pending = vec![(all, 0)];
        while let Some((slice, depth)) = pending.pop() {
            let slice = if depth == 0 { slice } else { self.counted(slice).await };
            let is_large = slice.estimate > grain || (!slice.is_counted && self.is_counting());
            let room = MAX_SLICES.saturating_sub(ranges.len() + pending.len()) as u64;
            if !is_large || depth == MAX_DEPTH || room < 2 {
                ranges.push(slice);
                continue;
            }
            // A quarter more pieces than an even spread needs, so that most pass at once.
            let pieces = (slice.estimate * 5 / 4).div_ceil(grain).clamp(2, room);
            match self.step(&slice, pieces).await? {
                pieces if pieces.len() == 1 => ranges.push(slice),
                pieces => pending.extend(pieces.into_iter().rev().map(|it| (it, depth + 1))),
            }
        }
        Ok(merge_small(self.split_oversized(ranges, sizes).await?, sizes))
    }

    /// Slices of exactly `size`, and a last one of what remains. Each step starts from the last
    /// boundary, so the index is walked once in all.
    pub(super) async fn paginate(&self, slice: Slice, size: u64) -> Result<Vec<Slice>> {
        let mut boundaries = Vec::new();
        let (mut rest, mut skip) = (slice.range.clone(), size);
        while boundaries.len() < MAX_SLICES
            && let Some(key) = self.index.skip(&rest, skip).await?
        {
            boundaries.push(key.clone());
            (rest.min, rest.start, skip) = (key, Start::After, size - 1);
        }
        let ranges = slice.range.cut(boundaries).into_iter();
        let mut pages: Vec<_> =
            ranges.map(|range| Slice { range, estimate: size, is_counted: true }).collect();
        let before_last = size * (pages.len() as u64 - 1);
        if let Some(last) = pages.last_mut()
            && slice.estimate > before_last
        {
            last.estimate = size.min(slice.estimate - before_last);
        }
        Ok(pages)
    }

    /// Equal steps between the least and the greatest key that a slice really has.
    async fn step(&self, slice: &Slice, pieces: u64) -> Result<Vec<Slice>> {
        let ends = self.index.ends(Some(&slice.range)).await?;
        let boundaries = ends.and_then(|(least, greatest)| steps(&least, &greatest, pieces));
        Ok(evenly_estimated(slice.range.cut(boundaries.unwrap_or_default()), slice.estimate))
    }

    async fn split_oversized(
        &mut self,
        slices: Vec<Slice>,
        sizes: SliceSizes,
    ) -> Result<Vec<Slice>> {
        let mut even = Vec::new();
        for slice in slices {
            let slice = self.counted(slice).await;
            // Where a count fails, a bounded walk of the index still tells whether it is too large.
            let is_oversized = match slice.is_counted {
                true => slice.estimate > sizes.cap(),
                false => self.index.skip(&slice.range, sizes.cap()).await?.is_some(),
            };
            if !is_oversized || even.len() >= MAX_SLICES {
                let estimate = if slice.is_counted { slice.estimate } else { sizes.cap() };
                even.push(Slice { estimate, ..slice });
                continue;
            }
            let size = match slice.is_counted {
                true => slice.estimate.div_ceil((slice.estimate / sizes.target).max(2)),
                false => sizes.target,
            };
            even.extend(self.paginate(slice, size).await?);
        }
        Ok(even)
    }
}

fn evenly_estimated(ranges: Vec<Range>, documents: u64) -> Vec<Slice> {
    let estimate = documents.div_ceil(ranges.len() as u64);
    ranges.into_iter().map(|range| Slice { range, estimate, is_counted: false }).collect()
}

fn merge_small(slices: Vec<Slice>, sizes: SliceSizes) -> Vec<Slice> {
    let mut merged: Vec<Slice> = Vec::new();
    let count = slices.len();
    for (index, slice) in slices.into_iter().enumerate() {
        let wants = |last: &Slice| last.estimate < sizes.target || index + 1 == count;
        let fits = |last: &Slice| last.is_counted && last.estimate + slice.estimate <= sizes.cap();
        match merged.last_mut().filter(|last| slice.is_counted && wants(last) && fits(last)) {
            Some(last) => {
                last.estimate += slice.estimate;
                last.range.end = slice.range.end;
            }
            None => merged.push(slice),
        }
    }
    merged
}
