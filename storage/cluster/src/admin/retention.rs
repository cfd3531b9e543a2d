//! Advancing collections' watermarks: in the catalog, and then on the shards.

use std::time::Duration;

use futures::future::join_all;
use sonde_model::{CollectionId, Expiry, ReadingsSpec, Retention, RetentionChange};

use crate::catalog::{Change, Collection};
use crate::clock::Instant;
use crate::error::{Error, Result};
use crate::router::Router;
use crate::shard::Command;

/// How long to wait for a shard's election. A later primary follows the catalog in any case.
const TIMEOUT: Duration = Duration::from_secs(4);

/// Changes how long a collection keeps its data, and expires what is older than that.
pub async fn retain(
    router: &Router,
    collection: CollectionId,
    keep: RetentionChange,
) -> Result<()> {
    keep.check().map_err(|why| Error::Invalid(why.to_string()))?;
    let now = router.host.expiry_time();
    router.change(Change::Retain { collection, keep, now }).await?;
    let catalog = router.catalog();
    announce_expiry(router, catalog.collection_with(collection)?).await;
    Ok(())
}

/// Gives a new collection its first watermarks, in place of any that a wall clock gave it.
pub(super) fn with_first_expiry(router: &Router, spec: ReadingsSpec) -> ReadingsSpec {
    let retention = Retention { expiry: Expiry::NONE, ..spec.retention };
    ReadingsSpec { retention: retention.at(router.host.expiry_time()), ..spec }
}

/// Has the catalog expire what is due.
pub(crate) async fn advance_expiry(router: &Router) -> Result<()> {
    let now = router.host.expiry_time();
    for due in router.catalog().collections.iter() {
        if due.retention().at(now) != due.retention() {
            let keep = RetentionChange::default();
            router.change(Change::Retain { collection: due.id, keep, now }).await?;
        }
    }
    Ok(())
}

/// The same, and tells the shards without waiting for their primaries to notice.
pub(super) async fn expire(router: &Router) -> Result<()> {
    advance_expiry(router).await?;
    for collection in router.catalog().collections.iter() {
        announce_expiry(router, collection).await;
    }
    Ok(())
}

async fn announce_expiry(router: &Router, collection: &Collection) {
    let expiry = collection.retention().expiry;
    if expiry != Expiry::NONE {
        let command = Command::Expire { collection: collection.id, expiry };
        let (router, catalog) = (router.until(Some(Instant::now() + TIMEOUT)), router.catalog());
        join_all(catalog.shards.iter().map(|shard| router.command(shard.id, &command))).await;
    }
}
