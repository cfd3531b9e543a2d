//! Sorting more than fits in memory.
//!
//! A *record* is a key and a value, both bytes. [`ExternalSorter`] packs them end to end until the query's
//! memory runs short, then sorts them and writes them out as a *run*. [`Runs`] merges the runs:
//!
//! ```text
//! push c, a, spill, push d, b  ->  runs [a c] [b d]  ->  a b c d
//! ```

mod runs;

use bson::{Document, RawDocument};

pub use runs::Runs;

use crate::error::{Error, Result, code};
use crate::memory::{Budget, Reservation};

pub type Record = (Vec<u8>, Vec<u8>);

/// Records in order of key.
pub type Sorted = Box<dyn Iterator<Item = Result<Record>>>;

/// Records lie in pages of about this size. One buffer that doubled would take twice what was
/// reserved, and leave as much again with the allocator.
const PAGE: usize = 64 << 10;

pub struct ExternalSorter {
    pages: Vec<Vec<u8>>,
    /// The pages' capacity.
    bytes: usize,
    slots: Vec<Slot>,
    runs: Runs,
    reservation: Reservation,
}

/// Where a record is.
struct Slot {
    /// The start of its key, which settles most comparisons without a visit to the record.
    prefix: [u64; 2],
    page: u32,
    start: u32,
    key_len: u32,
    value_len: u32,
}

impl Slot {
    fn of<'a>(&self, pages: &'a [Vec<u8>]) -> (&'a [u8], &'a [u8]) {
        let (key, rest) =
            pages[self.page as usize][self.start as usize..].split_at(self.key_len as usize);
        (key, &rest[..self.value_len as usize])
    }
}

impl ExternalSorter {
    pub fn new(stage: &'static str, budget: &Budget) -> Self {
        let runs = Runs::new(budget);
        let reservation = budget.reserve(stage);
        Self { pages: Vec::new(), bytes: 0, slots: Vec::new(), runs, reservation }
    }

    pub fn push(&mut self, key: &[u8], value: &[u8]) -> Result<()> {
        let mut head = [0; 16];
        let known = key.len().min(16);
        head[..known].copy_from_slice(&key[..known]);
        let head = u128::from_be_bytes(head);
        let length = key.len() + value.len();
        if self.pages.last().is_none_or(|page| page.capacity() - page.len() < length) {
            // The first pages are small, for the sake of short sorts.
            let capacity = self.bytes.min(PAGE).max(length);
            self.pages.push(Vec::with_capacity(capacity));
            self.bytes += capacity;
        }
        let last = self.pages.len() - 1;
        let page = &mut self.pages[last];
        self.slots.push(Slot {
            prefix: [(head >> 64) as u64, head as u64],
            page: last as u32,
            start: page.len() as u32,
            key_len: key.len() as u32,
            value_len: value.len() as u32,
        });
        page.extend_from_slice(key);
        page.extend_from_slice(value);
        match self.reservation.try_grow_to(self.bytes + self.slots.capacity() * size_of::<Slot>()) {
            true => Ok(()),
            false => self.spill(),
        }
    }

    pub fn into_sorted(mut self) -> Sorted {
        if !self.runs.is_empty() || self.reservation.should_spill() {
            return self.spill().map_or_else(failed, |()| self.runs.merge());
        }
        self.sort();
        let Self { pages, slots, reservation, .. } = self;
        Box::new(reservation.hold_for(slots.into_iter()).map(move |slot| {
            let (key, value) = slot.of(&pages);
            Ok((key.into(), value.into()))
        }))
    }

    fn sort(&mut self) {
        let key = |slot: &Slot| slot.of(&self.pages).0;
        self.slots
            .sort_unstable_by(|a, b| a.prefix.cmp(&b.prefix).then_with(|| key(a).cmp(key(b))));
    }

    fn spill(&mut self) -> Result<()> {
        self.sort();
        let (pages, slots) = (std::mem::take(&mut self.pages), std::mem::take(&mut self.slots));
        self.bytes = 0;
        self.runs.write(slots.iter().map(|slot| Ok(slot.of(&pages))))?;
        self.reservation.release();
        Ok(())
    }
}

/// A stream that has nothing but an error.
pub fn failed<'a, T: 'a>(error: Error) -> Box<dyn Iterator<Item = Result<T>> + 'a> {
    Box::new(std::iter::once(Err(error)))
}

pub fn encode(document: &Document) -> Result<Vec<u8>> {
    let refuse = |why| invalid!(code::BAD_VALUE, "a row is not valid BSON: {why}");
    document.to_vec().map_err(refuse)
}

pub fn decode(bytes: &[u8]) -> Result<Document> {
    let document = RawDocument::from_bytes(bytes).and_then(Document::try_from);
    document.map_err(|why| Error::internal(format!("a spilled row is damaged: {why}")))
}
