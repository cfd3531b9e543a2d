//! Sorting more than fits in memory.
//!
//! A *record* is a key and a value, both bytes. [`Records`] packs them end to end until the query's
//! memory runs short, then sorts them and writes them out as a *run*. [`Runs`] merges the runs.

mod runs;

use bson::{Document, RawDocument};

pub use runs::Runs;

use crate::error::{Error, Result, code};
use crate::memory::{Budget, Reservation};

pub type Record = (Vec<u8>, Vec<u8>);

/// Records in order of key.
pub type Sorted = Box<dyn Iterator<Item = Result<Record>>>;

pub struct Records {
    bytes: Vec<u8>,
    slots: Vec<Slot>,
    runs: Runs,
    reservation: Reservation,
}

/// Where a record is.
struct Slot {
    /// The start of its key, which settles most comparisons without a visit to the record.
    prefix: [u64; 2],
    start: usize,
    key_len: u32,
    value_len: u32,
}

impl Slot {
    fn of<'a>(&self, bytes: &'a [u8]) -> (&'a [u8], &'a [u8]) {
        let (key, rest) = bytes[self.start..].split_at(self.key_len as usize);
        (key, &rest[..self.value_len as usize])
    }
}

impl Records {
    pub fn new(stage: &'static str, budget: &Budget) -> Self {
        let (runs, reservation) = (Runs::new(budget), budget.reserve(stage));
        Self { bytes: Vec::new(), slots: Vec::new(), runs, reservation }
    }

    pub fn push(&mut self, key: &[u8], value: &[u8]) -> Result<()> {
        let (mut head, known) = ([0; 16], key.len().min(16));
        head[..known].copy_from_slice(&key[..known]);
        let head = u128::from_be_bytes(head);
        self.slots.push(Slot {
            prefix: [(head >> 64) as u64, head as u64],
            start: self.bytes.len(),
            key_len: key.len() as u32,
            value_len: value.len() as u32,
        });
        self.bytes.extend_from_slice(key);
        self.bytes.extend_from_slice(value);
        match self.reservation.has_room(self.bytes.len() + size_of_val(&self.slots[..])) {
            true => Ok(()),
            false => self.spill(),
        }
    }

    pub fn into_sorted(mut self) -> Sorted {
        if !self.runs.is_empty() || self.reservation.is_in_the_way() {
            return self.spill().map_or_else(failed, |()| self.runs.merge());
        }
        self.sort();
        let Self { bytes, slots, reservation, .. } = self;
        Box::new(slots.into_iter().map(move |slot| {
            let _held_until_the_last_record = &reservation;
            let (key, value) = slot.of(&bytes);
            Ok((key.into(), value.into()))
        }))
    }

    fn sort(&mut self) {
        let key = |slot: &Slot| slot.of(&self.bytes).0;
        self.slots
            .sort_unstable_by(|a, b| a.prefix.cmp(&b.prefix).then_with(|| key(a).cmp(key(b))));
    }

    fn spill(&mut self) -> Result<()> {
        self.sort();
        let (bytes, slots) = (std::mem::take(&mut self.bytes), std::mem::take(&mut self.slots));
        self.runs.write(slots.iter().map(|slot| Ok(slot.of(&bytes))))?;
        self.reservation.release();
        Ok(())
    }
}

fn failed(error: Error) -> Sorted {
    Box::new([Err(error)].into_iter())
}

pub fn encode(document: &Document) -> Result<Vec<u8>> {
    let refuse = |why| Error::invalid(code::BAD_VALUE, format!("a row is not valid BSON: {why}"));
    document.to_vec().map_err(refuse)
}

pub fn decode(bytes: &[u8]) -> Result<Document> {
    let document = RawDocument::from_bytes(bytes).and_then(Document::try_from);
    document.map_err(|why| Error::internal(format!("a spilled row is damaged: {why}")))
}
