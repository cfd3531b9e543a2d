//! Moves a reading's device and time from the fields that its message used to the collection's.

use bson::{Bson, Document};
use sonde_model::ReadingsSpec;

use crate::decode::set;

/// A value that is in the way is kept, with `_original` after its name.
pub(super) fn rename(
    reading: &mut Document,
    from: &ReadingsSpec,
    to: &ReadingsSpec,
) -> Result<(), String> {
    let pairs = from.identity().zip(to.identity()).filter(|(from, to)| from != to);
    // All are taken first, since one's new name may be another's old one.
    let moved: Vec<_> = pairs.filter_map(|(from, to)| Some((to, take(reading, from)?))).collect();
    for (path, value) in moved {
        let (mut path, mut value) = (path.clone(), Some(value));
        while let Some(next) = value {
            value = take(reading, &path).filter(|old| *old != Bson::Null);
            set(reading, &path, next)?;
            path += "_original";
        }
    }
    Ok(())
}

/// Removes the value at a dotted path, and any document that this leaves empty.
fn take(document: &mut Document, path: &str) -> Option<Bson> {
    let Some((name, rest)) = path.split_once('.') else { return document.remove(path) };
    let inner = document.get_document_mut(name).ok()?;
    let value = take(inner, rest)?;
    if inner.is_empty() {
        document.remove(name);
    }
    Some(value)
}
