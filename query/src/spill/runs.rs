//! Sorted runs of records, end to end in a file that has no name, so not even a crash leaves it.
//!
//! A record is its key's length and its value's, each a little-endian `u32`, and then the two.

use std::cmp::Reverse;
use std::collections::BinaryHeap;
use std::collections::binary_heap::PeekMut;
use std::fs::File;
use std::io::{self, BufRead, BufReader, BufWriter, Read, Write};
use std::ops::Range;
use std::os::unix::fs::FileExt;
use std::sync::Arc;

use super::{Record, Sorted, failed};
use crate::error::{Error, Result};
use crate::memory::Budget;

/// The most runs that are read side by side. More than that merge in passes.
const FAN_IN: usize = 64;
const READ_BUFFER: usize = 32 << 10;
const WRITE_BUFFER: usize = 256 << 10;

pub struct Runs {
    budget: Budget,
    /// Made for the first run.
    file: Option<Arc<File>>,
    extents: Vec<Range<u64>>,
}

impl Runs {
    pub fn new(budget: &Budget) -> Self {
        Self { budget: budget.clone(), file: None, extents: Vec::new() }
    }

    pub fn is_empty(&self) -> bool {
        self.extents.is_empty()
    }

    /// Adds a run of records that are in order of key.
    pub fn write<K: AsRef<[u8]>, V: AsRef<[u8]>>(
        &mut self,
        records: impl Iterator<Item = Result<(K, V)>>,
    ) -> Result<()> {
        let unwritable = |why| failure(&self.budget, why);
        let file = match &mut self.file {
            Some(file) => file,
            none => none
                .insert(tempfile::tempfile_in(self.budget.scratch()).map_err(unwritable)?.into()),
        };
        let mut out = BufWriter::with_capacity(WRITE_BUFFER, &**file);
        let mut written = 0;
        for record in records {
            let (key, value) = record?;
            let (key, value) = (key.as_ref(), value.as_ref());
            let lengths = [key, value].map(|bytes| (bytes.len() as u32).to_le_bytes());
            for bytes in [lengths.as_flattened(), key, value] {
                out.write_all(bytes).map_err(unwritable)?;
                written += bytes.len();
            }
        }
        out.flush().map_err(unwritable)?;
        let start = self.extents.last().map_or(0, |last| last.end);
        self.extents.push(start..start + written as u64);
        self.budget.count_spilled(written);
        Ok(())
    }

    /// The records of all runs.
    pub fn merge(self) -> Sorted {
        self.merge_in_passes().unwrap_or_else(failed)
    }

    fn merge_in_passes(mut self) -> Result<Sorted> {
        while self.extents.len() > FAN_IN {
            let mut longer = Self::new(&self.budget);
            for extents in self.extents.chunks(FAN_IN) {
                longer.write(self.read(extents)?)?;
            }
            self = longer;
        }
        self.read(&self.extents)
    }

    fn read(&self, extents: &[Range<u64>]) -> Result<Sorted> {
        let (mut readers, mut heads) = (Vec::new(), BinaryHeap::new());
        for (file, unread) in self.file.iter().cycle().cloned().zip(extents.iter().cloned()) {
            let mut reader = BufReader::with_capacity(READ_BUFFER, Extent { file, unread });
            let first = read_record(&mut reader).map_err(|why| failure(&self.budget, why))?;
            heads.extend(first.map(|record| Reverse((record, readers.len()))));
            readers.push(reader);
        }
        let budget = self.budget.clone();
        Ok(Box::new(std::iter::from_fn(move || {
            let mut least = heads.peek_mut()?;
            Some(match read_record(&mut readers[least.0.1]) {
                Ok(Some(next)) => Ok(std::mem::replace(&mut least.0.0, next)),
                Ok(None) => Ok(PeekMut::pop(least).0.0),
                Err(why) => Err(failure(&budget, why)),
            })
        })))
    }
}

fn failure(budget: &Budget, why: io::Error) -> Error {
    Error::internal(format!(
        "the query could not spill to {}: {why}; free space there, or narrow the query",
        budget.scratch().display()
    ))
}

fn read_record(run: &mut impl BufRead) -> io::Result<Option<Record>> {
    if run.fill_buf()?.is_empty() {
        return Ok(None);
    }
    let mut lengths = [[0; 4]; 2];
    run.read_exact(lengths.as_flattened_mut())?;
    let [mut key, mut value] = lengths.map(|length| vec![0; u32::from_le_bytes(length) as usize]);
    run.read_exact(&mut key)?;
    run.read_exact(&mut value)?;
    Ok(Some((key, value)))
}

/// Reads one run, whatever the file's own position.
struct Extent {
    file: Arc<File>,
    unread: Range<u64>,
}

impl Read for Extent {
    fn read(&mut self, buffer: &mut [u8]) -> io::Result<usize> {
        let count = (self.unread.end - self.unread.start).min(buffer.len() as u64);
        self.file.read_exact_at(&mut buffer[..count as usize], self.unread.start)?;
        self.unread.start += count;
        Ok(count as usize)
    }
}
