//! What the node that takes a backup asks of the others.

use std::fs::{self, File};
use std::io;
use std::os::unix::fs::FileExt;
use std::path::Path;

use bson::oid::ObjectId;
use bytes::Bytes;
use serde::{Deserialize, Serialize};
use sonde_model::ShardId;

use super::BackupFile;
use crate::error::{Error, Result, blocking};
use crate::ids::{GroupId, NodeId};
use crate::raft::file_in;
use crate::router::Router;
use crate::rpc::Method;

pub(super) const MAX_PIECE_BYTES: u64 = 1 << 20;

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

#[derive(Serialize, Deserialize)]
pub(crate) struct Checkpointed {
    pub shard: ShardId,
    pub node: NodeId,
    /// By their bare names.
    pub files: Vec<BackupFile>,
}

impl Method for Checkpoint {
    const NAME: &str = "backup-checkpoint";
    type Response = Checkpointed;
}

impl Checkpoint {
    pub(crate) async fn handle(self, router: Router) -> Result<Checkpointed> {
        let (Self { backup, shard }, node) = (self, &router.host);
        let group = node.replicas.group(GroupId::Shard(shard))?;
        let disk =
            node.replicas.disk.as_ref().ok_or_else(|| Error::storage("a router has no disk"))?;
        disk.room.check_unexhausted(&node.address)?;
        let _turn = node.backups.flushing.acquire().await.map_err(Error::storage)?;
        group.catch_up().await?;
        group.flush().await?;
        // Not in the shard's own folder, which goes if the shard leaves this node meanwhile.
        let checkpoint = group.checkpoint(disk.folder.new_checkpoint()?).await?;
        let files = list(checkpoint.path()).map_err(Error::storage)?;
        node.backups.keep(backup, shard, checkpoint);
        Ok(Checkpointed { shard, node: disk.node, files })
    }
}

fn list(folder: &Path) -> io::Result<Vec<BackupFile>> {
    let describe = |entry: io::Result<fs::DirEntry>| {
        let entry = entry?;
        let path = entry.file_name().to_string_lossy().into_owned();
        Ok(BackupFile { path, bytes: entry.metadata()?.len() })
    };
    fs::read_dir(folder)?.map(describe).collect()
}

/// Checks the blocks that a checkpoint shares with its replica, so that no backup hides damage.
#[derive(Clone, Serialize, Deserialize)]
pub(crate) struct Verify {
    pub shard: ShardId,
}

impl Method for Verify {
    const NAME: &str = "backup-verify";
    type Response = ();
}

impl Verify {
    pub(crate) async fn handle(self, router: Router) -> Result<()> {
        let _turn = router.host.backups.verifying.acquire().await.map_err(Error::storage)?;
        let members = &router.host.replicas;
        let group = GroupId::Shard(self.shard);
        if let Some(stopped) = members.stopped().into_iter().find(|it| it.group == group) {
            return Err(Error::Storage(stopped.why));
        }
        // One that has since been retired cannot be asked.
        let Ok(machine) = members.group(group).map(|group| group.machine()) else { return Ok(()) };
        blocking(move || Ok(machine.replica().verify()?)).await
    }
}

#[derive(Clone, Serialize, Deserialize)]
pub(crate) struct ReadPiece {
    pub backup: ObjectId,
    pub shard: ShardId,
    pub file: String,
    pub offset: u64,
    pub bytes: u64,
}

impl Method for ReadPiece {
    const NAME: &str = "backup-read";
    /// With its CRC-32.
    type Response = (Bytes, u32);
}

impl ReadPiece {
    pub(crate) async fn handle(self, router: Router) -> Result<(Bytes, u32)> {
        let path = file_in(&router.host.backups.checkpoint(self.backup, self.shard)?, &self.file)?;
        blocking(move || {
            let mut data = vec![0; self.bytes.min(MAX_PIECE_BYTES) as usize];
            let read = File::open(path).and_then(|file| file.read_exact_at(&mut data, self.offset));
            let crc32 = read.map(|()| crc32fast::hash(&data)).map_err(Error::storage)?;
            Ok((data.into(), crc32))
        })
        .await
    }
}
