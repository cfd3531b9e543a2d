//! How RocksDB is set up and read.

use std::path::{Path, PathBuf};
use std::sync::OnceLock;

use rocksdb::checkpoint::Checkpoint;
use rocksdb::{BlockBasedOptions, Cache, DB, DBCompressionType, DBPinnableSlice, DBRawIterator};
use rocksdb::{LogLevel, Options, ReadOptions, WriteBatch, WriteOptions};

use crate::error::Result;

/// What all the replicas of a node share.
#[derive(Clone)]
pub struct Resources {
    cache: Cache,
    cache_bytes: usize,
}

impl Resources {
    pub fn new(cache_bytes: usize) -> Self {
        Self { cache: Cache::new_lru_cache(cache_bytes), cache_bytes }
    }

    /// Options that keep a database's own files small and its memory within the shared cache.
    pub fn options(&self) -> Result<Options> {
        let mut table = BlockBasedOptions::default();
        table.set_block_cache(&self.cache);
        table.set_cache_index_and_filter_blocks(true);
        // Large enough for the field names of many small segments to compress together.
        table.set_block_size(32 << 10);
        // The second drops a deleted file's blocks, which would otherwise fill the cache.
        let by_name = "allow_fallocate=false;uncache_aggressiveness=300";
        let mut options = Options::default().get_options_from_string(by_name)?;
        options.create_if_missing(true);
        options.set_block_based_table_factory(&table);
        options.set_log_level(LogLevel::Warn);
        options.set_keep_log_file_num(1);
        options.set_stats_dump_period_sec(0);
        options.set_max_open_files(256);
        options.set_max_file_opening_threads(1);
        Ok(options)
    }
}

pub(crate) struct Store {
    db: DB,
    /// A merge holds a segment of each input, and several decoded copies of it. It takes only as
    /// many inputs as have this many bytes of segments open.
    pub merge_bytes: u64,
    fault: Fault,
    /// After the database, which must close first.
    discarded: Discarded,
}

/// The first read that failed. Whoever met it only fails, so the owner learns of it here.
#[derive(Default)]
struct Fault(OnceLock<String>);

impl Fault {
    fn note<T>(&self, outcome: std::result::Result<T, rocksdb::Error>) -> Result<T> {
        Ok(outcome.inspect_err(|error| drop(self.0.set(error.to_string())))?)
    }
}

/// A folder to delete.
#[derive(Default)]
struct Discarded(OnceLock<PathBuf>);

impl Drop for Discarded {
    fn drop(&mut self) {
        // What this leaves, the next start deletes.
        self.0.get().and_then(|path| std::fs::remove_dir_all(path).ok());
    }
}

impl Store {
    pub fn open(path: &Path, resources: &Resources) -> Result<Self> {
        let mut options = resources.options()?;
        options.set_compression_type(DBCompressionType::Zstd);
        options.set_compression_options(-14, 1, 0, 0);
        // The head is the real write buffer. This one only carries segments to their file.
        options.set_write_buffer_size((resources.cache_bytes / 8).clamp(1 << 20, 8 << 20));
        // A compaction needs free room for a copy of what it reads.
        options.set_max_compaction_bytes(256 << 20);
        // Every flush spans all key spaces, so the level that it merges into is kept small. Below
        // that, a file holds neighbouring segments, and mostly sinks without being rewritten.
        options.set_max_bytes_for_level_base(16 << 20);
        options.set_target_file_size_base(8 << 20);
        let db = DB::open(&options, path)?;
        let merge_bytes = (resources.cache_bytes as u64 / 4).clamp(4 << 20, 32 << 20);
        Ok(Self { db, merge_bytes, fault: Fault::default(), discarded: Discarded::default() })
    }

    /// Atomic, and durable after [`Self::sync`]. With one column family, a crash keeps a prefix of
    /// the writes, so RocksDB needs no log either.
    pub fn write(&self, batch: WriteBatch) -> Result<()> {
        let mut options = WriteOptions::default();
        options.disable_wal(true);
        Ok(self.db.write_opt(batch, &options)?)
    }

    pub fn sync(&self) -> Result<()> {
        Ok(self.db.flush()?)
    }

    /// Gives back the space of everything deleted.
    pub fn reclaim(&self) -> Result<()> {
        self.compact(None, None)
    }

    /// The same for a range of keys.
    pub fn reclaim_range(&self, (from, before): (Vec<u8>, Vec<u8>)) -> Result<()> {
        self.compact(Some(&from), Some(&before))
    }

    fn compact(&self, from: Option<&[u8]>, to: Option<&[u8]>) -> Result<()> {
        self.sync()?;
        let mut options = rocksdb::CompactOptions::default();
        options.set_bottommost_level_compaction(rocksdb::BottommostLevelCompaction::ForceOptimized);
        self.db.compact_range_opt(from, to, &options);
        Ok(())
    }

    /// What the files hold of some ranges of keys, to within a block at each end.
    pub fn disk_bytes(&self, ranges: &[(Vec<u8>, Vec<u8>)]) -> u64 {
        let ranges = ranges.iter().map(|(from, before)| rocksdb::Range::new(from, before));
        self.db.get_approximate_sizes(&ranges.collect::<Vec<_>>()).into_iter().sum()
    }

    pub fn view(&self) -> View<'_> {
        View { snapshot: self.db.snapshot(), fault: &self.fault, fills_cache: true }
    }

    pub fn fault(&self) -> Option<&str> {
        self.fault.0.get().map(String::as_str)
    }

    pub fn checkpoint(&self, path: &Path) -> Result<()> {
        Ok(Checkpoint::new(&self.db)?.create_checkpoint(path)?)
    }

    pub fn verify(&self) -> Result<()> {
        let mut options = ReadOptions::default();
        options.fill_cache(false);
        let mut cursor = self.db.raw_iterator_opt(options);
        cursor.seek_to_first();
        while cursor.valid() {
            cursor.next();
        }
        self.fault.note(cursor.status())
    }

    pub fn discard(&self) {
        self.discarded.0.get_or_init(|| self.db.path().to_owned());
    }
}

/// RocksDB at one instant.
pub(crate) struct View<'a> {
    snapshot: rocksdb::Snapshot<'a>,
    fault: &'a Fault,
    fills_cache: bool,
}

impl View<'_> {
    /// For reading segments once, which must not push out of the cache what queries use.
    pub fn uncached(self) -> Self {
        Self { fills_cache: false, ..self }
    }

    pub fn get(&self, key: &[u8]) -> Result<Option<DBPinnableSlice<'_>>> {
        let mut options = ReadOptions::default();
        options.fill_cache(self.fills_cache);
        self.fault.note(self.snapshot.get_pinned_opt(key, options))
    }

    /// For anything but segments. It fills the cache even in an uncached view.
    pub fn range(&self, bounds: (Vec<u8>, Vec<u8>)) -> Entries<'_> {
        self.entries(bounds, true)
    }

    /// For the segments themselves.
    pub fn segments(&self, bounds: (Vec<u8>, Vec<u8>)) -> Entries<'_> {
        self.entries(bounds, self.fills_cache)
    }

    fn entries(&self, (from, before): (Vec<u8>, Vec<u8>), fills_cache: bool) -> Entries<'_> {
        let mut options = ReadOptions::default();
        options.fill_cache(fills_cache);
        options.set_iterate_upper_bound(before);
        let mut iterator = self.snapshot.raw_iterator_opt(options);
        iterator.seek(from);
        Entries(iterator, self.fault)
    }
}

/// A cursor over a range of keys.
pub(crate) struct Entries<'a>(DBRawIterator<'a>, &'a Fault);

impl Entries<'_> {
    /// The current key and value, or `None` at the end.
    pub fn peek(&self) -> Result<Option<(&[u8], &[u8])>> {
        self.1.note(self.0.status())?;
        Ok(self.0.item())
    }

    pub fn advance(&mut self) {
        self.0.next();
    }

    /// The value of a key that lies ahead. It is quickest if that is the next one.
    pub fn reach(&mut self, key: &[u8]) -> Result<Option<&[u8]>> {
        if self.0.key().is_some_and(|current| current < key) {
            self.advance();
        }
        if self.0.key() != Some(key) {
            self.0.seek(key);
        }
        Ok(self.peek()?.filter(|entry| entry.0 == key).map(|entry| entry.1))
    }

    pub fn map_all<T>(mut self, map: impl Fn(&[u8], &[u8]) -> Result<T>) -> Result<Vec<T>> {
        let mut all = Vec::new();
        while let Some((key, value)) = self.peek()? {
            all.push(map(key, value)?);
            self.advance();
        }
        Ok(all)
    }
}
