//! `$merge` and `$out`: a last stage that stores a pipeline's results in place of returning them.

mod merge;
mod parse;
mod target;

use bson::{Bson, Document};
use sonde_cluster::Draft;
use sonde_model::{KeyRange, Namespace};

use crate::error::{Error, Result};
use crate::run::Cursor;
use crate::{Queries, value};
use merge::Merge;

pub const DUPLICATE_KEY: i32 = 11000;

pub enum Output {
    Merge(Merge),
    /// `$out`.
    Replace(Namespace),
}

impl Output {
    /// Reads `results` to their end, and returns once all of them are durable.
    pub async fn write(self, results: &mut Cursor, queries: &Queries) -> Result<()> {
        match self {
            Self::Merge(merge) => merge.write(results, queries).await,
            Self::Replace(name) => replace(&name, results).await,
        }
    }
}

async fn replace(name: &Namespace, results: &mut Cursor) -> Result<()> {
    let router = results.context().router.clone();
    if let Some(job) = router.refresh().await.job_into(name) {
        let message =
            format!("{name} is the output of the job {:?}; name another in $out", job.name);
        return Err(Error::invalid(20, message));
    }
    // A pipeline that fails at once leaves no collection behind.
    let mut batch = results.next_batch().await?;
    let collection = router.ensure_collection(name, None).await?;
    if collection.spec.is_some() {
        let message = format!("$out cannot replace {name}, which holds readings; use $merge");
        return Err(Error::invalid(28769, message));
    }
    let mut draft = router.draft(&collection)?;
    while let Some(documents) = batch {
        extend(&mut draft, documents.into_iter().map(with_id_first).collect::<Result<_>>()?)
            .await?;
        batch = results.next_batch().await?;
    }
    Ok(draft.publish(KeyRange::all(), None).await?)
}

pub async fn extend(draft: &mut Draft, documents: Vec<Document>) -> Result<()> {
    draft.extend(documents).await.map_err(|error| match error {
        sonde_cluster::Error::AlreadyExists(message) => Error::invalid(DUPLICATE_KEY, message),
        other => other.into(),
    })
}

/// A document as a plain collection stores it: its `_id`, made up if need be, comes first.
fn with_id_first(mut document: Document) -> Result<Document> {
    let id = document.remove("_id").unwrap_or_else(|| bson::oid::ObjectId::new().into());
    if matches!(id, Bson::Array(_) | Bson::RegularExpression(_) | Bson::Undefined) {
        let message =
            format!("an _id cannot be of type {}; wrap it in an object", value::type_name(&id));
        return Err(Error::invalid(53, message));
    }
    Ok([("_id".to_owned(), id)].into_iter().chain(document).collect())
}
