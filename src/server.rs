//! A running node: its storage, its sources, its jobs and its listeners, started and stopped in order.

use std::io::ErrorKind;
use std::net::SocketAddr;
use std::sync::Arc;
use std::time::Duration;

use anyhow::{Context, Result, anyhow, ensure};
use sonde_cluster::rpc::{self, GrpcTransport};
use sonde_cluster::{Node, NodeOptions, Protocol};
use sonde_ingest::Sources;
use sonde_query::{Jobs, Queries};
use tokio::net::TcpListener;
use tokio::sync::watch;
use tokio::task::{JoinHandle, JoinSet};

use crate::access::AccessOptions;
use crate::access::tls::Tls;
use crate::operations::{Caller, Operations};
use crate::stopping::Stopping;
use crate::{grpc, http, mongo};

/// How long calls in flight get to finish. A client that has stopped reading never would.
const DRAIN: Duration = grpc::GRACE.saturating_add(Duration::from_millis(500));
/// The catalog has the node's access settings by then, unless it waits for a majority.
const RECORD_ACCESS_TIMEOUT: Duration = Duration::from_secs(5);

pub struct ServerOptions {
    pub access: AccessOptions,
    pub listen: String,
    pub mongo: Option<Port>,
    pub http: Option<Port>,
    /// Queries that take this long are logged.
    pub slow_query: Option<Duration>,
    /// An empty address is the one that it listens on.
    pub node: NodeOptions,
}

/// Where to serve HTTP, or the MongoDB protocol.
pub enum Port {
    Required(String),
    /// A default, which another server on the machine may have taken.
    IfFree(String),
}

pub struct Server {
    address: SocketAddr,
    mongo_address: Option<SocketAddr>,
    http_address: Option<SocketAddr>,
    has_tls: bool,
    record_access: JoinSet<()>,
    node: Node,
    sources: Sources,
    jobs: Jobs,
    queries: Queries,
    letter_caps: JoinHandle<()>,
    stop: watch::Sender<bool>,
    grpc: JoinHandle<Result<()>>,
    mongo: Option<JoinHandle<()>>,
    http: Option<JoinHandle<()>>,
}

impl Server {
    pub async fn start(options: ServerOptions) -> Result<Self> {
        let ServerOptions { access, listen, mongo, http, slow_query, mut node } = options;
        // The ports come first, so that a mistake in one leaves the data folder untouched.
        let listener = bind(&listen, "--listen").await?;
        let address = listener.local_addr()?;
        let mongo = bind_port(mongo, "--mongo").await?;
        let http = bind_port(http, "--http").await?;
        let http_address = http.as_ref().map(TcpListener::local_addr).transpose()?;
        let mongo_address = mongo.as_ref().map(TcpListener::local_addr).transpose()?;
        let mut bound = [address].into_iter().chain(mongo_address).chain(http_address);
        bound.try_for_each(|address| access.check_exposure(address))?;
        if node.address.is_empty() {
            ensure!(
                !address.ip().is_unspecified() || node.join.is_empty() || node.is_router_only,
                "other nodes cannot reach {address}; give --advertise an address that they can"
            );
            node.address = address.to_string();
        }
        let tls = access.tls.clone();
        let transport = GrpcTransport { tls: tls.as_ref().map(Tls::for_peers) };
        let node = Node::open_with(node, Arc::new(transport)).await?;
        let auth = access.policy(&node.router().catalog())?;
        if access.knows_peers() && !auth.requires_auth(&node.router().catalog()) {
            // Another node may have turned it on while this one was down.
            node.catch_up().await;
        }
        let queries = Queries::new(node.router());
        let jobs = Jobs::start(queries.clone());
        let sources = Sources::start(node.router());
        let (stop, stopping) = watch::channel(false);
        let stopping = Stopping(stopping);
        let operations =
            Operations::new(node.router(), queries.clone(), sources.clone(), jobs.clone())
                .with_slow_query(slow_query)
                .with_auth(auth);
        let letter_caps = tokio::spawn(operations.clone().cap_letters());
        let mut record_access = JoinSet::new();
        record_access.spawn(operations.clone().record_access(access.first_admin));
        let operations = operations.on_behalf_of(Caller::Stranger);
        let peers = rpc::peer_service(node.endpoint());
        let mongo = mongo.map(|it| {
            tokio::spawn(mongo::serve(
                it,
                tls.clone(),
                operations.through(Protocol::Mongo),
                stopping.clone(),
            ))
        });
        let http = http.map(|it| {
            tokio::spawn(http::serve(
                it,
                tls.clone(),
                operations.through(Protocol::Http),
                stopping.clone(),
            ))
        });
        let has_tls = tls.is_some();
        let grpc = tokio::spawn(grpc::serve(listener, tls, operations, peers, stopping));
        drop(tokio::time::timeout(RECORD_ACCESS_TIMEOUT, record_access.join_next()).await);
        Ok(Self {
            has_tls,
            record_access,
            address,
            mongo_address,
            http_address,
            node,
            sources,
            jobs,
            queries,
            letter_caps,
            stop,
            grpc,
            mongo,
            http,
        })
    }

    pub fn address(&self) -> SocketAddr {
        self.address
    }

    pub fn mongo_address(&self) -> Option<SocketAddr> {
        self.mongo_address
    }

    pub fn http_address(&self) -> Option<SocketAddr> {
        self.http_address
    }

    pub fn http_scheme(&self) -> &'static str {
        if self.has_tls { "https" } else { "http" }
    }

    pub fn shards(&self) -> usize {
        self.node.router().catalog().shards.len()
    }

    /// Serves until `until` resolves or something fails, then stops.
    pub async fn run(mut self, until: impl Future<Output = Result<()>>) -> Result<()> {
        let outcome = tokio::select! {
            outcome = until => outcome,
            end = self.node.end() => {
                // After a fault nothing more can be made durable, so a flush would only hang or
                // fail. The logs hold every acknowledged write.
                end?;
                tracing::info!("this node has been removed, and the others have its replicas");
                Ok(())
            }
            ended = &mut self.grpc => ended?.and(Err(anyhow!("the listener has closed"))),
        };
        self.letter_caps.abort();
        self.record_access.shutdown().await;
        self.node.transfer_leadership().await;
        self.stop.send_replace(true);
        let drained =
            futures::future::join3(drain(Some(self.grpc)), drain(self.mongo), drain(self.http));
        tokio::join!(self.sources.shutdown(), self.jobs.shutdown(), drained);
        self.queries.shutdown().await;
        let flushed = self.node.shutdown().await;
        outcome.and(flushed.context("the last flush failed; the next start recovers from the logs"))
    }
}

async fn drain<T>(listener: Option<JoinHandle<T>>) {
    if let Some(mut listener) = listener.filter(|it| !it.is_finished())
        && tokio::time::timeout(DRAIN, &mut listener).await.is_err()
    {
        listener.abort();
    }
}

async fn bind_port(port: Option<Port>, flag: &str) -> Result<Option<TcpListener>> {
    Ok(match port {
        None => None,
        Some(Port::Required(address)) => Some(bind(&address, flag).await?),
        Some(Port::IfFree(address)) => {
            let warn = |error: &anyhow::Error| tracing::warn!("not serving {flag}: {error}");
            bind(&address, flag).await.inspect_err(warn).ok()
        }
    })
}

async fn bind(address: &str, flag: &str) -> Result<TcpListener> {
    TcpListener::bind(address).await.map_err(|error| match error.kind() {
        ErrorKind::AddrInUse => anyhow!(
            "{address} is already in use; stop what listens there, or choose another {flag}"
        ),
        _ => anyhow!(
            "cannot listen on {address}: {error}; give {flag} one of this machine's addresses \
             and a port, like 127.0.0.1:7400"
        ),
    })
}

#[cfg(test)]
mod tests {
    use super::*;

    #[tokio::test]
    async fn a_mongo_port_that_is_taken_is_an_error_only_if_it_was_asked_for() {
        let taken = bind("127.0.0.1:0", "").await.unwrap();
        let address = taken.local_addr().unwrap().to_string();
        assert!(bind_port(Some(Port::IfFree(address.clone())), "--mongo").await.unwrap().is_none());
        let refusal = bind_port(Some(Port::Required(address)), "--mongo").await.unwrap_err();
        assert!(refusal.to_string().contains("--mongo"), "{refusal}");
    }
}
