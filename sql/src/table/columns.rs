//! A collection's columns. Each path that has held a value is one, named with dots.
//!
//! | The field has held | Its column is |
//! |---|---|
//! | Only integers, booleans, dates or text | Of that type |
//! | Only numbers | `double precision` |
//! | Anything else, or several of those | `text` |

use std::collections::HashSet;

use bson::{Bson, doc};
use sonde_model::{FieldTypes, Path, ReadingsSpec, Types};

use crate::pipeline::{Nulls, Term};
use crate::value::Type;

#[derive(Clone, Debug, Default)]
pub struct Columns {
    pub names: Vec<String>,
    pub terms: Vec<Term>,
    /// The first so many are a reading's device fields, and the next is its time.
    pub device_columns: usize,
}

/// The fields of a collection, with what each must know of the others.
struct Fields<'a> {
    all: Vec<(Path, Types)>,
    parents: HashSet<&'a str>,
    arrays: HashSet<&'a str>,
}

fn ancestors(path: &Path) -> impl Iterator<Item = &str> {
    let joined = path.joined();
    joined.match_indices('\0').map(|(end, _)| &joined[..end])
}

impl<'a> Fields<'a> {
    fn new(types: &'a FieldTypes) -> Self {
        let parents = HashSet::from_iter(types.iter().flat_map(|(path, _)| ancestors(path)));
        let arrays = types.iter().filter(|it| it.1.has_any(Types::ARRAY)).map(|it| it.0.joined());
        // The columns below a document show its nulls too.
        let is_shown = |(path, types): &&(Path, Types)| {
            !parents.contains(path.joined())
                || !types.is_within(Types::NULL | Types::EMPTY_DOCUMENT)
        };
        Self {
            all: types.iter().filter(is_shown).cloned().collect(),
            arrays: arrays.collect(),
            parents,
        }
    }

    /// Takes out the fields at or below a dotted path.
    fn take(&mut self, dotted: &str) -> Vec<(Path, Types)> {
        let outer = Path::dotted(dotted);
        self.all.extract_if(.., |(path, _)| outer.holds(path)).collect()
    }

    fn term(&self, path: &Path, types: Types) -> Term {
        let values = types.without(Types::NULL);
        let integers = Types::INTEGER | Types::LARGE_INTEGER;
        let doubles = Types::INTEGER | Types::DOUBLE | Types::NOT_FINITE;
        let (kind, is_converted) = match values {
            _ if values.is_within(Types::TEXT) => (Type::Text, false),
            Types::BOOL => (Type::Bool, false),
            Types::DATE => (Type::TimestampTz, false),
            _ if values.is_within(integers) => (Type::Integer, false),
            _ if values.is_within(doubles) => (Type::Double, false),
            _ if values.is_within(integers | doubles | Types::DECIMAL) => (Type::Double, true),
            _ => (Type::Text, true),
        };
        let nulls = if types.has_any(Types::NULL) { Nulls::MissingOrNull } else { Nulls::Missing };
        let mut term = Term::field(&path.to_string(), kind, nulls);
        term.is_converted = is_converted;
        term.may_be_nan = types.has_any(Types::NOT_FINITE | Types::DECIMAL);
        if types.has_any(Types::LARGE_INTEGER) {
            term.bits = u64::BITS;
        }
        let is_odd = |name: &str| name.is_empty() || name.contains('.') || name.starts_with('$');
        // A path would look inside an array's elements.
        if path.names().any(is_odd) || ancestors(path).any(|it| self.arrays.contains(it)) {
            let get = |input: Bson, name| {
                doc! { "$getField": { "field": { "$literal": name }, "input": input } }.into()
            };
            term = Term { expr: path.names().fold("$$ROOT".into(), get), ..term.nullable() };
        }
        if self.parents.contains(path.joined()) {
            let is_document = doc! { "$eq": [{ "$type": &term.expr }, "object"] };
            term = Term {
                expr: doc! { "$cond": [is_document, null, &term.expr] }.into(),
                ..term.nullable()
            };
        }
        term
    }
}

impl Columns {
    /// `spec` is `None` for a plain collection.
    pub fn of_collection(types: &FieldTypes, spec: Option<&ReadingsSpec>) -> Self {
        let mut fields = Fields::new(types);
        let mut columns = Self::default();
        match spec {
            Some(spec) => {
                columns.add_devices(&mut fields, spec);
                fields.take(&spec.time_field);
                columns.add(
                    &spec.time_field,
                    Term::field(&spec.time_field, Type::TimestampTz, Nulls::Never),
                );
            }
            None if fields.all.is_empty() => {
                columns.add("_id", Term::field("_id", Type::Text, Nulls::Never))
            }
            None => {}
        }
        for (path, types) in &fields.all {
            columns.add(&path.to_string(), fields.term(path, *types));
        }
        columns
    }

    /// Of the view `.buckets`, which has statistics of each field's numbers.
    pub fn of_buckets(types: &FieldTypes, spec: &ReadingsSpec) -> Self {
        let mut fields = Fields::new(types);
        let mut columns = Self::default();
        columns.add_devices(&mut fields, spec);
        columns.add("bucketStart", Term::field("bucketStart", Type::TimestampTz, Nulls::Never));
        columns.add("count", Term::field("count", Type::Integer, Nulls::Never));
        let others = Types::BOOL | Types::DATE | Types::TEXT | Types::ARRAY | Types::OTHER;
        for (path, types) in &fields.all {
            let numbers = types.without(others | Types::NULL | Types::EMPTY_DOCUMENT);
            let mut names = Vec::from_iter(path.names().map(String::from));
            if ["_id", "count", "bucketStart"].contains(&names[0].as_str()) {
                names[0].push('_');
            }
            let sums = if numbers.has_any(Types::INTEGER) && numbers.is_within(Types::INTEGER) {
                Types::LARGE_INTEGER
            } else {
                numbers
            };
            let statistics = [("count", Types::INTEGER), ("sum", sums)];
            let ends = ["min", "max", "first", "last"].map(|name| (name, numbers));
            for (name, types) in
                statistics.into_iter().chain(ends).filter(|_| numbers != Types::default())
            {
                let path = Path::from_names(names.iter().map(String::as_str).chain([name]));
                columns.add(&path.to_string(), fields.term(&path, types));
            }
        }
        columns
    }

    fn add_devices(&mut self, fields: &mut Fields<'_>, spec: &ReadingsSpec) {
        for name in &spec.device_fields {
            let mut parts = fields.take(name);
            if parts.is_empty() {
                parts.push((Path::dotted(name), Types::TEXT));
            }
            let is_always_there = parts.len() == 1 && !spec.is_device_optional;
            for (path, types) in parts {
                let mut term = fields.term(&path, types);
                if is_always_there && path == Path::dotted(name) && !types.has_any(Types::NULL) {
                    term.nulls = Nulls::Never;
                }
                self.add(&path.to_string(), term);
            }
        }
        self.device_columns = self.names.len();
    }

    /// A name that is taken, as by `{"a.b": 1}` beside `{a: {b: 1}}`, gets an underscore.
    fn add(&mut self, name: &str, term: Term) {
        let mut name = name.to_owned();
        while name.contains('.') && self.names.contains(&name) {
            name.push('_');
        }
        self.names.push(name);
        self.terms.push(term);
    }
}
