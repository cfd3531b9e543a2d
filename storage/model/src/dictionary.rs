//! Byte strings stored end to end, and a table that finds them again.

use std::hash::{BuildHasher, Hasher};

use foldhash::fast::RandomState;
use hashbrown::HashTable;

#[derive(Clone, Debug, Default, PartialEq, Eq)]
pub struct Dictionary {
    bytes: Vec<u8>,
    ends: Vec<usize>,
}

impl Dictionary {
    /// The memory of an entry besides its bytes, with a share for the table that a builder keeps.
    pub const ENTRY_BYTES: usize = 24;

    /// Undoes prefix compression. For each entry, `lengths` has the bytes that it shares with the
    /// one before and the bytes that it takes of `rests`. `None` unless all fit in `total` bytes.
    pub fn from_prefixes(
        lengths: impl ExactSizeIterator<Item = (usize, usize)>,
        mut rests: &[u8],
        total: usize,
    ) -> Option<Self> {
        // A copy of a fixed length needs no call to `memcpy`, and the next entry overwrites the excess.
        const SHORT: usize = 16;
        let mut bytes = vec![0; total + SHORT];
        let mut ends = Vec::with_capacity(lengths.len());
        let (mut previous, mut start) = (0, 0usize);
        for (shared, rest) in lengths {
            (shared <= start - previous && rest <= rests.len()).then_some(())?;
            let end = Some(start + shared + rest).filter(|&end| end <= total)?;
            match shared <= SHORT {
                true => bytes.copy_within(previous..previous + SHORT, start),
                false => bytes.copy_within(previous..previous + shared, start),
            }
            match rests.first_chunk::<SHORT>().filter(|_| rest <= SHORT) {
                Some(short) => bytes[start + shared..][..SHORT].copy_from_slice(short),
                None => bytes[start + shared..end].copy_from_slice(&rests[..rest]),
            }
            (previous, start, rests) = (start, end, &rests[rest..]);
            ends.push(end);
        }
        bytes.truncate(start);
        Some(Self { bytes, ends })
    }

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

    /// Whether the entry with that code exists, and is this one.
    #[inline]
    pub fn has_at(&self, code: u32, entry: &[u8]) -> bool {
        (code as usize) < self.len() && is_same(self.get(code), entry)
    }

    /// In a sorted dictionary, the code of the first entry that is not less than `entry`.
    pub fn lower_bound(&self, entry: &[u8]) -> u32 {
        let (mut low, mut high) = (0, self.len() as u32);
        while low < high {
            let middle = low.midpoint(high);
            (low, high) = if self.get(middle) < entry { (middle + 1, high) } else { (low, middle) };
        }
        low
    }

    /// Puts codes in the order of their entries.
    pub fn sort(&self, codes: &mut [u32]) {
        let Some(first) = codes.first().map(|&code| self.get(code)) else { return };
        if codes.is_sorted_by_key(|&code| self.get(code)) {
            return;
        }
        let shared = codes.iter().fold(first.len(), |most, &code| {
            first[..most].iter().zip(self.get(code)).take_while(|(a, b)| a == b).count()
        });
        // The eight bytes after the common prefix decide most comparisons, as one integer.
        let prefix = |code: u32| {
            let bytes = self.get(code)[shared..].iter().take(8).zip((0..8).rev());
            bytes.fold(0, |word, (&byte, place)| word | u64::from(byte) << (8 * place))
        };
        let mut keyed: Vec<(u64, u32)> = codes.iter().map(|&code| (prefix(code), code)).collect();
        keyed.sort_unstable_by_key(|it| it.0);
        for tied in keyed.chunk_by_mut(|a, b| a.0 == b.0).filter(|tied| tied.len() > 1) {
            tied.sort_unstable_by_key(|it| self.get(it.1));
        }
        codes.iter_mut().zip(keyed).for_each(|(code, keyed)| *code = keyed.1);
    }

    #[inline]
    pub fn iter(&self) -> impl ExactSizeIterator<Item = &[u8]> + Clone {
        (0..self.len() as u32).map(|code| self.get(code))
    }

    #[inline]
    pub fn heap_bytes(&self) -> usize {
        self.bytes.len() + Self::ENTRY_BYTES * self.len()
    }
}

impl<T: AsRef<[u8]>> FromIterator<T> for Dictionary {
    fn from_iter<I: IntoIterator<Item = T>>(entries: I) -> Self {
        let mut dictionary = Self::default();
        for entry in entries {
            dictionary.push(entry.as_ref());
        }
        dictionary
    }
}

/// `==`, without a call to `memcmp` for the short strings that most are.
#[inline(always)]
pub fn is_same(a: &[u8], b: &[u8]) -> bool {
    fn ends_match<const N: usize>(a: &[u8], b: &[u8]) -> bool {
        a.first_chunk::<N>() == b.first_chunk() && a.last_chunk::<N>() == b.last_chunk()
    }
    a.len() == b.len()
        && match a.len() {
            8..=16 => ends_match::<8>(a, b),
            4..8 => ends_match::<4>(a, b),
            2..4 => ends_match::<2>(a, b),
            1 => a[0] == b[0],
            _ => a == b,
        }
}

/// Gives equal entries of one dictionary one code.
#[derive(Debug, Default)]
pub(crate) struct Interner {
    /// Each with its hash, so that growing the table reads no entry.
    codes: HashTable<(u32, u32)>,
    hasher: RandomState,
}

/// Widens a hash, since the table uses both its lowest and its highest bits.
#[inline(always)]
fn spread(hash: u32) -> u64 {
    u64::from(hash) << 32 | u64::from(hash)
}

impl Interner {
    #[inline(always)]
    pub(crate) fn intern(&mut self, dictionary: &mut Dictionary, entry: &[u8]) -> u32 {
        match self.find(dictionary, entry) {
            Ok(code) => code,
            Err(hash) => self.add(dictionary, entry, hash),
        }
    }

    /// The entry's code, or else its hash.
    #[inline(always)]
    pub(crate) fn find(&self, dictionary: &Dictionary, entry: &[u8]) -> Result<u32, u32> {
        let mut hasher = self.hasher.build_hasher();
        hasher.write(entry);
        let hash = hasher.finish() as u32;
        for &(code, known) in self.codes.iter_hash(spread(hash)) {
            if known == hash && is_same(dictionary.get(code), entry) {
                return Ok(code);
            }
        }
        Err(hash)
    }

    #[inline(never)]
    fn add(&mut self, dictionary: &mut Dictionary, entry: &[u8], hash: u32) -> u32 {
        let code = dictionary.push(entry);
        self.codes.insert_unique(spread(hash), (code, hash), |known| spread(known.1));
        code
    }
}

#[cfg(test)]
mod tests {
    use proptest::prelude::*;
    use proptest::test_runner::RngSeed;

    use super::*;

    proptest! {
        #![proptest_config(ProptestConfig { rng_seed: RngSeed::Fixed(1), ..Default::default() })]
        #[test]
        fn entries_sort_and_compare_as_bytes_do(
            entries in prop::collection::vec(prop::collection::vec(0..2u8, 0..20), 0..40),
        ) {
            let mut dictionary = Dictionary::default();
            let mut codes = Vec::from_iter(entries.iter().map(|entry| dictionary.push(entry)));
            dictionary.sort(&mut codes);
            prop_assert!(codes.is_sorted_by_key(|&code| dictionary.get(code)));
            for (a, b) in entries.iter().flat_map(|a| entries.iter().map(move |b| (a, b))) {
                prop_assert_eq!(is_same(a, b), a == b);
            }
        }
    }
}
