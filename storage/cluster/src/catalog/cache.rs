//! The newest catalog that a node has seen, from its own member or from any other node.

use std::sync::Arc;

use tokio::sync::watch;

use super::{Catalog, CatalogDelta};

#[derive(Clone)]
pub(crate) struct CatalogCache(watch::Sender<Arc<Catalog>>);

impl CatalogCache {
    pub fn new(catalog: Catalog) -> Self {
        Self(watch::Sender::new(Arc::new(catalog)))
    }

    pub fn get(&self) -> Arc<Catalog> {
        self.0.borrow().clone()
    }

    pub fn watch(&self) -> watch::Receiver<Arc<Catalog>> {
        self.0.subscribe()
    }

    /// The delta must have been asked for with the position of a catalog from this cache.
    pub fn apply(&self, delta: Option<CatalogDelta>) -> Arc<Catalog> {
        if let Some(newer) = delta.and_then(|delta| delta.apply(&self.get())) {
            self.offer(newer.into());
        }
        self.get()
    }

    /// Keeps it if it is newer.
    pub fn offer(&self, catalog: Arc<Catalog>) {
        self.0.send_if_modified(|known| {
            let is_newer = catalog.version > known.version;
            if is_newer {
                *known = catalog;
            }
            is_newer
        });
    }
}
