//! The MongoDB protocol. It only translates to operations.
//!
//! ```text
//! connection -> message -> command -> dispatch -> reads, writes, collections, sharding, ...
//! ```
//!
//! A node presents itself as a `mongos` without sessions. As a `mongos`, it is sent each read's
//! preference, and a driver may use any node of a list. Without sessions, drivers neither retry
//! writes, which would apply an `$inc` twice, nor begin transactions.
//!
//! A command that cannot be answered as MongoDB would gets an error. A message that cannot be read
//! closes its connection, since nothing after it could be trusted to begin where it seems to.

mod batch;
mod collections;
mod command;
mod config;
mod connection;
mod cursors;
mod dispatch;
mod edits;
mod errors;
mod handshake;
mod indexes;
mod message;
mod offline;
mod pipelines;
mod reads;
mod results;
mod session;
mod sharding;
mod statistics;
mod writes;

use std::time::Duration;

use sonde_cluster::clock::Instant;
use tokio::net::TcpListener;
use tokio_util::sync::CancellationToken;

use self::cursors::Cursors;
use crate::access::tls::Tls;
use crate::operations::Context;

pub use self::offline::OfflineServer;

/// MongoDB's limits, which the handshake tells to drivers.
const MAX_DOCUMENT_BYTES: usize = 16 << 20;
const MAX_MESSAGE_BYTES: usize = 48_000_000;
const MAX_WRITES: usize = 100_000;

const SWEEP_INTERVAL: Duration = Duration::from_secs(10);

/// What a node's connections share, as one of them sees it.
#[derive(Clone)]
struct Service {
    cx: Context,
    cursors: Cursors,
    started: Instant,
}

impl Service {
    fn new(cx: Context) -> Self {
        let cursors = Cursors::new(cx.memory().total() as u64);
        Self { cx, cursors, started: Instant::now() }
    }
}

/// At a stop, it returns when the commands in flight have been answered. Dropping it closes every
/// connection and cursor.
pub async fn serve(
    listener: TcpListener,
    tls: Option<Tls>,
    cx: Context,
    stopping: CancellationToken,
) {
    let service = Service::new(cx);
    let serve = |stream| connection::serve(stream, tls.clone(), service.clone(), stopping.clone());
    let close_idle_cursors = async {
        loop {
            tokio::time::sleep(SWEEP_INTERVAL).await;
            service.cursors.close_idle(Instant::now());
        }
    };
    tokio::select! {
        () = crate::listener::accept_all(listener, "MongoDB", &stopping, serve) => {}
        () = close_idle_cursors => {}
    }
}
