//! One key of a sort order, which turns a field into bytes that compare as the order says.

use bson::{Bson, Document};
use sonde_model::key;
use sonde_model::order::compare;

use super::{Argument, FieldPath, Number, Reached};
use crate::error::{Result, code};

/// MongoDB's limit.
const MAX_KEYS: usize = 32;

#[derive(Clone, Debug)]
pub struct SortKey {
    pub path: FieldPath,
    pub descending: bool,
    /// Arrays compare whole, as they do when MongoDB sorts by `_id` alone.
    pub whole: bool,
}

/// Reverses the order of keys, provided that none is another's prefix.
pub fn invert(key: &mut [u8]) {
    key.iter_mut().for_each(|byte| *byte = !*byte);
}

impl SortKey {
    /// Parses an order such as `{site: 1, t: -1}`, which has at least one key.
    pub fn parse_all(order: &Bson) -> Result<Vec<Self>> {
        let refuse = |code| Argument::new("$sort", order).malformed(code, "fields set to 1 or -1");
        let fields = order.as_document().ok_or_else(|| refuse(15973))?;
        ensure!(fields.len() <= MAX_KEYS, code::BAD_VALUE, "$sort takes at most {MAX_KEYS} keys");
        let parse = |(name, direction): (&String, &Bson)| {
            let not_number = if direction.as_document().is_some() { 17312 } else { 15974 };
            let sign = Number::of(direction).ok_or_else(|| refuse(not_number))?.truncated();
            let Some(sign @ (1 | -1)) = sign else { return Err(refuse(15975)) };
            let whole = fields.len() == 1 && name == "_id";
            Ok(Self { path: FieldPath::parse(name)?, descending: sign < 0, whole })
        };
        if fields.is_empty() { Err(refuse(15976)) } else { fields.iter().map(parse).collect() }
    }

    /// Appends the bytes for a field that holds `value`.
    pub fn append(&self, value: Option<&Bson>, rank: &mut Vec<u8>) {
        self.append_whole(self.representative(value), rank);
    }

    /// Appends the bytes for a value that is no array, given its order-preserving key.
    #[inline]
    pub fn append_key(&self, key: &[u8], rank: &mut Vec<u8>) {
        let mask = if self.descending { u8::MAX } else { 0 };
        rank.extend(key.iter().map(|byte| byte ^ mask));
    }

    fn append_whole(&self, value: &Bson, rank: &mut Vec<u8>) {
        let start = rank.len();
        key::append(value, rank);
        if self.descending {
            invert(&mut rank[start..]);
        }
    }

    /// Appends the bytes for the field of a document.
    pub fn append_from(&self, document: &Document, rank: &mut Vec<u8>) {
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
