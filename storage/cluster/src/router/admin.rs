//! Collections, sources and status.

use std::sync::Arc;

use bson::Document;
use sonde_engine::Tally;
use sonde_model::{CollectionId, Namespace, ReadingsSpec, ShardId};

use super::Router;
use crate::catalog::{Change, Collection};
use crate::error::{Error, Result, blocking};

#[derive(Clone, Debug)]
pub struct ShardStatus {
    pub id: ShardId,
    pub zone: Option<String>,
    pub primary: Option<String>,
    /// The voters' addresses.
    pub members: Vec<String>,
    pub chunks: usize,
    pub collections: Vec<(CollectionId, Tally)>,
}

impl Router {
    /// A plain collection has no `spec`.
    pub async fn create_collection(
        &self,
        name: &Namespace,
        spec: Option<ReadingsSpec>,
    ) -> Result<Arc<Collection>> {
        self.members.catalog.change(Change::CreateCollection { name: name.clone(), spec }).await?;
        self.catalog().existing(name).cloned()
    }

    /// The collection of that name, whatever its spec, or else a new one.
    pub async fn ensure_collection(
        &self,
        name: &Namespace,
        spec: Option<ReadingsSpec>,
    ) -> Result<Arc<Collection>> {
        if let Some(existing) = self.catalog().collection(name) {
            return Ok(existing.clone());
        }
        match self.create_collection(name, spec).await {
            Err(Error::AlreadyExists(_)) => self.catalog().existing(name).cloned(),
            created => created,
        }
    }

    /// Its dead letters go too.
    pub async fn drop_collection(&self, name: &Namespace) -> Result<()> {
        self.members.catalog.change(Change::DropCollection { name: name.clone() }).await?;
        self.members.finish_drops().await
    }

    pub async fn add_source(
        &self,
        name: &str,
        collection: &Namespace,
        settings: Document,
    ) -> Result<()> {
        let (name, collection) = (name.to_owned(), collection.clone());
        self.members.catalog.change(Change::AddSource { name, collection, settings }).await
    }

    pub async fn remove_source(&self, name: &str) -> Result<()> {
        self.members.catalog.change(Change::RemoveSource { name: name.to_owned() }).await
    }

    /// Durably sets these top-level fields of a source's progress.
    pub async fn record_progress(&self, source: u32, progress: Document) -> Result<()> {
        self.members.catalog.change(Change::RecordProgress { source, progress }).await
    }

    pub async fn shard_status(&self) -> Result<Vec<ShardStatus>> {
        let (members, catalog) = (self.members.clone(), self.catalog());
        blocking(move || {
            let address =
                |id| Some(catalog.nodes.iter().find(|node| node.id == id)?.address.clone());
            let status = |&id: &ShardId| {
                let member = members.shard(id)?;
                let (primary, voters) = member.group.members();
                let maps = catalog.collections.iter().filter_map(|c| c.chunks.as_ref());
                let tally = |collection| Ok((collection, member.shard.tally(collection)?));
                Ok(ShardStatus {
                    id,
                    zone: None,
                    primary: primary.and_then(address),
                    members: voters.into_iter().filter_map(address).collect(),
                    chunks: maps.flat_map(|map| map.chunks()).filter(|c| c.shard == id).count(),
                    collections: member
                        .shard
                        .collections()
                        .into_iter()
                        .map(tally)
                        .collect::<Result<_>>()?,
                })
            };
            catalog.shards.iter().map(status).collect()
        })
        .await
    }

    /// Flushes, merges each hour into one run, and trims the log.
    pub async fn compact(&self) -> Result<()> {
        self.upkeep.compact_fully().await
    }
}
