//! A running node: its storage, its sources, jobs and alerts, and its listeners, started and stopped in
//! order.

use std::io::ErrorKind;
use std::net::SocketAddr;
use std::sync::Arc;
use std::time::Duration;

use anyhow::{Context as _, Result, anyhow, ensure};
use futures::FutureExt;
use sonde_cluster::rpc::{self, GrpcTransport};
use sonde_cluster::{Node, NodeOptions, Protocol};
use sonde_ingest::Sources;
use sonde_query::{Alerts, Jobs, Queries};
use tokio::net::TcpListener;
use tokio::task::JoinSet;
use tokio_util::sync::CancellationToken;

use crate::access::AccessOptions;
use crate::access::tls::Tls;
use crate::operations::{Context, alerts, letter_caps, users};
use crate::{grpc, http, mongo, postgres};

/// How long calls in flight get to finish. A client that has stopped reading never would.
const DRAIN_TIMEOUT: Duration = grpc::SHUTDOWN_GRACE.saturating_add(Duration::from_millis(500));
/// The catalog has the node's access settings by then, unless it waits for a majority.
const RECORD_ACCESS_TIMEOUT: Duration = Duration::from_secs(5);

pub struct ServerOptions {
    pub access: AccessOptions,
    pub listen: String,
    pub mongo: Option<Port>,
    pub postgres: Option<Port>,
    pub http: Option<Port>,
    /// Queries that take this long are logged.
    pub slow_query: Option<Duration>,
    /// An empty address is the one that it listens on.
    pub node: NodeOptions,
}

/// Where to serve HTTP, or MongoDB's or PostgreSQL's protocol.
pub enum Port {
    Required(String),
    /// A default, which another server on the machine may have taken.
    IfFree(String),
}

pub struct Server {
    pub address: SocketAddr,
    pub mongo_address: Option<SocketAddr>,
    pub postgres_address: Option<SocketAddr>,
    pub http_address: Option<SocketAddr>,
    node: Node,
    sources: Sources,
    jobs: Jobs,
    alerts: Alerts,
    queries: Queries,
    /// The node's own work, which may be cut short at any point.
    background: JoinSet<()>,
    listeners: JoinSet<Result<()>>,
    stop: CancellationToken,
}

impl Server {
    pub async fn start(options: ServerOptions) -> Result<Self> {
        let ServerOptions { access, listen, mongo, postgres, http, slow_query, mut node } = options;
        // The ports come first, so that a mistake in one leaves the data folder untouched.
        let listener = bind(&listen, "--listen").await?;
        let address = listener.local_addr()?;
        let mongo = bind_port(mongo, "--mongo").await?;
        let postgres = bind_port(postgres, "--postgres").await?;
        let http = bind_port(http, "--http").await?;
        let http_address = http.as_ref().map(TcpListener::local_addr).transpose()?;
        let mongo_address = mongo.as_ref().map(TcpListener::local_addr).transpose()?;
        let postgres_address = postgres.as_ref().map(TcpListener::local_addr).transpose()?;
        let mut bound =
            [address].into_iter().chain(mongo_address).chain(postgres_address).chain(http_address);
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
        let alerts = Alerts::start(queries.clone(), Arc::new(alerts::Network(sources.clone())));
        let mut cx = Context::new(
            node.router(),
            queries.clone(),
            sources.clone(),
            jobs.clone(),
            alerts.clone(),
            auth,
        );
        cx.slow_query = slow_query;
        let mut background = JoinSet::new();
        background.spawn(letter_caps::enforce_forever(cx.clone()));
        background.spawn(sonde_backup::run_schedule(node.router()));
        background.spawn(users::record_access(cx.clone(), access.first_admin));

        let stop = CancellationToken::new();
        let mut listeners = JoinSet::new();
        if let Some(port) = mongo {
            let cx = cx.for_client(Protocol::Mongo);
            listeners.spawn(mongo::serve(port, tls.clone(), cx, stop.clone()).map(Ok));
        }
        if let Some(port) = postgres {
            let cx = cx.for_client(Protocol::Postgres);
            listeners.spawn(postgres::serve(port, tls.clone(), cx, stop.clone()).map(Ok));
        }
        if let Some(port) = http {
            let cx = cx.for_client(Protocol::Http);
            listeners.spawn(http::serve(port, tls.clone(), cx, stop.clone()));
        }
        let peers = rpc::peer_service(node.endpoint());
        let cx = cx.for_client(Protocol::Grpc);
        listeners.spawn(grpc::serve(listener, tls, cx, peers, stop.clone()));
        // Of the background tasks, only `record_access` ever ends.
        drop(tokio::time::timeout(RECORD_ACCESS_TIMEOUT, background.join_next()).await);
        Ok(Self {
            address,
            mongo_address,
            postgres_address,
            http_address,
            node,
            sources,
            jobs,
            alerts,
            queries,
            background,
            listeners,
            stop,
        })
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
            Some(ended) = self.listeners.join_next() => ended?.and(Err(anyhow!("the listener has closed"))),
        };
        self.background.shutdown().await;
        self.node.transfer_leadership().await;
        self.stop.cancel();
        // At the timeout the listeners are dropped, which aborts them.
        let mut listeners = self.listeners;
        let drained = async move {
            let ended = async { while listeners.join_next().await.is_some() {} };
            drop(tokio::time::timeout(DRAIN_TIMEOUT, ended).await);
        };
        tokio::join!(
            self.sources.shutdown(),
            self.jobs.shutdown(),
            self.alerts.shutdown(),
            drained
        );
        self.queries.shutdown().await;
        let flushed = self.node.shutdown().await;
        outcome.and(flushed.context("the last flush failed; the next start recovers from the logs"))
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
