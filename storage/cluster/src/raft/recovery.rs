//! Opens the log's RocksDB after a crash, telling a write that never finished from damage.
//!
//! An unfinished write was never acknowledged, so it is dropped. It takes two forms at the end of
//! RocksDB's write-ahead log (WAL):
//!
//! ```text
//! a crash:      [record] [record] [reco            the file ends early
//! a power cut:  [record] [record] [reco00000000]   the file's size reached the disk, its data not
//! ```
//!
//! RocksDB accepts the first and takes the second for damage, so the zeros are cut off, which makes
//! the second into the first. Anything wrong before the tail may hide acknowledged entries and
//! votes, and stops the node.

use std::fs::{self, File};
use std::io::{self, Read};
use std::path::{Path, PathBuf};

use rocksdb::{DB, DBRecoveryMode, ErrorKind, Options};

use crate::error::{Error, Result};

/// A WAL is made of blocks of this size. Each holds whole fragments of records, and then padding.
const BLOCK_BYTES: usize = 32 << 10;
/// A fragment begins with a checksum of four bytes, its length in two, and its type in one.
const HEADER_BYTES: usize = 7;
/// The unit in which a disk writes, or fails to.
const SECTOR_BYTES: u64 = 512;
/// A record may end in a few zeros, as BSON does, but never in this many.
const MANY_ZEROS: u64 = 32;

pub(super) fn open(mut options: Options, folder: &Path) -> Result<DB> {
    options.set_wal_recovery_mode(DBRecoveryMode::TolerateCorruptedTailRecords);
    let wal = Wal::last_with_data(folder).map_err(Error::storage)?;
    if let Some(Wal { path, hole: Some(offset), .. }) = &wal {
        return Err(damaged(folder, format!("{} has zeros at byte {offset}", path.display())));
    }
    let mut opened = DB::open(&options, folder);
    if opened.as_ref().is_err_and(|error| error.kind() == ErrorKind::Corruption)
        && let Some(wal) = wal.filter(Wal::has_unwritten_tail)
    {
        wal.set_length(wal.data_end)?;
        opened = DB::open(&options, folder);
        if opened.is_ok() {
            tracing::warn!("dropped the unacknowledged write that a power cut left in the log");
        } else {
            // Extending the file puts the same zeros back.
            wal.set_length(wal.length)?;
        }
    }
    opened.map_err(|error| match error.kind() {
        ErrorKind::Corruption => damaged(folder, error),
        _ => Error::storage(error),
    })
}

fn damaged(folder: &Path, cause: impl std::fmt::Display) -> Error {
    Error::DataFolder(format!(
        "the log in {} is damaged ({cause}), and may lack what this node has acknowledged; start \
         with an empty --data and --join, or if this is the only node, restore a backup",
        folder.display()
    ))
}

/// Where a WAL file has zeros.
struct Wal {
    path: PathBuf,
    length: u64,
    /// Only zeros follow this offset.
    data_end: u64,
    /// The offset of a header that is all zeros, with data after it. RocksDB would skip the rest of
    /// its block without a word.
    hole: Option<u64>,
}

impl Wal {
    fn last_with_data(folder: &Path) -> io::Result<Option<Self>> {
        let mut numbered = Vec::new();
        for entry in fs::read_dir(folder).into_iter().flatten() {
            let path = entry?.path();
            let stem = path.file_name().and_then(|name| name.to_str()?.strip_suffix(".log"));
            let number = stem.and_then(|stem| stem.parse::<u64>().ok());
            numbered.extend(number.map(|number| (number, path)));
        }
        numbered.sort_unstable();
        for (_, path) in numbered.into_iter().rev() {
            let wal = Self::scan(path)?;
            if wal.data_end > 0 {
                return Ok(Some(wal));
            }
        }
        Ok(None)
    }

    fn scan(path: PathBuf) -> io::Result<Self> {
        let file = File::open(&path)?;
        let mut wal = Self { path, length: 0, data_end: 0, hole: None };
        let mut block = Vec::with_capacity(BLOCK_BYTES);
        while (&file).take(BLOCK_BYTES as u64).read_to_end(&mut block)? > 0 {
            if let Some(last) = block.iter().rposition(|&byte| byte != 0) {
                wal.data_end = wal.length + last as u64 + 1;
            }
            wal.hole = wal.hole.or(zero_header(&block).map(|at| wal.length + at as u64));
            wal.length += block.len() as u64;
            block.clear();
        }
        wal.hole = wal.hole.filter(|&offset| offset < wal.data_end);
        Ok(wal)
    }

    /// Whether the zeros at its end can be data that the disk never got.
    fn has_unwritten_tail(&self) -> bool {
        let fills_last_sector = self.data_end.next_multiple_of(SECTOR_BYTES) < self.length;
        fills_last_sector || self.length - self.data_end >= MANY_ZEROS
    }

    fn set_length(&self, length: u64) -> Result<()> {
        let file = File::options().write(true).open(&self.path);
        let resized = file.and_then(|file| file.set_len(length).and_then(|()| file.sync_all()));
        resized.map_err(Error::storage)
    }
}

/// The offset of the block's first header that is all zeros.
fn zero_header(block: &[u8]) -> Option<usize> {
    let mut at = 0;
    loop {
        let header: &[u8; HEADER_BYTES] = block.get(at..)?.first_chunk()?;
        if *header == [0; HEADER_BYTES] {
            return Some(at);
        }
        at += HEADER_BYTES + usize::from(u16::from_le_bytes([header[4], header[5]]));
    }
}

#[cfg(test)]
mod tests {
    use tempfile::TempDir;

    use super::*;

    /// Within a block, and across several.
    const VALUE_BYTES: [usize; 5] = [100, 3_000, 70_000, 200, 5_000];

    /// A closed database with a record for each of [`VALUE_BYTES`], changed by `damage`, which is
    /// given the WAL's bytes and the offset at which each record ends.
    fn damaged_log(damage: impl FnOnce(&mut Vec<u8>, &[usize])) -> (TempDir, PathBuf) {
        let folder = tempfile::tempdir().unwrap();
        let db = reopen(&folder).unwrap();
        let wal = || Wal::last_with_data(folder.path()).unwrap().unwrap();
        let mut ends = Vec::new();
        for (key, bytes) in VALUE_BYTES.into_iter().enumerate() {
            db.put([key as u8], [vec![7; bytes], vec![0; 3]].concat()).unwrap();
            ends.push(wal().length as usize);
        }
        let path = wal().path;
        drop(db);
        let mut bytes = fs::read(&path).unwrap();
        damage(&mut bytes, &ends);
        fs::write(&path, bytes).unwrap();
        (folder, path)
    }

    fn reopen(folder: &TempDir) -> Result<DB> {
        let mut options = Options::default();
        options.create_if_missing(true);
        open(options, folder.path())
    }

    #[test]
    fn zeros_at_the_end_cost_only_the_records_that_they_reach() {
        for whole in 0..VALUE_BYTES.len() {
            for (kept_bytes, extra_zeros) in [(0, 0), (3, 0), (6, 9), (50, 0), (50, 100_000)] {
                let (folder, _) = damaged_log(|bytes, ends| {
                    let start = whole.checked_sub(1).map_or(0, |last| ends[last]);
                    bytes[start + kept_bytes..].fill(0);
                    bytes.resize(bytes.len() + extra_zeros, 0);
                });
                for _ in ["recovered", "opened again"] {
                    let db = reopen(&folder).unwrap();
                    assert_eq!(db.iterator(rocksdb::IteratorMode::Start).count(), whole);
                }
            }
        }
        let (folder, _) = damaged_log(|bytes, _| bytes[2 * BLOCK_BYTES..].fill(0));
        assert_eq!(reopen(&folder).unwrap().iterator(rocksdb::IteratorMode::Start).count(), 2);
        let (folder, _) = damaged_log(|bytes, _| bytes.extend([0; 4096]));
        assert_eq!(reopen(&folder).unwrap().iterator(rocksdb::IteratorMode::Start).count(), 5);
    }

    #[test]
    fn damage_before_the_tail_is_refused_and_left_as_it_is() {
        type Damage = fn(&mut Vec<u8>, &[usize]);
        let damages: [Damage; 5] = [
            |bytes, _| bytes[4096..8192].fill(0),
            |bytes, ends| bytes[ends[2]..ends[3]].fill(0),
            |bytes, ends| bytes[ends[0] + 50] ^= 1,
            |bytes, ends| bytes[ends[3] + 50] ^= 1,
            |bytes, ends| {
                bytes[ends[0] + 50] ^= 1;
                bytes[ends[3] + 50..].fill(0);
            },
        ];
        for (number, damage) in damages.into_iter().enumerate() {
            let (folder, wal) = damaged_log(damage);
            let before = fs::read(&wal).unwrap();
            assert!(matches!(reopen(&folder), Err(Error::DataFolder(_))), "{number}");
            assert!(fs::read(&wal).unwrap() == before, "{number}");
        }
    }
}
