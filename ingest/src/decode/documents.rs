//! Documents on their way to a plain collection.

use bson::{Document, RawDocumentBuf};
use sonde_model::value;

/// They are held as BSON, since parsed they would take many times the room.
#[derive(Debug, Default)]
pub struct Documents(Vec<RawDocumentBuf>);

impl Documents {
    pub fn len(&self) -> usize {
        self.0.len()
    }

    pub fn is_empty(&self) -> bool {
        self.0.is_empty()
    }

    pub(crate) fn push(&mut self, document: RawDocumentBuf) {
        self.0.push(document);
    }

    pub(crate) fn append(&mut self, others: Self) {
        self.0.extend(others.0);
    }

    /// Gives an `_id` to those from `first` on that have none. `id` is told their place from there.
    pub(crate) fn add_ids(&mut self, first: usize, id: impl Fn(u32) -> Document) {
        for (item, document) in (0..).zip(self.0.iter_mut().skip(first)) {
            if let (Ok(None), Ok(id)) = (document.get("_id"), value::encode(&id(item))) {
                let mut identified = bson::rawdoc! { "_id": id };
                document.iter().flatten().for_each(|(name, value)| identified.append(name, value));
                *document = identified;
            }
        }
    }
}

impl IntoIterator for Documents {
    type Item = Document;
    type IntoIter =
        std::iter::Map<std::vec::IntoIter<RawDocumentBuf>, fn(RawDocumentBuf) -> Document>;

    /// Parses each as it is reached.
    fn into_iter(self) -> Self::IntoIter {
        self.0.into_iter().map(|raw| raw.try_into().expect("it was encoded from a document"))
    }
}
