//! Applies committed entries to a replica, and turns its flushes into Raft snapshots.

use std::any::Any;
use std::io;
use std::path::PathBuf;
use std::sync::Arc;

use futures::{Stream, TryStreamExt};
use openraft::EntryPayload;
use openraft::storage::{EntryResponder, RaftSnapshotBuilder, RaftStateMachine, SnapshotMeta};
use openraft::type_config::alias::{SnapshotMetaOf, SnapshotOf};
use serde::{Deserialize, Serialize};
use sonde_engine::{FrozenHead, Replica};

use super::encoding::{Applied, LogId, StoredMembership};
use super::progress::Progress;
use super::replica_folder::ReplicaFolder;
use super::{Command, Types};
use crate::error::{Error, Result, blocking};

/// Why an entry is refused. Every member decides the same, and the entry changes nothing.
#[derive(Clone, Debug, Serialize, Deserialize)]
pub(crate) enum Refusal {
    /// The shard has not been told which part of the collection is its own.
    Unadopted,
    Error(Error),
    /// The swaps at these places in the entry expected other documents than those stored.
    Unmet(Vec<u32>),
}

impl From<Error> for Refusal {
    fn from(error: Error) -> Self {
        Self::Error(error)
    }
}

impl From<Refusal> for Error {
    fn from(refusal: Refusal) -> Self {
        match refusal {
            Refusal::Error(error) => error,
            Refusal::Unadopted => Self::Unavailable("the shard is not ready; try again".into()),
            Refusal::Unmet(_) => Self::Conflict("a document has changed; try again".into()),
        }
    }
}

pub(crate) type Reply<T = ()> = std::result::Result<T, Refusal>;

/// What a group replicates: a replica's data, and a small state that is flushed with it.
pub(crate) trait StateMachine: Any + Send + Sync {
    fn replica(&self) -> &Replica;

    /// An error is a fault of this member alone, and stops it.
    fn apply(&self, index: u64, command: &[u8]) -> Result<Reply>;

    /// Tells it that so many entries were written before this member started.
    fn note_backlog(&self, _entries: u64) {}

    /// The state to flush. What this writes to the replica is part of the same flush.
    fn save(&self) -> Result<Vec<u8>>;

    fn restore(&self, saved: &[u8]) -> Result<()>;
}

/// The folder of a replica that was received. A member's own snapshot is its own replica.
pub(super) type SnapshotData = Option<PathBuf>;
pub(super) type Snapshot = SnapshotOf<Types, SnapshotData>;

pub(super) fn snapshot(applied: Applied, data: SnapshotData) -> Snapshot {
    let meta = SnapshotMeta { last_log_id: applied.last, last_membership: applied.membership };
    Snapshot { meta, snapshot: data }
}

pub(super) struct Applier {
    folder: Arc<ReplicaFolder>,
    applied: Applied,
    progress: Arc<Progress>,
}

/// Puts a machine in the state of its replica's last flush.
pub(super) fn restore(machine: &dyn StateMachine) -> Result<Applied> {
    let Some(flushed) = machine.replica().flushed_state()? else { return Ok(Applied::default()) };
    let (applied, saved) = Applied::decode(&flushed)?;
    machine.restore(saved)?;
    Ok(applied)
}

impl Applier {
    pub fn new(folder: Arc<ReplicaFolder>, progress: Arc<Progress>) -> Result<Self> {
        let applied = restore(&*folder.machine())?;
        progress.start_from(&applied);
        Ok(Self { folder, applied, progress })
    }

    async fn run(&mut self, index: u64, Command { request_id, bytes }: Command) -> Result<Reply> {
        self.progress.count_entry(bytes.len());
        if let Some(reply) = self.applied.sessions.cached_reply(&request_id) {
            return Ok(reply);
        }
        let machine = self.folder.machine();
        let reply = blocking(move || machine.apply(index, &bytes)).await?;
        self.applied.sessions.record_reply(&request_id, reply.clone());
        Ok(reply)
    }
}

impl RaftStateMachine<Types> for Applier {
    type SnapshotData = SnapshotData;
    type SnapshotBuilder = Flush;

    async fn applied_state(&mut self) -> io::Result<(Option<LogId>, StoredMembership)> {
        Ok((self.applied.last, self.applied.membership.clone()))
    }

    async fn apply<S>(&mut self, mut entries: S) -> io::Result<()>
    where
        S: Stream<Item = io::Result<EntryResponder<Types>>> + Unpin + Send,
    {
        while let Some((entry, responder)) = entries.try_next().await? {
            let reply = match entry.payload {
                EntryPayload::Blank => Ok(()),
                EntryPayload::Membership(membership) => {
                    self.applied.membership = StoredMembership::new(Some(entry.log_id), membership);
                    Ok(())
                }
                EntryPayload::Normal(command) => {
                    self.run(entry.log_id.index, command).await.map_err(io::Error::other)?
                }
            };
            self.applied.last = Some(entry.log_id);
            self.progress.note_applied(entry.log_id.index);
            if let Some(responder) = responder {
                responder.send(reply);
            }
        }
        Ok(())
    }

    /// Runs between two entries, so the frozen head and the state are of one log index.
    async fn get_snapshot_builder(&mut self) -> Flush {
        let machine = self.folder.machine();
        Flush {
            log_bytes: self.progress.take_unflushed_bytes(),
            saved: machine.save(),
            frozen: Some(machine.replica().freeze()),
            machine,
            applied: self.applied.clone(),
            progress: self.progress.clone(),
        }
    }

    async fn install_snapshot(
        &mut self,
        _: &SnapshotMetaOf<Types>,
        received: SnapshotData,
    ) -> io::Result<()> {
        let received = received.ok_or_else(|| io::Error::other("a snapshot has no files"))?;
        let folder = self.folder.clone();
        let replace = move || folder.replace(&received, restore);
        self.applied = blocking(replace).await.map_err(io::Error::other)?;
        fail::fail_point!("snapshot-after-install");
        self.progress.start_from(&self.applied);
        Ok(())
    }

    async fn get_current_snapshot(&mut self) -> io::Result<Option<Snapshot>> {
        Ok(self.progress.flushed().map(|applied| snapshot(applied, None)))
    }
}

pub(super) struct Flush {
    machine: Arc<dyn StateMachine>,
    frozen: Option<FrozenHead>,
    saved: Result<Vec<u8>>,
    applied: Applied,
    log_bytes: u64,
    progress: Arc<Progress>,
}

impl RaftSnapshotBuilder<Types> for Flush {
    type SnapshotData = SnapshotData;

    async fn build_snapshot(&mut self) -> io::Result<Snapshot> {
        if let Some(frozen) = self.frozen.take() {
            let state = self.saved.clone().and_then(|saved| self.applied.encode(&saved));
            let machine = self.machine.clone();
            let flush = move || Ok(machine.replica().flush(frozen, &state?)?);
            blocking(flush).await.map_err(io::Error::other)?;
            fail::fail_point!("flush-before-trim");
            self.progress.note_flush(&self.applied, self.log_bytes);
        }
        Ok(snapshot(self.applied.clone(), None))
    }
}
