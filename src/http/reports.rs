//! The state of the cluster, as JSON. Most reports are the messages of `sonde.v1.Admin`.

use axum::Json;
use axum::extract::{Path, State};
use serde_json::{Value, json};
use sonde_backup::Manifest;
use sonde_model::Types;

use crate::error::Result;
use crate::operations::{Context, alerts, backups, balancer, chunks, cluster, collections, jobs};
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

pub async fn alerts(State(cx): State<Context>) -> Result<Json<Vec<v1::AlertStatus>>> {
    Ok(Json(alerts::list(&cx).await?.alerts))
}

pub async fn backups(State(cx): State<Context>) -> Result<Json<Value>> {
    let describe = |it: &Manifest| {
        let (bytes, added) = (it.bytes(), it.added_bytes());
        json!({"id": it.id, "time": it.taken_at, "bytes": bytes, "addedBytes": added})
    };
    Ok(Json(backups::scheduled(&cx).await?.iter().map(describe).collect()))
}

pub async fn fields(
    State(cx): State<Context>,
    Path(collection): Path<String>,
) -> Result<Json<Value>> {
    let finite = Types::INTEGER | Types::LARGE_INTEGER | Types::DOUBLE;
    let numbers = finite | Types::NOT_FINITE | Types::DECIMAL;
    let fields = collections::fields(&cx, &collection.parse()?).await?;
    let described = fields.iter().map(|(path, types)| {
        json!({
            "path": Vec::from_iter(path.names()),
            "hasNumbers": types.has_any(numbers),
            "hasOthers": !types.is_within(finite | Types::NULL),
        })
    });
    Ok(Json(described.collect()))
}
