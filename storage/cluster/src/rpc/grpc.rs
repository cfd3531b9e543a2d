//! The transport of a real cluster: gRPC, on the port that clients use too.

use std::error::Error as _;
use std::sync::Arc;
use std::time::Duration;

use bytes::Bytes;
use futures::stream::{self, BoxStream};
use futures::{StreamExt, TryFutureExt, TryStreamExt};
use tonic::Status;
use tonic::transport::{Channel, ClientTlsConfig};

use super::Responses;
use super::transport::wire::peer_client::PeerClient;
use super::transport::wire::peer_server::{Peer, PeerServer};
use super::transport::wire::{Response, response::Outcome};
use super::transport::{Endpoint, Lane, Request, Transport};
use crate::error::{Error, Result};
use crate::{record, version};

const CONNECT_TIMEOUT: Duration = Duration::from_secs(2);
/// A connection that a partition has silenced is dropped after this long, and made anew.
const KEEPALIVE: Duration = Duration::from_secs(3);
const STREAM_WINDOW: u32 = 2 << 20;
/// Far above one stream's window, so that a slow reader blocks no other stream.
const CONNECTION_WINDOW: u32 = 1 << 30;
const FRAME_BYTES: u32 = 1 << 20;
/// A page of the log, and the largest entry after it.
const MAX_REQUEST_BYTES: usize = 256 << 20;

#[derive(Default)]
pub struct GrpcTransport {
    /// For calls to other nodes. Whoever serves the [`PeerService`] checks their calls.
    pub tls: Option<ClientTlsConfig>,
}

impl Transport for GrpcTransport {
    fn connect(&self, address: &str) -> Result<Arc<dyn Endpoint>> {
        let scheme = if self.tls.is_some() { "https" } else { "http" };
        let mut endpoint = Channel::from_shared(format!("{scheme}://{address}"))
            .map_err(|_| {
                Error::Invalid(format!("{address:?} is no address; write it like 127.0.0.1:7400"))
            })?
            .connect_timeout(CONNECT_TIMEOUT)
            .http2_keep_alive_interval(KEEPALIVE)
            .keep_alive_timeout(KEEPALIVE)
            .initial_stream_window_size(STREAM_WINDOW)
            .initial_connection_window_size(CONNECTION_WINDOW)
            .max_frame_size(FRAME_BYTES);
        if let Some(tls) = &self.tls {
            let unusable = |why| Error::Invalid(format!("cannot use TLS with {address}: {why}"));
            endpoint = endpoint.tls_config(tls.clone()).map_err(unusable)?;
        }
        let (control, bulk) = (endpoint.connect_lazy(), endpoint.connect_lazy());
        Ok(Arc::new(Client { address: address.into(), control, bulk }))
    }
}

struct Client {
    address: Arc<str>,
    control: Channel,
    bulk: Channel,
}

impl Endpoint for Client {
    fn call(&self, lane: Lane, request: Request) -> Responses<Bytes> {
        let channel = if lane == Lane::Control { &self.control } else { &self.bulk };
        let mut client = PeerClient::new(channel.clone()).max_decoding_message_size(usize::MAX);
        let address = self.address.clone();
        async move { client.call(request).await.map(tonic::Response::into_inner) }
            .try_flatten_stream()
            .map_err(move |status| failure(&address, &status))
            .map(|response| body(response?))
            .boxed()
    }
}

fn body(response: Response) -> Result<Bytes> {
    match response.outcome {
        _ if !response.is_versioned => Err(Error::Incompatible(version::STOP_FORMAT_2.into())),
        Some(Outcome::Body(body)) => Ok(body),
        Some(Outcome::Error(error)) => Err(record::unwrap(&error)?),
        None => Err(Error::OutcomeUnknown("a node gave an empty answer".into())),
    }
}

/// A call is known to have had no effect only if it could not connect, or was rejected unread.
fn failure(address: &str, status: &Status) -> Error {
    let causes = || std::iter::successors(status.source(), |&cause| cause.source());
    let root = causes().last().map_or_else(|| status.message().to_owned(), ToString::to_string);
    let message = format!("no answer from {address}: {root}");
    let is_unsent = causes().any(|cause| cause.is::<tonic::ConnectError>())
        || matches!(status.code(), tonic::Code::Unimplemented | tonic::Code::PermissionDenied);
    if is_unsent { Error::Unavailable(message) } else { Error::OutcomeUnknown(message) }
}

/// The gRPC service that other nodes call. It must be served at the node's address.
pub type PeerService = PeerServer<Server>;

pub struct Server(Arc<dyn Endpoint>);

pub fn peer_service(node: Arc<dyn Endpoint>) -> PeerService {
    PeerServer::new(Server(node)).max_decoding_message_size(MAX_REQUEST_BYTES)
}

#[tonic::async_trait]
impl Peer for Server {
    type CallStream = BoxStream<'static, std::result::Result<Response, Status>>;

    async fn call(
        &self,
        request: tonic::Request<Request>,
    ) -> std::result::Result<tonic::Response<Self::CallStream>, Status> {
        let mut responses = self.0.call(Lane::Bulk, request.into_inner()).fuse();
        // Waiting for the first response lets it share a packet with the headers.
        let responses = stream::iter(responses.next().await).chain(responses).map(|response| {
            let outcome = match response {
                Ok(body) => Some(Outcome::Body(body)),
                Err(error) => record::wrap(&error).ok().map(Outcome::Error),
            };
            Ok(Response { outcome, is_versioned: true })
        });
        Ok(tonic::Response::new(responses.boxed()))
    }
}
