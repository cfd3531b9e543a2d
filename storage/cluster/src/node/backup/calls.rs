//! What the node that takes a backup asks of the others.

use bson::oid::ObjectId;
use futures::{StreamExt, TryFutureExt, stream};
use serde::{Deserialize, Serialize};
use sonde_engine::{Exported, Extent, Replica};
use sonde_model::ShardId;
use tokio::sync::mpsc;

use super::{Part, Piece};
use crate::clock;
use crate::error::{Error, Result, blocking};
use crate::ids::{GroupId, NodeId};
use crate::router::Router;
use crate::rpc::{Method, Responses};

#[derive(Clone, Copy, PartialEq, Serialize, Deserialize)]
pub(super) enum Stage {
    HoldingMigrations,
    Copying,
    Over,
}

#[derive(Clone, Serialize, Deserialize)]
pub(crate) struct Renew {
    pub(super) backup: ObjectId,
    pub(super) stage: Stage,
}

impl Method for Renew {
    const NAME: &str = "backup-renew";
    type Response = ();
}

impl Renew {
    pub(crate) async fn handle(self, router: Router) -> Result<()> {
        match self.stage {
            Stage::Over => router.host.backups.end(self.backup),
            stage => router.host.backups.renew(self.backup, stage == Stage::HoldingMigrations),
        }
        Ok(())
    }
}

/// Has a primary set aside its replica, with every write that it has acknowledged.
#[derive(Clone, Serialize, Deserialize)]
pub(crate) struct Checkpoint {
    pub backup: ObjectId,
    pub shard: ShardId,
}

impl Method for Checkpoint {
    const NAME: &str = "backup-checkpoint";
    /// The node that has it.
    type Response = NodeId;
}

impl Checkpoint {
    pub(crate) async fn handle(self, router: Router) -> Result<NodeId> {
        let (Self { backup, shard }, node) = (self, &router.host);
        let (group, disk) = (node.replicas.group(GroupId::Shard(shard))?, node.disk()?);
        disk.room.check_unexhausted(&node.address)?;
        // A backup must not hide damage, since it may take the place of one that could mend it.
        let machine = group.machine();
        if let Some(lost) = machine.replica().lost_segments().first() {
            let why =
                format!("shard {shard} cannot read {}", router.catalog().describe_damage(lost));
            let is_replicated = router.catalog().is_replicated(shard);
            return Err(if is_replicated { Error::Unavailable(why) } else { Error::Conflict(why) });
        } else if let Some(why) = machine.replica().read_failure() {
            return Err(Error::Unavailable(format!("it is damaged, and not mended yet: {why}")));
        }
        let _turn = node.backups.flushing.acquire().await.map_err(Error::storage)?;
        group.catch_up().await?;
        group.flush().await?;
        // Not in the shard's own folder, which goes if the shard leaves this node meanwhile.
        node.backups.keep(backup, shard, group.checkpoint(disk.folder.new_checkpoint()?).await?);
        Ok(disk.node)
    }
}

/// Reads a checkpoint. That checks every block, whether or not the previous backup has it.
#[derive(Serialize, Deserialize)]
pub(crate) struct Export {
    pub backup: ObjectId,
    pub shard: ShardId,
    /// The shard's extents in the previous backup, each with its place there.
    pub previous: Vec<(usize, Extent)>,
}

impl Method for Export {
    const NAME: &str = "backup-export";
    /// `None` is last, so that a node that stops is not taken for one that has finished.
    type Response = Option<Piece>;
}

impl Export {
    pub(crate) fn handle(self, router: Router) -> Responses<Option<Piece>> {
        let (sender, mut pieces) = mpsc::channel(1);
        let failures = sender.clone();
        let export =
            self.run(router, sender).or_else(async move |error| failures.send(Err(error)).await);
        tokio::spawn(export);
        stream::poll_fn(move |context| pieces.poll_recv(context)).boxed()
    }

    async fn run(self, router: Router, sender: mpsc::Sender<Result<Option<Piece>>>) -> Result<()> {
        let Self { backup, shard, previous } = self;
        let _turn = router.host.backups.exporting.acquire().await.map_err(Error::storage)?;
        let (path, live) = (router.host.backups.checkpoint(backup, shard)?, router.clone());
        blocking(move || {
            let (places, extents): (Vec<_>, Vec<_>) = previous.into_iter().unzip();
            let checkpoint = Replica::open_read_only(&path)?;
            let exported = checkpoint.export(&extents, &mut |exported| {
                let piece = match exported {
                    Exported::State(page) => Piece::new(Part::State(shard), page),
                    Exported::Readings(extent, data) => {
                        Piece::new(Part::Readings(shard, extent), data)
                    }
                    Exported::Unchanged(at) => Piece::Unchanged(places[at]),
                };
                clock::block_on(sender.send(Ok(Some(piece)))).is_ok()
            });
            // The checkpoint is also unreadable once its lease has lapsed.
            if let Some(why) = checkpoint.read_failure()
                && live.host.backups.checkpoint(backup, shard).is_ok()
                && let Ok(group) = live.host.replicas.group(GroupId::Shard(shard))
            {
                group.machine().replica().note_read_failure(why.into());
            }
            exported?;
            clock::block_on(sender.send(Ok(None))).ok();
            Ok(())
        })
        .await
    }
}
