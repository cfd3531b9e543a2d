//! A cursor's batch, as a BSON array that is written in place.
//!
//! Encoding each small document alone, and then copying it, would take longer than the query.

use std::io::Write;

use bson::spec::ElementType;
use bson::{Bson, Document, RawDocumentBuf, cstr, rawdoc};

use super::MAX_DOCUMENT_BYTES;
use super::results::encode;
use crate::operations::{Kind, Result};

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

    /// Returns false, and adds nothing, if others are there and it would take them past `most_bytes`.
    pub fn push(&mut self, document: &Document, most_bytes: usize) -> Result<bool> {
        let before = self.bytes.len();
        write!(self.bytes, "\x03{}\0", self.count).map_err(|why| Kind::Internal.error(why))?;
        let start = self.bytes.len();
        if append_flat(document, &mut self.bytes).is_none() {
            self.bytes.truncate(start);
            self.bytes.extend(encode(document)?.as_bytes());
        }
        let fits = self.count == 0 || self.bytes.len() <= most_bytes;
        match fits {
            true => self.count += 1,
            false => self.bytes.truncate(before),
        }
        Ok(fits)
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

/// `None` unless it is of a lawful size, and every value is of one of the commonest types.
fn append_flat(document: &Document, out: &mut Vec<u8>) -> Option<()> {
    let start = out.len();
    out.extend([0; 4]);
    for (name, value) in document {
        (!name.as_bytes().contains(&0)).then_some(())?;
        out.push(value.element_type() as u8);
        out.extend_from_slice(name.as_bytes());
        out.push(0);
        match value {
            Bson::Double(number) => out.extend(number.to_le_bytes()),
            Bson::Int32(number) => out.extend(number.to_le_bytes()),
            Bson::Int64(number) => out.extend(number.to_le_bytes()),
            Bson::DateTime(date) => out.extend(date.timestamp_millis().to_le_bytes()),
            Bson::Boolean(flag) => out.push(u8::from(*flag)),
            Bson::Null => {}
            Bson::String(text) => {
                out.extend(u32::try_from(text.len() + 1).ok()?.to_le_bytes());
                out.extend_from_slice(text.as_bytes());
                out.push(0);
            }
            _ => return None,
        }
    }
    close(start, out);
    (out.len() - start <= MAX_DOCUMENT_BYTES).then_some(())
}

#[cfg(test)]
mod tests {
    use bson::{DateTime, RawArrayBuf, doc};

    use super::*;

    #[test]
    fn a_batch_has_the_bytes_that_the_library_would_write() {
        let date = DateTime::from_millis(-5);
        let flat =
            doc! { "a": 1.5, "b": 2, "c": 3i64, "d": date, "e": true, "f": null, "é": "x\0" };
        let (mut batch, mut expected) = (Batch::named("b"), RawArrayBuf::new());
        for document in [flat, doc! {}, doc! { "a": 1, "b": { "c": [1] } }] {
            assert!(batch.push(&document, 1000).unwrap());
            expected.push(encode(&document).unwrap());
        }
        assert!(!batch.push(&doc! { "long": "x".repeat(1000) }, 1000).unwrap());
        let expected = rawdoc! { "cursor": { "b": expected, "id": 7i64, "ns": "a.b" } };
        assert_eq!(batch.into_reply(7, "a.b").unwrap().as_bytes(), expected.as_bytes());
        assert!(Batch::named("b").push(&doc! { "a\0": 1 }, 1000).is_err());
    }
}
