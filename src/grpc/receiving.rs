//! Holds back each large message of a call until there is memory for it.
//!
//! Tonic reads a whole message before a handler sees it, so this stands in front, and finds each
//! message's length in the five bytes that gRPC puts before it.

use std::sync::Arc;

use axum::body::{Body, BodyDataStream};
use axum::extract::{Request, State};
use axum::middleware::Next;
use axum::response::Response;
use bytes::Bytes;
use futures::{TryStreamExt, stream};
use parking_lot::Mutex;
use tonic::Status;

use crate::operations::write::MAX_WRITE_BYTES;
use crate::operations::{Context, RequestMemory};

/// A flag for compression, and a big-endian length.
const PREFIX_BYTES: usize = 5;
/// Other nodes' calls are bounded by their senders, and must never wait behind clients.
const CLIENT_CALLS: &str = "/sonde.v1.";

/// The memory of a call's latest message. It is held until the call returns, unless it is taken.
#[derive(Clone, Default)]
pub(super) struct LatestMessage(Arc<Mutex<RequestMemory>>);

impl LatestMessage {
    pub(super) fn of<T>(request: &tonic::Request<T>) -> Self {
        request.extensions().get().cloned().unwrap_or_default()
    }

    pub(super) fn take(&self) -> RequestMemory {
        std::mem::take(&mut self.0.lock())
    }
}

pub(super) async fn reserve(
    State(cx): State<Context>,
    mut request: Request,
    next: Next,
) -> Response {
    if !request.uri().path().starts_with(CLIENT_CALLS) {
        return next.run(request).await;
    }
    let latest = LatestMessage::default();
    request.extensions_mut().insert(latest.clone());
    let request = request.map(|body| {
        let messages = Messages {
            cx,
            latest: latest.clone(),
            body: body.into_data_stream(),
            unread: Bytes::new(),
            left: 0,
        };
        Body::from_stream(stream::try_unfold(messages, |mut messages| async move {
            Ok::<_, Status>(messages.next_piece().await?.map(|piece| (piece, messages)))
        }))
    });
    next.run(request).await
}

struct Messages {
    cx: Context,
    latest: LatestMessage,
    body: BodyDataStream,
    unread: Bytes,
    /// How much of the current message is still to be passed on.
    left: usize,
}

impl Messages {
    /// No piece spans two messages, so the next is not reserved for until the handler wants it.
    async fn next_piece(&mut self) -> Result<Option<Bytes>, Status> {
        if self.left == 0 {
            return self.next_prefix().await;
        }
        let memory = self.latest.0.lock().clone();
        let cx = self.cx.clone();
        let piece = memory.read_piece(&cx, self.take(self.left)).await??;
        self.left -= piece.as_ref().map_or(0, Bytes::len);
        Ok(piece)
    }

    async fn next_prefix(&mut self) -> Result<Option<Bytes>, Status> {
        let mut prefix = Vec::with_capacity(PREFIX_BYTES);
        while prefix.len() < PREFIX_BYTES {
            match self.take(PREFIX_BYTES - prefix.len()).await? {
                Some(piece) => prefix.extend(piece),
                None => return Ok((!prefix.is_empty()).then(|| prefix.into())),
            }
        }
        self.left = u32::from_be_bytes([prefix[1], prefix[2], prefix[3], prefix[4]]) as usize;
        drop(self.latest.take());
        // Tonic refuses a longer one as soon as it sees the prefix.
        if self.left <= MAX_WRITE_BYTES {
            let mut memory = RequestMemory::default();
            memory.reserve(&self.cx, self.left).await?;
            *self.latest.0.lock() = memory;
        }
        Ok(Some(prefix.into()))
    }

    /// At most so many bytes, or `None` at the end of the body.
    async fn take(&mut self, most: usize) -> Result<Option<Bytes>, Status> {
        while self.unread.is_empty() {
            let piece = self.body.try_next().await;
            match piece.map_err(|error| Status::from_error(error.into_inner()))? {
                Some(piece) => self.unread = piece,
                None => return Ok(None),
            }
        }
        Ok(Some(self.unread.split_to(most.min(self.unread.len()))))
    }
}
