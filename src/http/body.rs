//! Reads a request's body, once there is memory for it.

use axum::body::{Body, BodyDataStream, HttpBody};
use futures::TryStreamExt;

use crate::error::{Kind, Result};
use crate::operations::{Context, RequestMemory, TRANSFER_TIMEOUT};

/// `None` if it is longer than `limit`.
pub(super) async fn read(
    cx: &Context,
    body: Body,
    limit: usize,
) -> Result<Option<(Vec<u8>, RequestMemory)>> {
    let stated = usize::try_from(body.size_hint().lower()).unwrap_or(usize::MAX);
    let mut memory = RequestMemory::default();
    let mut pieces = body.into_data_stream();
    if stated > limit {
        tokio::spawn(tokio::time::timeout(TRANSFER_TIMEOUT, discard(pieces)));
        return Ok(None);
    }
    if let Err(refusal) = memory.reserve(cx, stated).await {
        tokio::time::timeout(TRANSFER_TIMEOUT, discard(pieces)).await.ok();
        return Err(refusal);
    }
    let mut bytes = Vec::with_capacity(stated);
    let cut_short = |why| Kind::Invalid.error(format!("the body is cut short ({why}); resend it"));
    loop {
        let piece = memory.read_piece(cx, pieces.try_next()).await?.map_err(cut_short)?;
        let Some(piece) = piece else { return Ok(Some((bytes, memory))) };
        if bytes.len() + piece.len() > limit {
            tokio::spawn(tokio::time::timeout(TRANSFER_TIMEOUT, discard(pieces)));
            return Ok(None);
        }
        memory.reserve(cx, bytes.len() + piece.len()).await?;
        bytes.extend_from_slice(&piece);
    }
}

/// Without this, a client that is still sending would see a broken connection, and not the refusal.
async fn discard(pieces: BodyDataStream) {
    pieces.try_for_each(async |_| Ok(())).await.ok();
}
