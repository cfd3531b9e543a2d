//! Decodes dead letters again, for `sonde rejected replay`.
//!
//! Say a source rejected `{"sensorId": "a", "timestamp": 1}` for lacking `deviceId`, and the user
//! replays with `--device-field sensorId`. `reader.rs` decodes the bytes as if that were the
//! collection's device field, and `rename.rs` moves the value to `deviceId`. [`Replay::decode`]
//! returns the rows with their letters' `_id`s, so that the caller deletes a letter only once its
//! rows are stored.

mod reader;
mod reasons;
mod rename;

use std::collections::BTreeSet;
use std::collections::hash_map::Entry;

use bson::{Bson, Document};
use foldhash::HashMap;
use sonde_cluster::{Catalog, Collection};
use sonde_model::{BatchBuilder, Precision, ReadingsSpec};

use self::reader::Reader;
pub use self::reasons::{Reason, Reasons};
use self::rename::rename;
use crate::decode::reshape::names_id;
use crate::decode::{Decoded, Documents, Rows};
use crate::letters::{Letter, LetterKind, have_one_origin};
use crate::source::record::Source;
use crate::source::settings::SourceSettings;
use crate::{Error, Result};

/// Letters from many senders can have more field names than one write should.
const WRITE_COLUMNS: usize = 1000;

/// The user's corrections to how the messages are read.
#[derive(Clone, Debug, Default)]
pub struct ReplayOptions {
    /// Where they have the collection's device fields, in its order.
    pub device_fields: Vec<String>,
    pub time_field: Option<String>,
    /// These three are in place of their source's. An empty path unwinds nothing.
    pub timezone: Option<String>,
    pub time_unit: Option<Precision>,
    pub unwind: Option<String>,
    /// Whether a migrated document's `_id` becomes a field of its reading.
    pub keeps_id: bool,
    /// Whether to store the readings that pass from a letter whose others do not. It is not the
    /// default, because a source has stored them already, and they may have been corrected since.
    pub is_partial: bool,
}

#[derive(Debug, Default)]
pub struct ReplayReport {
    /// Letters that passed whole.
    pub replayed: u64,
    /// Readings, or documents.
    pub stored: u64,
    /// The letters that stay, by what is wrong with them now.
    pub kept: Reasons,
    /// The letters' topics that no source reads into the collection any more.
    pub orphaned_topics: BTreeSet<String>,
}

pub struct Replay {
    /// The collection's spec, and the same with the messages' field names. `None` if it is plain.
    specs: Option<(ReadingsSpec, ReadingsSpec)>,
    options: ReplayOptions,
    sources: Vec<(String, SourceSettings)>,
    /// By the source's place in `sources`. `None` is for the letters of no source.
    readers: HashMap<Option<usize>, Reader>,
    readings: BatchBuilder,
    documents: Documents,
    pub report: ReplayReport,
}

impl Replay {
    pub fn new(catalog: &Catalog, collection: &Collection, options: ReplayOptions) -> Result<Self> {
        let name = &collection.name;
        let spec = collection.spec.as_ref();
        let names_fields = !options.device_fields.is_empty() || options.time_field.is_some();
        if spec.is_none() && (names_fields || options.is_partial) {
            return Err(Error::Invalid(format!(
                "{name} is a plain collection; leave out --device-field, --time-field and --partial"
            )));
        }
        let specs = spec.cloned().zip(spec.map(|spec| as_named(spec, &options)).transpose()?);
        let sources = catalog.records::<Source>().filter(|source| source.collection == *name);
        let sources = sources
            .map(|it| (it.name.clone(), SourceSettings::from_document(&it.settings)))
            .collect();
        // Making this one checks the options, even if there are no letters.
        let of_migrations = Reader::new(specs.as_ref().map(|(_, named)| named), None, &options)?;
        let readers = HashMap::from_iter([(None, of_migrations)]);
        let (readings, documents, report) = Default::default();
        Ok(Self { specs, options, sources, readers, readings, documents, report })
    }

    /// Writes of the rows that now pass, each with the `_id`s of the letters that hold nothing
    /// else. It blocks.
    pub fn decode(&mut self, letters: &[Document]) -> Result<Vec<(Rows, Vec<Bson>)>> {
        let mut writes = Vec::new();
        let mut replayed = Vec::new();
        for pieces in letters.chunk_by(have_one_origin) {
            let outcome = match Letter::read(pieces) {
                // A migration leaves no settings behind to say where its array should have been.
                Ok(Letter { topic: None, kind: LetterKind::NoArray, reason, .. })
                    if self.options.unwind.is_none() =>
                {
                    Err(reason.into())
                }
                Ok(letter) => {
                    let decoded = self.reader(&letter)?.read(&letter)?;
                    self.add_rows(&letter, decoded)
                }
                Err(why) => Err(why.into()),
            };
            match outcome {
                Ok(()) => replayed.extend(pieces.iter().filter_map(|it| it.get("_id").cloned())),
                Err(why) => self.report.kept.add(&why, pieces.len() as u64),
            }
            if self.readings.batch().columns.len() >= WRITE_COLUMNS {
                writes.push(self.take(std::mem::take(&mut replayed)));
            }
        }
        writes.push(self.take(replayed));
        Ok(writes)
    }

    fn take(&mut self, replayed: Vec<Bson>) -> (Rows, Vec<Bson>) {
        let rows = match &self.specs {
            Some((spec, _)) => {
                Rows::Readings(std::mem::take(&mut self.readings).finish(spec.shard_key))
            }
            None => Rows::Documents(std::mem::take(&mut self.documents)),
        };
        self.report.replayed += replayed.len() as u64;
        self.report.stored += rows.len() as u64;
        (rows, replayed)
    }

    fn reader(&mut self, &Letter { topic, source, .. }: &Letter<'_>) -> Result<&mut Reader> {
        // If its own source is gone, the one added last is the likeliest to be right.
        let reads = |at: &usize| topic.is_some_and(|topic| self.sources[*at].1.reads(topic));
        let is_own = |at: &usize| source == Some(&self.sources[*at].0);
        let at = (0..self.sources.len()).filter(reads).max_by_key(is_own);
        self.report.orphaned_topics.extend(topic.filter(|_| at.is_none()).map(String::from));
        let vacant = match self.readers.entry(at) {
            Entry::Occupied(known) => return Ok(known.into_mut()),
            Entry::Vacant(vacant) => vacant,
        };
        let source = at.map(|at| &self.sources[at].1);
        let named = self.specs.as_ref().map(|(_, named)| named);
        Ok(vacant.insert(Reader::new(named, source, &self.options)?))
    }

    /// Adds a letter's rows to the next write. The error says why the letter stays.
    fn add_rows(&mut self, letter: &Letter<'_>, decoded: Decoded) -> Result<(), String> {
        let Decoded { rows, rejections, skipped } = decoded;
        let refusal = rejections.into_iter().next().map(|rejection| rejection.reason);
        if rows.is_empty() && refusal.is_none() && skipped > 0 {
            return Err("the source's pipeline now drops it".into());
        } else if rows.is_empty() {
            return Err(refusal.unwrap_or_else(|| "it holds no reading".into()));
        }
        if let (Some(why), false) = (&refusal, self.options.is_partial) {
            return Err(format!("{why} (other parts of it pass; --partial stores those)"));
        }
        if letter.kind == LetterKind::WholeMessage && !self.options.is_partial {
            return Err("it is a whole message, part of which may be stored already; --partial \
                        stores all of it again"
                .into());
        }
        match (rows, &self.specs) {
            (Rows::Readings(batch), Some((spec, named))) => {
                let drops_id = letter.topic.is_none() && !self.options.keeps_id;
                for row in 0..batch.len() {
                    let mut reading = batch.document_with_origin(row);
                    rename(&mut reading, named, spec)?;
                    if drops_id && !names_id(spec) {
                        reading.remove("_id");
                    }
                    let pushed = self.readings.push_document(&reading, batch.time[row], spec);
                    pushed.map_err(|why| why.to_string())?;
                }
            }
            (Rows::Readings(_), None) => {}
            (Rows::Documents(mut documents), _) => {
                documents.add_ids(0, |place| replayed_id(letter, place));
                self.documents.append(documents);
            }
        }
        refusal.map_or(Ok(()), Err)
    }
}

/// The collection's spec, with the fields that the messages use.
fn as_named(spec: &ReadingsSpec, options: &ReplayOptions) -> Result<ReadingsSpec> {
    let device_fields = match options.device_fields.len() {
        0 => spec.device_fields.clone(),
        count if count == spec.device_fields.len() => options.device_fields.clone(),
        _ => {
            return Err(Error::Invalid(format!(
                "the collection's device is {}; give one --device-field for each, in that order",
                spec.device_fields.join(", ")
            )));
        }
    };
    let time_field = options.time_field.clone().unwrap_or_else(|| spec.time_field.clone());
    ReadingsSpec::with_optional_device(device_fields, Some(time_field), None, spec.precision)
        .map(|named| ReadingsSpec {
            device_fields: named.device_fields,
            time_field: named.time_field,
            shard_key: named.shard_key,
            ..spec.clone()
        })
        .map_err(|why| Error::Invalid(why.to_string()))
}

/// A document with no `_id` gets one that a second replay would give it again.
fn replayed_id(letter: &Letter<'_>, place: u32) -> Document {
    let mut id = letter.origin.clone();
    id.insert("replayed", place as i32);
    id
}
