//! Asking a collection's shards for the paths and types that it has had.

use std::collections::BTreeSet;

use futures::future::try_join_all;
use serde::{Deserialize, Serialize};
use sonde_model::{CollectionId, FieldTypes, ReadingsSpec, ShardId};

use crate::catalog::Collection;
use crate::error::{Result, blocking};
use crate::ids::GroupId;
use crate::router::{Router, read};
use crate::rpc::Method;

#[derive(Clone, Serialize, Deserialize)]
pub(crate) struct FetchFields {
    shard: ShardId,
    collection: CollectionId,
    spec: Option<ReadingsSpec>,
}

impl Method for FetchFields {
    const NAME: &str = "fields";
    type Response = FieldTypes;
}

impl FetchFields {
    pub(crate) async fn handle(self, router: Router) -> Result<FieldTypes> {
        let shard = read::caught_up_primary(&router, self.shard).await?;
        match shard.known_fields(self.collection) {
            Some(known) => Ok(known),
            None => blocking(move || shard.find_fields(self.collection, self.spec.as_ref())).await,
        }
    }
}

/// With every write that was acknowledged before the call.
pub async fn field_types(router: &Router, collection: &Collection) -> Result<FieldTypes> {
    let chunks = collection.chunks.iter().flat_map(|map| map.chunks());
    let shards = BTreeSet::from_iter(chunks.map(|chunk| chunk.shard));
    let ask = |shard| {
        let call = FetchFields { shard, collection: collection.id, spec: collection.spec.clone() };
        router.call_primary(GroupId::Shard(shard), call)
    };
    let mut all = FieldTypes::default();
    try_join_all(shards.into_iter().map(ask)).await?.iter().for_each(|some| all.add_all(some));
    Ok(all)
}
