//! The balancer: its switch, its moves, and the drains that it works on.

use std::time::Duration;

use sonde_cluster::{
    Catalog, Change, ClusterStatus, EndedMigration, Migration, ShardStatus, admin,
};
use sonde_model::ShardId;

use super::Context;
use crate::error::Result;
use crate::v1::{self, SetBalancerRequest};

/// How long turning the balancer off waits for moves. One whose shard is down would never end.
const STOP_TIMEOUT: Duration = Duration::from_secs(30);
const POLL_INTERVAL: Duration = Duration::from_millis(50);

/// Switches the balancer. Turning it off waits a while for the moves under way. The status has any
/// that remain.
pub async fn set(cx: &Context, request: SetBalancerRequest) -> Result<v1::Balancer> {
    cx.router.change(Change::SetBalancer { is_on: request.on }).await?;
    let begun = cx.router.catalog().balancing.migrations.clone();
    let ended = async {
        while cx.catalog().await.balancing.migrations.iter().any(|it| begun.contains(it)) {
            tokio::time::sleep(POLL_INTERVAL).await;
        }
    };
    if !request.on {
        let _ = tokio::time::timeout(STOP_TIMEOUT, ended).await;
    }
    status(cx).await
}

pub async fn status(cx: &Context) -> Result<v1::Balancer> {
    let cluster = admin::roles(&cx.router.until(None)).await;
    let catalog = &cluster.catalog;
    let balancing = &catalog.balancing;
    let ended = |EndedMigration { migration, at, bytes, failure }: &EndedMigration| v1::Move {
        ended_millis: Some(at.timestamp_millis()),
        bytes: *bytes,
        failure: failure.clone(),
        ..describe(catalog, migration)
    };
    let drain = |shard: &ShardStatus| v1::Drain {
        shard: shard.id.0,
        chunks: shard.chunks as u32,
        waiting_for: obstacle(&cluster, shard),
    };
    Ok(v1::Balancer {
        on: !balancing.is_off,
        chunk_size: balancing.chunk_size,
        under_way: balancing.migrations.iter().map(|it| describe(catalog, it)).collect(),
        recent: balancing.history.iter().map(ended).collect(),
        moves: balancing.moves,
        bytes_moved: balancing.bytes_moved,
        drains: cluster.shards.iter().filter(|it| it.is_draining).map(drain).collect(),
    })
}

fn describe(catalog: &Catalog, migration: &Migration) -> v1::Move {
    let (collection, range) = match catalog.collection_with(migration.collection) {
        Ok(it) => (it.name.to_string(), v1::KeyRange::of(it, &migration.range)),
        Err(_) => {
            ("(dropped)".into(), v1::KeyRange { min_json: "{}".into(), max_json: "{}".into() })
        }
    };
    let Migration { from: ShardId(from), to: ShardId(to), reason, .. } = migration.clone();
    v1::Move { collection, range: Some(range), from, to, reason, ..Default::default() }
}

/// Names what blocks a drain for lack of a primary: the catalog, the shard, the other end of its
/// move, or any shard at all to take its chunks.
fn obstacle(cluster: &ClusterStatus, draining: &ShardStatus) -> Option<String> {
    let catalog = &cluster.catalog;
    let is_down = |shard: &&ShardStatus| shard.group.primary().is_none();
    let among = |ids: Vec<ShardId>| cluster.shards.iter().filter(move |it| ids.contains(&it.id));
    let moving = catalog.migration_of(draining.id);
    let needed = moving.map_or(vec![draining.id], |it| vec![it.from, it.to]);
    let mut takers = among(catalog.shards_for(draining.zone.as_deref()));
    let down = among(needed).find(is_down);
    let down = down.or_else(|| takers.clone().all(|it| is_down(&it)).then(|| takers.next())?);
    let (name, group) = match cluster.catalog_group.primary() {
        None => ("the catalog".into(), &cluster.catalog_group),
        Some(_) => down.map(|shard| (format!("shard {}", shard.id), &shard.group))?,
    };
    let members: Vec<_> = group.voters().map(|member| &*member.address).collect();
    Some(format!("{name}, which has no primary; start a majority of {}", members.join(", ")))
}
