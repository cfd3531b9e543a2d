//! What carries encoded calls between nodes.

use std::sync::Arc;

use bytes::Bytes;
use futures::{StreamExt, stream};

pub use self::wire::Request;
use super::{Method, Responses};
use crate::error::Result;
use crate::record;

#[allow(clippy::all)]
pub(super) mod wire {
    tonic::include_proto!("sonde.peer.v1");
}

/// Heartbeats and votes have a connection of their own, where no batch can be ahead of them.
#[derive(Clone, Copy, Debug, PartialEq, Eq)]
pub enum Lane {
    Control,
    Bulk,
}

/// Something that answers encoded calls: a node, or a connection to one.
pub trait Endpoint: Send + Sync {
    /// Fails with [`crate::Error::Unavailable`] only if the call has had no effect.
    fn call(&self, lane: Lane, request: Request) -> Responses<Bytes>;
}

pub trait Transport: Send + Sync {
    /// Fails only for a malformed address. The endpoint connects when it is first used, and again
    /// after any failure.
    fn connect(&self, address: &str) -> Result<Arc<dyn Endpoint>>;
}

/// Makes typed calls to one address.
#[derive(Clone)]
pub(crate) struct Connection {
    pub address: String,
    endpoint: Arc<dyn Endpoint>,
}

impl Connection {
    pub fn new(transport: &dyn Transport, address: &str) -> Result<Self> {
        Ok(Self { address: address.to_owned(), endpoint: transport.connect(address)? })
    }

    /// `header` says which node the call is meant for.
    pub fn call<M: Method>(&self, header: Request, request: &M) -> Responses<M::Response> {
        let encoded = match record::wrap(request) {
            Ok(body) => Request { method: M::NAME.into(), body, ..header },
            Err(error) => return stream::iter([Err(error)]).boxed(),
        };
        self.endpoint.call(request.lane(), encoded).map(|body| record::unwrap(&body?)).boxed()
    }
}
