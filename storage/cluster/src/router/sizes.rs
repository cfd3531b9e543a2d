//! How large a plain collection is, for the node that looks after it.

use bytes::Bytes;

use super::{Router, Weigh};
use crate::catalog::Collection;
use crate::error::Result;
use crate::ids::GroupId;

impl Router {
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
