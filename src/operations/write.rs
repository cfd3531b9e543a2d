//! Writes that clients send, as opposed to those that sources fetch.

use std::sync::Arc;

use bytes::Bytes;
use sonde_cluster::memory::{Pool, Reservation};
use sonde_cluster::{Collection, data};
use sonde_ingest::{Decoded, Decoder, Rejection, Rows};
use sonde_model::{Namespace, ReadingsSpec, key};

use super::{Context, SMALL_REQUEST_BYTES, blocking_within, collections};
use crate::access::Right;
use crate::access::rules::Rule;
use crate::error::{Error, Kind, Result, refuse};
use crate::v1::write_request::Documents;
use crate::v1::{self, WriteBatchRequest, WriteRequest, WriteResponse};

/// MongoDB's limit, so that any batch from one of its drivers fits.
pub const MAX_WRITE_BYTES: usize = 48 << 20;
/// A request can hold any number of bad rows, so those after these are only counted.
pub(super) const MAX_REJECTIONS: usize = 10_000;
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
        let payload = self.clone();
        let mut decoder = Decoder::new(spec).without_rejected_bytes();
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

/// Waits for the memory to decode and store a payload of so many bytes.
pub(super) async fn admit(cx: &Context, bytes: usize) -> Result<Reservation> {
    match bytes <= SMALL_REQUEST_BYTES {
        true => Ok(cx.memory().small_writes.reserve(COPIES * bytes).await?),
        false => admit_large(cx, bytes).await,
    }
}

/// As [`admit`], for a payload that is parsed on a blocking thread even if it is small.
pub(super) async fn admit_blocking(cx: &Context, bytes: usize) -> Result<Reservation> {
    match bytes <= SMALL_REQUEST_BYTES {
        true => reserve_for_thread(&cx.memory().small_writes, bytes).await,
        false => admit_large(cx, bytes).await,
    }
}

/// As [`admit`], for a payload that is large, or may prove to be as it is inflated.
pub(super) async fn admit_large(cx: &Context, bytes: usize) -> Result<Reservation> {
    reserve_for_thread(&cx.memory().decoding, bytes).await
}

async fn reserve_for_thread(pool: &Pool, bytes: usize) -> Result<Reservation> {
    Ok(pool.reserve((COPIES * bytes).max(pool.size() / MAX_DECODERS)).await?)
}

/// Stores what can be stored, durably. A missing collection is created, unless nothing can.
pub async fn documents(cx: &Context, request: WriteRequest) -> Result<WriteResponse> {
    let cx = &cx.with_concern(request.write_concern)?;
    let payload = match request.documents {
        Some(Documents::DocumentsJson(text)) => Payload::Json(text.into()),
        Some(Documents::DocumentsBson(bytes)) => Payload::Bson(bytes),
        None => refuse!(
            Kind::Invalid,
            "the request has no documents; set documents_json or documents_bson"
        ),
    };
    let options = &request.options.unwrap_or_default();
    let name = &request.collection.parse()?;
    // A stream of writes is authenticated only once.
    cx.rights.confirm(Rule::Database(Right::Write))?;
    cx.rights.allow(Right::Write, name)?;
    let writing = cx.router.host().traffic.begin_write(cx.protocol, payload.len());
    let acknowledge =
        |it: &WriteResponse| writing.acknowledge(it.stored as usize, it.rejected as usize);
    let reserved = admit(cx, payload.len()).await?;
    let known = cx.router.catalog().collection(name).cloned();
    let written = write_into(cx, name, known.clone(), options, &payload, &reserved).await;
    let is_in_doubt = |error: &Error| error.kind.is_retryable();
    if written.as_ref().map_or_else(is_in_doubt, |written| written.stored > 0) {
        return written.inspect(acknowledge);
    }
    // The name may have come to mean another collection, or more of it have expired.
    let current = cx.router.latest_or_cached_catalog().await.collection(name).cloned();
    let version = |it: &Arc<Collection>| (it.id, it.retention());
    let written = match current.as_ref().map(version) == known.as_ref().map(version) {
        true => written,
        false => write_into(cx, name, current, options, &payload, &reserved).await,
    };
    written.inspect(acknowledge)
}

async fn write_into(
    cx: &Context,
    name: &Namespace,
    known: Option<Arc<Collection>>,
    options: &v1::CollectionOptions,
    payload: &Payload,
    reserved: &Reservation,
) -> Result<WriteResponse> {
    let spec = match &known {
        Some(collection) => options.check(collection).map(|()| collection.spec.clone())?,
        None => options.spec()?,
    };
    let mut decoded = payload.decode(spec.as_ref(), reserved).await?;
    if decoded.rows.is_empty() {
        return Ok(response(0, decoded.rejections));
    }
    let collection = match known {
        Some(collection) => collection,
        None => collections::ensure(cx, name, options).await?,
    };
    if collection.spec != spec {
        // Someone else created it meanwhile.
        decoded = payload.decode(collection.spec.as_ref(), reserved).await?;
    }
    let stored = decoded.rows.len();
    rows(cx, &collection, decoded.rows).await?;
    Ok(response(stored, decoded.rejections))
}

pub(super) async fn rows(cx: &Context, collection: &Collection, rows: Rows) -> Result<()> {
    match rows {
        Rows::Readings(batch) => data::write_readings(&cx.router, collection, batch).await?,
        Rows::Documents(all) => data::write_documents(&cx.router, collection, all).await?,
    }
    Ok(())
}

/// Stores a batch that a client built. If the collection is new, the sample decides its first
/// chunks.
pub async fn batch(cx: &Context, request: WriteBatchRequest) -> Result<WriteResponse> {
    let WriteBatchRequest { collection, collection_id, batch, device_sample, write_concern } =
        request;
    let cx = &cx.with_concern(write_concern)?;
    let name = &collection.parse()?;
    cx.rights.allow(Right::Write, name)?;
    let writing = cx.router.host().traffic.begin_write(cx.protocol, batch.len());
    let _reserved = admit(cx, BATCH_GROWTH * batch.len()).await?;
    let find = || {
        let found = cx.router.catalog().collection(name).cloned();
        let dropped = || format!("{name} was dropped meanwhile; start the import again");
        found.filter(|it| it.id.0 == collection_id).ok_or_else(|| Kind::Conflict.error(dropped()))
    };
    if find().is_err() {
        cx.router.latest_catalog().await?;
    }
    // Only a real key may become a chunk's edge. A hashed key needs no sample.
    let is_key = |bytes: &&[u8]| key::values(bytes).is_some_and(|values| !values.is_empty());
    let sample = device_sample.iter().map(|bytes| &bytes[..]).filter(is_key).collect();
    data::create_initial_chunks(&cx.router, &*find()?, sample).await?;
    let stored = data::write_encoded(&cx.router, &*find()?, batch).await?;
    writing.acknowledge(stored, 0);
    Ok(response(stored, Vec::new()))
}

fn response(stored: usize, rejections: Vec<Rejection>) -> WriteResponse {
    let rejected = rejections.len() as u32;
    let named = rejections.into_iter().take(MAX_REJECTIONS);
    let rejections = named.map(|it| v1::Rejection { index: it.item, reason: it.reason }).collect();
    WriteResponse { stored: stored as u32, rejected, rejections }
}
