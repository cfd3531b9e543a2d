//! A source's raw documents to columnar batches and dead letters.

use std::ops::Range;

use bson::{Bson, Document, RawDocument, RawDocumentBuf, cstr, doc};
use sonde_model::{Batch, Expiry, ReadingsSpec};

use super::fingerprint::{checksum, fnv};
use crate::decode::reshape::Reshape;
use crate::decode::{Decoder, Decoding, Rows};
use crate::letters;

/// Unwinding can make far more readings of one reply than a write should hold.
const PART_READINGS: usize = 60_000;

#[derive(Clone, Debug)]
pub struct Converter {
    /// `None` for a plain collection, whose documents go as they are.
    pub spec: Option<ReadingsSpec>,
    pub(super) reshape: Reshape,
    pub(super) from: String,
    /// A time-series collection's `_id`s may be missing, or repeat.
    pub(super) has_unique_ids: bool,
}

impl Converter {
    /// The readings of some documents, and dead letters for what is not one. `left_out` gives the
    /// places of a document's items to pass over.
    pub(super) fn readings(
        &self,
        documents: &[&RawDocument],
        mut left_out: impl FnMut(&RawDocument) -> Vec<Range<usize>>,
    ) -> (Vec<Batch>, Vec<Document>) {
        // A copy keeps the source's times, even those that look as if they were never set.
        let decoding = Decoding { is_historical: true, ..Decoding::default() };
        let (mut decoder, mut scratch) = (Decoder::with(self.spec.as_ref(), decoding), Vec::new());
        let (mut batches, mut letters) = (Vec::new(), Vec::new());
        let mut finish = |decoder: &mut Decoder| {
            if let Rows::Readings(batch) = decoder.finish().rows
                && !batch.is_empty()
            {
                batches.push(batch);
            }
        };
        for document in documents {
            let left_out = left_out(document);
            let mut item = 0;
            self.reshape.apply(document, &mut scratch, |reading| {
                if left_out.iter().any(|places| places.contains(&(item as usize))) {
                    item += 1;
                    return;
                }
                let refusal = reading.map_or_else(
                    |(bytes, why)| Some((bytes, why.to_string())),
                    |bytes| {
                        decoder.bson(bytes, 0);
                        decoder.rejections().pop().map(|rejection| (bytes, rejection.reason))
                    },
                );
                letters
                    .extend(refusal.map(|(bytes, why)| self.letter(document, item, bytes, &why)));
                item += 1;
                if decoder.rows() == PART_READINGS {
                    finish(&mut decoder);
                }
            });
        }
        finish(&mut decoder);
        (batches, letters)
    }

    /// The same, for a collection with these watermarks.
    pub(super) fn with_expiry(&self, expiry: Expiry) -> Self {
        let mut converter = self.clone();
        converter.spec.iter_mut().for_each(|spec| spec.retention.expiry = expiry);
        converter
    }

    /// A hash of what an update leaves of a document, if that tells it from all others.
    pub(super) fn identity(&self, document: &RawDocument) -> Option<u64> {
        let id = document.get("_id").ok()??;
        let mut identity = RawDocumentBuf::new();
        identity.append(cstr!(""), id);
        if !self.has_unique_ids {
            // An ObjectId that repeats names a device, or an earlier copy of the same reading.
            id.as_object_id()?;
            identity.append(cstr!(""), document.get(&self.spec.as_ref()?.time_field).ok()??);
        }
        Some(fnv(identity.as_bytes()))
    }

    /// Of each of the document's items, up to its last reading.
    pub(super) fn checksums(&self, document: &RawDocument) -> Vec<u64> {
        if self.reshape.unwind.is_none() {
            return vec![checksum(document.as_bytes())];
        }
        let mut items = Vec::new();
        self.reshape.apply(document, &mut Vec::new(), |item| items.push(item.map_or(0, checksum)));
        while items.pop_if(|last| *last == 0).is_some() {}
        items
    }

    /// Its `_id` is its origin, so making it again adds none. It holds the whole `document`, or
    /// just the `reading` if that was unwound from it.
    pub(super) fn letter(
        &self,
        document: &RawDocument,
        item: u32,
        reading: &[u8],
        reason: &str,
    ) -> Document {
        let bytes = if self.reshape.unwind.is_some() { reading } else { document.as_bytes() };
        letters::of_document(self.origin(document, item), bytes, reason)
    }

    fn origin(&self, document: &RawDocument, item: u32) -> Document {
        let id = document.get("_id").ok().flatten().and_then(|id| Bson::try_from(id).ok());
        let has_unique_id = self.has_unique_ids && id.is_some();
        let mut origin = doc! { "from": &self.from, "id": id, "item": item as i32 };
        if !has_unique_id {
            origin.insert("digest", fnv(document.as_bytes()) as i64);
        }
        origin
    }
}

#[cfg(test)]
mod tests {
    use bson::DateTime;

    use super::*;

    #[test]
    fn a_reading_at_the_start_of_a_clock_keeps_its_time() {
        let converter = Converter {
            spec: Some(ReadingsSpec::default()),
            reshape: Reshape { keeps_id: false, shares_id: false, unwind: None },
            from: "a.b".into(),
            has_unique_ids: true,
        };
        let [taken, created] = [946_684_800_000, 1_718_452_800_000].map(DateTime::from_millis);
        let reading = doc! { "deviceId": 1, "timestamp": taken, "createdAt": created };
        let raw = RawDocumentBuf::try_from(&reading).unwrap();
        let (batches, _) = converter.readings(&[&raw], |_| Vec::new());
        assert_eq!(batches[0].document(0), reading);
    }
}
