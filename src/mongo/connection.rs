//! One client's connection: a message, its reply, and then the next.

use anyhow::{Context, Result, ensure};
use bytes::Bytes;
use tokio::io::{AsyncBufReadExt, AsyncReadExt, AsyncWriteExt, BufReader};
use tokio::net::TcpStream;
use tokio::time::timeout;
use tokio_util::sync::CancellationToken;

use super::message::{self, Message};
use super::session::Session;
use super::{Service, dispatch};
use crate::access::tls::{self, Stream, Tls};
use crate::operations::{RequestMemory, SMALL_REQUEST_BYTES, TRANSFER_TIMEOUT};

/// Enough for most commands, and little for an idle connection to hold.
const BUFFER_BYTES: usize = 1 << 10;

type Connection = BufReader<Box<dyn Stream>>;

pub async fn serve(
    stream: TcpStream,
    tls: Option<Tls>,
    service: Service,
    stopping: CancellationToken,
) {
    let Ok(peer) = stream.peer_addr() else { return };
    let mut stream = match tls::accept(tls, stream).await {
        Ok(stream) => BufReader::with_capacity(BUFFER_BYTES, stream),
        Err(error) => return tracing::debug!("no TLS with the MongoDB client at {peer}: {error}"),
    };
    let mut session = Session::new(service, peer.ip());
    loop {
        let mut first = [0; 4];
        tokio::select! {
            biased;
            () = stopping.cancelled() => return,
            read = stream.read_exact(&mut first) => if read.is_err() { return },
        }
        match exchange(&mut stream, first, &mut session).await {
            Ok(()) => {}
            Err(error) if error.is::<std::io::Error>() => {
                return tracing::debug!("lost the MongoDB client at {peer}: {error}");
            }
            Err(error) => {
                return tracing::warn!("closed the MongoDB connection from {peer}: {error:#}");
            }
        }
    }
}

async fn exchange(stream: &mut Connection, first: [u8; 4], session: &mut Session) -> Result<()> {
    let length = message::length(first)?;
    // Otherwise an anonymous client could hold the memory that users wait for.
    ensure!(
        length <= SMALL_REQUEST_BYTES || !session.must_sign_in(),
        "it sent {length} bytes before signing in"
    );
    let mut memory = RequestMemory::default();
    let admitted = memory.reserve(&session.service.cx, length).await;
    // If the message is refused, only its preamble is kept, which is enough to answer it.
    let kept = if admitted.is_ok() { length } else { message::PREAMBLE_BYTES };
    let mut bytes = Vec::with_capacity(kept);
    bytes.extend(first);
    let read = async {
        while let missing @ 1.. = kept - bytes.len() {
            if (&mut *stream).take(missing as u64).read_buf(&mut bytes).await? == 0 {
                return Err(std::io::ErrorKind::UnexpectedEof.into());
            }
        }
        let mut rest = (&mut *stream).take((length - kept) as u64);
        tokio::io::copy(&mut rest, &mut tokio::io::sink()).await
    };
    timeout(TRANSFER_TIMEOUT, read).await.context("a message stopped arriving")??;
    let message = match admitted {
        Ok(()) => memory.parse(move || Message::parse(&Bytes::from(bytes))).await?,
        Err(refusal) => Message::refused(&bytes, refusal),
    };
    let message = message.context("cannot read a message")?;

    let envelope = message.envelope;
    let is_cancellable = envelope.wants_reply && dispatch::is_query(&message);
    let reply = tokio::select! {
        reply = dispatch::answer(session, message) => reply,
        () = closed(stream), if is_cancellable => return Ok(()),
    };
    drop(memory);
    if envelope.wants_reply {
        let reply = envelope.reply(reply.as_bytes());
        let write = async {
            stream.write_all(&reply).await?;
            stream.flush().await
        };
        let written = timeout(TRANSFER_TIMEOUT, write).await;
        written.context("it stopped taking a reply")??;
    }
    Ok(())
}

async fn closed(stream: &mut Connection) {
    if stream.fill_buf().await.is_ok_and(|next| !next.is_empty()) {
        std::future::pending().await
    }
}
