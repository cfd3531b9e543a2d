//! Copies a replica to a member that the log cannot bring up to date.
//!
//! The primary makes a RocksDB checkpoint and sends its files a piece at a time. The member checks
//! every block, and reads from the copy itself which log index it stands for.

use std::fs::{self, File};
use std::io::{Read, Write};
use std::path::{Path, PathBuf};
use std::sync::Arc;

use bson::oid::ObjectId;
use bytes::Bytes;
use serde::{Deserialize, Serialize};
use sonde_engine::{Replica, Resources};

use super::encoding::{Applied, Vote, VoteRecord};
use super::replica_folder::ReplicaFolder;
use super::{Group, StateMachine, machine, replica_folder};
use crate::error::{Error, Result, blocking};
use crate::ids::{GroupId, MemberId};
use crate::rpc::Method;

const PIECE_BYTES: u64 = 1 << 20;

/// One step of the snapshot with this id.
#[derive(Serialize, Deserialize)]
pub(crate) struct InstallSnapshot(ObjectId, Step);

#[derive(Serialize, Deserialize)]
enum Step {
    Begin,
    Append { file: String, data: Bytes },
    Install { vote: VoteRecord },
}

impl Method for InstallSnapshot {
    const NAME: &str = "raft-snapshot";
    /// The member's vote, after the last step.
    type Response = Option<VoteRecord>;
}

impl InstallSnapshot {
    /// A step runs to its end even if the sender leaves.
    pub async fn handle(self, group: Arc<Group>) -> Result<Option<VoteRecord>> {
        let receive = async move { receive(&group, self.0, self.1).await };
        tokio::spawn(receive).await.map_err(Error::storage)?
    }
}

/// A folder that is deleted with this, unless it has been renamed.
pub(crate) struct TempFolder(pub(super) PathBuf);

impl TempFolder {
    pub(super) async fn checkpoint(machine: Arc<dyn StateMachine>, path: PathBuf) -> Result<Self> {
        let temporary = Self(path);
        blocking(move || Ok(machine.replica().checkpoint(&temporary.0).map(|()| temporary)?)).await
    }

    pub fn path(&self) -> &Path {
        &self.0
    }
}

impl Drop for TempFolder {
    fn drop(&mut self) {
        // If this fails, the next start deletes the folder.
        fs::remove_dir_all(&self.0).ok();
    }
}

/// Returns the member's vote.
pub(super) async fn send<F: Future<Output = Result<Option<VoteRecord>>>>(
    replica_folder: &ReplicaFolder,
    (group, to): (GroupId, MemberId),
    vote: Vote,
    call: impl Fn(InstallSnapshot) -> F,
) -> Result<Vote> {
    let id = crate::clock::object_id();
    let send = |step| call(InstallSnapshot(id, step));
    send(Step::Begin).await?;
    tracing::info!("copying {group} to node {}", to.node());

    let outgoing = replica_folder.config.path.join(format!("outgoing-{id}"));
    let temporary = TempFolder::checkpoint(replica_folder.machine(), outgoing).await?;
    for path in files(&temporary.0)? {
        let name = path.file_name().unwrap_or_default().to_string_lossy();
        let mut file = Some(File::open(&path).map_err(Error::storage)?);
        while let Some(open) = file.take() {
            let piece;
            (piece, file) = blocking(move || read_piece(open)).await?;
            send(Step::Append { file: name.to_string(), data: piece }).await?;
        }
    }
    let installed = send(Step::Install { vote: vote.into() }).await;
    if let Err(Error::Storage(_)) = installed {
        // If the damage came from here, this finds it, and another replica takes over.
        let machine = replica_folder.machine();
        blocking(move || Ok(machine.replica().verify()?)).await?;
    }
    installed?.map(Into::into).ok_or_else(|| Error::storage("a snapshot got no answer"))
}

pub(super) fn files(folder: &Path) -> Result<Vec<PathBuf>> {
    let paths = fs::read_dir(folder).and_then(|all| all.map(|file| Ok(file?.path())).collect());
    paths.map_err(Error::storage)
}

/// Gives the file back if it may hold more.
pub(super) fn read_piece(file: File) -> Result<(Bytes, Option<File>)> {
    let mut piece = Vec::new();
    let length = (&file).take(PIECE_BYTES).read_to_end(&mut piece).map_err(Error::storage)?;
    Ok((piece.into(), (length as u64 == PIECE_BYTES).then_some(file)))
}

async fn receive(group: &Group, id: ObjectId, step: Step) -> Result<Option<VoteRecord>> {
    let mut incoming = group.incoming.lock().await;
    let folder = group.folder.config.path.join(format!("incoming-{id}"));
    let is_current = incoming.as_ref().is_some_and(|temporary| temporary.0 == folder);
    if let (Step::Begin | Step::Append { .. }, Some(shortage)) =
        (&step, group.folder.config.room.shortage().filter(|_| group.id != GroupId::Catalog))
    {
        *incoming = None;
        return Err(Error::DiskFull(shortage.explain("the snapshot's receiver")));
    }
    match step {
        Step::Begin => {
            fs::create_dir(&folder).map_err(Error::storage)?;
            *incoming = Some(TempFolder(folder));
        }
        _ if !is_current => return Err(Error::Conflict("a newer snapshot is on its way".into())),
        Step::Append { file, data } => blocking(move || append(&folder, &file, &data)).await?,
        Step::Install { vote } => {
            let vote = Vote::from(vote);
            let _deleted_after = incoming.take();
            let path = folder.clone();
            let resources = group.folder.config.resources.clone();
            let applied = blocking(move || sync_and_verify(&path, &resources)).await?;
            if applied.last.is_some_and(|last| last.leader_id > vote.leader_id) {
                return Err(Error::Conflict("the snapshot's sender is no longer primary".into()));
            }
            fail::fail_point!("snapshot-before-install");
            let snapshot = machine::snapshot(applied, Some(folder));
            let installed = group.raft.install_full_snapshot(vote, snapshot).await;
            return Ok(Some(installed.map_err(Error::storage)?.vote.into()));
        }
    }
    Ok(None)
}

/// Refuses a name from another node that would lead out of the folder.
fn file_in(folder: &Path, name: &str) -> Result<PathBuf> {
    match Path::new(name).file_name().is_some_and(|last| last == name) {
        true => Ok(folder.join(name)),
        false => Err(Error::Invalid(format!("{name:?} is no file of a snapshot"))),
    }
}

pub(super) fn append(folder: &Path, name: &str, data: &[u8]) -> Result<()> {
    let file = File::options().create(true).append(true).open(file_in(folder, name)?);
    file.and_then(|mut file| file.write_all(data)).map_err(Error::storage)
}

/// Makes a received replica durable, and checks it.
pub(super) fn sync_and_verify(folder: &Path, resources: &Resources) -> Result<Applied> {
    for path in files(folder)?.iter().map(PathBuf::as_path).chain([folder]) {
        replica_folder::sync(path).map_err(Error::storage)?;
    }
    let replica = Replica::open(folder, resources)?;
    replica.verify()?;
    let state = replica.flushed_state()?.ok_or_else(|| Error::storage("a snapshot is empty"))?;
    Ok(Applied::decode(&state)?.0)
}
