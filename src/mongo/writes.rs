//! Runs a command that writes, and then waits for its write concern.
//!
//! As in MongoDB, a write that lacks its copies has not failed: the reply has its results, and a
//! `writeConcernError` beside them. A caller that took it for a failure would repeat an `$inc`.

use bson::{Document, doc};
use bytes::Bytes;

use super::command::Command;
use super::{edits, errors, insert};
use crate::operations::{Kind, Operations, Result};

pub async fn run(
    operations: &Operations,
    command: Command<'_>,
    documents: Option<Bytes>,
) -> Result<Document> {
    let operations = &command.writer(operations)?;
    let (outcome, nothing_confirmed) = match command.fields.name {
        "insert" => (insert::insert(operations, command, documents).await, doc! { "n": 0 }),
        "update" => (edits::update(operations, command).await, doc! { "n": 0, "nModified": 0 }),
        "delete" => (edits::delete(operations, command).await, doc! { "n": 0 }),
        _ => (
            edits::find_and_modify(operations, command).await,
            doc! { "lastErrorObject": { "n": 0 }, "value": null },
        ),
    };
    Ok(match outcome {
        Ok(reply) => match operations.await_copies().await {
            Ok(()) => reply,
            Err(why) => errors::with_concern_error(reply, Some(&why)),
        },
        Err(why) if why.kind == Kind::OutcomeUnknown => {
            errors::with_concern_error(nothing_confirmed, Some(&why))
        }
        Err(why) => return Err(why),
    })
}
