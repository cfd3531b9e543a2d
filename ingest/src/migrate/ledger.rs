//! A migration's plan and progress, kept in Sonde so that any machine can resume it.
//!
//! `DB.COLL.migration` has a document for each slice, and a header that says how many of them
//! count. The header is written last, so a plan is either whole or absent.

use std::ops::{AddAssign, Bound};

use bson::{Bson, Document, doc};

use super::fault::{Fault, Result, retry};
use super::fingerprint::Fingerprint;
use super::partition::Slice;
use super::range::{Range, Start};
use super::source::number;
use super::target::{self, Target};

/// The header's place among the slices' numbers.
const HEADER: i64 = -1;

#[derive(Clone, Copy, Debug, Default)]
pub(super) struct Tally {
    pub documents: u64,
    /// Readings, or a plain collection's documents.
    pub written: u64,
    pub rejected: u64,
    /// Readings that were left out, since the source is due to delete them.
    pub expired: u64,
    /// A ledger of format 2 has none, and the zeros that stand in match only an empty slice.
    pub fingerprint: Fingerprint,
}

impl AddAssign for Tally {
    fn add_assign(&mut self, other: Self) {
        self.documents += other.documents;
        self.written += other.written;
        self.rejected += other.rejected;
        self.expired += other.expired;
        self.fingerprint += other.fingerprint;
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
        let find =
            [doc! { "$match": { "_id.migration": &migration } }, doc! { "$sort": { "_id": 1 } }];
        let found = retry(async || target.aggregate(&name, &find).await).await?;
        let mut ledger = Self { target, name, migration, entries: Vec::new(), baseline: 0 };
        match found.split_first() {
            Some((header, slices)) if header.contains_key("slices") && !restarts => {
                ledger.load(header, slices).ok_or_else(|| {
                    Fault::Lasting(format!("{} is damaged; run again with --restart", ledger.name))
                })?;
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
            "idsDigest": tally.fingerprint.ids as i64,
            "headsDigest": tally.fingerprint.heads as i64,
            "documentsDigest": tally.fingerprint.documents as i64,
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
    let digest = |name: &str| document.get_i64(name).unwrap_or(0) as u64;
    let tally = Tally {
        documents: field("documents")?,
        written: field("written")?,
        rejected: field("rejected")?,
        expired: field("expired").unwrap_or(0),
        fingerprint: Fingerprint {
            ids: digest("idsDigest"),
            heads: digest("headsDigest"),
            documents: digest("documentsDigest"),
        },
    };
    Some(Entry {
        slice: Slice { range, estimate: field("estimate")?, is_counted: false },
        done: document.get_bool("done").ok()?.then_some(tally),
    })
}
