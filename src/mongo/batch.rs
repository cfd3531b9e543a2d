//! A cursor's batch, as a BSON array that is written in place.

use bson::spec::ElementType;
use bson::{RawDocumentBuf, cstr, rawdoc};

use crate::error::{Kind, Result};

pub struct Batch {
    /// A document whose one field is the array. Neither has its length or its last byte yet.
    bytes: Vec<u8>,
    array_start: usize,
    count: usize,
}

impl Batch {
    pub fn named(name: &str) -> Self {
        let bytes = [&[0, 0, 0, 0, ElementType::Array as u8], name.as_bytes(), &[0; 5]].concat();
        Self { array_start: bytes.len() - 4, bytes, count: 0 }
    }

    /// Returns false, and adds nothing, if others are there and it would take them past
    /// `most_bytes`.
    pub fn push(&mut self, document: &[u8], most_bytes: usize) -> bool {
        let before = self.bytes.len();
        self.bytes.push(ElementType::EmbeddedDocument as u8);
        self.bytes.extend_from_slice(itoa::Buffer::new().format(self.count).as_bytes());
        self.bytes.push(0);
        let fits = self.count == 0 || self.bytes.len() + document.len() <= most_bytes;
        if fits {
            self.bytes.extend_from_slice(document);
            self.count += 1;
        } else {
            self.bytes.truncate(before);
        }
        fits
    }

    pub fn into_reply(mut self, id: i64, namespace: &str) -> Result<RawDocumentBuf> {
        close(self.array_start, &mut self.bytes);
        close(0, &mut self.bytes);
        let mut cursor =
            RawDocumentBuf::from_bytes(self.bytes).map_err(|why| Kind::Internal.error(why))?;
        cursor.append(cstr!("id"), id);
        cursor.append(cstr!("ns"), namespace);
        Ok(rawdoc! { "cursor": cursor })
    }
}

fn close(start: usize, out: &mut Vec<u8>) {
    out.push(0);
    let length = (out.len() - start) as u32;
    out[start..start + 4].copy_from_slice(&length.to_le_bytes());
}

#[cfg(test)]
mod tests {
    use bson::RawArrayBuf;

    use super::*;

    #[test]
    fn a_batch_has_the_bytes_that_the_library_would_write() {
        let (mut batch, mut expected) = (Batch::named("b"), RawArrayBuf::new());
        for document in (0..12).map(|number| rawdoc! { "a": number }) {
            assert!(batch.push(document.as_bytes(), 1000));
            expected.push(document);
        }
        assert!(!batch.push(rawdoc! { "long": "x".repeat(1000) }.as_bytes(), 1000));
        let expected = rawdoc! { "cursor": { "b": expected, "id": 7i64, "ns": "a.b" } };
        assert_eq!(batch.into_reply(7, "a.b").unwrap().as_bytes(), expected.as_bytes());
    }
}
