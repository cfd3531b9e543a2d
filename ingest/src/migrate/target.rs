//! The Sonde side of a migration.

use bson::{Document, doc};
use bytes::Bytes;
use sonde_model::{Expiry, Namespace};

use super::error::{Error, Result, retry};
use super::source::number;

/// A write of documents is about this large, and has no more than a reply can name as refused.
const REQUEST_BYTES: usize = 4 << 20;
const REQUEST_DOCUMENTS: usize = 10_000;

// A migration's workers share one task, so these futures need not be `Send`.
#[allow(async_fn_in_trait)]
pub trait Target {
    /// The collection that is migrated into.
    fn name(&self) -> &Namespace;
    fn id(&self) -> u32;
    /// That collection's watermarks, as they are now.
    async fn expiry(&self) -> Result<Expiry>;
    /// Makes an encoded batch durable in that collection.
    async fn write_batch(&self, batch: Bytes) -> Result<()>;
    /// Stores documents by `_id` in a plain collection, which is created if missing. It returns the
    /// place of each that was refused, and the reason.
    async fn write_documents(&self, name: &str, documents: Bytes) -> Result<Vec<(u32, String)>>;
    /// A missing collection gives nothing.
    async fn aggregate(&self, name: &str, pipeline: &[Document]) -> Result<Vec<Document>>;
}

/// Writes any number of documents, and returns those refused as `write_documents` does.
pub(super) async fn write_all(
    target: &impl Target,
    name: &str,
    documents: &[impl AsRef<[u8]>],
) -> Result<Vec<(usize, String)>> {
    let mut refused = Vec::new();
    let mut request = Vec::new();
    let mut first = 0;
    for (at, document) in documents.iter().enumerate() {
        request.extend_from_slice(document.as_ref());
        let next = at + 1;
        if request.len() >= REQUEST_BYTES
            || next - first == REQUEST_DOCUMENTS
            || next == documents.len()
        {
            let written = target.write_documents(name, std::mem::take(&mut request).into()).await?;
            refused.extend(written.into_iter().map(|(at, why)| (first + at as usize, why)));
            first = next;
        }
    }
    Ok(refused)
}

/// Writes the migration's own documents, none of which may be lost.
pub(super) async fn store(target: &impl Target, name: &str, documents: &[Document]) -> Result<()> {
    let documents: Vec<_> = documents.iter().map(|it| Ok(it.to_vec()?)).collect::<Result<_>>()?;
    match retry(async || write_all(target, name, &documents).await).await?.pop() {
        Some((_, why)) => Err(Error::Permanent(format!("cannot write to {name}: {why}"))),
        None => Ok(()),
    }
}

pub(super) async fn count(target: &impl Target) -> Result<u64> {
    let count = [doc! { "$count": "n" }];
    let rows = retry(async || target.aggregate(target.name().as_str(), &count).await).await?;
    Ok(rows.first().and_then(|row| number(row.get("n"))).unwrap_or(0))
}
