//! Takes away the access that group and others have to data folders and backups.

use std::fs::{self, Metadata, Permissions};
use std::io;
use std::os::unix::fs::{MetadataExt, PermissionsExt};
use std::path::{Path, PathBuf};

const GROUP_AND_OTHERS: u32 = 0o077;
/// Marks a folder that all users share, such as `/tmp`.
const STICKY: u32 = 0o1000;
/// The root of an ext4 volume has it, and it is root's.
const IGNORED: &str = "lost+found";

/// What a folder holds, but for the file system's own.
pub(crate) fn entries(folder: &Path) -> io::Result<Vec<PathBuf>> {
    let all = fs::read_dir(folder)?.map(|entry| Ok(entry?.path()));
    all.filter(|path| !path.as_ref().is_ok_and(|path: &PathBuf| path.ends_with(IGNORED))).collect()
}

/// A file, or a folder and all in it. `path` may be a link, and links within it are not followed.
pub(crate) fn restrict_tree(path: &Path) -> io::Result<()> {
    let metadata = path.metadata()?;
    restrict(path, &metadata)?;
    if !metadata.is_dir() {
        return Ok(());
    }
    entries(path)?.iter().filter(|it| !it.is_symlink()).try_for_each(|it| restrict_tree(it))
}

/// The folder that a user named, whose contents are restricted already. It stays as it is if it is
/// shared or belongs to another user, as a mounted volume may.
pub(crate) fn restrict_root(folder: &Path) -> io::Result<()> {
    let metadata = folder.metadata()?;
    if metadata.mode() & STICKY != 0 {
        return Ok(());
    }
    match restrict(folder, &metadata) {
        Err(error) if error.kind() == io::ErrorKind::PermissionDenied => Ok(()),
        outcome => outcome,
    }
}

fn restrict(path: &Path, metadata: &Metadata) -> io::Result<()> {
    if metadata.mode() & GROUP_AND_OTHERS == 0 {
        return Ok(());
    }
    fs::set_permissions(path, Permissions::from_mode(metadata.mode() & !GROUP_AND_OTHERS))
}
