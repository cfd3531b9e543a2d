//! Single BSON values as bytes, and the bound on how deeply they nest.

use bson::{Bson, Document, RawBsonRef, RawDocument};

/// MongoDB's limit for stored documents. It also keeps recursion within a thread's stack.
pub const MAX_DEPTH: usize = 100;

#[derive(Debug, thiserror::Error)]
pub enum InvalidBson {
    #[error("the document nests more than {MAX_DEPTH} levels deep; flatten it")]
    TooDeep,
    #[error("invalid BSON: {0}")]
    Malformed(#[from] bson::error::Error),
}

/// Parses untrusted BSON. The bson crate alone would recurse without a limit.
pub fn parse_document(bytes: &[u8]) -> Result<Document, InvalidBson> {
    check(bytes)?;
    Ok(RawDocument::from_bytes(bytes)?.try_into()?)
}

/// Whether [`parse_document`] would accept the bytes.
pub fn check(bytes: &[u8]) -> Result<(), InvalidBson> {
    check_depth(RawDocument::from_bytes(bytes)?, MAX_DEPTH)
}

fn check_depth(document: &RawDocument, levels: usize) -> Result<(), InvalidBson> {
    let below = levels.checked_sub(1).ok_or(InvalidBson::TooDeep)?;
    for element in document {
        match element?.1 {
            RawBsonRef::Document(inner) => check_depth(inner, below)?,
            RawBsonRef::Array(items) => {
                check_depth(RawDocument::from_bytes(items.as_bytes())?, below)?;
            }
            RawBsonRef::JavaScriptCodeWithScope(code) => check_depth(code.scope, below)?,
            _ => {}
        }
    }
    Ok(())
}

/// A value as a BSON document of one field with an empty name.
pub fn to_bytes(value: &Bson) -> Result<Vec<u8>, InvalidBson> {
    Ok(Document::from_iter([(String::new(), value.clone())]).to_vec()?)
}

/// The inverse of [`to_bytes`].
pub fn from_bytes(bytes: &[u8]) -> Option<Bson> {
    parse_document(bytes).ok()?.remove("")
}

/// The value at a dotted path through documents.
pub fn at<'d>(document: &'d Document, dotted: &str) -> Option<&'d Bson> {
    let mut names = dotted.split('.');
    let root = document.get(names.next()?);
    names.fold(root, |value, name| value?.as_document()?.get(name))
}

/// The same as [`at`], to change it.
pub fn at_mut<'d>(document: &'d mut Document, dotted: &str) -> Option<&'d mut Bson> {
    let mut names = dotted.split('.');
    let root = document.get_mut(names.next()?);
    names.fold(root, |value, name| value?.as_document_mut()?.get_mut(name))
}

/// Whether every document within a value has its keys in ascending order.
pub fn has_sorted_keys(value: &Bson) -> bool {
    match value {
        Bson::Document(fields) => fields.keys().is_sorted() && fields.values().all(has_sorted_keys),
        Bson::Array(items) => items.iter().all(has_sorted_keys),
        _ => true,
    }
}

/// Sorts the keys of every document within a value.
pub fn sort_keys(value: &mut Bson) {
    match value {
        Bson::Document(document) => {
            let mut fields = Vec::from_iter(std::mem::take(document));
            fields.sort_unstable_by(|a, b| a.0.cmp(&b.0));
            fields.iter_mut().for_each(|field| sort_keys(&mut field.1));
            *document = fields.into_iter().collect();
        }
        Bson::Array(items) => items.iter_mut().for_each(sort_keys),
        _ => {}
    }
}
