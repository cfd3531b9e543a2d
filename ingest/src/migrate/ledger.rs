//! A migration's plan and progress, kept in Sonde so that any machine can resume it.
//!
//! `DB.COLL.migration` has a document for each slice, and a header that says how many of them
//! count. The header is written last, so a plan is either whole or absent. Beside them are
//! pages of the slices' [`Records`].

use std::ops::{AddAssign, Bound};

use bson::spec::BinarySubtype;
use bson::{Binary, Bson, Document, doc};

use super::fault::{Fault, Result, retry};
use super::fingerprint::{RECORD_BYTES, Records, fnv};
use super::partition::Slice;
use super::range::{Range, Start};
use super::source::number;
use super::target::{self, Target};

/// The header's place among the slices' numbers.
const HEADER: i64 = -1;
const PAGE_BYTES: usize = 65_536 * RECORD_BYTES;

#[derive(Clone, Copy, Debug, Default)]
pub(super) struct Tally {
    pub documents: u64,
    /// Readings, or a plain collection's documents.
    pub written: u64,
    pub rejected: u64,
    /// Readings that were left out, since the source is due to delete them.
    pub expired: u64,
    /// Of `written`, those whose earlier values stay, since they were updated after a copy.
    pub outdated: u64,
    /// A ledger of format 2 has none, and the zero that stands in matches only an empty slice.
    pub fingerprint: u64,
}

impl AddAssign for Tally {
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
    pub slice: Slice,
    pub done: Option<Tally>,
}

pub(super) struct Ledger<'a, T> {
    target: &'a T,
    name: String,
    /// What is copied, from where and how. A run that differs in any of it starts anew.
    migration: String,
    pub entries: Vec<Entry>,
    /// What the collection held before the first run.
    pub baseline: u64,
}

impl<'a, T: Target> Ledger<'a, T> {
    pub(super) async fn open(target: &'a T, migration: String, restarts: bool) -> Result<Self> {
        let name = format!("{}.migration", target.name());
        let mut ledger = Self { target, name, migration, entries: Vec::new(), baseline: 0 };
        let found = ledger.find(ledger.id(HEADER), ledger.id(i64::MAX)).await?;
        match found.split_first() {
            // A restart keeps the plan, since the records go by its slices.
            Some((header, slices)) if ledger.load(header, slices).is_some() => {
                if restarts {
                    ledger.entries.iter_mut().for_each(|entry| entry.done = None);
                    ledger.save_unfinished(0).await?;
                }
            }
            Some((header, _)) if header.contains_key("slices") && !restarts => {
                let why = format!("{} is damaged; run again with --restart", ledger.name);
                return Err(Fault::Lasting(why));
            }
            earlier => {
                ledger.baseline =
                    match earlier.and_then(|(header, _)| number(header.get("baseline"))) {
                        Some(baseline) => baseline,
                        None => target::stored(target).await?,
                    };
                ledger.save_header().await?;
            }
        }
        Ok(ledger)
    }

    async fn find(&self, first: Document, last: Document) -> Result<Vec<Document>> {
        let within = doc! { "$match": { "_id": { "$gte": first, "$lte": last } } };
        let find = [within, doc! { "$sort": { "_id": 1 } }];
        retry(async || self.target.aggregate(&self.name, &find).await).await
    }

    pub(super) async fn records(&self, slice: usize) -> Result<Records> {
        let pages = self.find(self.page_id(slice, i64::MIN), self.page_id(slice, i64::MAX)).await?;
        Ok(Records::parse(pages.iter().flat_map(|page| page.get_binary_generic("records"))))
    }

    pub(super) async fn add_records(&self, slice: usize, records: &[u8]) -> Result<()> {
        let pages = records.chunks(PAGE_BYTES).map(|page| {
            let records = Binary { subtype: BinarySubtype::Generic, bytes: page.into() };
            doc! { "_id": self.page_id(slice, fnv(page) as i64), "records": records }
        });
        target::keep(self.target, &self.name, &Vec::from_iter(pages)).await
    }

    fn page_id(&self, slice: usize, hash: i64) -> Document {
        doc! { "recordsOf": self.id(slice as i64), "hash": hash }
    }

    fn load(&mut self, header: &Document, slices: &[Document]) -> Option<()> {
        let field = |name: &str| number(header.get(name));
        self.baseline = field("baseline")?;
        let slices = slices.get(..field("slices")? as usize)?;
        self.entries = slices.iter().map(parse).collect::<Option<_>>()?;
        Some(())
    }

    /// Where each plan ended, for each type, oldest first.
    pub(super) fn cutoffs(&self) -> Vec<Bson> {
        let ends = self.entries.iter().filter_map(|entry| match &entry.slice.range.end {
            Bound::Included(max) => Some(max.clone()),
            _ => None,
        });
        ends.collect()
    }

    pub(super) fn total(&self) -> Tally {
        let mut total = Tally::default();
        self.entries.iter().filter_map(|entry| entry.done).for_each(|tally| total += tally);
        total
    }

    pub(super) async fn extend(&mut self, slices: Vec<Slice>) -> Result<()> {
        let first = self.entries.len();
        self.entries.extend(slices.into_iter().map(|slice| Entry { slice, done: None }));
        self.save_unfinished(first).await
    }

    async fn save_unfinished(&self, first: usize) -> Result<()> {
        let added: Vec<_> = (first..self.entries.len()).map(|at| self.document(at, None)).collect();
        target::keep(self.target, &self.name, &added).await?;
        self.save_header().await
    }

    pub(super) async fn save_done(&self, slice: usize, tally: Tally) -> Result<()> {
        target::keep(self.target, &self.name, &[self.document(slice, Some(tally))]).await
    }

    async fn save_header(&self) -> Result<()> {
        let header = doc! {
            "_id": self.id(HEADER),
            "slices": self.entries.len() as i64,
            "baseline": self.baseline as i64,
        };
        target::keep(self.target, &self.name, &[header]).await
    }

    fn id(&self, slice: i64) -> Document {
        doc! { "migration": &self.migration, "slice": slice }
    }

    fn document(&self, at: usize, done: Option<Tally>) -> Document {
        let Slice { range, estimate, .. } = &self.entries[at].slice;
        let tally = done.unwrap_or_default();
        doc! {
            "_id": self.id(at as i64),
            "min": &range.min,
            "start": match range.start {
                Start::At => "at",
                Start::After => "after",
                Start::Open => "open",
            },
            "max": range.max().cloned(),
            "isCutOff": matches!(range.end, Bound::Included(_)),
            "estimate": *estimate as i64,
            "done": done.is_some(),
            "documents": tally.documents as i64,
            "written": tally.written as i64,
            "rejected": tally.rejected as i64,
            "expired": tally.expired as i64,
            "outdated": tally.outdated as i64,
            "fingerprint": tally.fingerprint as i64,
        }
    }
}

fn parse(document: &Document) -> Option<Entry> {
    let field = |name: &str| number(document.get(name));
    let start = match document.get_str("start").ok()? {
        "at" => Start::At,
        "after" => Start::After,
        "open" => Start::Open,
        _ => return None,
    };
    let (min, max) = (document.get("min")?.clone(), document.get("max")?.clone());
    let is_cutoff = document.get_bool("isCutOff").ok()?;
    let end = if is_cutoff { Bound::Included(max) } else { Bound::Excluded(max) };
    let range = Range { min, start, end };
    let tally = Tally {
        documents: field("documents")?,
        written: field("written")?,
        rejected: field("rejected")?,
        expired: field("expired").unwrap_or(0),
        outdated: field("outdated").unwrap_or(0),
        fingerprint: document.get_i64("fingerprint").unwrap_or(0) as u64,
    };
    Some(Entry {
        slice: Slice { range, estimate: field("estimate")?, is_counted: false },
        done: document.get_bool("done").ok()?.then_some(tally),
    })
}
