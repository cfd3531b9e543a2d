//! `insert`.

use bson::{Document, doc};
use bytes::Bytes;

use super::MAX_WRITES;
use super::command::{Command, Fields, number, unsupported};
use super::errors::{self, error};
use super::results::encode;
use crate::operations::{Operations, Result};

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
    Ok(errors::with_write_errors(doc! { "n": number(inserted.stored) }, &inserted.failures))
}
