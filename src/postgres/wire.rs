//! Messages in and out.

use bytes::BytesMut;
use pgwire::messages::response::ErrorResponse;
use pgwire::messages::{
    DecodeContext, PgWireBackendMessage as Reply, PgWireFrontendMessage as Message,
};
use sonde_sql::{Error, MAX_TEXT_BYTES, state};
use tokio::io::{AsyncRead, AsyncReadExt, AsyncWrite, AsyncWriteExt};
use tokio::time::timeout;

use super::{Result, refuse};
use crate::operations::{Context, RequestMemory, TRANSFER_TIMEOUT};

/// PostgreSQL's limit for a message from a client that has not signed in.
const MAX_EARLY_BYTES: usize = 10_000;
/// Leaves room for the refusal of a statement that is a little too long to name its own limit.
const MAX_MESSAGE_BYTES: usize = 4 * MAX_TEXT_BYTES;
/// Replies are sent once this much has gathered.
const BUFFER_BYTES: usize = 64 << 10;

pub fn broken(why: impl ToString) -> Error {
    Error::new(state::PROTOCOL_VIOLATION, why)
}

/// The first message, which has no byte for its type. `may_ask_for_tls` unless that is settled.
pub async fn read_first(
    stream: &mut (impl AsyncRead + Unpin),
    may_ask_for_tls: bool,
) -> Result<Message> {
    let mut bytes = BytesMut::new();
    read_body(stream, &mut bytes, MAX_EARLY_BYTES, None).await?;
    let mut context = DecodeContext::default();
    // A request for encryption is all of eight bytes, and every other first message is longer.
    context.awaiting_frontend_ssl = may_ask_for_tls && bytes.len() == 8;
    decode(bytes, &context)
}

/// A later message. With no context, the client has not signed in.
pub async fn read(
    stream: &mut (impl AsyncRead + Unpin),
    cx: Option<&Context>,
) -> Result<(Message, RequestMemory)> {
    let mut bytes = BytesMut::from(&[stream.read_u8().await.map_err(broken)?][..]);
    let limit = if cx.is_some() { MAX_MESSAGE_BYTES } else { MAX_EARLY_BYTES };
    let memory = read_body(stream, &mut bytes, limit, cx).await?;
    let mut context = DecodeContext::default();
    (context.awaiting_frontend_ssl, context.awaiting_frontend_startup) = (false, false);
    Ok((decode(bytes, &context)?, memory))
}

async fn read_body(
    stream: &mut (impl AsyncRead + Unpin),
    bytes: &mut BytesMut,
    limit: usize,
    cx: Option<&Context>,
) -> Result<RequestMemory> {
    let read = async {
        let length = stream.read_u32().await.map_err(broken)?;
        if !(4..=limit).contains(&(length as usize)) {
            refuse!(
                PROTOCOL_VIOLATION,
                "a message of {length} bytes is refused; the most is {limit}"
            );
        }
        let mut memory = RequestMemory::default();
        if let Some(cx) = cx {
            memory.reserve(cx, length as usize).await?;
        }
        bytes.extend(length.to_be_bytes());
        let start = bytes.len();
        bytes.resize(start + length as usize - 4, 0);
        stream.read_exact(&mut bytes[start..]).await.map_err(broken).map(|_| memory)
    };
    timeout(TRANSFER_TIMEOUT, read).await.map_err(|_| broken("a message stopped arriving"))?
}

fn decode(mut bytes: BytesMut, context: &DecodeContext) -> Result<Message> {
    // pgwire panics on a message that is shorter than its fields say.
    let decoded = sonde_cluster::panics::contain(|| Message::decode(&mut bytes, context));
    decoded.unwrap_or(Ok(None)).map_err(broken)?.ok_or_else(|| broken("a message is cut short"))
}

/// Messages enter its buffer whole, so a statement can be cancelled at any point.
pub struct Writer {
    stream: Box<dyn AsyncWrite + Send + Unpin>,
    pub buffer: BytesMut,
}

impl Writer {
    pub fn new(stream: impl AsyncWrite + Send + Unpin + 'static) -> Self {
        Self { stream: Box::new(stream), buffer: BytesMut::new() }
    }

    pub fn send(&mut self, reply: Reply) -> Result<()> {
        reply.encode(&mut self.buffer).map_err(|why| Error::new(state::PROGRAM_LIMIT_EXCEEDED, why))
    }

    /// `severity` is `ERROR`, or `FATAL` if the connection ends.
    pub fn send_error(&mut self, severity: &str, error: &Error) -> Result<()> {
        let mut message = error.message.replace('\0', "");
        crate::grpc::shorten(&mut message, MAX_EARLY_BYTES);
        let fields = vec![
            (b'S', severity.into()),
            (b'V', severity.into()),
            (b'C', error.state.into()),
            (b'M', message),
        ];
        self.send(Reply::ErrorResponse(ErrorResponse::new(fields)))
    }

    pub async fn flush_if_full(&mut self) -> Result<()> {
        if self.buffer.len() < BUFFER_BYTES { Ok(()) } else { self.flush().await }
    }

    pub async fn flush(&mut self) -> Result<()> {
        self.stream.write_all_buf(&mut self.buffer).await.map_err(broken)?;
        self.stream.flush().await.map_err(broken)
    }
}
