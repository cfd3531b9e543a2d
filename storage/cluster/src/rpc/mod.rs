//! The one way in which nodes call each other.
//!
//! A call is a type that implements [`Method`]. Any crate can define one, register its handler with
//! `Router::serve`, and send it with `Router::call`:
//!
//! ```text
//! router.call(node, Compact) ─┬─ this node ──────────────────────────────┬─ Handlers ─ Compact::handle
//!                             └─ Peers ─ Transport ─ the node's Endpoint ─┘
//! ```
//!
//! `Router::call_primary` finds the node for a group. This crate's own methods are registered in
//! node/endpoint.rs.
//!
//! A call to this node passes its value as it is. Any other is encoded as BSON, because requests are
//! made of the same serde types that the logs store. The [`Transport`] is gRPC in a server, and a
//! seeded network in the simulation.
//!
//! Only the control [`Lane`] has a time limit, since elsewhere a slow answer is back-pressure. Every
//! node pings every data node instead, and a call fails once its node has stopped answering those.

mod grpc;
mod handlers;
mod peers;
mod transport;
mod witness;

use futures::StreamExt;
use futures::stream::BoxStream;
use serde::Serialize;
use serde::de::DeserializeOwned;

pub use self::grpc::{GrpcTransport, PeerService, peer_service};
pub(crate) use self::handlers::Handlers;
pub(crate) use self::peers::{NodeReport, PING_TIMEOUT, Peers, StoppedReplica};
pub(crate) use self::transport::Connection;
pub use self::transport::{Endpoint, Lane, Request, Transport};
pub(crate) use self::witness::{LogMark, Witness};
use crate::error::{Error, Result};

/// A request that one node can send to another.
pub trait Method: Serialize + DeserializeOwned + Send + Sync + 'static {
    /// Unique among all methods.
    const NAME: &str;
    /// Whether a lost response leaves it unknown if something was changed.
    const IS_WRITE: bool = false;
    /// It is not sent until the [cluster version](crate::version) has reached this.
    const SINCE: u32 = crate::version::FIRST;
    type Response: Serialize + DeserializeOwned + Send + 'static;

    fn lane(&self) -> Lane {
        Lane::Bulk
    }
}

/// A call's responses. A stream that is cut short ends with an error. Dropping them cancels the call.
pub type Responses<T> = BoxStream<'static, Result<T>>;

/// The response of a method that gives one.
pub(crate) async fn single<T>(mut responses: Responses<T>) -> Result<T> {
    let empty = || Error::OutcomeUnknown("a node gave an empty answer".into());
    let response = responses.next().await.ok_or_else(empty)??;
    // Reading to the end closes the HTTP/2 stream without a reset.
    responses.next().await;
    Ok(response)
}
