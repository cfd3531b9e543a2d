//! A query's results, as documents or as the bytes that a client will be sent.
//!
//! A document is many small allocations. The thread that made them encodes and frees them several
//! times as fast as another could.

use bson::{Document, RawDocument};

use crate::error::{Error, Result};
use crate::value::{BsonWriter, document_footprint};

#[derive(Debug)]
pub enum ResultRow {
    Document(Document),
    /// Valid BSON, of any size.
    Encoded(Vec<u8>),
}

impl ResultRow {
    /// A document that BSON cannot hold stays as it is, for its reader to refuse.
    pub(super) fn encode(document: Document, scratch: &mut Vec<u8>) -> Self {
        scratch.clear();
        match BsonWriter(scratch).document(&document) {
            Some(()) => Self::Encoded(scratch.clone()),
            None => document.to_vec().map_or(Self::Document(document), Self::Encoded),
        }
    }

    pub(super) fn footprint(&self) -> usize {
        size_of::<Self>()
            + match self {
                Self::Document(document) => document_footprint(document),
                Self::Encoded(bytes) => bytes.len(),
            }
    }

    pub fn into_document(self) -> Result<Document> {
        match self {
            Self::Document(document) => Ok(document),
            Self::Encoded(bytes) => RawDocument::from_bytes(&bytes)
                .and_then(Document::try_from)
                .map_err(|why| Error::internal(format!("a result is damaged: {why}"))),
        }
    }
}

#[cfg(test)]
mod tests {
    use bson::{DateTime, doc};

    use super::*;

    #[test]
    fn a_result_has_the_bytes_that_the_library_would_write() {
        let date = DateTime::from_millis(-5);
        let mut scratch = Vec::new();
        let flat =
            doc! { "a": 1.5, "b": 2, "c": 3i64, "d": date, "e": true, "f": null, "é": "x\0" };
        for document in [flat, doc! {}, doc! { "a": 1, "b": { "c": [1] } }] {
            let row = ResultRow::encode(document.clone(), &mut scratch);
            assert!(
                matches!(&row, ResultRow::Encoded(bytes) if *bytes == document.to_vec().unwrap())
            );
            assert_eq!(row.into_document().unwrap(), document);
        }
        assert!(matches!(
            ResultRow::encode(doc! { "a\0": 1 }, &mut scratch),
            ResultRow::Document(_)
        ));
    }
}
