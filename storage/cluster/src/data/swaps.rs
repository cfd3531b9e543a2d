//! Writes to plain collections that depend on what is stored: compare and set.

use bson::{Bson, Document, doc};
use bytes::Bytes;
use sonde_model::Namespace;

use super::changes::last_write;
use super::documents::{MAX_PAYLOAD_BYTES, encode_document};
use crate::catalog::Collection;
use crate::error::{Error, Result};
use crate::record;
use crate::router::Router;
use crate::router::delivery::{compare_and_set, plain_collection_shard, retry_stale};
use crate::shard::{Command, InsertGuard, TOMBSTONE, split_writes};

/// A change to one document, which is made only if the document is as its maker saw it.
pub struct Swap {
    expected: Vec<u8>,
    written: Vec<u8>,
}

#[derive(Clone, Copy, Default)]
pub struct SwapOptions {
    pub on_mismatch: OnMismatch,
    /// Every insert is a mismatch if this is broken.
    pub guard: Option<InsertGuard>,
}

/// Which swaps are made when one does not find what it expects.
#[derive(Clone, Copy, Default, PartialEq, Eq)]
pub enum OnMismatch {
    /// All the others.
    #[default]
    Skip,
    /// Those before it.
    Stop,
    /// None. So the swaps are one log entry, whatever their size.
    Abort,
}

impl Swap {
    /// Replaces `old` with a document of the same `_id`, or deletes it.
    pub fn new(old: &Document, new: Option<Document>) -> Result<Self> {
        let encode = |it: &Document| it.to_vec().map_err(|error| Error::Invalid(error.to_string()));
        let written = match new {
            Some(new) => encode_document(new)?,
            None => encode(&doc! { TOMBSTONE: old.get("_id") })?,
        };
        Ok(Self { expected: encode(old)?, written })
    }

    /// Expects that no document has the `_id`.
    pub fn insert(new: Document) -> Result<Self> {
        Self::new(&Document::new(), Some(new))
    }

    pub fn id(&self) -> Bson {
        split_writes(&self.written).into_iter().flatten().next().map_or(Bson::Null, |it| it.0)
    }

    /// Whether it writes the very bytes that it expects.
    pub fn is_no_op(&self) -> bool {
        self.expected == self.written
    }

    pub fn bytes(&self) -> usize {
        self.expected.len() + self.written.len()
    }

    pub fn encode_all(swaps: &[Self]) -> Vec<u8> {
        Vec::from_iter(swaps.iter().flat_map(|it| [&it.expected[..], &it.written[..]])).concat()
    }

    pub fn decode_all(mut bytes: &[u8]) -> Result<Vec<Self>> {
        let mut swaps = Vec::new();
        while !bytes.is_empty() {
            let (expected, rest) = record::split_document(bytes)?;
            let (written, rest) = record::split_document(rest)?;
            swaps.push(Self { expected: expected.to_vec(), written: written.to_vec() });
            bytes = rest;
        }
        Ok(swaps)
    }
}

/// To be taken before the search whose misses are inserted. The collection may be missing.
pub async fn insert_guard(router: &Router, name: &Namespace) -> Result<InsertGuard> {
    let Some(collection) = router.find(name).await? else { return Ok(InsertGuard::after(None)) };
    // A shard that the collection has left gives an old guard, which only costs another search.
    let (_, shard) = plain_collection_shard(router, &collection)?;
    Ok(InsertGuard::after(last_write(router, shard, collection.id).await?.guard))
}

/// Returns the indexes of the swaps that did not find what they expect, ascending, or only the first
/// if it stops there. Each 4 MiB of swaps is one log entry, or two if it has a mismatch.
pub async fn swap_documents(
    router: &Router,
    collection: &Collection,
    swaps: &[Swap],
    SwapOptions { on_mismatch, guard }: SwapOptions,
) -> Result<Vec<usize>> {
    let max_bytes = if on_mismatch == OnMismatch::Abort { usize::MAX } else { MAX_PAYLOAD_BYTES };
    let mut rest = swaps.iter().enumerate().peekable();
    let mut mismatches = Vec::new();
    let mut is_partial = false;
    while let Some(first) = rest.next() {
        let mut bytes = first.1.bytes();
        let mut page = vec![first];
        while let Some(next) = rest.next_if(|next| bytes + next.1.bytes() <= max_bytes) {
            bytes += next.1.bytes();
            page.push(next);
        }
        while !page.is_empty() {
            let unmet =
                propose(router, collection, &page, guard).await.map_err(|error| match error {
                    Error::Unavailable(why) if is_partial => {
                        Error::OutcomeUnknown(format!("only some documents were written: {why}"))
                    }
                    other => other,
                })?;
            let Some(&first) = unmet.first() else {
                is_partial = true;
                break;
            };
            match on_mismatch {
                OnMismatch::Abort => return Ok(unmet),
                OnMismatch::Stop => {
                    page.retain(|(at, _)| *at < first);
                    mismatches = vec![first];
                }
                OnMismatch::Skip => {
                    page.retain(|(at, _)| unmet.binary_search(at).is_err());
                    mismatches.extend(unmet);
                }
            }
        }
        if on_mismatch == OnMismatch::Stop && !mismatches.is_empty() {
            break;
        }
    }
    mismatches.sort_unstable();
    Ok(mismatches)
}

/// Makes all the swaps, or none and returns the indexes of the mismatches.
async fn propose(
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
    let entry = Bytes::from(record::encode(&command, &payload)?);
    let attempt = || async {
        let (current, shard) = plain_collection_shard(router, collection)?;
        compare_and_set(router, &current, shard, &entry).await
    };
    let unmet = retry_stale(router, attempt).await?;
    Ok(unmet.iter().filter_map(|&at| Some(page.get(at as usize)?.0)).collect())
}
