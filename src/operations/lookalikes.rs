//! Plain collections that are filling with readings, as one does when a driver inserts into a
//! collection that nobody has created.

use std::time::Duration;

use bson::{Bson, Document, bson};
use futures::future::join_all;
use sonde_cluster::{Catalog, ReadFrom};
use sonde_ingest::{likely_device_field, likely_time_field};
use sonde_model::Namespace;
use sonde_query::Request;

use super::{CollectionStatus, Operations};

/// A smaller collection does no harm, whatever it holds.
const MIN_DOCUMENTS: u64 = 1_000;
/// How far to look for a device's second document. A registry has none.
const SAMPLE: i32 = 10_000;
/// The status waits for no election.
const PATIENCE: Duration = Duration::from_secs(1);

impl Operations {
    pub(super) async fn lookalike_warnings(
        &self,
        catalog: &Catalog,
        collections: &[CollectionStatus],
    ) -> Vec<String> {
        let suspects = collections.iter().filter(|CollectionStatus { collection, tally }| {
            tally.documents >= MIN_DOCUMENTS
                && catalog.owner_of(&collection.name).is_none()
                && !collection.name.as_str().ends_with(".rejected")
        });
        let warnings: Vec<_> =
            suspects.map(|it| tokio::time::timeout(PATIENCE, self.lookalike_warning(it))).collect();
        join_all(warnings).await.into_iter().flatten().flatten().collect()
    }

    async fn lookalike_warning(&self, status: &CollectionStatus) -> Option<String> {
        let (name, documents) = (&status.collection.name, status.tally.documents);
        let first = self.first_row(name, vec![bson!({ "$limit": 1 })]).await?;
        let (device, time) = (likely_device_field(&first)?, likely_time_field(&first)?);
        let repeats = vec![
            bson!({ "$limit": SAMPLE }),
            bson!({ "$sortByCount": format!("${device}") }),
            bson!({ "$match": {"_id": {"$ne": null}, "count": {"$gt": 1}} }),
            bson!({ "$limit": 1 }),
        ];
        self.first_row(name, repeats).await?;
        Some(format!(
            "{name} is a plain collection that has grown to {documents} documents, which look like \
             readings. It is on one shard and has no summaries. Run `sonde collection create NEW \
             --device-field {device} --time-field {time}`, copy it there with $merge, and write to \
             that"
        ))
    }

    async fn first_row(&self, name: &Namespace, pipeline: Vec<Bson>) -> Option<Document> {
        let mut request = Request::new(name.clone(), pipeline);
        request.read_from = ReadFrom::Secondary;
        self.queries.aggregate(request).await.ok()?.next_batch().await.ok()??.into_iter().next()
    }
}
