//! One client's connection: a message, its replies, and then the next.

use std::net::IpAddr;

use pgwire::messages::startup::{BackendKeyData, SecretKey};
use pgwire::messages::{PgWireBackendMessage as Reply, PgWireFrontendMessage as Message};
use sonde_sql::{Error, state};
use tokio::io::{AsyncBufReadExt, BufReader, ReadHalf};
use tokio::net::TcpStream;
use tokio::time::timeout;
use tokio_util::sync::CancellationToken;

use super::cancel::Keys;
use super::session::Session;
use super::wire::{self, Writer, broken};
use super::{Result, refuse, startup};
use crate::access::tls::{Stream, Tls};
use crate::operations::{Context, TRANSFER_TIMEOUT};

/// Enough for most messages, and little for an idle connection to hold.
const BUFFER_BYTES: usize = 1 << 10;

type Reader = BufReader<ReadHalf<Box<dyn Stream>>>;

struct Connection {
    reader: Reader,
    writer: Writer,
    address: IpAddr,
    keys: Keys,
    stopping: CancellationToken,
}

pub async fn serve(
    stream: TcpStream,
    tls: Option<Tls>,
    cx: Context,
    keys: Keys,
    stopping: CancellationToken,
) {
    let Ok(peer) = stream.peer_addr() else { return };
    let (stream, first, lacks_tls) = match startup::negotiate(stream, tls).await {
        Ok(negotiated) => negotiated,
        Err(error) => return tracing::debug!("no PostgreSQL client at {peer}: {error}"),
    };
    let (reader, writer) = tokio::io::split(stream);
    let (reader, writer) = (BufReader::with_capacity(BUFFER_BYTES, reader), Writer::new(writer));
    let mut connection = Connection { reader, writer, address: peer.ip(), keys, stopping };
    if let Err(error) = connection.run(&cx, first, lacks_tls).await {
        tracing::debug!("closed the PostgreSQL connection from {peer}: {error}");
        drop(connection.writer.send_error("FATAL", &error));
        drop(timeout(TRANSFER_TIMEOUT, connection.writer.flush()).await);
    }
}

impl Connection {
    async fn run(&mut self, cx: &Context, first: Message, lacks_tls: bool) -> Result<()> {
        let Self { reader, writer, address, keys, stopping } = self;
        let startup = match first {
            Message::CancelRequest(request) => {
                request
                    .secret_key
                    .as_i32()
                    .into_iter()
                    .for_each(|secret| keys.cancel((request.pid, secret)));
                return Ok(());
            }
            _ if lacks_tls => refuse!(
                INVALID_AUTHORIZATION_SPECIFICATION,
                "this server requires TLS; connect with sslmode=verify-full"
            ),
            Message::Startup(startup) => startup,
            _ => refuse!(PROTOCOL_VIOLATION, "the first message must be a startup message"),
        };
        let started =
            timeout(TRANSFER_TIMEOUT, startup::start(reader, writer, cx, *address, startup));
        let (cx, chosen) = started.await.map_err(|_| broken("signing in took too long"))??;
        let (mut session, key) = (Session::new(cx.clone(), chosen), keys.issue());
        writer
            .send(Reply::BackendKeyData(BackendKeyData::new(key.id.0, SecretKey::I32(key.id.1))))?;
        session.get_ready(writer).await?;

        // After an error among the extended protocol's messages, those up to the next Sync are skipped.
        let mut is_skipping = false;
        loop {
            let (message, _memory) = tokio::select! {
                biased;
                () = stopping.cancelled() => refuse!(ADMIN_SHUTDOWN, "the server is stopping; connect again, or to another node"),
                read = wire::read(reader, Some(&cx)) => read?,
            };
            let ends_cycle = matches!(message, Message::Query(_) | Message::Sync(_));
            is_skipping &= !matches!(message, Message::Sync(_));
            if matches!(message, Message::Terminate(_)) {
                return Ok(());
            } else if is_skipping {
                continue;
            }
            let outcome = tokio::select! {
                biased;
                () = key.cancelled.notified() => Err(Error::new(state::QUERY_CANCELED, "canceling statement due to user request")),
                outcome = Box::pin(session.answer(message, writer)) => outcome,
                () = closed(reader) => return Ok(()),
            };
            match outcome {
                Err(error) => {
                    session.fail();
                    writer.send_error("ERROR", &error)?;
                    writer.flush().await?;
                    is_skipping = !ends_cycle;
                }
                Ok(()) => writer.flush_if_full().await?,
            }
            if ends_cycle {
                session.get_ready(writer).await?;
            }
        }
    }
}

async fn closed(reader: &mut Reader) {
    if reader.fill_buf().await.is_ok_and(|next| !next.is_empty()) {
        std::future::pending().await
    }
}
