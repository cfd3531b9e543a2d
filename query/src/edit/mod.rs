//! Inserts, updates and deletes, as MongoDB defines them.
//!
//! An [`Edit`] is parsed into a `statement`, which turns a matching row into its next version:
//! `update` has the three forms of that, and `operator`, `arrays`, `path` and `positions` their
//! parts. `run` finds the matches and hands the changes to [`crate::write`], and `bulk` lets many
//! statements share a commit. `expired` deals with hours of which only summaries remain.
//!
//! So `{q: {room: "B2"}, u: {$inc: {n: 1}}}` runs the query `[{$match: {room: "B2"}}, {$limit: 1}]`,
//! finds `{_id: 7, room: "B2", n: 1}`, and asks the shard to replace exactly that with
//! `{_id: 7, room: "B2", n: 2}`.

mod arrays;
mod bulk;
mod expired;
mod insert;
mod operator;
mod path;
mod positions;
mod run;
mod statement;
mod update;

use std::sync::Arc;

use bson::{Bson, Document};
use sonde_cluster::{Collection, Router, admin, data};
use sonde_model::Namespace;

use crate::error::{Error, ErrorKind, Result, code};
use crate::value::is_operator;
use crate::write::{id_of, with_id_first};

/// One statement of `update` or `delete`, or a `findAndModify`. The default deletes one document.
#[derive(Clone, Debug, Default)]
pub struct Edit {
    pub filter: Document,
    /// Operators, a replacement or a pipeline. `None` deletes.
    pub update: Option<Bson>,
    /// What each `$[name]` in the update selects.
    pub array_filters: Vec<Document>,
    /// Inserts a document if none matches.
    pub upsert: bool,
    /// Edits every match, and not only the first.
    pub multi: bool,
    /// Which match is first. By default, the one with the least `_id`, or the earliest reading.
    pub sort: Document,
    /// MongoDB's `let`, which all the statements of a command share.
    pub variables: Arc<Document>,
    /// Which version of the one document to return.
    pub returns: Option<Version>,
    /// A projection of what is returned.
    pub fields: Document,
    /// Counts what it would do, and changes nothing. It does not upsert.
    pub is_dry_run: bool,
}

#[derive(Clone, Copy, Debug, PartialEq, Eq)]
pub enum Version {
    Before,
    After,
}

#[derive(Clone, Debug, Default)]
pub struct Edited {
    pub matched: u64,
    /// Those of the matches that were changed or deleted.
    pub modified: u64,
    /// The `_id` of the document that was inserted.
    pub upserted: Option<Bson>,
    /// What [`Edit::returns`] asked for, if it exists.
    pub document: Option<Document>,
}

impl Edited {
    fn add_modified(&mut self, count: u64) {
        self.matched += count;
        self.modified += count;
    }
}

/// The collection of that name, if it exists. Fails if only a job may write to it.
async fn find_writable(router: &Router, name: &Namespace) -> Result<Option<Arc<Collection>>> {
    // A collection that is not cached yet is fetched here, and with it its job.
    router.find(name).await?;
    data::check_not_job_output(router, name).await?;
    Ok(router.catalog().collection(name).cloned())
}

/// The plain collection of that name, which is created if it is missing.
async fn ensure_plain(router: &Router, name: &Namespace) -> Result<Arc<Collection>> {
    let mut found = find_writable(router, name).await?;
    if found.as_ref().is_some_and(|it| it.spec.is_some()) {
        router.latest_catalog().await?;
        found = find_writable(router, name).await?;
    }
    match found {
        Some(collection) if collection.spec.is_some() => Err(illegal(format!(
            "{name} holds readings, which an upsert does not add; insert the reading"
        ))),
        Some(collection) => Ok(collection),
        None => Ok(admin::ensure_collection(router, name, None).await?),
    }
}

fn illegal(message: String) -> Error {
    Error::new(ErrorKind::Conflict, code::ILLEGAL_OPERATION, message)
}

/// A document as it is stored, with a valid `_id` first.
fn storable(document: Document) -> Result<Document> {
    let document = with_id_first(document)?;
    if let Some(fields) = id_of(&document).as_document() {
        check_names(fields, "an _id")?;
    }
    Ok(document)
}

fn check_names(fields: &Document, place: &str) -> Result<()> {
    let Some(name) = fields.keys().find(|name| is_operator(name)) else { return Ok(()) };
    bail!(code::DOLLAR_PREFIXED_NAME, "the field {name} of {place} starts with $; rename it")
}
