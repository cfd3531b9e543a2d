//! `$`, `$[]` and `$[name]`, which stand for positions in an array.

use std::collections::{BTreeMap, BTreeSet};

use bson::{Bson, Document, doc};

use super::path::Path;
use crate::error::{Result, bad, malformed};
use crate::expression::Variables;
use crate::filter::Filter;
use crate::value::FieldSet;

/// What is between the brackets of `$[...]`.
fn identifier(name: &str) -> Option<&str> {
    name.strip_prefix("$[")?.strip_suffix(']')
}

pub fn is_positional(name: &str) -> bool {
    name == "$" || identifier(name).is_some()
}

pub struct Positions {
    /// The parts of the edit's filter that can single an element out, each with a path it reads.
    conditions: Vec<(Path, Filter)>,
    array_filters: BTreeMap<String, Filter>,
}

impl Positions {
    pub fn parse<'a>(
        paths: impl Iterator<Item = &'a Path>,
        filter: &Filter,
        sources: &[Document],
        variables: &Variables,
    ) -> Result<Self> {
        let (mut array_filters, mut used) = (BTreeMap::new(), BTreeSet::new());
        for source in sources {
            let (name, filter) = array_filter(source, variables)?;
            if array_filters.insert(name.clone(), filter).is_some() {
                return Err(malformed(format!("two array filters are for {name}; join them")));
            }
        }
        for path in paths {
            if is_positional(&path.0[0]) || path.0.iter().filter(|name| *name == "$").count() > 1 {
                return Err(bad(format!("{path} must start with a field, and have one $ at most")));
            }
            used.extend(path.0.iter().filter_map(|it| identifier(it)).filter(|it| !it.is_empty()));
        }
        if let Some(name) = used.iter().find(|name| !array_filters.contains_key(**name)) {
            return Err(bad(format!("$[{name}] has no filter; add one to arrayFilters")));
        } else if let Some(name) = array_filters.keys().find(|it| !used.contains(it.as_str())) {
            return Err(malformed(format!("no path has $[{name}]; remove its array filter")));
        }
        let mut conditions = Vec::new();
        for condition in filter.clone().into_conjuncts() {
            if !matches!(condition, Filter::Not(_) | Filter::Expr(_)) {
                conditions
                    .extend(paths_of(&condition).into_iter().map(|it| (it, condition.clone())));
            }
        }
        Ok(Self { conditions, array_filters })
    }

    /// The places in a document that a path stands for. `$` needs one that the filter `matched`.
    pub fn expand(&self, path: &Path, root: &Bson, matched: bool) -> Result<Vec<Path>> {
        let mut places = vec![Path::default()];
        for name in &path.0 {
            let mut longer = Vec::new();
            for place in places {
                if name == "$" {
                    let at = matched.then(|| self.matched(&place, root)).flatten();
                    longer.push(place.child(at.ok_or_else(|| {
                        bad(format!(
                            "the filter matched no element for {path}; add the array to it"
                        ))
                    })?));
                } else if let Some(identifier) = identifier(name) {
                    let Ok(Some(Bson::Array(items))) = place.get(root) else {
                        return Err(bad(format!(
                            "{path} needs an array at {place}; set one first"
                        )));
                    };
                    for (at, item) in items.iter().enumerate() {
                        let selects = |it: &Filter| it.matches(&doc! { identifier: item.clone() });
                        if self.array_filters.get(identifier).map_or(Ok(true), selects)? {
                            longer.push(place.child(at));
                        }
                    }
                } else {
                    longer.push(place.child(name));
                }
            }
            places = longer;
        }
        Ok(places)
    }

    /// The position of the first element that meets the filter's conditions on the `wanted` array,
    /// or else on another. If none meets them all, the last condition decides.
    fn matched(&self, wanted: &Path, root: &Bson) -> Option<usize> {
        let on_arrays = self.conditions.iter();
        let on_arrays = on_arrays.filter_map(|(path, it)| Some((path.first_array(root)?, it)));
        let on_arrays: Vec<_> = on_arrays.collect();
        let ((array, items), last) =
            on_arrays.iter().rfind(|((array, _), _)| array == wanted).or(on_arrays.last())?;
        let first = |conditions: &[&Filter]| {
            items.iter().position(|item| {
                let alone = Bson::Array(vec![item.clone()]);
                let alone = array.0.iter().rfold(alone, |inner, name| doc! { name: inner }.into());
                let meets = |it: &&Filter| {
                    alone.as_document().is_some_and(|alone| it.matches(alone).unwrap_or(false))
                };
                conditions.iter().all(meets)
            })
        };
        let all = on_arrays.iter().filter(|((other, _), _)| other == array).map(|it| it.1);
        first(&Vec::from_iter(all)).or_else(|| first(&[*last]))
    }
}

fn paths_of(filter: &Filter) -> Vec<Path> {
    let mut needs = FieldSet::default();
    filter.add_fields_read(&mut needs);
    let names = |dotted: &str| Path(dotted.split('.').map(Into::into).collect());
    needs.paths().iter().map(|path| names(path.as_str())).collect()
}

/// An array filter, after the name that it gives to an element.
fn array_filter(source: &Document, variables: &Variables) -> Result<(String, Filter)> {
    let filter = Filter::parse(source, variables)?;
    refuse_expr(&filter, "an array filter")?;
    let mut names: BTreeSet<_> = paths_of(&filter).into_iter().map(|it| it.0[0].clone()).collect();
    let (Some(name), true) = (names.pop_first(), names.is_empty()) else {
        return Err(malformed(format!("the array filter {source} must be about exactly one name")));
    };
    if !name.starts_with(|c: char| c.is_ascii_lowercase())
        || !name.chars().all(|c| c.is_ascii_alphanumeric())
    {
        return Err(bad(format!(
            "{name:?} cannot name an element; use a lowercase letter, then letters and digits"
        )));
    }
    Ok((name, filter))
}

pub fn refuse_expr(filter: &Filter, place: &str) -> Result<()> {
    match filter {
        Filter::And(all) | Filter::Or(all) => all.iter().try_for_each(|it| refuse_expr(it, place)),
        Filter::Not(inner) => refuse_expr(inner, place),
        Filter::Field(..) => Ok(()),
        Filter::Expr(_) => Err(invalid!(224, "{place} cannot have $expr; use query operators")),
    }
}
