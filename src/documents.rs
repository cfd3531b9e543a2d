//! Documents at the edge of the process: JSON going out, and untrusted BSON coming in.

use bson::{Bson, Document};
use serde_json::{Value, json};
use sonde_ingest::BsonParser;

use crate::error::{self, Kind};

/// Reads an option that is a JSON object. Empty text is an empty object.
pub fn json_object(what: &str, text: &str, example: &str) -> error::Result<Document> {
    sonde_query::Request::check_text(text)?;
    let why = match sonde_ingest::parse_json(if text.is_empty() { "{}" } else { text }) {
        Ok(Bson::Document(object)) => return Ok(object),
        Ok(_) => String::new(),
        Err(error) => format!(": {error}"),
    };
    Err(Kind::Invalid.error(format!("{what} is not a JSON object{why}; write it like {example}")))
}

pub fn to_json(document: Document, canonical: bool) -> String {
    let value = Bson::Document(document);
    if canonical { value.into_canonical_extjson() } else { value.into_relaxed_extjson() }
        .to_string()
}

/// Relaxed Extended JSON, but for the values that it would bring back as others.
pub fn to_exact_json(value: Bson) -> String {
    exact(value).to_string()
}

fn exact(value: Bson) -> Value {
    match value {
        Bson::Document(fields) => fields.into_iter().map(|(name, it)| (name, exact(it))).collect(),
        Bson::Array(items) => items.into_iter().map(exact).collect(),
        Bson::Int64(small) if i32::try_from(small).is_ok() => {
            json!({ "$numberLong": small.to_string() })
        }
        code @ Bson::JavaScriptCodeWithScope(_) => code.into_canonical_extjson(),
        other => other.into_relaxed_extjson(),
    }
}

/// Reads BSON documents that lie end to end.
pub fn from_bson(mut bytes: &[u8]) -> Result<Vec<Document>, String> {
    let mut parser = BsonParser::default();
    let mut documents = Vec::new();
    while !bytes.is_empty() {
        let len = bytes.first_chunk().map(|&len| u32::from_le_bytes(len) as usize);
        let (first, rest) =
            len.and_then(|len| bytes.split_at_checked(len)).ok_or("a document is cut short")?;
        documents.push(parser.parse(first).map_err(|error| error.to_string())?);
        bytes = rest;
    }
    Ok(documents)
}

/// The lengths of BSON documents that lie end to end, up to the first that is cut short.
pub fn lengths(mut bytes: &[u8]) -> impl Iterator<Item = usize> {
    std::iter::from_fn(move || {
        let length = u32::from_le_bytes(*bytes.first_chunk()?) as usize;
        bytes = bytes.get(length..).filter(|_| length > 0)?;
        Some(length)
    })
}

/// Rows as they would be stored.
pub fn from_rows(rows: sonde_ingest::Rows) -> Box<dyn Iterator<Item = Document>> {
    match rows {
        sonde_ingest::Rows::Readings(batch) => {
            Box::new((0..batch.len()).map(move |row| batch.document(row)))
        }
        sonde_ingest::Rows::Documents(documents) => Box::new(documents.into_iter()),
    }
}
