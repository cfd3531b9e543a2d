//! What a node keeps for the backups under way, for as long as they ask it to.

use std::collections::BTreeMap;
use std::path::PathBuf;
use std::sync::Arc;
use std::time::Duration;

use bson::oid::ObjectId;
use parking_lot::Mutex;
use sonde_model::ShardId;
use tokio::sync::Semaphore;

use crate::catalog::{Catalog, Change};
use crate::clock::Instant;
use crate::error::{Error, Result};
use crate::ids::GroupId;
use crate::raft::TempFolder;
use crate::record;
use crate::shard::Command;

pub const RENEW_EVERY: Duration = Duration::from_millis(500);
const HOLD_LAPSES: Duration = Duration::from_secs(3);
/// Much longer, since losing these loses all that was copied.
const CHECKPOINTS_LAPSE: Duration = Duration::from_secs(30);
const POLL_INTERVAL: Duration = Duration::from_millis(20);
/// How many of a node's shards flush for backups at once, and how many are read.
const AT_ONCE: usize = 2;

struct Lease {
    renewed: Instant,
    holds_moves: bool,
    checkpoints: BTreeMap<ShardId, TempFolder>,
}

pub(crate) struct Leases {
    by_backup: Arc<Mutex<BTreeMap<ObjectId, Lease>>>,
    pub flushing: Semaphore,
    pub exporting: Semaphore,
}

impl Default for Leases {
    fn default() -> Self {
        let (flushing, exporting) = (Semaphore::new(AT_ONCE), Semaphore::new(AT_ONCE));
        Self { by_backup: Arc::default(), flushing, exporting }
    }
}

impl Leases {
    fn renewed<T>(&self, backup: ObjectId, change: impl FnOnce(&mut Lease) -> T) -> T {
        let mut all = self.by_backup.lock();
        let lease = all.entry(backup).or_insert_with(|| {
            tokio::spawn(lapse(self.by_backup.clone(), backup));
            Lease { renewed: Instant::now(), holds_moves: false, checkpoints: BTreeMap::new() }
        });
        lease.renewed = Instant::now();
        change(lease)
    }

    pub fn renew(&self, backup: ObjectId, holds_moves: bool) {
        self.renewed(backup, |lease| lease.holds_moves = holds_moves);
    }

    pub fn keep(&self, backup: ObjectId, shard: ShardId, checkpoint: TempFolder) {
        self.renewed(backup, |lease| lease.checkpoints.insert(shard, checkpoint));
    }

    pub fn end(&self, backup: ObjectId) {
        let ended = self.by_backup.lock().remove(&backup);
        tokio::task::spawn_blocking(move || drop(ended));
    }

    pub fn checkpoint(&self, backup: ObjectId, shard: ShardId) -> Result<PathBuf> {
        let all = self.by_backup.lock();
        let kept = all.get(&backup).and_then(|lease| lease.checkpoints.get(&shard));
        let gone = || Error::Conflict("its node has restarted, or was cut off for too long".into());
        Ok(kept.ok_or_else(gone)?.path().to_owned())
    }

    /// Returns when a command may go into a group's log.
    pub async fn admit(&self, catalog: &Catalog, group: GroupId, command: &[u8]) {
        let holds = |lease: &Lease| lease.holds_moves && lease.renewed.elapsed() < HOLD_LAPSES;
        let is_held = || self.by_backup.lock().values().any(holds);
        if is_held()
            && let Some(what) = held_back(catalog, group, command)
        {
            tracing::info!("{what} waits for a backup");
            while is_held() {
                tokio::time::sleep(POLL_INTERVAL).await;
            }
        }
    }
}

/// What a command is, if it must not come between the checkpoints of two shards.
fn held_back(catalog: &Catalog, group: GroupId, command: &[u8]) -> Option<&'static str> {
    if group == GroupId::Catalog {
        let is_move = matches!(record::decode(command).ok()?.0, Change::BeginMigration { .. });
        return is_move.then_some("a chunk's move");
    }
    // `sonde migrate` notes in one shard what it has stored in the others.
    let (Command::WriteDocuments { collection, .. } | Command::SwapDocuments { collection, .. }) =
        record::decode(command).ok()?.0
    else {
        return None;
    };
    let name = catalog.collection_with(collection).ok()?.name.as_str();
    name.ends_with(".migration").then_some("the progress of a copy from MongoDB")
}

async fn lapse(all: Arc<Mutex<BTreeMap<ObjectId, Lease>>>, backup: ObjectId) {
    let is_live = |lease: &Lease| lease.renewed.elapsed() < CHECKPOINTS_LAPSE;
    while all.lock().get(&backup).is_some_and(is_live) {
        tokio::time::sleep(RENEW_EVERY).await;
    }
    let lapsed = all.lock().remove(&backup);
    tokio::task::spawn_blocking(move || drop(lapsed));
}
