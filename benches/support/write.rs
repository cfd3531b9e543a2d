//! One `Write` over gRPC.

use anyhow::{Result, ensure};
use sonde::client::{Answer, Client};
use sonde::v1::WriteRequest;
use sonde::v1::write_request::Documents;

use crate::COLLECTION;

/// Returns how many readings were stored, and fails if any was refused.
pub async fn json_lines(client: &Client, lines: String) -> Result<u64> {
    let documents = Some(Documents::DocumentsJson(lines));
    let request = WriteRequest { collection: COLLECTION.into(), documents, ..Default::default() };
    let written = client.ingest().write(request).await.answer()?;
    ensure!(written.rejected == 0, "a write was refused: {:?}", written.rejections.first());
    Ok(written.stored.into())
}
