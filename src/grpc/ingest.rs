//! `sonde.v1.Ingest`.

use sonde_model::CollectionId;
use tonic::{Request, Response, Streaming};

use super::messages::namespace;
use super::receiving::LatestMessage;
use super::status::shorten;
use super::{Replies, Reply, STOPPING, Service, edits, send};
use crate::operations::{Imported, Kind, Operations, Payload, Result, Written, import_options};
use crate::v1::ingest_server::Ingest;
use crate::v1::write_request::Documents;
use crate::v1::{DeleteRequest, EditResponse, UpdateRequest};
use crate::v1::{
    ImportRequest, ImportResponse, RejectedLine, Rejection, WriteBatchRequest, WriteConcern,
    WriteRequest, WriteResponse,
};

/// Together these keep a response under the 4 MiB that clients accept by default.
const MAX_REJECTIONS: usize = 10_000;
const MAX_REASON_BYTES: usize = 380;

#[tonic::async_trait]
impl Ingest for Service {
    async fn write(&self, request: Request<WriteRequest>) -> Reply<WriteResponse> {
        Ok(Response::new(write(&self.operations(&request), request.into_inner()).await?))
    }

    type WriteStreamStream = Replies<WriteResponse>;

    async fn write_stream(
        &self,
        requests: Request<Streaming<WriteRequest>>,
    ) -> Reply<Self::WriteStreamStream> {
        let (operations, stopping) = (self.operations(&requests), self.stopping.clone());
        let latest = LatestMessage::of(&requests);
        let mut requests = requests.into_inner();
        self.stream(|outbox| async move {
            loop {
                let request = tokio::select! {
                    biased;
                    () = stopping.clone().wait() => Err(Kind::Unavailable.error(STOPPING))?,
                    request = requests.message() => request?,
                };
                let Some(request) = request else { return Ok(()) };
                let received = latest.take();
                let response = write(&operations, request).await?;
                drop(received);
                send(&outbox, response).await?;
            }
        })
    }

    async fn import(&self, request: Request<ImportRequest>) -> Reply<ImportResponse> {
        let operations = with_concern(&self.operations(&request), request.get_ref().write_concern)?;
        let ImportRequest { collection, file, options, .. } = request.into_inner();
        let options = import_options(options.iter().map(|it| (&*it.key, &*it.value)))?;
        Ok(Response::new(operations.import(&namespace(&collection)?, file, options).await?.into()))
    }

    async fn update(&self, request: Request<UpdateRequest>) -> Reply<EditResponse> {
        let operations = with_concern(&self.operations(&request), request.get_ref().write_concern)?;
        let received = LatestMessage::of(&request).take();
        Ok(Response::new(edits::update(&operations, request.into_inner(), received).await?))
    }

    async fn delete(&self, request: Request<DeleteRequest>) -> Reply<EditResponse> {
        let operations = with_concern(&self.operations(&request), request.get_ref().write_concern)?;
        let received = LatestMessage::of(&request).take();
        Ok(Response::new(edits::delete(&operations, request.into_inner(), received).await?))
    }

    async fn write_batch(&self, request: Request<WriteBatchRequest>) -> Reply<WriteResponse> {
        let operations = with_concern(&self.operations(&request), request.get_ref().write_concern)?;
        let WriteBatchRequest { collection, collection_id, batch, device_sample, .. } =
            request.into_inner();
        let (name, id) = (namespace(&collection)?, CollectionId(collection_id));
        let written = operations.write_batch(&name, id, batch, &device_sample).await?;
        Ok(Response::new(written.into()))
    }
}

fn with_concern(operations: &Operations, concern: i32) -> Result<Operations> {
    Ok(operations.with_concern(match WriteConcern::try_from(concern) {
        Ok(WriteConcern::All) => sonde_cluster::WriteConcern::All,
        Ok(_) => sonde_cluster::WriteConcern::Majority,
        Err(_) => {
            return Err(Kind::Invalid.error("the write concern is unknown; use MAJORITY or ALL"));
        }
    }))
}

async fn write(operations: &Operations, request: WriteRequest) -> Result<WriteResponse> {
    let operations = with_concern(operations, request.write_concern)?;
    let payload = match request.documents {
        Some(Documents::DocumentsJson(text)) => Payload::Json(text.into()),
        Some(Documents::DocumentsBson(bytes)) => Payload::Bson(bytes),
        None => {
            let message = "the request has no documents; set documents_json or documents_bson";
            return Err(Kind::Invalid.error(message));
        }
    };
    let options = request.options.unwrap_or_default().try_into()?;
    Ok(operations.write(&request.collection.parse()?, &options, payload).await?.into())
}

impl From<Written> for WriteResponse {
    fn from(Written { stored, rejections }: Written) -> Self {
        let rejected = rejections.len() as u32;
        let rejections = rejections.into_iter().take(MAX_REJECTIONS).map(|rejection| Rejection {
            index: rejection.item,
            reason: shorten(rejection.reason, MAX_REASON_BYTES),
        });
        Self { stored: stored as u32, rejected, rejections: rejections.collect() }
    }
}

impl From<Imported> for ImportResponse {
    fn from(Imported { stored, rejected, rejections, notes }: Imported) -> Self {
        let rejections = rejections.into_iter().map(|rejection| RejectedLine {
            line: rejection.origin,
            reason: shorten(rejection.reason, MAX_REASON_BYTES),
        });
        let (stored, rejected) = (stored as u64, rejected as u64);
        Self { stored, rejected, rejections: rejections.collect(), notes }
    }
}
