//! Inserts, updates and deletes, as MongoDB defines them.
//!
//! An edit reads its documents with an ordinary query, works out what each becomes, and asks the
//! shard to *swap* the new for the old. The shard refuses if the document has changed meanwhile,
//! and then the edit reads it again. So each document changes atomically, through whichever node,
//! and the log holds only results: no replica evaluates an update.
//!
//! Readings go the same way, but as *corrections*, which a `worksheet` gathers in columns first.

mod arrays;
mod expired;
mod identity;
mod insert;
mod operator;
mod path;
mod positions;
mod readings;
mod rehearse;
mod rewrite;
mod run;
mod update;
mod worksheet;

use std::sync::Arc;

use bson::{Bson, Document};
use sonde_cluster::{Collection, Router};
use sonde_cluster::{admin, data};
use sonde_model::Namespace;

use crate::error::{Error, ErrorKind, Result, code};
use crate::value::{is_operator, type_name};
pub(crate) use identity::{device, take_identity, take_origin};
pub(crate) use run::Rivalry;

pub(crate) const DUPLICATE_KEY: i32 = 11000;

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
    /// MongoDB's `let`.
    pub variables: Document,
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

/// The collection of that name, if there is one and users may write to it.
async fn editable(router: &Router, name: &Namespace) -> Result<Option<Arc<Collection>>> {
    // A collection that is not cached yet is fetched here, and with it its job.
    router.find(name).await?;
    data::check_not_job_output(router, name).await?;
    Ok(router.catalog().collection(name).cloned())
}

/// The same for adding documents: a plain collection, created if it is missing.
async fn ensure_editable(router: &Router, name: &Namespace) -> Result<Arc<Collection>> {
    let mut found = editable(router, name).await?;
    if found.as_ref().is_some_and(|it| it.spec.is_some()) {
        router.sync().await?;
        found = editable(router, name).await?;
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

/// A document as a plain collection stores it: its `_id`, made up if need be, comes first.
pub(crate) fn with_id_first(mut document: Document) -> Result<Document> {
    let id = document.remove("_id").unwrap_or_else(|| sonde_cluster::clock::object_id().into());
    if matches!(id, Bson::Array(_) | Bson::RegularExpression(_) | Bson::Undefined) {
        let message = format!("an _id cannot be of type {}; wrap it in an object", type_name(&id));
        return Err(Error::invalid(53, message));
    }
    Ok([("_id".to_owned(), id)].into_iter().chain(document).collect())
}

/// A document as it is stored, and its `_id`.
fn storable(document: Document) -> Result<(Document, Bson)> {
    let document = with_id_first(document)?;
    let id = document.get("_id").cloned().unwrap_or(Bson::Null);
    if let Some(fields) = id.as_document() {
        check_names(fields, "an _id")?;
    }
    Ok((document, id))
}

fn check_names(fields: &Document, place: &str) -> Result<()> {
    let Some(name) = fields.keys().find(|name| is_operator(name)) else { return Ok(()) };
    let message = format!("the field {name} of {place} starts with $; rename it");
    Err(Error::invalid(code::DOLLAR_PREFIXED_NAME, message))
}

/// Tools look for these words, so they are MongoDB's.
pub(crate) fn duplicate(name: &Namespace, id: &Bson) -> Error {
    let message = format!(
        "E11000 duplicate key error collection: {name} index: _id_ dup key: {{ _id: {id} }}; use \
         another _id, or update that document"
    );
    Error::new(ErrorKind::AlreadyExists, DUPLICATE_KEY, message)
}
