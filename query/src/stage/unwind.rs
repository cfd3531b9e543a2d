//! `$unwind`: a row for each element of an array.

use std::iter::once;

use bson::{Bson, Document};

use super::{Row, Rows, StageContext, bounds, place};
use crate::error::Result;
use crate::value::{FieldPath, FieldSet, Signature};

const UNWIND: Signature = Signature::new(15981, 28811).accepts(&[
    "path",
    "includeArrayIndex",
    "preserveNullAndEmptyArrays",
]);

#[derive(Clone, Debug)]
pub struct Unwind {
    path: FieldPath,
    /// Where the element's position goes.
    index: Option<FieldPath>,
    keeps_empty: bool,
}

impl Unwind {
    pub(super) fn parse(operand: &Bson) -> Result<Self> {
        if let Bson::String(path) = operand {
            return Self::parse(&bson::bson!({ "path": path }));
        }
        let options = UNWIND.check("$unwind", operand)?;
        let keeps_empty = options.arg("preserveNullAndEmptyArrays").flag(28809)?;
        let path = options.arg("path").optional_string(28808)?.unwrap_or_default();
        let Some(path) = path.strip_prefix('$') else {
            let code = if path.is_empty() { 28812 } else { 28818 };
            bail!(code, "$unwind needs a path such as \"$tags\", not {path:?}");
        };
        let path = bounds::output_path(path)?;
        let index = options.arg("includeArrayIndex");
        let index = match index.optional_string(28810)? {
            Some("") => return Err(index.mismatch(28810, "a field's name")),
            Some(name) if name.starts_with('$') => {
                return Err(index.mismatch(28822, "a name with no $"));
            }
            name => name.map(bounds::output_path).transpose()?,
        };
        Ok(Self { path, index, keeps_empty })
    }

    pub fn path(&self) -> &FieldPath {
        &self.path
    }

    pub fn keeps_empty(&self) -> bool {
        self.keeps_empty
    }

    /// Whether it changes this field and no other.
    pub fn is_only_of(&self, dotted: &str) -> bool {
        self.path.as_str() == dotted && self.index.is_none()
    }

    /// Whether the top-level field comes out as it went in.
    pub fn keeps(&self, name: &str) -> bool {
        once(&self.path).chain(&self.index).all(|path| place::root(path.as_str()) != name)
    }

    pub(super) fn add_fields_read(&self, needs: &mut FieldSet) {
        needs.add(&self.path);
    }

    pub(super) fn apply<'a>(&'a self, input: Rows<'a>, host: &'a dyn StageContext) -> Rows<'a> {
        Box::new(input.flat_map(|row| self.rows_of(row)).map(|row| host.check().and(row)))
    }

    pub fn documents_of(&self, document: Document) -> impl Iterator<Item = Document> {
        self.rows_of(Ok(Row { rank: Vec::new(), document })).flatten().map(|row| row.document)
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
