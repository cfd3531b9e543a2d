//! Decodes a Parquet file's row groups in order, a few rows at a time.

use std::io;

use arrow::array::{Array, RecordBatch};
use arrow::error::ArrowError;
use parquet::arrow::arrow_reader::{ParquetRecordBatchReader, ParquetRecordBatchReaderBuilder};
use parquet::file::metadata::ColumnChunkMetaData;
use sonde_cluster::memory::{charge, charge_value};

use super::footer::Footer;
use super::source::Source;
use super::{checked, damaged};

/// A batch ends at about whichever of these it reaches first.
const BATCH_ROWS: usize = 4096;
const BATCH_BYTES: usize = 4 << 20;
/// What a decoded value or null takes at most, with its levels. Stored, it may take nothing.
const VALUE_BYTES: usize = 20;

pub(super) struct Batches {
    source: Source,
    footer: Footer,
    next_group: usize,
    /// The current row group's reader, and how many rows it has still to give.
    group: Option<(ParquetRecordBatchReader, usize)>,
    batch: Option<RecordBatch>,
    next_row: usize,
    failure: Option<io::Error>,
}

impl Batches {
    pub(super) fn new(source: Source, footer: Footer) -> Self {
        Self { source, footer, next_group: 0, group: None, batch: None, next_row: 0, failure: None }
    }

    /// A batch, and the next row's index in it. After `None`, ask [`Self::finish`] for any error.
    pub(super) fn next_row(&mut self) -> Option<(&RecordBatch, usize)> {
        if self.failure.is_none()
            && self.batch.as_ref().is_none_or(|batch| self.next_row == batch.num_rows())
        {
            (self.batch, self.next_row) = (None, 0);
            match self.next_batch() {
                Ok(batch) => self.batch = batch,
                Err(error) => self.failure = Some(error),
            }
        }
        self.next_row += 1;
        Some((self.batch.as_ref()?, self.next_row - 1))
    }

    /// Whether the rows ended with the file, or at damage.
    pub(super) fn finish(&self) -> io::Result<()> {
        self.failure.as_ref().map_or(Ok(()), |error| Err(io::Error::other(error.to_string())))
    }

    fn next_batch(&mut self) -> io::Result<Option<RecordBatch>> {
        loop {
            if let Some((reader, rows_left)) = &mut self.group {
                match checked(|| reader.next().map(|batch| validated(batch?)).transpose())? {
                    Some(batch) if (1..=*rows_left).contains(&batch.num_rows()) => {
                        *rows_left -= batch.num_rows();
                        return Ok(Some(batch));
                    }
                    None if *rows_left == 0 => self.group = None,
                    _ => return Err(damaged("a row group has more or fewer rows than it states")),
                }
            }
            if self.next_group == self.footer.arrow.metadata().num_row_groups() {
                return Ok(None);
            }
            self.group = self.open_group(self.next_group)?;
            self.next_group += 1;
        }
    }

    /// `None` if the row group is empty.
    fn open_group(&self, index: usize) -> io::Result<Option<(ParquetRecordBatchReader, usize)>> {
        let group = self.footer.arrow.metadata().row_group(index);
        let rows = usize::try_from(group.num_rows()).map_err(|_| damaged("a count is negative"))?;
        if rows == 0 {
            return Ok(None);
        }
        let sum = |of: fn(&ColumnChunkMetaData) -> i64| {
            let each = group.columns().iter().map(|column| of(column).unsigned_abs() as usize);
            each.fold(0, usize::saturating_add)
        };
        let page_bytes = sum(ColumnChunkMetaData::uncompressed_size);
        let value_bytes = sum(ColumnChunkMetaData::num_values).saturating_mul(VALUE_BYTES);
        let row_bytes = page_bytes.saturating_add(value_bytes).div_ceil(rows).max(1);
        charge_value(row_bytes).map_err(io::Error::other)?;
        // A column's page is inflated whole, and some writers make one page of a row group.
        charge(page_bytes.min(u32::MAX as usize) + BATCH_BYTES);
        let (source, metadata) = (self.source.clone(), self.footer.arrow.clone());
        let builder = ParquetRecordBatchReaderBuilder::new_with_metadata(source, metadata)
            .with_row_groups(vec![index])
            .with_batch_size((BATCH_BYTES / row_bytes).clamp(1, BATCH_ROWS));
        Ok(Some((checked(|| builder.build())?, rows)))
    }
}

/// The library trusts a file's offsets and lengths, and a wrong one would panic as a row is read.
fn validated(batch: RecordBatch) -> Result<RecordBatch, ArrowError> {
    batch.columns().iter().try_for_each(|array| array.to_data().validate_full())?;
    Ok(batch)
}
