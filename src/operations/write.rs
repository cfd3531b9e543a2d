//! Writes that clients send, as opposed to those that sources fetch.

use std::sync::Arc;

use bytes::Bytes;
use sonde_cluster::{Collection, Right};
use sonde_ingest::{Decoded, Decoder, Rejection, Rows};
use sonde_model::{CollectionId, Namespace, ReadingsSpec, key};
use tokio::sync::{Semaphore, SemaphorePermit};

use super::{CollectionOptions, Error, Kind, Operations, Result, blocking};

/// The same as MongoDB's, so that any batch from one of its drivers fits.
pub const MAX_WRITE_BYTES: usize = 48 << 20;
/// A payload this small decodes in less time than it takes to hand it to another thread and back.
const INLINE_DECODE_BYTES: usize = 32 << 10;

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

/// Bounds the bytes being decoded and written at once. Other writers wait their turn.
#[derive(Clone)]
pub(super) struct Admission {
    kibibytes: Arc<Semaphore>,
    limit: u32,
}

impl Admission {
    pub fn new(memory: u64) -> Self {
        // A request is held about three times over: as sent, as a batch, and as log entries.
        let limit = (memory / 40 / 1024).clamp(1, 1 << 20) as u32;
        Self { kibibytes: Arc::new(Semaphore::new(limit as usize)), limit }
    }

    /// A request over the limit runs alone.
    pub(super) async fn admit(&self, bytes: usize) -> Result<SemaphorePermit<'_>> {
        let wanted = bytes.div_ceil(1024).min(self.limit as usize) as u32;
        self.kibibytes.acquire_many(wanted).await.map_err(|error| Kind::Internal.error(error))
    }
}

impl Payload {
    fn len(&self) -> usize {
        let (Self::Json(bytes) | Self::Bson(bytes)) = self;
        bytes.len()
    }

    pub(super) async fn decode(&self, spec: Option<&ReadingsSpec>) -> Result<Decoded> {
        let (payload, mut decoder) = (self.clone(), Decoder::new(spec));
        let mut decode = move || {
            match &payload {
                Self::Json(text) => decoder.json(text, 0),
                Self::Bson(bytes) => decoder.bson(bytes, 0),
            }
            decoder.finish()
        };
        if self.len() <= INLINE_DECODE_BYTES {
            return Ok(decode());
        }
        blocking(decode).await
    }
}

impl Operations {
    /// Stores what can be stored, durably. A missing collection is created, unless nothing can.
    pub async fn write(
        &self,
        name: &Namespace,
        options: &CollectionOptions,
        payload: Payload,
    ) -> Result<Written> {
        self.allow(Right::Write, name)?;
        let writing = self.router.begin_write(self.door, payload.len());
        let acknowledge = |it: &Written| writing.acknowledge(it.stored, it.rejections.len());
        let _admitted = self.admission.admit(payload.len()).await?;
        let known = self.router.catalog().collection(name).cloned();
        let written = self.write_into(name, known.clone(), options, &payload).await;
        let is_in_doubt = |error: &Error| error.kind.is_retryable();
        if written.as_ref().map_or_else(is_in_doubt, |written| written.stored > 0) {
            return written.inspect(acknowledge);
        }
        // The name may have come to mean another collection, or more of it have expired.
        let current = self.router.refresh().await.collection(name).cloned();
        let version = |it: &Arc<Collection>| (it.id, it.retention());
        let written = match current.as_ref().map(version) == known.as_ref().map(version) {
            true => written,
            false => self.write_into(name, current, options, &payload).await,
        };
        written.inspect(acknowledge)
    }

    async fn write_into(
        &self,
        name: &Namespace,
        known: Option<Arc<Collection>>,
        options: &CollectionOptions,
        payload: &Payload,
    ) -> Result<Written> {
        let spec = match &known {
            Some(collection) => options.check(collection).map(|()| collection.spec.clone())?,
            None => options.spec()?,
        };
        let mut decoded = payload.decode(spec.as_ref()).await?;
        if decoded.rows.is_empty() {
            return Ok(Written { stored: 0, rejections: decoded.rejections });
        }
        let collection = match known {
            Some(collection) => collection,
            None => self.ensure_collection(name, options).await?,
        };
        if collection.spec != spec {
            // Someone else created it meanwhile.
            decoded = payload.decode(collection.spec.as_ref()).await?;
        }
        let stored = decoded.rows.len();
        self.write_rows(&collection, decoded.rows).await?;
        Ok(Written { stored, rejections: decoded.rejections })
    }

    pub(super) async fn write_rows(&self, collection: &Collection, rows: Rows) -> Result<()> {
        match rows {
            Rows::Readings(batch) => self.router.write_readings(collection, batch).await?,
            Rows::Documents(all) => self.router.write_documents(collection, all).await?,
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
        let writing = self.router.begin_write(self.door, batch.len());
        let _admitted = self.admission.admit(batch.len()).await?;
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
        self.router.cut(&*find()?, sample).await?;
        let stored = self.router.write_encoded(&*find()?, batch).await?;
        writing.acknowledge(stored, 0);
        Ok(Written { stored, rejections: Vec::new() })
    }
}
