//! The cluster as a whole: its status, its nodes and shards, and compaction.

use bson::DateTime;
use sonde_backup::Schedule;
use sonde_cluster::{Change, NodeId, admin};
use sonde_model::ShardId;

use super::{Context, alerts, collections, letter_caps, misplaced_readings, sources};
use crate::error::{Kind, Result};
use crate::v1::{
    AddShardRequest, AddShardResponse, ConfirmClockRequest, ConfirmClockResponse,
    DrainShardRequest, ListNodesResponse, RemoveNodeRequest, SetReplicasRequest, StatusResponse,
};

pub async fn status(cx: &Context) -> Result<StatusResponse> {
    // Sources first: once they show no lag, the shards' counts must include all they wrote.
    let sources = sources::list(cx).await?.sources;
    let cluster = admin::status(&cx.router).await;
    let catalog = &cluster.catalog;
    let tallies = collections::by_collection(&cluster);
    let mut warnings = cluster.warnings.clone();
    warnings.extend(misplaced_readings::warnings(cx, catalog, &tallies).await);
    warnings.extend(letter_caps::warnings(cx, catalog).await);
    warnings.extend(alerts::warnings(cx).await);
    warnings.extend(Schedule::of(catalog).and_then(Schedule::warning));
    warnings.extend(admin::letter_zone_warnings(catalog));
    warnings.extend(sonde_query::Jobs::warnings(catalog));
    let mut retentions = catalog.collections.iter().map(|it| it.retention());
    if retentions.any(|it| it.raw.or(it.summaries).is_some()) || cx.jobs.has_retention() {
        warnings.extend(admin::clock_warnings(&cx.router, &cluster));
    }
    Ok(StatusResponse {
        cluster_id: catalog.cluster_id.clone(),
        replicas: catalog.replicas,
        cluster_version: catalog.cluster_version,
        backups: Schedule::of(catalog).map(Into::into),
        nodes: cluster.nodes.into_iter().map(Into::into).collect(),
        catalog: Some(cluster.catalog_group.into()),
        shards: cluster.shards.into_iter().map(Into::into).collect(),
        collections: tallies.into_iter().map(Into::into).collect(),
        sources,
        warnings,
    })
}

pub fn is_up(cx: &Context, node: NodeId) -> bool {
    cx.router.is_up(node)
}

/// Why this node is not ready for clients, if it is not.
pub fn obstacles(cx: &Context) -> Vec<String> {
    admin::obstacles(&cx.router)
}

pub async fn list_nodes(cx: &Context) -> Result<ListNodesResponse> {
    let cluster = admin::roles(&cx.router.until(None)).await;
    let nodes = cluster.nodes.into_iter().map(Into::into).collect();
    Ok(ListNodesResponse { nodes, replicas: cluster.catalog.replicas })
}

pub async fn remove_node(cx: &Context, request: RemoveNodeRequest) -> Result<()> {
    Ok(admin::remove_node(&cx.router, &request.node).await?)
}

pub async fn set_replicas(cx: &Context, request: SetReplicasRequest) -> Result<()> {
    Ok(cx.router.change(Change::SetReplicas { replicas: request.replicas }).await?)
}

pub async fn add_shard(cx: &Context, request: AddShardRequest) -> Result<AddShardResponse> {
    Ok(AddShardResponse { shard: admin::add_shard(&cx.router, request.zone).await?.0 })
}

pub async fn drain_shard(cx: &Context, request: DrainShardRequest) -> Result<()> {
    let missing = || Kind::Invalid.error("`shard` is missing; set it to a shard's id");
    Ok(admin::drain_shard(&cx.router, ShardId(request.shard.ok_or_else(missing)?)).await?)
}

pub async fn confirm_clock(
    cx: &Context,
    request: ConfirmClockRequest,
) -> Result<ConfirmClockResponse> {
    let time = admin::confirm_clock(&cx.router, DateTime::from_millis(request.time_millis));
    Ok(ConfirmClockResponse { time_millis: time.await?.timestamp_millis() })
}

pub async fn compact(cx: &Context) -> Result<()> {
    Ok(admin::compact(&cx.router).await?)
}
