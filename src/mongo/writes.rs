//! Runs a command that writes, and then waits for its write concern.
//!
//! As in MongoDB, a write that lacks its copies has not failed: the reply has its results, and a
//! `writeConcernError` beside them. A caller that took it for a failure would repeat an `$inc`.

use bson::{Document, doc};
use bytes::Bytes;

use super::command::{Command, Fields, number, unsupported};
use super::{MAX_WRITES, edits, errors};
use crate::documents::lengths;
use crate::error::{Code, Kind, Result, refuse};
use crate::operations::{Context, insert};

pub async fn run(cx: &Context, command: Command<'_>, documents: Option<Bytes>) -> Result<Document> {
    let cx = &command.writer(cx)?;
    let (outcome, nothing_confirmed) = match command.fields.name {
        "insert" => (insert(cx, command, documents).await, doc! { "n": 0 }),
        "update" => (edits::update(cx, command).await, doc! { "n": 0, "nModified": 0 }),
        "delete" => (edits::delete(cx, command).await, doc! { "n": 0 }),
        _ => (
            edits::find_and_modify(cx, command).await,
            doc! { "lastErrorObject": { "n": 0 }, "value": null },
        ),
    };
    Ok(match outcome {
        Ok(reply) => match cx.await_copies().await {
            Ok(()) => reply,
            Err(why) => errors::with_concern_error(reply, Some(&why)),
        },
        Err(why) if why.kind == Kind::OutcomeUnknown => {
            errors::with_concern_error(nothing_confirmed, Some(&why))
        }
        Err(why) => return Err(why),
    })
}

async fn insert(cx: &Context, command: Command<'_>, documents: Option<Bytes>) -> Result<Document> {
    command.allow(&[
        "documents",
        "ordered",
        "bypassDocumentValidation",
        "bypassEmptyTsReplacement",
    ])?;
    if command.subject()?.starts_with("system.buckets.") {
        let remedy = "copy the time-series collection itself, with mongoexport and mongoimport";
        return Err(unsupported("writing MongoDB's internal buckets", remedy));
    }
    if documents.is_none() {
        // The field is missing, or no array of objects. This says which.
        command.fields.required("documents", Fields::documents)?;
    }
    let documents = documents.unwrap_or_default();
    if !(1..=MAX_WRITES).contains(&lengths(&documents).count()) {
        refuse!(Code::InvalidLength, "an insert takes 1 to {MAX_WRITES} documents");
    }
    let ordered = command.fields.flag("ordered")?.unwrap_or(true);
    let inserted = insert::run(cx, &command.collection()?, documents, ordered).await?;
    Ok(errors::with_write_errors(doc! { "n": number(inserted.stored) }, &inserted.failures))
}
