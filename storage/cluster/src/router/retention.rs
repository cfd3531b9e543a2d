//! Advancing collections' watermarks: in the catalog, and then on the shards.

use std::time::{Duration, Instant};

use bson::DateTime;
use futures::future::join_all;
use sonde_model::{CollectionId, Expiry, Keep};

use super::Router;
use crate::catalog::{Change, Collection};
use crate::error::{Error, Result};
use crate::shard::Command;

/// How long to wait for a shard's election. A later primary follows the catalog in any case.
const PATIENCE: Duration = Duration::from_secs(4);

impl Router {
    /// Changes how long a collection keeps its data, and expires what is older than that at `now`.
    pub async fn retain(&self, collection: CollectionId, keep: Keep, now: DateTime) -> Result<()> {
        keep.check().map_err(|why| Error::Invalid(why.to_string()))?;
        self.change(Change::Retain { collection, keep, now }).await?;
        let catalog = self.catalog();
        self.announce_expiry(catalog.collection_with(collection)?).await;
        Ok(())
    }

    /// Has the catalog expire what is due at `now`.
    pub(crate) async fn advance_expiry(&self, now: DateTime) -> Result<()> {
        for due in self.catalog().collections.iter() {
            if due.retention().at(now) != due.retention() {
                let keep = Keep::default();
                self.change(Change::Retain { collection: due.id, keep, now }).await?;
            }
        }
        Ok(())
    }

    /// The same, and tells the shards without waiting for their primaries to notice.
    pub(super) async fn expire(&self, now: DateTime) -> Result<()> {
        self.advance_expiry(now).await?;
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
