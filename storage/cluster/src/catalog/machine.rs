//! A member's own copy of the catalog.

use std::sync::Arc;

use parking_lot::Mutex;
use sonde_engine::Replica;

use super::{Catalog, CatalogCache};
use crate::error::Result;
use crate::raft::{Reply, StateMachine};
use crate::record;

/// Offers each version to the node's cache as it is applied.
pub(crate) struct CatalogMachine {
    replica: Replica,
    current: Mutex<Arc<Catalog>>,
    cache: CatalogCache,
}

impl CatalogMachine {
    pub fn new(replica: Replica, cache: CatalogCache) -> Self {
        Self { replica, current: Mutex::default(), cache }
    }

    fn publish(&self, catalog: Catalog) {
        let catalog = Arc::new(catalog);
        *self.current.lock() = catalog.clone();
        self.cache.offer(catalog);
    }
}

impl StateMachine for CatalogMachine {
    fn replica(&self) -> &Replica {
        &self.replica
    }

    fn apply(&self, index: u64, command: &[u8]) -> Result<Reply> {
        let (change, _) = record::decode(command)?;
        let mut next = Catalog::clone(&self.current.lock());
        let reply = next.apply(change);
        if reply.is_ok() {
            self.publish(Catalog { version: index, ..next });
        }
        Ok(reply.map_err(Into::into))
    }

    fn save(&self) -> Result<Vec<u8>> {
        record::encode(&**self.current.lock(), &[])
    }

    fn restore(&self, saved: &[u8]) -> Result<()> {
        self.publish(record::decode(saved)?.0);
        Ok(())
    }
}
