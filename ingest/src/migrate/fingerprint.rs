//! Checksums by which a later run tells what has changed at the source.
//!
//! A slice's *fingerprint* is the sum of its documents' checksums, and says whether to copy it
//! again. A collection that keeps conflicting readings would then count an updated document twice.
//! So the checkpoint of such a collection also has a [`Digest`] for each reading, written once that
//! is stored.
//!
//! ```text
//! first copy   a bucket has [a, c]         digests: a, c
//! next copy    it has [A, b, c]            A has a's time and other values, and is a dead letter
//!                                          digests: a, b, c
//! ```

pub(super) const DIGEST_BYTES: usize = 16;

#[derive(Clone, Copy, PartialEq, Eq, PartialOrd, Ord)]
pub(super) struct Digest {
    /// A hash of what an update leaves of the reading. Items of one bucket and time share it.
    pub key: u64,
    pub checksum: u64,
}

impl Digest {
    pub fn to_bytes(self) -> [u8; DIGEST_BYTES] {
        (u128::from(self.key) << 64 | u128::from(self.checksum)).to_be_bytes()
    }

    fn from_bytes(bytes: &[u8; DIGEST_BYTES]) -> Self {
        let bits = u128::from_be_bytes(*bytes);
        Self { key: (bits >> 64) as u64, checksum: bits as u64 }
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

    pub fn contains(&self, digest: Digest) -> bool {
        self.0.binary_search(&digest).is_ok()
    }

    pub fn with_key(&self, key: u64) -> impl Iterator<Item = Digest> {
        let first = self.0.partition_point(|digest| digest.key < key);
        self.0[first..].iter().copied().take_while(move |digest| digest.key == key)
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
