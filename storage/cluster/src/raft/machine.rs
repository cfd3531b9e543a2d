//! Applies committed entries to a replica, and turns its flushes into Raft snapshots.

use std::io;
use std::sync::Arc;
use std::sync::atomic::{AtomicU64, Ordering};

use futures::{Stream, TryStreamExt};
use openraft::EntryPayload;
use openraft::storage::{EntryResponder, RaftSnapshotBuilder, RaftStateMachine, SnapshotMeta};
use openraft::type_config::alias::{SnapshotMetaOf, SnapshotOf};
use parking_lot::Mutex;
use sonde_engine::{Frozen, Replica};

use super::Types;
use super::encoding::{Applied, LogId, StoredMembership};
use crate::error::{Error, Result, blocking};

/// Why every member turns an entry down. The entry changes nothing.
#[derive(Debug)]
pub(crate) enum Refusal {
    /// The shard has not been told which part of the collection is its own.
    Unadopted,
    Error(Error),
}

impl From<Error> for Refusal {
    fn from(error: Error) -> Self {
        Self::Error(error)
    }
}

pub(crate) type Reply<T = ()> = std::result::Result<T, Refusal>;

/// What a group replicates: a replica's data, and a small state that is flushed with it.
pub(crate) trait Machine: Send + Sync {
    fn replica(&self) -> &Replica;

    /// An error is a fault of this member alone, and stops it.
    fn apply(&self, index: u64, command: &[u8]) -> Result<Reply>;

    fn save(&self) -> Result<Vec<u8>>;

    fn restore(&self, saved: &[u8]) -> Result<()>;
}

#[derive(Default)]
pub(super) struct Progress {
    applied: AtomicU64,
    unflushed_bytes: AtomicU64,
    flushed: Mutex<Option<Applied>>,
}

impl Progress {
    /// What replaying an entry costs however small it is, counted as bytes.
    const ENTRY_BYTES: u64 = 1024;

    /// How many entries have been applied.
    pub fn applied(&self) -> u64 {
        self.applied.load(Ordering::Acquire)
    }

    pub fn unflushed_bytes(&self) -> u64 {
        self.unflushed_bytes.load(Ordering::Relaxed)
    }
}

pub(super) struct Applier {
    machine: Arc<dyn Machine>,
    applied: Applied,
    progress: Arc<Progress>,
}

impl Applier {
    /// Starts from the replica's last flush.
    pub fn new(machine: Arc<dyn Machine>) -> Result<Self> {
        let (mut applied, progress) = (Applied::default(), Arc::<Progress>::default());
        if let Some(flushed) = machine.replica().flushed_state()? {
            let saved;
            (applied, saved) = Applied::decode(&flushed)?;
            machine.restore(saved)?;
            progress.applied.store(applied.last.map_or(0, |id| id.index + 1), Ordering::Release);
            *progress.flushed.lock() = Some(applied.clone());
        }
        Ok(Self { machine, applied, progress })
    }

    pub fn progress(&self) -> Arc<Progress> {
        self.progress.clone()
    }
}

/// The snapshot's data is the replica's own folder.
fn snapshot(applied: Applied) -> SnapshotOf<Types, ()> {
    let meta = SnapshotMeta { last_log_id: applied.last, last_membership: applied.membership };
    SnapshotOf::<Types, ()> { meta, snapshot: () }
}

impl RaftStateMachine<Types> for Applier {
    type SnapshotData = ();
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
                    let bytes = command.0.len() as u64 + Progress::ENTRY_BYTES;
                    self.progress.unflushed_bytes.fetch_add(bytes, Ordering::Relaxed);
                    let (machine, index) = (self.machine.clone(), entry.log_id.index);
                    blocking(move || machine.apply(index, &command.0))
                        .await
                        .map_err(io::Error::other)?
                }
            };
            self.applied.last = Some(entry.log_id);
            self.progress.applied.store(entry.log_id.index + 1, Ordering::Release);
            if let Some(responder) = responder {
                responder.send(reply);
            }
        }
        Ok(())
    }

    /// Runs between two entries, so the frozen head and the state are of one log index.
    async fn get_snapshot_builder(&mut self) -> Flush {
        self.progress.unflushed_bytes.store(0, Ordering::Relaxed);
        Flush {
            frozen: Some(self.machine.replica().freeze()),
            saved: self.machine.save(),
            machine: self.machine.clone(),
            applied: self.applied.clone(),
            progress: self.progress.clone(),
        }
    }

    async fn install_snapshot(&mut self, _: &SnapshotMetaOf<Types>, (): ()) -> io::Result<()> {
        Err(io::Error::other("a group of one member has nobody to take a snapshot from"))
    }

    async fn get_current_snapshot(&mut self) -> io::Result<Option<SnapshotOf<Types, ()>>> {
        Ok(self.progress.flushed.lock().clone().map(snapshot))
    }
}

pub(super) struct Flush {
    machine: Arc<dyn Machine>,
    frozen: Option<Frozen>,
    saved: Result<Vec<u8>>,
    applied: Applied,
    progress: Arc<Progress>,
}

impl RaftSnapshotBuilder<Types> for Flush {
    type SnapshotData = ();

    async fn build_snapshot(&mut self) -> io::Result<SnapshotOf<Types, ()>> {
        if let Some(frozen) = self.frozen.take() {
            let state = self.saved.clone().and_then(|saved| self.applied.encode(&saved));
            let machine = self.machine.clone();
            let flush = move || Ok(machine.replica().flush(frozen, &state?)?);
            blocking(flush).await.map_err(io::Error::other)?;
            fail::fail_point!("flush-before-trim");
            *self.progress.flushed.lock() = Some(self.applied.clone());
        }
        Ok(snapshot(self.applied.clone()))
    }
}
