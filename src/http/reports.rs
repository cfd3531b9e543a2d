//! The state of the cluster: the messages of `sonde.v1.Admin`, as JSON.

use axum::Json;
use axum::extract::{Path, State};

use crate::error::Result;
use crate::operations::{Context, balancer, chunks, cluster, collections, jobs};
use crate::v1;

pub async fn status(State(cx): State<Context>) -> Result<Json<v1::StatusResponse>> {
    Ok(Json(cluster::status(&cx).await?))
}

pub async fn collections(State(cx): State<Context>) -> Result<Json<Vec<v1::CollectionStatus>>> {
    Ok(Json(collections::list(&cx).await?.collections))
}

pub async fn chunks(
    State(cx): State<Context>,
    Path(collection): Path<String>,
) -> Result<Json<Vec<v1::Chunk>>> {
    Ok(Json(chunks::list(&cx, v1::ListChunksRequest { collection }).await?.chunks))
}

pub async fn balancer(State(cx): State<Context>) -> Result<Json<v1::Balancer>> {
    Ok(Json(balancer::status(&cx).await?))
}

pub async fn jobs(State(cx): State<Context>) -> Result<Json<Vec<v1::JobStatus>>> {
    Ok(Json(jobs::list(&cx).await?.jobs))
}
