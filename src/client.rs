//! A connection to a node.

use std::error::Error;
use std::io;
use std::net::IpAddr;
use std::path::PathBuf;
use std::time::Duration;

use anyhow::{Context, Result, anyhow, ensure};
use base64::prelude::{BASE64_STANDARD, Engine};
use bson::{Bson, Document};
use sonde_model::Namespace;
use tonic::metadata::AsciiMetadataValue;
use tonic::service::Interceptor;
use tonic::service::interceptor::InterceptedService;
use tonic::transport::{Certificate, ClientTlsConfig, Endpoint};
use tonic::{Code, Request, Status, Streaming};

use crate::access::tls::read_certificates;
use crate::grpc::{CODE_KEY, CONNECTION_WINDOW, FRAME_BYTES, RETRYABLE_KEY, STREAM_WINDOW};
use crate::v1::admin_client::AdminClient;
use crate::v1::aggregate_request::Pipeline;
use crate::v1::explain_response::Plan;
use crate::v1::ingest_client::IngestClient;
use crate::v1::query_client::QueryClient;
use crate::v1::{self, AggregateRequest, AggregateResponse, Encoding, ExplainResponse, SqlRequest};

const CONNECT_TIMEOUT: Duration = Duration::from_secs(5);
/// A call may take any time, but a server that leaves a ping unanswered this long is given up on.
const PING_TIMEOUT: Duration = Duration::from_secs(30);

#[derive(Default)]
pub struct Login {
    /// A file with the authority of the server's certificate. With one, the connection has TLS.
    pub authority: Option<PathBuf>,
    /// A name and its password.
    pub user: Option<(String, String)>,
}

/// Sent with each call.
#[derive(Clone)]
pub struct Credentials(Option<AsciiMetadataValue>);

impl Credentials {
    fn new(user: Option<(String, String)>) -> Result<Self> {
        let Some((name, password)) = user else { return Ok(Self(None)) };
        let encoded = BASE64_STANDARD.encode(format!("{name}:{password}"));
        let mut header: AsciiMetadataValue = format!("Basic {encoded}").parse()?;
        header.set_sensitive(true);
        Ok(Self(Some(header)))
    }
}

impl Interceptor for Credentials {
    fn call(&mut self, mut request: Request<()>) -> Result<Request<()>, Status> {
        if let Some(header) = &self.0 {
            request.metadata_mut().insert("authorization", header.clone());
        }
        Ok(request)
    }
}

pub type Channel = InterceptedService<tonic::transport::Channel, Credentials>;

#[derive(Clone)]
pub struct Client {
    channel: Channel,
}

impl Client {
    pub async fn connect(address: &str) -> Result<Self> {
        Self::connect_as(address, Login::default()).await
    }

    pub async fn connect_as(address: &str, login: Login) -> Result<Self> {
        let endpoint = endpoint(address, &login)?
            .connect_timeout(CONNECT_TIMEOUT)
            .tcp_nodelay(true)
            .http2_keep_alive_interval(PING_TIMEOUT / 3)
            .keep_alive_timeout(PING_TIMEOUT)
            .initial_stream_window_size(STREAM_WINDOW)
            .initial_connection_window_size(CONNECTION_WINDOW)
            .max_frame_size(FRAME_BYTES);
        let channel = endpoint.connect().await.map_err(|error| {
            let cause = root_cause(&error);
            let is_unreachable =
                cause.downcast_ref::<io::Error>().is_some_and(|it| it.raw_os_error().is_some());
            if login.authority.is_some() && !is_unreachable {
                return anyhow!(
                    "no TLS connection to {address}: {cause}; check that the server has TLS, with \
                     a certificate that --tls-ca signed for that name or address"
                );
            }
            anyhow!(
                "no server answers at {address}: {cause}; start one with `sonde serve --data DIR`, \
                 or name another with --server or SONDE_SERVER"
            )
        })?;
        Ok(Self { channel: InterceptedService::new(channel, Credentials::new(login.user)?) })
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
        self.admin().status(()).await.answer()
    }

    pub async fn collection(&self, name: &str) -> Result<Option<v1::Collection>> {
        let request = v1::GetCollectionRequest { collection: name.into() };
        match self.admin().get_collection(request).await {
            Err(status) if status.code() == Code::NotFound => Ok(None),
            reply => reply.answer().map(Some),
        }
    }

    /// How many writes to a collection have changed or replaced a stored value.
    pub async fn overwrites(&self, name: &Namespace) -> Result<u64> {
        let mut all = self.collections().await?.into_iter();
        let found =
            all.find(|it| it.collection.as_ref().is_some_and(|it| it.name == name.as_str()));
        Ok(found.and_then(|status| status.tally).map_or(0, |tally| tally.overwrites))
    }

    pub async fn collections(&self) -> Result<Vec<v1::CollectionStatus>> {
        Ok(self.admin().list_collections(()).await.answer()?.collections)
    }

    pub async fn sources(&self) -> Result<Vec<v1::SourceStatus>> {
        Ok(self.admin().list_sources(()).await.answer()?.sources)
    }

    pub async fn aggregate(&self, collection: &str, pipeline: &str) -> Result<Results> {
        self.aggregate_request(request(collection, pipeline)).await
    }

    /// All the results of a pipeline that is sent as BSON, so that every value keeps its type.
    pub async fn rows(&self, collection: &str, stages: Vec<Bson>) -> Result<Vec<Document>> {
        let mut bson = Vec::new();
        stages.iter().filter_map(Bson::as_document).try_for_each(|it| it.to_writer(&mut bson))?;
        let pipeline = Some(Pipeline::PipelineBson(bson.into()));
        let request = AggregateRequest { pipeline, ..request(collection, "") };
        self.aggregate_request(request).await?.all().await
    }

    pub async fn aggregate_request(&self, request: AggregateRequest) -> Result<Results> {
        Ok(Results(self.query().aggregate(request).await.map_err(with_code)?.into_inner()))
    }

    pub async fn explain(&self, collection: &str, pipeline: &str) -> Result<Document> {
        self.explain_request(request(collection, pipeline)).await
    }

    pub async fn explain_request(&self, request: AggregateRequest) -> Result<Document> {
        plan(self.query().explain(request).await.map_err(with_code)?.into_inner())
    }

    /// The message that describes the columns, and the rows. The request must ask for BSON.
    pub async fn sql(&self, request: SqlRequest) -> Result<(v1::AggregateResponse, Results)> {
        let mut messages = self.query().sql(request).await.answer()?;
        let first = messages.message().await.map(tonic::Response::new).answer()?;
        Ok((first.unwrap_or_default(), Results(messages)))
    }

    pub async fn explain_sql(&self, request: SqlRequest) -> Result<Document> {
        plan(self.query().explain_sql(request).await.answer()?)
    }
}

fn plan(response: ExplainResponse) -> Result<Document> {
    match response.plan {
        Some(Plan::PlanBson(bytes)) => Ok(Document::from_reader(&bytes[..])?),
        _ => Err(anyhow!("the server sent no plan")),
    }
}

fn endpoint(address: &str, login: &Login) -> Result<Endpoint> {
    let (asked, host) = address.split_once("://").unwrap_or(("", address));
    let scheme = if login.authority.is_some() { "https" } else { "http" };
    ensure!(
        asked.is_empty() || asked == scheme,
        "{address:?} is not a server address here; write it like 127.0.0.1:7400, with --tls-ca if \
         the server has TLS"
    );
    let endpoint = Endpoint::from_shared(format!("{scheme}://{host}")).ok();
    let endpoint = endpoint.filter(|at| at.uri().port().is_some()).with_context(|| {
        format!("{address:?} is not a server address; write it like 127.0.0.1:7400")
    })?;
    if let Some(path) = &login.authority {
        let authority = Certificate::from_pem(read_certificates(path, "--tls-ca")?.0);
        let tls = ClientTlsConfig::new().ca_certificate(authority).timeout(PING_TIMEOUT);
        return Ok(endpoint.tls_config(tls)?);
    }
    let name = endpoint.uri().host().unwrap_or_default().trim_matches(['[', ']']);
    let is_local = name == "localhost" || name.parse().is_ok_and(|ip: IpAddr| ip.is_loopback());
    ensure!(
        login.user.is_none() || is_local || asked == "http",
        "the password would cross the network unencrypted; give --tls-ca, or accept that by \
         writing the address as http://{host}"
    );
    Ok(endpoint)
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

/// A query cannot be answered until something else has happened, such as a restore.
#[derive(Debug, thiserror::Error)]
#[error("{0}")]
pub struct Conflict(String);

/// A pipeline's error, with the code by which MongoDB's manual and Sonde's know it.
fn with_code(status: Status) -> anyhow::Error {
    match status.metadata().get(CODE_KEY).and_then(|code| code.to_str().ok()) {
        Some(code) => {
            let message = format!("{} (code {code})", status.message());
            match status.code() {
                Code::FailedPrecondition => Conflict(message).into(),
                _ => anyhow!(message),
            }
        }
        None => explain(status),
    }
}

fn explain(status: Status) -> anyhow::Error {
    // Sonde's own errors are ready to show. The others come from the transport.
    if status.metadata().contains_key(RETRYABLE_KEY) || status.code() == Code::OutOfRange {
        return anyhow!("{}", status.message());
    }
    let cause =
        status.source().map_or_else(|| status.message().into(), |it| root_cause(it).to_string());
    anyhow!(
        "the server did not complete the call: {cause}; check that it is still running, that \
         --server is its --listen address, and that you give --tls-ca if it has TLS"
    )
}

fn root_cause<'a>(mut error: &'a (dyn Error + 'static)) -> &'a (dyn Error + 'static) {
    while let Some(cause) = error.source() {
        error = cause;
    }
    error
}
