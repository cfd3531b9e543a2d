//! Writes to plain collections that depend on what is stored: compare and set.

use bson::{Bson, Document, doc};
use bytes::Bytes;
use sonde_model::Namespace;

use super::documents::{MAX_PAYLOAD_BYTES, encode_document};
use crate::catalog::Collection;
use crate::error::{Error, Result};
use crate::raft::Refusal;
use crate::record;
use crate::router::Router;
use crate::shard::{Command, InsertGuard, TOMBSTONE};

/// A change to one document, which is made only if the document is as its maker saw it.
pub struct Swap {
    expected: Vec<u8>,
    written: Vec<u8>,
}

impl Swap {
    /// It expects that no document has the `_id`. One without is given an ObjectId.
    pub fn insert(new: Document) -> Result<Self> {
        Self::replace(&Document::new(), new)
    }

    /// Both must have the same `_id`.
    pub fn replace(old: &Document, new: Document) -> Result<Self> {
        Ok(Self { expected: encode(old)?, written: encode_document(new)? })
    }

    pub fn delete(old: &Document) -> Result<Self> {
        let id = old.get("_id").cloned().unwrap_or(Bson::Null);
        Ok(Self { expected: encode(old)?, written: encode(&doc! { TOMBSTONE: id })? })
    }

    /// Whether it writes the very bytes that it expects.
    pub fn is_idle(&self) -> bool {
        self.expected == self.written
    }

    pub fn bytes(&self) -> usize {
        self.expected.len() + self.written.len()
    }
}

fn encode(document: &Document) -> Result<Vec<u8>> {
    document.to_vec().map_err(|error| Error::Invalid(error.to_string()))
}

/// Makes the swaps that find what they expect, and returns the places of the others, ascending.
/// If `stops`, it makes none after the first of those, and returns that one alone.
///
/// Each 4 MiB of swaps is one log entry, or two if some of them are unmet.
pub async fn swap_documents(
    router: &Router,
    collection: &Collection,
    swaps: &[Swap],
    stops: bool,
) -> Result<Vec<usize>> {
    swap(router, collection, swaps, stops, None).await
}

/// To be taken before the search whose misses are inserted. The collection may be missing.
pub async fn insert_guard(router: &Router, name: &Namespace) -> Result<InsertGuard> {
    let Some(collection) = router.find(name).await? else { return Ok(InsertGuard::after(None)) };
    // A shard that the collection has left gives an old guard, which only costs another search.
    let (_, shard) = crate::router::delivery::plain(router, &collection)?;
    Ok(InsertGuard::after(super::changes::last_write(router, shard, collection.id).await?.guard))
}

/// As [`swap_documents`], but every insert is unmet if the guard is broken.
pub async fn swap_guarded(
    router: &Router,
    collection: &Collection,
    swaps: &[Swap],
    guard: Option<InsertGuard>,
) -> Result<Vec<usize>> {
    swap(router, collection, swaps, false, guard).await
}

async fn swap(
    router: &Router,
    collection: &Collection,
    swaps: &[Swap],
    stops: bool,
    guard: Option<InsertGuard>,
) -> Result<Vec<usize>> {
    let (mut unmet, mut next, mut is_partial) = (Vec::new(), 0, false);
    while next < swaps.len() && (unmet.is_empty() || !stops) {
        let (mut page, mut bytes) = (Vec::new(), 0);
        while let Some(swap) = swaps.get(next)
            && (page.is_empty() || bytes + swap.bytes() <= MAX_PAYLOAD_BYTES)
        {
            page.push((next, swap));
            (next, bytes) = (next + 1, bytes + swap.bytes());
        }
        while !page.is_empty() {
            let refused = try_swaps(router, collection, &page, guard).await;
            let refused = refused.map_err(|error| match error {
                Error::Unavailable(why) | Error::Stale(why) if is_partial => {
                    Error::OutcomeUnknown(format!("only some documents were written: {why}"))
                }
                other => other,
            })?;
            let Some(&first) = refused.first() else {
                is_partial = true;
                break;
            };
            if stops {
                unmet = vec![first];
                page.retain(|(at, _)| *at < first);
            } else {
                page.retain(|(at, _)| refused.binary_search(at).is_err());
                unmet.extend(refused);
            }
        }
    }
    unmet.sort_unstable();
    Ok(unmet)
}

/// Makes all the swaps, or none and returns the places of those that are unmet.
async fn try_swaps(
    router: &Router,
    collection: &Collection,
    page: &[(usize, &Swap)],
    guard: Option<InsertGuard>,
) -> Result<Vec<usize>> {
    let mut payload = Vec::new();
    page.iter().for_each(|(_, swap)| payload.extend(&swap.written));
    let written = payload.len() as u32;
    page.iter().for_each(|(_, swap)| payload.extend(&swap.expected));
    let command = Command::SwapDocuments { collection: collection.id, written, guard };
    let (entry, mut retries) = (Bytes::from(record::encode(&command, &payload)?), router.retries());
    loop {
        let (current, shard) = crate::router::delivery::plain(router, collection)?;
        match crate::router::delivery::offer(router, &current, shard, &entry).await? {
            Ok(()) => return Ok(Vec::new()),
            Err(Refusal::Unmet(places)) => {
                return Ok(places
                    .iter()
                    .filter_map(|&at| Some(page.get(at as usize)?.0))
                    .collect());
            }
            Err(Refusal::Error(stale @ Error::Stale(_))) => retries.after(stale).await?,
            Err(refusal) => return Err(refusal.into()),
        }
    }
}
