//! Cuts rows into segments' worth.

use sonde_model::Batch;

/// About 150 KiB of typical readings once encoded; a column of them fits a core's own cache.
const MAX_ROWS: usize = 1 << 16;
/// Wide readings make shorter segments, so that decoding one takes bounded memory.
const MAX_BYTES: usize = 4 << 20;

/// How many of a batch's rows make a full segment.
pub(crate) fn segment_rows(batch: &Batch) -> usize {
    (MAX_BYTES / (batch.heap_bytes() / batch.len().max(1)).max(1)).clamp(1, MAX_ROWS)
}

/// Rows in order of device, in pieces that end with a device wherever it is not too large.
pub(crate) struct Pieces {
    rows: Vec<u32>,
    ends: std::vec::IntoIter<usize>,
    start: usize,
}

impl Pieces {
    /// All copies of one identity fall in one piece, in the order of `rows`.
    pub fn new(batch: &Batch, rows: &[u32]) -> Self {
        let (mut rows, counts) = batch.sort_by_device(rows);
        let most = segment_rows(batch);
        let (mut ends, mut start, mut at) = (Vec::new(), 0, 0);
        for count in counts.into_iter().map(|count| count as usize) {
            let end = at + count;
            if end - start > most && at > start {
                ends.push(at);
                start = at;
            }
            if count > most {
                let time = |row: &u32| batch.time[*row as usize];
                rows[at..end].sort_by_key(time);
                while end - start > most {
                    let last = time(&rows[start + most - 1]);
                    start += rows[start..end].partition_point(|row| time(row) <= last);
                    ends.push(start);
                }
            }
            at = end;
        }
        ends.extend(Some(at).filter(|&at| at > start));
        Self { rows, ends: ends.into_iter(), start: 0 }
    }

    pub fn remaining(&self) -> usize {
        self.ends.len()
    }

    pub fn next_rows(&mut self) -> Option<&[u32]> {
        let end = self.ends.next()?;
        Some(&self.rows[std::mem::replace(&mut self.start, end)..end])
    }
}
