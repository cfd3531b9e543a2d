//! The state of the cluster.

use std::collections::HashMap;
use std::sync::Arc;

use sonde_cluster::{Catalog, Collection, ShardStatus, Tally};
use sonde_ingest::SourceStatus;

use super::{Operations, Result};

pub struct Status {
    pub catalog: Arc<Catalog>,
    pub shards: Vec<ShardStatus>,
    pub collections: Vec<CollectionStatus>,
    pub sources: Vec<SourceStatus>,
}

pub struct CollectionStatus {
    pub collection: Arc<Collection>,
    pub tally: Tally,
}

impl Operations {
    pub async fn status(&self) -> Result<Status> {
        // Sources first: once they show no lag, the shards' counts must include all they wrote.
        let sources = self.sources().await;
        let shards = self.router.shard_status().await?;
        let catalog = self.router.catalog();
        Ok(Status { collections: by_collection(&catalog, &shards), catalog, shards, sources })
    }

    pub async fn collections(&self) -> Result<Vec<CollectionStatus>> {
        let shards = self.router.shard_status().await?;
        Ok(by_collection(&self.router.catalog(), &shards))
    }
}

fn by_collection(catalog: &Catalog, shards: &[ShardStatus]) -> Vec<CollectionStatus> {
    let mut tallies: HashMap<_, Tally> = HashMap::new();
    for &(id, tally) in shards.iter().flat_map(|shard| &shard.collections) {
        *tallies.entry(id).or_default() += tally;
    }
    let mut collections: Vec<_> = (catalog.collections.iter().cloned())
        .map(|collection| {
            let tally = tallies.remove(&collection.id).unwrap_or_default();
            CollectionStatus { collection, tally }
        })
        .collect();
    collections.sort_by(|a, b| a.collection.name.cmp(&b.collection.name));
    collections
}
