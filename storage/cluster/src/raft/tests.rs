//! openraft's own conformance suite, on the log and the encodings.

use std::io;
use std::sync::Arc;

use futures::{Stream, TryStreamExt};
use openraft::storage::{EntryResponder, RaftSnapshotBuilder, RaftStateMachine, SnapshotMeta};
use openraft::testing::log::{StoreBuilder, Suite};
use openraft::type_config::alias::{SnapshotMetaOf, SnapshotOf};
use openraft::{EntryPayload, StorageError};
use parking_lot::Mutex;
use sonde_engine::Resources;
use tempfile::TempDir;

use super::encoding::{Applied, LogId, StoredMembership};
use super::log::GroupLog;
use super::{Log, Types};
use crate::ids::GroupId;

/// The suite needs a state machine beside the log. This one is only its encoded position.
#[derive(Clone, Default)]
struct Position {
    applied: Applied,
    snapshot: Arc<Mutex<Option<Vec<u8>>>>,
}

fn snapshot(bytes: Vec<u8>) -> SnapshotOf<Types, Vec<u8>> {
    let (applied, _) = Applied::decode(&bytes).unwrap();
    let meta = SnapshotMeta { last_log_id: applied.last, last_membership: applied.membership };
    SnapshotOf::<Types, _> { meta, snapshot: bytes }
}

impl RaftSnapshotBuilder<Types> for Position {
    type SnapshotData = Vec<u8>;

    async fn build_snapshot(&mut self) -> io::Result<SnapshotOf<Types, Vec<u8>>> {
        Ok(snapshot(self.snapshot.lock().insert(self.applied.encode(&[]).unwrap()).clone()))
    }
}

impl RaftStateMachine<Types> for Position {
    type SnapshotData = Vec<u8>;
    type SnapshotBuilder = Self;

    async fn applied_state(&mut self) -> io::Result<(Option<LogId>, StoredMembership)> {
        Ok((self.applied.last, self.applied.membership.clone()))
    }

    async fn apply<S>(&mut self, mut entries: S) -> io::Result<()>
    where
        S: Stream<Item = io::Result<EntryResponder<Types>>> + Unpin + Send,
    {
        while let Some((entry, responder)) = entries.try_next().await? {
            self.applied.last = Some(entry.log_id);
            if let EntryPayload::Membership(membership) = entry.payload {
                self.applied.membership = StoredMembership::new(Some(entry.log_id), membership);
            }
            responder.into_iter().for_each(|responder| responder.send(Ok(())));
        }
        Ok(())
    }

    async fn get_snapshot_builder(&mut self) -> Self {
        self.clone()
    }

    async fn install_snapshot(
        &mut self,
        _: &SnapshotMetaOf<Types>,
        bytes: Vec<u8>,
    ) -> io::Result<()> {
        self.applied = Applied::decode(&bytes).unwrap().0;
        *self.snapshot.lock() = Some(bytes);
        Ok(())
    }

    async fn get_current_snapshot(&mut self) -> io::Result<Option<SnapshotOf<Types, Vec<u8>>>> {
        Ok(self.snapshot.lock().clone().map(snapshot))
    }
}

struct Fresh;

impl StoreBuilder<Types, GroupLog, Position, TempDir> for Fresh {
    async fn build(&self) -> Result<(TempDir, GroupLog, Position), StorageError<Types>> {
        let folder = TempDir::new().unwrap();
        let log = Log::open(folder.path(), &Resources::new(1 << 20), 1 << 20).unwrap();
        Ok((folder, log.of(GroupId::Catalog), Position::default()))
    }
}

#[tokio::test]
async fn the_log_passes_openrafts_storage_suite() {
    Suite::test_all(Fresh).await.unwrap();
}
