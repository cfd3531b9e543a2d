//! How much of a node's disk is free.
//!
//! RocksDB does not go on after it has met the end of a disk, so writes stop earlier, at a reserve.
//! That is left for what frees room or adds no data: flushes, the catalog, drops and compactions.

use crate::clock::Instant;
use std::path::{Path, PathBuf};
use std::time::Duration;

use parking_lot::Mutex;
use serde::{Deserialize, Serialize};

use crate::error::{Error, Result};

/// Little can be written in this time.
const MEASURE_EVERY: Duration = Duration::from_millis(20);
/// For a compaction's output. The heads and the log's buffers take under half of the memory more.
const COMPACTION_BYTES: u64 = 256 << 20;
/// Writes resume this far above the reserve at most, so that they do not stop again at once.
const MAX_MARGIN: u64 = 64 << 20;
/// With less than this, which takes another program, the node writes nothing that it can put off.
const LAST_BYTES: u64 = 1 << 20;

/// Why a node takes no more data.
#[derive(Clone, Copy, Debug, Serialize, Deserialize)]
pub(crate) struct Shortage {
    free: u64,
    needed: u64,
}

impl Shortage {
    /// Whether half of the reserve has gone too.
    pub fn is_severe(self) -> bool {
        self.free < self.needed / 2
    }

    /// `whose` ends the phrase "the disk of".
    pub fn explain(self, whose: &str) -> String {
        let [free, needed] =
            [self.free, self.needed].map(|bytes| bytes as f64 / f64::from(1 << 20));
        format!(
            "the disk of {whose} is full, so it takes no writes: {free:.1} MiB is free, and it \
             resumes at {needed:.1} MiB. Shards go on if most of their replicas have room. Make room there, drop a collection, shorten its \
             retention, or lower --disk-reserve"
        )
    }
}

pub(crate) struct DiskSpace {
    folder: PathBuf,
    size: u64,
    reserve: u64,
    last: Mutex<Option<(Instant, Option<Shortage>)>>,
}

impl DiskSpace {
    pub fn new(folder: &Path, reserve: Option<u64>, memory: u64) -> Self {
        let size = measure(folder).map_or(u64::MAX, |(size, _)| size);
        // With half of a disk free, all the data can be rewritten.
        let reserve = reserve.unwrap_or((COMPACTION_BYTES + memory / 2).min(size / 2));
        // Pings carry it as BSON, which has no unsigned numbers.
        let reserve = reserve.clamp(LAST_BYTES, 1 << 62);
        Self { folder: folder.to_owned(), size, reserve, last: Mutex::default() }
    }

    /// The most log to leave unflushed. Flushing it and compacting it each take as much again,
    /// which the reserve of a small disk must hold.
    pub fn max_unflushed_bytes(&self) -> u64 {
        self.size / 16
    }

    pub fn shortage(&self) -> Option<Shortage> {
        let mut last = self.last.lock();
        let before = match *last {
            Some((at, shortage)) if at.elapsed() < MEASURE_EVERY => return shortage,
            last => last.and_then(|(_, shortage)| shortage),
        };
        let needed = self.reserve + (self.reserve / 8).min(MAX_MARGIN);
        let least = if before.is_some() { needed } else { self.reserve };
        let free = measure(&self.folder).map(|(_, free)| free);
        let shortage = free.filter(|&free| free < least).map(|free| Shortage { free, needed });
        match (before, shortage) {
            (None, Some(shortage)) => tracing::warn!("{}", shortage.explain("this node")),
            (Some(_), None) => tracing::info!("the disk has room again, and writes resume"),
            _ => {}
        }
        *last = Some((Instant::now(), shortage));
        shortage
    }

    /// Fails if even the reserve has gone. `whose` is as for [`Shortage::explain`].
    pub fn check_unexhausted(&self, whose: &str) -> Result<()> {
        match self.shortage().filter(|shortage| shortage.free < LAST_BYTES) {
            None => Ok(()),
            Some(_) => Err(Error::DiskFull(format!(
                "the disk of {whose} is full, its reserve too, so nothing can be changed; delete \
                 other files there, or enlarge it"
            ))),
        }
    }
}

/// The size of a folder's disk and the bytes free, if its file system says.
fn measure(folder: &Path) -> Option<(u64, u64)> {
    // Tests give the folder a small disk of its own.
    fail::fail_point!("disk-size", |size: Option<String>| {
        let (size, mut used, mut paths) = (size?.parse::<u64>().ok()?, 0, vec![folder.to_owned()]);
        while let Some(path) = paths.pop() {
            paths.extend(path.read_dir().into_iter().flatten().flatten().map(|it| it.path()));
            used += path.metadata().map_or(0, |file| file.len());
        }
        Some((size, size.saturating_sub(used)))
    });
    let disk = rustix::fs::statvfs(folder).ok().filter(|disk| disk.f_blocks > 0)?;
    Some((disk.f_blocks.saturating_mul(disk.f_frsize), disk.f_bavail.saturating_mul(disk.f_frsize)))
}
