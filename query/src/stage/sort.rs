//! `$sort`, which orders rows by giving them new ranks.

use bson::{Bson, Document};
use sonde_model::key;
use sonde_model::order::compare;

use super::{Row, Rows, Sorter};
use crate::error::{Error, Result, code};
use crate::memory::Budget;
use crate::value::{FieldPath, FieldSet, Number, Reached};

/// MongoDB's limit.
const MAX_KEYS: usize = 32;

#[derive(Clone, Debug)]
pub struct Sort {
    /// At least one.
    pub keys: Vec<SortKey>,
    /// How many rows later stages can use, if the planner knows.
    pub limit: Option<usize>,
}

#[derive(Clone, Debug)]
pub struct SortKey {
    pub path: FieldPath,
    pub descending: bool,
    /// Arrays compare whole, as they do when MongoDB sorts by `_id` alone.
    pub whole: bool,
}

impl Sort {
    pub fn parse(operand: &Bson) -> Result<Self> {
        let refuse = |code| {
            let message = format!("$sort needs fields set to 1 or -1, not {operand}");
            Error::invalid(code, message)
        };
        let fields = operand.as_document().ok_or_else(|| refuse(15973))?;
        if fields.is_empty() {
            return Err(refuse(15976));
        } else if fields.len() > MAX_KEYS {
            return Err(Error::invalid(
                code::BAD_VALUE,
                format!("$sort takes at most {MAX_KEYS} keys"),
            ));
        }
        let parse_key = |(name, direction): (&String, &Bson)| {
            let not_number = if direction.as_document().is_some() { 17312 } else { 15974 };
            match Number::of(direction).ok_or_else(|| refuse(not_number))?.truncated() {
                Some(sign @ (1 | -1)) => {
                    let whole = fields.len() == 1 && name == "_id";
                    Ok(SortKey { path: FieldPath::parse(name)?, descending: sign < 0, whole })
                }
                _ => Err(refuse(15975)),
            }
        };
        Ok(Self { keys: fields.iter().map(parse_key).collect::<Result<_>>()?, limit: None })
    }

    /// The row's rank after this sort. Its rank so far breaks ties.
    pub fn rank(&self, row: &Row) -> Vec<u8> {
        let mut rank = Vec::with_capacity(16 * self.keys.len() + row.rank.len());
        self.keys.iter().for_each(|key| key.append_from(&row.document, &mut rank));
        rank.extend(&row.rank);
        rank
    }

    pub(super) fn apply<'a>(&self, input: Rows<'a>, budget: &Budget) -> Result<Rows<'a>> {
        let mut sorter = Sorter::new(self.limit, budget);
        for row in input {
            let row = row?;
            sorter.push(Row { rank: self.rank(&row), document: row.document })?;
        }
        Ok(sorter.into_rows())
    }

    pub(super) fn add_fields_read(&self, needs: &mut FieldSet) {
        self.keys.iter().for_each(|key| needs.add(&key.path));
    }
}

impl SortKey {
    /// Appends the bytes for a field that holds `value`.
    pub fn append(&self, value: Option<&Bson>, rank: &mut Vec<u8>) {
        self.append_whole(self.representative(value), rank);
    }

    /// The same from the key of a value that is no array.
    #[inline]
    pub fn append_key(&self, key: &[u8], rank: &mut Vec<u8>) {
        let mask = if self.descending { u8::MAX } else { 0 };
        rank.extend(key.iter().map(|byte| byte ^ mask));
    }

    fn append_whole(&self, value: &Bson, rank: &mut Vec<u8>) {
        let start = rank.len();
        key::append(value, rank);
        if self.descending {
            rank[start..].iter_mut().for_each(|byte| *byte = !*byte);
        }
    }

    fn append_from(&self, document: &Document, rank: &mut Vec<u8>) {
        let mut best = None;
        self.path.any(document, &mut |reached| {
            let value = match reached {
                Reached::Field(value) => self.representative(value),
                Reached::Element(element) => element,
                Reached::DeadEnd => &Bson::Null,
            };
            best = Some(best.map_or(value, |best| self.earlier(best, value)));
            false
        });
        self.append_whole(best.unwrap_or(&Bson::Null), rank);
    }

    /// Missing sorts as null, and an array as the element that would come first.
    fn representative<'a>(&self, value: Option<&'a Bson>) -> &'a Bson {
        match value {
            Some(Bson::Array(items)) if !self.whole => {
                items.iter().reduce(|a, b| self.earlier(a, b)).unwrap_or(&Bson::Undefined)
            }
            _ => value.unwrap_or(&Bson::Null),
        }
    }

    fn earlier<'a>(&self, a: &'a Bson, b: &'a Bson) -> &'a Bson {
        if compare(a, b).is_gt() == self.descending { a } else { b }
    }
}
