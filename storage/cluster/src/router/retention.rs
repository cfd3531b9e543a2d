//! Advancing collections' watermarks: in the catalog, and then on the shards.

use std::time::{Duration, Instant};

use futures::future::join_all;
use sonde_model::{CollectionId, Expiry, Keep, ReadingsSpec, Retention};

use super::Router;
use crate::catalog::{Change, Collection};
use crate::error::{Error, Result};
use crate::shard::Command;

/// How long to wait for a shard's election. A later primary follows the catalog in any case.
const PATIENCE: Duration = Duration::from_secs(4);

impl Router {
    /// Changes how long a collection keeps its data, and expires what is older than that.
    pub async fn retain(&self, collection: CollectionId, keep: Keep) -> Result<()> {
        keep.check().map_err(|why| Error::Invalid(why.to_string()))?;
        let now = self.expiry_time();
        self.change(Change::Retain { collection, keep, now }).await?;
        let catalog = self.catalog();
        self.announce_expiry(catalog.collection_with(collection)?).await;
        Ok(())
    }

    /// Gives a new collection its first watermarks, in place of any that a wall clock gave it.
    pub(super) fn with_first_expiry(&self, spec: ReadingsSpec) -> ReadingsSpec {
        let retention = Retention { expiry: Expiry::NONE, ..spec.retention };
        ReadingsSpec { retention: retention.at(self.expiry_time()), ..spec }
    }

    /// Has the catalog expire what is due.
    pub(crate) async fn advance_expiry(&self) -> Result<()> {
        let now = self.expiry_time();
        for due in self.catalog().collections.iter() {
            if due.retention().at(now) != due.retention() {
                let keep = Keep::default();
                self.change(Change::Retain { collection: due.id, keep, now }).await?;
            }
        }
        Ok(())
    }

    /// The same, and tells the shards without waiting for their primaries to notice.
    pub(super) async fn expire(&self) -> Result<()> {
        self.advance_expiry().await?;
        for collection in self.catalog().collections.iter() {
            self.announce_expiry(collection).await;
        }
        Ok(())
    }

    async fn announce_expiry(&self, collection: &Collection) {
        let expiry = collection.retention().expiry;
        if expiry != Expiry::NONE {
            let command = Command::Expire { collection: collection.id, expiry };
            let (router, catalog) = (self.until(Some(Instant::now() + PATIENCE)), self.catalog());
            join_all(catalog.shards.iter().map(|shard| router.command(shard.id, &command))).await;
        }
    }
}
