//! The `sonde.v1` services, with reflection and health. Their messages are the operations' own.
//!
//! ```text
//! receiving: reserve memory -> auth: who is calling? -> admin, ingest, query -> operations
//! ```
//!
//! The same port serves other nodes, which `auth` tells from clients by their certificates.

mod admin;
mod auth;
mod deadline;
mod edits;
mod ingest;
mod query;
mod receiving;
mod status;

use std::time::Duration;

use axum::middleware::from_fn_with_state;
use futures::TryStreamExt;
use sonde_cluster::rpc::PeerService;
use tokio::net::TcpListener;
use tokio::sync::mpsc;
use tokio_stream::wrappers::ReceiverStream;
use tokio_util::sync::CancellationToken;
use tonic::service::Routes;
use tonic::transport::server::{Server, TcpIncoming};
use tonic::{Request, Response, Status};
use tonic_health::ServingStatus;

use crate::access::tls::Tls;
use crate::error::Kind;
use crate::operations::write::MAX_WRITE_BYTES;
use crate::operations::{Context, sign_in};
use crate::v1::{admin_server, ingest_server, query_server};

pub use status::{CODE_KEY, RETRYABLE_KEY, shorten};

/// Enough for a document of MongoDB's largest size.
const MAX_QUERY_BYTES: usize = 17 << 20;
/// HTTP/2's own 64 KiB would stall a batch on a round trip many times over.
pub const STREAM_WINDOW: u32 = 4 << 20;
/// A call that waits for memory holds a stream's window of its message, so a server has a smaller
/// window unless it has this many times as much memory.
const MEMORY_PER_WINDOW: usize = 2048;
const MIN_STREAM_WINDOW: usize = 128 << 10;
/// Calls that wait must not use up the window of others on their connection.
pub const CONNECTION_WINDOW: u32 = 1 << 30;
pub const FRAME_BYTES: u32 = 1 << 20;
/// A node that was paused may find this many cancelled calls, and must not take that for an attack.
const ABANDONED_CALLS: usize = 2048;
/// Finds clients that vanished, whose queries would otherwise keep their snapshots.
const TCP_KEEPALIVE: Duration = Duration::from_secs(60);

/// How long a streamed call may go on once the server is stopping.
pub const SHUTDOWN_GRACE: Duration = Duration::from_secs(3);

const STOPPING: &str = "the server is stopping; try another node, or this one later";

const DESCRIPTORS: &[u8] = include_bytes!(concat!(env!("OUT_DIR"), "/descriptors.bin"));

#[derive(Clone)]
struct Service {
    cx: Context,
    stopping: CancellationToken,
}

type Reply<T> = Result<Response<T>, Status>;
type Replies<T> = ReceiverStream<Result<T, Status>>;
type ReplySender<T> = mpsc::Sender<Result<T, Status>>;

impl Service {
    fn add_to(self, routes: Routes) -> Routes {
        let ingest = ingest_server::IngestServer::new(self.clone());
        let query = query_server::QueryServer::new(self.clone());
        routes
            .add_service(
                admin_server::AdminServer::new(self).max_decoding_message_size(MAX_WRITE_BYTES),
            )
            .add_service(ingest.max_decoding_message_size(MAX_WRITE_BYTES))
            .add_service(query.max_decoding_message_size(MAX_QUERY_BYTES))
    }

    fn context<T>(&self, request: &Request<T>) -> Context {
        self.cx.until(deadline::of(request))
    }

    /// Runs `produce` until it ends, the client leaves or the server stops. It has a task of its
    /// own, so that it lets go of what it holds even if the client has stopped reading.
    fn stream<T, F>(&self, produce: impl FnOnce(ReplySender<T>) -> F) -> Reply<Replies<T>>
    where
        T: Send + 'static,
        F: Future<Output = Result<(), Status>> + Send + 'static,
    {
        let (sender, replies) = mpsc::channel(1);
        let produce = produce(sender.clone());
        let stopping = self.stopping.clone();
        tokio::spawn(async move {
            let outcome = tokio::select! {
                outcome = produce => outcome,
                () = sender.closed() => Ok(()),
                () = async { stopping.cancelled().await; tokio::time::sleep(SHUTDOWN_GRACE).await } => {
                    Err(Kind::OutcomeUnknown.error(STOPPING).into())
                }
            };
            if let Err(status) = outcome {
                let _ = sender.send(Err(status)).await;
            }
        });
        Ok(Response::new(ReceiverStream::new(replies)))
    }
}

async fn send<T>(sender: &ReplySender<T>, reply: T) -> Result<(), Status> {
    sender.send(Ok(reply)).await.map_err(|_| Status::cancelled("the client has left"))
}

pub async fn serve(
    listener: TcpListener,
    tls: Option<Tls>,
    cx: Context,
    peers: PeerService,
    stopping: CancellationToken,
) -> anyhow::Result<()> {
    let (reporter, health) = tonic_health::server::health_reporter();
    let report = async |status| {
        let services = [
            "",
            admin_server::SERVICE_NAME,
            ingest_server::SERVICE_NAME,
            query_server::SERVICE_NAME,
        ];
        for service in services {
            reporter.set_service_status(service, status).await;
        }
    };
    report(ServingStatus::Serving).await;
    let reflection = || {
        tonic_reflection::server::Builder::configure()
            .register_encoded_file_descriptor_set(DESCRIPTORS)
            .register_encoded_file_descriptor_set(tonic_health::pb::FILE_DESCRIPTOR_SET)
    };
    let window =
        (cx.memory().total() / MEMORY_PER_WINDOW).clamp(MIN_STREAM_WINDOW, STREAM_WINDOW as usize);
    let reserve = from_fn_with_state(cx.clone(), receiving::reserve);
    let service = Service { cx: cx.clone(), stopping: stopping.clone() };
    let routes = (service.clone().add_to(Routes::new(health)))
        .add_service(peers)
        .add_service(reflection().build_v1()?)
        .add_service(reflection().build_v1alpha()?);
    let routes = routes.into_axum_router().layer(from_fn_with_state(service, auth::guard));
    // This layer reserves nothing until a body is read, which is after the check of the caller.
    let routes = routes.layer(reserve).into();
    let mut server = Server::builder();
    if let Some(tls) = tls {
        server = server.tls_config(tls.for_grpc())?;
    }
    let incoming =
        TcpIncoming::from(listener).with_nodelay(Some(true)).with_keepalive(Some(TCP_KEEPALIVE));
    let incoming = incoming.inspect_ok(|stream| {
        stream.peer_addr().into_iter().for_each(|peer| sign_in::note_connection(&cx, peer));
    });
    server
        .initial_stream_window_size(window as u32)
        .initial_connection_window_size(CONNECTION_WINDOW)
        .max_frame_size(FRAME_BYTES)
        .http2_max_pending_accept_reset_streams(Some(ABANDONED_CALLS))
        .add_routes(routes)
        .serve_with_incoming_shutdown(incoming, async {
            stopping.cancelled().await;
            report(ServingStatus::NotServing).await;
        })
        .await?;
    Ok(())
}
