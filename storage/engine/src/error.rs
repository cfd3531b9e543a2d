//! Why a replica could not be read or written.

use serde::{Deserialize, Serialize};
use sonde_model::{CollectionId, DeviceSet, KeyRange, Point, TimeRange};

pub type Result<T> = std::result::Result<T, Error>;

#[derive(Debug, thiserror::Error)]
pub enum Error {
    #[error("damaged data: {0}")]
    Corrupt(&'static str),
    #[error("some readings are damaged on the disk ({1})")]
    Damaged(Box<Damage>, String),
    #[error("data in format {0} was written by a newer Sonde; upgrade to read it")]
    UnknownFormat(u8),
    #[error("its reader has gone")]
    Cancelled,
    #[error("RocksDB: {0}")]
    RocksDb(#[from] rocksdb::Error),
}

/// The devices and times of a segment that cannot be read.
#[derive(Clone, Debug, PartialEq, Eq, Serialize, Deserialize)]
pub struct Damage {
    pub collection: CollectionId,
    /// The keys of the first device and the last.
    pub devices: [Point; 2],
    pub time: TimeRange,
}

impl Damage {
    pub(crate) fn new(
        collection: CollectionId,
        (first, last): (&[u8], &[u8]),
        time: TimeRange,
    ) -> Self {
        Self { collection, devices: [first, last].map(Point::from_bytes), time }
    }

    pub fn contains(&self, device: &[u8], time: i64) -> bool {
        let [first, last] = self.devices.each_ref().map(Point::as_bytes);
        self.time.contains(time) && (first..=last).contains(&device)
    }

    pub fn device_set(&self) -> DeviceSet {
        let [min, last] = self.devices.clone();
        DeviceSet::new(vec![KeyRange {
            min,
            max: KeyRange::with_prefix(last.as_bytes().into()).max,
        }])
    }

    pub(crate) fn because(self, cause: Error) -> Error {
        match cause {
            Error::UnknownFormat(_) | Error::Damaged(..) => cause,
            _ => Error::Damaged(self.into(), cause.to_string()),
        }
    }
}

impl Error {
    /// Whether the bytes on the disk are at fault, so that another try would fail too.
    pub(crate) fn is_permanent(&self) -> bool {
        let Self::RocksDb(error) = self else { return true };
        let is_unreadable =
            ["Input/output error", "No such file"].map(|it| error.as_ref().contains(it));
        error.kind() == rocksdb::ErrorKind::Corruption || is_unreadable.contains(&true)
    }
}

#[inline(always)]
pub(crate) fn ensure(holds: bool, problem: &'static str) -> Result<()> {
    if holds { Ok(()) } else { Err(Error::Corrupt(problem)) }
}
