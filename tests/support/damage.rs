//! Damages a replica's files, as a failing disk would.

use std::fs::{self, File};
use std::os::unix::fs::FileExt;
use std::path::{Path, PathBuf};

/// Every file below a folder.
pub fn files(folder: &Path) -> Vec<PathBuf> {
    let entries = fs::read_dir(folder).into_iter().flatten().flatten().map(|entry| entry.path());
    entries.flat_map(|path| if path.is_dir() { files(&path) } else { vec![path] }).collect()
}

pub fn largest_file(folder: &Path, ending: &str) -> Option<PathBuf> {
    let all = files(folder).into_iter().filter(|file| file.to_string_lossy().ends_with(ending));
    all.max_by_key(|file| file.metadata().map_or(0, |it| it.len()))
}

/// Flips a bit a third of the way into a file, in place.
pub fn flip(file: &Path) {
    flip_at(file, 1.0 / 3.0);
}

pub fn flip_at(file: &Path, share: f64) {
    let file = File::options().read(true).write(true).open(file).unwrap();
    let (at, mut byte) = ((file.metadata().unwrap().len() as f64 * share) as u64, [0]);
    file.read_exact_at(&mut byte, at).unwrap();
    file.write_all_at(&[byte[0] ^ 1], at).unwrap();
}
