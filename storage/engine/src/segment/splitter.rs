//! Sorts rows by device, and decides where each segment ends.

use std::collections::HashSet;
use std::ops::Range;

use sonde_model::{Batch, FieldId};

/// Blocks of this many readings are read efficiently. Readings that make smaller ones are better
/// stored by a wider period.
pub(crate) const FULL_BLOCK_ROWS: usize = 512;
/// About 150 KiB of typical readings once encoded; a column of them fits a core's own cache.
const MAX_ROWS: usize = 1 << 16;
/// Wide readings make shorter segments, so that decoding one takes bounded memory.
const MAX_BYTES: usize = 4 << 20;
/// A reader of one device decodes the keys of all devices in its segment.
const MAX_DEVICES: usize = 2048;
/// A reader steps over every column of a segment. So a device with this many columns more or fewer
/// than its neighbours, such as one that uses values as field names, gets a segment of its own.
const MAX_FOREIGN_COLUMNS: usize = 1024;

/// The mean memory of a batch's rows.
pub(crate) fn row_bytes(batch: &Batch) -> usize {
    batch.heap_bytes() / batch.len().max(1)
}

/// How many rows of that size make a full segment.
pub(crate) fn max_segment_rows(row_bytes: usize) -> usize {
    (MAX_BYTES / row_bytes.max(1)).clamp(1, MAX_ROWS)
}

/// The columns of the segment that is being filled.
#[derive(Default)]
struct Columns(HashSet<FieldId>);

impl Columns {
    /// Adds a device's rows. Returns `false` if they had to begin a new segment.
    fn admit(&mut self, batch: &Batch, rows: &[u32]) -> bool {
        let mut shapes = Vec::from_iter(rows.iter().map(|&row| batch.shape[row as usize]));
        shapes.dedup();
        let shapes: HashSet<u32> = shapes.into_iter().collect();
        let own: HashSet<FieldId> =
            shapes.into_iter().flat_map(|shape| &batch.shapes[shape as usize]).copied().collect();
        let common = own.iter().filter(|id| self.0.contains(id)).count();
        let fits = own.len().max(self.0.len()) - common <= MAX_FOREIGN_COLUMNS;
        if fits {
            self.0.extend(own);
        } else {
            self.0 = own;
        }
        fits
    }
}

/// Yields the rows of one segment after another. A device is divided only if it is too large for one.
pub(crate) struct SegmentSplitter {
    rows: Vec<u32>,
    ends: std::vec::IntoIter<usize>,
    /// Where in `rows` the current segment is.
    current: Range<usize>,
}

impl SegmentSplitter {
    /// All rows with one device and time fall in one segment, in the order of `rows`.
    pub fn new(batch: &Batch, rows: &[u32], row_bytes: usize) -> Self {
        let (mut rows, counts) = batch.sort_by_device(rows);
        let most = max_segment_rows(row_bytes);
        let mut columns = (batch.columns.len() > MAX_FOREIGN_COLUMNS).then(Columns::default);
        let mut ends = Vec::new();
        // The segment that is being filled has the rows from `start` up to `at`, of so many devices.
        let (mut start, mut at, mut devices) = (0, 0, 0);
        for count in counts.into_iter().map(|count| count as usize) {
            let end = at + count;
            let is_full = end - start > most || devices == MAX_DEVICES;
            let is_foreign = columns.as_mut().is_some_and(|columns| {
                if is_full {
                    *columns = Columns::default();
                }
                !columns.admit(batch, &rows[at..end])
            });
            if (is_full || is_foreign) && at > start {
                ends.push(at);
                (start, devices) = (at, 0);
            }
            devices += 1;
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
        Self { rows, ends: ends.into_iter(), current: 0..0 }
    }

    pub fn remaining(&self) -> usize {
        self.ends.len()
    }

    pub fn advance(&mut self) -> Option<&[u32]> {
        self.current = self.current.end..self.ends.next()?;
        Some(self.current())
    }

    /// What [`Self::advance`] gave last.
    pub fn current(&self) -> &[u32] {
        &self.rows[self.current.clone()]
    }
}

#[cfg(test)]
mod tests {
    use sonde_model::{BatchBuilder, Field, Kind, Path};

    use super::*;

    /// The rows in each segment, for devices that have a reading for each of a range of names.
    fn sizes(devices: &[std::ops::Range<usize>]) -> Vec<usize> {
        let mut builder = BatchBuilder::default();
        for (device, names) in (0..).zip(devices) {
            let device = builder.device(&[device]);
            for name in names.clone() {
                let path = Path::dotted(&name.to_string());
                let field = builder.field(&Field { path, kind: Kind::Null });
                let shape = builder.shape(&[field]);
                builder.push(device, name as i64, shape, &[(field, 0)]);
            }
        }
        let batch = builder.into_batch();
        let mut splitter = SegmentSplitter::new(&batch, &batch.all_rows(), 1);
        std::iter::from_fn(|| splitter.advance().map(<[u32]>::len)).collect()
    }

    #[test]
    fn only_a_device_with_very_many_names_of_its_own_is_kept_apart() {
        assert_eq!(sizes(&[0..1, 0..1, 0..1025, 0..1]), [1028]);
        assert_eq!(sizes(&[0..1, 0..1, 0..1026, 0..1]), [2, 1026, 1]);
        assert_eq!(sizes(&[0..2000, 0..2000]), [4000]);
    }
}
