//! Collections, sources and compaction.

use std::sync::Arc;
use std::time::{Duration, Instant};

use bson::Document;
use bytes::Bytes;
use futures::future::{join_all, try_join_all};
use serde::{Deserialize, Serialize};
use sonde_model::{CollectionId, Namespace, ReadingsSpec};

use super::{Call, Router};
use crate::catalog::{Change, Collection};
use crate::error::{Error, Result};
use crate::record;
use crate::shard::Command;

/// How long a drop waits for a shard's election. A later primary finishes it in any case.
const DROP_PATIENCE: Duration = Duration::from_secs(4);

#[derive(Clone, Serialize, Deserialize)]
pub(super) struct Compact;

impl Call for Compact {
    const TOPIC: &str = "compact";
    type Answer = ();

    async fn answer(self, router: &Router, _: Bytes) -> Result<()> {
        router.node.upkeep.compact_fully().await
    }
}

impl Router {
    /// A plain collection has no `spec`.
    pub async fn create_collection(
        &self,
        name: &Namespace,
        spec: Option<ReadingsSpec>,
    ) -> Result<Arc<Collection>> {
        let spec = spec.map(|spec| self.with_first_expiry(spec));
        self.change(Change::CreateCollection { name: name.clone(), spec }).await?;
        self.catalog().existing(name).cloned()
    }

    /// One whose fields [`Self::respecify`] can still change.
    pub async fn create_uncut(
        &self,
        name: &Namespace,
        spec: ReadingsSpec,
    ) -> Result<Arc<Collection>> {
        let spec = self.with_first_expiry(spec);
        self.change(Change::CreateUncut { name: name.clone(), spec }).await?;
        self.catalog().existing(name).cloned()
    }

    /// Gives a collection another spec and id, unless it has chunks or is in use.
    pub async fn respecify(&self, collection: CollectionId, spec: ReadingsSpec) -> Result<()> {
        let spec = self.with_first_expiry(spec);
        self.change(Change::Respecify { collection, spec }).await
    }

    /// Puts a readings collection in the place of an empty one. A write that races with this either
    /// makes it fail or is refused, since the shard finds it empty and drops it in one log entry.
    pub async fn replace_empty(
        &self,
        old: &Collection,
        spec: ReadingsSpec,
        is_uncut: bool,
    ) -> Result<Arc<Collection>> {
        self.catalog().check_unused(&old.name)?;
        let collection = old.id;
        if let Some(map) = &old.chunks {
            let only = map.chunks()[0].shard;
            if map.chunks().iter().any(|chunk| chunk.shard != only) {
                return Err(Error::Conflict(format!(
                    "{} is already spread over shards by another key; drop it first, or shard a \
                     new one and copy into it with $merge",
                    old.name
                )));
            }
            let entry = record::encode(&Command::Vacate { collection }, &[])?;
            self.deliver(old, (only, vec![entry.into()])).await?;
        }
        let is_vacated = old.chunks.is_some();
        let spec = self.with_first_expiry(spec);
        self.change(Change::Replace { collection, is_vacated, spec, is_uncut }).await?;
        self.catalog().existing(&old.name).cloned()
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
        let before = self.sync().await?;
        self.change(Change::DropCollection { name: name.clone() }).await?;
        // Every shard is told, so that none serves a router that has not heard yet.
        let (after, router) = (self.catalog(), self.until(Some(Instant::now() + DROP_PATIENCE)));
        for dropped in before.collections.iter().filter(|known| after.has_dropped(known.id)) {
            let command = Command::Drop { collection: dropped.id };
            join_all(after.shards.iter().map(|shard| router.command(shard.id, &command))).await;
        }
        Ok(())
    }

    pub async fn add_source(
        &self,
        name: &str,
        collection: &Namespace,
        settings: Document,
    ) -> Result<()> {
        let (name, collection) = (name.to_owned(), collection.clone());
        self.change(Change::AddSource { name, collection, settings }).await
    }

    pub async fn remove_source(&self, name: &str) -> Result<()> {
        self.change(Change::RemoveSource { name: name.to_owned() }).await
    }

    pub async fn set_source_paused(&self, name: &str, is_paused: bool) -> Result<()> {
        self.change(Change::SetSourcePaused { name: name.to_owned(), is_paused }).await
    }

    /// Durably sets these top-level fields of a source's progress. One that is a document with
    /// an int64 `rank` is never replaced by a lower rank, so a late call undoes nothing.
    pub async fn record_progress(&self, source: u32, progress: Document) -> Result<()> {
        self.change(Change::RecordProgress { source, progress }).await
    }

    /// Moves a source past `era`, unless another consumer has done so.
    pub async fn end_era(&self, source: u32, era: u32) -> Result<()> {
        self.change(Change::EndEra { source, era }).await
    }

    /// Expires what is due. Then, on every node that is up: flushes, merges each hour into one
    /// run, and trims the log.
    pub async fn compact(&self) -> Result<()> {
        self.expire().await?;
        let catalog = self.catalog();
        let up = catalog.nodes.iter().filter(|node| self.is_up(node.id));
        try_join_all(up.map(|node| self.ask(node.id, Compact, Bytes::new()))).await.map(drop)
    }
}
