//! Splitting readings by chunk and proposing them to their shards.

use std::collections::VecDeque;
use std::sync::Arc;

use bytes::Bytes;
use futures::future::join_all;
use sonde_engine::{decode_batch, encode_batch};
use sonde_model::{Batch, ChunkMap, KeyRange, Projection, ReadingsSpec, ShardId};

use super::Router;
use crate::catalog::{Change, Collection};
use crate::error::{Error, Result, blocking};
use crate::raft::{Refusal, Reply};
use crate::record;
use crate::shard::{Command, Fence, Holding};

/// A larger batch becomes several entries.
const MAX_ENTRY_BYTES: usize = 32 << 20;
/// A batch this small is encoded in less time than it takes to hand it to another thread and back.
const INLINE_BYTES: usize = 64 << 10;

/// A shard's entries for one write, in order.
type Entries = (ShardId, Vec<Bytes>);

impl Router {
    /// Returns once the readings are durable, and waits first if memory is full. A writer that
    /// keeps one call in flight has its batches applied in order.
    ///
    /// The first write to a ranged key cuts it, so it should be a fair sample of the devices.
    pub async fn write_readings(&self, collection: &Collection, batch: Batch) -> Result<()> {
        self.write_batch(collection, batch, None).await
    }

    /// The same for a batch that another process encoded. Returns how many rows it had.
    pub async fn write_encoded(&self, collection: &Collection, encoded: Bytes) -> Result<usize> {
        let (spec, bytes) = (readings_spec(collection)?.clone(), encoded.clone());
        let batch = blocking(move || {
            let batch = decode_batch(&bytes).map_err(|error| Error::Invalid(error.to_string()))?;
            batch.validate(&spec).map_err(|error| Error::Invalid(error.to_string()))?;
            Ok(batch)
        })
        .await?;
        let rows = batch.len();
        self.write_batch(collection, batch, Some(encoded)).await.map(|()| rows)
    }

    /// Cuts a collection at the quantiles of a sample of device keys, unless it is cut already.
    pub async fn cut(&self, collection: &Collection, sample: Vec<&[u8]>) -> Result<()> {
        if sample.is_empty() || self.current(collection)?.chunks.is_some() {
            return Ok(());
        }
        let shards = self.catalog().shards_for(None).len();
        let cuts = readings_spec(collection)?.shard_key.first_cuts(sample, shards);
        self.change(Change::Cut { collection: collection.id, cuts }).await
    }

    /// The catalog's latest record of a collection.
    pub(super) fn current(&self, collection: &Collection) -> Result<Arc<Collection>> {
        let catalog = self.catalog();
        let same = catalog.collection(&collection.name).filter(|now| now.id == collection.id);
        let dropped = || Error::NotFound(format!("{} has been dropped", collection.name));
        same.cloned().ok_or_else(dropped)
    }

    async fn write_batch(
        &self,
        collection: &Collection,
        batch: Batch,
        encoded: Option<Bytes>,
    ) -> Result<()> {
        if batch.is_empty() {
            return Ok(());
        }
        if collection.chunks.is_none() {
            self.cut(collection, batch.devices.iter().collect()).await?;
        }
        let collection = self.current(collection)?;
        let (target, fence) = (collection.clone(), self.fence.clone());
        let is_small = batch.heap_bytes() <= INLINE_BYTES;
        let divide = move || match encoded {
            Some(_) => split(&target, &batch, encoded, fence),
            None => split(&target, &batch.clustered(), None, fence),
        };
        let parts = if is_small { divide()? } else { blocking(divide).await? };
        // Every part is awaited, so that none is still in flight when the writer goes on.
        let outcomes =
            join_all(parts.into_iter().map(|part| self.deliver(&collection, part))).await;
        let is_unwritten = |outcome: &Result<()>| matches!(outcome, Err(Error::Unavailable(_)));
        let is_partial = !outcomes.iter().all(is_unwritten);
        outcomes.into_iter().collect::<Result<()>>().map_err(|error| partly(is_partial, error))
    }

    /// Applies entries in order. One that its shard no longer owns is divided by a newer map.
    pub(super) async fn deliver(
        &self,
        collection: &Collection,
        (shard, entries): Entries,
    ) -> Result<()> {
        let mut queue: VecDeque<_> = entries.into_iter().map(|entry| (shard, entry)).collect();
        let (mut retries, mut is_partial) = (self.retries(), false);
        while let Some((shard, entry)) = queue.pop_front() {
            let reply = self.offer(collection, shard, &entry).await;
            let stale = match reply.and_then(|reply| Ok(reply?)) {
                Ok(()) => {
                    is_partial = true;
                    continue;
                }
                Err(stale @ Error::Stale(_)) => stale,
                Err(error) => return Err(partly(is_partial, error)),
            };
            retries.after(stale).await.map_err(|error| partly(is_partial, error))?;
            let current = self.current(collection)?;
            for (shard, entries) in
                blocking(move || reroute(&current, entry)).await?.into_iter().rev()
            {
                entries.into_iter().rev().for_each(|entry| queue.push_front((shard, entry)));
            }
        }
        Ok(())
    }

    /// A shard's reply to an entry, once it has adopted the collection.
    pub(super) async fn offer(
        &self,
        collection: &Collection,
        shard: ShardId,
        entry: &Bytes,
    ) -> Result<Reply> {
        let mut reply: Reply = self.submit(shard, entry.clone()).await?;
        if let Err(Refusal::Unadopted) = reply {
            self.refresh().await;
            self.adopt(&*self.current(collection)?, shard).await?;
            reply = self.submit(shard, entry.clone()).await?;
        }
        Ok(reply)
    }

    /// Tells a shard what the first cut gave it. Any map will do: a shard's chunks change only by
    /// migrations, and before its first it has been told.
    pub(crate) async fn adopt(&self, collection: &Collection, shard: ShardId) -> Result<()> {
        let holding = Holding {
            collection: collection.id,
            shard_key: collection.spec.as_ref().map(|spec| spec.shard_key),
            on_conflict: collection.spec.as_ref().map(|spec| spec.on_conflict).unwrap_or_default(),
            ranges: KeyRange::union(chunk_map(collection)?.on(shard).cloned().collect()),
        };
        self.command(shard, &Command::Adopt { holding }).await
    }
}

/// "Not written" is true of a whole write only if it is true of every part.
fn partly(is_partial: bool, error: Error) -> Error {
    match error {
        Error::Unavailable(why) if is_partial => Error::OutcomeUnknown(format!(
            "outcome unknown: part of the write may be stored, and part was {why}. Sending \
             readings again is harmless"
        )),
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

pub(super) fn readings_spec(collection: &Collection) -> Result<&ReadingsSpec> {
    let plain =
        || Error::Invalid(format!("{} is a plain collection, not readings", collection.name));
    collection.spec.as_ref().ok_or_else(plain)
}

/// Unlike [`Collection::map`], it fails as retryable, since a write makes the first cut.
pub(super) fn chunk_map(collection: &Collection) -> Result<&ChunkMap> {
    let uncut = || Error::Unavailable(format!("{} has no chunks yet; try again", collection.name));
    collection.chunks.as_ref().ok_or_else(uncut)
}

fn split(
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
