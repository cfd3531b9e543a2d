//! Takes a backup, on whichever node a client asks.

use std::time::Duration;

use bson::DateTime;
use bson::oid::ObjectId;
use futures::future::{join_all, try_join_all};
use futures::stream::{self, BoxStream, StreamExt, TryStreamExt};
use sonde_model::ShardId;
use tokio::sync::watch;

use super::calls::Stage;
use super::{Checkpoint, Contents, Export, FORMAT, Part, Piece, Renew};
use crate::catalog::{self, Catalog, ShardRecord};
use crate::clock;
use crate::error::{Error, Result};
use crate::host::backup_leases::RENEW_EVERY;
use crate::ids::{GroupId, NodeId};
use crate::record;
use crate::router::Router;

/// An attempt is lost only if a shard is added or removed during it, or a node missed the hold.
const ATTEMPTS: usize = 5;
const POLL_INTERVAL: Duration = Duration::from_millis(50);
/// Each has a few pieces in memory.
const SHARDS_AT_ONCE: usize = 2;

/// A backup that is ready to be read.
pub struct Backup {
    pub contents: Contents,
    /// Each shard's come in order, among those of others. Dropping them lets go of all that the nodes
    /// keep for the backup.
    pub pieces: BoxStream<'static, Result<Piece>>,
}

/// Waits for the chunks that are moving, and fixes what the backup will hold. `previous` are the parts
/// of an earlier backup, in their order.
pub async fn take(router: &Router, previous: Vec<Part>) -> Result<Backup> {
    let (backup, (stage, stages)) = (clock::object_id(), watch::channel(Stage::HoldingMigrations));
    tokio::spawn(renew_until_dropped(router.until(None), backup, stages));
    renew(router, backup, Stage::HoldingMigrations).await;
    let (taken_at, catalog, shards) = fix_contents(router, backup).await?;
    stage.send_replace(Stage::Copying);

    let first = stream::iter([Ok(Piece::new(Part::Catalog, record::wrap(&catalog)?))]);
    let router = router.clone();
    let exports = stream::iter(shards).map(move |(shard, node)| {
        let extents = previous.iter().enumerate().filter_map(|(at, part)| match part {
            Part::Readings(own, extent) if *own == shard => Some((at, extent.clone())),
            _ => None,
        });
        export(&router, node, Export { backup, shard, previous: extents.collect() })
    });
    let pieces =
        first.chain(exports.flatten_unordered(SHARDS_AT_ONCE)).inspect(move |_| _ = &stage);
    let contents = Contents { format: FORMAT, cluster_id: catalog.cluster_id, taken_at };
    Ok(Backup { contents, pieces: pieces.boxed() })
}

/// A node that misses it costs at most another attempt.
async fn renew(router: &Router, backup: ObjectId, stage: Stage) {
    let catalog = router.catalog();
    let nodes = catalog.nodes.iter().map(|node| node.id);
    join_all(nodes.map(|node| router.call(node, Renew { backup, stage }))).await;
}

async fn fix_contents(
    router: &Router,
    backup: ObjectId,
) -> Result<(DateTime, Catalog, Vec<(ShardId, NodeId)>)> {
    for _ in 0..ATTEMPTS {
        let (taken_at, first) = await_moves(router).await?;
        let checkpoint = |shard: &ShardRecord| checkpoint(router, backup, shard.id);
        let shards = try_join_all(first.shards.iter().map(checkpoint).collect::<Vec<_>>()).await;
        let second = router.latest_catalog().await?;
        if catalog::has_no_migration_between(&first, &second) {
            return Ok((
                taken_at,
                catalog::with_progress_of(&first, Catalog::clone(&second)),
                shards?,
            ));
        }
    }
    Err(Error::Unavailable("the shards kept changing during the backup; try again".into()))
}

/// A catalog in which no chunk is moving, and a time just before it was read.
async fn await_moves(router: &Router) -> Result<(DateTime, std::sync::Arc<Catalog>)> {
    let mut retries = router.retries();
    loop {
        let (now, catalog) = (clock::now(), router.latest_catalog().await?);
        let moving = &catalog.balancing.migrations;
        if moving.is_empty() {
            return Ok((now, catalog));
        }
        let mut shards = moving.iter().flat_map(|it| [it.from, it.to]).map(GroupId::Shard);
        let stuck = shards.find_map(|shard| Some((shard, router.primary(shard).err()?)));
        let Some((shard, why)) = stuck else {
            retries = router.retries();
            tokio::time::sleep(POLL_INTERVAL).await;
            continue;
        };
        retries.after(why).await.map_err(|why| {
            Error::Unavailable(format!(
                "a backup waits for the chunks that are moving, and {shard} is not available \
                 ({why}); see `sonde status`"
            ))
        })?;
    }
}

async fn checkpoint(
    router: &Router,
    backup: ObjectId,
    shard: ShardId,
) -> Result<(ShardId, NodeId)> {
    // Tests have the shards copied well apart, while much happens in between.
    let stagger = || {
        fail::fail_point!("backup-stagger", |millis: Option<String>| millis?.parse().ok());
        None::<u64>
    };
    if let Some(millis) = stagger() {
        tracing::info!("a backup lingers before shard {shard}");
        tokio::time::sleep(Duration::from_millis(millis) * (shard.0 + 1)).await;
    }
    Ok((shard, router.call_primary(GroupId::Shard(shard), Checkpoint { backup, shard }).await?))
}

/// Only the node that made a checkpoint has it.
fn export(router: &Router, node: NodeId, call: Export) -> BoxStream<'static, Result<Piece>> {
    let shard = call.shard;
    let cut_short = stream::iter([Err(Error::Unavailable("its node stopped".into()))]);
    let messages = stream::iter([router.open(node, call)]).try_flatten().chain(cut_short);
    let pieces = messages.scan((), |(), message| std::future::ready(message.transpose()));
    let explain = move |why| {
        Error::Unavailable(format!(
            "shard {shard} could not be copied ({why}); see `sonde status`, and take the backup again"
        ))
    };
    pieces.map_err(explain).boxed()
}

async fn renew_until_dropped(router: Router, backup: ObjectId, mut stages: watch::Receiver<Stage>) {
    while !matches!(tokio::time::timeout(RENEW_EVERY, stages.changed()).await, Ok(Err(_))) {
        let stage = *stages.borrow();
        renew(&router, backup, stage).await;
    }
    renew(&router, backup, Stage::Over).await;
}
