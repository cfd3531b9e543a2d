//! `insert`.

use bson::{Document, doc};
use bytes::Bytes;

use super::MAX_WRITES;
use super::command::{Command, Fields, number, unsupported};
use super::errors::{self, error};
use super::results::encode;
use crate::operations::{Error, Operations, Result};

/// Later failures have only their codes, so that any number of them fits a reply.
const EXPLAINED_FAILURES: usize = 1_000;

pub async fn insert(
    operations: &Operations,
    command: Command<'_>,
    sequence: Option<Bytes>,
) -> Result<Document> {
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
    let documents = match sequence {
        Some(sequence) => sequence,
        None => {
            let mut bytes = Vec::new();
            for document in command.fields.required("documents", Fields::documents)? {
                bytes.extend(encode(document)?.as_bytes());
            }
            bytes.into()
        }
    };
    if !(1..=MAX_WRITES).contains(&crate::documents::lengths(&documents).count()) {
        let message = format!("an insert takes 1 to {MAX_WRITES} documents");
        return Err(error(errors::INVALID_LENGTH, message));
    }
    let ordered = command.fields.flag("ordered")?.unwrap_or(true);
    let inserted = operations.insert(&command.collection()?, documents, ordered).await?;

    let mut reply = doc! { "n": number(inserted.stored) };
    let describe = |(nth, (index, why)): (usize, &(usize, Error))| {
        let message = if nth < EXPLAINED_FAILURES { errors::brief(why) } else { String::new() };
        doc! { "index": number(*index), "code": why.code, "errmsg": message }
    };
    if !inserted.failures.is_empty() {
        let failures = inserted.failures.iter().enumerate().map(describe);
        reply.insert("writeErrors", Vec::from_iter(failures));
    }
    Ok(reply)
}
