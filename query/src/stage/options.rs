//! The named options of a stage.

use bson::{Bson, Document};

use crate::error::{Error, Result};

pub(super) fn object<'a>(what: &str, code: i32, operand: &'a Bson) -> Result<&'a Document> {
    operand.as_document().ok_or_else(|| needs(what, code, "an object", operand))
}

pub(super) fn string<'a>(what: &str, code: i32, operand: &'a Bson) -> Result<&'a str> {
    operand.as_str().ok_or_else(|| needs(what, code, "a string", operand))
}

pub(super) fn needs(what: &str, code: i32, wanted: &str, given: &Bson) -> Error {
    Error::invalid(code, format!("{what} needs {wanted}, not {given}"))
}

/// The options' values, in the order of `names`.
pub(super) fn named<'a, const N: usize>(
    stage: &str,
    names: [&str; N],
    [not_object, unknown]: [i32; 2],
    operand: &'a Bson,
) -> Result<[Option<&'a Bson>; N]> {
    let given = object(stage, not_object, operand)?;
    if let Some(stray) = given.keys().find(|key| !names.contains(&key.as_str())) {
        let message = format!("{stage} has no option {stray:?}; it takes {}", names.join(", "));
        return Err(Error::invalid(unknown, message));
    }
    Ok(names.map(|name| given.get(name)))
}

/// Whether it is a field path or an operator's call, and so not a constant given by mistake.
pub(super) fn is_computed(source: &Bson) -> bool {
    let first = source.as_str().or_else(|| Some(source.as_document()?.keys().next()?));
    first.is_some_and(|text| text.starts_with('$'))
}
