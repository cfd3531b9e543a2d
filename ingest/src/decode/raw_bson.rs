//! The fast path for BSON, which walks a document's bytes beside a tree of the names seen so far.

use bson::{Bson, RawBsonRef, RawDocument};
use sonde_model::{MAX_FIELDS, Path, value};

use super::Envelope;
use super::limits::MAX_READING_BYTES;
use super::row::{RowWriter, Slot};
use super::scalar::Scalar;

/// These bound the memory and the search that a stream of ever-changing field names can cause.
const MAX_NAMES: usize = 1024;
const MAX_DEPTH: usize = 16;

/// A field name that has been seen, with the names seen inside it.
struct Name {
    path: Path,
    name: Box<str>,
    slot: Slot,
    children: Vec<Name>,
    /// The number of the last document that had this name. It reveals a name that is used twice.
    seen_in: u64,
}

#[derive(Default)]
pub(super) struct NameTree {
    top: Vec<Name>,
    documents: u64,
}

impl NameTree {
    /// Adds a document as a reading, unless it is unusual.
    pub(super) fn decode(
        &mut self,
        bytes: &[u8],
        row: &mut RowWriter,
        envelope: &Envelope<'_>,
    ) -> Option<()> {
        if bytes.len() > MAX_READING_BYTES / 2 {
            return None;
        }
        self.documents += 1;
        row.begin();
        let mut walker =
            Walker { whole: bytes, number: self.documents, names_left: MAX_FIELDS, row };
        walker.document(RawDocument::from_bytes(bytes).ok()?, &mut self.top, None, 0)?;
        row.commit(envelope)
    }
}

struct Walker<'a> {
    /// The whole document. It is emptied once its depth has been checked.
    whole: &'a [u8],
    number: u64,
    /// A reading that is too wide must not leave a column for each of its names.
    names_left: usize,
    row: &'a mut RowWriter,
}

impl Walker<'_> {
    fn document(
        &mut self,
        document: &RawDocument,
        names: &mut Vec<Name>,
        parent: Option<&Path>,
        depth: usize,
    ) -> Option<()> {
        let mut expected = 0;
        for element in document {
            let (name, value) = element.ok()?;
            let name = name.as_str();
            let at = match (expected..names.len())
                .chain(0..expected)
                .find(|&at| *names[at].name == *name)
            {
                Some(at) => at,
                None if names.len() == MAX_NAMES => {
                    // Names that never come again must not keep out those that do.
                    names.retain(|name| name.seen_in == self.number);
                    return None;
                }
                None => {
                    let above = parent.into_iter().flat_map(Path::names);
                    let path = Path::from_names(above.chain([name]));
                    if path.is_too_long() {
                        return None;
                    }
                    let slot = Slot::new(path.clone(), &self.row.spec);
                    names.push(Name {
                        path,
                        name: name.into(),
                        slot,
                        children: vec![],
                        seen_in: 0,
                    });
                    names.len() - 1
                }
            };
            expected = at + 1;
            self.names_left = self.names_left.checked_sub(1)?;
            let Name { path, slot, children, seen_in, .. } = &mut names[at];
            if std::mem::replace(seen_in, self.number) == self.number {
                return None;
            }
            match value {
                RawBsonRef::Document(_) if depth == MAX_DEPTH => return None,
                RawBsonRef::Document(inner) if !inner.is_empty() => {
                    self.document(inner, children, Some(path), depth + 1)?;
                }
                leaf => self.leaf(leaf, slot)?,
            }
        }
        Some(())
    }

    fn leaf(&mut self, leaf: RawBsonRef<'_>, slot: &mut Slot) -> Option<()> {
        let scalar = match leaf {
            RawBsonRef::Double(number) => Scalar::Double(number),
            RawBsonRef::Int32(number) => Scalar::Int32(number),
            RawBsonRef::Int64(number) => Scalar::Int64(number),
            RawBsonRef::Boolean(flag) => Scalar::Bool(flag),
            RawBsonRef::DateTime(date) => Scalar::Date(date.timestamp_millis()),
            RawBsonRef::Null => Scalar::Null,
            RawBsonRef::String(text) => Scalar::Text(text.as_bytes()),
            other => {
                // The conversion recurses without a limit of its own.
                if !self.whole.is_empty() {
                    value::check(std::mem::take(&mut self.whole)).ok()?;
                }
                return self.row.put_bson(slot, &Bson::try_from(other).ok()?);
            }
        };
        self.row.put(slot, scalar)
    }
}
