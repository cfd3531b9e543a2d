//! Accepts connections. Their handshakes run side by side, so a silent client holds up no other.

use std::io;
use std::net::SocketAddr;

use axum::extract::connect_info::Connected;
use axum::serve::IncomingStream;
use tokio::net::TcpListener;
use tokio::task::JoinSet;

use crate::access::tls::{self, Stream, Tls};
use crate::operations::{Context, sign_in};

pub struct Listener {
    tcp: TcpListener,
    tls: Option<Tls>,
    cx: Context,
    handshakes: JoinSet<(io::Result<Box<dyn Stream>>, SocketAddr)>,
}

impl Listener {
    pub fn new(tcp: TcpListener, tls: Option<Tls>, cx: Context) -> Self {
        Self { tcp, tls, cx, handshakes: JoinSet::new() }
    }
}

impl axum::serve::Listener for Listener {
    type Io = Box<dyn Stream>;
    type Addr = SocketAddr;

    async fn accept(&mut self) -> (Self::Io, Self::Addr) {
        loop {
            tokio::select! {
                (stream, peer) = axum::serve::Listener::accept(&mut self.tcp) => {
                    sign_in::note_connection(&self.cx, peer);
                    // If this fails, a response only waits a little longer.
                    drop(stream.set_nodelay(true));
                    let handshake = tls::accept(self.tls.clone(), stream);
                    self.handshakes.spawn(async move { (handshake.await, peer) });
                }
                Some(Ok((stream, peer))) = self.handshakes.join_next() => match stream {
                    Ok(stream) => return (stream, peer),
                    Err(error) => tracing::debug!("no TLS with the HTTP client at {peer}: {error}"),
                }
            }
        }
    }

    fn local_addr(&self) -> io::Result<Self::Addr> {
        self.tcp.local_addr()
    }
}

#[derive(Clone)]
pub struct RemoteAddress(pub SocketAddr);

impl Connected<IncomingStream<'_, Listener>> for RemoteAddress {
    fn connect_info(stream: IncomingStream<'_, Listener>) -> Self {
        Self(*stream.remote_addr())
    }
}
