//! A connection to a node.

use std::error::Error;
use std::time::Duration;

use anyhow::{Context, Result, anyhow};
use bson::Document;
use tonic::transport::{Channel, Endpoint};
use tonic::{Code, Status, Streaming};

use crate::grpc::{CODE_KEY, CONNECTION_WINDOW, FRAME_BYTES, RETRYABLE_KEY, STREAM_WINDOW};
use crate::v1::admin_client::AdminClient;
use crate::v1::aggregate_request::Pipeline;
use crate::v1::explain_response::Plan;
use crate::v1::ingest_client::IngestClient;
use crate::v1::query_client::QueryClient;
use crate::v1::{self, AggregateRequest, AggregateResponse, Encoding};

const CONNECT_TIMEOUT: Duration = Duration::from_secs(5);
/// A call may take any time, but a server that leaves a ping unanswered this long is given up on.
const PING_TIMEOUT: Duration = Duration::from_secs(30);

#[derive(Clone)]
pub struct Client {
    channel: Channel,
}

impl Client {
    pub async fn connect(address: &str) -> Result<Self> {
        let host = address.strip_prefix("http://").unwrap_or(address);
        let endpoint = Endpoint::from_shared(format!("http://{host}")).ok();
        let endpoint = endpoint.filter(|at| at.uri().port().is_some()).with_context(|| {
            format!("{address:?} is not a server address; write it like 127.0.0.1:7400")
        })?;
        let endpoint = endpoint
            .connect_timeout(CONNECT_TIMEOUT)
            .tcp_nodelay(true)
            .http2_keep_alive_interval(PING_TIMEOUT / 3)
            .keep_alive_timeout(PING_TIMEOUT)
            .initial_stream_window_size(STREAM_WINDOW)
            .initial_connection_window_size(CONNECTION_WINDOW)
            .max_frame_size(FRAME_BYTES);
        let channel = endpoint.connect().await.map_err(|error| {
            anyhow!(
                "no server answers at {address}: {}; start one with `sonde serve --data DIR`, \
                 or name another with --server or SONDE_SERVER",
                root_cause(&error)
            )
        })?;
        Ok(Self { channel })
    }

    pub fn admin(&self) -> AdminClient<Channel> {
        AdminClient::new(self.channel.clone()).max_decoding_message_size(usize::MAX)
    }

    pub fn ingest(&self) -> IngestClient<Channel> {
        IngestClient::new(self.channel.clone())
    }

    pub fn query(&self) -> QueryClient<Channel> {
        QueryClient::new(self.channel.clone()).max_decoding_message_size(usize::MAX)
    }

    pub async fn status(&self) -> Result<v1::StatusResponse> {
        self.admin().status(v1::StatusRequest {}).await.answer()
    }

    pub async fn collection(&self, name: &str) -> Result<Option<v1::Collection>> {
        match self
            .admin()
            .get_collection(v1::GetCollectionRequest { collection: name.into() })
            .await
        {
            Err(status) if status.code() == Code::NotFound => Ok(None),
            reply => reply.answer().map(Some),
        }
    }

    pub async fn collections(&self) -> Result<Vec<v1::CollectionStatus>> {
        Ok(self.admin().list_collections(v1::ListCollectionsRequest {}).await.answer()?.collections)
    }

    pub async fn sources(&self) -> Result<Vec<v1::SourceStatus>> {
        Ok(self.admin().list_sources(v1::ListSourcesRequest {}).await.answer()?.sources)
    }

    pub async fn aggregate(&self, collection: &str, pipeline: &str) -> Result<Results> {
        self.aggregate_request(request(collection, pipeline)).await
    }

    pub async fn aggregate_request(&self, request: AggregateRequest) -> Result<Results> {
        Ok(Results(self.query().aggregate(request).await.map_err(with_code)?.into_inner()))
    }

    pub async fn explain(&self, collection: &str, pipeline: &str) -> Result<Document> {
        self.explain_request(request(collection, pipeline)).await
    }

    pub async fn explain_request(&self, request: AggregateRequest) -> Result<Document> {
        match self.query().explain(request).await.map_err(with_code)?.into_inner().plan {
            Some(Plan::PlanBson(bytes)) => Ok(Document::from_reader(&bytes[..])?),
            _ => Err(anyhow!("the server sent no plan")),
        }
    }
}

/// A request whose results a [`Client`] can read.
pub fn request(collection: &str, pipeline: &str) -> AggregateRequest {
    AggregateRequest {
        collection: collection.into(),
        pipeline: Some(Pipeline::PipelineJson(pipeline.into())),
        encoding: Encoding::Bson.into(),
        ..AggregateRequest::default()
    }
}

/// A pipeline's results. Dropping them cancels it.
pub struct Results(Streaming<AggregateResponse>);

impl Results {
    pub async fn next_batch(&mut self) -> Result<Option<Vec<Document>>> {
        let Some(message) = self.0.message().await.map_err(with_code)? else { return Ok(None) };
        let documents =
            message.documents_bson.iter().map(|bytes| Document::from_reader(&bytes[..]));
        Ok(Some(documents.collect::<Result<_, _>>()?))
    }

    pub async fn all(mut self) -> Result<Vec<Document>> {
        let mut documents = Vec::new();
        while let Some(batch) = self.next_batch().await? {
            documents.extend(batch);
        }
        Ok(documents)
    }
}

/// A call's message, or its failure in words for a user.
pub trait Answer<T> {
    fn answer(self) -> Result<T>;
}

impl<T> Answer<T> for Result<tonic::Response<T>, Status> {
    fn answer(self) -> Result<T> {
        self.map(tonic::Response::into_inner).map_err(explain)
    }
}

/// A pipeline's error, with the code by which MongoDB's manual and Sonde's know it.
fn with_code(status: Status) -> anyhow::Error {
    match status.metadata().get(CODE_KEY).and_then(|code| code.to_str().ok()) {
        Some(code) => anyhow!("{} (code {code})", status.message()),
        None => explain(status),
    }
}

fn explain(status: Status) -> anyhow::Error {
    // Sonde's own errors are ready to show. The others come from the transport.
    if status.metadata().contains_key(RETRYABLE_KEY) || status.code() == Code::OutOfRange {
        return anyhow!("{}", status.message());
    }
    let cause = status.source().map_or_else(|| status.message().into(), root_cause);
    anyhow!(
        "the server did not complete the call: {cause}; check that it is still running, and that \
         --server is its --listen address"
    )
}

fn root_cause(mut error: &(dyn Error + 'static)) -> String {
    while let Some(cause) = error.source() {
        error = cause;
    }
    error.to_string()
}
