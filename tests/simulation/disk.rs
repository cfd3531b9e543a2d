//! What a crash leaves of a node's files.
//!
//! This program defines `fsync` and `fdatasync` in place of the C library's, for RocksDB too. They
//! note how long the file is. A power cut keeps that much, and any part of what was appended since.
//! Creating, renaming and deleting a file count as durable at once.

#![expect(unsafe_code, reason = "it replaces functions of the C library")]

use std::collections::BTreeMap;
use std::fs::{self, File, Metadata};
use std::mem::ManuallyDrop;
use std::os::fd::{FromRawFd, RawFd};
use std::os::unix::fs::MetadataExt;
use std::path::{Path, PathBuf};
use std::time::SystemTime;

use parking_lot::Mutex;

const SECTOR_BYTES: usize = 512;

/// The inode, and when the file was created, since inodes are used again.
type FileId = (u64, Option<SystemTime>);

static SYNCED_BYTES: Mutex<BTreeMap<FileId, u64>> = Mutex::new(BTreeMap::new());

fn file_id(file: &Metadata) -> FileId {
    (file.ino(), file.created().ok())
}

#[unsafe(no_mangle)]
#[inline(never)]
unsafe extern "C" fn fsync(descriptor: RawFd) -> i32 {
    // SAFETY: the caller's descriptor is open, and this does not close it.
    let file = ManuallyDrop::new(unsafe { File::from_raw_fd(descriptor) });
    let Ok(file) = file.metadata() else { return -1 };
    SYNCED_BYTES.lock().insert(file_id(&file), file.len());
    0
}

#[unsafe(no_mangle)]
#[inline(never)]
unsafe extern "C" fn fdatasync(descriptor: RawFd) -> i32 {
    // SAFETY: it asks the same of its caller.
    unsafe { fsync(descriptor) }
}

/// Copies a crashed node's folder, with the `kept` share of each file's unsynced bytes. Those stay
/// unsynced, so a later power cut may still take them. If the write `is_torn`, a log has its whole
/// length, and zeros for the sectors that did not reach the disk.
pub fn copy_after_crash(from: &Path, to: &Path, kept: f64, is_torn: bool) {
    fs::create_dir_all(to).unwrap();
    let mut entries = Vec::from_iter(fs::read_dir(from).into_iter().flatten().flatten());
    entries.sort_by_key(fs::DirEntry::file_name);
    for entry in entries {
        let copy = to.join(entry.file_name());
        // RocksDB deletes obsolete files in the background, so one may be gone by now.
        let Ok(file) = entry.metadata() else { continue };
        if file.is_dir() {
            copy_after_crash(&entry.path(), &copy, kept, is_torn);
        } else if entry.file_name() == "origin" {
            // The node must not know that this is a copy, since it stands for the same disk.
        } else if let Ok(mut bytes) = fs::read(entry.path()) {
            let synced = SYNCED_BYTES.lock().get(&file_id(&file)).copied().unwrap_or(0);
            let synced = bytes.len().min(synced as usize);
            let length = synced + ((bytes.len() - synced) as f64 * kept) as usize;
            let sector = length.next_multiple_of(SECTOR_BYTES);
            match bytes
                .get_mut(sector..)
                .filter(|_| is_torn && copy.extension().is_some_and(|it| it == "log"))
            {
                Some(unwritten) => unwritten.fill(0),
                None => bytes.truncate(length),
            }
            fs::write(&copy, bytes).unwrap();
            SYNCED_BYTES.lock().insert(file_id(&copy.metadata().unwrap()), synced as u64);
        }
    }
}

/// The last table file that a stopped member has written, if it has any.
pub fn newest_table(member: &Path) -> Option<PathBuf> {
    let entries =
        |path: &Path| fs::read_dir(path).into_iter().flatten().flatten().map(|it| it.path());
    let files = entries(member).flat_map(|replica| entries(&replica));
    files.filter(|file| file.extension().is_some_and(|it| it == "sst")).max()
}

/// Flips a bit of a table's first block.
pub fn damage(table: &Path) {
    let mut bytes = fs::read(table).unwrap();
    bytes.iter_mut().skip(8).take(1).for_each(|byte| *byte ^= 1);
    fs::write(table, bytes).unwrap();
}
