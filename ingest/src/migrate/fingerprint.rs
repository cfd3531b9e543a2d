//! Digests by which a later run tells what has changed at the source.
//!
//! A slice's *fingerprint* is the sum of its documents' checksums, and says whether to copy it again.
//! A collection that keeps conflicting readings would then count an updated document twice. So the
//! ledger of such a one also has a [`Record`] for each document, written before its readings are.
//!
//! ```text
//! first copy   a bucket has [a, b]         record: items ..2 are a + b
//! next copy    it has [a, B, c]            items 0..2 differ, and are left out
//!                                          record: items ..3 are c
//! ```

use std::ops::Range;

pub(super) const RECORD_BYTES: usize = 16;

/// Covers a document's items from the `end` of its previous record. One that is not unwound is its
/// own only item.
#[derive(PartialEq, Eq, PartialOrd, Ord)]
struct Record {
    id: u64,
    end: u32,
    checksum: u32,
}

impl Record {
    fn to_bytes(&self) -> [u8; RECORD_BYTES] {
        let rest = u64::from(self.end) << 32 | u64::from(self.checksum);
        (u128::from(self.id) << 64 | u128::from(rest)).to_be_bytes()
    }

    fn from_bytes(bytes: &[u8; RECORD_BYTES]) -> Self {
        let bits = u128::from_be_bytes(*bytes);
        Self { id: (bits >> 64) as u64, end: (bits >> 32) as u32, checksum: bits as u32 }
    }
}

/// The records that earlier copies of a slice have left, in order.
pub(super) struct Records(Vec<Record>);

impl Records {
    pub fn parse<'a>(pages: impl Iterator<Item = &'a Vec<u8>>) -> Self {
        let all = pages.flat_map(|page| page.as_chunks().0);
        let mut records = Vec::from_iter(all.map(Record::from_bytes));
        records.sort_unstable();
        Self(records)
    }

    /// The places of a document's items that were copied with other values. `items` are their
    /// checksums. Appends to `added` a record of those that were never copied.
    pub fn outdated(&self, id: u64, items: &[u64], added: &mut Vec<u8>) -> Vec<Range<usize>> {
        let checksum = |items: &[u64]| sum(items.iter().copied()) as u32;
        let first = self.0.partition_point(|record| record.id < id);
        let (mut start, mut outdated) = (0, Vec::new());
        for record in self.0[first..].iter().take_while(|record| record.id == id) {
            let places = start..record.end as usize;
            start = places.end;
            if items.get(places.clone()).map(checksum) != Some(record.checksum) {
                outdated.push(places);
            }
        }
        if start < items.len() {
            let record =
                Record { id, end: items.len() as u32, checksum: checksum(&items[start..]) };
            added.extend(record.to_bytes());
        }
        outdated
    }
}

pub(super) fn sum(checksums: impl Iterator<Item = u64>) -> u64 {
    checksums.fold(0, u64::wrapping_add)
}

/// FNV-1a, which is the same in every version and on every machine.
pub(super) fn fnv(bytes: &[u8]) -> u64 {
    let step = |hash: u64, &byte: &u8| (hash ^ u64::from(byte)).wrapping_mul(0x100_0000_01b3);
    bytes.iter().fold(0xcbf2_9ce4_8422_2325, step)
}

/// A CRC is linear, so in a sum one document's change could cancel another's. SplitMix64's last
/// step removes that.
pub(super) fn checksum(bytes: &[u8]) -> u64 {
    let mut hash = u64::from(crc32fast::hash(bytes));
    hash = (hash ^ (hash >> 30)).wrapping_mul(0xbf58_476d_1ce4_e5b9);
    hash = (hash ^ (hash >> 27)).wrapping_mul(0x94d0_49bb_1331_11eb);
    hash ^ (hash >> 31)
}

pub(super) fn fingerprint(documents: &[&bson::RawDocument]) -> u64 {
    sum(documents.iter().map(|document| checksum(document.as_bytes())))
}
