//! Every RocksDB key of a replica. Each is a space, a collection, and the rest in big-endian.

use sonde_model::{CollectionId, Hour};

use crate::error::{Error, Result};

/// The state that the replica's owner flushed last.
pub(crate) const STATE: &[u8] = b"\0state";
/// The least run id that has never been used.
pub(crate) const NEXT_RUN: &[u8] = b"\0next-run";

#[derive(Clone, Copy, Debug, PartialEq, Eq)]
pub(crate) enum Space {
    Directory = 1,
    /// Runs whose segments are being written, and are in no directory entry yet.
    Staged = 2,
    /// Segments' block indexes and hourly summaries.
    Index = 3,
    /// Segments' five-minute summaries.
    Buckets = 4,
    /// Segments' raw columns.
    Readings = 5,
    /// By the [`sonde_model::key`] of their `_id`.
    Documents = 6,
    /// Pages of devices.
    Roster = 7,
    /// Regions that are hidden until they have been deleted, by age.
    Erasures = 8,
    /// Watermarks that compaction has yet to apply, by age.
    Expiries = 9,
}

impl Space {
    pub const SEGMENT: [Self; 3] = [Self::Index, Self::Buckets, Self::Readings];
    pub const DATA: [Self; 8] = [
        Self::Directory,
        Self::Index,
        Self::Buckets,
        Self::Readings,
        Self::Documents,
        Self::Roster,
        Self::Erasures,
        Self::Expiries,
    ];

    /// The bounds of all its keys.
    pub fn bounds(self) -> (Vec<u8>, Vec<u8>) {
        (vec![self as u8], vec![self as u8 + 1])
    }

    /// The bounds of a collection's keys.
    pub fn collection_bounds(self, collection: CollectionId) -> (Vec<u8>, Vec<u8>) {
        (self.prefix(collection), self.prefix(CollectionId(collection.0 + 1)))
    }

    /// The bounds of a collection's runs from hour `first` to hour `last`.
    pub fn hour_bounds(
        self,
        collection: CollectionId,
        first: Hour,
        last: Hour,
    ) -> (Vec<u8>, Vec<u8>) {
        let key = |hour, number| RunKey { collection, hour, number }.encode(self);
        (key(first, 0), key(last, u64::MAX))
    }

    pub fn key(self, collection: CollectionId, suffix: &[u8]) -> Vec<u8> {
        let mut key = self.prefix(collection);
        key.extend(suffix);
        key
    }

    fn prefix(self, collection: CollectionId) -> Vec<u8> {
        let mut key = Vec::with_capacity(24);
        key.push(self as u8);
        key.extend(collection.0.to_be_bytes());
        key
    }
}

/// Names a run: by its id in the segment spaces, and by its age in the directory.
#[derive(Clone, Copy, Debug, PartialEq, Eq)]
pub(crate) struct RunKey {
    pub collection: CollectionId,
    pub hour: Hour,
    pub number: u64,
}

impl RunKey {
    pub fn encode(self, space: Space) -> Vec<u8> {
        let mut key = space.prefix(self.collection);
        key.extend(self.hour.to_key());
        key.extend(self.number.to_be_bytes());
        key
    }

    pub fn decode(key: &[u8]) -> Result<Self> {
        let parse = || {
            let (collection, rest) = key.get(1..)?.split_first_chunk()?;
            let (hour, number) = rest.split_first_chunk()?;
            Some(Self {
                collection: CollectionId(u32::from_be_bytes(*collection)),
                hour: Hour::from_key(*hour),
                number: u64::from_be_bytes(number.try_into().ok()?),
            })
        };
        parse().ok_or(Error::Corrupt("a malformed key"))
    }

    pub fn segment(self, space: Space, ordinal: u32) -> Vec<u8> {
        let mut key = self.encode(space);
        key.extend(ordinal.to_be_bytes());
        key
    }
}

/// The bounds of a collection's directory entries from hour `first` to hour `last`.
pub(crate) fn hours(collection: CollectionId, first: Hour, last: Hour) -> (Vec<u8>, Vec<u8>) {
    Space::Directory.hour_bounds(collection, first, last)
}

pub(crate) fn collection(key: &[u8]) -> Result<CollectionId> {
    let id = key.get(1..).and_then(<[u8]>::first_chunk).ok_or(Error::Corrupt("a malformed key"))?;
    Ok(CollectionId(u32::from_be_bytes(*id)))
}

/// The inverse of [`Space::key`].
pub(crate) fn suffix(key: &[u8]) -> &[u8] {
    key.get(5..).unwrap_or_default()
}
