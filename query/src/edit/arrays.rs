//! The update operators that change an array.

use std::cmp::Ordering;

use bson::{Bson, Document, doc};
use foldhash::HashSet;
use sonde_model::key;
use sonde_model::order::compare;

use super::path::Path;
use super::positions::refuse_expr;
use crate::error::{Error, Result, bad, code, malformed};
use crate::expression::Variables;
use crate::filter::Filter;
use crate::value::{is_operator, whole};

/// The field under which a filter sees a bare element.
const ELEMENT: &str = "element";

pub enum ArrayChange {
    Push(Push),
    AddToSet(Vec<Bson>),
    Pop {
        first: bool,
    },
    /// Removes the elements that have these keys.
    PullAll(HashSet<Vec<u8>>),
    /// Removes the elements that match under [`ELEMENT`].
    PullValues(Filter),
    PullDocuments(Filter),
}

#[derive(Default)]
pub struct Push {
    each: Vec<Bson>,
    position: Option<i64>,
    /// Each key, and whether it descends. An empty path is the element itself.
    sort: Vec<(Path, bool)>,
    slice: Option<i64>,
}

fn needs(operator: &str, what: &str, given: &Bson) -> String {
    format!("{operator} needs {what}, not {given}")
}

impl ArrayChange {
    pub fn push(operand: &Bson) -> Result<Self> {
        let mut push = Push::default();
        let Some(modifiers) = operand.as_document().filter(|it| it.contains_key("$each")) else {
            return Ok(Self::Push(Push { each: vec![operand.clone()], ..push }));
        };
        for (name, value) in modifiers {
            let refuse = |what| bad(needs(name, what, value));
            let integer = || whole(value).ok_or_else(|| refuse("an integer"));
            match name.as_str() {
                "$each" => push.each = value.as_array().ok_or_else(|| refuse("an array"))?.clone(),
                "$position" => push.position = Some(integer()?),
                "$slice" => push.slice = Some(integer()?),
                "$sort" => {
                    push.sort =
                        sort_keys(value).ok_or_else(|| refuse("1, -1, or fields set to those"))?
                }
                _ => {
                    let known = ["$each", "$position", "$slice", "$sort"];
                    return Err(Error::unsupported(code::BAD_VALUE, "$push modifier", name, known));
                }
            }
        }
        Ok(Self::Push(push))
    }

    pub fn add_to_set(operand: &Bson) -> Result<Self> {
        let modifiers = operand.as_document();
        match modifiers
            .and_then(|all| Some((all.iter().next().filter(|it| it.0 == "$each")?.1, all.len())))
        {
            None => Ok(Self::AddToSet(vec![operand.clone()])),
            Some((Bson::Array(each), 1)) => Ok(Self::AddToSet(each.clone())),
            Some((Bson::Array(_), _)) => Err(bad(needs("$addToSet", "$each alone", operand))),
            Some((other, _)) => {
                Err(Error::invalid(code::TYPE_MISMATCH, needs("$each", "an array", other)))
            }
        }
    }

    pub fn pop(operand: &Bson) -> Result<Self> {
        match whole(operand) {
            Some(end @ (1 | -1)) => Ok(Self::Pop { first: end < 0 }),
            _ => Err(malformed(needs("$pop", "1 or -1", operand))),
        }
    }

    pub fn pull(operand: &Bson, variables: &Variables) -> Result<Self> {
        let parse = |source: &Document| {
            let filter = Filter::parse(source, variables)?;
            refuse_expr(&filter, "$pull").map(|()| filter)
        };
        let is_on_values = |name: &String| {
            is_operator(name) && !["$and", "$or", "$nor", "$expr"].contains(&&name[..])
        };
        match operand {
            Bson::Document(fields) if !fields.keys().next().is_some_and(is_on_values) => {
                parse(fields).map(Self::PullDocuments)
            }
            Bson::Document(_) | Bson::RegularExpression(_) => {
                parse(&doc! { ELEMENT: operand.clone() }).map(Self::PullValues)
            }
            _ => Ok(Self::PullAll([key::of(operand)].into_iter().collect())),
        }
    }

    pub fn pull_all(operand: &Bson) -> Result<Self> {
        let values =
            operand.as_array().ok_or_else(|| bad(needs("$pullAll", "an array", operand)))?;
        Ok(Self::PullAll(values.iter().map(key::of).collect()))
    }

    /// Whether it makes an array where there is none.
    pub fn creates(&self) -> bool {
        matches!(self, Self::Push(_) | Self::AddToSet(_))
    }

    pub fn apply(&self, mut items: Vec<Bson>) -> Vec<Bson> {
        // Only `$expr` can fail, and these filters have none.
        let matches = |filter: &Filter, fields: &Document| filter.matches(fields).unwrap_or(false);
        match self {
            Self::Push(push) => push.apply(&mut items),
            Self::AddToSet(each) => {
                let mut known: HashSet<_> = items.iter().map(key::of).collect();
                items.extend(each.iter().filter(|new| known.insert(key::of(new))).cloned());
            }
            Self::Pop { first: true } => drop(items.drain(..items.len().min(1))),
            Self::Pop { first: false } => drop(items.pop()),
            Self::PullAll(keys) => items.retain(|item| !keys.contains(&key::of(item))),
            Self::PullValues(filter) => {
                items.retain(|item| !matches(filter, &doc! { ELEMENT: item.clone() }));
            }
            Self::PullDocuments(filter) => {
                items.retain(|item| !item.as_document().is_some_and(|it| matches(filter, it)));
            }
        }
        items
    }
}

impl Push {
    fn apply(&self, items: &mut Vec<Bson>) {
        // A negative number counts from the end.
        let place = |at: i64, len: usize| {
            let distance = usize::try_from(at.unsigned_abs()).unwrap_or(usize::MAX).min(len);
            if at < 0 { len - distance } else { distance }
        };
        let at = place(self.position.unwrap_or(i64::MAX), items.len());
        items.splice(at..at, self.each.iter().cloned());
        if !self.sort.is_empty() {
            items.sort_by(|a, b| self.order(a, b));
        }
        match self.slice {
            Some(count @ ..0) => drop(items.drain(..place(count, items.len()))),
            Some(count) => items.truncate(place(count, items.len())),
            None => {}
        }
    }

    fn order(&self, a: &Bson, b: &Bson) -> Ordering {
        let by = |(path, descends): &(Path, bool)| {
            let [a, b] = [a, b].map(|item| path.get(item).ok().flatten().unwrap_or(&Bson::Null));
            if *descends { compare(b, a) } else { compare(a, b) }
        };
        self.sort.iter().map(by).find(|order| order.is_ne()).unwrap_or(Ordering::Equal)
    }
}

fn sort_keys(source: &Bson) -> Option<Vec<(Path, bool)>> {
    let descends = |value: &Bson| whole(value).filter(|it| matches!(it, 1 | -1)).map(|it| it < 0);
    match source {
        Bson::Document(keys) if !keys.is_empty() => {
            keys.iter().map(|(name, way)| Some((Path::parse(name).ok()?, descends(way)?))).collect()
        }
        _ => Some(vec![(Path::default(), descends(source)?)]),
    }
}
