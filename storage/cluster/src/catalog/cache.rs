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

    /// `news` must have been asked for with the layout of a catalog from this cache.
    pub fn apply(&self, news: Option<CatalogDelta>) -> Arc<Catalog> {
        news.and_then(|news| self.get().after(news))
            .into_iter()
            .for_each(|it| self.offer(it.into()));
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
