//! `$merge` and `$out`: a last stage that stores a pipeline's results in place of returning them.
//!
//! `merge` changes its target a row at a time, through [`crate::write`]. `$out` and jobs replace a
//! whole range of `_id`s instead. They stage the rows on the shard, in any number of log entries,
//! where no reader sees them, and one more entry publishes them:
//!
//! ```text
//! extend(rows 0..9000)  extend(rows 9000..12000)  publish(all _ids)   readers see all, or none
//! ```

mod merge;
mod parse;
mod target;

use bson::Document;
use sonde_cluster::{Collection, Error as Cluster, Staging, admin, data};
use sonde_model::{KeyRange, Namespace};

use crate::error::{Error, Result};
use crate::run::Cursor;
use crate::write::{DUPLICATE_KEY, with_id_first};
use merge::Merge;

pub enum Output {
    Merge(Merge),
    /// `$out`.
    Replace(Namespace),
}

impl Output {
    /// Reads `results` to their end, and returns once all of them are durable.
    pub async fn write(self, results: &mut Cursor) -> Result<()> {
        let (Self::Merge(Merge { into: name, .. }) | Self::Replace(name)) = &self;
        let router = &results.context().router;
        router.latest_or_cached_catalog().await;
        data::check_not_job_output(router, name).await?;
        match self {
            Self::Merge(merge) => merge.write(results).await,
            Self::Replace(name) => replace(&name, results).await,
        }
    }
}

async fn replace(name: &Namespace, results: &mut Cursor) -> Result<()> {
    let router = results.context().router.clone();
    // A pipeline that fails at once leaves no collection behind.
    let first = results.next_batch().await?;
    let collection = admin::ensure_collection(&router, name, None).await?;
    if collection.spec.is_some() {
        bail!(28769, "$out cannot replace {name}, which holds readings; use $merge");
    }
    let replacement = Replacement { collection: &collection, ids: KeyRange::all(), epoch: None };
    replacement.write(first, results, |document, _| with_id_first(document)).await
}

/// A range of a plain collection, which a query's results are to replace in one step.
pub struct Replacement<'a> {
    pub collection: &'a Collection,
    pub ids: KeyRange,
    /// A job's, which fences its earlier runners.
    pub epoch: Option<u32>,
}

impl Replacement<'_> {
    /// `batch` is the first of `results`, and `stored` makes a document of the row at a position.
    /// Staged rows stay behind when their collection migrates, so then the query runs again.
    pub async fn write(
        self,
        mut batch: Option<Vec<Document>>,
        results: &mut Cursor,
        mut stored: impl FnMut(Document, i64) -> Result<Document>,
    ) -> Result<()> {
        loop {
            let mut staging = Staging::new(&results.context().router, self.collection)?;
            let mut positions = 0..;
            while let Some(rows) = batch {
                let documents =
                    rows.into_iter().zip(&mut positions).map(|(row, at)| stored(row, at));
                let documents = documents.collect::<Result<_>>()?;
                staging.extend(documents).await.map_err(|error| match error {
                    Cluster::AlreadyExists(message) => Error::invalid(DUPLICATE_KEY, message),
                    other => other.into(),
                })?;
                batch = results.next_batch().await?;
            }
            if self.epoch.is_some() {
                fail::fail_point!("job-before-publish");
            }
            match staging.publish(self.ids.clone(), self.epoch).await {
                Err(Cluster::Stale(_)) => batch = results.rewind().await?,
                outcome => return Ok(outcome?),
            }
        }
    }
}
