//! Reads a file, a pipe or a request's body, and cuts it into runs of whole records.
//!
//! `unpack` undoes compression and encoding, so a gzipped UTF-16 file becomes plain UTF-8. [`Text`]
//! buffers that. Asked for 8 MiB, it gives the whole records among the next 8 MiB, and keeps the
//! last, partial one for the next call. A slow pipe gives what it has, so rows never wait long.

pub(super) mod avro;
pub(super) mod parquet;
mod reader;
mod text;
mod unpack;

use std::fs::File;
use std::io::{self, Cursor};
use std::path::{Path, PathBuf};

use bytes::Bytes;

pub(super) use self::reader::Wait;
pub(super) use self::text::{CutError, HEAD_BYTES, MAX_RECORD_BYTES, Text};
pub use self::unpack::may_inflate;
pub(super) use self::unpack::{BytesRead, Reader, check_encoding, counted, unpack};

/// Where an import's bytes come from.
pub(super) enum Location {
    File { path: PathBuf, size: u64 },
    Pipe,
    Bytes(Bytes),
}

impl Location {
    /// The same bytes from their start, unless they can be read only once.
    pub(super) fn reopen(&self) -> io::Result<Option<Reader>> {
        Ok(match self {
            Self::File { path, .. } => Some(Box::new(File::open(path)?)),
            Self::Bytes(bytes) => Some(Box::new(Cursor::new(bytes.clone()))),
            Self::Pipe => None,
        })
    }

    /// The file's name, or else the one that is `given`, without `.csv` or `.csv.gz`.
    pub(super) fn stem(&self, given: Option<&str>) -> Option<String> {
        let path =
            if let Self::File { path, .. } = self { path.as_path() } else { Path::new(given?) };
        let name = path.file_name()?.to_string_lossy();
        Some(Path::new(uncompressed(&name)).file_stem()?.to_string_lossy().into())
    }
}

/// A file's name without `.gz` or `.zst`.
pub(super) fn uncompressed(name: &str) -> &str {
    let is_codec = |end: &str| ["gz", "gzip", "zst", "zstd"].contains(&&*end.to_ascii_lowercase());
    name.rsplit_once('.').filter(|(_, end)| is_codec(end)).map_or(name, |(name, _)| name)
}

pub(super) fn line_ends(text: &[u8]) -> u64 {
    memchr::memchr_iter(b'\n', text).count() as u64
}
