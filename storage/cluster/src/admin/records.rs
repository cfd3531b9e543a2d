//! Sources and jobs in the catalog.

use bson::Document;
use sonde_model::Namespace;

use crate::catalog::{Change, Job};
use crate::error::{Error, Result};
use crate::router::Router;

pub async fn add_source(
    router: &Router,
    name: &str,
    collection: &Namespace,
    settings: Document,
) -> Result<()> {
    let (name, collection) = (name.to_owned(), collection.clone());
    router.change(Change::AddSource { name, collection, settings }).await
}

pub async fn remove_source(router: &Router, name: &str) -> Result<()> {
    router.change(Change::RemoveSource { name: name.to_owned() }).await
}

pub async fn set_source_paused(router: &Router, name: &str, is_paused: bool) -> Result<()> {
    router.change(Change::SetSourcePaused { name: name.to_owned(), is_paused }).await
}

/// Durably sets these top-level fields of a source's progress. One that is a document with
/// an int64 `rank` is never replaced by a lower rank, so a late call undoes nothing.
pub async fn record_progress(router: &Router, source: u32, progress: Document) -> Result<()> {
    router.change(Change::RecordProgress { source, progress }).await
}

/// Moves a source past `era`, unless another consumer has done so.
pub async fn end_era(router: &Router, source: u32, era: u32) -> Result<()> {
    router.change(Change::EndEra { source, era }).await
}

/// Also creates `into`, as a plain collection, if it is missing.
pub async fn create_job(
    router: &Router,
    name: &str,
    from: &Namespace,
    into: &Namespace,
    settings: Document,
) -> Result<()> {
    let (name, from, into) = (name.to_owned(), from.clone(), into.clone());
    router.change(Change::CreateJob { name, from, into, settings }).await
}

/// The job under a new epoch, which fences whoever ran it before.
pub async fn claim_job(router: &Router, name: &str) -> Result<Job> {
    router.change(Change::ClaimJob { name: name.to_owned(), runner: router.node_id() }).await?;
    let job = router.catalog().job(name)?.clone();
    match job.runner == router.node_id() {
        true => Ok(job),
        false => Err(Error::Conflict(format!("another node has taken the job {name:?} on"))),
    }
}

/// Durably replaces the progress of the job that is claimed under `epoch`.
pub async fn record_job_progress(router: &Router, epoch: u32, progress: Document) -> Result<()> {
    router.change(Change::RecordJobProgress { epoch, progress }).await
}

pub async fn drop_job(router: &Router, name: &str) -> Result<()> {
    router.change(Change::DropJob { name: name.to_owned() }).await
}
