//! One client's connection: a message, its reply, and then the next.

use std::time::Duration;

use anyhow::{Context, Result, ensure};
use bytes::Bytes;
use tokio::io::{AsyncBufReadExt, AsyncReadExt, AsyncWriteExt, BufReader};
use tokio::net::TcpStream;
use tokio::sync::{Semaphore, SemaphorePermit};
use tokio::time::timeout;

use super::message::{self, Message};
use super::session::Session;
use super::{Service, dispatch};
use crate::access::tls::{self, Stream, Tls};
use crate::stopping::Stopping;

/// A message this small never waits for memory, so that a heartbeat is answered under any load. It
/// is also parsed in less time than it takes to hand it to another thread and back.
const SMALL_BYTES: usize = 32 << 10;
/// How long a message may take to arrive once it has begun, or a reply to be taken.
const TRANSFER_PATIENCE: Duration = Duration::from_secs(60);
/// Enough for most commands, and little for an idle connection to hold.
const BUFFER_BYTES: usize = 1 << 10;

type Connection = BufReader<Box<dyn Stream>>;

/// Bounds the bytes of the messages that are being read or served. Other senders wait their turn.
pub struct Intake {
    kibibytes: Semaphore,
    limit: usize,
}

impl Intake {
    pub fn new(memory: u64) -> Self {
        let limit = (memory / 20 / 1024).clamp(1, 1 << 20) as usize;
        Self { kibibytes: Semaphore::new(limit), limit }
    }

    /// A message over the limit is served alone.
    async fn admit(&self, bytes: usize) -> Result<Option<SemaphorePermit<'_>>> {
        if bytes <= SMALL_BYTES {
            return Ok(None);
        }
        Ok(Some(self.kibibytes.acquire_many(bytes.div_ceil(1024).min(self.limit) as u32).await?))
    }
}

pub async fn serve(stream: TcpStream, tls: Option<Tls>, service: Service, stopping: Stopping) {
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
            () = stopping.clone().wait() => return,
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
    // Or a stranger could hold the memory that users wait for.
    ensure!(
        length <= SMALL_BYTES || !session.is_stranger(),
        "it sent {length} bytes before signing in"
    );
    let intake = session.service.intake.clone();
    let admitted = intake.admit(length).await?;
    let mut bytes = vec![0; length];
    bytes[..4].copy_from_slice(&first);
    let read = timeout(TRANSFER_PATIENCE, stream.read_exact(&mut bytes[4..])).await;
    read.context("a message stopped arriving")??;
    let parse = move || Message::parse(&Bytes::from(bytes)).context("cannot read a message");
    let message = match length <= SMALL_BYTES {
        true => parse()?,
        false => tokio::task::spawn_blocking(parse).await??,
    };

    let envelope = message.envelope;
    let is_abandonable = envelope.wants_reply && dispatch::is_query(&message);
    let reply = tokio::select! {
        reply = dispatch::answer(session, message) => reply,
        () = closed(stream), if is_abandonable => return Ok(()),
    };
    drop(admitted);
    if envelope.wants_reply {
        let reply = envelope.reply(reply.as_bytes());
        let write = async {
            stream.write_all(&reply).await?;
            stream.flush().await
        };
        let written = timeout(TRANSFER_PATIENCE, write).await;
        written.context("it stopped taking a reply")??;
    }
    Ok(())
}

async fn closed(stream: &mut Connection) {
    if stream.fill_buf().await.is_ok_and(|next| !next.is_empty()) {
        std::future::pending().await
    }
}
