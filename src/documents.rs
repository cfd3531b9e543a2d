//! Documents at the edge of the process: JSON going out, and untrusted BSON coming in.

use bson::{Bson, Document, RawBsonRef, RawDocument};

/// MongoDB's own limit for a command. The `bson` crate has none, and recurses.
const MAX_DEPTH: usize = 200;

pub fn to_json(document: Document, canonical: bool) -> String {
    let value = Bson::Document(document);
    if canonical { value.into_canonical_extjson() } else { value.into_relaxed_extjson() }
        .to_string()
}

/// Reads BSON documents that lie end to end.
pub fn from_bson(mut bytes: &[u8]) -> Result<Vec<Document>, String> {
    let mut documents = Vec::new();
    while !bytes.is_empty() {
        let len = bytes.first_chunk().map(|&len| u32::from_le_bytes(len) as usize);
        let (first, rest) =
            len.and_then(|len| bytes.split_at_checked(len)).ok_or("a document is cut short")?;
        let raw = RawDocument::from_bytes(first).map_err(|error| error.to_string())?;
        check_depth(raw, MAX_DEPTH)?;
        documents.push(Document::try_from(raw).map_err(|error| error.to_string())?);
        bytes = rest;
    }
    Ok(documents)
}

fn check_depth(document: &RawDocument, levels: usize) -> Result<(), String> {
    let Some(levels) = levels.checked_sub(1) else {
        return Err(format!("it is nested more than {MAX_DEPTH} levels deep"));
    };
    for field in document {
        let inner = match field.map_err(|error| error.to_string())?.1 {
            RawBsonRef::Document(inner) => inner,
            RawBsonRef::Array(inner) => {
                RawDocument::from_bytes(inner.as_bytes()).map_err(|error| error.to_string())?
            }
            RawBsonRef::JavaScriptCodeWithScope(code) => code.scope,
            _ => continue,
        };
        check_depth(inner, levels)?;
    }
    Ok(())
}
