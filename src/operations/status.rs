//! The state of the cluster.

use std::collections::HashMap;
use std::sync::Arc;

use sonde_cluster::admin;
use sonde_cluster::{ClusterStatus, Collection, DataStats};
use sonde_ingest::SourceStatus;

use super::Operations;

pub struct Status {
    pub cluster: ClusterStatus,
    pub collections: Vec<CollectionStatus>,
    pub sources: Vec<SourceStatus>,
}

pub struct CollectionStatus {
    pub collection: Arc<Collection>,
    pub tally: DataStats,
}

impl Operations {
    pub async fn status(&self) -> Status {
        // Sources first: once they show no lag, the shards' counts must include all they wrote.
        let sources = self.sources().await;
        let mut cluster = admin::status(&self.router).await;
        let collections = by_collection(&cluster);
        cluster.warnings.extend(self.lookalike_warnings(&cluster.catalog, &collections).await);
        cluster.warnings.extend(self.dropped_letter_warnings(&cluster.catalog).await);
        let mut retentions = cluster.catalog.collections.iter().map(|it| it.retention());
        if retentions.any(|it| it.raw.or(it.summaries).is_some()) || self.jobs.has_retention() {
            cluster.warnings.extend(admin::clock_warnings(&self.router, &cluster));
        }
        Status { cluster, collections, sources }
    }

    /// The cluster's status without its counts.
    pub async fn roles(&self) -> ClusterStatus {
        admin::roles(&self.router).await
    }

    /// Why this node is not ready for clients, if it is not.
    pub fn obstacles(&self) -> Vec<String> {
        admin::obstacles(&self.router)
    }

    pub async fn collections(&self) -> Vec<CollectionStatus> {
        let all = by_collection(&admin::status(&self.router).await).into_iter();
        all.filter(|status| self.may_read(&status.collection.name)).collect()
    }
}

fn by_collection(ClusterStatus { catalog, shards, .. }: &ClusterStatus) -> Vec<CollectionStatus> {
    let mut tallies: HashMap<_, DataStats> = HashMap::new();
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
