//! Ranges of a source's key, each within one type.
//!
//! MongoDB's `$lt` and `$gt` match only values of their operand's type. So a range needs no `$type`
//! filter, and a type that has no range of its own is missed.

use std::ops::Bound;
use std::str::FromStr;

use bson::oid::ObjectId;
use bson::spec::BinarySubtype;
use bson::{Binary, Bson, DateTime, Document, JavaScriptCodeWithScope, Timestamp, doc};
use serde::{Deserialize, Serialize};
use sonde_model::order;

/// Values that MongoDB's comparisons take as one kind, by the name that `$type` has for them.
#[derive(Clone, Copy, Debug, PartialEq, Eq)]
pub struct IdType(&'static str);

impl IdType {
    /// The least value of every type that an `_id` can have, in order.
    pub(super) fn minimums() -> Vec<Bson> {
        let zero = ObjectId::from_bytes([0; 12]);
        // The bson crate has no other way to make one.
        let pointer =
            serde_json::json!({"$dbPointer": {"$ref": "", "$id": {"$oid": zero.to_hex()}}});
        let mut minimums = vec![
            Bson::MinKey,
            Bson::Null,
            f64::NAN.into(),
            f64::NEG_INFINITY.into(),
            "".into(),
            Document::new().into(),
            Binary { subtype: BinarySubtype::Generic, bytes: Vec::new() }.into(),
            zero.into(),
            false.into(),
            DateTime::MIN.into(),
            Timestamp { time: 0, increment: 0 }.into(),
        ];
        minimums.extend(Bson::try_from(pointer).ok());
        minimums.extend([
            Bson::JavaScriptCode(String::new()),
            JavaScriptCodeWithScope { code: String::new(), scope: Document::new() }.into(),
            Bson::MaxKey,
        ]);
        minimums
    }

    pub fn of(value: &Bson) -> Self {
        Self(match value {
            // No range of numbers holds it.
            _ if order::compare(value, &Bson::Double(f64::NAN)).is_eq() => "nan",
            Bson::Int32(_) | Bson::Int64(_) | Bson::Double(_) | Bson::Decimal128(_) => "number",
            Bson::String(_) | Bson::Symbol(_) => "string",
            Bson::MinKey => "minKey",
            Bson::Undefined => "undefined",
            Bson::Null => "null",
            Bson::Document(_) => "object",
            Bson::Array(_) => "array",
            Bson::Binary(_) => "binData",
            Bson::ObjectId(_) => "objectId",
            Bson::Boolean(_) => "bool",
            Bson::DateTime(_) => "date",
            Bson::Timestamp(_) => "timestamp",
            Bson::RegularExpression(_) => "regex",
            Bson::DbPointer(_) => "dbPointer",
            Bson::JavaScriptCode(_) => "javascript",
            Bson::JavaScriptCodeWithScope(_) => "javascriptWithScope",
            Bson::MaxKey => "maxKey",
        })
    }

    pub fn name(self) -> &'static str {
        self.0
    }

    pub(super) fn has_one_value(self) -> bool {
        matches!(self.0, "minKey" | "null" | "nan" | "maxKey")
    }
}

impl FromStr for IdType {
    type Err = String;

    fn from_str(name: &str) -> Result<Self, String> {
        let name = match name {
            "int" | "long" | "double" | "decimal" => "number",
            other => other,
        };
        let mut all = Self::minimums().into_iter().map(|least| Self::of(&least));
        all.find(|it| it.0.eq_ignore_ascii_case(name))
            .ok_or_else(|| "use objectId, string, number, binData, object or date".into())
    }
}

#[derive(Clone, Copy, Debug, PartialEq, Eq, Serialize, Deserialize)]
#[serde(rename_all = "lowercase")]
pub(super) enum Start {
    At,
    After,
    /// Also any lesser value of the type, which a live source may yet gain.
    Open,
}

#[derive(Clone, Debug, PartialEq)]
pub struct Range {
    pub min: Bson,
    pub(super) start: Start,
    pub(super) end: Bound<Bson>,
}

impl Range {
    pub fn id_type(&self) -> IdType {
        IdType::of(&self.min)
    }

    pub fn max(&self) -> Option<&Bson> {
        match &self.end {
            Bound::Included(max) | Bound::Excluded(max) => Some(max),
            Bound::Unbounded => None,
        }
    }

    /// What the key must match.
    pub(super) fn condition(&self) -> Document {
        if self.id_type().has_one_value() {
            return doc! { "$eq": &self.min };
        }
        let mut condition = match self.start {
            Start::At => doc! { "$gte": &self.min },
            Start::After => doc! { "$gt": &self.min },
            Start::Open => Document::new(),
        };
        match &self.end {
            Bound::Included(max) => condition.insert("$lte", max),
            Bound::Excluded(max) => condition.insert("$lt", max),
            Bound::Unbounded => None,
        };
        condition
    }

    /// Divides it at ascending values from within it. It never orders them itself, since the
    /// source may have a collation.
    pub(super) fn cut(&self, boundaries: impl IntoIterator<Item = Bson>) -> Vec<Self> {
        let mut pieces = Vec::new();
        let mut rest = self.clone();
        for boundary in boundaries {
            if order::compare(&boundary, &rest.min).is_ne() {
                pieces.push(Self { end: Bound::Excluded(boundary.clone()), ..rest });
                rest = Self { min: boundary, start: Start::At, end: self.end.clone() };
            }
        }
        pieces.push(rest);
        pieces
    }
}

/// The values that divide `least..=greatest` into equal steps, if their type has arithmetic.
pub(super) fn steps(least: &Bson, greatest: &Bson, pieces: u64) -> Option<Vec<Bson>> {
    let (low, high) = (position(least)?, position(greatest)?);
    let at = |step: u64| low + (high - low + 1) * i128::from(step) / i128::from(pieces);
    let values = (1..pieces).map(at).filter(|&at| low < at && at <= high).map(|at| match least {
        Bson::ObjectId(_) => {
            let [_, _, _, _, bytes @ ..] = at.to_be_bytes();
            ObjectId::from_bytes(bytes).into()
        }
        Bson::DateTime(_) => DateTime::from_millis(at as i64).into(),
        _ => Bson::Int64(at as i64),
    });
    Some(values.collect())
}

/// All twelve bytes of an ObjectId count, so that even one second's can be divided.
pub(super) fn position(value: &Bson) -> Option<i128> {
    match value {
        Bson::ObjectId(id) => Some(id.bytes().iter().fold(0, |at, &b| at << 8 | i128::from(b))),
        Bson::DateTime(date) => Some(date.timestamp_millis().into()),
        Bson::Int32(number) => Some((*number).into()),
        Bson::Int64(number) => Some((*number).into()),
        _ => None,
    }
}
