//! Jobs' records in the catalog, and the changes that they follow.

use bson::Document;
use bytes::Bytes;
use serde::{Deserialize, Serialize};
use sonde_model::{CollectionId, Namespace, ShardId};

use super::{Call, Router};
use crate::catalog::{Change, Job};
use crate::error::{Error, Result};
use crate::ids::GroupId;

#[derive(Clone, Serialize, Deserialize)]
pub(super) struct Changes {
    shard: ShardId,
    collection: CollectionId,
    seen: u64,
}

impl Call for Changes {
    const TOPIC: &str = "changes";
    type Answer = Vec<(i64, u64)>;

    async fn answer(self, router: &Router, _: Bytes) -> Result<Self::Answer> {
        Ok(router.current_shard(self.shard).await?.changes(self.collection, self.seen))
    }
}

impl Router {
    /// Also creates `into`, as a plain collection, if it is missing.
    pub async fn create_job(
        &self,
        name: &str,
        from: &Namespace,
        into: &Namespace,
        settings: Document,
    ) -> Result<()> {
        let (name, from, into) = (name.to_owned(), from.clone(), into.clone());
        self.change(Change::CreateJob { name, from, into, settings }).await
    }

    /// The job under a new epoch, which fences whoever ran it before.
    pub async fn claim_job(&self, name: &str) -> Result<Job> {
        self.change(Change::ClaimJob { name: name.to_owned(), runner: self.node_id() }).await?;
        let job = self.catalog().job(name)?.clone();
        match job.runner == self.node_id() {
            true => Ok(job),
            false => Err(Error::Conflict(format!("another node has taken the job {name:?} on"))),
        }
    }

    /// Durably replaces the progress of the job that is claimed under `epoch`.
    pub async fn record_job_progress(&self, epoch: u32, progress: Document) -> Result<()> {
        self.change(Change::RecordJobProgress { epoch, progress }).await
    }

    pub async fn drop_job(&self, name: &str) -> Result<()> {
        self.change(Change::DropJob { name: name.to_owned() }).await
    }

    /// The start of each five-minute bucket that a shard has changed after its log index `seen`,
    /// ascending, with the index of its last change.
    pub async fn changes(
        &self,
        shard: ShardId,
        collection: CollectionId,
        seen: u64,
    ) -> Result<Vec<(i64, u64)>> {
        let call = Changes { shard, collection, seen };
        match self.ask_primary(GroupId::Shard(shard), call, Bytes::new()).await {
            // It has been drained, and receiving its chunks counted as a change elsewhere.
            Err(Error::Stale(_)) => Ok(Vec::new()),
            changes => changes,
        }
    }
}
