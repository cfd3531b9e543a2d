//! Accepts the connections of a protocol that Sonde speaks by itself.

use std::time::Duration;

use futures::StreamExt;
use tokio::net::{TcpListener, TcpStream};
use tokio::task::JoinSet;
use tokio_util::sync::CancellationToken;
use tonic::transport::server::TcpIncoming;

const MAX_CONNECTIONS: usize = 4_096;
/// Finds clients that vanished.
const TCP_KEEPALIVE: Duration = Duration::from_secs(60);
/// A failure to accept is mostly a lack of file descriptors, which trying again at once cannot
/// mend.
const ACCEPT_BACKOFF: Duration = Duration::from_millis(500);

/// At a stop, it returns when each connection's task has. Dropping it closes them all.
pub async fn accept_all<Task: Future<Output = ()> + Send + 'static>(
    listener: TcpListener,
    protocol: &str,
    stopping: &CancellationToken,
    serve: impl Fn(TcpStream) -> Task,
) {
    let mut incoming =
        TcpIncoming::from(listener).with_nodelay(Some(true)).with_keepalive(Some(TCP_KEEPALIVE));
    let mut connections = JoinSet::new();
    loop {
        tokio::select! {
            () = stopping.cancelled() => break,
            Some(_) = connections.join_next() => {}
            Some(accepted) = incoming.next() => match accepted {
                Ok(stream) if connections.len() < MAX_CONNECTIONS => {
                    connections.spawn(serve(stream));
                }
                Ok(_) => tracing::warn!(
                    "refused a {protocol} client, as {MAX_CONNECTIONS} are connected; make the \
                     clients' pools smaller, or add a router"
                ),
                Err(error) => {
                    tracing::warn!("cannot accept a {protocol} client: {error}");
                    tokio::time::sleep(ACCEPT_BACKOFF).await;
                }
            }
        }
    }
    drop(incoming);
    while connections.join_next().await.is_some() {}
}
