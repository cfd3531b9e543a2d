//! Asking the primary of a plain collection for its size, or for all of a small one.

use bson::Document;
use serde::{Deserialize, Serialize};
use sonde_engine::Accuracy;
use sonde_model::{CollectionId, KeyRange, ShardId};

use crate::catalog::Collection;
use crate::error::{Error, Result, blocking};
use crate::ids::GroupId;
use crate::router::Router;
use crate::router::delivery;
use crate::router::read;
use crate::router::stats::FetchChunkStats;
use crate::rpc::Method;

#[derive(Clone, Serialize, Deserialize)]
pub(crate) struct PlainSize {
    shard: ShardId,
    collection: CollectionId,
}

impl Method for PlainSize {
    const NAME: &str = "plain-size";
    type Response = u64;
}

impl PlainSize {
    pub(crate) async fn handle(self, router: Router) -> Result<u64> {
        let shard = read::caught_up_primary(&router, self.shard).await?;
        blocking(move || {
            let all = [KeyRange::all()];
            // This fails if the collection has moved away, where it would weigh nothing.
            shard.snapshot(self.collection, &all)?;
            Ok(shard.weigh(self.collection, &all, Accuracy::Exact)?[0].stats.totals.bytes)
        })
        .await
    }
}

#[derive(Clone, Serialize, Deserialize)]
pub(crate) struct AllDocuments {
    shard: ShardId,
    collection: CollectionId,
}

impl Method for AllDocuments {
    const NAME: &str = "all-documents";
    type Response = Vec<Document>;
}

impl AllDocuments {
    pub(crate) async fn handle(self, router: Router) -> Result<Vec<Document>> {
        let shard = read::caught_up_primary(&router, self.shard).await?;
        blocking(move || {
            let snapshot = shard.snapshot(self.collection, &[KeyRange::all()])?;
            let parse = |bytes: Vec<u8>| Document::from_reader(&bytes[..]).map_err(Error::storage);
            snapshot.documents(&KeyRange::all()).map(|bytes| parse(bytes?)).collect()
        })
        .await
    }
}

/// The bytes of a plain collection's documents, with every acknowledged write. The primary
/// reads them all if any has changed since it last counted.
pub async fn plain_size(router: &Router, collection: &Collection) -> Result<u64> {
    let (collection, shard) = delivery::plain_collection_shard(router, collection)?;
    let call = PlainSize { shard, collection: collection.id };
    router.call_primary(GroupId::Shard(shard), call).await
}

/// For a plain collection that is small enough to send in one message.
pub async fn all_documents(router: &Router, collection: &Collection) -> Result<Vec<Document>> {
    let (collection, shard) = delivery::plain_collection_shard(router, collection)?;
    let call = AllDocuments { shard, collection: collection.id };
    router.call_primary(GroupId::Shard(shard), call).await
}

/// The bytes of a plain collection's documents. `None` unless this node leads its shard.
pub async fn size_if_primary(router: &Router, collection: &Collection) -> Result<Option<u64>> {
    let (collection, shard) = delivery::plain_collection_shard(router, collection)?;
    let primary = router.primary(GroupId::Shard(shard)).ok();
    let Some(node) = primary.filter(|&node| Some(node) == router.node_id()) else {
        return Ok(None);
    };
    // Only readings are counted roughly, and that spares merging them.
    let call = FetchChunkStats { shard, generation: router.catalog().generation, is_exact: false };
    let chunks = router.call(node, call).await?;
    let chunk = chunks.iter().find(|chunk| chunk.collection == collection.id);
    Ok(chunk.map(|chunk| chunk.weight.stats.totals.bytes))
}
