//! The one place in a document that `$unwind` or `$lookup` writes to. No path leads through an array.

use bson::{Bson, Document};

use crate::value::FieldPath;

/// The document that holds the path's last name, and that name.
pub(super) fn parent<'d, 'p>(
    mut document: &'d mut Document,
    path: &'p FieldPath,
) -> Option<(&'d mut Document, &'p str)> {
    let mut names = path.as_str().split('.');
    let last = names.next_back()?;
    for name in names {
        document = document.get_mut(name)?.as_document_mut()?;
    }
    Some((document, last))
}

/// Replaces whatever is on the way and is not a document.
pub(super) fn put(document: &mut Document, dotted: &str, value: Bson) {
    let Some((name, rest)) = dotted.split_once('.') else {
        document.insert(dotted, value);
        return;
    };
    if let Some(Bson::Document(inner)) = document.get_mut(name) {
        return put(inner, rest, value);
    }
    let mut inner = Document::new();
    put(&mut inner, rest, value);
    document.insert(name, inner);
}

/// The top-level field that a path lies in.
pub fn root(dotted: &str) -> &str {
    dotted.split_once('.').map_or(dotted, |(root, _)| root)
}
