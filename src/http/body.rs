//! Reads a request's body, once there is memory for it.

use axum::body::{Body, HttpBody};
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
    if stated > limit {
        return Ok(None);
    }
    let mut memory = RequestMemory::default();
    let mut pieces = body.into_data_stream();
    if let Err(refusal) = memory.reserve(cx, stated).await {
        // A client that is still sending would see a broken connection, and not the reason.
        let discard = pieces.try_for_each(async |_| Ok(()));
        tokio::time::timeout(TRANSFER_TIMEOUT, discard).await.ok();
        return Err(refusal);
    }
    let mut bytes = Vec::with_capacity(stated);
    let cut_short = |why| Kind::Invalid.error(format!("the body is cut short ({why}); resend it"));
    loop {
        let piece = memory.read_piece(cx, pieces.try_next()).await?.map_err(cut_short)?;
        let Some(piece) = piece else { return Ok(Some((bytes, memory))) };
        if bytes.len() + piece.len() > limit {
            return Ok(None);
        }
        memory.reserve(cx, bytes.len() + piece.len()).await?;
        bytes.extend_from_slice(&piece);
    }
}
