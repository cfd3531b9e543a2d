//! Jobs' records in the catalog, and the changes that they follow.

use bson::Document;
use sonde_model::{CollectionId, Namespace, ShardId};

use super::Router;
use crate::catalog::{Change, Job};
use crate::error::Result;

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
        self.members.catalog.change(Change::CreateJob { name, from, into, settings }).await
    }

    /// The job under a new epoch, which fences whoever ran it before.
    pub async fn claim_job(&self, name: &str) -> Result<Job> {
        self.members.catalog.change(Change::ClaimJob { name: name.to_owned() }).await?;
        self.catalog().job(name).cloned()
    }

    /// Durably replaces the progress of the job that is claimed under `epoch`.
    pub async fn record_job_progress(&self, epoch: u32, progress: Document) -> Result<()> {
        self.members.catalog.change(Change::RecordJobProgress { epoch, progress }).await
    }

    pub async fn drop_job(&self, name: &str) -> Result<()> {
        self.members.catalog.change(Change::DropJob { name: name.to_owned() }).await
    }

    /// The start of each five-minute bucket that a shard has changed after its log index `seen`,
    /// ascending, with the index of its last change.
    pub async fn changes(
        &self,
        shard: ShardId,
        collection: CollectionId,
        seen: u64,
    ) -> Result<Vec<(i64, u64)>> {
        let member = self.members.shard(shard)?;
        member.group.catch_up().await?;
        Ok(member.shard.changes(collection, seen))
    }
}
