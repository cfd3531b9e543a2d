//! A Parquet file's bytes, of which any range can be read.

use std::fs::{self, File};
use std::io::{self, Read};
use std::os::unix::fs::OpenOptionsExt;
use std::sync::Arc;

use bytes::Bytes;
use parquet::errors::{ParquetError, Result};
use parquet::file::reader::{ChunkReader, Length};
use sonde_cluster::memory::charge_value;

use crate::import::input::unpack::Unpacked;
use crate::import::input::{Location, Reader};

/// A compressed request is inflated in steps of this size, each reserved for first.
const INFLATE_STEP_BYTES: usize = 1 << 20;

#[derive(Clone)]
pub(super) enum Source {
    File { file: Arc<File>, size: u64 },
    Memory(Bytes),
}

impl Source {
    pub(super) fn open(location: &Location, unpacked: Unpacked) -> io::Result<Self> {
        let file = match (location, unpacked.is_verbatim) {
            (Location::Bytes(bytes), true) => return Ok(Self::Memory(bytes.clone())),
            (Location::Bytes(_), false) => return inflate(unpacked.reader).map(Self::Memory),
            (Location::File { path, .. }, true) => File::open(path)?,
            _ => temporary_copy(unpacked.reader)?,
        };
        Ok(Self::File { size: file.metadata()?.len(), file: file.into() })
    }
}

fn inflate(mut reader: Reader) -> io::Result<Bytes> {
    let mut bytes = Vec::new();
    loop {
        charge_value(bytes.len() + INFLATE_STEP_BYTES).map_err(io::Error::other)?;
        if reader.by_ref().take(INFLATE_STEP_BYTES as u64).read_to_end(&mut bytes)? == 0 {
            return Ok(bytes.into());
        }
    }
}

/// The copy has no name, so it is gone however the process ends.
fn temporary_copy(mut reader: Reader) -> io::Result<File> {
    let folder = std::env::temp_dir();
    let no_room = |error: io::Error| match error.raw_os_error() {
        None => error,
        Some(_) => io::Error::other(format!(
            "its Parquet cannot be copied to {} ({error}); import it as an uncompressed file, or \
             set TMPDIR to another folder",
            folder.display()
        )),
    };
    let path = folder.join(format!("sonde-{:016x}", sonde_cluster::clock::random::<u64>()));
    let created = File::options().read(true).write(true).create_new(true).mode(0o600).open(&path);
    let mut file = created.map_err(no_room)?;
    fs::remove_file(path).map_err(no_room)?;
    io::copy(&mut reader, &mut file).map_err(no_room)?;
    Ok(file)
}

impl Length for Source {
    fn len(&self) -> u64 {
        match self {
            Self::File { size, .. } => *size,
            Self::Memory(bytes) => bytes.len() as u64,
        }
    }
}

impl ChunkReader for Source {
    type T = Reader;

    fn get_read(&self, start: u64) -> Result<Reader> {
        Ok(match self {
            Self::File { file, .. } => Box::new(file.get_read(start)?),
            Self::Memory(bytes) => Box::new(bytes.get_read(start)?),
        })
    }

    fn get_bytes(&self, start: u64, length: usize) -> Result<Bytes> {
        // The library would allocate whatever length a damaged file states.
        if start.saturating_add(length as u64) > self.len() {
            return Err(ParquetError::EOF("a page ends after the file does".into()));
        }
        match self {
            Self::File { file, .. } => file.get_bytes(start, length),
            Self::Memory(bytes) => bytes.get_bytes(start, length),
        }
    }
}
