//! Digests of a slice's documents, by which a later run tells what has changed at the source.

use std::ops::AddAssign;

use bson::RawDocument;

use crate::decode::reshape::Reshape;

/// Each part is a sum of the documents' hashes, so their order does not matter.
#[derive(Clone, Copy, Debug, Default, PartialEq, Eq)]
pub(super) struct Fingerprint {
    pub ids: u64,
    /// Of each document's first reading, which stays the same if a bucket only gains items.
    pub heads: u64,
    pub documents: u64,
}

#[derive(Clone, Copy, Debug, PartialEq, Eq)]
pub(super) enum Change {
    None,
    /// Documents have come or gone, or the arrays of buckets have changed.
    Readings,
    /// The same documents are there, but readings that were copied have other values now.
    Values,
}

impl Fingerprint {
    pub fn of(document: &RawDocument, reshape: &Reshape, has_unique_id: bool) -> Self {
        let whole = hash(document.as_bytes());
        let id = document.get("_id").ok().flatten().filter(|_| has_unique_id);
        let ids = id.map_or(whole, |id| {
            let mut alone = bson::RawDocumentBuf::new();
            alone.append(bson::cstr!(""), id);
            hash(alone.as_bytes())
        });
        let mut head = None;
        if reshape.unwind.is_some() {
            reshape.apply(document, &mut Vec::new(), |reading| {
                head = head.or_else(|| reading.ok().map(hash));
            });
        }
        Self { ids, heads: head.unwrap_or(whole), documents: whole }
    }

    pub fn change_since(self, earlier: Self) -> Change {
        if self == earlier {
            Change::None
        } else if self.ids != earlier.ids || self.heads == earlier.heads {
            Change::Readings
        } else {
            Change::Values
        }
    }
}

impl AddAssign for Fingerprint {
    fn add_assign(&mut self, other: Self) {
        self.ids = self.ids.wrapping_add(other.ids);
        self.heads = self.heads.wrapping_add(other.heads);
        self.documents = self.documents.wrapping_add(other.documents);
    }
}

/// FNV-1a, which is the same in every version and on every machine.
pub(super) fn fnv(bytes: &[u8]) -> u64 {
    let step = |hash: u64, &byte: &u8| (hash ^ u64::from(byte)).wrapping_mul(0x100_0000_01b3);
    bytes.iter().fold(0xcbf2_9ce4_8422_2325, step)
}

/// FNV-1a is nearly linear in the last bytes, so in a sum one document's rise could cancel
/// another's fall. SplitMix64's last step removes that.
fn hash(bytes: &[u8]) -> u64 {
    let mut hash = fnv(bytes);
    hash = (hash ^ (hash >> 30)).wrapping_mul(0xbf58_476d_1ce4_e5b9);
    hash = (hash ^ (hash >> 27)).wrapping_mul(0x94d0_49bb_1331_11eb);
    hash ^ (hash >> 31)
}
