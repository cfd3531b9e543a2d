//! Plain collections that are filling with readings, as one does when a driver inserts into a
//! collection that nobody has created.

use std::time::Duration;

use bson::{Bson, Document, bson};
use futures::future::join_all;
use sonde_cluster::{Catalog, ReadFrom};
use sonde_ingest::{likely_device_field, likely_time_field};
use sonde_model::Namespace;
use sonde_query::Request;

use super::Context;
use super::collections::CollectionStatus;

/// A smaller collection does no harm, whatever it holds.
const MIN_DOCUMENTS: u64 = 1_000;
/// How far to look for a device's second document. A registry has none.
const SAMPLE: i32 = 10_000;
/// The status must not wait for an election.
const QUERY_TIMEOUT: Duration = Duration::from_secs(1);

pub(super) async fn warnings(
    cx: &Context,
    catalog: &Catalog,
    collections: &[CollectionStatus],
) -> Vec<String> {
    let suspects = collections.iter().filter(|CollectionStatus { collection, tally, .. }| {
        tally.documents >= MIN_DOCUMENTS
            && catalog.owner_of(&collection.name).is_none()
            && !collection.name.as_str().ends_with(".rejected")
    });
    let warnings: Vec<_> =
        suspects.map(|it| tokio::time::timeout(QUERY_TIMEOUT, warning(cx, it))).collect();
    join_all(warnings).await.into_iter().flatten().flatten().collect()
}

async fn warning(cx: &Context, status: &CollectionStatus) -> Option<String> {
    let name = &status.collection.name;
    let documents = status.tally.documents;
    let first = first_row(cx, name, vec![bson!({ "$limit": 1 })]).await?;
    let device = likely_device_field(&first)?;
    let time = likely_time_field(&first)?;
    let repeats = vec![
        bson!({ "$limit": SAMPLE }),
        bson!({ "$sortByCount": format!("${device}") }),
        bson!({ "$match": {"_id": {"$ne": null}, "count": {"$gt": 1}} }),
        bson!({ "$limit": 1 }),
    ];
    first_row(cx, name, repeats).await?;
    Some(format!(
        "{name} is a plain collection that has grown to {documents} documents, which look like \
         readings. It is on one shard and has no summaries. Run `sonde collection create NEW \
         --device-field {device} --time-field {time}`, copy it there with $merge, and write to \
         that"
    ))
}

async fn first_row(cx: &Context, name: &Namespace, pipeline: Vec<Bson>) -> Option<Document> {
    let mut request = Request::new(name.clone(), pipeline);
    request.read_from = ReadFrom::Secondary;
    cx.queries.aggregate(request).await.ok()?.next_batch().await.ok()??.into_iter().next()
}
