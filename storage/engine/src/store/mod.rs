//! RocksDB, as one replica uses it: an ordered map with atomic writes and snapshots.
//!
//! There is one column family and no write-ahead log. A crash therefore keeps a prefix of the
//! writes, and [`Store::sync`] makes them all durable: after `write(a)`, `sync()`, `write(b)` and
//! `write(c)`, a restart finds `a`, or `a b`, or `a b c`. [`keys`] lays out the keys.

pub(crate) mod keys;
mod scrub;

use std::path::{Path, PathBuf};
use std::sync::OnceLock;

use parking_lot::Mutex;
use rocksdb::checkpoint::Checkpoint;
use rocksdb::{BlockBasedOptions, Cache, DB, DBCompressionType, DBPinnableSlice, DBRawIterator};
use rocksdb::{ErrorKind, LogLevel, Options, ReadOptions, WriteBatch, WriteOptions};

use self::keys::Bounds;
use crate::codec::bytes::{FORMAT, Reader, put_varint};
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
        // `uncache` evicts a deleted file's blocks, which would otherwise fill the cache.
        let by_name = "allow_fallocate=false;uncache_aggressiveness=300";
        let mut options = Options::default().get_options_from_string(by_name)?;
        options.create_if_missing(true);
        options.set_block_based_table_factory(&table);
        options.set_log_level(LogLevel::Warn);
        options.set_keep_log_file_num(1);
        options.set_stats_dump_period_sec(0);
        options.set_max_open_files(256);
        options.set_max_file_opening_threads(1);
        // A simulation cannot replay what RocksDB's own threads decide to do.
        fail::fail_point!("no-background-compaction", |_| {
            options.set_disable_auto_compactions(true);
            Ok(options.clone())
        });
        Ok(options)
    }
}

pub(crate) struct Store {
    db: DB,
    /// A merge holds a segment of each input, and several decoded copies of it. It takes only as
    /// many inputs as have this many bytes of segments open.
    pub merge_bytes: u64,
    next_run_id: Mutex<u64>,
    fault: Fault,
    /// Declared after the database, which must close first.
    discarded: DeleteOnDrop,
}

/// The first error in reading the files. The reader that met it only fails, so the replica's owner
/// polls this.
#[derive(Default)]
struct Fault(OnceLock<String>);

impl Fault {
    fn note<T>(&self, outcome: std::result::Result<T, rocksdb::Error>) -> Result<T> {
        Ok(outcome.inspect_err(|error| drop(self.0.set(error.to_string())))?)
    }
}

/// Deletes a folder, once it has been given one.
#[derive(Default)]
struct DeleteOnDrop(OnceLock<PathBuf>);

impl Drop for DeleteOnDrop {
    fn drop(&mut self) {
        // If this fails, the next start deletes the rest.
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
        // With a table in each file, a damaged block of readings holds no part of the directory.
        let by_table = "sst_partitioner_factory={id=SstPartitionerFixedPrefixFactory;length=1}";
        let db = DB::open(&options.get_options_from_string(by_table)?, path)?;
        Self::new(db, (resources.cache_bytes as u64 / 4).clamp(4 << 20, 32 << 20))
    }

    fn new(db: DB, merge_bytes: u64) -> Result<Self> {
        let stored = db.get(keys::NEXT_RUN)?.map(|value| Reader::tagged(&value)?.varint());
        let next_run_id = Mutex::new(stored.transpose()?.unwrap_or(0));
        Ok(Self {
            db,
            merge_bytes,
            next_run_id,
            fault: Fault::default(),
            discarded: DeleteOnDrop::default(),
        })
    }

    /// Returns a run id that is higher than all others in the replica's life.
    pub fn take_run_id(&self) -> Result<u64> {
        let mut next = self.next_run_id.lock();
        *next += 1;
        let mut value = vec![FORMAT];
        put_varint(&mut value, *next);
        let mut batch = WriteBatch::default();
        batch.put(keys::NEXT_RUN, value);
        self.write(batch).map(|()| *next - 1)
    }

    /// Writes atomically. The write is durable after [`Self::sync`].
    pub fn write(&self, batch: WriteBatch) -> Result<()> {
        let mut options = WriteOptions::default();
        options.disable_wal(true);
        self.note_corruption(self.db.write_opt(batch, &options))
    }

    pub fn sync(&self) -> Result<()> {
        self.note_corruption(self.db.flush())
    }

    /// RocksDB refuses writes once its own compaction has met a damaged block.
    fn note_corruption(&self, outcome: std::result::Result<(), rocksdb::Error>) -> Result<()> {
        match &outcome {
            Err(error) if error.kind() == ErrorKind::Corruption => self.fault.note(outcome),
            _ => Ok(outcome?),
        }
    }

    pub fn delete(&self, keys: impl IntoIterator<Item = Vec<u8>>) -> Result<()> {
        let mut batch = WriteBatch::default();
        keys.into_iter().for_each(|key| batch.delete(key));
        self.write(batch)
    }

    /// Frees the space of what has been deleted, within some bounds or everywhere.
    pub fn reclaim(&self, bounds: Option<Bounds>) -> Result<()> {
        let (from, to) = bounds.unzip();
        self.sync()?;
        let mut options = rocksdb::CompactOptions::default();
        options.set_bottommost_level_compaction(rocksdb::BottommostLevelCompaction::ForceOptimized);
        self.db.compact_range_opt(from, to, &options);
        Ok(())
    }

    /// What the files hold of some ranges of keys, to within a block at each end.
    pub fn disk_bytes(&self, ranges: &[Bounds]) -> u64 {
        let ranges = ranges.iter().map(|(from, before)| rocksdb::Range::new(from, before));
        self.db.get_approximate_sizes(&ranges.collect::<Vec<_>>()).into_iter().sum()
    }

    pub fn view(&self) -> View<'_> {
        View { snapshot: self.db.snapshot(), fault: &self.fault, fills_cache: true }
    }

    pub fn fault(&self) -> Option<&str> {
        self.fault.0.get().map(String::as_str)
    }

    pub fn note_fault(&self, fault: String) {
        self.fault.0.get_or_init(|| fault);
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

    /// Iterates over anything but segments. It fills the cache even in an uncached view.
    pub fn range(&self, bounds: Bounds) -> RangeIterator<'_> {
        self.iterator(bounds, true)
    }

    pub fn segments(&self, bounds: Bounds) -> RangeIterator<'_> {
        self.iterator(bounds, self.fills_cache)
    }

    fn iterator(&self, (from, before): Bounds, fills_cache: bool) -> RangeIterator<'_> {
        let mut options = ReadOptions::default();
        options.fill_cache(fills_cache);
        options.set_iterate_upper_bound(before);
        let mut iterator = self.snapshot.raw_iterator_opt(options);
        iterator.seek(from);
        RangeIterator(iterator, self.fault)
    }
}

pub(crate) struct RangeIterator<'a>(DBRawIterator<'a>, &'a Fault);

impl RangeIterator<'_> {
    /// The current key and value, or `None` at the end.
    pub fn peek(&self) -> Result<Option<(&[u8], &[u8])>> {
        self.1.note(self.0.status())?;
        Ok(self.0.item())
    }

    pub fn advance(&mut self) {
        self.0.next();
    }

    /// Moves on to the first key that is not less than `key`, unless it is there already.
    pub fn skip_to(&mut self, key: &[u8]) {
        if self.0.key().is_some_and(|current| current < key) {
            self.0.seek(key);
        }
    }

    /// The value of a key that lies ahead. It is quickest if that is the next one.
    pub fn seek_exact(&mut self, key: &[u8]) -> Result<Option<&[u8]>> {
        if self.0.key().is_some_and(|current| current < key) {
            self.advance();
        }
        if self.0.key() != Some(key) {
            self.0.seek(key);
        }
        Ok(self.peek()?.filter(|entry| entry.0 == key).map(|entry| entry.1))
    }

    pub fn map_keys<T>(self, map: impl Fn(&[u8]) -> Result<T>) -> Result<Vec<T>> {
        self.map_all(|key, _| map(key))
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
