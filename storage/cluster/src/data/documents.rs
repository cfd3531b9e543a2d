//! Writes to plain collections.

use std::sync::Arc;

use bson::{Bson, Document, oid::ObjectId};
use bytes::Bytes;
use sonde_model::{KeyRange, ShardId, value};

use crate::catalog::Collection;
use crate::error::{Error, Result, blocking};
use crate::record;
use crate::router::Router;
use crate::router::delivery::{advise_resending, deliver, plain_collection_shard};
use crate::shard::Command;

/// More documents than this become several entries.
pub(super) const MAX_PAYLOAD_BYTES: usize = 4 << 20;
/// MongoDB's limit.
const MAX_DOCUMENT_BYTES: usize = 16 << 20;

/// Documents that will replace a range of a plain collection all at once. Until then nobody sees
/// them, and dropping this deletes them.
pub struct Staging {
    router: Router,
    collection: Arc<Collection>,
    shard: ShardId,
    id: ObjectId,
    /// How many entries the shard may hold for it.
    pages: u32,
}

/// Inserts documents into a plain collection, replacing any with the same `_id`.
pub async fn write_documents(
    router: &Router,
    collection: &Collection,
    documents: impl IntoIterator<Item = Document> + Send + 'static,
) -> Result<()> {
    super::changes::check_not_job_output(router, &collection.name).await?;
    if let Some(owner) = collection.name.letters_owner() {
        Box::pin(super::inherit_zone(router, &collection.name, &[owner])).await?;
    }
    let (collection, shard) = plain_collection_shard(router, collection)?;
    let command = Command::WriteDocuments {
        collection: collection.id,
        fence: router.fence.clone(),
        epoch: None,
    };
    let entries = entries(command, documents).await?;
    deliver(router, &collection, (shard, entries)).await.map_err(advise_resending)
}

/// The same for the collection's owner, which is refused once a later `epoch` has written. With no
/// documents, it only fences the earlier epochs.
pub async fn write_output(
    router: &Router,
    collection: &Collection,
    epoch: u32,
    documents: Vec<Document>,
) -> Result<()> {
    let (collection, shard) = plain_collection_shard(router, collection)?;
    let command =
        Command::WriteDocuments { collection: collection.id, fence: None, epoch: Some(epoch) };
    let entries = match documents.is_empty() {
        true => vec![record::encode(&command, &[])?.into()],
        false => entries(command, documents).await?,
    };
    deliver(router, &collection, (shard, entries)).await
}

impl Staging {
    pub fn new(router: &Router, collection: &Collection) -> Result<Self> {
        let (collection, shard) = plain_collection_shard(router, collection)?;
        let id = crate::clock::object_id();
        Ok(Self { router: router.clone(), collection, shard, id, pages: 0 })
    }

    /// Fails with [`Error::AlreadyExists`] if an `_id` comes twice.
    pub async fn extend(&mut self, documents: Vec<Document>) -> Result<()> {
        let command = Command::Stage { collection: self.collection.id, staging: self.id };
        let entries = entries(command, documents).await?;
        self.pages += entries.len() as u32;
        deliver(&self.router, &self.collection, (self.shard, entries)).await
    }

    /// Makes its documents all that the collection has within `ids`, which must hold them. A job
    /// gives its epoch, and is refused if a later one has published. It fails with [`Error::Stale`]
    /// if the collection has migrated and left some of the documents behind.
    pub async fn publish(mut self, ids: KeyRange, epoch: Option<u32>) -> Result<()> {
        let collection = self.collection.id;
        let command =
            Command::Publish { collection, staging: self.id, pages: self.pages, ids, epoch };
        let entry = record::encode(&command, &[])?;
        match deliver(&self.router, &self.collection, (self.shard, vec![entry.into()])).await {
            Err(Error::Unavailable(why)) if self.pages > 0 && self.migrated_to().is_some() => {
                Err(Error::Stale(why))
            }
            outcome => outcome.inspect(|()| self.pages = 0),
        }
    }

    /// Where the collection is now, if it has migrated since staging began, even there and back.
    fn migrated_to(&self) -> Option<ShardId> {
        let (now, shard) = plain_collection_shard(&self.router, &self.collection).ok()?;
        (now.chunks != self.collection.chunks).then_some(shard)
    }
}

impl Drop for Staging {
    fn drop(&mut self) {
        // If this fails, the shard's primary discards the documents later.
        if let (1.., Ok(runtime)) = (self.pages, tokio::runtime::Handle::try_current()) {
            let router = self.router.until(None);
            let shard = self.migrated_to().unwrap_or(self.shard);
            let command = Command::DiscardStaged { staging: Some(self.id) };
            runtime.spawn(async move { router.command(shard, &command).await });
        }
    }
}

async fn entries(
    command: Command,
    documents: impl IntoIterator<Item = Document> + Send + 'static,
) -> Result<Vec<Bytes>> {
    blocking(move || {
        let mut payloads: Vec<Vec<u8>> = Vec::new();
        for document in documents {
            let bytes = encode_document(document)?;
            match payloads.last_mut().filter(|last| last.len() + bytes.len() <= MAX_PAYLOAD_BYTES) {
                Some(last) => last.extend(bytes),
                None => payloads.push(bytes),
            }
        }
        payloads.iter().map(|payload| Ok(record::encode(&command, payload)?.into())).collect()
    })
    .await
}

pub(super) fn encode_document(mut document: Document) -> Result<Vec<u8>> {
    let invalid = |why: &dyn std::fmt::Display| Error::Invalid(why.to_string());
    match document.get("_id") {
        Some(Bson::Array(_) | Bson::RegularExpression(_) | Bson::Undefined) => {
            return Err(invalid(&"an _id cannot be an array, a regular expression or undefined"));
        }
        Some(_) => {}
        None => {
            let id = ("_id".to_owned(), crate::clock::object_id().into());
            document = [id].into_iter().chain(document).collect();
        }
    }
    let bytes = value::encode(&document).map_err(|error| invalid(&error))?.into_bytes();
    value::check(&bytes).map_err(|error| invalid(&error))?;
    if bytes.len() > MAX_DOCUMENT_BYTES {
        return Err(invalid(&"a document is larger than 16 MiB; divide it"));
    }
    Ok(bytes)
}
