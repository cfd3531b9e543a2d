//! The field names that a batch's BSON documents have had, as a tree with a level for each document.

use std::ops::Range;

use foldhash::HashMap;
use sonde_model::value::raw::{Elements, Encoded};
use sonde_model::{Path, ReadingsSpec, is_same};

use super::row::Slot;

/// Bounds the memory that a stream of ever-changing field names can take in one level.
const MAX_NAMES: usize = 1024;

/// The names seen in the documents at one path, and the fields of the latest of those.
#[derive(Default)]
pub(super) struct Level {
    names: Vec<Name>,
    /// Indexes into `names`, as the two lists below hold too.
    by_text: HashMap<Box<[u8]>, usize>,
    /// In sorted order. It lacks the names that were added since [`Self::sort`] last ran.
    by_rank: Vec<usize>,
    /// The latest document's fields.
    fields: Vec<usize>,
    documents: u64,
}

pub(super) struct Name {
    pub text: Box<str>,
    pub slot: Slot,
    /// Made when the field first holds a document.
    pub children: Option<Box<Level>>,
    /// Its place in [`Level::by_rank`].
    rank: usize,
    /// The number of the last document that had this name. It reveals a name that is used twice.
    seen_in: u64,
    /// The type of its value in that document, and where the value is.
    tag: u8,
    value: Range<usize>,
}

impl Level {
    /// Finds a document's fields, and returns their number. `parent` is the document's path.
    #[inline]
    pub(super) fn read(
        &mut self,
        document: Elements<'_>,
        parent: Option<&Path>,
        spec: &ReadingsSpec,
    ) -> Option<usize> {
        self.documents += 1;
        self.fields.clear();
        let mut elements = document;
        // Most senders keep to one order, which spares hashing the names.
        let mut expected = 0;
        while !elements.is_empty() {
            let (text, value) = elements.take()?;
            let at = match self.names.get(expected) {
                Some(name) if is_same(name.text.as_bytes(), text) => expected,
                _ => match self.by_text.get(text) {
                    Some(&at) => at,
                    None => self.add(text, parent, spec)?,
                },
            };
            let name = &mut self.names[at];
            if std::mem::replace(&mut name.seen_in, self.documents) == self.documents {
                return None;
            }
            let end = document.rest().len() - elements.rest().len();
            name.tag = value.tag;
            name.value = end - value.bytes.len()..end;
            self.fields.push(at);
            expected = at + 1;
        }
        Some(self.fields.len())
    }

    #[cold]
    fn add(&mut self, text: &[u8], parent: Option<&Path>, spec: &ReadingsSpec) -> Option<usize> {
        if self.names.len() == MAX_NAMES {
            // Names that never come again must not keep out those that do. A document that is too
            // wide by itself would only bring the same names back.
            if self.fields.len() < MAX_NAMES {
                *self = Self::default();
            }
            return None;
        }
        let text = str::from_utf8(text).ok()?;
        let path = Path::from_names(parent.into_iter().flat_map(Path::names).chain([text]));
        if path.is_too_long() {
            return None;
        }
        self.by_text.insert(text.as_bytes().into(), self.names.len());
        self.names.push(Name {
            text: text.into(),
            slot: Slot::new(path, spec),
            children: None,
            rank: 0,
            seen_in: 0,
            tag: 0,
            value: 0..0,
        });
        Some(self.names.len() - 1)
    }

    /// Sorts the latest document's fields. `order` must be the same in every call.
    ///
    /// Names are compared only when a new one has been seen. Otherwise each field sets the bit of
    /// its rank, and the bits are read back in order.
    #[inline]
    pub(super) fn sort(&mut self, order: impl Fn(&str) -> (usize, &str)) {
        let Self { names, by_rank, fields, .. } = self;
        if by_rank.len() < names.len() {
            by_rank.extend(by_rank.len()..names.len());
            by_rank.sort_by_key(|&at| order(&names[at].text));
            by_rank.iter().enumerate().for_each(|(rank, &at)| names[at].rank = rank);
        }
        let mut ranks = [0u64; MAX_NAMES / 64];
        for rank in fields.iter().map(|&at| names[at].rank) {
            ranks[rank / 64] |= 1 << (rank % 64);
        }
        fields.clear();
        for (by_bit, mut bits) in by_rank.chunks(64).zip(ranks) {
            while bits != 0 {
                fields.push(by_bit[bits.trailing_zeros() as usize]);
                bits &= bits - 1;
            }
        }
    }

    /// Field `index` of `document`, which must be the one that was last read.
    #[inline(always)]
    pub(super) fn field<'d>(
        &mut self,
        index: usize,
        document: Elements<'d>,
    ) -> (&mut Name, Encoded<'d>) {
        let name = &mut self.names[self.fields[index]];
        let value = Encoded { tag: name.tag, bytes: &document.rest()[name.value.clone()] };
        (name, value)
    }
}
