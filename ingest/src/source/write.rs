//! One durable write of a source: its rows, and then its dead letters.

use std::fmt::Display;
use std::sync::Arc;

use bson::Document;
use futures::future::{BoxFuture, Shared};
use sonde_cluster::{Collection, Epoch, Error, Protocol, Router, admin, data};

use crate::decode::Rows;
use crate::letters::into_pieces;

/// Fails if the origins of a write's documents have proved wrong, as when a topic has a new id.
pub type OriginCheck = Shared<BoxFuture<'static, Result<(), Interrupt>>>;

/// Why a session ends before it is stopped or paused.
#[derive(Clone)]
pub enum Interrupt {
    /// Nothing failed, but the epoch or the offsets have to be fetched again.
    Rejoin,
    /// A topic has gained partitions, or the pattern now matches other topics.
    Resubscribe,
    /// A consumer with this epoch has written from one of the partitions.
    Fenced(Epoch),
    Storage(String),
    DiskFull(String),
    Other(String),
}

impl Interrupt {
    pub fn other(error: impl Display) -> Self {
        Self::Other(error.to_string())
    }
}

impl From<String> for Interrupt {
    fn from(why: String) -> Self {
        Self::Other(why)
    }
}

impl From<Error> for Interrupt {
    fn from(error: Error) -> Self {
        match error {
            Error::Fenced { epoch } => Self::Fenced(epoch),
            Error::DiskFull(why) => Self::DiskFull(format!("paused, because {why}")),
            error => Self::Storage(format!("a write failed, and will be retried: {error}")),
        }
    }
}

/// All that must be durable before the broker may forget some messages.
pub struct Write {
    pub collection: Arc<Collection>,
    pub rows: Rows,
    pub dead_letters: Vec<Document>,
    pub received_bytes: usize,
}

impl Write {
    /// Returns once a majority of each shard's replicas has the write on disk.
    pub async fn store(
        self,
        router: Router,
        protocol: Protocol,
        origins: OriginCheck,
    ) -> Result<(), Interrupt> {
        let writing = router.host().traffic.begin_write(protocol, self.received_bytes);
        let (stored, rejected) = (self.rows.len(), self.dead_letters.len());
        let name = &self.collection.name;
        if stored > 0 {
            // One action at each: a test has the first announce that the second will sleep.
            fail::fail_point!("source-write-in-hand");
            fail::fail_point!("source-before-write");
            // The collection may have been split since the source began.
            let collection = router.catalog().collection(name).unwrap_or(&self.collection).clone();
            match self.rows {
                Rows::Readings(batch) => data::write_readings(&router, &collection, batch).await?,
                Rows::Documents(documents) => {
                    origins.clone().await?;
                    data::write_documents(&router, &collection, documents).await?;
                }
            }
        }
        if rejected > 0 {
            origins.await?;
            let letters = admin::ensure_collection(&router, &name.rejected(), None).await?;
            let pieces = self.dead_letters.into_iter().flat_map(into_pieces);
            data::write_documents(&router, &letters, pieces).await?;
        }
        writing.acknowledge(stored, rejected);
        Ok(())
    }
}
