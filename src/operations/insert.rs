//! MongoDB's insert, into a collection of either kind.

use std::sync::Arc;

use bytes::Bytes;
use sonde_cluster::memory::{Reservation, charge};
use sonde_cluster::{Collection, data};
use sonde_ingest::{BsonParser, DecodeError, Decoded, Rejection, Rows};
use sonde_model::Namespace;

use super::write::{COPIES, Payload};
use super::{Context, blocking_within, shard_keys, write};
use crate::access::Right;
use crate::documents::lengths;
use crate::error::{Code, Error, Kind, Result};

/// Plain documents are parsed about so many bytes at a time, since that takes many times their
/// room.
const PAGE_BYTES: usize = 256 << 10;

pub struct Inserted {
    pub stored: usize,
    /// Each refused document's place in the batch, ascending, and the reason.
    pub failures: Vec<(usize, Error)>,
}

/// Stores BSON documents that lie end to end. A missing collection becomes a plain one. If
/// `ordered`, nothing after the first failure is stored.
pub async fn run(
    cx: &Context,
    name: &Namespace,
    documents: Bytes,
    ordered: bool,
) -> Result<Inserted> {
    cx.rights.allow(Right::Write, name)?;
    let writing = cx.router.host().traffic.begin_write(cx.protocol, documents.len());
    let acknowledge = |it: &Inserted| writing.acknowledge(it.stored, it.failures.len());
    let mut known = cx.router.catalog().collection(name).cloned();
    if known.is_none() {
        known = cx.router.latest_or_cached_catalog().await.collection(name).cloned();
    }
    loop {
        if let Some(collection) = &known {
            known = shard_keys::complete_key(cx, collection, &documents).await?;
        }
        let inserted = match known.as_ref().filter(|it| it.spec.is_some()) {
            Some(collection) => insert_readings(cx, collection, &documents, ordered).await,
            None => insert_plain(cx, name, documents.clone(), ordered).await,
        };
        let is_in_doubt = |error: &Error| error.kind.is_retryable();
        if inserted.as_ref().map_or_else(is_in_doubt, |inserted| inserted.stored > 0) {
            return inserted.inspect(acknowledge);
        }
        // The name may have come to mean another collection, through another node.
        let current = cx.router.latest_or_cached_catalog().await.collection(name).cloned();
        let readings = |it: &Option<Arc<Collection>>| {
            it.as_ref().filter(|it| it.spec.is_some()).map(|it| (it.id, it.retention()))
        };
        if readings(&current) == readings(&known) {
            return inserted.inspect(acknowledge);
        }
        known = current;
    }
}

async fn insert_plain(
    cx: &Context,
    name: &Namespace,
    bytes: Bytes,
    ordered: bool,
) -> Result<Inserted> {
    let reserved = write::admit_blocking(cx, bytes.len().min(PAGE_BYTES)).await?;
    let (mut rest, mut done) = (bytes, 0);
    let mut all = Inserted { stored: 0, failures: Vec::new() };
    while !rest.is_empty() && (all.failures.is_empty() || !ordered) {
        let page = rest.split_to(page_len(&rest));
        let count = lengths(&page).count();
        match insert_page(cx, name, page, ordered, &reserved).await {
            Ok(Inserted { stored, failures }) => {
                all.stored += stored;
                all.failures.extend(failures.into_iter().map(|(at, why)| (done + at, why)));
                done += count;
            }
            Err(error) if done == 0 || error.kind == Kind::OutcomeUnknown => {
                return Err(error.after(all.stored));
            }
            Err(error) => {
                let failed = if ordered { 1 } else { count + lengths(&rest).count() };
                all.failures.extend((done..done + failed).map(|at| (at, error.clone())));
                break;
            }
        }
    }
    Ok(all)
}

/// Creates the collection if it is missing, and refuses an `_id` that is taken, with code 11000.
async fn insert_page(
    cx: &Context,
    name: &Namespace,
    page: Bytes,
    ordered: bool,
    reserved: &Reservation,
) -> Result<Inserted> {
    let parse = move || {
        charge(COPIES * page.len());
        let (mut parser, mut rest) = (BsonParser::default(), &page[..]);
        let (mut sound, mut invalid) = (Vec::new(), Vec::new());
        for (at, length) in lengths(&page).enumerate() {
            match parser.parse(rest.split_off(..length).unwrap_or_default()) {
                Ok(document) => sound.push((at, document)),
                Err(DecodeError::Bson(why)) => invalid.push((at, Code::InvalidBSON.error(why))),
                Err(why) => return Err(Kind::Invalid.error(why)),
            }
            if ordered && !invalid.is_empty() {
                break;
            }
        }
        Ok((sound, invalid))
    };
    let (sound, mut failures) = blocking_within(reserved, parse).await??;
    if sound.is_empty() {
        return Ok(Inserted { stored: 0, failures });
    }
    let (places, documents): (Vec<_>, _) = sound.into_iter().unzip();
    let (stored, refused) = cx.queries.insert(&cx.router, name, documents, ordered).await?;
    failures.extend(refused.into_iter().map(|(at, error)| (places[at], error.into())));
    failures.sort_by_key(|failure| failure.0);
    failures.truncate(if ordered { 1 } else { usize::MAX });
    Ok(Inserted { stored, failures })
}

async fn insert_readings(
    cx: &Context,
    collection: &Collection,
    documents: &Bytes,
    ordered: bool,
) -> Result<Inserted> {
    let reserved = write::admit(cx, documents.len()).await?;
    let spec = collection.spec.as_ref();
    let Decoded { mut rows, mut rejections, .. } =
        Payload::Bson(documents.clone()).decode(spec, &reserved).await?;
    if let (true, Some(first)) = (ordered, rejections.first()) {
        let sound: usize = lengths(documents).take(first.item as usize).sum();
        rows = Payload::Bson(documents.slice(..sound)).decode(spec, &reserved).await?.rows;
        rejections.truncate(1);
    }
    let stored = rows.len();
    if let Rows::Readings(batch) = rows {
        data::write_readings(&cx.router, collection, batch).await?;
    }
    let too_old = collection.retention().expiry.refusal();
    let may_be_misnamed = stored == 0 && rejections.iter().all(|it| it.reason != too_old);
    let remedy = match collection.chunks.is_none() && may_be_misnamed {
        true => ". To use other fields, drop the collection and create it with timeseries",
        false => "",
    };
    let failure = |Rejection { item, reason, .. }| {
        (item as usize, Kind::Invalid.error(format!("{reason}{remedy}")))
    };
    Ok(Inserted { stored, failures: rejections.into_iter().map(failure).collect() })
}

/// The length of the documents that make the next page. There is at least one.
fn page_len(documents: &[u8]) -> usize {
    let mut ends = lengths(documents).scan(0, |end, length| {
        *end += length;
        Some(*end)
    });
    ends.find(|&end| end >= PAGE_BYTES).unwrap_or(documents.len())
}
