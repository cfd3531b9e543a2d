//! Jobs' records in the catalog, and the changes that they follow.

use bson::Document;
use bytes::Bytes;
use serde::{Deserialize, Serialize};
use sonde_model::{CollectionId, Expiry, Namespace, ShardId};

use super::{Call, Router};
use crate::catalog::{Change, Job};
use crate::error::{Error, Result};
use crate::ids::GroupId;
use crate::shard::LastWrite;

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

#[derive(Clone, Serialize, Deserialize)]
pub(super) struct FetchLastWrite {
    shard: ShardId,
    collection: CollectionId,
}

impl Call for FetchLastWrite {
    const TOPIC: &str = "last-write";
    type Answer = LastWrite;

    async fn answer(self, router: &Router, _: Bytes) -> Result<LastWrite> {
        Ok(router.current_shard(self.shard).await?.last_write(self.collection))
    }
}

/// Stands for a collection's contents: if two are equal, nothing was written between them.
#[derive(Clone, Debug, Default, PartialEq, Eq, Serialize, Deserialize)]
pub struct Revision {
    /// `None` while the collection is missing.
    collection: Option<CollectionId>,
    /// The log index of the last change, on each shard that has made one.
    indexes: Vec<(ShardId, u64)>,
    expiry: Option<Expiry>,
}

impl Router {
    /// With every write that was acknowledged before the call.
    pub async fn revision(&self, name: &Namespace) -> Result<Revision> {
        let catalog = self.sync().await?;
        let Some(collection) = catalog.collection(name) else { return Ok(Revision::default()) };
        let mut indexes = Vec::new();
        for shard in catalog.shards.iter().map(|shard| shard.id) {
            let index = self.last_write(shard, collection.id).await?.index;
            indexes.extend((index > 0).then_some((shard, index)));
        }
        let expiry = Some(collection.retention().expiry);
        Ok(Revision { collection: Some(collection.id), indexes, expiry })
    }

    pub(super) async fn last_write(
        &self,
        shard: ShardId,
        collection: CollectionId,
    ) -> Result<LastWrite> {
        let call = FetchLastWrite { shard, collection };
        match self.ask_primary(GroupId::Shard(shard), call, Bytes::new()).await {
            // It has been drained, and receiving its chunks counted as a write elsewhere.
            Err(Error::Stale(_)) => Ok(LastWrite::default()),
            last => last,
        }
    }

    /// Refuses a collection that only its job may write to.
    pub async fn check_not_job_output(&self, name: &Namespace) -> Result<()> {
        if self.catalog().job_into(name).is_none() {
            return Ok(());
        }
        // The cached catalog may be behind.
        match self.sync().await?.job_into(name) {
            Some(job) => Err(Error::Conflict(format!(
                "{name} is the output of the job {:?}, which would overwrite any change; copy it \
                 with $out and change the copy, write elsewhere, or drop the job",
                job.name
            ))),
            None => Ok(()),
        }
    }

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
