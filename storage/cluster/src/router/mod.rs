//! The way in to the cluster: it finds the shards for each write and read.

mod admin;
mod documents;
mod jobs;
mod read;
mod write;

use std::path::PathBuf;
use std::sync::Arc;

use tokio::sync::watch;

pub use self::admin::ShardStatus;
pub use self::documents::Draft;
pub use self::read::ShardReader;
use crate::catalog::Catalog;
use crate::members::Members;
use crate::upkeep::Upkeep;

#[derive(Clone)]
pub struct Router {
    pub(crate) members: Arc<Members>,
    pub(crate) upkeep: Arc<Upkeep>,
    pub(crate) memory: u64,
}

impl Router {
    /// The node's whole budget, of which storage takes a little over half.
    pub fn memory(&self) -> u64 {
        self.memory
    }

    /// A folder on the data's disk for temporary files.
    pub fn scratch(&self) -> PathBuf {
        self.members.folder.scratch()
    }

    pub fn catalog(&self) -> Arc<Catalog> {
        self.members.catalog.catalog()
    }

    pub fn watch_catalog(&self) -> watch::Receiver<Arc<Catalog>> {
        self.members.catalog.current.clone()
    }
}
