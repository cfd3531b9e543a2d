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
use super::leases::RENEW_EVERY;
use super::shard_folder;
use super::{BackupFile, CATALOG, Checkpoint, Contents, Piece, ReadPiece, Renew, Verify};
use crate::catalog::{Catalog, ShardRecord};
use crate::error::{Error, Result};
use crate::ids::{GroupId, NodeId};
use crate::router::{Call, Router};
use crate::{folder, record};

/// An attempt is lost only if a shard is added or removed during it, or a node missed the hold.
const ATTEMPTS: usize = 5;
const LOOK_EVERY: Duration = Duration::from_millis(50);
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

impl Router {
    /// Waits for the chunks that are moving, and fixes what the backup will hold.
    pub async fn backup(&self) -> Result<Backup> {
        let (backup, (stage, stages)) =
            (crate::new_object_id(), watch::channel(Stage::HoldingMoves));
        tokio::spawn(renew_until_dropped(self.until(None), backup, stages));
        self.renew(backup, Stage::HoldingMoves).await;
        let (taken_at, catalog, shards) = self.fix_contents(backup).await?;
        stage.send_replace(Stage::Copying);

        let record = record::wrap(&catalog)?;
        let mut files = vec![BackupFile { path: CATALOG.into(), bytes: record.len() as u64 }];
        let mut pieces = stream::select_all([catalog_pieces(record)]);
        let share = self.memory().total() as u64 / MEMORY_SHARE / shards.len().max(1) as u64;
        for shard in shards {
            let path = |name: &str| shard_folder(shard.shard) + name;
            files.extend(shard.files.iter().map(|it| BackupFile { path: path(&it.path), ..*it }));
            pieces.push(self.pieces(backup, shard, share.clamp(MIN_PIECE_BYTES, MAX_PIECE_BYTES)));
        }
        let (format, cluster_id) = (folder::FORMAT, catalog.cluster_id);
        let contents = Contents { format, cluster_id, taken_at, files };
        Ok(Backup { contents, pieces, _stage: stage })
    }

    /// A node that misses it costs at most another attempt.
    async fn renew(&self, backup: ObjectId, stage: Stage) {
        let catalog = self.catalog();
        let nodes = catalog.nodes.iter().map(|node| node.id);
        join_all(nodes.map(|node| self.ask(node, Renew { backup, stage }, Bytes::new()))).await;
    }

    async fn fix_contents(
        &self,
        backup: ObjectId,
    ) -> Result<(DateTime, Catalog, Vec<Checkpointed>)> {
        for _ in 0..ATTEMPTS {
            let (taken_at, first) = self.await_moves().await?;
            let checkpoint = |shard: &ShardRecord| self.checkpoint(backup, shard.id);
            let shards =
                try_join_all(first.shards.iter().map(checkpoint).collect::<Vec<_>>()).await;
            let second = self.sync().await?;
            if second.is_at_rest_since(&first) {
                return Ok((taken_at, Catalog::clone(&second).with_progress_of(&first), shards?));
            }
        }
        Err(Error::Unavailable("the shards kept changing during the backup; try again".into()))
    }

    /// A catalog in which no chunk is moving, and a time just before it was read.
    async fn await_moves(&self) -> Result<(DateTime, std::sync::Arc<Catalog>)> {
        let mut retries = self.retries();
        loop {
            let (now, catalog) = (DateTime::now(), self.sync().await?);
            let moving = &catalog.balancing.migrations;
            if moving.is_empty() {
                return Ok((now, catalog));
            }
            let mut shards = moving.iter().flat_map(|it| [it.from, it.to]).map(GroupId::Shard);
            let stuck = shards.find_map(|shard| Some((shard, self.primary(shard).err()?)));
            let Some((shard, why)) = stuck else {
                retries = self.retries();
                tokio::time::sleep(LOOK_EVERY).await;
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

    async fn checkpoint(&self, backup: ObjectId, shard: ShardId) -> Result<Checkpointed> {
        // Tests have the shards copied well apart, while much happens in between.
        let stagger = || {
            fail::fail_point!("backup-stagger", |millis: Option<String>| millis?.parse().ok());
            None::<u64>
        };
        if let Some(millis) = stagger() {
            tracing::info!("a backup lingers before shard {shard}");
            tokio::time::sleep(Duration::from_millis(millis) * (shard.0 + 1)).await;
        }
        self.ask_primary(GroupId::Shard(shard), Checkpoint { backup, shard }, Bytes::new()).await
    }

    fn pieces(
        &self,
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
        let (router, reads) = (self.clone(), stream::iter(reads));
        let verified = async move {
            router.ask_holder((node, shard), Verify { shard }).await?;
            Ok::<_, Error>(reads.then(move |read| router.clone().read_piece(node, read)))
        };
        stream::once(verified).try_flatten().boxed()
    }

    async fn read_piece(self, node: NodeId, read: ReadPiece) -> Result<Piece> {
        let path = shard_folder(read.shard) + &read.file;
        let (data, crc32) = self.ask_holder((node, read.shard), read).await?;
        Ok(Piece { path, data, crc32 })
    }

    /// Only the node that made a checkpoint has it.
    async fn ask_holder<C: Call>(
        &self,
        (node, shard): (NodeId, ShardId),
        call: C,
    ) -> Result<C::Answer> {
        let mut retries = self.retries();
        loop {
            let error = match self.ask(node, call.clone(), Bytes::new()).await {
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
        router.renew(backup, stage).await;
    }
    router.renew(backup, Stage::Over).await;
}
