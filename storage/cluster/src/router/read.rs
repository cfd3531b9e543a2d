//! Finding the shards for a read, and opening them.

use std::sync::Arc;

use sonde_model::{CollectionId, DeviceSet, KeyRange, ShardId, TimeRange};

use super::Router;
use crate::catalog::Collection;
use crate::error::Result;
use crate::shard::{Shard, ShardSnapshot};

/// A shard that has applied every write acknowledged before it was asked for.
pub struct ShardReader {
    shard: Arc<Shard>,
    collection: CollectionId,
    ranges: Vec<KeyRange>,
}

impl ShardReader {
    /// Fails whole, before any row, unless the shard owns every range.
    pub fn snapshot(&self) -> Result<ShardSnapshot<'_>> {
        self.shard.snapshot(self.collection, &self.ranges)
    }
}

impl Router {
    /// The shards that may hold readings of `devices` within `time`, each with its ranges.
    pub fn target(
        &self,
        collection: &Collection,
        devices: &DeviceSet,
        time: TimeRange,
    ) -> Vec<(ShardId, Vec<KeyRange>)> {
        let wanted = match &collection.spec {
            Some(spec) => spec.shard_key.ranges(devices, time),
            None => vec![KeyRange::all()],
        };
        collection.chunks.as_ref().map_or_else(Vec::new, |chunks| chunks.target(&wanted))
    }

    /// Whether any reading's time has been finer than the millisecond that pipelines see.
    pub async fn has_fine_times(&self, collection: &Collection) -> Result<bool> {
        for (shard, _) in self.target(collection, &DeviceSet::all(), TimeRange::ALL) {
            if self
                .read(shard, collection.id, Vec::new())
                .await?
                .shard
                .has_fine_times(collection.id)
            {
                return Ok(true);
            }
        }
        Ok(false)
    }

    pub async fn read(
        &self,
        shard: ShardId,
        collection: CollectionId,
        ranges: Vec<KeyRange>,
    ) -> Result<ShardReader> {
        let member = self.members.shard(shard)?;
        member.group.catch_up().await?;
        Ok(ShardReader { shard: member.shard.clone(), collection, ranges })
    }
}
