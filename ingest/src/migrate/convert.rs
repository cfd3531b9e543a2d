//! A source's raw documents to columnar batches and dead letters.

use std::cell::LazyCell;
use std::collections::BTreeSet;

use bson::{Bson, Document, RawBsonRef, RawDocument, RawDocumentBuf, cstr, doc};
use sonde_model::{Batch, Expiry, OnConflict, ReadingsSpec};

use super::fingerprint::{Digest, Digests, checksum, fnv};
use crate::decode::reshape::Reshape;
use crate::decode::{Decoder, Decoding, Rows};
use crate::letters;

/// Unwinding can make far more readings of one reply than a write should hold.
const BATCH_READINGS: usize = 60_000;
const OUTDATED: &str = "it was updated at the source after it was copied, and both versions would \
                        count; delete the earlier reading, and replay this one";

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
    /// The encoded digests of the readings that were never copied before.
    pub digests: Vec<u8>,
    /// How many of the letters are readings that were copied before with other values.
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
            let id = self.identity(document);
            let present = LazyCell::new(|| self.digests(id, document));
            let mut item = 0;
            self.reshape.apply(document, &mut scratch, |reading| {
                match reading {
                    Err((bytes, why)) => {
                        out.letters.push(self.letter(document, item, bytes, &why.to_string()));
                    }
                    Ok(bytes) => {
                        let digest = id.map(|id| self.digest(id, bytes));
                        let new = digest.filter(|&digest| !copied.contains(digest));
                        // It is an update if it has taken the place of a reading that was copied.
                        let is_gone = |earlier| !present.contains(&earlier);
                        if new.is_some_and(|new| copied.with_key(new.key).any(is_gone)) {
                            out.outdated += 1;
                            out.letters.push(self.outdated_letter(document, item, bytes));
                        } else {
                            decoder.bson(bytes, 0);
                            match decoder.rejections().pop() {
                                Some(it) => {
                                    out.letters
                                        .push(self.letter(document, item, bytes, &it.reason));
                                }
                                None => {
                                    out.digests.extend(new.into_iter().flat_map(Digest::to_bytes))
                                }
                            }
                        }
                    }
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

    /// The digest of a reading of the document whose identity is `id`. Items of a bucket are told
    /// apart by their times, since their positions can change.
    fn digest(&self, id: u64, reading: &[u8]) -> Digest {
        let time = || {
            let spec = self.spec.as_ref().filter(|_| self.reshape.unwind.is_some())?;
            let whole = RawBsonRef::Document(RawDocument::from_bytes(reading).ok()?);
            spec.time_field
                .split('.')
                .try_fold(whole, |it, name| it.as_document()?.get(name).ok()?)
        };
        let key = time().map_or(id, |time| {
            let mut key = RawDocumentBuf::new();
            key.append(cstr!(""), RawBsonRef::Int64(id as i64));
            key.append(cstr!(""), time);
            fnv(key.as_bytes())
        });
        Digest { key, checksum: checksum(reading) }
    }

    /// The digests of all of a document's readings.
    fn digests(&self, id: Option<u64>, document: &RawDocument) -> BTreeSet<Digest> {
        let mut all = BTreeSet::new();
        self.reshape.apply(document, &mut Vec::new(), |item| {
            all.extend(id.zip(item.ok()).map(|(id, reading)| self.digest(id, reading)));
        });
        all
    }

    /// Each version has a letter of its own, so that none replaces another at the same position.
    fn outdated_letter(&self, document: &RawDocument, item: usize, reading: &[u8]) -> Document {
        let mut letter = self.letter(document, item, reading, OUTDATED);
        if let Ok(origin) = letter.get_document_mut("_id") {
            origin.insert("digest", fnv(reading) as i64);
        }
        letter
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

    /// Copies each version of one document in turn. Gives each copy's new readings, its dead
    /// letters, and how many of those are outdated.
    fn copy_versions(unwind: Option<&str>, versions: &[Document]) -> Vec<(usize, usize, u64)> {
        let converter = Converter {
            spec: Some(ReadingsSpec::default()),
            reshape: Reshape { keeps_id: false, shares_id: false, unwind: unwind.map(Into::into) },
            from: "a.b".into(),
            has_unique_ids: true,
        };
        let mut pages = Vec::new();
        let copy = |version: &Document| {
            let raw = RawDocumentBuf::try_from(version).unwrap();
            let out = converter.convert(&[&raw], &Digests::parse(pages.iter()));
            let counts = (out.digests.len() / size_of::<Digest>(), out.letters.len(), out.outdated);
            pages.push(out.digests);
            counts
        };
        versions.iter().map(copy).collect()
    }

    fn time(second: i64) -> DateTime {
        DateTime::from_millis(1_718_452_800_000 + 1000 * second)
    }

    #[test]
    fn a_document_that_was_rejected_is_copied_once_it_is_fixed() {
        let times: [Bson; 3] = ["never".into(), time(0).into(), time(1).into()];
        let versions = times.map(|time| doc! { "_id": 0, "deviceId": 1, "timestamp": time });
        assert_eq!(copy_versions(None, &versions), [(0, 1, 0), (1, 0, 0), (0, 1, 1)]);
    }

    #[test]
    fn a_buckets_items_are_recognised_wherever_they_lie() {
        let bucket = |items: &[(i64, i32)]| {
            let item = |&(second, n): &(i64, i32)| doc! { "timestamp": time(second), "n": n };
            doc! { "_id": 0, "deviceId": 1, "items": Vec::from_iter(items.iter().map(item)) }
        };
        let versions = [
            bucket(&[(0, 0), (2, 0)]),
            bucket(&[(0, 0), (1, 0), (2, 0)]),
            bucket(&[(1, 0), (2, 0), (3, 0)]),
            bucket(&[(1, 0), (2, 0), (3, 0), (3, 1)]),
            bucket(&[(1, 9), (2, 0), (3, 0), (3, 1)]),
        ];
        let expected = [(2, 0, 0), (1, 0, 0), (1, 0, 0), (1, 0, 0), (0, 1, 1)];
        assert_eq!(copy_versions(Some("items"), &versions), expected);
    }
}
