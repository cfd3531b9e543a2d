//! Checksums by which a later run tells what has changed at the source.
//!
//! A slice's *fingerprint* is the sum of its documents' checksums, and says whether to copy it
//! again. A collection that keeps conflicting readings would then count an updated document twice.
//! So the checkpoint of such a collection also has a [`Digest`] for each document, written before
//! its readings are.
//!
//! ```text
//! first copy   a bucket has [a, b]         digest: items ..2 are a + b
//! next copy    it has [a, B, c]            items 0..2 differ, and are left out
//!                                          digest: items ..3 are c
//! ```

use std::ops::Range;

pub(super) const DIGEST_BYTES: usize = 16;

/// Covers a document's items from the `end` of its previous digest. One that is not unwound is its
/// own only item.
#[derive(PartialEq, Eq, PartialOrd, Ord)]
struct Digest {
    id: u64,
    end: u32,
    checksum: u32,
}

impl Digest {
    fn to_bytes(&self) -> [u8; DIGEST_BYTES] {
        let rest = u64::from(self.end) << 32 | u64::from(self.checksum);
        (u128::from(self.id) << 64 | u128::from(rest)).to_be_bytes()
    }

    fn from_bytes(bytes: &[u8; DIGEST_BYTES]) -> Self {
        let bits = u128::from_be_bytes(*bytes);
        Self { id: (bits >> 64) as u64, end: (bits >> 32) as u32, checksum: bits as u32 }
    }
}

/// The digests that earlier copies of a slice have left, in order.
#[derive(Default)]
pub(super) struct Digests(Vec<Digest>);

impl Digests {
    pub fn parse<'a>(pages: impl Iterator<Item = &'a Vec<u8>>) -> Self {
        let all = pages.flat_map(|page| page.as_chunks().0);
        let mut digests = Vec::from_iter(all.map(Digest::from_bytes));
        digests.sort_unstable();
        Self(digests)
    }

    /// The places of a document's items that were copied with other values. `items` are their
    /// checksums. Appends to `added` a digest of those that were never copied.
    pub fn outdated(&self, id: u64, items: &[u64], added: &mut Vec<u8>) -> Vec<Range<usize>> {
        let checksum = |items: &[u64]| sum(items.iter().copied()) as u32;
        let first = self.0.partition_point(|digest| digest.id < id);
        let mut start = 0;
        let mut outdated = Vec::new();
        for digest in self.0[first..].iter().take_while(|digest| digest.id == id) {
            let places = start..digest.end as usize;
            start = places.end;
            if items.get(places.clone()).map(checksum) != Some(digest.checksum) {
                outdated.push(places);
            }
        }
        if start < items.len() {
            let digest =
                Digest { id, end: items.len() as u32, checksum: checksum(&items[start..]) };
            added.extend(digest.to_bytes());
        }
        outdated
    }
}

fn sum(checksums: impl Iterator<Item = u64>) -> u64 {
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

pub(super) fn fingerprint(documents: &[&bson::RawDocument]) -> i64 {
    sum(documents.iter().map(|document| checksum(document.as_bytes()))) as i64
}
