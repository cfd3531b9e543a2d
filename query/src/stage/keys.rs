//! Numbers a `$group`'s keys in order of first appearance.
//!
//! A scan gives devices in order of key, hour after hour. Then a key is either the greatest so far,
//! or the one after the last that was asked for, and none need be hashed.

use std::hash::BuildHasher;

use foldhash::fast::RandomState;
use hashbrown::HashTable;
use sonde_model::{Dictionary, is_same};

#[derive(Default)]
pub(super) struct KeyIndex {
    all: Dictionary,
    /// Empty for as long as `all` is in order.
    index: HashTable<u32>,
    hasher: RandomState,
    expected: u32,
}

impl KeyIndex {
    #[inline]
    pub fn len(&self) -> usize {
        self.all.len()
    }

    #[inline]
    pub fn get(&self, number: u32) -> &[u8] {
        self.all.get(number)
    }

    pub fn heap_bytes(&self) -> usize {
        self.all.heap_bytes()
    }

    pub fn sort(&self, numbers: &mut [u32]) {
        match self.index.is_empty() {
            true => numbers.sort_unstable(),
            false => self.all.sort(numbers),
        }
    }

    /// The number of a key, which is added if it is new.
    #[inline]
    pub fn number(&mut self, key: &[u8]) -> u32 {
        let len = self.all.len() as u32;
        let number = if self.all.has_at(self.expected, key) {
            self.expected
        } else if !self.index.is_empty() {
            self.look_up(key)
        } else if len == 0 || self.all.get(len - 1) < key {
            self.all.push(key)
        } else {
            self.search(key)
        };
        self.expected = number + 1;
        number
    }

    /// Searches the keys while they are sorted. A key that breaks the order starts the hash index.
    fn search(&mut self, key: &[u8]) -> u32 {
        let place = self.all.lower_bound(key);
        if self.all.has_at(place, key) {
            return place;
        }
        let hash = |&number: &u32| self.hasher.hash_one(self.all.get(number));
        self.index.reserve(2 * self.all.len(), hash);
        for number in 0..self.all.len() as u32 {
            self.index.insert_unique(hash(&number), number, hash);
        }
        self.look_up(key)
    }

    fn look_up(&mut self, key: &[u8]) -> u32 {
        let hash = self.hasher.hash_one(key);
        if let Some(&number) = self.index.find(hash, |&it| is_same(self.all.get(it), key)) {
            return number;
        }
        let number = self.all.push(key);
        self.index.insert_unique(hash, number, |&it| self.hasher.hash_one(self.all.get(it)));
        number
    }
}
