//! Asking the primary of a plain collection for its size, or for all of a small one.

use bson::Document;
use bytes::Bytes;
use serde::{Deserialize, Serialize};
use sonde_engine::Rigour;
use sonde_model::{CollectionId, KeyRange, ShardId};

use super::{Call, Router, Weigh};
use crate::catalog::Collection;
use crate::error::{Error, Result, blocking};
use crate::ids::GroupId;

#[derive(Clone, Serialize, Deserialize)]
pub(super) struct PlainSize {
    shard: ShardId,
    collection: CollectionId,
}

impl Call for PlainSize {
    const TOPIC: &str = "plain-size";
    type Answer = u64;

    async fn answer(self, router: &Router, _: Bytes) -> Result<u64> {
        let shard = router.current_shard(self.shard).await?;
        blocking(move || {
            let all = [KeyRange::all()];
            // This fails if the collection has moved away, where it would weigh nothing.
            shard.snapshot(self.collection, &all)?;
            Ok(shard.weigh(self.collection, &all, Rigour::Exact)?[0].census.tally.bytes)
        })
        .await
    }
}

#[derive(Clone, Serialize, Deserialize)]
pub(super) struct AllDocuments {
    shard: ShardId,
    collection: CollectionId,
}

impl Call for AllDocuments {
    const TOPIC: &str = "all-documents";
    type Answer = Vec<Document>;

    async fn answer(self, router: &Router, _: Bytes) -> Result<Vec<Document>> {
        let shard = router.current_shard(self.shard).await?;
        blocking(move || {
            let snapshot = shard.snapshot(self.collection, &[KeyRange::all()])?;
            let parse = |bytes: Vec<u8>| Document::from_reader(&bytes[..]).map_err(Error::storage);
            snapshot.documents(&KeyRange::all()).map(|bytes| parse(bytes?)).collect()
        })
        .await
    }
}

impl Router {
    /// The bytes of a plain collection's documents, with every acknowledged write. The primary
    /// reads them all if any has changed since it last counted.
    pub async fn plain_size(&self, collection: &Collection) -> Result<u64> {
        let (collection, shard) = self.plain(collection)?;
        let call = PlainSize { shard, collection: collection.id };
        self.ask_primary(GroupId::Shard(shard), call, Bytes::new()).await
    }

    /// For a plain collection that is small enough to send in one message.
    pub async fn all_documents(&self, collection: &Collection) -> Result<Vec<Document>> {
        let (collection, shard) = self.plain(collection)?;
        let call = AllDocuments { shard, collection: collection.id };
        self.ask_primary(GroupId::Shard(shard), call, Bytes::new()).await
    }

    /// The bytes of a plain collection's documents. `None` unless this node leads its shard.
    pub async fn size_if_primary(&self, collection: &Collection) -> Result<Option<u64>> {
        let (collection, shard) = self.plain(collection)?;
        let primary = self.primary(GroupId::Shard(shard)).ok();
        let Some(node) = primary.filter(|&node| Some(node) == self.node_id()) else {
            return Ok(None);
        };
        // Only readings are counted roughly, and that spares merging them.
        let call = Weigh { shard, layout: self.catalog().layout, is_exact: false };
        let chunks = self.ask(node, call, Bytes::new()).await?;
        let chunk = chunks.iter().find(|chunk| chunk.collection == collection.id);
        Ok(chunk.map(|chunk| chunk.weight.census.tally.bytes))
    }
}
