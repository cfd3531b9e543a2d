//! The type of a column, widened until it holds each of its values exactly.

use std::collections::HashMap;

use bson::spec::BinarySubtype;
use bson::{Bson, Decimal128, Document};
use sonde_model::value::Decimal;
use sonde_sql::Type;

/// A document with more distinct fields uses values as names, and is written as JSON.
const MAX_STRUCT_FIELDS: usize = 1000;
/// What lies deeper is written as JSON. A list takes two of the 100 levels that readers accept.
const MAX_DEPTH: usize = 16;
/// A double holds every integer up to this.
const MAX_EXACT_INTEGER: u64 = 1 << 53;
/// What a Decimal128 holds, so that a column's digits can be imported again.
const MAX_DECIMAL_DIGITS: i32 = 34;

#[derive(Debug, Default)]
pub(super) enum Column {
    /// It has had only nulls.
    #[default]
    Null,
    Boolean,
    Int32,
    Int64 {
        fits_double: bool,
    },
    /// Doubles, and any integers that a double holds exactly.
    Double,
    /// The most digits that any value has before its point, and after it.
    Decimal {
        whole_digits: i32,
        scale: i32,
    },
    Text,
    /// Written as hexadecimal text.
    ObjectId,
    Binary,
    Date,
    /// SQL's `date`, which is given as text.
    Day,
    /// SQL's `timestamp`, which has no zone and is given as text.
    LocalTime,
    /// A reading's time, which is given as an int64 of nanoseconds.
    Time,
    Struct(Fields),
    List(Box<Column>),
    /// Any mix of values, each as Extended JSON.
    Json,
}

impl Column {
    pub(super) fn of_sql_type(name: &str) -> Self {
        match Type::ALL.into_iter().find(|it| it.name() == name) {
            Some(Type::Bool) => Self::Boolean,
            Some(Type::Integer) => Self::Int64 { fits_double: true },
            Some(Type::Double | Type::Interval) => Self::Double,
            Some(Type::Date) => Self::Day,
            Some(Type::Timestamp) => Self::LocalTime,
            Some(Type::TimestampTz) => Self::Date,
            Some(Type::Text | Type::Time) | None => Self::Null,
        }
    }

    fn add(&mut self, value: &Bson, depth: usize) {
        match (&mut *self, value) {
            (_, Bson::Null) | (Self::Json, _) | (Self::Time, Bson::Int64(_)) => {}
            (Self::Day | Self::LocalTime, Bson::String(_)) => {}
            (Self::Struct(fields), Bson::Document(document)) => {
                fields.add(document, depth + 1);
                if fields.len() > MAX_STRUCT_FIELDS && !fields.has_time() {
                    *self = Self::Json;
                }
            }
            (Self::List(item), Bson::Array(items)) => {
                items.iter().for_each(|value| item.add(value, depth + 1));
            }
            (Self::Null, Bson::Document(_)) if depth < MAX_DEPTH => {
                *self = Self::Struct(Fields::default());
                self.add(value, depth);
            }
            (Self::Null, Bson::Array(_)) if depth < MAX_DEPTH => {
                *self = Self::List(Box::default());
                self.add(value, depth);
            }
            _ => *self = std::mem::take(self).widened(Self::of_scalar(value)),
        }
    }

    fn of_scalar(value: &Bson) -> Self {
        match value {
            Bson::Boolean(_) => Self::Boolean,
            Bson::Int32(_) => Self::Int32,
            Bson::Int64(it) => Self::Int64 { fits_double: it.unsigned_abs() <= MAX_EXACT_INTEGER },
            Bson::Double(_) => Self::Double,
            Bson::Decimal128(number) => Self::of_decimal(number),
            Bson::String(_) => Self::Text,
            Bson::ObjectId(_) => Self::ObjectId,
            Bson::Binary(binary) if binary.subtype == BinarySubtype::Generic => Self::Binary,
            Bson::DateTime(_) => Self::Date,
            _ => Self::Json,
        }
    }

    fn of_decimal(number: &Decimal128) -> Self {
        match Decimal::unpack(number) {
            // Parquet's decimals have no NaN, infinity or negative zero.
            Err(_) | Ok(Decimal { negative: true, coefficient: 0, .. }) => Self::Json,
            Ok(Decimal { coefficient, exponent, .. }) => {
                let digits = coefficient.checked_ilog10().map_or(0, |log| log as i32 + 1);
                Self::decimal((digits + exponent).max(0), (-exponent).max(0))
            }
        }
    }

    fn decimal(whole_digits: i32, scale: i32) -> Self {
        let fits = whole_digits + scale <= MAX_DECIMAL_DIGITS;
        if fits { Self::Decimal { whole_digits, scale } } else { Self::Json }
    }

    /// The column that holds this one's values and those of `scalar`.
    fn widened(self, scalar: Self) -> Self {
        match (self, scalar) {
            (Self::Null, only) => only,
            (Self::Int64 { fits_double: old }, Self::Int64 { fits_double: new }) => {
                Self::Int64 { fits_double: old && new }
            }
            (Self::Int32, long @ Self::Int64 { .. }) | (long @ Self::Int64 { .. }, Self::Int32) => {
                long
            }
            (Self::Double, Self::Int32 | Self::Int64 { fits_double: true })
            | (Self::Int32 | Self::Int64 { fits_double: true }, Self::Double) => Self::Double,
            (
                Self::Decimal { whole_digits, scale },
                Self::Decimal { whole_digits: new_digits, scale: new_scale },
            ) => Self::decimal(whole_digits.max(new_digits), scale.max(new_scale)),
            (old, new) if std::mem::discriminant(&old) == std::mem::discriminant(&new) => old,
            _ => Self::Json,
        }
    }

    fn has_time(&self) -> bool {
        match self {
            Self::Struct(fields) => fields.has_time(),
            other => matches!(other, Self::Time),
        }
    }

    /// How many Parquet columns it takes.
    fn leaves(&self) -> usize {
        match self {
            Self::Struct(fields) => fields.leaves().max(1),
            Self::List(item) => item.leaves(),
            _ => 1,
        }
    }

    /// Replaces the types that Parquet's readers do not all take.
    fn settle(&mut self) {
        match self {
            Self::Null => *self = Self::Text,
            Self::Struct(fields) if fields.len() == 0 => *self = Self::Json,
            Self::Struct(fields) => fields.columns.iter_mut().for_each(|(_, it)| it.settle()),
            Self::List(item) => item.settle(),
            _ => {}
        }
    }
}

/// The fields of documents, in the order that the documents have them if they agree on one.
#[derive(Debug, Default)]
pub(super) struct Fields {
    columns: Vec<(String, Column)>,
    places: HashMap<String, usize>,
}

impl FromIterator<(String, Column)> for Fields {
    fn from_iter<T: IntoIterator<Item = (String, Column)>>(columns: T) -> Self {
        let mut fields = Self::default();
        fields.insert(columns.into_iter().enumerate().collect());
        fields
    }
}

impl Fields {
    /// The fields of readings that have their time at a dotted path.
    pub(super) fn with_time(path: &str) -> Self {
        let (name, column) = match path.split_once('.') {
            Some((name, rest)) => (name, Column::Struct(Self::with_time(rest))),
            None => (path, Column::Time),
        };
        Self::only(name, column)
    }

    pub(super) fn only(name: &str, column: Column) -> Self {
        Self { columns: vec![(name.into(), column)], places: [(name.into(), 0)].into() }
    }

    pub(super) fn len(&self) -> usize {
        self.columns.len()
    }

    pub(super) fn iter(&self) -> impl Iterator<Item = (&str, &Column)> {
        self.columns.iter().map(|(name, column)| (name.as_str(), column))
    }

    /// A field's place and its column.
    pub(super) fn get(&self, name: &str) -> Option<(usize, &Column)> {
        self.places.get(name).map(|&place| (place, &self.columns[place].1))
    }

    /// Widens the columns to hold a document that lies `depth` levels down.
    pub(super) fn add(&mut self, document: &Document, depth: usize) {
        // A new field goes before the document's next known one, or else last.
        let mut new = Vec::new();
        let mut unplaced = Vec::new();
        for (name, value) in document {
            if let Some(&place) = self.places.get(name) {
                self.columns[place].1.add(value, depth);
                new.extend(unplaced.drain(..).map(|field| (place, field)));
            } else {
                let mut column = Column::Null;
                column.add(value, depth);
                unplaced.push((name.clone(), column));
            }
        }
        new.extend(unplaced.into_iter().map(|field| (self.len(), field)));
        if !new.is_empty() {
            self.insert(new);
        }
    }

    /// Puts each field before the one that now has its place.
    fn insert(&mut self, mut fields: Vec<(usize, (String, Column))>) {
        fields.extend(self.columns.drain(..).enumerate());
        fields.sort_by_key(|(place, _)| *place);
        self.columns.extend(fields.into_iter().map(|(_, field)| field));
        self.places = self.columns.iter().map(|(name, _)| name.clone()).zip(0..).collect();
    }

    /// Makes the columns final. The widest fields become JSON until there are at most `most` leaves.
    pub(super) fn settle(&mut self, most: usize) {
        while self.leaves() > most {
            let nested = self.columns.iter_mut().map(|(_, column)| column);
            let nested = nested.filter(|column| column.leaves() > 1 && !column.has_time());
            let Some(widest) = nested.max_by_key(|column| column.leaves()) else { break };
            *widest = Column::Json;
        }
        self.columns.iter_mut().for_each(|(_, column)| column.settle());
    }

    fn has_time(&self) -> bool {
        self.columns.iter().any(|(_, column)| column.has_time())
    }

    fn leaves(&self) -> usize {
        self.columns.iter().map(|(_, column)| column.leaves()).sum()
    }
}
