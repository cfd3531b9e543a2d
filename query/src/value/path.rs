//! Dotted paths, and MongoDB's two ways of following one through arrays.

use std::sync::Arc;

use bson::{Bson, Document};
use foldhash::HashSet;
use sonde_model::{Path, Projection};

use super::Value;
use crate::error::{Result, code};

/// Replaces a dot that is part of a field's name, as in `pm2.5`. No name can contain a NUL.
const DOT_IN_NAME: &str = "\0";
/// Paths are limited because a nested `$project` repeats an object's path for each field within it.
const MAX_BYTES: usize = 4096;

/// Clones share their text, since a filter has one for each of a field's conditions.
#[derive(Clone, Debug, PartialEq, Eq)]
pub struct FieldPath {
    dotted: Arc<str>,
    names: Arc<[String]>,
}

/// Where one branch of a path through arrays ends.
#[derive(Clone, Copy)]
pub enum Reached<'a> {
    Field(Option<&'a Bson>),
    /// An array's element, named by its position.
    Element(&'a Bson),
    /// An array's element that has no fields for the path to follow.
    DeadEnd,
}

impl FieldPath {
    /// Accepts any text as a path, as a filter does.
    pub fn lenient(dotted: &str) -> Self {
        let names = dotted.split('.').map(|name| name.replace(DOT_IN_NAME, "."));
        Self { dotted: dotted.into(), names: names.collect() }
    }

    /// The path of one field, whose name may have dots. `None` if no field can have the name.
    pub fn literal(name: &str) -> Option<Self> {
        let is_possible = !name.is_empty() && !name.contains(DOT_IN_NAME);
        is_possible.then(|| Self::lenient(&name.replace('.', DOT_IN_NAME)))
    }

    pub fn parse(dotted: &str) -> Result<Self> {
        if dotted.len() > MAX_BYTES {
            bail!(code::OVERFLOW, "a field path has at most {MAX_BYTES} bytes; use shorter names");
        }
        let path = Self::lenient(dotted);
        let (code, why) = if dotted.is_empty() {
            (40352, "it is empty")
        } else if dotted.ends_with('.') {
            (40353, "it ends with a dot")
        } else if path.names.iter().any(String::is_empty) {
            (15998, "a name in it is empty")
        } else if path.names.iter().any(|name| is_operator(name)) {
            (16410, "a name in it starts with $")
        } else if dotted.contains('\0') {
            (16411, "it has a NUL")
        } else {
            return Ok(path);
        };
        bail!(code, "{dotted:?} is not a field path: {why}")
    }

    pub fn as_str(&self) -> &str {
        &self.dotted
    }

    /// The path as columns name it.
    pub fn stored(&self) -> Path {
        Path::from_names(self.names.iter().map(String::as_str))
    }

    /// As an expression reads it: an array on the way gives the array of its elements' values.
    pub fn value(&self, document: &Document) -> Value {
        value_in(document, &self.names)
    }

    /// As [`Self::value`], but from a variable's value.
    pub fn value_within(&self, value: &Bson) -> Value {
        descend(value, &self.names)
    }

    /// As a filter or a sort reads it: whether `accept` takes any value that the path reaches. An
    /// array on the way stands for each of its documents, and a number also names a position.
    pub fn any<'a>(
        &self,
        document: &'a Document,
        accept: &mut impl FnMut(Reached<'a>) -> bool,
    ) -> bool {
        any_in(document.get(&self.names[0]), &self.names[1..], accept)
    }
}

/// Whether a name starts with `$`, and is not one of a DBRef's fields.
pub fn is_operator(name: &str) -> bool {
    name.starts_with('$') && !matches!(name, "$ref" | "$id" | "$db")
}

fn value_in(document: &Document, names: &[String]) -> Value {
    let (name, rest) = names.split_first()?;
    descend(document.get(name)?, rest)
}

fn descend(value: &Bson, names: &[String]) -> Value {
    match value {
        _ if names.is_empty() => Some(value.clone()),
        Bson::Document(inner) => value_in(inner, names),
        Bson::Array(items) => {
            Some(items.iter().filter_map(|item| value_in(item.as_document()?, names)).collect())
        }
        _ => None,
    }
}

fn any_in<'a>(
    value: Option<&'a Bson>,
    names: &[String],
    accept: &mut impl FnMut(Reached<'a>) -> bool,
) -> bool {
    let Some((name, rest)) = names.split_first() else { return accept(Reached::Field(value)) };
    match value {
        Some(Bson::Document(inner)) => any_in(inner.get(name), rest, accept),
        Some(Bson::Array(items)) => {
            let position = name.parse::<usize>().ok().filter(|at| at.to_string() == *name);
            items.iter().enumerate().any(|(at, item)| {
                let by_name = match item {
                    Bson::Document(_) => any_in(Some(item), names, accept),
                    _ => position.is_none() && accept(Reached::DeadEnd),
                };
                by_name
                    || position == Some(at)
                        && match item {
                            _ if rest.is_empty() => accept(Reached::Element(item)),
                            Bson::Document(_) | Bson::Array(_) => any_in(Some(item), rest, accept),
                            _ => accept(Reached::DeadEnd),
                        }
            })
        }
        _ => accept(Reached::Field(None)),
    }
}

/// The fields that part of a pipeline reads.
#[derive(Clone, Debug, Default)]
pub struct FieldSet {
    everything: bool,
    paths: Vec<FieldPath>,
    seen: HashSet<Arc<str>>,
}

impl FieldSet {
    pub fn add(&mut self, path: &FieldPath) {
        if self.seen.insert(path.dotted.clone()) {
            self.paths.push(path.clone());
        }
    }

    pub fn has(&self, dotted: &str) -> bool {
        self.seen.contains(dotted)
    }

    pub fn add_everything(&mut self) {
        self.everything = true;
    }

    pub fn paths(&self) -> &[FieldPath] {
        &self.paths
    }

    /// The columns of the fields that are read by name.
    pub fn named(&self) -> Projection {
        Projection::Only(self.paths.iter().map(FieldPath::stored).collect())
    }

    pub fn projection(&self) -> Projection {
        if self.everything { Projection::All } else { self.named() }
    }
}
