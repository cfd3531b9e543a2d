//! What has changed in a collection, by which jobs and alerts know what to read again.

use serde::{Deserialize, Serialize};
use sonde_model::{CollectionId, Expiry, Namespace, ShardId};

use crate::error::{Error, Result};
use crate::ids::GroupId;
use crate::router::Router;
use crate::router::read;
use crate::rpc::Method;
use crate::shard::{Changed, LastWrite};

#[derive(Clone, Serialize, Deserialize)]
pub(crate) struct Changes {
    shard: ShardId,
    collection: CollectionId,
    seen: u64,
    wants_batches: bool,
}

impl Method for Changes {
    const NAME: &str = "changes";
    type Response = Changed;
}

impl Changes {
    pub(crate) async fn handle(self, router: Router) -> Result<Changed> {
        Ok(read::caught_up_primary(&router, self.shard).await?.changes(
            self.collection,
            self.seen,
            self.wants_batches,
        ))
    }
}

#[derive(Clone, Serialize, Deserialize)]
pub(crate) struct FetchLastWrite {
    shard: ShardId,
    collection: CollectionId,
}

impl Method for FetchLastWrite {
    const NAME: &str = "last-write";
    type Response = LastWrite;
}

impl FetchLastWrite {
    pub(crate) async fn handle(self, router: Router) -> Result<LastWrite> {
        Ok(read::caught_up_primary(&router, self.shard).await?.last_write(self.collection))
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

/// With every write that was acknowledged before the call.
pub async fn revision(router: &Router, name: &Namespace) -> Result<Revision> {
    let catalog = router.latest_catalog().await?;
    let Some(collection) = catalog.collection(name) else { return Ok(Revision::default()) };
    let mut indexes = Vec::new();
    for shard in catalog.shards.iter().map(|shard| shard.id) {
        let index = last_write(router, shard, collection.id).await?.index;
        indexes.extend((index > 0).then_some((shard, index)));
    }
    let expiry = Some(collection.retention().expiry);
    Ok(Revision { collection: Some(collection.id), indexes, expiry })
}

pub(super) async fn last_write(
    router: &Router,
    shard: ShardId,
    collection: CollectionId,
) -> Result<LastWrite> {
    let call = FetchLastWrite { shard, collection };
    match router.call_primary(GroupId::Shard(shard), call).await {
        // It has been drained, and receiving its chunks counted as a write elsewhere.
        Err(Error::Stale(_)) => Ok(LastWrite::default()),
        last => last,
    }
}

/// Refuses a collection that only its job may write to.
pub async fn check_not_job_output(router: &Router, name: &Namespace) -> Result<()> {
    if router.catalog().owner_of(name).is_none() {
        return Ok(());
    }
    // The cached catalog may be behind.
    match router.latest_catalog().await?.owner_of(name) {
        Some(owner) => Err(Error::Conflict(format!(
            "{name} is the output of the {0} {1:?}, which would overwrite any change; copy it \
             with $out and change the copy, write elsewhere, or drop the {0}",
            owner.kind, owner.name
        ))),
        None => Ok(()),
    }
}

/// What a shard has changed after its log index `seen`. It keeps the batches that are written only
/// for a caller that goes on asking for them.
pub async fn changes(
    router: &Router,
    shard: ShardId,
    collection: CollectionId,
    seen: u64,
    wants_batches: bool,
) -> Result<Changed> {
    let call = Changes { shard, collection, seen, wants_batches };
    match router.call_primary(GroupId::Shard(shard), call).await {
        // It has been drained, and receiving its chunks counted as a change elsewhere.
        Err(Error::Stale(_)) => Ok(Changed { latest: seen, ..Changed::default() }),
        changes => changes,
    }
}
