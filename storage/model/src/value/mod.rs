//! Single BSON values: parsing them safely, encoding them, and ordering them as MongoDB does.
//!
//! [`order`] compares values, and [`key`] encodes them as bytes that compare the same way:
//!
//! ```text
//! null  <  NaN  <  512 = 512.0  <  "a"  <  {a: 1}  <  [1]  <  true  <  a date
//! ```

pub mod key;
mod number;
pub mod order;
pub mod raw;

use bson::raw::CStr;
use bson::{Bson, Document, RawArrayBuf, RawBson, RawBsonRef, RawDocument, RawDocumentBuf};
pub use number::Decimal;

/// MongoDB's limit for stored documents. It also keeps recursion within a thread's stack.
pub const MAX_DEPTH: usize = 100;

/// About the memory that each part of a parsed document takes, without any text.
pub mod parsed_bytes {
    pub const VALUE: usize = size_of::<bson::Bson>();
    /// A field's name, hash and index, and its share of the map's spare room.
    pub const FIELD: usize = 96;
    /// The least that a document with any fields allocates.
    pub const DOCUMENT: usize = 256;
}

#[derive(Debug, thiserror::Error)]
pub enum InvalidBson {
    #[error("the document nests more than {MAX_DEPTH} levels deep; flatten it")]
    TooDeep,
    #[error("invalid BSON: {0}")]
    Malformed(#[from] bson::error::Error),
}

impl InvalidBson {
    /// Whether a string or a name is not UTF-8.
    pub fn is_bad_text(&self) -> bool {
        matches!(self, Self::Malformed(why) if matches!(why.kind, bson::error::ErrorKind::Utf8Encoding { .. }))
    }
}

/// Parses untrusted BSON. The bson crate alone would recurse without a limit.
pub fn parse_document(bytes: &[u8]) -> Result<Document, InvalidBson> {
    check(bytes)?;
    Ok(RawDocument::from_bytes(bytes)?.try_into()?)
}

/// Whether [`parse_document`] would accept the bytes.
pub fn check(bytes: &[u8]) -> Result<(), InvalidBson> {
    match raw::Elements::of(bytes).and_then(|elements| elements.check(MAX_DEPTH)) {
        Some(()) => Ok(()),
        None => parsed_size(bytes).map(drop),
    }
}

/// About the memory that [`parse_document`] would take for the bytes, without their text.
pub fn parsed_size(bytes: &[u8]) -> Result<usize, InvalidBson> {
    measure(RawDocument::from_bytes(bytes)?, parsed_bytes::FIELD, MAX_DEPTH)
}

/// `overhead` is of each element, beside its value.
fn measure(elements: &RawDocument, overhead: usize, levels: usize) -> Result<usize, InvalidBson> {
    let below = levels.checked_sub(1).ok_or(InvalidBson::TooDeep)?;
    let nested = |inner| {
        Ok::<_, InvalidBson>(parsed_bytes::DOCUMENT + measure(inner, parsed_bytes::FIELD, below)?)
    };
    let mut size = 0;
    for element in elements {
        size += overhead + parsed_bytes::VALUE;
        size += match element?.1 {
            RawBsonRef::Document(inner) => nested(inner)?,
            RawBsonRef::Array(items) => {
                measure(RawDocument::from_bytes(items.as_bytes())?, 0, below)?
            }
            RawBsonRef::JavaScriptCodeWithScope(code) => nested(code.scope)?,
            _ => 0,
        };
    }
    Ok(size)
}

/// A document as BSON. The bson crate's own conversion first clones each field's whole value.
pub fn encode(document: &Document) -> Result<RawDocumentBuf, InvalidBson> {
    encode_fields(document.iter().map(|(name, value)| (name.as_str(), value)))
}

fn encode_fields<'d>(
    fields: impl IntoIterator<Item = (&'d str, &'d Bson)>,
) -> Result<RawDocumentBuf, InvalidBson> {
    let mut encoded = RawDocumentBuf::new();
    for (name, value) in fields {
        encoded.append(<&CStr>::try_from(name)?, encode_value(value)?);
    }
    Ok(encoded)
}

fn encode_value(value: &Bson) -> Result<RawBson, InvalidBson> {
    Ok(match value {
        Bson::Document(fields) => encode(fields)?.into(),
        Bson::Array(items) => {
            items.iter().map(encode_value).collect::<Result<RawArrayBuf, _>>()?.into()
        }
        scalar => scalar.clone().try_into()?,
    })
}

/// A value as a BSON document of one field with an empty name.
pub fn to_bytes(value: &Bson) -> Result<Vec<u8>, InvalidBson> {
    Ok(encode_fields([("", value)])?.into_bytes())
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
