//! Adding and draining shards, and the balancer that fills and empties them.

use std::time::Duration;

use bson::{DateTime, Document};
use sonde_cluster::Change;
use sonde_cluster::admin;
use sonde_cluster::{Catalog, ClusterStatus, EndedMigration, Migration, ShardStatus};
use sonde_model::ShardId;

use super::{Bounds, Operations, Result};

/// How long turning the balancer off waits for moves. One whose shard is down would never end.
const OFF_PATIENCE: Duration = Duration::from_secs(30);
const LOOK_EVERY: Duration = Duration::from_millis(50);

pub struct BalancerStatus {
    pub is_on: bool,
    pub chunk_size: u64,
    pub under_way: Vec<MoveStatus>,
    /// The latest last.
    pub recent: Vec<MoveStatus>,
    pub moves: u64,
    pub bytes_moved: u64,
    pub drains: Vec<Drain>,
}

pub struct MoveStatus {
    pub collection: String,
    pub bounds: Bounds,
    pub from: ShardId,
    pub to: ShardId,
    pub reason: String,
    pub ended: Option<DateTime>,
    pub bytes: u64,
    pub failure: Option<String>,
}

pub struct Drain {
    pub shard: ShardId,
    pub chunks: usize,
    pub waiting_for: Option<String>,
}

impl Operations {
    pub async fn add_shard(&self, zone: Option<String>) -> Result<ShardId> {
        Ok(admin::add_shard(&self.router, zone).await?)
    }

    pub async fn drain_shard(&self, shard: ShardId) -> Result<()> {
        Ok(admin::drain_shard(&self.router, shard).await?)
    }

    pub fn is_balancer_on(&self) -> bool {
        !self.router.catalog().balancing.is_off
    }

    /// Turning it off waits a while for the moves under way. The status has any that remain.
    pub async fn set_balancer(&self, is_on: bool) -> Result<BalancerStatus> {
        self.router.change(Change::SetBalancer { is_on }).await?;
        let begun = self.router.catalog().balancing.migrations.clone();
        let ended = async {
            while self
                .router
                .refresh()
                .await
                .balancing
                .migrations
                .iter()
                .any(|it| begun.contains(it))
            {
                tokio::time::sleep(LOOK_EVERY).await;
            }
        };
        if !is_on {
            let _ = tokio::time::timeout(OFF_PATIENCE, ended).await;
        }
        Ok(self.balancer().await)
    }

    pub async fn balancer(&self) -> BalancerStatus {
        let cluster = admin::roles(&self.router).await;
        let (catalog, balancing) = (&cluster.catalog, &cluster.catalog.balancing);
        let ended =
            |EndedMigration { migration, at, bytes, failure }: &EndedMigration| MoveStatus {
                ended: Some(*at),
                bytes: *bytes,
                failure: failure.clone(),
                ..describe(catalog, migration)
            };
        let drain = |shard: &ShardStatus| Drain {
            shard: shard.id,
            chunks: shard.chunks,
            waiting_for: obstacle(&cluster, shard),
        };
        BalancerStatus {
            is_on: !balancing.is_off,
            chunk_size: balancing.chunk_size,
            under_way: balancing.migrations.iter().map(|it| describe(catalog, it)).collect(),
            recent: balancing.history.iter().map(ended).collect(),
            moves: balancing.moves,
            bytes_moved: balancing.bytes_moved,
            drains: cluster.shards.iter().filter(|it| it.is_draining).map(drain).collect(),
        }
    }
}

fn describe(catalog: &Catalog, migration: &Migration) -> MoveStatus {
    let (collection, bounds) = match catalog.collection_with(migration.collection) {
        Ok(it) => (it.name.to_string(), Bounds::of(it, &migration.range)),
        Err(_) => ("(dropped)".into(), Bounds { min: Document::new(), max: Document::new() }),
    };
    let Migration { from, to, reason, .. } = migration.clone();
    MoveStatus { collection, bounds, from, to, reason, ended: None, bytes: 0, failure: None }
}

/// What a drain cannot go on without: the catalog, the shard itself, the other end of its move, or
/// any shard at all to take its chunks.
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
