//! MongoDB's insert, into a collection of either kind.

use std::sync::Arc;

use bytes::Bytes;
use sonde_cluster::Collection;
use sonde_cluster::data;
use sonde_cluster::memory::{Reservation, charge};
use sonde_ingest::{Decoded, Rejection, Rows};
use sonde_model::Namespace;

use super::write::COPIES;
use super::{Error, Inserted, Kind, Operations, Payload, Result, blocking_within};
use crate::access::Right;
use crate::documents::{from_bson, lengths};

/// Plain documents are parsed about so many bytes at a time, since that takes many times their room.
const PAGE_BYTES: usize = 256 << 10;

impl Operations {
    /// Stores BSON documents that lie end to end. A missing collection becomes a plain one. If
    /// `ordered`, nothing after the first failure is stored.
    pub async fn insert(
        &self,
        name: &Namespace,
        documents: Bytes,
        ordered: bool,
    ) -> Result<Inserted> {
        self.allow(Right::Write, name)?;
        let writing = self.router.host().traffic.begin_write(self.door, documents.len());
        let acknowledge = |it: &Inserted| writing.acknowledge(it.stored, it.failures.len());
        let mut known = self.router.catalog().collection(name).cloned();
        if known.is_none() {
            known = self.router.refresh().await.collection(name).cloned();
        }
        loop {
            if let Some(collection) = &known {
                known = self.complete_key(collection, &documents).await?;
            }
            let inserted = match known.as_ref().filter(|it| it.spec.is_some()) {
                Some(collection) => self.insert_readings(collection, &documents, ordered).await,
                None => self.insert_plain(name, documents.clone(), ordered).await,
            };
            let is_in_doubt = |error: &Error| error.kind.is_retryable();
            if inserted.as_ref().map_or_else(is_in_doubt, |inserted| inserted.stored > 0) {
                return inserted.inspect(acknowledge);
            }
            // The name may have come to mean another collection, through another node.
            let current = self.router.refresh().await.collection(name).cloned();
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
        &self,
        name: &Namespace,
        bytes: Bytes,
        ordered: bool,
    ) -> Result<Inserted> {
        let reserved = self.admit_write(bytes.len().min(PAGE_BYTES)).await?;
        let (mut rest, mut done) = (bytes, 0);
        let mut all = Inserted { stored: 0, failures: Vec::new() };
        while !rest.is_empty() && (all.failures.is_empty() || !ordered) {
            let page = rest.split_to(page_len(&rest));
            let count = lengths(&page).count();
            match self.insert_page(name, page, ordered, &reserved).await {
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

    async fn insert_page(
        &self,
        name: &Namespace,
        page: Bytes,
        ordered: bool,
        reserved: &Reservation,
    ) -> Result<Inserted> {
        let parse = move || {
            charge(COPIES * page.len());
            from_bson(&page)
        };
        let documents =
            blocking_within(reserved, parse).await?.map_err(|why| Kind::Invalid.error(why))?;
        let (stored, failures) =
            self.queries.insert(&self.router, name, documents, ordered).await?;
        let failures = failures.into_iter().map(|(at, error)| (at, error.into())).collect();
        Ok(Inserted { stored, failures })
    }

    async fn insert_readings(
        &self,
        collection: &Collection,
        documents: &Bytes,
        ordered: bool,
    ) -> Result<Inserted> {
        let reserved = self.admit_write(documents.len()).await?;
        let spec = collection.spec.as_ref();
        let Decoded { mut rows, mut rejections } =
            Payload::Bson(documents.clone()).decode(spec, &reserved).await?;
        if let (true, Some(first)) = (ordered, rejections.first()) {
            let sound: usize = lengths(documents).take(first.item as usize).sum();
            rows = Payload::Bson(documents.slice(..sound)).decode(spec, &reserved).await?.rows;
            rejections.truncate(1);
        }
        let stored = rows.len();
        if let Rows::Readings(batch) = rows {
            data::write_readings(&self.router, collection, batch).await?;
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
}

/// The length of the documents that make the next page. There is at least one.
fn page_len(documents: &[u8]) -> usize {
    let mut ends = lengths(documents).scan(0, |end, length| {
        *end += length;
        Some(*end)
    });
    ends.find(|&end| end >= PAGE_BYTES).unwrap_or(documents.len())
}
