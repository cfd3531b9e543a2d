//! Which rows have a cell in a column.

/// A set of rows that knows each one's position among them.
///
/// The leading rows with no gap, which is all of them in most columns, are only counted. The rest
/// are bits, in just those 64-row words that have any, so a rare field costs little.
#[derive(Clone, Debug, Default, PartialEq, Eq)]
pub struct Presence {
    leading: u32,
    words: Vec<Word>,
}

#[derive(Clone, Copy, Debug, PartialEq, Eq)]
struct Word {
    index: u32,
    /// How many rows of the set come before this word's.
    before: u32,
    bits: u64,
}

impl Presence {
    /// The rows below `count`.
    pub fn all(count: usize) -> Self {
        Self { leading: count as u32, words: Vec::new() }
    }

    #[inline]
    pub fn len(&self) -> usize {
        self.words.last().map_or(self.leading, |word| word.before + word.bits.count_ones()) as usize
    }

    pub fn is_empty(&self) -> bool {
        self.len() == 0
    }

    /// Adds a row that is beyond all others.
    #[inline(always)]
    pub fn push(&mut self, row: u32) {
        match self.words.is_empty() && row == self.leading {
            true => self.leading += 1,
            false => self.push_after_gap(row),
        }
    }

    #[inline]
    fn push_after_gap(&mut self, row: u32) {
        match self.words.last_mut() {
            Some(word) if word.index == row / 64 => word.bits |= 1 << (row % 64),
            _ => {
                let before = self.len() as u32;
                self.words.push(Word { index: row / 64, before, bits: 1 << (row % 64) });
            }
        }
    }

    /// Adds the rows of `other`, each moved up by `offset`.
    pub(super) fn append(&mut self, other: &Self, offset: u32) {
        if self.words.is_empty() && other.words.is_empty() && self.leading == offset {
            self.leading += other.leading;
        } else {
            other.iter().for_each(|row| self.push(row + offset));
        }
    }

    /// Where a row's cell is, if it has one.
    #[inline]
    pub fn position(&self, row: u32) -> Option<usize> {
        if row < self.leading {
            return Some(row as usize);
        }
        let guess = (row / 64).checked_sub(self.words.first()?.index)?;
        let word = match self.words.get(guess as usize) {
            Some(word) if word.index == row / 64 => word,
            _ => &self.words[self.words.binary_search_by_key(&(row / 64), |w| w.index).ok()?],
        };
        let bit = 1 << (row % 64);
        (word.bits & bit != 0)
            .then(|| (word.before + (word.bits & (bit - 1)).count_ones()) as usize)
    }

    pub fn iter(&self) -> impl Iterator<Item = u32> + '_ {
        let set_bits = |word: &Word| {
            let (base, mut bits) = (word.index * 64, word.bits);
            (0..bits.count_ones()).map(move |_| {
                let row = base + bits.trailing_zeros();
                bits &= bits - 1;
                row
            })
        };
        (0..self.leading).chain(self.words.iter().flat_map(set_bits))
    }

    pub(super) fn heap_bytes(&self) -> usize {
        size_of_val(&self.words[..])
    }
}
