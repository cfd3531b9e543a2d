//! A shard's replicated state: its data, and which ranges of each collection it owns.

use bson::RawDocument;
use parking_lot::RwLock;
use serde::{Deserialize, Serialize};
use sonde_engine::{Replica, Snapshot};
use sonde_model::{CollectionId, KeyRange, ShardId, ShardKey, key};

use crate::error::{Error, Result};
use crate::raft::{Machine, Refusal, Reply};
use crate::record;

#[derive(Debug, Serialize, Deserialize)]
pub(crate) enum Command {
    /// Takes up the ranges of a collection's first cut. It has no effect a second time.
    Adopt {
        holding: Holding,
    },
    /// The payload is an encoded batch.
    WriteReadings {
        collection: CollectionId,
    },
    /// The payload is BSON documents end to end, each with an `_id`.
    WriteDocuments {
        collection: CollectionId,
    },
    Drop {
        collection: CollectionId,
    },
}

/// A shard's part of a collection.
#[derive(Clone, Debug, Serialize, Deserialize)]
pub(crate) struct Holding {
    pub collection: CollectionId,
    /// `None` for a plain collection.
    pub shard_key: Option<ShardKey>,
    /// Sorted, and not touching.
    pub ranges: Vec<KeyRange>,
}

#[derive(Default, Serialize, Deserialize)]
struct Ownership {
    holdings: Vec<Holding>,
    /// Remembered so that a late write cannot bring a collection back.
    dropped: Vec<CollectionId>,
}

impl Ownership {
    fn holding(&self, collection: CollectionId) -> std::result::Result<&Holding, Refusal> {
        match self.holdings.iter().find(|holding| holding.collection == collection) {
            Some(holding) => Ok(holding),
            None if self.dropped.contains(&collection) => {
                Err(Error::NotFound("the collection has been dropped".into()).into())
            }
            None => Err(Refusal::Unadopted),
        }
    }
}

pub(crate) struct Shard {
    id: ShardId,
    replica: Replica,
    ownership: RwLock<Ownership>,
}

impl Shard {
    pub fn new(id: ShardId, replica: Replica) -> Self {
        Self { id, replica, ownership: RwLock::default() }
    }

    pub fn collections(&self) -> Vec<CollectionId> {
        self.ownership.read().holdings.iter().map(|holding| holding.collection).collect()
    }

    /// A snapshot, provided that the shard owns all of `ranges` at that same instant.
    pub fn snapshot(&self, collection: CollectionId, ranges: &[KeyRange]) -> Result<Snapshot<'_>> {
        let ownership = self.ownership.read();
        let owns = |holding: &Holding, range| holding.ranges.iter().any(|own| own.covers(range));
        match ownership.holding(collection) {
            Ok(holding) if !ranges.iter().all(|range| owns(holding, range)) => Err(self.stale()),
            Err(Refusal::Error(error)) => Err(error),
            // A shard adopts its ranges with their first write, so until then they are empty.
            Ok(_) | Err(Refusal::Unadopted) => Ok(self.replica.snapshot()),
        }
    }

    fn stale(&self) -> Error {
        Error::Unavailable(format!("shard {} does not own those devices; try again", self.id))
    }

    fn write_readings(&self, collection: CollectionId, batch: &sonde_model::Batch) -> Reply {
        let ownership = self.ownership.read();
        let Holding { shard_key, ranges, .. } = ownership.holding(collection)?;
        let owns_each = |key| KeyRange::locate(&Vec::from_iter(ranges), key, batch).is_some();
        if !shard_key.is_some_and(|key| ranges.iter().any(KeyRange::is_all) || owns_each(key)) {
            return Err(self.stale().into());
        }
        self.replica.write_readings(collection, batch);
        Ok(())
    }

    fn write_documents(&self, collection: CollectionId, mut payload: &[u8]) -> Reply {
        self.ownership.read().holding(collection)?;
        let mut documents = Vec::new();
        while !payload.is_empty() {
            let document;
            (document, payload) = record::split_document(payload)?;
            let id = RawDocument::from_bytes(document).and_then(|raw| raw.get("_id"));
            let id = id.ok().flatten().and_then(|id| id.try_into().ok());
            let id = id.ok_or_else(|| Error::Invalid("a document has no _id".into()))?;
            documents.push((key::of(&id), document.to_vec()));
        }
        self.replica.write_documents(collection, documents);
        Ok(())
    }
}

impl Machine for Shard {
    fn replica(&self) -> &Replica {
        &self.replica
    }

    fn apply(&self, command: &[u8]) -> Result<Reply> {
        let (command, payload) = record::decode(command)?;
        Ok(match command {
            Command::Adopt { holding } => {
                let mut ownership = self.ownership.write();
                if let Err(Refusal::Unadopted) = ownership.holding(holding.collection) {
                    ownership.holdings.push(holding);
                }
                Ok(())
            }
            Command::WriteReadings { collection } => match sonde_engine::decode_batch(payload) {
                Ok(batch) => self.write_readings(collection, &batch),
                // The log is checksummed, so the sender built it wrong and every member agrees.
                Err(error @ sonde_engine::Error::Corrupt(_)) => Err(Error::from(error).into()),
                Err(error) => return Err(error.into()),
            },
            Command::WriteDocuments { collection } => self.write_documents(collection, payload),
            Command::Drop { collection } => {
                let mut ownership = self.ownership.write();
                ownership.holdings.retain(|holding| holding.collection != collection);
                ownership.dropped.push(collection);
                self.replica.drop_collection(collection);
                Ok(())
            }
        })
    }

    fn save(&self) -> Result<Vec<u8>> {
        record::encode(&*self.ownership.read(), &[])
    }

    fn restore(&self, saved: &[u8]) -> Result<()> {
        *self.ownership.write() = record::decode(saved)?.0;
        Ok(())
    }
}
