//! A migration's plan and progress, kept in Sonde so that any machine can resume it.
//!
//! `DB.COLL.migration` has a document for each slice, and a header that says how many of them
//! count. The header is written last, so a plan is either whole or absent. Beside them are pages of
//! the slices' [`Digests`].

use std::cell::Cell;
use std::ops::{AddAssign, Bound};

use bson::spec::BinarySubtype;
use bson::{Binary, Bson, Document, doc};
use serde::{Deserialize, Serialize};

use super::error::{Error, Result, retry};
use super::fingerprint::{DIGEST_BYTES, Digests, fnv};
use super::partition::Slice;
use super::range::Range;
use super::source::number;
use super::target::{self, Target};

/// The header's place among the slices' numbers.
const HEADER: i64 = -1;
const PAGE_BYTES: usize = 65_536 * DIGEST_BYTES;

#[derive(Clone, Copy, Debug, Default, Serialize, Deserialize)]
#[serde(default)]
pub struct Counts {
    /// The source's documents.
    pub documents: u64,
    /// The readings, or plain documents, that they made.
    pub written: u64,
    pub rejected: u64,
    /// Readings that were left out, since the source is due to delete them.
    pub expired: u64,
    /// Of `written`, those that were updated at the source and became dead letters, since the
    /// collection would keep both versions.
    pub outdated: u64,
    /// Format 2 has none, and the zero that stands in matches only an empty slice.
    pub(super) fingerprint: i64,
}

impl AddAssign for Counts {
    fn add_assign(&mut self, other: Self) {
        self.documents += other.documents;
        self.written += other.written;
        self.rejected += other.rejected;
        self.expired += other.expired;
        self.outdated += other.outdated;
        self.fingerprint = self.fingerprint.wrapping_add(other.fingerprint);
    }
}

pub(super) struct Entry {
    /// Its place in the plan.
    pub number: usize,
    pub slice: Slice,
    pub done: Cell<Option<Counts>>,
}

pub(super) struct Checkpoint<'a, T> {
    target: &'a T,
    name: String,
    /// What is copied, from where and how. A run that differs in any of it starts anew.
    migration: String,
    pub entries: Vec<Entry>,
    /// What the collection held before the first run.
    pub baseline: u64,
}

impl<'a, T: Target> Checkpoint<'a, T> {
    pub async fn open(target: &'a T, migration: String, restarts: bool) -> Result<Self> {
        let name = format!("{}.migration", target.name());
        let mut this = Self { target, name, migration, entries: Vec::new(), baseline: 0 };
        let found = this.find(this.id(HEADER), this.id(i64::MAX)).await?;
        let header = found.first().cloned().unwrap_or_default();
        this.baseline = match number(header.get("baseline")) {
            Some(baseline) => baseline,
            None => target::count(target).await?,
        };
        let slices = number(header.get("slices")).and_then(|count| found.get(1..=count as usize));
        match slices.and_then(|slices| slices.iter().enumerate().map(parse).collect()) {
            Some(entries) => this.entries = entries,
            None if header.contains_key("slices") && !restarts => {
                let why = format!("{} is damaged; run again with --restart", this.name);
                return Err(Error::Permanent(why));
            }
            None => this.save_from(0).await?,
        }
        if restarts {
            // A restart keeps the plan, since the digests go by its slices.
            this.entries.iter().for_each(|entry| entry.done.set(None));
            this.save_from(0).await?;
        }
        Ok(this)
    }

    async fn find(&self, first: Document, last: Document) -> Result<Vec<Document>> {
        let within = doc! { "$match": { "_id": { "$gte": first, "$lte": last } } };
        let find = [within, doc! { "$sort": { "_id": 1 } }];
        retry(async || self.target.aggregate(&self.name, &find).await).await
    }

    pub async fn digests(&self, entry: &Entry) -> Result<Digests> {
        let pages = self.find(self.page_id(entry, i64::MIN), self.page_id(entry, i64::MAX)).await?;
        Ok(Digests::parse(pages.iter().flat_map(|page| page.get_binary_generic("records"))))
    }

    pub async fn add_digests(&self, entry: &Entry, digests: &[u8]) -> Result<()> {
        let pages = digests.chunks(PAGE_BYTES).map(|page| {
            let digests = Binary { subtype: BinarySubtype::Generic, bytes: page.into() };
            doc! { "_id": self.page_id(entry, fnv(page) as i64), "records": digests }
        });
        target::store(self.target, &self.name, &Vec::from_iter(pages)).await
    }

    /// Where each plan ended, for each type, oldest first.
    pub fn cutoffs(&self) -> Vec<Bson> {
        let ranges = self.entries.iter().map(|entry| &entry.slice.range);
        ranges.filter(|range| is_cutoff(range)).filter_map(Range::max).cloned().collect()
    }

    pub async fn extend(&mut self, slices: Vec<Slice>) -> Result<()> {
        let first = self.entries.len();
        let entry = |(number, slice)| Entry { number, slice, done: Cell::new(None) };
        self.entries.extend((first..).zip(slices).map(entry));
        self.save_from(first).await
    }

    pub async fn mark_done(&self, entry: &Entry, counts: Counts) -> Result<()> {
        entry.done.set(Some(counts));
        target::store(self.target, &self.name, &[self.document(entry)?]).await
    }

    /// Writes the entries from `first` on, and then the header.
    async fn save_from(&self, first: usize) -> Result<()> {
        let entries = self.entries[first..].iter().map(|entry| self.document(entry));
        target::store(self.target, &self.name, &entries.collect::<Result<Vec<_>>>()?).await?;
        let header = doc! {
            "_id": self.id(HEADER),
            "slices": self.entries.len() as i64,
            "baseline": self.baseline as i64,
        };
        target::store(self.target, &self.name, &[header]).await
    }

    fn id(&self, slice: i64) -> Document {
        doc! { "migration": &self.migration, "slice": slice }
    }

    fn page_id(&self, entry: &Entry, hash: i64) -> Document {
        doc! { "recordsOf": self.id(entry.number as i64), "hash": hash }
    }

    fn document(&self, entry: &Entry) -> Result<Document> {
        let Slice { range, estimate, .. } = &entry.slice;
        let mut document = doc! {
            "_id": self.id(entry.number as i64),
            "min": &range.min,
            "start": bson::serialize_to_bson(&range.start)?,
            "max": range.max().cloned(),
            "isCutOff": is_cutoff(range),
            "estimate": *estimate as i64,
            "done": entry.done.get().is_some(),
        };
        document.extend(bson::serialize_to_document(&entry.done.get().unwrap_or_default())?);
        Ok(document)
    }
}

/// Only a type's last slice includes its end.
fn is_cutoff(range: &Range) -> bool {
    matches!(range.end, Bound::Included(_))
}

fn parse((place, document): (usize, &Document)) -> Option<Entry> {
    let mut fields = document.clone();
    let (min, max) = (fields.remove("min")?, fields.remove("max")?);
    let start = bson::deserialize_from_bson(fields.remove("start")?).ok()?;
    let is_cutoff = fields.get_bool("isCutOff").ok()?;
    let end = if is_cutoff { Bound::Included(max) } else { Bound::Excluded(max) };
    let estimate = number(fields.get("estimate"))?;
    let slice = Slice { range: Range { min, start, end }, estimate, is_counted: false };
    let done =
        fields.get_bool("done").ok()?.then_some(bson::deserialize_from_document(fields).ok()?);
    Some(Entry { number: place, slice, done: Cell::new(done) })
}
