//! Splitting readings by chunk and proposing them to their shards.

use std::sync::Arc;

use bytes::Bytes;
use futures::future::join_all;
use sonde_engine::{decode_batch, encode_batch};
use sonde_model::{Batch, ChunkMap, KeyRange, Projection, ReadingsSpec, ShardId};

use super::Router;
use crate::catalog::{Change, Collection};
use crate::error::{Error, Result, blocking};
use crate::members::accepted;
use crate::raft::Refusal;
use crate::record;
use crate::shard::{Command, Holding};

/// A larger batch becomes several entries.
const MAX_ENTRY_BYTES: usize = 32 << 20;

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
        let shards = self.catalog().shards.len();
        let cuts = readings_spec(collection)?.shard_key.first_cuts(sample, shards);
        self.members.catalog.change(Change::Cut { collection: collection.id, cuts }).await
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
        self.upkeep.admit().await?;
        let target = collection.clone();
        let parts = blocking(move || split(&target, &batch, encoded)).await?;
        // Every part is awaited, so that none is still in flight when the writer goes on.
        let is_single = parts.len() == 1;
        let outcomes =
            join_all(parts.into_iter().map(|part| self.propose(&collection, part))).await;
        outcomes.into_iter().collect::<Result<()>>().map_err(|error| match error {
            Error::Unavailable(why) if !is_single => Error::OutcomeUnknown(why),
            other => other,
        })
    }

    pub(super) async fn propose(
        &self,
        collection: &Collection,
        (shard, entries): Entries,
    ) -> Result<()> {
        let member = self.members.shard(shard)?;
        for entry in entries {
            let mut reply = member.group.propose(entry.clone()).await?;
            if let Err(Refusal::Unadopted) = reply {
                member.command(&Command::Adopt { holding: holding(collection, shard)? }).await?;
                reply = member.group.propose(entry).await?;
            }
            accepted(reply)?;
        }
        Ok(())
    }
}

fn readings_spec(collection: &Collection) -> Result<&ReadingsSpec> {
    let plain =
        || Error::Invalid(format!("{} is a plain collection, not readings", collection.name));
    collection.spec.as_ref().ok_or_else(plain)
}

pub(super) fn chunk_map(collection: &Collection) -> Result<&ChunkMap> {
    let uncut = || Error::Unavailable(format!("{} has no chunks yet; try again", collection.name));
    collection.chunks.as_ref().ok_or_else(uncut)
}

fn holding(collection: &Collection, shard: ShardId) -> Result<Holding> {
    let own = chunk_map(collection)?.chunks().iter().filter(|chunk| chunk.shard == shard);
    Ok(Holding {
        collection: collection.id,
        shard_key: collection.spec.as_ref().map(|spec| spec.shard_key),
        ranges: KeyRange::union(own.map(|chunk| chunk.range.clone()).collect()),
    })
}

fn split(collection: &Collection, batch: &Batch, encoded: Option<Bytes>) -> Result<Vec<Entries>> {
    let command = Command::WriteReadings { collection: collection.id };
    let entry = |payload: &[u8]| Ok(Bytes::from(record::encode(&command, payload)?));
    let (map, pieces) = (chunk_map(collection)?, batch.heap_bytes().div_ceil(MAX_ENTRY_BYTES));
    if let ([only], 1) = (map.chunks(), pieces) {
        let payload = encoded.unwrap_or_else(|| encode_batch(batch).into());
        return Ok(vec![(only.shard, vec![entry(&payload)?])]);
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
