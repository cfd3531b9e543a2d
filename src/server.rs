//! A running node: its storage, its sources, its jobs and its listener, started and stopped in order.

use std::io::ErrorKind;
use std::net::SocketAddr;
use std::sync::Arc;
use std::time::Duration;

use anyhow::{Context, Result, anyhow, ensure};
use sonde_cluster::{Node, NodeOptions};
use sonde_ingest::Sources;
use sonde_query::{Jobs, Queries};
use tokio::net::TcpListener;
use tokio::sync::watch;
use tokio::task::JoinHandle;

use crate::grpc;
use crate::operations::Operations;

/// How long calls in flight get to finish. A client that has stopped reading never would.
const DRAIN: Duration = grpc::GRACE.saturating_add(Duration::from_millis(500));

pub struct ServerOptions {
    pub listen: String,
    /// An empty address is the one that it listens on.
    pub node: NodeOptions,
}

pub struct Server {
    address: SocketAddr,
    node: Node,
    sources: Sources,
    jobs: Jobs,
    queries: Queries,
    stop: watch::Sender<bool>,
    grpc: JoinHandle<Result<()>>,
}

impl Server {
    pub async fn start(options: ServerOptions) -> Result<Self> {
        let ServerOptions { listen, mut node } = options;
        // The port comes first, so that a mistake in it leaves the data folder untouched.
        let listener = bind(&listen).await?;
        let address = listener.local_addr()?;
        if node.address.is_empty() {
            ensure!(
                !address.ip().is_unspecified() || node.join.is_empty() || node.is_router_only,
                "other nodes cannot reach {address}; give --advertise an address that they can"
            );
            node.address = address.to_string();
        }
        let node = Node::open(node).await?;
        let queries = Queries::new(node.router());
        let jobs = Jobs::start(queries.clone());
        let sources = Sources::start(node.router());
        let (stop, stopping) = watch::channel(false);
        let operations =
            Operations::new(node.router(), queries.clone(), sources.clone(), jobs.clone());
        let peers = node.peer_service(vec![
            Arc::new(queries.clone()),
            Arc::new(jobs.clone()),
            sources.service(),
        ]);
        let grpc = tokio::spawn(grpc::serve(listener, operations, peers, grpc::Stopping(stopping)));
        Ok(Self { address, node, sources, jobs, queries, stop, grpc })
    }

    pub fn address(&self) -> SocketAddr {
        self.address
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
        self.node.step_aside().await;
        self.stop.send_replace(true);
        let drained = async {
            if !self.grpc.is_finished()
                && tokio::time::timeout(DRAIN, &mut self.grpc).await.is_err()
            {
                self.grpc.abort();
            }
        };
        tokio::join!(self.sources.shutdown(), self.jobs.shutdown(), drained);
        self.queries.shutdown().await;
        let flushed = self.node.shutdown().await;
        outcome.and(flushed.context("the last flush failed; the next start recovers from the logs"))
    }
}

async fn bind(address: &str) -> Result<TcpListener> {
    TcpListener::bind(address).await.map_err(|error| match error.kind() {
        ErrorKind::AddrInUse => anyhow!(
            "{address} is already in use; stop what listens there, or choose another --listen"
        ),
        _ => anyhow!(
            "cannot listen on {address}: {error}; give --listen one of this machine's addresses \
             and a port, like 127.0.0.1:7400"
        ),
    })
}
