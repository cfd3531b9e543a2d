//! Rewrites a raw BSON document as the readings in it: drops its `_id`, and unwinds an array.

use bson::error::Result;
use bson::{RawArray, RawBsonRef, RawDocument};
use sonde_model::ReadingsSpec;
use sonde_model::value::InvalidBson;

use super::error::DecodeError;

#[derive(Clone, Debug)]
pub(crate) struct Reshape {
    pub keeps_id: bool,
    /// Whether an item that has no `_id` gets that of its document.
    pub shares_id: bool,
    /// The dotted path of an array of readings.
    pub unwind: Option<String>,
}

/// A reading, or the bytes of what cannot be one and why.
pub(crate) type Item<'a> = std::result::Result<&'a [u8], (&'a [u8], DecodeError)>;

impl Reshape {
    /// Gives `each` the document's readings in order. `scratch` is only reused memory.
    pub(crate) fn apply(
        &self,
        document: &RawDocument,
        scratch: &mut Vec<u8>,
        mut each: impl FnMut(Item<'_>),
    ) {
        let outcome = match &self.unwind {
            None => self.write(document, None, scratch).map(|()| each(Ok(&scratch[..]))),
            Some(path) => self.unwind(document, path, scratch, &mut each),
        };
        if let Err(error) = outcome {
            each(Err((document.as_bytes(), InvalidBson::from(error).into())));
        }
    }

    fn unwind(
        &self,
        bucket: &RawDocument,
        path: &str,
        scratch: &mut Vec<u8>,
        each: &mut impl FnMut(Item<'_>),
    ) -> Result<()> {
        let Some(items) = array_at(bucket, path)? else {
            each(Err((bucket.as_bytes(), DecodeError::NoArray(path.into()))));
            return Ok(());
        };
        for element in elements(RawDocument::from_bytes(items.as_bytes())?) {
            let (_, bytes, element) = element?;
            match element.value()?.as_document() {
                Some(item) => {
                    self.write(bucket, Some(item), scratch)?;
                    each(Ok(&scratch[..]));
                }
                None => {
                    let mut alone = Vec::new();
                    framed(&mut alone, |out| {
                        out.extend(bytes);
                        Ok(())
                    })?;
                    each(Err((&alone[..], DecodeError::ItemNotDocument(path.into()))));
                }
            }
        }
        Ok(())
    }

    /// The document's fields, then the item's, which win over the same names.
    fn write(
        &self,
        document: &RawDocument,
        item: Option<&RawDocument>,
        out: &mut Vec<u8>,
    ) -> Result<()> {
        let is_dropped = |name: &str| name == "_id" && !self.keeps_id;
        let is_hidden = |name: &str| {
            item.is_some_and(|item| {
                (name == "_id" && !self.shares_id) || matches!(item.get(name), Ok(Some(_)))
            })
        };
        out.clear();
        framed(out, |out| {
            copy(document, self.unwind.as_deref(), &|it| is_dropped(it) || is_hidden(it), out)?;
            item.map_or(Ok(()), |item| copy(item, None, &is_dropped, out))
        })
    }
}

/// Whether the device or the time lies in `_id`.
pub(crate) fn names_id(spec: &ReadingsSpec) -> bool {
    let mut paths = spec.identity();
    paths.any(|path| path.split('.').next() == Some("_id"))
}

pub(super) fn array_at<'d>(document: &'d RawDocument, path: &str) -> Result<Option<&'d RawArray>> {
    let mut found = Some(RawBsonRef::Document(document));
    for name in path.split('.') {
        found = found.and_then(|it| it.as_document()).map_or(Ok(None), |it| it.get(name))?;
    }
    Ok(found.and_then(|it| it.as_array()))
}

/// Appends a document's elements, but for the dotted path `without` and the names that `skips`.
fn copy(
    document: &RawDocument,
    without: Option<&str>,
    skips: &dyn Fn(&str) -> bool,
    out: &mut Vec<u8>,
) -> Result<()> {
    for element in elements(document) {
        let (name, bytes, element) = element?;
        if skips(name) || without == Some(name) {
            continue;
        }
        if let Some(below) = without.and_then(|path| path.strip_prefix(name)?.strip_prefix('.'))
            && let Some(inner) = element.value()?.as_document()
        {
            out.extend(&bytes[..bytes.len() - element.size()]);
            framed(out, |out| copy(inner, Some(below), &|_| false, out))?;
        } else {
            out.extend_from_slice(bytes);
        }
    }
    Ok(())
}

/// Each element's name and all of its bytes: its type, its name, a zero and its value.
fn elements(
    document: &RawDocument,
) -> impl Iterator<Item = Result<(&str, &[u8], bson::raw::RawElement<'_>)>> {
    let mut rest = &document.as_bytes()[4..];
    document.iter_elements().map(move |element| {
        let element = element?;
        let name = element.key().as_str();
        let bytes;
        (bytes, rest) = rest.split_at(rest.len().min(name.len() + 2 + element.size()));
        Ok((name, bytes, element))
    })
}

/// Makes a document of the elements that `fill` appends.
fn framed(out: &mut Vec<u8>, fill: impl FnOnce(&mut Vec<u8>) -> Result<()>) -> Result<()> {
    let start = out.len();
    out.extend([0; 4]);
    fill(out)?;
    out.push(0);
    let length = (out.len() - start) as u32;
    out[start..start + 4].copy_from_slice(&length.to_le_bytes());
    Ok(())
}

#[cfg(test)]
mod tests {
    use bson::{Document, RawDocumentBuf, doc};

    use super::*;

    fn apply(keeps_id: bool, unwind: Option<&str>, document: &Document) -> Vec<Option<Document>> {
        let reshape = Reshape { keeps_id, shares_id: true, unwind: unwind.map(Into::into) };
        let mut items = Vec::new();
        reshape.apply(&RawDocumentBuf::try_from(document).unwrap(), &mut Vec::new(), |item| {
            items.push(item.ok().map(|bytes| Document::from_reader(bytes).unwrap()));
        });
        items
    }

    #[test]
    fn only_the_top_id_is_dropped() {
        let document = doc! { "a": "x", "_id": [1], "b": { "_id": 2.5 }, "c": null };
        let without = doc! { "a": "x", "b": { "_id": 2.5 }, "c": null };
        assert_eq!(apply(false, None, &document), [Some(without)]);
        assert_eq!(apply(true, None, &document), [Some(document)]);
    }

    #[test]
    fn items_take_their_buckets_other_fields() {
        let bucket = doc! { "_id": 1, "t": 0, "in": { "all": [{ "t": 1 }, 7, {}], "unit": "C" } };
        let reading = |t| Some(doc! { "in": { "unit": "C" }, "t": t });
        assert_eq!(apply(false, Some("in.all"), &bucket), [reading(1), None, reading(0)]);
        assert_eq!(apply(false, Some("t.all"), &bucket), [None]);
    }
}
