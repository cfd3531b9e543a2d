//! The state of the cluster: the messages of `sonde.v1.Admin`, as JSON.

use axum::Json;
use axum::extract::{Path, State};
use serde_json::{Value, json};

use crate::operations::{Operations, Result};
use crate::v1;

pub async fn status(State(operations): State<Operations>) -> Json<Value> {
    let status = operations.status().await;
    let cluster = status.cluster;
    Json(json!({
        "clusterId": cluster.catalog.cluster_id,
        "replicas": cluster.catalog.replicas,
        "nodes": Vec::from_iter(cluster.nodes.into_iter().map(v1::NodeStatus::from)),
        "catalog": v1::ReplicaSet::from(cluster.catalog_group),
        "shards": Vec::from_iter(cluster.shards.into_iter().map(v1::ShardStatus::from)),
        "collections": Vec::from_iter(status.collections.into_iter().map(v1::CollectionStatus::from)),
        "sources": Vec::from_iter(status.sources.into_iter().map(v1::SourceStatus::from)),
        "warnings": cluster.warnings,
    }))
}

pub async fn collections(State(operations): State<Operations>) -> Json<Vec<v1::CollectionStatus>> {
    Json(operations.collections().await.into_iter().map(Into::into).collect())
}

pub async fn chunks(
    State(operations): State<Operations>,
    Path(collection): Path<String>,
) -> Result<Json<Vec<v1::Chunk>>> {
    Ok(Json(operations.chunks(&collection.parse()?).await?.into_iter().map(Into::into).collect()))
}

pub async fn balancer(State(operations): State<Operations>) -> Json<v1::Balancer> {
    Json(operations.balancer().await.into())
}

pub async fn jobs(State(operations): State<Operations>) -> Result<Json<Vec<v1::JobStatus>>> {
    Ok(Json(operations.jobs().await?.into_iter().map(Into::into).collect()))
}
