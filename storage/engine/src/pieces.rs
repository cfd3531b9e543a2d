//! Cuts rows into segments' worth.

use std::collections::HashSet;
use std::ops::Range;

use sonde_model::{Batch, FieldId};

/// About 150 KiB of typical readings once encoded; a column of them fits a core's own cache.
const MAX_ROWS: usize = 1 << 16;
/// Wide readings make shorter segments, so that decoding one takes bounded memory.
const MAX_BYTES: usize = 4 << 20;
/// Whoever wants one device of a segment decodes the names of all.
const MAX_DEVICES: usize = 2048;

/// Whoever reads a segment steps over every column in it. So a device that has this many columns
/// more or fewer than its neighbours, as one does that uses a value as a name, is kept from them.
const MAX_FOREIGN_COLUMNS: usize = 1024;

/// The mean memory of a batch's rows.
pub(crate) fn row_bytes(batch: &Batch) -> usize {
    batch.heap_bytes() / batch.len().max(1)
}

/// How many rows of that size make a full segment.
pub(crate) fn segment_rows(row_bytes: usize) -> usize {
    (MAX_BYTES / row_bytes.max(1)).clamp(1, MAX_ROWS)
}

/// The columns of the piece that is being filled.
#[derive(Default)]
struct Columns(HashSet<FieldId>);

impl Columns {
    /// Adds a device's rows. Returns `false` if they had to begin a new piece.
    fn admit(&mut self, batch: &Batch, rows: &[u32]) -> bool {
        let mut shapes: Vec<u32> = rows.iter().map(|&row| batch.shape[row as usize]).collect();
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

/// Rows in order of device, in pieces that end with a device wherever it is not too large.
pub(crate) struct Pieces {
    rows: Vec<u32>,
    ends: std::vec::IntoIter<usize>,
    /// The last piece that was given, within `rows`.
    last: Range<usize>,
}

impl Pieces {
    /// All rows with one device and time fall in one piece, in the order of `rows`.
    pub fn new(batch: &Batch, rows: &[u32], row_bytes: usize) -> Self {
        let (mut rows, counts) = batch.sort_by_device(rows);
        let most = segment_rows(row_bytes);
        let mut columns = (batch.columns.len() > MAX_FOREIGN_COLUMNS).then(Columns::default);
        let (mut ends, mut start, mut at, mut devices) = (Vec::new(), 0, 0, 0);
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
        Self { rows, ends: ends.into_iter(), last: 0..0 }
    }

    pub fn remaining(&self) -> usize {
        self.ends.len()
    }

    pub fn next_rows(&mut self) -> Option<&[u32]> {
        self.last = self.last.end..self.ends.next()?;
        Some(self.last_rows())
    }

    /// What [`Self::next_rows`] gave last.
    pub fn last_rows(&self) -> &[u32] {
        &self.rows[self.last.clone()]
    }
}

#[cfg(test)]
mod tests {
    use sonde_model::{BatchBuilder, Field, Kind, Path};

    use super::*;

    /// The rows in each piece, for devices that have a reading for each of a range of names.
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
        let mut pieces = Pieces::new(&batch, &Vec::from_iter(0..batch.len() as u32), 1);
        std::iter::from_fn(|| pieces.next_rows().map(<[u32]>::len)).collect()
    }

    #[test]
    fn only_a_device_with_very_many_names_of_its_own_is_kept_apart() {
        assert_eq!(sizes(&[0..1, 0..1, 0..1025, 0..1]), [1028]);
        assert_eq!(sizes(&[0..1, 0..1, 0..1026, 0..1]), [2, 1026, 1]);
        assert_eq!(sizes(&[0..2000, 0..2000]), [4000]);
    }
}
