//! Reads a replica's files themselves. The block cache would hide damage to what it holds.

use std::path::Path;

use rocksdb::{BlockBasedOptions, DB, Options};

use super::Store;
use crate::error::Result;

fn open_uncached(path: &Path) -> std::result::Result<DB, rocksdb::Error> {
    let mut table = BlockBasedOptions::default();
    table.disable_cache();
    let mut options = Options::default();
    options.set_block_based_table_factory(&table);
    // A file is opened, and may fail, only when it is read.
    options.set_paranoid_checks(false);
    options.set_skip_stats_update_on_db_open(true);
    options.set_max_open_files(64);
    options.set_max_file_opening_threads(1);
    DB::open_for_read_only(&options, path, false)
}

impl Store {
    /// Opens a folder that may be damaged, and changes nothing in it.
    pub fn open_read_only(path: &Path) -> Result<Self> {
        Self::new(open_uncached(path)?, 0)
    }

    /// Checks the blocks of about so many bytes of values, from a key on. Returns the key to go on
    /// from, or `None` at the end.
    pub fn scrub(&self, from: &[u8], bytes: usize) -> Result<Option<Vec<u8>>> {
        let read = || {
            let db = open_uncached(self.db.path())?;
            let (mut cursor, mut left) = (db.raw_iterator(), bytes);
            cursor.seek(from);
            while let Some((key, value)) = cursor.item().filter(|_| left > 0) {
                left = left.saturating_sub(key.len() + value.len());
                cursor.next();
            }
            cursor.status().map(|()| cursor.key().map(Vec::from))
        };
        self.db.disable_file_deletions()?;
        // The first try may have met a manifest that RocksDB was just writing.
        let next = read().or_else(|_| read());
        self.db.enable_file_deletions()?;
        self.fault.note(next)
    }
}
