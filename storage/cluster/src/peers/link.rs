//! The connections to one address.

use std::error::Error as _;
use std::time::Duration;

use bytes::Bytes;
use futures::stream::BoxStream;
use futures::{StreamExt, TryStreamExt};
use tonic::Status;
use tonic::transport::{Channel, ClientTlsConfig, Endpoint};

use super::wire::answer::Outcome;
use super::wire::peer_client::PeerClient;
use super::wire::{Answer, Question};
use crate::error::{Error, Result};
use crate::record;

const CONNECT_TIMEOUT: Duration = Duration::from_secs(2);
/// A connection that a partition has silenced is dropped after this long, and made anew.
const KEEPALIVE: Duration = Duration::from_secs(3);
const STREAM_WINDOW: u32 = 2 << 20;
/// Far above one stream's, so that streams whose readers are slow hold no others back.
const CONNECTION_WINDOW: u32 = 1 << 30;
const FRAME_BYTES: u32 = 1 << 20;

/// A streamed answer. It ends with an error unless it is whole.
pub type Frames = BoxStream<'static, Result<Bytes>>;

/// Heartbeats and votes have a connection of their own, where no batch can be ahead of them.
#[derive(Clone, Copy, PartialEq, Eq)]
pub(crate) enum Lane {
    Control,
    Bulk,
}

#[derive(Clone)]
pub(crate) struct Link {
    pub address: String,
    control: Channel,
    bulk: Channel,
}

impl Link {
    /// It connects when it is first used, and again after any failure.
    pub fn new(address: &str, tls: Option<&ClientTlsConfig>) -> Result<Self> {
        let scheme = if tls.is_some() { "https" } else { "http" };
        let mut endpoint = Endpoint::from_shared(format!("{scheme}://{address}"))
            .map_err(|_| {
                Error::Invalid(format!("{address:?} is no address; write it like 127.0.0.1:7400"))
            })?
            .connect_timeout(CONNECT_TIMEOUT)
            .http2_keep_alive_interval(KEEPALIVE)
            .keep_alive_timeout(KEEPALIVE)
            .initial_stream_window_size(STREAM_WINDOW)
            .initial_connection_window_size(CONNECTION_WINDOW)
            .max_frame_size(FRAME_BYTES);
        if let Some(tls) = tls {
            let unusable = |why| Error::Invalid(format!("cannot use TLS with {address}: {why}"));
            endpoint = endpoint.tls_config(tls.clone()).map_err(unusable)?;
        }
        let (control, bulk) = (endpoint.connect_lazy(), endpoint.connect_lazy());
        Ok(Self { address: address.to_owned(), control, bulk })
    }

    fn client(&self, lane: Lane) -> PeerClient<Channel> {
        let channel = if lane == Lane::Control { &self.control } else { &self.bulk };
        PeerClient::new(channel.clone()).max_decoding_message_size(usize::MAX)
    }

    pub async fn call(&self, lane: Lane, question: Question) -> Result<Bytes> {
        let answer = self.client(lane).call(question).await;
        body(answer.map_err(|status| failure(&self.address, &status))?.into_inner())
    }

    pub async fn open(&self, question: Question) -> Result<Frames> {
        let address = self.address.clone();
        let answers = self.client(Lane::Bulk).open(question).await;
        let answers = answers.map_err(|status| failure(&address, &status))?.into_inner();
        let answers = answers.map_err(move |status| failure(&address, &status));
        Ok(answers.map(|answer| body(answer?)).boxed())
    }
}

fn body(answer: Answer) -> Result<Bytes> {
    match answer.outcome {
        Some(Outcome::Body(body)) => Ok(body),
        Some(Outcome::Error(error)) => Err(record::unwrap(&error)?),
        None => Err(Error::OutcomeUnknown("a node gave an empty answer".into())),
    }
}

/// Only a question that found no connection, no such service or no welcome is surely unheard.
fn failure(address: &str, status: &Status) -> Error {
    let causes = || std::iter::successors(status.source(), |&cause| cause.source());
    let root = causes().last().map_or_else(|| status.message().to_owned(), ToString::to_string);
    let message = format!("no answer from {address}: {root}");
    let is_unheard = causes().any(|cause| cause.is::<tonic::ConnectError>())
        || matches!(status.code(), tonic::Code::Unimplemented | tonic::Code::PermissionDenied);
    if is_unheard { Error::Unavailable(message) } else { Error::OutcomeUnknown(message) }
}
