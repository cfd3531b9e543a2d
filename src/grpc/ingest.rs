//! `sonde.v1.Ingest`.

use tonic::{Request, Response, Streaming};

use super::receiving::LatestMessage;
use super::status::shorten;
use super::{Replies, Reply, STOPPING, Service, edits, send};
use crate::error::{Kind, Result};
use crate::operations::{Context, import, write};
use crate::v1::ingest_server::Ingest;
use crate::v1::{
    DeleteRequest, EditResponse, ImportRequest, ImportResponse, UpdateRequest, WriteBatchRequest,
    WriteRequest, WriteResponse,
};

/// This limit keeps a response with 10,000 rejections under the 4 MiB that clients accept by
/// default.
const MAX_REASON_BYTES: usize = 380;

#[tonic::async_trait]
impl Ingest for Service {
    async fn write(&self, request: Request<WriteRequest>) -> Reply<WriteResponse> {
        Ok(Response::new(write_documents(&self.context(&request), request.into_inner()).await?))
    }

    type WriteStreamStream = Replies<WriteResponse>;

    async fn write_stream(
        &self,
        requests: Request<Streaming<WriteRequest>>,
    ) -> Reply<Self::WriteStreamStream> {
        let cx = self.context(&requests);
        let stopping = self.stopping.clone();
        let latest = LatestMessage::of(&requests);
        let mut requests = requests.into_inner();
        self.stream(|sender| async move {
            loop {
                let request = tokio::select! {
                    biased;
                    () = stopping.cancelled() => Err(Kind::Unavailable.error(STOPPING))?,
                    request = requests.message() => request?,
                };
                let Some(request) = request else { return Ok(()) };
                let memory = latest.take();
                let response = write_documents(&cx, request).await?;
                drop(memory);
                send(&sender, response).await?;
            }
        })
    }

    async fn import(&self, request: Request<ImportRequest>) -> Reply<ImportResponse> {
        let mut imported = import::run(&self.context(&request), request.into_inner()).await?;
        imported.rejections.iter_mut().for_each(|it| shorten(&mut it.reason, MAX_REASON_BYTES));
        Ok(Response::new(imported))
    }

    async fn update(&self, request: Request<UpdateRequest>) -> Reply<EditResponse> {
        let cx = self.context(&request).with_concern(request.get_ref().write_concern)?;
        let memory = LatestMessage::of(&request).take();
        Ok(Response::new(edits::update(&cx, request.into_inner(), memory).await?))
    }

    async fn delete(&self, request: Request<DeleteRequest>) -> Reply<EditResponse> {
        let cx = self.context(&request).with_concern(request.get_ref().write_concern)?;
        let memory = LatestMessage::of(&request).take();
        Ok(Response::new(edits::delete(&cx, request.into_inner(), memory).await?))
    }

    async fn write_batch(&self, request: Request<WriteBatchRequest>) -> Reply<WriteResponse> {
        Ok(Response::new(write::batch(&self.context(&request), request.into_inner()).await?))
    }
}

async fn write_documents(cx: &Context, request: WriteRequest) -> Result<WriteResponse> {
    let mut written = write::documents(cx, request).await?;
    written.rejections.iter_mut().for_each(|it| shorten(&mut it.reason, MAX_REASON_BYTES));
    Ok(written)
}
