//! MongoDB's insert, into a collection of either kind.

use std::sync::Arc;

use bytes::Bytes;
use sonde_cluster::{Collection, Right};
use sonde_ingest::{Decoded, Rejection, Rows};
use sonde_model::Namespace;

use super::{Error, Inserted, Kind, Operations, Payload, Result, blocking};
use crate::documents::{from_bson, lengths};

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
        let writing = self.router.begin_write(self.door, documents.len());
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
        let parsed = blocking(move || from_bson(&bytes)).await?;
        self.insert_documents(name, parsed.map_err(|why| Kind::Invalid.error(why))?, ordered).await
    }

    async fn insert_readings(
        &self,
        collection: &Collection,
        documents: &Bytes,
        ordered: bool,
    ) -> Result<Inserted> {
        let _admitted = self.admission.admit(documents.len()).await?;
        let spec = collection.spec.as_ref();
        let Decoded { mut rows, mut rejections } =
            Payload::Bson(documents.clone()).decode(spec).await?;
        if let (true, Some(first)) = (ordered, rejections.first()) {
            let sound: usize = lengths(documents).take(first.item as usize).sum();
            rows = Payload::Bson(documents.slice(..sound)).decode(spec).await?.rows;
            rejections.truncate(1);
        }
        let stored = rows.len();
        if let Rows::Readings(batch) = rows {
            self.router.write_readings(collection, batch).await?;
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
