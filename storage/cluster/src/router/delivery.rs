//! Divides writes by the chunk map, and delivers each part to the shard that owns it.

use std::collections::VecDeque;
use std::sync::Arc;

use bytes::Bytes;
use sonde_engine::{decode_batch, encode_batch};
use sonde_model::{Batch, ChunkMap, KeyRange, Projection, ReadingsSpec, ShardId};

use super::Router;
use crate::catalog::Collection;
use crate::error::{Error, Result, blocking};
use crate::raft::{Refusal, Reply};
use crate::record;
use crate::shard::{Command, Fence, Ownership};

/// A larger batch becomes several entries.
const MAX_ENTRY_BYTES: usize = 32 << 20;

/// A shard's entries for one write, in order.
type Entries = (ShardId, Vec<Bytes>);

/// The collection in this node's cached catalog, which may be behind.
pub(crate) fn cached_collection(
    router: &Router,
    collection: &Collection,
) -> Result<Arc<Collection>> {
    let catalog = router.catalog();
    let same = catalog.collection(&collection.name).filter(|now| now.id == collection.id);
    let dropped = || Error::NotFound(format!("{} has been dropped", collection.name));
    same.cloned().ok_or_else(dropped)
}

/// Applies entries in order. One that its shard no longer owns is divided by a newer map.
pub(crate) async fn deliver(
    router: &Router,
    collection: &Collection,
    (shard, entries): Entries,
) -> Result<()> {
    let mut queue: VecDeque<_> = entries.into_iter().map(|entry| (shard, entry)).collect();
    let (mut retries, mut is_partial) = (router.retries(), false);
    while let Some((shard, entry)) = queue.pop_front() {
        let reply = propose_to_shard(router, collection, shard, &entry).await;
        let stale = match reply.and_then(|reply| Ok(reply?)) {
            Ok(()) => {
                is_partial = true;
                continue;
            }
            Err(stale @ Error::Stale(_)) => stale,
            Err(error) => return Err(unknown_if_partial(is_partial, error)),
        };
        retries.after(stale).await.map_err(|error| unknown_if_partial(is_partial, error))?;
        let current = cached_collection(router, collection)?;
        for (shard, entries) in blocking(move || reroute(&current, entry)).await?.into_iter().rev()
        {
            entries.into_iter().rev().for_each(|entry| queue.push_front((shard, entry)));
        }
    }
    Ok(())
}

/// Proposes an entry to one shard. If the shard has not heard of the collection, it is told, and
/// the entry is proposed again.
pub(crate) async fn propose_to_shard(
    router: &Router,
    collection: &Collection,
    shard: ShardId,
    entry: &Bytes,
) -> Result<Reply> {
    let mut reply: Reply = router.submit(shard, entry.clone()).await?;
    if let Err(Refusal::Unadopted) = reply {
        router.latest_or_cached_catalog().await;
        adopt(router, &*cached_collection(router, collection)?, shard).await?;
        reply = router.submit(shard, entry.clone()).await?;
    }
    Ok(reply)
}

/// Offers an entry of conditional changes. The shard makes all of them, or none and gives the
/// indexes of those that did not find what they expect.
pub(crate) async fn compare_and_set(
    router: &Router,
    collection: &Collection,
    shard: ShardId,
    entry: &Bytes,
) -> Result<Vec<u32>> {
    match propose_to_shard(router, collection, shard, entry).await? {
        Err(Refusal::Unmet(indexes)) => Ok(indexes),
        reply => Ok(reply.map(|()| Vec::new())?),
    }
}

/// Repeats an attempt, with a newer chunk map, for as long as a shard refuses it as stale.
pub(crate) async fn retry_stale<T, F>(router: &Router, attempt: impl Fn() -> F) -> Result<T>
where
    F: Future<Output = Result<T>>,
{
    let mut retries = router.retries();
    loop {
        match attempt().await {
            Err(stale @ Error::Stale(_)) => retries.after(stale).await?,
            outcome => return outcome,
        }
    }
}

/// Tells a shard which of a new collection's chunks it owns. An old map is safe: only a migration
/// changes those, and a migration tells both of its shards first.
pub(crate) async fn adopt(router: &Router, collection: &Collection, shard: ShardId) -> Result<()> {
    let ownership = Ownership {
        collection: collection.id,
        shard_key: collection.spec.as_ref().map(|spec| spec.shard_key),
        on_conflict: collection.spec.as_ref().map(|spec| spec.on_conflict).unwrap_or_default(),
        ranges: KeyRange::union(chunk_map(collection)?.on(shard).cloned().collect()),
    };
    router.command(shard, &Command::Adopt { ownership }).await
}

pub(crate) fn plain_collection_shard(
    router: &Router,
    collection: &Collection,
) -> Result<(Arc<Collection>, ShardId)> {
    if collection.spec.is_some() {
        return Err(Error::Invalid(format!("{} holds readings, not documents", collection.name)));
    }
    let collection = cached_collection(router, collection)?;
    let shard = chunk_map(&collection)?.chunks()[0].shard;
    Ok((collection, shard))
}

/// "Not written" is true of a whole write only if it is true of every part.
pub(crate) fn unknown_if_partial(is_partial: bool, error: Error) -> Error {
    match error {
        Error::Unavailable(why) if is_partial => Error::OutcomeUnknown(format!(
            "outcome unknown: part of the write may be stored, and part was {why}"
        )),
        other => other,
    }
}

/// For a write that does not depend on what is stored, and so may be repeated.
pub(crate) fn advise_resending(error: Error) -> Error {
    match error {
        Error::OutcomeUnknown(why) => {
            Error::OutcomeUnknown(format!("{why}. Sending readings again is harmless"))
        }
        other => other,
    }
}

fn reroute(collection: &Collection, entry: Bytes) -> Result<Vec<Entries>> {
    match record::decode(&entry)? {
        (Command::WriteReadings { fence, .. }, payload) => {
            split(collection, &decode_batch(payload)?, Some(entry.slice_ref(payload)), fence)
        }
        _ => Ok(vec![(chunk_map(collection)?.chunks()[0].shard, vec![entry])]),
    }
}

pub(crate) fn readings_spec(collection: &Collection) -> Result<&ReadingsSpec> {
    let plain =
        || Error::Invalid(format!("{} is a plain collection, not readings", collection.name));
    collection.spec.as_ref().ok_or_else(plain)
}

/// Unlike [`Collection::map`], it fails as retryable, since the first write makes the chunks.
pub(crate) fn chunk_map(collection: &Collection) -> Result<&ChunkMap> {
    let uncut = || Error::Unavailable(format!("{} has no chunks yet; try again", collection.name));
    collection.chunks.as_ref().ok_or_else(uncut)
}

/// Encodes a batch as log entries for each shard that owns a part of it.
pub(crate) fn split(
    collection: &Collection,
    batch: &Batch,
    encoded: Option<Bytes>,
    fence: Option<Fence>,
) -> Result<Vec<Entries>> {
    let command = Command::WriteReadings { collection: collection.id, fence };
    let entry = |payload: &[u8]| Ok(Bytes::from(record::encode(&command, payload)?));
    let (map, pieces) = (chunk_map(collection)?, batch.heap_bytes().div_ceil(MAX_ENTRY_BYTES));
    let only = map.chunks()[0].shard;
    if pieces == 1 && map.chunks().iter().all(|chunk| chunk.shard == only) {
        let payload = encoded.unwrap_or_else(|| encode_batch(batch).into());
        return Ok(vec![(only, vec![entry(&payload)?])]);
    }
    let parts = map.route(readings_spec(collection)?.shard_key, batch);
    let parts =
        parts.ok_or_else(|| Error::Invalid("a device has no place in the shard key".into()))?;
    let encode = |rows: &[u32]| entry(&encode_batch(&batch.take(rows, &Projection::All)));
    let entries = |(shard, rows): (ShardId, Vec<u32>)| {
        Ok((shard, rows.chunks(batch.len().div_ceil(pieces)).map(encode).collect::<Result<_>>()?))
    };
    parts.into_iter().map(entries).collect()
}
