//! Reads a request's body, once there is memory for it.

use axum::body::{Body, HttpBody};
use futures::TryStreamExt;

use crate::operations::{Kind, Operations, Received, Result, TRANSFER_TIMEOUT};

/// `None` if it is longer than `limit`.
pub(super) async fn read(
    operations: &Operations,
    body: Body,
    limit: usize,
) -> Result<Option<(Vec<u8>, Received)>> {
    let stated = usize::try_from(body.size_hint().lower()).unwrap_or(usize::MAX);
    if stated > limit {
        return Ok(None);
    }
    let mut received = Received::default();
    let mut pieces = body.into_data_stream();
    if let Err(refusal) = received.cover(operations, stated).await {
        // A client that is still sending would see a broken connection, and not the reason.
        let discard = pieces.try_for_each(async |_| Ok(()));
        tokio::time::timeout(TRANSFER_TIMEOUT, discard).await.ok();
        return Err(refusal);
    }
    let mut bytes = Vec::with_capacity(stated);
    let cut_short = |why| Kind::Invalid.error(format!("the body is cut short ({why}); resend it"));
    loop {
        let piece = received.piece(operations, pieces.try_next()).await?.map_err(cut_short)?;
        let Some(piece) = piece else { return Ok(Some((bytes, received))) };
        if bytes.len() + piece.len() > limit {
            return Ok(None);
        }
        received.cover(operations, bytes.len() + piece.len()).await?;
        bytes.extend_from_slice(&piece);
    }
}
