//! Finds the readings that another of the same device and time overwrote, and keeps them as dead
//! letters.
//!
//! One pass over the source finds the identities that come twice, by their hashes. A second holds
//! each reading of those against what is stored. Readings that were there before the run are in no
//! source, so those are looked up before each write.

use std::hash::BuildHasher;
use std::ops::RangeInclusive;
use std::sync::Arc;

use bson::{Bson, Document, RawDocument, doc};
use foldhash::quality::FixedState;
use foldhash::{HashMap, HashSet};
use futures::{StreamExt, TryStreamExt, stream};
use sonde_model::{Batch, MILLI_NANOS, ReadingsSpec, key, value};

use super::convert::{Converter, Part, digest, letter};
use super::fault::{Result, blocking, retry};
use super::range::Range;
use super::source::{Source, documents};
use super::target::{self, Target};

/// 512 MiB of them. A larger source is gone through in shares.
const MAX_HASHES: u64 = 64 << 20;
/// A look-up can return every pair of its devices and times, so it names few.
const LOOKUP_READINGS: usize = 256;
pub(crate) const OVERWRITTEN: &str = "another document with the same device and time overwrote its \
                                      values; if they are separate series, migrate into a new \
                                      collection with one more --device-field";
const DISPLACED: &str = "this reading was stored earlier, and a migrated document with the same \
                         device and time replaced its values";

#[derive(Clone, Copy, Debug, Default)]
pub(super) struct Collisions {
    pub repeated: u64,
    pub overwritten: u64,
}

pub(super) struct Audit<'a, T> {
    pub source: &'a Source,
    pub target: &'a T,
    pub converter: &'a Arc<Converter>,
    pub spec: &'a ReadingsSpec,
    pub workers: usize,
}

impl<T: Target> Audit<'_, T> {
    pub(super) async fn run(&self, ranges: &[&Range], readings: u64) -> Result<Collisions> {
        let (shares, mut found) = (readings.div_ceil(MAX_HASHES), Collisions::default());
        for share in 0..shares {
            let passes = stream::iter(ranges)
                .map(|&range| retry(async move || self.hashes(range, share, shares).await));
            let mut hashes: Vec<u64> = passes.buffer_unordered(self.workers).try_concat().await?;
            hashes.sort_unstable();
            let repeats = hashes.windows(2).filter(|pair| pair[0] == pair[1]).map(|pair| pair[0]);
            found.repeated += repeats.clone().count() as u64;
            let suspects: &HashSet<u64> = &repeats.collect();
            if suspects.is_empty() {
                continue;
            }
            let passes = stream::iter(ranges)
                .map(|&range| retry(async move || self.keep_overwritten(range, suspects).await));
            let kept: Vec<u64> = passes.buffer_unordered(self.workers).try_collect().await?;
            found.overwritten += kept.iter().sum::<u64>();
        }
        Ok(found)
    }

    async fn hashes(&self, range: &Range, share: u64, shares: u64) -> Result<Vec<u64>> {
        let (mut reader, mut hashes) = (self.source.read(range).await?, Vec::new());
        while let Some(reply) = reader.next().await? {
            let converter = self.converter.clone();
            let parts = blocking(move || Ok(converter.readings(&documents(&reply)?).0)).await?;
            for batch in parts.iter().map(|part| &part.batch) {
                let all = (0..batch.len()).map(|row| hash(batch, row));
                hashes.extend(all.filter(|hash| hash % shares == share));
            }
        }
        Ok(hashes)
    }

    async fn keep_overwritten(&self, range: &Range, suspects: &HashSet<u64>) -> Result<u64> {
        let (mut reader, mut kept) = (self.source.read(range).await?, 0);
        while let Some(reply) = reader.next().await? {
            let (documents, mut letters) = (documents(&reply)?, Vec::new());
            for part in self.converter.readings(&documents).0 {
                let is_suspect = |row: &usize| suspects.contains(&hash(&part.batch, *row));
                let rows: Vec<_> = (0..part.batch.len()).filter(is_suspect).collect();
                for rows in rows.chunks(LOOKUP_READINGS) {
                    let sent: Vec<_> = rows.iter().map(|&row| part.batch.document(row)).collect();
                    let stored = self.stored(&sent).await?;
                    for (&row, mut reading) in rows.iter().zip(sent) {
                        let (origin, bytes) = (part.origins[row], reading.to_vec()?);
                        let mut alike = stored.get(&self.identity(&reading)).into_iter().flatten();
                        // Of two `_id`s the first stays, and that overwrites no value.
                        reading.remove("_id");
                        if !alike.any(|stored| holds(stored, &reading)) {
                            let document = documents[origin.document];
                            letters.push(self.converter.letter(
                                document,
                                origin.item,
                                &bytes,
                                OVERWRITTEN,
                            ));
                        }
                    }
                }
            }
            target::keep(self.target, self.target.name().rejected().as_str(), &letters).await?;
            kept += letters.len() as u64;
        }
        Ok(kept)
    }

    /// The first and last millisecond that the collection has a reading in.
    pub(super) async fn span(&self) -> Result<Option<RangeInclusive<i64>>> {
        let time = format!("${}", self.spec.time_field);
        let ends =
            [doc! { "$group": { "_id": 0, "min": {"$min": &time}, "max": {"$max": &time} } }];
        let name = self.target.name().as_str();
        let found = retry(async || self.target.aggregate(name, &ends).await).await?.pop();
        let end = |name| Some(found.as_ref()?.get_datetime(name).ok()?.timestamp_millis());
        Ok(end("min").zip(end("max")).map(|(min, max)| min..=max))
    }

    /// Dead letters for the stored readings within `span` that would lose a value to a part.
    pub(super) async fn displaced(
        &self,
        part: &Part,
        documents: &[&RawDocument],
        span: &RangeInclusive<i64>,
    ) -> Result<Vec<Document>> {
        let (time, mut letters) = (&part.batch.time, Vec::new());
        let is_within = |row: &usize| span.contains(&time[*row].div_euclid(MILLI_NANOS));
        let mut rows: Vec<_> = (0..time.len()).filter(is_within).collect();
        rows.sort_by_key(|&row| time[row]);
        for rows in rows.chunks(LOOKUP_READINGS) {
            let sent: Vec<_> = rows.iter().map(|&row| part.batch.document(row)).collect();
            let stored = self.stored(&sent).await?;
            for (&row, mut reading) in rows.iter().zip(sent) {
                let mut alike = stored.get(&self.identity(&reading)).into_iter().flatten();
                reading.remove("_id");
                if let Some(old) = alike.find(|old| clashes(old, &reading)) {
                    let origin = part.origins[row];
                    let mut id = self.converter.origin(documents[origin.document], origin.item);
                    let old = old.to_vec()?;
                    id.insert("displaced", digest(&old));
                    letters.push(letter(id, &old, DISPLACED));
                }
            }
        }
        Ok(letters)
    }

    /// What is stored for some readings, by identity. Queries see time to the millisecond, so an
    /// identity may have several.
    async fn stored(&self, readings: &[Document]) -> Result<HashMap<Vec<u8>, Vec<Document>>> {
        let mut filter = Document::new();
        for path in self.paths() {
            let values = readings.iter().filter_map(|reading| value::at(reading, path));
            let distinct: HashMap<_, _> = values.map(|it| (key::of(it), it.clone())).collect();
            filter.insert(path, doc! { "$in": distinct.into_values().collect::<Vec<_>>() });
        }
        let (name, mut stored) = (self.target.name().as_str(), HashMap::<_, Vec<_>>::default());
        for reading in self.target.aggregate(name, &[doc! { "$match": filter }]).await? {
            stored.entry(self.identity(&reading)).or_default().push(reading);
        }
        Ok(stored)
    }

    fn paths(&self) -> impl Iterator<Item = &String> {
        self.spec.identity()
    }

    fn identity(&self, reading: &Document) -> Vec<u8> {
        self.paths().filter_map(|path| value::at(reading, path)).flat_map(key::of).collect()
    }
}

fn hash(batch: &Batch, row: usize) -> u64 {
    FixedState::default().hash_one(batch.identity(row))
}

/// Whether every value of `reading` is in `stored`, with its type.
fn holds(stored: &Document, reading: &Document) -> bool {
    reading.iter().all(|(name, sent)| match (stored.get(name), sent) {
        (Some(Bson::Document(stored)), Bson::Document(sent)) => holds(stored, sent),
        (Some(stored), _) => value::to_bytes(stored).ok() == value::to_bytes(sent).ok(),
        (None, _) => false,
    })
}

/// Whether `reading` has another value in some field of `stored`.
fn clashes(stored: &Document, reading: &Document) -> bool {
    reading.iter().any(|(name, sent)| match (stored.get(name), sent) {
        (Some(Bson::Document(stored)), Bson::Document(sent)) => clashes(stored, sent),
        (Some(stored), _) => key::of(stored) != key::of(sent),
        (None, _) => false,
    })
}
