//! Writes that clients send, as opposed to those that sources fetch.

use std::sync::Arc;

use bytes::Bytes;
use sonde_cluster::Collection;
use sonde_cluster::data;
use sonde_cluster::memory::Reservation;
use sonde_ingest::{Decoded, Decoder, Rejection, Rows};
use sonde_model::{CollectionId, Namespace, ReadingsSpec, key};

use super::{
    CollectionOptions, Error, Kind, Operations, Result, SMALL_REQUEST_BYTES, blocking_within,
};
use crate::access::Right;
use crate::access::rules::Rule;

/// The same as MongoDB's, so that any batch from one of its drivers fits.
pub const MAX_WRITE_BYTES: usize = 48 << 20;
/// Beside a payload there are its batch, that batch divided by shard, and the log entries.
pub(super) const COPIES: usize = 3;
/// A client's batch is compressed, and its columns usually take several times as much.
const BATCH_GROWTH: usize = 4;
/// A decoder that waits for more memory keeps a thread, and Raft needs threads of the same pool.
const MAX_DECODERS: usize = 64;

#[derive(Clone)]
pub enum Payload {
    /// An object, an array of them, or several lines.
    Json(Bytes),
    /// Documents end to end.
    Bson(Bytes),
}

pub struct Written {
    pub stored: usize,
    pub rejections: Vec<Rejection>,
}

impl Payload {
    fn len(&self) -> usize {
        let (Self::Json(bytes) | Self::Bson(bytes)) = self;
        bytes.len()
    }

    pub(super) async fn decode(
        &self,
        spec: Option<&ReadingsSpec>,
        reserved: &Reservation,
    ) -> Result<Decoded> {
        let (payload, mut decoder) = (self.clone(), Decoder::new(spec).without_rejected_bytes());
        let mut decode = move || {
            match &payload {
                Self::Json(text) => decoder.json(text, 0),
                Self::Bson(bytes) => decoder.bson(bytes, 0),
            }
            decoder.finish()
        };
        if self.len() <= SMALL_REQUEST_BYTES {
            return Ok(decode());
        }
        blocking_within(reserved, decode).await
    }
}

impl Operations {
    /// Waits for the memory to decode and store a payload of so many bytes.
    pub(super) async fn admit_write(&self, bytes: usize) -> Result<Reservation> {
        match bytes <= SMALL_REQUEST_BYTES {
            true => Ok(self.memory().small_writes.reserve(COPIES * bytes).await?),
            false => self.admit_large_write(bytes).await,
        }
    }

    /// The same for a payload that is large, or may prove to be as it is inflated.
    pub(super) async fn admit_large_write(&self, bytes: usize) -> Result<Reservation> {
        let pool = &self.memory().decoding;
        Ok(pool.reserve((COPIES * bytes).max(pool.size() / MAX_DECODERS)).await?)
    }

    /// Stores what can be stored, durably. A missing collection is created, unless nothing can.
    pub async fn write(
        &self,
        name: &Namespace,
        options: &CollectionOptions,
        payload: Payload,
    ) -> Result<Written> {
        // A stream of writes passes the gate only once.
        self.confirm_rights(Rule::Database(Right::Write)).await?;
        self.allow(Right::Write, name)?;
        let writing = self.router.host().traffic.begin_write(self.door, payload.len());
        let acknowledge = |it: &Written| writing.acknowledge(it.stored, it.rejections.len());
        let reserved = self.admit_write(payload.len()).await?;
        let known = self.router.catalog().collection(name).cloned();
        let written = self.write_into(name, known.clone(), options, &payload, &reserved).await;
        let is_in_doubt = |error: &Error| error.kind.is_retryable();
        if written.as_ref().map_or_else(is_in_doubt, |written| written.stored > 0) {
            return written.inspect(acknowledge);
        }
        // The name may have come to mean another collection, or more of it have expired.
        let current = self.router.refresh().await.collection(name).cloned();
        let version = |it: &Arc<Collection>| (it.id, it.retention());
        let written = match current.as_ref().map(version) == known.as_ref().map(version) {
            true => written,
            false => self.write_into(name, current, options, &payload, &reserved).await,
        };
        written.inspect(acknowledge)
    }

    async fn write_into(
        &self,
        name: &Namespace,
        known: Option<Arc<Collection>>,
        options: &CollectionOptions,
        payload: &Payload,
        reserved: &Reservation,
    ) -> Result<Written> {
        let spec = match &known {
            Some(collection) => options.check(collection).map(|()| collection.spec.clone())?,
            None => options.spec()?,
        };
        let mut decoded = payload.decode(spec.as_ref(), reserved).await?;
        if decoded.rows.is_empty() {
            return Ok(Written { stored: 0, rejections: decoded.rejections });
        }
        let collection = match known {
            Some(collection) => collection,
            None => self.ensure_collection(name, options).await?,
        };
        if collection.spec != spec {
            // Someone else created it meanwhile.
            decoded = payload.decode(collection.spec.as_ref(), reserved).await?;
        }
        let stored = decoded.rows.len();
        self.write_rows(&collection, decoded.rows).await?;
        Ok(Written { stored, rejections: decoded.rejections })
    }

    pub(super) async fn write_rows(&self, collection: &Collection, rows: Rows) -> Result<()> {
        match rows {
            Rows::Readings(batch) => data::write_readings(&self.router, collection, batch).await?,
            Rows::Documents(all) => data::write_documents(&self.router, collection, all).await?,
        }
        Ok(())
    }

    /// Stores a batch that a client built for the collection `id`. If the collection is new,
    /// `device_sample` decides its first chunks.
    pub async fn write_batch(
        &self,
        name: &Namespace,
        id: CollectionId,
        batch: Bytes,
        device_sample: &[Bytes],
    ) -> Result<Written> {
        self.allow(Right::Write, name)?;
        let writing = self.router.host().traffic.begin_write(self.door, batch.len());
        let _reserved = self.admit_write(BATCH_GROWTH * batch.len()).await?;
        if self.router.catalog().collection(name).is_none_or(|known| known.id != id) {
            self.router.sync().await?;
        }
        let find = || {
            self.router
                .catalog()
                .collection(name)
                .cloned()
                .filter(|collection| collection.id == id)
                .ok_or_else(|| {
                    Kind::Conflict
                        .error(format!("{name} was dropped meanwhile; start the import again"))
                })
        };
        // Only a real key may become a chunk's edge. A hashed key needs no sample.
        let is_key = |bytes: &&[u8]| key::values(bytes).is_some_and(|values| !values.is_empty());
        let sample = device_sample.iter().map(|bytes| &bytes[..]).filter(is_key).collect();
        data::cut(&self.router, &*find()?, sample).await?;
        let stored = data::write_encoded(&self.router, &*find()?, batch).await?;
        writing.acknowledge(stored, 0);
        Ok(Written { stored, rejections: Vec::new() })
    }
}
