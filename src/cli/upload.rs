//! The collection on a server that `import` or `migrate` is loading.

use std::cell::RefCell;

use anyhow::Result;
use bytes::Bytes;
use sonde_ingest::Destination;
use sonde_model::{Namespace, ReadingsSpec};
use tonic::{Response, Status};

use super::Session;
use crate::client::{Answer, Client};
use crate::v1::write_request::Documents;
use crate::v1::{self, CollectionOptions, WriteConcern, WriteResponse};

pub struct Upload {
    pub client: Client,
    pub name: Namespace,
    /// `None` until it exists.
    pub collection: Option<v1::Collection>,
    /// Device keys that decide a new collection's first chunks. They go with every batch until
    /// one is stored, since batches may be sent side by side.
    pub device_sample: RefCell<Vec<Bytes>>,
    /// The spec of a collection that existed before the upload.
    spec: Option<Option<ReadingsSpec>>,
    concern: WriteConcern,
    overwrites_before: u64,
}

impl Upload {
    pub async fn open(session: &Session, name: &Namespace, concern: WriteConcern) -> Result<Self> {
        let client = session.connect().await?;
        let collection = client.collection(name.as_str()).await?;
        Ok(Self {
            name: name.clone(),
            device_sample: RefCell::default(),
            spec: collection.as_ref().map(v1::Collection::spec).transpose()?,
            concern,
            overwrites_before: if collection.is_some() {
                client.overwrites(name).await?
            } else {
                0
            },
            collection,
            client,
        })
    }

    pub fn destination(&self) -> Destination<'_> {
        Destination::of(self.spec.as_ref())
    }

    /// Whether the next write will cut the collection's first chunks.
    pub fn needs_sample(&self) -> bool {
        self.collection.as_ref().is_none_or(|collection| collection.chunks == 0)
    }

    pub fn collection_id(&self) -> u32 {
        self.collection.as_ref().map_or(0, |collection| collection.id)
    }

    pub async fn create(&mut self, options: CollectionOptions) -> Result<()> {
        let collection = self.name.to_string();
        let request =
            v1::CreateCollectionRequest { collection, options: Some(options), if_missing: true };
        self.collection = Some(self.client.admin().create_collection(request).await.answer()?);
        Ok(())
    }

    pub async fn send_batch(&self, batch: Bytes) -> Result<Response<WriteResponse>, Status> {
        let request = v1::WriteBatchRequest {
            collection: self.name.to_string(),
            collection_id: self.collection_id(),
            batch,
            device_sample: self.device_sample.borrow().clone(),
            write_concern: self.concern.into(),
        };
        let reply = self.client.ingest().write_batch(request).await;
        reply.inspect(|_| self.device_sample.borrow_mut().clear())
    }

    /// Writes BSON documents to any plain collection.
    pub async fn send_plain(
        &self,
        to: &str,
        bson: Bytes,
    ) -> Result<Response<WriteResponse>, Status> {
        let request = v1::WriteRequest {
            collection: to.into(),
            documents: Some(Documents::DocumentsBson(bson)),
            options: Some(CollectionOptions::plain()),
            write_concern: self.concern.into(),
        };
        self.client.ingest().write(request).await
    }

    /// How many stored values have been changed or replaced since the upload began.
    pub async fn overwrites(&self) -> Result<u64> {
        Ok(self.client.overwrites(&self.name).await?.saturating_sub(self.overwrites_before))
    }
}
