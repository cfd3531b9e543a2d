//! Why a replica could not be read or written.

pub type Result<T> = std::result::Result<T, Error>;

#[derive(Debug, thiserror::Error)]
pub enum Error {
    #[error("damaged data: {0}")]
    Corrupt(&'static str),
    #[error("data in format {0} was written by a newer Sonde; upgrade to read it")]
    UnknownFormat(u8),
    #[error("RocksDB: {0}")]
    RocksDb(#[from] rocksdb::Error),
}

#[inline(always)]
pub(crate) fn ensure(holds: bool, problem: &'static str) -> Result<()> {
    if holds { Ok(()) } else { Err(Error::Corrupt(problem)) }
}
