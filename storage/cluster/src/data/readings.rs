//! Writes to readings collections.

use bytes::Bytes;
use futures::future::join_all;
use sonde_engine::decode_batch;
use sonde_model::Batch;

use crate::catalog::{Change, Collection};
use crate::error::{Error, Result, blocking};
use crate::router::Router;
use crate::router::delivery::{
    advise_resending, cached_collection, deliver, readings_spec, split, unknown_if_partial,
};

/// A batch this small is encoded in less time than it takes to hand it to another thread and back.
const INLINE_BYTES: usize = 64 << 10;

/// Returns once the readings are durable, and waits first if memory is full. A writer that
/// keeps one call in flight has its batches applied in order.
///
/// The first write to a ranged key decides its first chunks, so it should be a fair sample of the devices.
pub async fn write_readings(router: &Router, collection: &Collection, batch: Batch) -> Result<()> {
    write_batch(router, collection, batch, None).await
}

/// The same for a batch that another process encoded. Returns how many rows it had.
pub async fn write_encoded(
    router: &Router,
    collection: &Collection,
    encoded: Bytes,
) -> Result<usize> {
    let (spec, bytes) = (readings_spec(collection)?.clone(), encoded.clone());
    let batch = blocking(move || {
        let batch = decode_batch(&bytes).map_err(|error| Error::Invalid(error.to_string()))?;
        batch.validate(&spec).map_err(|error| Error::Invalid(error.to_string()))?;
        Ok(batch)
    })
    .await?;
    let rows = batch.len();
    write_batch(router, collection, batch, Some(encoded)).await.map(|()| rows)
}

/// Gives a collection its first chunks, at the quantiles of a sample of device keys, unless it has some.
pub async fn create_initial_chunks(
    router: &Router,
    collection: &Collection,
    sample: Vec<&[u8]>,
) -> Result<()> {
    if sample.is_empty() || cached_collection(router, collection)?.chunks.is_some() {
        return Ok(());
    }
    let shards = router.catalog().shards_for(None).len();
    let cuts = readings_spec(collection)?.shard_key.initial_split_points(sample, shards);
    router.change(Change::CreateInitialChunks { collection: collection.id, cuts }).await
}

async fn write_batch(
    router: &Router,
    collection: &Collection,
    batch: Batch,
    encoded: Option<Bytes>,
) -> Result<()> {
    if batch.is_empty() {
        return Ok(());
    }
    if collection.chunks.is_none() {
        create_initial_chunks(router, collection, batch.devices.iter().collect()).await?;
    }
    let collection = cached_collection(router, collection)?;
    let (target, fence) = (collection.clone(), router.fence.clone());
    let is_small = batch.heap_bytes() <= INLINE_BYTES;
    let divide = move || match encoded {
        Some(_) => split(&target, &batch, encoded, fence),
        None => split(&target, &batch.clustered(), None, fence),
    };
    let parts = if is_small { divide()? } else { blocking(divide).await? };
    // Every part is awaited, so that none is still in flight when the writer goes on.
    let outcomes = join_all(parts.into_iter().map(|part| deliver(router, &collection, part))).await;
    let is_unwritten = |outcome: &Result<()>| matches!(outcome, Err(Error::Unavailable(_)));
    let is_partial = !outcomes.iter().all(is_unwritten);
    outcomes
        .into_iter()
        .collect::<Result<()>>()
        .map_err(|error| advise_resending(unknown_if_partial(is_partial, error)))
}
