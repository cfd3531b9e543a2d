//! The paths that an update writes to. Unlike a filter's, each leads to one place at most.

use std::fmt;

use bson::{Bson, Document};
use sonde_model::value::MAX_DEPTH;

use crate::error::{Error, Result, code};
use crate::value::type_name;

/// MongoDB's limit on the nulls that fill an array up to a new element.
const MAX_PADDING: usize = 1_500_000;

#[derive(Clone, Debug, Default, PartialEq, Eq)]
pub struct Path(pub Vec<String>);

fn position(name: &str) -> Option<usize> {
    name.parse().ok().filter(|at: &usize| at.to_string() == name)
}

impl Path {
    pub fn parse(dotted: &str) -> Result<Self> {
        let names: Vec<String> = dotted.split('.').map(Into::into).collect();
        if names.iter().any(String::is_empty) {
            bail!(56, "the path {dotted:?} has an empty name; name a field");
        } else if names.len() > MAX_DEPTH {
            bail!(code::OVERFLOW, "a field path has more than {MAX_DEPTH} names; flatten it");
        }
        Ok(Self(names))
    }

    pub fn child(&self, name: impl ToString) -> Self {
        Self(self.0.iter().cloned().chain([name.to_string()]).collect())
    }

    /// Sorts paths as MongoDB applies them: by name, and numbers by value. Returns two of them, if
    /// one is the other or leads to it.
    pub fn sort<T>(entries: &mut [(Self, T)]) -> Option<(&Self, &Self)> {
        fn rank(name: &str) -> (&str, Option<usize>) {
            position(name).map_or((name, None), |at| ("0", Some(at)))
        }
        entries.sort_by(|(a, _), (b, _)| {
            a.0.iter().map(|name| rank(name)).cmp(b.0.iter().map(|name| rank(name)))
        });
        let mut pairs = entries.windows(2).map(|pair| (&pair[0].0, &pair[1].0));
        pairs.find(|(outer, inner)| inner.0.starts_with(&outer.0))
    }

    /// The value there. It fails if something on the way cannot have the next name.
    pub fn get<'a>(&self, root: &'a Bson) -> Result<Option<&'a Bson>> {
        let mut value = root;
        for name in &self.0 {
            let inner = match (value, position(name)) {
                (Bson::Document(fields), _) => fields.get(name),
                (Bson::Array(items), Some(at)) => items.get(at),
                _ => return Err(self.blocked(name, value)),
            };
            let Some(inner) = inner else { return Ok(None) };
            value = inner;
        }
        Ok(Some(value))
    }

    /// The first array that the path reaches, at its end or before, and the path to that.
    pub fn first_array<'a>(&self, root: &'a Bson) -> Option<(Self, &'a [Bson])> {
        let mut value = root;
        for (at, name) in self.0.iter().enumerate() {
            value = value.as_document()?.get(name)?;
            if let Bson::Array(items) = value {
                return Some((Self(self.0[..=at].to_vec()), items));
            }
        }
        None
    }

    /// Makes what is missing on the way. Returns how many nulls that added to arrays.
    pub fn set(&self, root: &mut Bson, new: Bson) -> Result<usize> {
        let (mut value, mut padding) = (root, 0);
        for name in &self.0 {
            value = match (value, position(name)) {
                (Bson::Document(fields), _) => {
                    fields.entry(name.clone()).or_insert_with(|| Document::new().into())
                }
                (Bson::Array(items), Some(at)) => {
                    if let Some(nulls) = at.checked_sub(items.len()) {
                        if nulls > MAX_PADDING {
                            bail!(
                                34,
                                "{self} is over {MAX_PADDING} places past its array's end; use $push"
                            );
                        }
                        padding += nulls;
                        items.resize(at, Bson::Null);
                        items.push(Document::new().into());
                    }
                    &mut items[at]
                }
                (other, _) => return Err(self.blocked(name, other)),
            };
        }
        *value = new;
        Ok(padding)
    }

    /// An array's element leaves a null, so that the others keep their positions.
    pub fn remove(&self, root: &mut Bson) -> Option<Bson> {
        let (last, parents) = self.0.split_last()?;
        let parent = parents.iter().try_fold(root, |value, name| match value {
            Bson::Document(fields) => fields.get_mut(name),
            Bson::Array(items) => items.get_mut(position(name)?),
            _ => None,
        })?;
        match parent {
            Bson::Document(fields) => fields.remove(last),
            Bson::Array(items) => items.get_mut(position(last)?).map(std::mem::take),
            _ => None,
        }
    }

    fn blocked(&self, name: &str, holder: &Bson) -> Error {
        invalid!(
            28,
            "cannot follow {self}: a value of type {} cannot have the field {name:?}; set that \
             value to an object first",
            type_name(holder)
        )
    }
}

impl fmt::Display for Path {
    fn fmt(&self, f: &mut fmt::Formatter<'_>) -> fmt::Result {
        write!(f, "{:?}", self.0.join("."))
    }
}
