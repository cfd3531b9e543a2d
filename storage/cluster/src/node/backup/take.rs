//! Takes a backup, on whichever node a client asks.

use std::time::Duration;

use bson::DateTime;
use bson::oid::ObjectId;
use bytes::Bytes;
use futures::future::{join_all, try_join_all};
use futures::stream::{self, BoxStream, SelectAll, StreamExt, TryStreamExt};
use sonde_model::ShardId;
use tokio::sync::watch;

use super::calls::{Checkpointed, MAX_PIECE_BYTES, Stage};
use super::shard_folder;
use super::{BackupFile, CATALOG, Checkpoint, Contents, Piece, ReadPiece, Renew, Verify};
use crate::catalog::{self, Catalog, ShardRecord};
use crate::clock;
use crate::error::{Error, Result};
use crate::host::backup_leases::RENEW_EVERY;
use crate::host::folder;
use crate::ids::{GroupId, NodeId};
use crate::record;
use crate::router::Router;
use crate::rpc::Method;

/// An attempt is lost only if a shard is added or removed during it, or a node missed the hold.
const ATTEMPTS: usize = 5;
const POLL_INTERVAL: Duration = Duration::from_millis(50);
/// The pieces on their way, one for each shard, share this fraction of the node's memory.
const MEMORY_SHARE: u64 = 32;
const MIN_PIECE_BYTES: u64 = 16 << 10;

/// A backup that is ready to be read. Dropping it lets go of all that the nodes keep for it.
pub struct Backup {
    pub contents: Contents,
    pieces: SelectAll<BoxStream<'static, Result<Piece>>>,
    _stage: watch::Sender<Stage>,
}

impl Backup {
    /// Each file's come in order, among those of other shards.
    pub async fn next_piece(&mut self) -> Result<Option<Piece>> {
        self.pieces.try_next().await
    }
}

/// Waits for the chunks that are moving, and fixes what the backup will hold.
pub async fn backup(router: &Router) -> Result<Backup> {
    let (backup, (stage, stages)) = (clock::object_id(), watch::channel(Stage::HoldingMigrations));
    tokio::spawn(renew_until_dropped(router.until(None), backup, stages));
    renew(router, backup, Stage::HoldingMigrations).await;
    let (taken_at, catalog, shards) = fix_contents(router, backup).await?;
    stage.send_replace(Stage::Copying);

    let record = record::wrap(&catalog)?;
    let mut files = vec![BackupFile { path: CATALOG.into(), bytes: record.len() as u64 }];
    let mut pieces = stream::select_all([catalog_pieces(record)]);
    let share = router.host.memory.total() as u64 / MEMORY_SHARE / shards.len().max(1) as u64;
    for shard in shards {
        let path = |name: &str| shard_folder(shard.shard) + name;
        files.extend(shard.files.iter().map(|it| BackupFile { path: path(&it.path), ..*it }));
        pieces.push(shard_pieces(
            router,
            backup,
            shard,
            share.clamp(MIN_PIECE_BYTES, MAX_PIECE_BYTES),
        ));
    }
    let (format, cluster_id) = (folder::FORMAT, catalog.cluster_id);
    let contents = Contents { format, cluster_id, taken_at, files };
    Ok(Backup { contents, pieces, _stage: stage })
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
) -> Result<(DateTime, Catalog, Vec<Checkpointed>)> {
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

async fn checkpoint(router: &Router, backup: ObjectId, shard: ShardId) -> Result<Checkpointed> {
    // Tests have the shards copied well apart, while much happens in between.
    let stagger = || {
        fail::fail_point!("backup-stagger", |millis: Option<String>| millis?.parse().ok());
        None::<u64>
    };
    if let Some(millis) = stagger() {
        tracing::info!("a backup lingers before shard {shard}");
        tokio::time::sleep(Duration::from_millis(millis) * (shard.0 + 1)).await;
    }
    router.call_primary(GroupId::Shard(shard), Checkpoint { backup, shard }).await
}

fn shard_pieces(
    router: &Router,
    backup: ObjectId,
    Checkpointed { shard, node, files }: Checkpointed,
    piece_bytes: u64,
) -> BoxStream<'static, Result<Piece>> {
    let reads = files.into_iter().flat_map(move |BackupFile { path, bytes }| {
        (0..bytes.max(1)).step_by(piece_bytes as usize).map(move |offset| {
            let (file, bytes) = (path.clone(), piece_bytes.min(bytes - offset));
            ReadPiece { backup, shard, file, offset, bytes }
        })
    });
    let (router, reads) = (router.clone(), stream::iter(reads));
    let verified = async move {
        ask_holder(&router, (node, shard), Verify { shard }).await?;
        Ok::<_, Error>(reads.then(move |read| read_piece(router.clone(), node, read)))
    };
    stream::once(verified).try_flatten().boxed()
}

async fn read_piece(router: Router, node: NodeId, read: ReadPiece) -> Result<Piece> {
    let path = shard_folder(read.shard) + &read.file;
    let (data, crc32) = ask_holder(&router, (node, read.shard), read).await?;
    Ok(Piece { path, data, crc32 })
}

/// Only the node that made a checkpoint has it.
async fn ask_holder<C: Method + Clone>(
    router: &Router,
    (node, shard): (NodeId, ShardId),
    call: C,
) -> Result<C::Response> {
    let mut retries = router.retries();
    loop {
        let error = match router.call(node, call.clone()).await {
            Ok(answer) => return Ok(answer),
            Err(error) => error,
        };
        retries.after(error).await.map_err(|why| {
            Error::Unavailable(format!(
                "shard {shard} could not be copied ({why}); see `sonde status`, and take the \
                 backup again"
            ))
        })?;
    }
}

fn catalog_pieces(record: Bytes) -> BoxStream<'static, Result<Piece>> {
    let piece = |part: &[u8]| {
        let (data, crc32) = (record.slice_ref(part), crc32fast::hash(part));
        Ok(Piece { path: CATALOG.into(), data, crc32 })
    };
    stream::iter(Vec::from_iter(record.chunks(MAX_PIECE_BYTES as usize).map(piece))).boxed()
}

async fn renew_until_dropped(router: Router, backup: ObjectId, mut stages: watch::Receiver<Stage>) {
    while !matches!(tokio::time::timeout(RENEW_EVERY, stages.changed()).await, Ok(Err(_))) {
        let stage = *stages.borrow();
        renew(&router, backup, stage).await;
    }
    renew(&router, backup, Stage::Over).await;
}
