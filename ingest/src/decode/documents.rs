//! BSON documents: parsing untrusted ones, their dotted paths, and a plain collection's rows.

use bson::{Bson, Document, RawDocumentBuf};
use sonde_cluster::memory::charge_value;
use sonde_model::value;

use super::error::Result;

/// Parses the untrusted documents of one request, and first reserves the memory for them.
#[derive(Default)]
pub struct BsonParser {
    reserved: usize,
}

impl BsonParser {
    pub fn parse(&mut self, bytes: &[u8]) -> Result<Document> {
        self.reserve(bytes)?;
        Ok(value::parse_document(bytes)?)
    }

    pub(super) fn reserve(&mut self, bytes: &[u8]) -> Result {
        self.reserved += value::parsed_size(bytes)?;
        Ok(charge_value(self.reserved)?)
    }
}

/// Whether a message is BSON. Read as a length, the first four bytes of any text exceed 150 MB.
#[inline]
pub(super) fn is_bson(message: &[u8]) -> bool {
    message.ends_with(&[0]) && bson_length(message).is_some()
}

/// The length of the BSON document that `bytes` start with, if they hold that many.
pub(crate) fn bson_length(bytes: &[u8]) -> Option<usize> {
    let length = u32::from_le_bytes(*bytes.first_chunk()?) as usize;
    (5..=bytes.len()).contains(&length).then_some(length)
}

/// The value at a dotted path. A null names no device and no time, so it counts as missing.
pub(super) fn get<'d>(document: &'d Document, path: &str) -> Option<&'d Bson> {
    value::at(document, path).filter(|found| **found != Bson::Null)
}

/// Sets the value at a dotted path, and makes the documents that lead to it.
pub(crate) fn set(mut document: &mut Document, path: &str, value: Bson) -> Result<(), String> {
    let mut names = path.split('.');
    let leaf = names.next_back().unwrap_or(path);
    for name in names {
        let inner = document.entry(name.to_owned()).or_insert_with(|| Document::new().into());
        document = inner.as_document_mut().ok_or_else(|| {
            format!(
                "the field {path:?} is missing, and {name:?} is not a document that could hold it"
            )
        })?;
    }
    document.insert(leaf, value);
    Ok(())
}

/// A plain collection's rows. They are held as BSON, since parsed they take many times the memory.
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
