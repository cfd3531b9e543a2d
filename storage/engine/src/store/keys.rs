//! Every RocksDB key of a replica: a [`Table`]'s byte, a collection, and the rest in big-endian.

use sonde_model::{CollectionId, Hour, Period};

use crate::error::{Error, Result};

/// The state that the replica's owner flushed last.
pub(crate) const STATE: &[u8] = b"\0state";
/// The least run id that has never been used.
pub(crate) const NEXT_RUN: &[u8] = b"\0next-run";

/// The keys from the first up to, but not including, the second.
pub(crate) type Bounds = (Vec<u8>, Vec<u8>);

#[derive(Clone, Copy, Debug, PartialEq, Eq)]
pub(crate) enum Table {
    Directory = 1,
    /// Runs whose segments are being written, and are in no directory entry yet.
    Staged = 2,
    /// Segments' block indexes, with a summary of each block.
    Index = 3,
    /// Segments' five-minute summaries.
    Buckets = 4,
    /// Segments' raw columns.
    Readings = 5,
    /// Plain documents, by the [`sonde_model::key`] of their `_id`.
    Documents = 6,
    DeviceIndex = 7,
    /// Range tombstones that compaction has yet to apply, by sequence.
    Tombstones = 8,
    /// Expiry watermarks, by sequence. Compaction keeps only the latest.
    Expiries = 9,
    /// The part of the owner's state that is too large to rewrite with every flush.
    StatePages = 10,
    /// The hourly summaries of segments that are wider than an hour.
    Hours = 11,
    /// The daily summaries of segments that are wider than a day.
    Days = 12,
    /// The segments that salvage could not read, under their own keys.
    Damaged = 13,
}

impl Table {
    pub const SEGMENT: [Self; 5] =
        [Self::Index, Self::Buckets, Self::Readings, Self::Hours, Self::Days];

    /// The tables that count as a collection's data.
    pub fn data() -> impl Iterator<Item = Self> {
        let rest =
            [Self::Documents, Self::DeviceIndex, Self::Tombstones, Self::Expiries, Self::Damaged];
        [Self::Directory].into_iter().chain(Self::SEGMENT).chain(rest)
    }

    pub fn bounds(self) -> Bounds {
        (vec![self as u8], vec![self as u8 + 1])
    }

    pub fn collection_bounds(self, collection: CollectionId) -> Bounds {
        (self.key(collection, &[]), self.key(CollectionId(collection.0 + 1), &[]))
    }

    /// The bounds of a collection's runs whose periods begin from hour `first` to hour `last`.
    pub fn hour_bounds(self, collection: CollectionId, (first, last): (Hour, Hour)) -> Bounds {
        let key = |hour, number| RunKey { collection, hour, number }.encode(self);
        (key(first, 0), key(last, u64::MAX))
    }

    pub fn key(self, collection: CollectionId, suffix: &[u8]) -> Vec<u8> {
        // Leaves room for the rest of a segment's key.
        let mut key = Vec::with_capacity(24);
        key.push(self as u8);
        key.extend(collection.0.to_be_bytes());
        key.extend(suffix);
        key
    }
}

/// Names a run, by its period's first hour and a number: its sequence in the directory, and its id
/// in the other tables.
#[derive(Clone, Copy, Debug, PartialEq, Eq)]
pub(crate) struct RunKey {
    pub collection: CollectionId,
    pub hour: Hour,
    pub number: u64,
}

const MALFORMED: Error = Error::Corrupt("a malformed key");

impl RunKey {
    pub fn encode(self, table: Table) -> Vec<u8> {
        let mut key = table.key(self.collection, &self.hour.to_key());
        key.extend(self.number.to_be_bytes());
        key
    }

    pub fn decode(key: &[u8]) -> Result<Self> {
        let (hour, number) = suffix(key).split_first_chunk().ok_or(MALFORMED)?;
        let number = u64::from_be_bytes(*number.first_chunk().ok_or(MALFORMED)?);
        Ok(Self { collection: collection(key)?, hour: Hour::from_key(*hour), number })
    }

    pub fn segment(self, table: Table, ordinal: u32) -> Vec<u8> {
        let mut key = self.encode(table);
        key.extend(ordinal.to_be_bytes());
        key
    }
}

pub(crate) fn collection(key: &[u8]) -> Result<CollectionId> {
    let id = key.get(1..).and_then(<[u8]>::first_chunk).ok_or(MALFORMED)?;
    Ok(CollectionId(u32::from_be_bytes(*id)))
}

/// The inverse of [`Table::key`].
pub(crate) fn suffix(key: &[u8]) -> &[u8] {
    key.get(5..).unwrap_or_default()
}

/// The length of a [`RunKey`], which is all of a directory key in format 2.
pub(crate) const RUN_KEY_LEN: usize = 17;

/// The key of a directory entry. Runs that were split from one keep its sequence, so the key ends
/// in the run's id.
pub(crate) fn directory(run: RunKey, period: Period, sequence: u64) -> Vec<u8> {
    let mut key = RunKey { number: sequence, ..run }.encode(Table::Directory);
    key.push(Period::WIDTHS.iter().take_while(|&&it| it != period.width()).count() as u8);
    key.extend(run.number.to_be_bytes());
    key
}

/// The period of a directory entry. Format 2 has only hours, and names no width.
pub(crate) fn period(directory_key: &[u8]) -> Result<Period> {
    let width = Period::WIDTHS.get(directory_key.get(RUN_KEY_LEN).map_or(0, |&it| it.into()));
    Ok(Period::containing(RunKey::decode(directory_key)?.hour, *width.ok_or(MALFORMED)?))
}
