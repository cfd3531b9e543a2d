//! A source's raw documents to columnar batches and dead letters.

use bson::{Bson, Document, RawDocument, RawDocumentBuf, cstr, doc};
use sonde_model::{Batch, Expiry, OnConflict, ReadingsSpec};

use super::fingerprint::{Digests, checksum, fnv};
use crate::decode::reshape::Reshape;
use crate::decode::{Decoder, Decoding, Rows};
use crate::letters;

/// Unwinding can make far more readings of one reply than a write should hold.
const BATCH_READINGS: usize = 60_000;

#[derive(Clone, Debug)]
pub struct Converter {
    /// `None` for a plain collection, whose documents go as they are.
    pub spec: Option<ReadingsSpec>,
    pub(super) reshape: Reshape,
    pub(super) from: String,
    /// A time-series collection's `_id`s may be missing, or repeat.
    pub(super) has_unique_ids: bool,
}

#[derive(Default)]
pub(super) struct Converted {
    pub batches: Vec<Batch>,
    pub letters: Vec<Document>,
    /// The encoded digests of what was never copied before.
    pub digests: Vec<u8>,
    /// Readings that were left out, since they were copied before with other values.
    pub outdated: u64,
}

impl Converter {
    /// Makes readings of some documents, and dead letters of what is not one. `copied` has the
    /// digests of earlier copies.
    pub(super) fn convert(&self, documents: &[&RawDocument], copied: &Digests) -> Converted {
        // A copy keeps the source's times, even those that look as if they were never set.
        let decoding = Decoding { is_historical: true, ..Decoding::default() };
        let mut decoder = Decoder::with(self.spec.as_ref(), decoding);
        let mut scratch = Vec::new();
        let mut out = Converted::default();
        let finish = |decoder: &mut Decoder| match decoder.finish().rows {
            Rows::Readings(batch) if !batch.is_empty() => Some(batch),
            _ => None,
        };
        for document in documents {
            let outdated = self.identity(document).map_or_else(Vec::new, |id| {
                copied.outdated(id, &self.checksums(document), &mut out.digests)
            });
            out.outdated += outdated.iter().map(|places| places.len() as u64).sum::<u64>();
            let mut item = 0;
            self.reshape.apply(document, &mut scratch, |reading| {
                let rejected = match reading {
                    _ if outdated.iter().any(|places| places.contains(&item)) => None,
                    Err((bytes, why)) => Some((bytes, why.to_string())),
                    Ok(bytes) => {
                        decoder.bson(bytes, 0);
                        decoder.rejections().pop().map(|rejection| (bytes, rejection.reason))
                    }
                };
                if let Some((bytes, why)) = rejected {
                    out.letters.push(self.letter(document, item, bytes, &why));
                }
                item += 1;
                if decoder.rows() == BATCH_READINGS {
                    out.batches.extend(finish(&mut decoder));
                }
            });
        }
        out.batches.extend(finish(&mut decoder));
        out
    }

    /// The same, for a collection with these watermarks.
    pub(super) fn with_expiry(&self, expiry: Expiry) -> Self {
        let mut converter = self.clone();
        converter.spec.iter_mut().for_each(|spec| spec.retention.expiry = expiry);
        converter
    }

    /// A hash of what an update leaves of a document. `None` if that does not tell it from all
    /// others, or if the collection merges an update and so needs no digests.
    fn identity(&self, document: &RawDocument) -> Option<u64> {
        let spec = self.spec.as_ref().filter(|spec| spec.on_conflict == OnConflict::Keep)?;
        let id = document.get("_id").ok()??;
        let mut identity = RawDocumentBuf::new();
        identity.append(cstr!(""), id);
        if !self.has_unique_ids {
            // An ObjectId that repeats names a device, or an earlier copy of the same reading.
            id.as_object_id()?;
            identity.append(cstr!(""), document.get(&spec.time_field).ok()??);
        }
        Some(fnv(identity.as_bytes()))
    }

    /// The checksum of each of the document's items, up to its last reading.
    fn checksums(&self, document: &RawDocument) -> Vec<u64> {
        if self.reshape.unwind.is_none() {
            return vec![checksum(document.as_bytes())];
        }
        let mut items = Vec::new();
        self.reshape.apply(document, &mut Vec::new(), |item| items.push(item.map_or(0, checksum)));
        while items.pop_if(|last| *last == 0).is_some() {}
        items
    }

    /// The dead letter for the whole `document`, or for just the `reading` if that was unwound.
    pub(super) fn letter(
        &self,
        document: &RawDocument,
        item: usize,
        reading: &[u8],
        why: &str,
    ) -> Document {
        let id = document.get("_id").ok().flatten().and_then(|id| Bson::try_from(id).ok());
        let has_unique_id = self.has_unique_ids && id.is_some();
        let mut origin = doc! { "from": &self.from, "id": id, "item": item as i32 };
        if !has_unique_id {
            origin.insert("digest", fnv(document.as_bytes()) as i64);
        }
        let bytes = if self.reshape.unwind.is_some() { reading } else { document.as_bytes() };
        letters::of_document(origin, bytes, why)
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
        let batches = converter.convert(&[&raw], &Digests::default()).batches;
        assert_eq!(batches[0].document(0), reading);
    }
}
