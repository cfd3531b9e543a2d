//! Byte strings stored end to end, and a table that finds them again.

use std::hash::BuildHasher;

use foldhash::fast::RandomState;
use hashbrown::HashTable;

#[derive(Clone, Debug, Default, PartialEq, Eq)]
pub struct Dictionary {
    bytes: Vec<u8>,
    ends: Vec<usize>,
}

impl Dictionary {
    #[inline]
    pub fn len(&self) -> usize {
        self.ends.len()
    }

    pub fn is_empty(&self) -> bool {
        self.ends.is_empty()
    }

    #[inline]
    pub fn get(&self, code: u32) -> &[u8] {
        let code = code as usize;
        let start = if code == 0 { 0 } else { self.ends[code - 1] };
        &self.bytes[start..self.ends[code]]
    }

    /// Adds an entry, without looking for an equal one.
    #[inline]
    pub fn push(&mut self, entry: &[u8]) -> u32 {
        self.bytes.extend_from_slice(entry);
        self.ends.push(self.bytes.len());
        self.ends.len() as u32 - 1
    }

    pub fn iter(&self) -> impl ExactSizeIterator<Item = &[u8]> + Clone {
        (0..self.len() as u32).map(|code| self.get(code))
    }

    /// Includes a share for the table that a builder keeps beside it.
    pub fn heap_bytes(&self) -> usize {
        self.bytes.len() + 20 * self.len()
    }
}

/// Gives equal entries of one dictionary one code.
#[derive(Debug, Default)]
pub(super) struct Interner {
    codes: HashTable<u32>,
    hasher: RandomState,
}

impl Interner {
    #[inline]
    pub(super) fn intern(&mut self, dictionary: &mut Dictionary, entry: &[u8]) -> u32 {
        let hash = self.hasher.hash_one(entry);
        if let Some(&code) = self.codes.find(hash, |&code| dictionary.get(code) == entry) {
            return code;
        }
        let code = dictionary.push(entry);
        self.codes.insert_unique(hash, code, |&code| self.hasher.hash_one(dictionary.get(code)));
        code
    }
}
