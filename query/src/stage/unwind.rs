//! `$unwind`: a row for each element of an array.

use std::iter::{empty, once};

use bson::Bson;

use super::{Host, Row, Rows, bounds, options, place};
use crate::error::{Error, Result};
use crate::value::{FieldPath, FieldSet};

#[derive(Clone, Debug)]
pub struct Unwind {
    path: FieldPath,
    /// Where the element's position goes.
    index: Option<FieldPath>,
    keeps_empty: bool,
}

impl Unwind {
    pub(super) fn parse(operand: &Bson) -> Result<Self> {
        let names = ["path", "includeArrayIndex", "preserveNullAndEmptyArrays"];
        let [path, index, keeps_empty] = match operand {
            Bson::String(_) => [Some(operand), None, None],
            _ => options::named("$unwind", names, [15981, 28811], operand)?,
        };
        let keeps_empty = keeps_empty.map_or(Ok(false), |flag| {
            flag.as_bool().ok_or_else(|| options::needs(names[2], 28809, "true or false", flag))
        })?;
        let index = index.map(|name| match name.as_str() {
            None | Some("") => Err(options::needs(names[1], 28810, "a field's name", name)),
            Some(text) if text.starts_with('$') => {
                Err(options::needs(names[1], 28822, "a name with no $", name))
            }
            Some(text) => bounds::output_path(text),
        });
        let path = path.map_or(Ok(""), |path| options::string("$unwind's path", 28808, path))?;
        let path = path.strip_prefix('$').ok_or_else(|| {
            let message = format!("$unwind needs a path such as \"$tags\", not {path:?}");
            Error::invalid(if path.is_empty() { 28812 } else { 28818 }, message)
        })?;
        Ok(Self { path: bounds::output_path(path)?, index: index.transpose()?, keeps_empty })
    }

    /// Whether the top-level field comes out as it went in.
    pub fn keeps(&self, name: &str) -> bool {
        once(&self.path).chain(&self.index).all(|path| place::root(path.as_str()) != name)
    }

    pub(super) fn add_fields_read(&self, needs: &mut FieldSet) {
        needs.add(&self.path);
    }

    pub(super) fn apply<'a>(&'a self, mut input: Rows<'a>, host: &'a dyn Host) -> Rows<'a> {
        let mut pending: Rows<'a> = Box::new(empty());
        Box::new(std::iter::from_fn(move || {
            loop {
                if let Some(row) = pending.next() {
                    return Some(host.check().and(row));
                }
                pending = self.rows_of(input.next()?);
            }
        }))
    }

    fn rows_of(&self, row: Result<Row>) -> Rows<'_> {
        let Ok(mut row) = row else { return Box::new(once(row)) };
        let mut is_kept = self.keeps_empty;
        if let Some((parent, name)) = place::parent(&mut row.document, &self.path) {
            match parent.get_mut(name) {
                Some(Bson::Array(items)) if items.is_empty() => drop(parent.remove(name)),
                Some(Bson::Array(items)) => {
                    let items = (0..).zip(std::mem::take(items));
                    return Box::new(items.map(move |(at, item)| Ok(self.element(&row, at, item))));
                }
                None | Some(Bson::Null | Bson::Undefined) => {}
                Some(_) => is_kept = true,
            }
        }
        self.set_index(&mut row, Bson::Null);
        Box::new(is_kept.then_some(Ok(row)).into_iter())
    }

    fn element(&self, whole: &Row, at: u32, item: Bson) -> Row {
        let mut row = whole.clone();
        row.rank.extend(at.to_be_bytes());
        place::put(&mut row.document, self.path.as_str(), item);
        self.set_index(&mut row, Bson::Int64(at.into()));
        row
    }

    fn set_index(&self, row: &mut Row, index: Bson) {
        if let Some(path) = &self.index {
            place::put(&mut row.document, path.as_str(), index);
        }
    }
}
